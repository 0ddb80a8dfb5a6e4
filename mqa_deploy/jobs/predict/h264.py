"""Writing an MP4 that browsers play: H.264, 8-bit 4:2:0, with one even size throughout."""

import os
import struct
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.extras import require
from mqa_deploy.core.files import WriteError, writing

TICKS_PER_SECOND = 10_000
# The file is written in fragments that play even after a kill. Closing it turns it into an ordinary MP4.
MUXER_OPTIONS = {"movflags": "hybrid_fragmented+frag_keyframe", "flush_packets": "1"}
# A keyframe, and so a fragment, every 60 frames. The colour tags name the conversion that PyAV makes from BGR.
ENCODER_OPTIONS = {"preset": "superfast", "g": "60", "bf": "0", "colorspace": "smpte170m", "color_range": "tv"}


class H264Writer:
    """The first frame sets the size. A frame of another size is fitted into it, between black bars."""

    def __init__(self, path: Path, fps: float, pixel_aspect: Fraction | int = 1) -> None:
        self._path = path
        self._fps = fps
        self._pixel_aspect = pixel_aspect
        self._av = require("av")
        self._container: Any = None
        self._stream: Any = None
        self._last_tick = -1
        self._has_failed = False
        # Ctrl-C only interrupts the main thread. On another, no frame is ever lost between encoder and file.
        self._thread = ThreadPoolExecutor(1, "mqa-deploy-encoder")
        self._last_write: Future[None] | None = None

    def write(self, image: np.ndarray, seconds: float) -> None:
        """Returns while the frame is encoded, so `image` must stay as it is. A failure is raised by the next call."""
        self._wait()
        self._last_write = self._thread.submit(self._encode, image, seconds)

    def __enter__(self) -> "H264Writer":
        return self

    def __exit__(self, *exception: object) -> None:
        with self._thread:
            self._thread.submit(self._finish).result()
        self._wait()

    def _wait(self) -> None:
        last_write = self._last_write
        self._last_write = None
        if last_write:
            last_write.result()

    def _encode(self, image: np.ndarray, seconds: float) -> None:
        with self._explained():
            if self._stream is None:
                self._start(*image.shape[:2])
            frame = self._av.VideoFrame.from_ndarray(_fit(image, self._stream.height, self._stream.width), "bgr24")
            self._last_tick = max(round(seconds * TICKS_PER_SECOND), self._last_tick + 1)
            frame.pts = self._last_tick
            frame.time_base = Fraction(1, TICKS_PER_SECOND)
            self._mux(self._stream.encode(frame))

    def _finish(self) -> None:
        if self._container is None:
            return
        try:
            if self._stream is not None and not self._has_failed:
                with self._explained():
                    self._mux(self._stream.encode())
                    self._container.close()
        finally:
            with suppress(self._av.FFmpegError):
                self._container.close()
            if self._has_failed and self._path.exists():
                with writing(self._path):
                    _keep_whole_fragments(self._path)

    def _start(self, height: int, width: int) -> None:
        self._container = self._av.open(str(self._path.absolute()), "w", "mp4", container_options=dict(MUXER_OPTIONS))
        rate = Fraction(self._fps).limit_denominator(1001) or 1
        stream = self._container.add_stream("libx264", rate=rate, options=dict(ENCODER_OPTIONS))
        stream.pix_fmt = "yuv420p"  # which needs even sides
        stream.height = height + height % 2
        stream.width = width + width % 2
        stream.time_base = stream.codec_context.time_base = Fraction(1, TICKS_PER_SECOND)
        stream.codec_context.sample_aspect_ratio = Fraction(self._pixel_aspect)
        stream.codec_context.thread_type = "AUTO"
        self._stream = stream

    def _mux(self, packets: list[Any]) -> None:
        for packet in packets:
            packet.duration = max(round(1 / self._fps / packet.time_base), 1)  # it counts only for the last frame
            self._container.mux(packet)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (self._av.FFmpegError, self._av.codec.codec.UnknownCodecError) as error:
            self._has_failed = True
            if isinstance(error, OSError):
                raise WriteError(f"Could not write {self._path}: {error.strerror}. Check the free space.") from error
            raise DeployError(f"Could not encode {self._path} as H.264: {error}. Use --no-draw.") from error


def _fit(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Scaled to fit, and centred between black bars. An odd side that was rounded up only gets one black line."""
    only_needs_rounding = 0 <= height - image.shape[0] <= 1 and 0 <= width - image.shape[1] <= 1
    if not only_needs_rounding:
        scale = min(height / image.shape[0], width / image.shape[1])
        size = max(round(image.shape[1] * scale), 1), max(round(image.shape[0] * scale), 1)
        image = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    rows, columns = height - image.shape[0], width - image.shape[1]
    if not rows and not columns:
        return image
    return np.pad(image, ((rows // 2, rows - rows // 2), (columns // 2, columns - columns // 2), (0, 0)))


def _keep_whole_fragments(path: Path) -> None:
    """Cuts off what a full disk left half written. An MP4 is a row of boxes, and an `mdat` box ends each fragment."""
    size = path.stat().st_size
    position = end_of_frames = 0
    with path.open("rb") as file:
        while len(header := file.read(8)) == 8:
            length, kind = struct.unpack(">I4s", header)
            position += length
            if length < 8 or position > size:
                break
            if kind == b"mdat":
                end_of_frames = position
            file.seek(position)
    if end_of_frames:
        os.truncate(path, end_of_frames)
    else:
        path.unlink()
