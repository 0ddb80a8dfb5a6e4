"""Choosing the input shapes at which an export is compared with PyTorch.

Where each frozen size has the value that it had in the trace, the code takes the same path, so the trace is right
and a few shapes stand for the rest. Every other valid canvas is run.
"""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from mqa_deploy.core.manifest import Manifest
from mqa_deploy.export.trace import Trace
from mqa_deploy.graph_opt.analysis.dims import samples_of
from mqa_deploy.graph_opt.analysis.input_sizes import MAX_LISTED, listed
from mqa_deploy.graph_opt.analysis.shapes import Shapes
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.runtime.letterbox import common_canvases

InputShape = tuple[int, int, int, int]
Sizes = tuple[int, int, int]
"""(batch, height, width)"""
FrozenSizes = tuple[float, ...] | None
"""The values of a trace's frozen sizes at one input shape, if they are known."""


def shapes_to_check(manifest: Manifest, traced: Trace) -> list[InputShape]:
    """The likeliest come first, so that a failure is found early and names a canvas that the user knows."""
    usual, own = _usual_shapes(manifest), set(manifest.canvases())
    further = sorted(_off_the_traced_path(manifest, traced), key=lambda sizes: (sizes[0], sizes[1:] not in own))
    return [manifest.input_shape((height, width), batch) for batch, height, width in dict.fromkeys(usual + further)]


def _usual_shapes(manifest: Manifest) -> list[Sizes]:
    """The common canvases, the corners of the valid range, and each end of the batch range."""
    (low, narrow), (high, wide) = manifest.valid_shapes.smallest, manifest.valid_shapes.largest
    canvases = [*common_canvases(manifest), (low, wide), (high, narrow), (low, narrow)]
    batches = sorted({min(batch, manifest.max_batch) for batch in (2, 3, manifest.max_batch)} - {1})
    batched = [(batch, low, wide) if batch > 3 else (batch, high, wide) for batch in batches]
    return [(1, *canvas) for canvas in canvases] + batched


def _off_the_traced_path(manifest: Manifest, traced: Trace) -> list[Sizes]:
    """Each canvas at which the code may take another path; for a larger batch, the cheapest canvas of each path."""
    if not traced.frozen_sizes and not traced.froze_others:
        return []
    valid, own = list(manifest.valid_shapes), set(manifest.canvases())
    outcomes = {} if traced.froze_others else _outcomes(traced, valid)
    as_traced, chosen = tuple(traced.frozen_sizes.values()), []
    by_path: dict[tuple[int, FrozenSizes], list[Sizes]] = defaultdict(list)
    for sizes in valid:
        outcome = outcomes.get(sizes)
        if outcome != as_traced and sizes[0] == 1:
            chosen.append(sizes)
        elif outcome != as_traced:
            by_path[sizes[0], outcome].append(sizes)
    # PyTorch may fail at a canvas that the letterbox never chooses, and then nothing would be compared.
    return chosen + [min(group, key=lambda one: (one[1:] not in own, one[1] * one[2])) for group in by_path.values()]


def _outcomes(traced: Trace, valid: list[Sizes]) -> dict[Sizes, FrozenSizes]:
    """Worked out by shape analysis, without running anything. Shapes at which the trace cannot run are left out."""
    graph = Editor(ir.from_proto(traced.with_frozen_sizes)).graph  # which has its constants as initializers
    outputs = [value for value in graph.outputs if value.name in traced.frozen_sizes]
    outcomes: dict[Sizes, FrozenSizes] = {}
    for start in range(0, len(valid), MAX_LISTED):
        shapes = Shapes(graph, listed(graph.inputs[0], np.array(valid[start : start + MAX_LISTED])))
        input_shape, contents = shapes[graph.inputs[0]].shape, [shapes[value].content for value in outputs]
        numbers = [content.item() for content in contents if content is not None]
        if input_shape is None or len(numbers) < len(traced.frozen_sizes):
            return {}
        columns = np.broadcast_arrays(*(np.atleast_1d(samples_of(one)) for one in (*input_shape[:3], *numbers)))
        for batch, height, width, *outcome in zip(*(column.tolist() for column in columns), strict=True):
            outcomes[batch, height, width] = tuple(outcome)
    return outcomes
