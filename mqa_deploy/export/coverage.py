"""Choosing the input shapes at which an export is compared with PyTorch.

Where each frozen size has the value that it had in the trace, the code takes the same path, so the trace is right
and a few shapes stand for the rest. Any other set of values leads to code that the trace never saw, which may branch
again, so it is run at every canvas that gives it.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mqa_deploy.core.manifest import Canvas, Manifest
from mqa_deploy.export.trace import Trace
from mqa_deploy.graph_opt.analysis.dims import samples_of
from mqa_deploy.graph_opt.analysis.input_sizes import MAX_LISTED, listed
from mqa_deploy.graph_opt.analysis.shapes import Shapes
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.runtime.letterbox import common_canvases

InputShape = tuple[int, int, int, int]
Outcome = tuple[float, ...]
"""The values of a trace's frozen sizes at one input shape."""


class Sizes(NamedTuple):
    batch: int
    height: int
    width: int

    @property
    def canvas(self) -> Canvas:
        return self.height, self.width


def shapes_to_check(manifest: Manifest, traced: Trace) -> list[InputShape]:
    """The likeliest come first, so that a failure is found early and names a canvas that the user knows."""
    default_canvases = set(manifest.automatic_canvases())

    def likeliest_first(sizes: Sizes) -> tuple[int, bool]:
        return sizes.batch, sizes.canvas not in default_canvases

    further = sorted(_off_the_traced_path(manifest, traced), key=likeliest_first)
    without_repeats = dict.fromkeys(_usual_sizes(manifest) + further)
    return [manifest.input_shape(sizes.canvas, sizes.batch) for sizes in without_repeats]


def _usual_sizes(manifest: Manifest) -> list[Sizes]:
    """The common canvases, the corners of the valid range, and each end of the batch range."""
    low, narrow = manifest.valid_shapes.smallest
    high, wide = manifest.valid_shapes.largest
    canvases = [*common_canvases(manifest), (low, wide), (high, narrow), (low, narrow)]
    usual = [Sizes(1, *canvas) for canvas in canvases]
    usual += [Sizes(batch, high, wide) for batch in (2, 3) if batch <= manifest.max_batch]
    if manifest.max_batch > 3:
        usual.append(Sizes(manifest.max_batch, low, wide))  # a thin canvas keeps a large batch cheap
    return usual


def _off_the_traced_path(manifest: Manifest, traced: Trace) -> list[Sizes]:
    """Shapes that stand for each path through the code that the trace may not have taken."""
    if not traced.frozen_sizes and not traced.froze_others:
        return []
    valid = [Sizes(*sizes) for sizes in manifest.valid_shapes]
    outcomes = _outcomes(traced, valid)
    traced_outcome = tuple(traced.frozen_sizes.values())
    by_outcome: dict[Outcome | None, list[Sizes]] = defaultdict(list)
    for sizes in valid:
        outcome = outcomes.get(sizes)
        if traced.froze_others or outcome != traced_outcome:
            by_outcome[outcome].append(sizes)

    default_canvases = set(manifest.automatic_canvases())
    chosen = []
    for outcome, group in by_outcome.items():
        chosen += _each_canvas_once(group, pick_batch=min)
        chosen += _each_batch_once(group, default_canvases)
        if traced.froze_others or outcome is None:  # what we cannot follow may be a test of the batch size
            chosen += _each_canvas_once(group, pick_batch=max)
    return chosen


def _each_canvas_once(group: list[Sizes], pick_batch: Callable[[list[int]], int]) -> list[Sizes]:
    batches_by_canvas: dict[Canvas, list[int]] = defaultdict(list)
    for sizes in group:
        batches_by_canvas[sizes.canvas].append(sizes.batch)
    return [Sizes(pick_batch(batches), *canvas) for canvas, batches in batches_by_canvas.items()]


def _each_batch_once(group: list[Sizes], default_canvases: set[Canvas]) -> list[Sizes]:
    """Each on its smallest default canvas, since PyTorch may fail on another, and then nothing would be compared."""

    def preference(sizes: Sizes) -> tuple[bool, int]:
        return sizes.canvas not in default_canvases, sizes.height * sizes.width

    best_by_batch: dict[int, Sizes] = {}
    for sizes in sorted(group, key=preference):
        best_by_batch.setdefault(sizes.batch, sizes)
    return list(best_by_batch.values())


def _outcomes(traced: Trace, valid: list[Sizes]) -> dict[Sizes, Outcome]:
    """Worked out by shape analysis, without running anything. Shapes whose outcome is unknown are left out."""
    if not traced.frozen_sizes:
        return {}
    graph = Editor(ir.from_proto(traced.with_frozen_sizes)).graph  # the Editor turns constants into initializers
    outcomes: dict[Sizes, Outcome] = {}
    for start in range(0, len(valid), MAX_LISTED):
        outcomes.update(_analyse(graph, set(traced.frozen_sizes), valid[start : start + MAX_LISTED]))
    return outcomes


def _analyse(graph: ir.Graph, size_outputs: set[str], some_sizes: list[Sizes]) -> dict[Sizes, Outcome]:
    """The analysis gives each size as one column, with a row for each input shape at which the graph can run."""
    images = graph.inputs[0]
    shapes = Shapes(graph, listed(images, np.array(some_sizes)))
    input_shape = shapes[images].shape
    contents = [shapes[output].content for output in graph.outputs if output.name in size_outputs]
    frozen_sizes = [content.item() for content in contents if content is not None]
    if input_shape is None or len(frozen_sizes) < len(size_outputs):
        return {}
    columns = [np.atleast_1d(samples_of(size)) for size in (*input_shape[:3], *frozen_sizes)]
    rows = zip(*(column.tolist() for column in np.broadcast_arrays(*columns)), strict=True)
    return {Sizes(batch, height, width): tuple(outcome) for batch, height, width, *outcome in rows}
