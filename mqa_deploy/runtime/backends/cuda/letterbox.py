"""Letterboxing a frame that is already on the GPU, with OpenCV's own integer arithmetic."""

import math
from ctypes import c_int, c_longlong, c_void_p

import numpy as np

from mqa_deploy.core.manifest import Canvas
from mqa_deploy.runtime.backends.cuda.driver import DeviceMemory, Gpu, InputMemory, PinnedMemory, Stream
from mqa_deploy.runtime.backends.cuda.kernels import Kernels
from mqa_deploy.runtime.backends.pools import RecentCache
from mqa_deploy.runtime.letterbox import PADDING, Letterbox, paint
from mqa_deploy.runtime.media.images import DeviceFrame

WEIGHT_OF_ONE = 2048
TAP_BYTES = 16
REMEMBERED_SIZES = 1024


def linear_taps(source_size: int, target_size: int, is_column: bool) -> np.ndarray:
    """[target_size, 4]: the two source pixels that cv2.resize mixes for each result, and their weights.

    OpenCV places them in double precision, which a Jetson's GPU does very slowly, so that is done here, once.
    """
    scale = 1 / (target_size / source_size)
    position = ((np.arange(target_size) + 0.5) * scale - 0.5).astype(np.float32)
    first = np.floor(position)
    fraction = position - first
    if is_column:  # at a border OpenCV moves a column's weight, but only clamps a row
        fraction[(first < 0) | (first >= source_size - 1)] = 0
    pixels = np.clip([first, first + 1], 0, source_size - 1)
    weights = np.rint([(1 - fraction) * WEIGHT_OF_ONE, fraction * WEIGHT_OF_ONE])
    return np.concatenate([pixels, weights]).T.astype(np.int32)


class GpuLetterbox:
    def __init__(self, gpu: Gpu, kernels: Kernels, stream: Stream, largest: Canvas, channels: int) -> None:
        self._gpu, self._kernels, self._stream, self._channels = gpu, kernels, stream, channels
        size = sum(largest) * TAP_BYTES
        self._host_taps, self._taps = PinnedMemory(gpu, size), DeviceMemory(gpu, size)
        self._taps_are_for: Letterbox | None = None
        self._matches: RecentCache[bool] = RecentCache(REMEMBERED_SIZES)

    def matches_opencv(self, letterbox: Letterbox) -> bool:
        """Some OpenCV builds round differently at some scales, so each frame size is tried once on noise."""
        return self._matches.get(letterbox, lambda: self._try_on_noise(letterbox))

    def paint(self, frame: DeviceFrame, letterbox: Letterbox, canvas: int) -> None:
        """`canvas` is a device address. The frame's memory may be reused as soon as this returns."""
        self._upload_taps(letterbox)
        arguments = [
            (frame.address, c_void_p),
            *((stride, c_longlong) for stride in frame.strides),
            (self._taps.address, c_void_p),
            *((number, c_int) for number in (*letterbox.resized, letterbox.top, letterbox.left)),
            (canvas, c_void_p),
            *((number, c_int) for number in (*letterbox.canvas, self._channels, PADDING)),
        ]
        self._kernels.launch("letterbox", self._stream, math.prod(letterbox.canvas), arguments)
        self._stream.wait()

    def _upload_taps(self, letterbox: Letterbox) -> None:
        if letterbox == self._taps_are_for:
            return
        rows = linear_taps(letterbox.original[0], letterbox.resized[0], is_column=False)
        columns = linear_taps(letterbox.original[1], letterbox.resized[1], is_column=True)
        taps = self._host_taps.array((len(rows) + len(columns), 4), np.int32)
        self._taps_are_for, taps[:] = None, np.concatenate([rows, columns])
        self._stream.upload(self._taps.address, self._host_taps.host, taps.nbytes)
        self._taps_are_for = letterbox

    def _try_on_noise(self, letterbox: Letterbox) -> bool:
        (height, width), channels = letterbox.original, self._channels
        noise = np.random.default_rng(0).integers(0, 256, (height, width, channels), np.uint8)
        expected = np.empty((*letterbox.canvas, channels), np.uint8)
        paint(noise, letterbox, expected)
        source, result = InputMemory(self._gpu, noise.nbytes), PinnedMemory(self._gpu, expected.nbytes)
        source.pinned.array(noise.shape, np.uint8)[:] = noise
        source.upload(self._stream, 0, noise.nbytes)
        frame = DeviceFrame(source.address, (height, width, channels), (width * channels, channels, 1))
        self.paint(frame, letterbox, result.address)
        return np.array_equal(result.array(expected.shape, np.uint8), expected)
