"""Frames from a video file."""

import warnings
from collections.abc import Iterator

import cv2
import numpy as np

from mqa_deploy.errors import DeployError
from mqa_deploy.files import PathLike, existing_file
from mqa_deploy.runtime.images import check_size


class VideoFile:
    """Iterates over BGR frames. Each pass reads the file from its start."""

    _shortfall = ""

    def __init__(self, path: PathLike) -> None:
        self.path = existing_file(path, "a video file", max_bytes=1 << 50)
        capture = self._open()
        self.fps = capture.get(cv2.CAP_PROP_FPS) or 25.0
        self.frame_count = max(int(capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)
        height, width = int(capture.get(cv2.CAP_PROP_FRAME_HEIGHT)), int(capture.get(cv2.CAP_PROP_FRAME_WIDTH))
        capture.release()
        check_size(height, width, str(self.path))

    def __iter__(self) -> Iterator[np.ndarray]:
        capture, count = self._open(), 0
        try:
            while (frame := capture.read()[1]) is not None:
                count += 1
                yield frame
        finally:
            capture.release()
        # Only MP4, MOV and AVI store a count; other containers' are estimates. Edit lists hide a few frames.
        is_counted = self.path.suffix.lower() in (".mp4", ".m4v", ".mov", ".avi")
        if count == 0 or (is_counted and count < 0.9 * self.frame_count - self.fps):
            self._shortfall = f"{self.path} is truncated or damaged: {count} of its {self.frame_count} frames decode."
            warnings.warn(self._shortfall, stacklevel=2)

    def check_complete(self) -> None:
        """Raise if the last pass ended early, as it does in a truncated file."""
        if self._shortfall:
            raise DeployError(self._shortfall)

    def _open(self) -> cv2.VideoCapture:
        # An absolute path cannot be taken for a URL or a pipeline.
        capture = cv2.VideoCapture(str(self.path.resolve()))
        if not capture.isOpened():
            raise DeployError(f"{self.path} is damaged, or in a format that this OpenCV cannot decode. Try H.264 MP4.")
        return capture
