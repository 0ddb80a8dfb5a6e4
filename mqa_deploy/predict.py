"""Running a Detector over files, folders, videos and live sources, and saving what it finds."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import cv2
import numpy as np

from mqa_deploy.errors import DeployError
from mqa_deploy.files import staged, write_files
from mqa_deploy.runtime import Detections, Detector
from mqa_deploy.runtime.drawing import WRITABLE_SUFFIXES, draw, write_picture
from mqa_deploy.runtime.live import LiveSource
from mqa_deploy.runtime.sources import IMAGE_SUFFIXES, VIDEO_SUFFIXES, find_files, is_video
from mqa_deploy.runtime.video import VideoFile

FORMATS = ("json", "coco", "yolo")
# Models trained on COCO number its 80 classes without the gaps that its files have.
COCO_CATEGORY_IDS = [id_ for id_ in range(1, 91) if id_ not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


@dataclass(frozen=True)
class Saving:
    folder: Path
    formats: Sequence[str] = ("json",)
    drawn: bool = True


class Inputs:
    """The files that the sources name, and each one's name under the output folder."""

    def __init__(self, sources: Sequence[str], saving: Saving | None = None) -> None:
        found = []
        for source in sources:
            files = find_files(source, IMAGE_SUFFIXES | VIDEO_SUFFIXES)
            if saving and Path(source).resolve() in saving.folder.resolve().parents:  # not an earlier run's output
                files = [file for file in files if saving.folder.resolve() not in file.resolve().parents]
            found += files
        if not found:
            raise DeployError("Found nothing to read outside the --save folder.")
        files = list(dict.fromkeys(found))
        self.pictures, self.videos = [f for f in files if not is_video(f)], [f for f in files if is_video(f)]
        self._root = Path(os.path.commonpath({os.path.abspath(file.parent) for file in files}))  # noqa: PTH100
        if saving:
            self._check_outputs(files, saving)

    def relative(self, file: Path | str) -> Path:
        return Path(os.path.abspath(file)).relative_to(self._root)  # noqa: PTH100 (links must not be followed)

    def drawn_name(self, file: Path | str) -> Path:
        name = self.relative(file)
        kept, added = ((".mp4",), ".mp4") if is_video(name) else (WRITABLE_SUFFIXES, ".jpg")
        return name if name.suffix.lower() in kept else name.with_name(name.name + added)

    def label_name(self, file: Path | str) -> Path:
        """Not under labels/, where a data set's own labels could be."""
        return "yolo" / self.relative(file).with_suffix(".txt")

    def _check_outputs(self, files: list[Path], saving: Saving) -> None:
        if saving.folder.exists() and not saving.folder.is_dir():
            raise DeployError(f"--save {saving.folder} is a file; expected a folder.")
        names = [self.drawn_name(file) for file in files if saving.drawn]
        names += [self.label_name(file) for file in self.pictures if "yolo" in saving.formats]
        if twice := next((name for name, count in Counter(names).items() if count > 1), None):
            raise DeployError(f"Two inputs would both be saved as {twice}. Rename one.")
        existing = [path for name in names if (path := saving.folder / name).exists()]
        inputs = {file.resolve() for file in files} if existing else set()
        if clash := next((path for path in existing if path.resolve() in inputs), None):
            raise DeployError(f"Saving there would overwrite the input {clash}. Choose another --save folder.")


def predict_pictures(
    detector: Detector, inputs: Inputs, saving: Saving | None, on_error: Callable[[DeployError], None]
) -> Iterator[Detections]:
    """Yields each picture's result once it is saved. The JSON files appear, whole, at the end."""
    results = detector.stream(inputs.pictures, keep_images=bool(saving and saving.drawn), on_error=on_error)
    if saving is None or not inputs.pictures:
        yield from results
        return
    is_coco = len(detector.names) == 80 and (detector.names[0], detector.names[-1]) == ("person", "toothbrush")
    with ExitStack() as stack:
        files = {"json": "detections.json", "coco": "coco.json"}
        add = {
            key: stack.enter_context(_json_array(saving.folder / files[key])) for key in files if key in saving.formats
        }
        for found in results:
            path = found.path or ""
            if "json" in add:
                add["json"]([found.to_dict()])
            if "coco" in add:
                stem = Path(path).stem
                image_id = int(stem) if stem.isdecimal() else inputs.relative(path).as_posix()
                add["coco"](found.to_coco(image_id, COCO_CATEGORY_IDS if is_coco else None))
            if "yolo" in saving.formats:
                write_files({saving.folder / inputs.label_name(path): found.to_yolo().encode()}, durable=False)
            if found.image is not None:
                write_picture(saving.folder / inputs.drawn_name(path), draw(found.image, found))
            yield found


def predict_video(
    detector: Detector, video: VideoFile, inputs: Inputs, saving: Saving | None
) -> Iterator[dict[str, Any]]:
    """Yields each frame's JSON record. The annotated video and the JSON Lines appear, whole, at the end."""
    with ExitStack() as stack:
        lines = write_frame = None
        if saving:
            name = inputs.relative(video.path)
            lines = stack.enter_context(_text_file(saving.folder / name.with_name(f"{name.name}.jsonl")))
        if saving and saving.drawn:
            write_frame = stack.enter_context(_video_file(saving.folder / inputs.drawn_name(video.path), video.fps))
        for index, found in enumerate(detector.stream(video, keep_images=write_frame is not None)):
            record = {**found.to_dict(), "path": str(video.path), "frame": index}
            if lines:
                lines.write(json_line(record))
            if write_frame and found.image is not None:
                write_frame(draw(found.image, found))
            yield record


def predict_live(detector: Detector, source: LiveSource) -> Iterator[dict[str, Any]]:
    for index, found in enumerate(detector.stream(source)):
        yield {**found.to_dict(), "path": source.name, "frame": index}


def json_line(record: dict[str, Any]) -> str:
    return json.dumps(record, ensure_ascii=False) + "\n"


@contextmanager
def _text_file(path: Path) -> Iterator[TextIO]:
    # A file name that is not valid UTF-8 comes out as a JSON escape.
    with staged(path) as scratch, scratch.open("w", encoding="utf-8", errors="backslashreplace") as file:
        yield file


@contextmanager
def _json_array(path: Path) -> Iterator[Callable[[Iterable[Any]], None]]:
    """Written row by row, so that memory does not grow with the folder."""
    with _text_file(path) as file:
        file.write("[")
        separator = "\n"

        def add(rows: Iterable[Any]) -> None:
            nonlocal separator
            for row in rows:
                file.write(separator + json.dumps(row, ensure_ascii=False))
                separator = ",\n"

        yield add
        file.write("\n]\n")


@contextmanager
def _video_file(path: Path, fps: float) -> Iterator[Callable[[np.ndarray], None]]:
    writer, count = cv2.VideoWriter(), 0
    with staged(path) as scratch:

        def write(frame: np.ndarray) -> None:
            nonlocal count
            if not count and not writer.open(str(scratch), cv2.VideoWriter.fourcc(*"mp4v"), fps, frame.shape[1::-1]):
                raise DeployError(f"OpenCV could not start writing {path}. Use --no-draw for the JSON Lines alone.")
            writer.write(frame)
            count += 1

        try:
            yield write
        finally:
            writer.release()
        # OpenCV reports no failed write, so a full disk shows only in the result.
        if not scratch.exists() or cv2.VideoCapture(str(scratch)).get(cv2.CAP_PROP_FRAME_COUNT) != count:
            raise DeployError(f"Could not write all {count} frames of {path}. Is the disk full?")
