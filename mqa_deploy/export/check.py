"""Comparing an exported graph with PyTorch, and finding where they part."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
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
from mqa_deploy.runtime.tasks.selection import Candidates


class Mismatch(NamedTuple):
    images: np.ndarray
    symptom: str
    both_ran: bool
    """Whether PyTorch and the graph both gave outputs, so that their inner tensors can be compared."""


@dataclass
class CheckedShapes:
    mismatch: Mismatch | None = None
    """The first one found, at which the comparison stopped."""
    worst_error: float = 0.0
    shapes: list[InputShape] = field(default_factory=list)
    """Those at which the graph matches."""
    unanswered: list[Canvas] = field(default_factory=list)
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
        self._network = network
        self._manifest = manifest

    def compare(self, model: onnx.ModelProto, batches: Iterable[np.ndarray]) -> CheckedShapes:
        run = _open(model)
        checked = CheckedShapes()
        for images in batches:
            checked.mismatch = self._compare_batch(run, images, checked)
            if checked.mismatch is not None:
                break
        return checked

    def first_diverging_layer(self, traced_at: Canvas, images: np.ndarray) -> str | None:
        try:
            with self._network.tapped() as taps, torch.no_grad():
                self._network(torch.from_numpy(images))
            with_taps = trace(WithTaps(self._network), self._manifest, traced_at).model
            outputs = GraphRun(with_taps)({INPUT: images})
        except Exception:  # a failure to run, which `compare` has already placed
            return None
        layer_outputs = list(outputs.values())[len(self._manifest.outputs) :]
        found = dict(zip(taps, layer_outputs, strict=False))
        expected = {name: tensor.numpy() for name, tensor in taps.items()}
        return first_divergence(expected, found, FP32_TOLERANCE) or self._head_name

    @property
    def _head_name(self) -> str:
        return f"the head ({type(self._network.detect).__name__})"

    def _compare_batch(self, run: GraphRun, images: np.ndarray, checked: CheckedShapes) -> Mismatch | None:
        """Returns a mismatch, or else adds what it learned to `checked`."""
        canvas = images.shape[1:3]
        try:
            expected = self._expected(images)
        except DeployError:
            raise
        except Exception as error:  # the user's code can raise anything
            if canvas not in self._manifest.automatic_canvases():
                checked.unanswered.append(canvas)
                return None
            return Mismatch(images, f"PyTorch itself fails with {type(error).__name__}: {brief(error)}", both_ran=False)
        try:
            found = run({INPUT: images})
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            return Mismatch(images, f"the graph cannot run, first at {layer_of(brief(error))}", both_ran=False)
        difference = max(relative_error(found[name], expected[name]) for name in expected)
        if difference > FP32_TOLERANCE:
            symptom = f"the outputs differ by {difference:.2g} (allowed: {FP32_TOLERANCE:g})"
            return Mismatch(images, symptom, both_ran=True)
        checked.worst_error = max(checked.worst_error, difference)
        if images.shape not in checked.shapes:
            checked.shapes.append(images.shape)
        return None

    def _expected(self, images: np.ndarray) -> Tensors:
        canvas = images.shape[1:3]
        outputs, decoded = self._network.reference(images)
        if not all(np.isfinite(output).all() for output in outputs.values()):
            if canvas not in self._manifest.automatic_canvases():  # such as the variance of a single pixel
                raise FloatingPointError("the outputs are not finite")
            raise DeployError("The model returns NaN or infinity in PyTorch: training diverged. Use an earlier one.")
        first_images_outputs = {name: output[0] for name, output in outputs.items()}
        if not self._decodes_as_we_do(first_images_outputs, decoded[0], canvas):
            raise DeployError(
                f"At {canvas_text(canvas)}, {self._head_name} decodes its boxes or scores differently from YOLO26's "
                "Detect, so the runtime would give other answers."
            )
        return outputs

    def _decodes_as_we_do(self, outputs: Tensors, theirs: Candidates, canvas: Canvas) -> bool:
        anchors = anchor_grid(canvas, self._manifest.strides)
        if any(len(output) != len(anchors) for output in outputs.values()):
            return False
        ours = task_of(self._manifest).decode(outputs, anchors)
        return max(relative_error(ours.xyxy, theirs.xyxy), relative_error(ours.scores, theirs.scores)) <= FP32_TOLERANCE


def _open(model: onnx.ModelProto) -> GraphRun:
    try:
        return GraphRun(model)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise DeployError(f"ONNX Runtime cannot load the traced graph: {brief(error)}") from error
