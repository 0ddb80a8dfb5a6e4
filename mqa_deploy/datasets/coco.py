"""A COCO annotation file, checked against the images that it describes."""

import json
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.core.files import existing_file
from mqa_deploy.datasets.classes import index_of
from mqa_deploy.runtime.media.images import image_size
from mqa_deploy.runtime.media.sources import find_files
from mqa_deploy.runtime.tasks.truth import Truth

Size = tuple[int, int]

# Signs that a file's boxes are not [x, y, width, height] in pixels. Each leaves room for sloppy labels.
MAX_FRACTION = 2
MAX_REACH_BEYOND_IMAGE = 1.05
MAX_SHARE_OUTSIDE_IMAGE = 0.1


class Entry(NamedTuple):
    """One image, as the file describes it."""

    name: Path
    size: tuple[float, float] | None
    """(height, width), where the file states them."""
    truth: Truth


def images_near(annotations: Path) -> list[Path]:
    """Roboflow keeps the JSON among the images; COCO keeps it in annotations/, beside their folders."""
    folder = existing_file(annotations, "a COCO JSON").absolute().parent
    return find_files(folder.parent if folder.name.lower() == "annotations" else folder)


def read_coco(path: Path, images: list[Path], names: tuple[str, ...]) -> dict[Path, Truth]:
    """The objects of each listed image, in its pixels and in the class numbers of a model with these `names`."""
    try:
        entries = _entries(json.loads(existing_file(path, "a COCO JSON").read_bytes()), names, path)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DeployError(f"{path} is not a COCO annotation file ({type(error).__name__}: {brief(error)}).") from error
    if not entries:
        raise DeployError(f"{path} lists no images.")
    entry_by_image = _pair_with_images(entries, images, path)
    sizes = {image: _size_of(image) for image in entry_by_image}
    truths = {image: _fitted(entry, sizes[image], image, path) for image, entry in entry_by_image.items()}
    _check_box_form(truths, sizes, path)
    return truths


def _entries(coco: dict[str, Any], names: tuple[str, ...], path: Path) -> list[Entry]:
    """Ids are compared as text, since tools write 7 in one list and "7" in another."""
    _refuse_repeated_ids([str(one["id"]) for one in coco["images"]], "images", path)
    class_of = _classes_of_categories(coco, names, path)
    rows: dict[str, list[tuple[float, ...]]] = defaultdict(list)
    for note in coco["annotations"]:
        x, y, width, height = map(float, note["bbox"])
        crowd = int(note.get("iscrowd") or 0)
        area = float(note.get("area") or width * height)
        class_id = class_of[str(note["category_id"])]
        rows[str(note["image_id"])].append((x, y, x + width, y + height, class_id, crowd, area))
    entries = [_entry(one, rows.pop(str(one["id"]), [])) for one in coco["images"]]
    if rows:
        warnings.warn(
            f"{path} has annotations for {len(rows)} image ids that it does not list, such as {next(iter(rows))}. "
            "They are left out.",
            stacklevel=2,
        )
    return entries


def _entry(image: dict[str, Any], rows: list[tuple[float, ...]]) -> Entry:
    """Each row is (left, top, right, bottom, class, crowd, area)."""
    table = np.reshape(rows, (-1, 7))
    xyxy = table[:, :4]
    if not np.isfinite(table).all() or (xyxy[:, 2:] < xyxy[:, :2]).any():
        raise ValueError(f"a bbox of {image['file_name']} is not [x, y, width, height] with a positive size")
    truth = Truth(xyxy, class_id=table[:, 4].astype(np.int64), is_crowd=table[:, 5] != 0, area=table[:, 6])
    height, width = float(image.get("height") or 0), float(image.get("width") or 0)
    size = (height, width) if height > 0 and width > 0 else None
    return Entry(Path(image["file_name"].replace("\\", "/")), size, truth)


def _refuse_repeated_ids(ids: list[str], what: str, path: Path) -> None:
    if repeated := [id_ for id_, count in Counter(ids).items() if count > 1]:
        raise DeployError(
            f"{path} gives the id {repeated[0]} to several {what}, so its annotations cannot be told apart. "
            "Expected each id once. If files were merged, merge them again with new ids."
        )


def _classes_of_categories(coco: dict[str, Any], names: tuple[str, ...], path: Path) -> dict[str, int]:
    """By name; or, for a model whose classes have other names, in the order of the ids."""
    pairs = {(str(one["id"]), str(one["name"])) for one in coco["categories"]}
    _refuse_repeated_ids([id_ for id_, _ in pairs], "categories", path)
    categories = dict(pairs)
    by_name = {id_: index for id_, name in pairs if (index := index_of(name, names)) is not None}
    used = {str(note["category_id"]) for note in coco["annotations"]}
    unknown = sorted(categories[id_] for id_ in used if id_ not in by_name)
    if not unknown:
        return by_name
    if len(categories) == len(names) and not by_name:
        in_order = sorted(categories, key=lambda id_: (len(id_), id_))  # so that 9 comes before 10
        return {id_: position for position, id_ in enumerate(in_order)}
    raise DeployError(f"{path} has classes that the model lacks: {', '.join(unknown[:5])}. Use the model's names.")


def _pair_with_images(entries: list[Entry], images: list[Path], path: Path) -> dict[Path, Entry]:
    by_name = defaultdict(list)
    for image in images:
        by_name[image.name].append(image)
    paired: dict[Path, Entry] = {}
    for entry in entries:
        matches = by_name[entry.name.name]
        if len(matches) > 1:
            matches = [one for one in matches if one.parts[-len(entry.name.parts) :] == entry.name.parts]
        if len(matches) != 1:
            raise DeployError(
                f"{path} lists {entry.name}, and {len(matches)} images have that name. "
                f"Name its folder with --data FOLDER --annotations {path.name}."
            )
        if matches[0] in paired:
            raise DeployError(
                f"{path} lists both {paired[matches[0]].name} and {entry.name}, and only {matches[0]} fits them. "
                "Expected an image of its own for each entry. List each once, or give --data the folder of them all."
            )
        paired[matches[0]] = entry
    return paired


def _size_of(image: Path) -> Size | None:
    try:
        return image_size(image)
    except DeployError:
        return None  # the run that decodes it reports it


def _fitted(entry: Entry, size: Size | None, image: Path, path: Path) -> Truth:
    """Boxes follow an image that was resized in proportion. Any other change could be a crop, a pad or a turn."""
    if entry.size is None or size is None or entry.size == size:
        return entry.truth
    down, across = np.divide(size, entry.size)
    # Resizing rounds each side to whole pixels, so the two scales may differ by this share.
    rounding = 1 / min(size[0], entry.size[0]) + 1 / min(size[1], entry.size[1])
    if abs(down / across - 1) > rounding:
        is_turned = entry.size == size[::-1]
        advice = (
            "Label it the way up that its EXIF tag shows it." if is_turned else "Use the images that were labelled."
        )
        raise DeployError(
            f"{path} says that {entry.name} is {entry.size[1]:g}x{entry.size[0]:g} pixels, but {image} is "
            f"{size[1]}x{size[0]}; expected the same proportions. {advice}"
        )
    truth = entry.truth
    return truth._replace(xyxy=truth.xyxy * [across, down, across, down], area=truth.area * across * down)


def _check_box_form(truths: dict[Path, Truth], sizes: dict[Path, Size | None], path: Path) -> None:
    """Converters often write fractions or corners. One odd box proves nothing, so all are judged together."""
    sized = [(truths[image].xyxy, size) for image, size in sizes.items() if size]
    if not any(len(boxes) for boxes, _ in sized):
        return
    pixels = np.concatenate([boxes for boxes, _ in sized])
    shares = np.concatenate([boxes / [width, height, width, height] for boxes, (height, width) in sized])
    # If the file's "width" is really the right edge, it is never less than x. The same goes for the height.
    stated_sizes = pixels[:, 2:] - pixels[:, :2]
    may_be_corners = (stated_sizes >= pixels[:, :2]).all()
    starts_outside = (shares[:, :2] > 1).any(axis=1)
    if pixels.max() <= MAX_FRACTION:
        finding = "hold fractions of the image"
    elif may_be_corners and (shares[:, 2:] > MAX_REACH_BEYOND_IMAGE).any():
        finding = "look like two corners, and reach beyond their images"
    elif starts_outside.mean() > MAX_SHARE_OUTSIDE_IMAGE:
        finding = "often lie outside their images, which may have been resized"
    else:
        return
    raise DeployError(f"The boxes in {path} {finding}; expected [x, y, width, height] in pixels. Convert them.")
