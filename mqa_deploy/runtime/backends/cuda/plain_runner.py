"""The plain path: OpenCV letterboxes, the network runs on the GPU, and all of its outputs are downloaded."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from mqa_deploy.core.manifest import INPUT, Manifest, Shape
from mqa_deploy.runtime.backends.base import Runner
from mqa_deploy.runtime.backends.cuda.driver import DeviceMemory, Gpu, InputMemory, PinnedMemory, Stream
from mqa_deploy.runtime.backends.cuda.frames import download
from mqa_deploy.runtime.letterbox import Letterbox
from mqa_deploy.runtime.media.images import DeviceFrame
from mqa_deploy.runtime.tasks.anchors import anchor_grid
from mqa_deploy.runtime.tasks.base import Tensors

FLOAT_BYTES = 4


class CudaNetwork(Protocol):
    """Anything that computes a model's outputs from its input on a CUDA stream."""

    def bind(self, shape: Shape, addresses: Mapping[str, int], stream: Stream) -> None:
        """Prepare for one input shape. `addresses` says where the input and each output lie on the device."""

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
        rows = largest[0] * len(anchor_grid(largest[1:3], manifest.strides))
        self._input = InputMemory(gpu, math.prod(largest))
        self._device_outputs = {one.name: DeviceMemory(gpu, rows * one.width * FLOAT_BYTES) for one in manifest.outputs}
        # The results come back through one buffer. It is sized for the fast path, whose rows each hold an anchor's
        # index and then its row of each output.
        self._row_width = 1 + sum(output.width for output in manifest.outputs)
        self._results = PinnedMemory(gpu, rows * self._row_width * FLOAT_BYTES)
        self._shape: Shape | None = None

    def prepare(self, shape: Shape) -> None:
        if shape != self._shape:
            self._shape = None  # so that a failure below is not taken for a finished change
            self._bind(shape)
            self._shape = shape

    def load(self, frames: Sequence[Any], letterboxes: Sequence[Letterbox], logit_floor: float) -> None:
        super().load([self._on_host(frame) for frame in frames], letterboxes, logit_floor)

    def infer(self) -> Tensors:
        self._input.upload(self._stream, 0, self.images.nbytes)
        self._network.enqueue(self._stream)
        batch, outputs = len(self.images), {}
        free_space = self._results.array((batch * self._anchor_count * self._row_width,), np.float32)
        for output in self.manifest.outputs:
            numbers, free_space = np.split(free_space, [batch * self._anchor_count * output.width])
            self._stream.download(numbers.ctypes.data, self._device_outputs[output.name].address, numbers.nbytes)
            outputs[output.name] = numbers.reshape(batch, self._anchor_count, output.width)
        self._stream.wait()
        return outputs

    def _bind(self, shape: Shape) -> None:
        addresses = {name: memory.address for name, memory in self._device_outputs.items()}
        self._network.bind(shape, {INPUT: self._input.address, **addresses}, self._stream)
        self.images = self._input.pinned.array(shape, np.uint8)
        self._anchor_count = len(anchor_grid(shape[1:3], self.manifest.strides))

    def _on_host(self, frame: Any) -> np.ndarray:
        return download(frame, self._stream) if isinstance(frame, DeviceFrame) else frame
