"""Frames from a video file, on disk or at a URL."""

import warnings
from array import array
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.extras import require
from mqa_deploy.core.files import PathLike, existing_file
from mqa_deploy.runtime.media.images import check_size
from mqa_deploy.runtime.media.urls import downloaded, is_web_url, redact
from mqa_deploy.runtime.media.video_damage import DamageWatch, states_its_length
from mqa_deploy.runtime.media.video_frames import FrameClock, FrameConverter

DEFAULT_FPS = 25.0
TIMEOUT_SECONDS = 30.0
# A reader that fails this often in a row is stuck, not passing over a damaged spot.
MAX_FAILED_READS = 1000


class VideoFile:
    """Iterates over upright BGR frames, reading on past damage. Each pass reads the file from its start.

    `times[n]` is the time in seconds of the pass's frame n, once that frame has been read. `frame_count` is what the
    file states or suggests, and 0 if it does neither.

    A pass that meets damage ends with a warning. A caller that uses `check_complete` can clear `warns_of_damage`.
    """

    def __init__(self, path: PathLike, timeout: float = TIMEOUT_SECONDS) -> None:
        self.path = str(path) if is_web_url(path) else existing_file(path, "a video file", max_bytes=1 << 50)
        self.name = str(self.path) if isinstance(self.path, Path) else redact(self.path)
        self.times = array("d")
        self.warns_of_damage = True
        self._timeout = timeout
        self._shortfall = ""
        # The first pass uses this container, so that a URL is requested once.
        self._unread = container = self._open(self.path)
        stream = _video_stream(container)
        self.fps = float(stream.average_rate or stream.guessed_rate or DEFAULT_FPS)
        self.frame_count = stream.frames or round((container.duration or 0) / 1e6 * self.fps)
        self.pixel_aspect = stream.sample_aspect_ratio or 1
        self.has_an_end = isinstance(self.path, Path) or _has_an_end(container, stream)
        if stream.codec_context.width:
            check_size(stream.codec_context.height, stream.codec_context.width, self.name)

    def __iter__(self) -> Iterator[np.ndarray]:
        container = self._unread or self._open(self.path)
        self._unread = None
        is_mp4_at_a_url = isinstance(self.path, str) and "mp4" in container.format.name
        yield from self._read(container)
        if is_mp4_at_a_url and not self.times:
            # An MP4 whose index comes last can only be streamed from a server that lets us go back.
            with downloaded(str(self.path), self._timeout) as copy:
                yield from self._read(self._open(copy))
        if self._shortfall and self.warns_of_damage:
            warnings.warn(self._shortfall, VideoShortfall, stacklevel=2)

    def check_complete(self) -> None:
        """Raise if the last pass met damage, or ended before the file says that it should."""
        if self._shortfall:
            raise DeployError(self._shortfall)

    def close(self) -> None:
        """Only needed for a video that is never read: each pass closes what it opened."""
        if self._unread is not None:
            self._unread.close()
            self._unread = None

    def _open(self, source: Path | str) -> Any:
        av = require("av")
        try:
            if isinstance(source, Path):  # an absolute path cannot be taken for a URL
                container = av.open(str(source.absolute()), metadata_errors="replace")
            else:
                container = av.open(source, metadata_errors="replace", timeout=self._timeout)
        except av.FFmpegError as error:
            if isinstance(error, PermissionError) or (is_web_url(source) and not isinstance(error, ValueError)):
                # FFmpeg's own exception quotes the URL, password included.
                raise DeployError(f"Could not open {self.name}: {error.strerror}. Check that it can be read.") from None
            raise DeployError(f"{self.name} is damaged, or not a video that FFmpeg reads. Try H.264 MP4.") from None
        stream = _video_stream(container)
        if stream is None or stream.codec_context is None:
            container.close()
            raise DeployError(f"{self.name} is damaged, or has no video track that FFmpeg decodes. Try H.264 MP4.")
        return container

    def _read(self, container: Any) -> Iterator[np.ndarray]:
        self.times = array("d")
        self._shortfall = ""
        with container:
            stream = _video_stream(container)
            watch = DamageWatch(container, stream, self.fps)
            clock = FrameClock(container, stream, self.fps)
            convert = FrameConverter(self.name)
            for frame in _decode(container, stream, watch):
                image = convert(frame)
                self.times.append(clock.time_of(frame))
                yield image
            self._shortfall = self._describe_shortfall(watch.problem())

    def _describe_shortfall(self, problem: str) -> str:
        """What to tell the user at the end of a pass. Empty for a sound video."""
        frames_read = len(self.times)
        if not problem and frames_read > 0:
            return ""
        stated = f" of about {self.frame_count}" if self.frame_count > frames_read else ""
        return (
            f"{self.name} is truncated or damaged: {problem or 'no frame decodes'}. "
            f"{frames_read}{stated} frames were read. Copy it again if you need the rest."
        )


class VideoShortfall(UserWarning):
    """A video did not give all its frames whole."""


def finite_video_at(source: object, timeout: float = TIMEOUT_SECONDS) -> VideoFile | None:
    """The video, if `source` is the URL of a file. None for a live stream, and for whatever cannot be opened."""
    if is_web_url(source):
        with suppress(DeployError):
            video = VideoFile(str(source), timeout)
            if video.has_an_end:
                return video
            video.close()
    return None


def _video_stream(container: Any) -> Any:
    """The main video track, never the cover art. None if there is none."""
    cover = require("av").stream.Disposition.attached_pic
    return next((stream for stream in container.streams.video if not stream.disposition & cover), None)


def _has_an_end(container: Any, stream: Any) -> bool:
    if container.format.name in ("hls", "dash"):  # a playlist is a small file even when it is live
        return bool(container.duration)
    if container.format.name == "mpjpeg":  # some cameras state a huge length for this endless format
        return False
    return (container.size or 0) > 0 or states_its_length(container, stream)


def _decode(container: Any, stream: Any, watch: DamageWatch) -> Iterator[Any]:
    """Every frame that can be decoded, in the order in which they are shown."""
    av = require("av")
    decoder = stream.codec_context
    decoder.thread_type = "AUTO"
    for packet in _packets(container, stream, watch):
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError:
            watch.note_damage()
            continue
        if any(frame.is_corrupt for frame in frames):
            watch.note_damage()
        yield from frames


def _packets(container: Any, stream: Any, watch: DamageWatch) -> Iterator[Any]:
    """The track's packets, and then None, which asks a decoder for the frames that it still holds."""
    av = require("av")
    failures = 0
    while failures < MAX_FAILED_READS:
        try:
            for packet in container.demux():
                if packet.size:
                    failures = 0
                    watch.note_packet(packet)
                    # A decoder that fails on a file's last, cut packet drops the sound frames that it still holds.
                    is_cut = packet.is_corrupt and not container.format.name.startswith("mpeg")
                    if packet.stream.index == stream.index and not is_cut:
                        yield packet
            break
        except IndexError:  # PyAV's answer, after the last packet, to a track that appeared in mid-file
            break
        except av.FFmpegError as error:
            if isinstance(error, OSError | av.error.ExitError):  # the disk or the connection is gone
                # Some servers end every file by hanging up. A stated length shows whether all of it came.
                if not states_its_length(container, stream):
                    watch.note_damage()
                break
            watch.note_damage()
            failures += 1
    yield None
