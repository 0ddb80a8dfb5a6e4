"""One stream and its buffers, around any network that can enqueue itself on a CUDA stream."""

import math
import time
import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from mqa_deploy.errors import DeployError
from mqa_deploy.runtime.backends.base import Outputs, Runner
from mqa_deploy.runtime.cuda.driver import DeviceMemory, Gpu, Graph, PinnedMemory, Stream, call
from mqa_deploy.runtime.cuda.frames import DeviceFrame
from mqa_deploy.runtime.cuda.kernels import Kernels
from mqa_deploy.runtime.decode import Candidates, anchor_grid, decode
from mqa_deploy.runtime.letterbox import Placement, paint, place
from mqa_deploy.runtime.manifest import Manifest

Shape = tuple[int, int, int, int]


class Network(Protocol):
    def bind(self, shape: Shape, images: int, boxes: int, logits: int, stream: Stream) -> None:
        """Prepare for one input shape. The three numbers are device addresses."""

    def enqueue(self, stream: Stream) -> None: ...

    def report_layers(self, report: Callable[[str, float], None]) -> None:
        """From now on, give each layer's name and milliseconds to `report` after every run."""


class CudaRunner(Runner):
    """The plain path uploads a canvas painted by OpenCV, runs the network and downloads all its outputs.

    With `kernels`, candidates are picked on the GPU, the launches are replayed as one graph, and frames may be
    letterboxed there too. Call every method with the GPU's context current.
    """

    def __init__(self, manifest: Manifest, gpu: Gpu, network: Network, largest: Shape) -> None:
        super().__init__(manifest)
        self.kernels: Kernels | None = None
        self._gpu, self._network, self._stream = gpu, network, Stream(gpu)
        rows, classes = largest[0] * len(anchor_grid(largest[1:3], manifest.strides)), len(manifest.names)
        self._host_images = PinnedMemory(gpu, math.prod(largest))
        self._device_images = self._host_images if gpu.shares_memory else DeviceMemory(gpu, math.prod(largest))
        self._boxes, self._logits = DeviceMemory(gpu, rows * 16), DeviceMemory(gpu, rows * classes * 4)
        self._results = PinnedMemory(gpu, rows * (5 + classes) * 4)
        self._control_size = 4 * (1 + largest[0])
        self._control = DeviceMemory(gpu, self._control_size)
        self._control_in, self._control_out = (PinnedMemory(gpu, self._control_size) for _ in range(2))
        self._control_in.array((1 + largest[0],), np.int32)[:] = 0
        self._staging: tuple[PinnedMemory, PinnedMemory | DeviceMemory] | None = None
        self._shape: Shape | None = None
        self._graph: Graph | None = None
        self._runs_at_shape = 0
        self._paints_on_gpu: dict[Placement, bool] = {}

    def prepare(self, shape: Shape) -> None:
        if shape == self._shape:
            return
        self._shape, self._graph, self._runs_at_shape = None, None, 0
        self._network.bind(shape, self._device_images.address, self._boxes.address, self._logits.address, self._stream)
        self._shape, self.images = shape, self._host_images.array(shape, np.uint8)
        self._anchors = anchor_grid(shape[1:3], self.manifest.strides)
        self._logits_shape = (shape[0], len(self._anchors), len(self.manifest.names))

    def speed_up(self, kernels: Kernels) -> None:
        """Use the fast path if, on this GPU, it gives what the plain one gives."""
        frame = _check_frame(self.manifest.channels)
        frames = [frame] * len(self.images)
        placements = [place(frame.shape[:2], self.manifest, self.images.shape[1:3])] * len(frames)
        try:
            self.load(frames, placements, 0)
            floor = float(np.quantile(self.infer()[1][0].max(axis=1), 0.9))
            answers: list[Any] = []
            for self.kernels in (None, kernels, kernels, kernels):  # the last is a replayed graph
                self._paints_on_gpu = {placements[0]: False}
                self.load(frames, placements, floor)
                self.run()
                answers.append(self.candidates(len(frames) - 1))
            if not all(np.array_equal(*pair) for answer in answers for pair in zip(answer, answers[0], strict=True)):
                raise DeployError("its answers differ from the plain path's")
            if self._gpu_paint_error(frame, placements[0]) > 1:
                raise DeployError("its letterbox differs from OpenCV's")
        except DeployError as error:
            warnings.warn(f"The fast GPU path is off, so detection is slower but no different: {error}", stacklevel=2)
            self.kernels = self._graph = None
        self._paints_on_gpu = {}

    def load(self, frames: Sequence[Any], placements: Sequence[Placement], logit_floor: float) -> None:
        self.logit_floor = logit_floor
        self._control_in.array((1,), np.float32)[0] = logit_floor
        for slot, (frame, placement) in enumerate(zip(frames, placements, strict=True)):
            if isinstance(frame, DeviceFrame):
                call("cuCtxSynchronize")  # whoever wrote the frame may still be doing so, on a stream we cannot know
                self._paint_on_gpu(frame, placement, slot)
            elif self.kernels and self._is_faster_on_gpu(frame, placement, slot):
                self._paint_on_gpu(frame, placement, slot)
            else:
                self._paint_on_cpu(frame, placement, slot)

    def run(self) -> None:
        if self.kernels is None:
            self._outputs = self._run_and_download()
            return
        # A network may allocate in its first run at a shape, which a graph cannot hold.
        if self._graph is None and self._runs_at_shape:
            self._graph = self._stream.record(self._enqueue_and_select)
        if self._graph:
            self._graph.launch(self._stream)
        else:
            self._enqueue_and_select()
        self._stream.wait()
        self._runs_at_shape += 1

    def candidates(self, index: int) -> Candidates:
        if self.kernels is None:
            return super().candidates(index)
        batch, anchors, classes = self._logits_shape
        count = self._control_out.array((1 + batch,), np.int32)[1 + index]
        rows = self._results.array((batch, anchors, 5 + classes), np.float32)[index, :count]
        rows = rows[np.argsort(rows[:, 0])]  # threads finish in any order, and ties must not depend on it
        return decode(rows[:, 1:5], rows[:, 5:], self._anchors[rows[:, 0].astype(np.intp)])._replace(anchors=anchors)

    def infer(self) -> Outputs:
        for slot in range(len(self.images)):
            self._upload(slot)
        return self._run_and_download()

    def _run_and_download(self) -> Outputs:
        batch, anchors, classes = self._logits_shape
        split = batch * anchors * 4
        self._network.enqueue(self._stream)
        self._stream.download(self._results.host, self._boxes.address, split * 4)
        self._stream.download(self._results.host + split * 4, self._logits.address, batch * anchors * classes * 4)
        self._stream.wait()
        numbers = self._results.array((batch * anchors * (4 + classes),), np.float32)
        return numbers[:split].reshape(batch, anchors, 4), numbers[split:].reshape(self._logits_shape)

    def _enqueue_and_select(self) -> None:
        assert self.kernels is not None
        stream, control = self._stream, self._control.address
        stream.upload(control, self._control_in.host, self._control_size)
        self._network.enqueue(stream)
        boxes, logits = self._boxes.address, self._logits.address
        self.kernels.select(stream, boxes, logits, self._logits_shape, control, self._results.address)
        stream.download(self._control_out.host, control, self._control_size)

    def _upload(self, slot: int) -> None:
        size = self.images[0].nbytes
        if self._device_images is not self._host_images:
            self._stream.upload(self._device_images.address + slot * size, self._host_images.host + slot * size, size)

    def _paint_on_cpu(self, frame: np.ndarray, placement: Placement, slot: int) -> None:
        paint(frame, placement, self.images[slot])
        self._upload(slot)

    def _paint_on_gpu(self, frame: Any, placement: Placement, slot: int) -> None:
        if self.kernels is None:
            raise DeployError("A frame on the GPU needs the fast GPU path, which is off. Pass frame.cpu().numpy().")
        if not isinstance(frame, DeviceFrame):
            frame = self._stage(frame)
        self.kernels.letterbox(
            self._stream, frame, placement, self._device_images.address + slot * self.images[0].nbytes
        )
        self._stream.wait()  # the frame's memory may be reused as soon as `load` returns

    def _stage(self, frame: np.ndarray) -> DeviceFrame:
        if self._staging is None or self._staging[0].size < frame.nbytes:
            host = PinnedMemory(self._gpu, frame.nbytes)
            self._staging = host, host if self._gpu.shares_memory else DeviceMemory(self._gpu, frame.nbytes)
        host, device = self._staging
        host.array(frame.shape, np.uint8)[:] = frame
        if device is not host:
            self._stream.upload(device.address, host.host, frame.nbytes)
        height, width, channels = frame.shape
        return DeviceFrame(device.address, (height, width, channels), (width * channels, channels, 1))

    def _gpu_paint_error(self, frame: np.ndarray, placement: Placement, slot: int = 0) -> int:
        """The largest difference between the kernel's canvas and OpenCV's."""
        expected, size = np.empty_like(self.images[slot]), self.images[0].nbytes
        paint(frame, placement, expected)
        self._paint_on_gpu(frame, placement, slot)
        if self._device_images is not self._host_images:
            self._stream.download(self._host_images.host + slot * size, self._device_images.address + slot * size, size)
            self._stream.wait()
        return int(np.abs(self.images[slot].astype(np.int16) - expected).max())

    def _is_faster_on_gpu(self, frame: np.ndarray, placement: Placement, slot: int) -> bool:
        """Uploading a whole frame can cost more than resizing it first, so a steady stream's size is timed once.

        The kernel is used for host frames only where it matches this OpenCV build byte for byte.
        """
        if placement not in self._paints_on_gpu:
            if self._runs_at_shape < 8 or len(self._paints_on_gpu) >= 8:
                return False
            seconds = {self._paint_on_gpu: math.inf, self._paint_on_cpu: math.inf}
            for method in [*seconds] * 3:
                start = time.perf_counter()
                method(frame, placement, slot)
                self._stream.wait()
                seconds[method] = min(seconds[method], time.perf_counter() - start)
            noise = np.random.default_rng(0).integers(0, 256, frame.shape, np.uint8)
            is_faster = seconds[self._paint_on_gpu] < seconds[self._paint_on_cpu]
            self._paints_on_gpu[placement] = is_faster and self._gpu_paint_error(noise, placement, slot) == 0
        return self._paints_on_gpu[placement]


@lru_cache(maxsize=2)
def _check_frame(channels: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (481, 853, channels), np.uint8)
