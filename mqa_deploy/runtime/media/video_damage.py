"""Noticing that a video has lost frames. FFmpeg passes over most damage, and ends a cut file, without an error."""

from pathlib import Path
from typing import Any

# In these formats packets follow one another with only a few bytes of headers between them.
TIGHTLY_PACKED = ("matroska,webm", "flv")
MAX_HEADER_BYTES = 256
# Muxers round a file's duration, and count the audio's padding in it.
DURATION_SLACK_SECONDS = 0.1
# The flag at a seam comes up to this many packets before the second stream's first keyframe.
SEAM_PACKETS = 2
# An MPEG transport stream is a row of equal blocks, each with the byte "G" at one place: (block size, place).
TRANSPORT_LAYOUTS = ((188, 0), (192, 4), (204, 0))
BLOCKS_PER_READ = 8192


def states_its_length(container: Any, stream: Any) -> bool:
    """Whether the header gives the length. When FFmpeg has to estimate it, it gives each track a duration too."""
    return stream.frames > 0 or (bool(container.duration) and stream.duration is None)


class DamageWatch:
    """Follows one pass over a file's packets, those of other tracks included."""

    def __init__(self, container: Any, stream: Any, fps: float) -> None:
        self._container = container
        self._stream = stream
        self._frame_seconds = 1 / fps
        self._first_damage: float | None = None
        self._video_packets = 0
        self._flagged_packet: int | None = None
        self._video_start: float | None = None
        self._video_end = self._file_end = 0.0
        self._position = self._next_position = self._skipped_bytes = 0
        # WebM keeps transparency between the packets.
        has_alpha = "alpha_mode" in map(str.lower, stream.metadata)
        self._is_tightly_packed = container.format.name in TIGHTLY_PACKED and not has_alpha

    def note_damage(self) -> None:
        if self._first_damage is None:
            self._first_damage = self._video_end - (self._video_start or 0)

    def note_packet(self, packet: Any) -> None:
        self._follow_position(packet)
        is_video = packet.stream.index == self._stream.index
        if is_video:
            self._video_packets += 1
            self._follow_flag(packet)
        stamp = packet.dts if packet.pts is None else packet.pts
        if stamp is None:
            return
        tick = float(packet.time_base)
        start = stamp * tick
        end = start + (packet.duration * tick if packet.duration else self._frame_seconds)
        self._file_end = max(self._file_end, end)
        if is_video:
            self._follow_video(start, end)

    def problem(self) -> str:
        """What was wrong with the pass, once it has ended. Empty for a sound file."""
        if self._flagged_packet is not None:
            self.note_damage()
        if self._ends_early():
            return "it holds less than its header states"
        if self._first_damage is not None:
            return f"frames are missing or broken, first near {self._first_damage:.1f} s"
        if self._container.format.name == "mpegts" and _has_broken_blocks(self._container.name):
            return "some of its data is cut off or overwritten"
        return ""

    def _follow_position(self, packet: Any) -> None:
        """Notes the largest gap in the file, in bytes, between two packets since the last video packet."""
        if packet.pos is None:
            return
        if packet.pos != self._position:  # several short audio packets can share one position
            self._skipped_bytes = max(self._skipped_bytes, packet.pos - self._next_position)
            self._position = self._next_position = packet.pos
        self._next_position += packet.size

    def _follow_flag(self, packet: Any) -> None:
        """FFmpeg flags broken packets, and also the seam between two transport streams that were joined."""
        if self._flagged_packet is not None:
            starts_afresh = packet.is_keyframe and packet.pts is not None
            if starts_afresh and not self._is_after_a_pause(float(packet.pts * packet.time_base)):
                self._flagged_packet = None
            elif self._video_packets - self._flagged_packet >= SEAM_PACKETS:
                self.note_damage()
        if packet.is_corrupt and self._container.format.name != "mpegts":
            self.note_damage()
        elif packet.is_corrupt and self._flagged_packet is None:
            self._flagged_packet = self._video_packets

    def _follow_video(self, start: float, end: float) -> None:
        # A pause alone is a variable frame rate. With bytes that the reader skipped, it is a hole.
        if self._video_start is None:
            self._video_start = start
        elif self._is_tightly_packed and self._skipped_bytes > MAX_HEADER_BYTES and self._is_after_a_pause(start):
            self.note_damage()
        self._video_end = max(self._video_end, end)
        self._skipped_bytes = 0

    def _is_after_a_pause(self, start: float) -> bool:
        return start - self._video_end > self._frame_seconds / 2

    def _ends_early(self) -> bool:
        container, stream = self._container, self._stream
        if not states_its_length(container, stream):
            return False
        if not stream.frames:
            return container.duration / 1e6 - self._file_end > self._frame_seconds + DURATION_SLACK_SECONDS
        # The count alone proves nothing: it includes frames that an MP4's edit list cuts, and an AVI's empty ones.
        if self._video_packets >= stream.frames:
            return False
        end_tick = (stream.start_time or 0) + (stream.duration or 0)
        if container.format.name == "avi":  # each of its frames lasts one tick
            end_tick = stream.frames
        return self._is_after_a_pause(float(end_tick * stream.time_base))


def _has_broken_blocks(source: str) -> bool:
    """A transport stream states no length, so only its blocks show a cut or a hole. A URL is not fetched again."""
    path = Path(source)
    if not (path.is_absolute() and path.is_file()):
        return False
    with path.open("rb") as file:
        head = file.read(2048)
        for size, place in TRANSPORT_LAYOUTS:
            if _are_marked(head, size, place):
                file.seek(0)
                while chunk := file.read(size * BLOCKS_PER_READ):
                    if len(chunk) % size != 0 or not _are_marked(chunk, size, place):
                        return True
                return False
    return False


def _are_marked(blocks: bytes, size: int, place: int) -> bool:
    return set(blocks[place::size]) == set(b"G")
