"""A network of one small kernel, with which our CUDA layer can be tested where there is no TensorRT."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from ctypes import c_int, c_void_p
from pathlib import Path

import numpy as np

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.manifest import INPUT, Canvas, Shape
from mqa_deploy.runtime.backends.base import Backend, DeviceOptions, Runner
from mqa_deploy.runtime.backends.cuda.backend import CudaBackend, ShapeProfile
from mqa_deploy.runtime.backends.cuda.driver import Gpu, Stream
from mqa_deploy.runtime.backends.cuda.kernels import Kernels
from mqa_deploy.runtime.tasks.anchors import anchor_grid
from mqa_deploy.runtime.tasks.base import Tensors
from mqa_deploy.runtime.tasks.detect import BOXES, DETECT, LOGITS

SOURCE = Path(__file__).with_suffix(".cu")
MANIFEST = DETECT.manifest(
    ("a", "b", "c"), strides=(8, 16, 32), imgsz=(640, 640), fixed_canvas=False, head="nms-free", max_batch=2
)
# The distance between the bytes of neighbouring anchors. A prime, so that they spread over the whole image.
HOP = 7919


class ToyNetwork:
    def __init__(self, gpu: Gpu) -> None:
        self._kernels = Kernels(gpu, SOURCE)

    def bind(self, shape: Shape, addresses: Mapping[str, int], stream: Stream) -> None:
        images, boxes, logits = (addresses[name] for name in (INPUT, BOXES, LOGITS))
        anchors = len(anchor_grid(shape[1:3], MANIFEST.strides))
        numbers = (shape[0], math.prod(shape[1:]), anchors, len(MANIFEST.names), HOP)
        self._threads = shape[0] * anchors
        self._arguments = [(images, c_void_p), *((n, c_int) for n in numbers), (boxes, c_void_p), (logits, c_void_p)]

    def enqueue(self, stream: Stream) -> None:
        self._kernels.launch("toy_network", stream, self._threads, self._arguments)

    def can_be_captured(self, stream: Stream) -> bool:
        return True

    def report_layers(self, report: Callable[[str, float], None]) -> None:
        raise DeployError("The toy network has no layers.")


def open_on_gpu(device_options: DeviceOptions, fast: bool) -> CudaBackend:
    gpu, shape = Gpu(device_options.gpu or 0), MANIFEST.input_shape
    profile = ShapeProfile(shape((32, 32)), shape(MANIFEST.imgsz, MANIFEST.max_batch), lambda: ToyNetwork(gpu))
    return CudaBackend(MANIFEST, gpu, [profile], f"a toy network on {gpu.name}", fast)


class _NumpyRunner(Runner):
    def __init__(self, shape: Shape) -> None:
        super().__init__(MANIFEST)
        self.images = np.empty(shape, np.uint8)

    def infer(self) -> Tensors:
        flat = self.images.reshape(len(self.images), -1)
        first = np.arange(len(anchor_grid(self.images.shape[1:3], MANIFEST.strides))) * HOP
        picked = flat[:, (first[:, None] + np.arange(4)) % flat.shape[1]].astype(np.float32)
        return {BOXES: 1 + picked / 64, LOGITS: (picked[..., : len(MANIFEST.names)] - 240) / 8}


class NumpyBackend(Backend):
    """The same function, as the reference."""

    manifest, description = MANIFEST, "a toy network in NumPy"

    def runner(self, batch: int, canvas: Canvas, overlapped: bool = False) -> AbstractContextManager[Runner]:
        return nullcontext(_NumpyRunner(MANIFEST.input_shape(canvas, batch)))

    def close(self) -> None:
        pass
