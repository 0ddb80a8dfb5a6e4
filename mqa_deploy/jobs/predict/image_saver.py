"""Saving each image's result in the formats that were asked for, and finding where an earlier run stopped."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from mqa_deploy.core.errors import DeployError
from mqa_deploy.jobs.predict.folder import OutputFolder, Saving
from mqa_deploy.jobs.predict.growing import JsonArray, Record
from mqa_deploy.jobs.predict.images import ImageInput
from mqa_deploy.jobs.predict.inputs import has_changed, stamp_of
from mqa_deploy.runtime import Detections
from mqa_deploy.runtime.media.writing import encode_image
from mqa_deploy.runtime.tasks import draw

ARRAY_NAMES = {"json": Path("detections.json"), "coco": Path("coco.json")}
# Models trained on COCO number its 80 classes without the gaps that its files have.
COCO_CATEGORY_IDS = [id_ for id_ in range(1, 91) if id_ not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


def image_outputs(images: Sequence[ImageInput], saving: Saving) -> list[Path]:
    if not images:
        return []
    names = [name for kind, name in ARRAY_NAMES.items() if kind in saving.formats]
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


class ImageSaver:
    """Made by `saving_images`."""

    def __init__(self, folder: OutputFolder, arrays: dict[str, JsonArray], images: Sequence[ImageInput]) -> None:
        self._folder = folder
        self._arrays = arrays
        self._coco_ids = coco_ids(images) if "coco" in arrays else {}

    def save(self, image: ImageInput, found: Detections, record: Record) -> None:
        """The image counts as finished only once all its outputs are written."""
        if "yolo" in self._folder.saving.formats:
            self._folder.write(image.label_name, found.to_yolo().encode())
        self.save_annotated(image, found)
        if "json" in self._arrays:
            self._arrays["json"].add([record])
        if "coco" in self._arrays:
            self._arrays["coco"].add(found.to_coco(self._coco_ids[image.key], _category_ids(found.names)))
        self._note_finished(image)

    def save_annotated(self, image: ImageInput, found: Detections) -> None:
        """With --no-draw the pixels were not kept, and nothing is written."""
        if found.image is not None:
            self._folder.write(image.drawn_name, encode_image(image.drawn_name, draw(found.image, found)))

    def _note_finished(self, image: ImageInput) -> None:
        """The note holds each array's size, to which --resume cuts the array back."""
        note = {
            "image": image.key,
            "stamp": stamp_of(image.path),
            "sizes": {kind: array.size for kind, array in self._arrays.items()},
            "coco_id": self._coco_ids.get(image.key),
        }
        self._folder.note_progress(note)
        for array in self._arrays.values():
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
    notes = _notes_on_images(folder)
    paths = {image.key: image.path for image in images}
    sizes = {kind: _size_of_rows(folder, ARRAY_NAMES[kind]) for kind in kinds}
    for index, note in enumerate(notes):
        is_changed = note["image"] in paths and has_changed(paths[note["image"]], note["stamp"])
        lacks_rows = any(note["sizes"][kind] > sizes[kind] for kind in kinds)
        if is_changed or lacks_rows:
            if not folder.saving.overwrite:
                _check_can_be_redone(notes[index:], paths)
            return notes[:index]
    return notes


def _notes_on_images(folder: OutputFolder) -> list[Record]:
    notes: list[Record] = []
    for note in folder.finished:
        if "image" in note:
            notes.append(note)
        elif "images_kept" in note:  # that run dropped the notes after these
            del notes[note["images_kept"] :]
    return notes


def _check_can_be_redone(dropped: list[Record], paths: dict[str, Path]) -> None:
    for note in dropped:
        if note["image"] not in paths:
            raise DeployError(
                f"The job must carry on from {dropped[0]['image']}, which would drop the result of {note['image']}, "
                "a file that has since gone. Choose another --save folder, or add --overwrite."
            )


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
