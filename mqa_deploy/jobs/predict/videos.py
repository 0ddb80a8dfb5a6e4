"""Detecting in a video, and saving one line of JSON for each frame and an annotated copy."""

from collections.abc import Generator, Iterable
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from mqa_deploy.jobs.predict.folder import OutputFolder, Saving
from mqa_deploy.jobs.predict.growing import JsonLines, Record, read_lines
from mqa_deploy.jobs.predict.h264 import H264Writer
from mqa_deploy.jobs.predict.inputs import Input, Stamp
from mqa_deploy.runtime import Detections, Detector, draw
from mqa_deploy.runtime.media.video import VideoFile


def video_outputs(file: Input, saving: Saving) -> list[Path]:
    return [_lines_name(file), _drawn_name(file)] if saving.drawn else [_lines_name(file)]


def detect_video(detector: Detector, video: VideoFile) -> Generator[Record, None, None]:
    for index, found in enumerate(detector.stream(video)):
        yield _record(video, index, found)


def is_finished(folder: OutputFolder, file: Input, stamp: Stamp) -> bool:
    """Whether an earlier run saved the whole of this video, and found nothing wrong with it."""
    is_there = all(map(folder.owns, video_outputs(file, folder.saving)))
    return is_there and _last_note(folder, file) == _note(file, stamp, finished=True)


def save_video(
    detector: Detector, video: VideoFile, file: Input, stamp: Stamp, folder: OutputFolder
) -> Generator[Record, None, None]:
    """Yields each new frame's record once it is saved. Frames that an earlier run saved are not detected again."""
    kept_frames, kept_bytes = _saved_part(folder, file, stamp)
    with ExitStack() as stack:
        lines_path = stack.enter_context(folder.growing(_lines_name(file), keep=kept_frames > 0))
        lines = stack.enter_context(closing(JsonLines(lines_path, keep=kept_bytes)))
        folder.note_progress(_note(file, stamp, finished=False))
        writer = None
        if folder.saving.drawn:
            drawn_path = stack.enter_context(folder.growing(_drawn_name(file)))
            writer = stack.enter_context(H264Writer(drawn_path, video.fps, video.pixel_aspect))
        frames: Iterable[np.ndarray] = video
        if kept_frames:
            frames = iter(video)  # one pass, which the detector takes over where the replay ends
            _replay(lines_path, frames, writer, detector.names)
        for index, found in enumerate(detector.stream(frames, keep_images=writer is not None), kept_frames):
            record = _record(video, index, found)
            if writer and found.image is not None:
                writer.write(draw(found.image, found), record["time"])
            lines.log(record)
            yield record
    video.check_complete()
    folder.note_progress(_note(file, stamp, finished=True))


def _saved_part(folder: OutputFolder, file: Input, stamp: Stamp) -> tuple[int, int]:
    """The frames, and the bytes, of the JSON Lines that an earlier run left for this same video."""
    note = _last_note(folder, file)
    if note is None or note["stamp"] != stamp or not folder.owns(_lines_name(file)):
        return 0, 0
    frames = size = 0
    for _, end_of_line in read_lines(folder.path / _lines_name(file)):
        frames += 1
        size = end_of_line
    return frames, size


def _replay(lines: Path, frames: Iterable[np.ndarray], writer: H264Writer | None, names: tuple[str, ...]) -> None:
    """Passes over the saved frames. An MP4 cannot be added to, so they are drawn again from their records."""
    for (record, _), image in zip(read_lines(lines), frames, strict=False):
        if writer:
            writer.write(draw(image, _detections_of(record, names)), record["time"])


def _record(video: VideoFile, index: int, found: Detections) -> Record:
    return {**found.to_dict(), "path": video.name, "frame": index, "time": round(video.times[index], 6)}


def _detections_of(record: Record, names: tuple[str, ...]) -> Detections:
    rows = record["detections"]
    return Detections(
        xyxy=np.array([row["xyxy"] for row in rows], np.float32).reshape(-1, 4),
        confidence=np.array([row["confidence"] for row in rows], np.float32),
        class_id=np.array([row["class_id"] for row in rows], np.int64),
        names=names,
        image_size=(record["height"], record["width"]),
    )


def _note(file: Input, stamp: Stamp, finished: bool) -> Record:
    return {"video": file.name.as_posix(), "stamp": stamp, "finished": finished}


def _last_note(folder: OutputFolder, file: Input) -> Record | None:
    name = file.name.as_posix()
    return next((note for note in reversed(folder.finished) if note.get("video") == name), None)


def _lines_name(file: Input) -> Path:
    return file.name.with_name(f"{file.name.name}.jsonl")


def _drawn_name(file: Input) -> Path:
    return file.name if file.name.suffix.lower() == ".mp4" else file.name.with_name(f"{file.name.name}.mp4")
