"""Comparing an exported graph with PyTorch, and finding where they part."""

from typing import NamedTuple

import numpy as np
import onnx
import torch

from mqa_deploy.errors import DeployError, brief
from mqa_deploy.export.network import Network
from mqa_deploy.export.trace import WithTaps, trace
from mqa_deploy.measure.probes import probe_images
from mqa_deploy.measure.tensors import FP32_TOLERANCE, GraphRun, first_divergence, layer_of, relative_error
from mqa_deploy.runtime.decode import anchor_grid, decode
from mqa_deploy.runtime.letterbox import common_canvases
from mqa_deploy.runtime.manifest import BOXES, INPUT, LOGITS, Canvas, Manifest, canvas_text

InputShape = tuple[int, int, int, int]


class Mismatch(NamedTuple):
    shape: InputShape
    symptom: str


def shapes_to_check(manifest: Manifest, every_canvas: bool) -> list[InputShape]:
    """Common canvases and the two thinnest, or all of them; and each end of the batch range."""
    canvases = manifest.canvases()
    if not every_canvas:
        thinnest = [min(canvases, key=lambda canvas: canvas[axis]) for axis in (0, 1)]
        canvases = list(dict.fromkeys(common_canvases(manifest) + thinnest))
    smallest = min(canvases, key=sum)
    batches = sorted({min(batch, manifest.max_batch) for batch in (2, 3, manifest.max_batch)} - {1})
    batched = [manifest.input_shape(smallest if batch > 3 else canvases[0], batch) for batch in batches]
    return [manifest.input_shape(canvas) for canvas in canvases] + batched


class Reference:
    """PyTorch's outputs on probe pictures, computed once for each shape."""

    def __init__(self, network: Network, manifest: Manifest) -> None:
        self._network, self._manifest = network, manifest
        self._outputs: dict[InputShape, tuple[np.ndarray, np.ndarray]] = {}
        self.worst_error = 0.0

    def compare(self, model: onnx.ModelProto, shapes: list[InputShape]) -> Mismatch | None:
        self.worst_error = 0.0
        try:
            run = GraphRun(model)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise DeployError(f"ONNX Runtime cannot load the traced graph: {brief(error)}") from error
        for shape in shapes:
            try:
                distances, logits = self._expected(shape)
            except DeployError:
                raise
            except Exception as error:  # the user's code can raise anything
                return Mismatch(shape, f"PyTorch itself fails with {type(error).__name__}: {brief(error)}")
            try:
                found = run({INPUT: probe_images(shape)})
            except Exception as error:
                return Mismatch(shape, f"the graph cannot run, first at {layer_of(brief(error))}")
            difference = max(relative_error(found[BOXES], distances), relative_error(found[LOGITS], logits))
            if difference > FP32_TOLERANCE:
                return Mismatch(shape, f"the outputs differ by {difference:.2g} (allowed: {FP32_TOLERANCE:g})")
            self.worst_error = max(self.worst_error, difference)
        return None

    def first_diverging_layer(self, traced_at: Canvas, shape: InputShape) -> str | None:
        images = probe_images(shape)
        try:
            with self._network.tapped() as taps, torch.no_grad():
                self._network(torch.from_numpy(images))
            outputs = GraphRun(trace(WithTaps(self._network), self._manifest, traced_at).model)({INPUT: images})
        except Exception:  # a failure to run, which `compare` has already placed
            return None
        found = dict(zip(taps, list(outputs.values())[2:], strict=False))
        expected = {name: tensor.numpy() for name, tensor in taps.items()}
        return first_divergence(expected, found, FP32_TOLERANCE) or f"the head ({type(self._network.detect).__name__})"

    def _expected(self, shape: InputShape) -> tuple[np.ndarray, np.ndarray]:
        if shape not in self._outputs:
            distances, logits, decoded = self._network.reference(probe_images(shape))
            if not (np.isfinite(distances).all() and np.isfinite(logits).all()):
                raise DeployError(
                    "The model returns NaN or infinity in PyTorch: training diverged. Use an earlier one."
                )
            anchors = anchor_grid(shape[1:3], self._manifest.strides)
            ours = decode(distances[0], logits[0], anchors) if len(anchors) == distances.shape[1] else None
            if ours is None or max(map(relative_error, ours[:2], decoded[0][:2])) > FP32_TOLERANCE:
                raise DeployError(
                    f"At {canvas_text(shape[1:3])}, the head ({type(self._network.detect).__name__}) decodes its boxes "
                    "or scores differently from YOLO26's Detect, so the runtime would give other answers."
                )
            self._outputs[shape] = distances, logits
        return self._outputs[shape]
