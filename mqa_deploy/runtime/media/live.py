"""Frames from a camera, a network stream or a GStreamer pipeline, for as long as they are wanted."""

import atexit
import glob
import logging
import os
import re
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from itertools import takewhile

import cv2
import numpy as np

from mqa_deploy.core.errors import DeployError
from mqa_deploy.runtime.media.urls import redact
from mqa_deploy.runtime.media.video import finite_video_at

log = logging.getLogger("mqa_deploy")

BUFFERED_FRAMES = 32
RETRY_SECONDS = (0.25, 0.5, 1, 2, 5)
_reading: "weakref.WeakSet[LiveSource]" = weakref.WeakSet()


def is_live(source: object) -> bool:
    """Whether `source` is spelt as a camera, a URL or a pipeline. A file or folder that exists is none of these."""
    text = str(source)
    path = os.path.expanduser(text)  # noqa: PTH111 (pathlib raises on a pipeline too long to be a file name)
    if os.path.isfile(path) or os.path.isdir(path):  # noqa: PTH112, PTH113
        return False
    is_pipeline = " ! " in text
    if is_pipeline and glob.has_magic(text) and glob.glob(path):  # noqa: PTH207
        return False
    is_camera = text.isdecimal() or text.startswith("/dev/video")
    is_url = re.match(r"\w{2,}://", text) is not None  # one letter would be a Windows drive
    return is_camera or is_url or is_pipeline


class LiveSource:
    """Iterates over BGR frames until closed, reconnecting whenever the source drops.

    With `latest`, a slow reader gets the newest frame and misses those in between. Without it, frames queue up,
    and once the queue is full the source is left to wait. The URL of a file is not live: it gives every frame once.
    """

    def __init__(self, source: int | str, latest: bool = True, reconnect: bool = True, timeout: float = 10) -> None:
        self.name = redact(source)
        self._source = int(source) if str(source).isdecimal() else str(source)
        self._reconnect = reconnect
        self._timeout = timeout
        self._frames: deque[np.ndarray] = deque(maxlen=1 if latest else None)
        self._changed = threading.Condition()  # guards `_frames` and `_ended`
        self._closed = threading.Event()
        self._ended = False
        self._process = os.getpid()
        self._file = finite_video_at(source, timeout)
        if self._file:
            self.fps = self._file.fps
            self._file_frames = iter(self._file)
            return
        capture = self._open()
        if capture is None:
            raise DeployError(f"Could not open {self.name}. Check that it is on, and the address, user and password.")
        self.fps = capture.get(cv2.CAP_PROP_FPS)
        self._reader = threading.Thread(target=self._read, args=(capture,), name="mqa-deploy-live", daemon=True)
        self._reader.start()
        _reading.add(self)

    def __iter__(self) -> Iterator[np.ndarray]:
        if self._process != os.getpid():
            raise DeployError(
                f"{self.name} was opened before a fork, which left its reader behind. Open it afterwards."
            )
        if self._file:
            return takewhile(lambda _: not self._closed.is_set(), self._file_frames)
        return self._buffered_frames()

    def _buffered_frames(self) -> Iterator[np.ndarray]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._frames or self._ended or self._closed.is_set())
                if self._closed.is_set() or not self._frames:
                    return
                frame = self._frames.popleft()
                self._changed.notify_all()
            yield frame

    def close(self) -> None:
        """Ends the iteration, from any thread."""
        if self._process != os.getpid():
            return  # it is still the parent's
        self._closed.set()
        if self._file:
            self._file.close()
            return
        with self._changed:
            self._changed.notify_all()
        self._reader.join(self._timeout + 1)

    def __enter__(self) -> "LiveSource":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"LiveSource({self.name!r})"

    def _open(self) -> cv2.VideoCapture | None:
        source = self._source
        if isinstance(source, int) or source.startswith("/dev/"):
            capture = cv2.VideoCapture(source)
        elif " ! " in source and not os.path.isfile(source):  # noqa: PTH113
            if not cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER):
                raise DeployError(
                    "This OpenCV was built without GStreamer, as pip's builds are. Use JetPack's or your system's."
                )
            capture = cv2.VideoCapture(source, cv2.CAP_GSTREAMER)
        else:
            # With the backend named, OpenCV does not try others, whose errors would quote the URL.
            limit = int(1000 * self._timeout)
            waits = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, limit, cv2.CAP_PROP_READ_TIMEOUT_MSEC, limit]
            capture = cv2.VideoCapture(source, cv2.CAP_FFMPEG, waits)
        return capture if capture.isOpened() else None

    def _read(self, capture: cv2.VideoCapture | None) -> None:
        """The reading thread. `capture` is None after an attempt to reconnect has failed."""
        failures = 0
        try:
            while not self._closed.is_set():
                if capture is not None:
                    _, frame = capture.read()
                    if frame is not None:
                        failures = 0
                        self._offer(frame)
                        continue
                    capture.release()
                if not self._reconnect:
                    return
                capture = self._open_again(failures)
                failures += 1
        finally:
            if capture is not None:
                capture.release()
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def _open_again(self, failures: int) -> cv2.VideoCapture | None:
        """Waits first, and longer after each failure in a row."""
        if failures == 0:
            log.warning("Lost %s; reconnecting.", self.name)
        was_closed = self._closed.wait(RETRY_SECONDS[min(failures, len(RETRY_SECONDS) - 1)])
        return None if was_closed else self._open()

    def _offer(self, frame: np.ndarray) -> None:
        with self._changed:
            self._changed.wait_for(lambda: len(self._frames) < BUFFERED_FRAMES or self._closed.is_set())
            self._frames.append(frame)
            self._changed.notify_all()


@atexit.register
def _close_at_exit() -> None:
    """A thread that is still inside OpenCV when Python shuts down aborts the process."""
    for source in list(_reading):
        source.close()
