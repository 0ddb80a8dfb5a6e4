"""Detecting in images, page by page, and saving each result in the formats that were asked for."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mqa_deploy.core.errors import DeployError, DeviceError
from mqa_deploy.jobs.predict.folder import OutputFolder, Saving
from mqa_deploy.jobs.predict.growing import JsonArray, Record
from mqa_deploy.jobs.predict.inputs import Input, has_changed, stamp_of
from mqa_deploy.runtime import Detections, Detector
from mqa_deploy.runtime.media.images import page_count, pages_or_errors
from mqa_deploy.runtime.media.writing import WRITABLE_SUFFIXES, encode_image
from mqa_deploy.runtime.tasks import draw

ARRAY_NAMES = {"json": Path("detections.json"), "coco": Path("coco.json")}
# Models trained on COCO number its 80 classes without the gaps that its files have.
COCO_CATEGORY_IDS = [id_ for id_ in range(1, 91) if id_ not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


class ImageInput(NamedTuple):
    """A file, or one page of a file that has several."""

    path: Path
    name: Path
    page: int | None = None

    @property
    def key(self) -> str:
        """No other image of the job has it: a file is no folder, so nothing else is called FILE/PAGE."""
        return self.name.as_posix() if self.page is None else f"{self.name.as_posix()}/{self.page}"

    @property
    def drawn_name(self) -> Path:
        name = self._page_name
        return name if name.suffix.lower() in WRITABLE_SUFFIXES else name.with_name(f"{name.name}.jpg")

    @property
    def label_name(self) -> Path:
        """Not under labels/, where a data set's own labels could be."""
        return "yolo" / self._page_name.with_suffix(".txt")

    @property
    def _page_name(self) -> Path:
        return self.name if self.page is None else self.name.with_stem(f"{self.name.stem}-page{self.page}")

    def record(self, found: Detections) -> Record:
        record = {**found.to_dict(), "path": str(self.path)}
        return record if self.page is None else {**record, "page": self.page}


def images_in(file: Input) -> list[ImageInput]:
    try:
        pages = page_count(file.path)
    except DeployError:
        pages = 1  # reading it gives the error, in its turn
    return [ImageInput(*file)] if pages == 1 else [ImageInput(*file, page) for page in range(pages)]


def image_outputs(images: Sequence[ImageInput], saving: Saving) -> list[Path]:
    names = [name for kind, name in ARRAY_NAMES.items() if images and kind in saving.formats]
    if saving.drawn:
        names += [image.drawn_name for image in images]
    if "yolo" in saving.formats:
        names += [image.label_name for image in images]
    return names


def coco_ids(images: Sequence[ImageInput]) -> dict[str, int | str]:
    """By key: the number that is a file's name, as in COCO, unless another image has that number too."""
    numbers = {one.key: int(one.name.stem) for one in images if one.name.stem.isdecimal() and one.page is None}
    counts = Counter(numbers.values())
    unique = {key: number for key, number in numbers.items() if counts[number] == 1}
    return {image.key: unique.get(image.key, image.key) for image in images}


def detect_images(
    detector: Detector,
    images: Sequence[ImageInput],
    bits: int | None,
    keep_images: bool,
    on_error: Callable[[DeployError], None],
) -> Iterator[tuple[ImageInput, Detections]]:
    """In order. An unreadable file goes to `on_error`."""
    # Neighbouring one-page files share a stream, which decodes them side by side.
    for paged_file, group in groupby(images, lambda image: None if image.page is None else image.path):
        if paged_file is None:
            by_path = {str(image.path): image for image in group}
            for found in detector.stream(list(by_path), keep_images=keep_images, on_error=on_error):
                yield by_path[str(found.path)], found
            continue
        try:
            yield from _detect_pages(detector, list(group), bits, keep_images, on_error)
        except DeviceError:
            raise
        except DeployError as error:
            on_error(error)


def _detect_pages(
    detector: Detector,
    pages: list[ImageInput],
    bits: int | None,
    keep_images: bool,
    on_error: Callable[[DeployError], None],
) -> Iterator[tuple[ImageInput, Detections]]:
    """`pages` belong to one file. Its other pages were finished by an earlier run."""
    wanted = {one.page: one for one in pages}
    under_way: deque[ImageInput] = deque()

    def images() -> Iterator[np.ndarray]:
        for page, image in enumerate(pages_or_errors(pages[0].path, detector.manifest.channels, bits)):
            if page not in wanted:
                continue
            if isinstance(image, DeployError):
                on_error(image)
            else:
                under_way.append(wanted[page])
                yield image

    for found in detector.stream(images(), keep_images=keep_images):
        yield under_way.popleft(), found


class ImageSaver:
    """Made by `saving_images`."""

    def __init__(self, folder: OutputFolder, arrays: dict[str, JsonArray], images: Sequence[ImageInput]) -> None:
        self._folder, self._arrays = folder, arrays
        self._coco_ids = coco_ids(images) if "coco" in arrays else {}

    def save(self, image: ImageInput, found: Detections, record: Record) -> None:
        """The image counts as finished only once all its outputs are written."""
        folder, arrays = self._folder, self._arrays
        if "yolo" in folder.saving.formats:
            folder.write(image.label_name, found.to_yolo().encode())
        if found.image is not None:
            folder.write(image.drawn_name, encode_image(image.drawn_name, draw(found.image, found)))
        if "json" in arrays:
            arrays["json"].add([record])
        if "coco" in arrays:
            arrays["coco"].add(found.to_coco(self._coco_ids[image.key], _category_ids(found.names)))
        sizes = {kind: array.size for kind, array in arrays.items()}
        folder.note_progress(
            {
                "image": image.key,
                "stamp": stamp_of(image.path),
                "sizes": sizes,
                "coco_id": self._coco_ids.get(image.key),
            }
        )
        for array in arrays.values():
            array.commit()


@contextmanager
def saving_images(folder: OutputFolder, images: Sequence[ImageInput]) -> Iterator[tuple[ImageSaver, set[str]]]:
    """The saver, and the keys of the images that earlier runs have finished."""
    kinds = [kind for kind in ARRAY_NAMES if kind in folder.saving.formats]
    finished = _finished_images(folder, images, kinds)
    if "coco" in kinds:
        _check_coco_ids_are_free(finished, images)
    sizes = finished[-1]["sizes"] if finished else {}
    folder.note_progress({"images_kept": len(finished)})
    with ExitStack() as stack:
        arrays = {}
        for kind in kinds:
            path = stack.enter_context(folder.growing(ARRAY_NAMES[kind], keep=bool(finished)))
            arrays[kind] = stack.enter_context(closing(JsonArray(path, keep=sizes.get(kind, 0))))
        yield ImageSaver(folder, arrays, images), {note["image"] for note in finished}


def _finished_images(folder: OutputFolder, images: Sequence[ImageInput], kinds: list[str]) -> list[Record]:
    """Earlier runs' notes, up to the first image that has changed or whose rows are not in the files."""
    notes: list[Record] = []
    for note in folder.finished:
        if "image" in note:
            notes.append(note)
        elif "images_kept" in note:  # that run dropped the notes after these
            del notes[note["images_kept"] :]
    paths = {image.key: image.path for image in images}
    sizes = {kind: _size_of_rows(folder, ARRAY_NAMES[kind]) for kind in kinds}
    for index, note in enumerate(notes):
        is_changed = note["image"] in paths and has_changed(paths[note["image"]], note["stamp"])
        if is_changed or any(note["sizes"][kind] > sizes[kind] for kind in kinds):
            gone = [later["image"] for later in notes[index:] if later["image"] not in paths]
            if gone and not folder.saving.overwrite:
                raise DeployError(
                    f"The job must carry on from {note['image']}, which would drop the result of {gone[0]}, a file "
                    "that has since gone. Choose another --save folder, or add --overwrite."
                )
            return notes[:index]
    return notes


def _check_coco_ids_are_free(finished: list[Record], images: Sequence[ImageInput]) -> None:
    """A finished image that has gone still holds its id."""
    holders = {note["coco_id"]: note["image"] for note in finished}
    for key, image_id in coco_ids(images).items():
        if holders.get(image_id, key) != key:
            raise DeployError(
                f"{key} would get the COCO id {image_id}, which {holders[image_id]} has. Choose another --save folder."
            )


def _size_of_rows(folder: OutputFolder, name: Path) -> int:
    return (folder.path / name).stat().st_size - len(JsonArray.CLOSING) if folder.owns(name) else 0


def _category_ids(names: tuple[str, ...]) -> list[int] | None:
    is_coco = len(names) == 80 and (names[0], names[-1]) == ("person", "toothbrush")
    return COCO_CATEGORY_IDS if is_coco else None
