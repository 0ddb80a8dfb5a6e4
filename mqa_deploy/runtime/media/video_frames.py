"""A decoded frame as a player shows it: at its own time, and the right way up."""

from typing import Any

import cv2
import numpy as np

from mqa_deploy.core.extras import require
from mqa_deploy.runtime.media.pixels import check_size


class FrameClock:
    """Seconds from the video's start. They always rise, also where the file's timestamps restart or are missing."""

    def __init__(self, container: Any, stream: Any, fps: float) -> None:
        self._tick = float(stream.time_base)
        self._frame_seconds = 1 / fps
        self._last: float | None = None
        self._expected = 0.0
        # These formats store decoding times only, from which FFmpeg guesses display times that can be out of order.
        self._uses_dts = container.format.name in ("avi", "asf")
        # A frame's stated time plus this is its time from the start.
        self._offset: float | None = None
        if stream.start_time is not None and not self._uses_dts:
            self._offset = -stream.start_time * self._tick

    def time_of(self, frame: Any) -> float:
        stamp = frame.dts if self._uses_dts else frame.pts
        time = self._expected
        if stamp is not None:
            stated = stamp * self._tick
            if self._offset is not None and self._is_later(stated + self._offset):
                time = stated + self._offset
            else:  # the timestamps begin, or begin again, with this frame
                self._offset = time - stated
        duration = frame.duration * self._tick if frame.duration > 0 else self._frame_seconds
        self._last = time
        self._expected = time + duration
        return time

    def _is_later(self, time: float) -> bool:
        return time >= 0 if self._last is None else time > self._last


class FrameConverter:
    """Makes BGR arrays of decoded frames, turned and mirrored as a player shows them."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._reformatter = require("av.video.reformatter").VideoReformatter()  # keeps its tables between frames
        self._rotation: int | None = None
        self._matrix = np.eye(2)

    def __call__(self, frame: Any) -> np.ndarray:
        check_size(frame.height, frame.width, f"A frame of {self._name}")
        if frame.rotation != self._rotation:
            self._rotation = frame.rotation
            self._matrix = _display_matrix(frame)
        image = self._reformatter.reformat(frame, format="bgr24").to_ndarray()
        return np.ascontiguousarray(_upright(image, self._matrix))


def _display_matrix(frame: Any) -> np.ndarray:
    """[2, 2]: a stored pixel at (x, y) is shown at (x, y) @ matrix, up to a scale and a shift."""
    data = frame.side_data.get("DISPLAYMATRIX")
    return np.eye(2) if data is None else np.frombuffer(bytes(data), np.int32).reshape(3, 3)[:2, :2]


def _upright(image: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):  # a quarter turn swaps the axes
        image = cv2.transpose(image)
        matrix = matrix[::-1]
    if matrix[0, 0] < 0:
        image = cv2.flip(image, 1)
    if matrix[1, 1] < 0:
        image = cv2.flip(image, 0)
    return image
