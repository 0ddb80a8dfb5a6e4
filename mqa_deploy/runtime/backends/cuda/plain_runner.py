"""The plain path: OpenCV letterboxes, the network runs on the GPU, and all of its outputs are downloaded."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from mqa_deploy.core.manifest import Manifest
from mqa_deploy.runtime.backends.base import Outputs, Runner
from mqa_deploy.runtime.backends.cuda.driver import DeviceMemory, Gpu, InputMemory, PinnedMemory, Stream
from mqa_deploy.runtime.backends.cuda.frames import download
from mqa_deploy.runtime.letterbox import Letterbox
from mqa_deploy.runtime.media.images import DeviceFrame
from mqa_deploy.runtime.tasks.decode import anchor_grid

Shape = tuple[int, int, int, int]
FLOAT_BYTES = 4


class CudaNetwork(Protocol):
    """Anything that computes `boxes` and `logits` from `images` on a CUDA stream."""

    def bind(self, shape: Shape, images: int, boxes: int, logits: int, stream: Stream) -> None:
        """Prepare for one input shape. The three numbers are device addresses."""

    def enqueue(self, stream: Stream) -> None: ...

    def can_be_captured(self, stream: Stream) -> bool:
        """Whether what `enqueue` does at the bound shape can be recorded as a CUDA graph."""

    def report_layers(self, report: Callable[[str, float], None]) -> None:
        """From now on, give each layer's name and milliseconds to `report` after every run."""


class PlainRunner(Runner):
    """One stream, and buffers for any input up to `largest`. Call every method with the GPU's context current."""

    def __init__(self, manifest: Manifest, gpu: Gpu, network: CudaNetwork, largest: Shape) -> None:
        super().__init__(manifest)
        self._network, self._stream = network, Stream(gpu)
        rows, classes = largest[0] * len(anchor_grid(largest[1:3], manifest.strides)), len(manifest.names)
        self._input = InputMemory(gpu, math.prod(largest))
        self._boxes = DeviceMemory(gpu, rows * 4 * FLOAT_BYTES)
        self._logits = DeviceMemory(gpu, rows * classes * FLOAT_BYTES)
        # The fast path's rows hold an anchor's index as well as its box and logits.
        self._results = PinnedMemory(gpu, rows * (1 + 4 + classes) * FLOAT_BYTES)
        self._shape: Shape | None = None

    def prepare(self, shape: Shape) -> None:
        if shape != self._shape:
            self._shape = None  # so that a failure below is not taken for a finished change
            self._bind(shape)
            self._shape = shape

    def load(self, frames: Sequence[Any], letterboxes: Sequence[Letterbox], logit_floor: float) -> None:
        super().load([self._on_host(frame) for frame in frames], letterboxes, logit_floor)

    def infer(self) -> Outputs:
        batch, anchors, classes = self._logits_shape
        numbers = self._results.array((batch * anchors * (4 + classes),), np.float32)
        boxes, logits = np.split(numbers, [batch * anchors * 4])
        self._input.upload(self._stream, 0, self.images.nbytes)
        self._network.enqueue(self._stream)
        self._stream.download(boxes.ctypes.data, self._boxes.address, boxes.nbytes)
        self._stream.download(logits.ctypes.data, self._logits.address, logits.nbytes)
        self._stream.wait()
        return boxes.reshape(batch, anchors, 4), logits.reshape(batch, anchors, classes)

    def _bind(self, shape: Shape) -> None:
        self._network.bind(shape, self._input.address, self._boxes.address, self._logits.address, self._stream)
        self.images = self._input.pinned.array(shape, np.uint8)
        self._anchors = anchor_grid(shape[1:3], self.manifest.strides)
        self._logits_shape = (shape[0], len(self._anchors), len(self.manifest.names))

    def _on_host(self, frame: Any) -> np.ndarray:
        return download(frame, self._stream) if isinstance(frame, DeviceFrame) else frame
