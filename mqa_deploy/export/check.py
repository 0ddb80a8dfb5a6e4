"""Comparing an exported graph with PyTorch, and finding where they part."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import onnx
import torch

from mqa_deploy.checking.probes import extreme_images, probe_images
from mqa_deploy.checking.tensors import FP32_TOLERANCE, GraphRun, first_divergence, layer_of, relative_error
from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.core.manifest import INPUT, Canvas, Manifest, canvas_text
from mqa_deploy.export.coverage import InputShape
from mqa_deploy.export.network import RawOutputModel
from mqa_deploy.export.trace import WithTaps, trace
from mqa_deploy.runtime.tasks import task_of
from mqa_deploy.runtime.tasks.anchors import anchor_grid
from mqa_deploy.runtime.tasks.base import Tensors


class Mismatch(NamedTuple):
    images: np.ndarray
    symptom: str


class CheckedShapes(NamedTuple):
    mismatch: Mismatch | None
    """The first one found, at which the comparison stopped."""
    worst_error: float
    shapes: list[InputShape]
    unanswered: list[Canvas]
    """Canvases that only `canvas=` can ask for, and at which PyTorch itself fails."""


def images_to_check(shapes: list[InputShape]) -> Iterator[np.ndarray]:
    """Images that no trace saw: one batch for each shape, and dark, bright and extreme ones for the first."""
    first, *others = shapes
    yield probe_images(first)
    yield probe_images(first, seed=1) // 4
    yield probe_images(first, seed=2) // 4 + 192
    yield from extreme_images(first)
    yield from map(probe_images, others)


class Reference:
    """The model in PyTorch, against which graphs are compared."""

    def __init__(self, network: RawOutputModel, manifest: Manifest) -> None:
        self._network, self._manifest = network, manifest

    def compare(self, model: onnx.ModelProto, batches: Iterable[np.ndarray]) -> CheckedShapes:
        run, worst, shapes, unanswered = _open(model), 0.0, [], []
        for images in batches:
            canvas = images.shape[1:3]
            try:
                expected = self._expected(images)
            except DeployError:
                raise
            except Exception as error:  # the user's code can raise anything
                if canvas not in self._manifest.canvases():
                    unanswered.append(canvas)
                    continue
                symptom = f"PyTorch itself fails with {type(error).__name__}: {brief(error)}"
                return CheckedShapes(Mismatch(images, symptom), worst, [], [])
            difference, symptom = _difference(run, images, expected)
            if difference > FP32_TOLERANCE:
                return CheckedShapes(Mismatch(images, symptom), difference, [], [])
            worst = max(worst, difference)
            shapes.append(images.shape)
        return CheckedShapes(None, worst, list(dict.fromkeys(shapes)), unanswered)

    def first_diverging_layer(self, traced_at: Canvas, images: np.ndarray) -> str | None:
        try:
            with self._network.tapped() as taps, torch.no_grad():
                self._network(torch.from_numpy(images))
            outputs = GraphRun(trace(WithTaps(self._network), self._manifest, traced_at).model)({INPUT: images})
        except Exception:  # a failure to run, which `compare` has already placed
            return None
        found = dict(zip(taps, list(outputs.values())[len(self._manifest.outputs) :], strict=False))
        expected = {name: tensor.numpy() for name, tensor in taps.items()}
        return first_divergence(expected, found, FP32_TOLERANCE) or f"the head ({type(self._network.detect).__name__})"

    def _expected(self, images: np.ndarray) -> Tensors:
        outputs, decoded = self._network.reference(images)
        if not all(np.isfinite(output).all() for output in outputs.values()):
            if images.shape[1:3] not in self._manifest.canvases():  # such as the variance of a single pixel
                raise FloatingPointError("the outputs are not finite")
            raise DeployError("The model returns NaN or infinity in PyTorch: training diverged. Use an earlier one.")
        anchors = anchor_grid(images.shape[1:3], self._manifest.strides)
        rows = {name: output[0] for name, output in outputs.items()}
        has_our_anchors = all(len(output) == len(anchors) for output in rows.values())
        ours = task_of(self._manifest).decode(rows, anchors) if has_our_anchors else None
        if ours is None or max(map(relative_error, ours[:2], decoded[0][:2])) > FP32_TOLERANCE:
            raise DeployError(
                f"At {canvas_text(images.shape[1:3])}, the head ({type(self._network.detect).__name__}) decodes its "
                "boxes or scores differently from YOLO26's Detect, so the runtime would give other answers."
            )
        return outputs


def _open(model: onnx.ModelProto) -> GraphRun:
    try:
        return GraphRun(model)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise DeployError(f"ONNX Runtime cannot load the traced graph: {brief(error)}") from error


def _difference(run: GraphRun, images: np.ndarray, expected: Tensors) -> tuple[float, str]:
    """The graph's relative error, and how to put it if it is too large."""
    try:
        found = run({INPUT: images})
    except Exception as error:
        return np.inf, f"the graph cannot run, first at {layer_of(brief(error))}"
    difference = max(relative_error(found[name], expected[name]) for name in expected)
    return difference, f"the outputs differ by {difference:.2g} (allowed: {FP32_TOLERANCE:g})"
