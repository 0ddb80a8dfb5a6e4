"""Data sets as people keep them: an Ultralytics YAML, a folder or list of pictures, YOLO labels or COCO JSON."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from mqa_deploy.errors import DeployError, brief
from mqa_deploy.files import PathLike, existing_file
from mqa_deploy.runtime.images import picture_size
from mqa_deploy.runtime.sources import find_files

SPLIT_SPELLINGS = {"val": ("val", "valid", "validation")}


class Truth(NamedTuple):
    """One picture's labelled objects, in its pixels."""

    xyxy: np.ndarray
    class_id: np.ndarray
    is_crowd: np.ndarray
    area: np.ndarray

    @classmethod
    def of(cls, xyxy: Any, class_id: Any) -> "Truth":
        boxes = np.asarray(xyxy, np.float64).reshape(-1, 4)
        area = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
        return cls(boxes, np.asarray(class_id, np.int64), np.zeros(len(boxes), bool), area)


@dataclass(frozen=True)
class Dataset:
    images: list[Path]
    names: tuple[str, ...] | None = None
    coco: dict[Path, Truth] | None = field(default=None, repr=False)

    @property
    def is_labelled(self) -> bool:
        return self.coco is not None or any(label_file(image) for image in self.images)

    def truth(self, image: Path, size: tuple[int, int], classes: int) -> Truth:
        """`size` is the picture's (height, width). A picture with no label file has no objects."""
        if self.coco is not None:
            return self.coco[image]
        path = label_file(image)
        class_id, boxes = read_yolo_labels(path, classes) if path else ([], np.empty((0, 4)))
        return Truth.of(boxes * np.tile(size[::-1], 2), class_id)

    def check_classes(self, names: tuple[str, ...]) -> None:
        """Labels that number the classes differently from the model would give a low score and no hint why."""
        if self.names is None:
            return
        ours, theirs = ([name.strip().casefold() for name in side] for side in (names, self.names))
        moved = [name for index, name in enumerate(theirs) if name in ours and ours[index : index + 1] != [name]]
        if len(ours) != len(theirs) or (moved and not all(name.isdecimal() for name in ours)):
            detail = f", and {moved[0]!r} has another index" if moved else ""
            raise DeployError(
                f"The data set has {len(theirs)} classes and the model {len(ours)}{detail}. "
                "Use the data set that the model was trained on, or a folder of pictures without labels."
            )


def load_dataset(
    source: PathLike, split: str = "val", annotations: PathLike | None = None, names: tuple[str, ...] = ()
) -> Dataset:
    """`split` chooses within a YAML. `annotations` is a COCO JSON to use in place of YOLO labels."""
    path = Path(source).expanduser()
    suffix = path.suffix.lower() if not path.is_dir() else ""
    if suffix == ".json":
        return _with_coco(_images_near(path), path, names)
    dataset = _from_yaml(path, split) if suffix in (".yaml", ".yml") else Dataset(_images_in(path))
    return _with_coco(dataset.images, Path(annotations), names) if annotations else dataset


def label_file(image: Path) -> Path | None:
    """In the `labels` folder that mirrors the nearest `images` folder, or else beside the picture."""
    parts, candidates = image.absolute().parts, [image]
    index = next((i for i in reversed(range(len(parts) - 1)) if parts[i].lower() == "images"), None)
    if index is not None:
        candidates[:0] = [Path(*parts[:index], name, *parts[index + 1 :]) for name in ("labels", "Labels", "LABELS")]
    files = (candidate.with_suffix(suffix) for candidate in candidates for suffix in (".txt", ".TXT"))
    return next((file for file in files if file.is_file()), None)


def read_yolo_labels(path: Path, classes: int) -> tuple[list[int], np.ndarray]:
    """Class indices, and corners as fractions of the picture. A polygon counts as its bounding box."""
    class_ids, boxes = [], []
    rows: dict[tuple[float, ...], None] = {}  # a repeated row is one object, as in Ultralytics
    for number, line in enumerate(_read_text(path).splitlines(), 1):
        text = line.partition("#")[0].strip()
        if not text.strip(",; \t"):
            continue
        where = f"{path}, line {number} ({text[:60]!r})"
        if re.search(r"\d,\d", text) and "." not in text:
            raise DeployError(f"{where}: the numbers have decimal commas; expected points, as in 0.5.")
        try:
            row = tuple(float(item) for item in re.split(r"[\s,;]+", text.strip(",;")))
        except ValueError:
            raise DeployError(f"{where}: expected numbers only: class x y width height.") from None
        if len(row) < 5 or len(row) % 2 == 0:
            raise DeployError(f"{where}: found {len(row)} numbers; expected class x y width height, or a polygon.")
        if not row[0].is_integer() or not 0 <= row[0] < classes:
            raise DeployError(f"{where}: found the class {row[0]:g}; expected 0 to {classes - 1}.")
        if not all(-0.01 <= item <= 1.01 for item in row[1:]):
            raise DeployError(f"{where}: expected fractions from 0 to 1. Divide pixels by the picture's size.")
        rows[row] = None
    for class_id, *numbers in rows:
        points = np.reshape(numbers, (-1, 2))
        corners = points[0] + points[1] * [[-0.5], [0.5]] if len(points) == 2 else [points.min(0), points.max(0)]
        class_ids.append(int(class_id))
        boxes.append(np.ravel(corners))
    return class_ids, np.reshape(boxes, (-1, 4))


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise DeployError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None


def _images_in(path: Path) -> list[Path]:
    if path.suffix.lower() != ".txt" or path.is_dir():
        return find_files(path)
    lines = _read_text(existing_file(path, "a list of pictures")).splitlines()
    entries = [line.strip().strip('"') for line in lines if line.strip() and not line.lstrip().startswith("#")]
    if not entries:
        raise DeployError(f"{path} lists no pictures; expected one path on each line.")
    return [_locate(entry, [path.parent, Path()], path) for entry in entries]


def _locate(entry: str, roots: list[Path], named_in: Path) -> Path:
    """Roboflow writes ../train/images for a folder that lies beside the YAML, so that is tried as well."""
    relative = entry.replace("\\", "/")
    tried = [root / Path(one).expanduser() for one in (relative, relative.removeprefix("../")) for root in roots]
    found = next((path for path in tried if path.exists()), None)
    if found is None:
        raise DeployError(f"{named_in} names {entry!r}, but {tried[0]} does not exist. Correct the path.")
    return found


def _from_yaml(path: Path, split: str) -> Dataset:
    try:
        # Every value stays text, so that classes called no, on or 007 keep their names.
        settings = yaml.load(existing_file(path, "a data YAML", 16 << 20).read_bytes(), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise DeployError(f"{path} is not valid YAML: {brief(error)}") from error
    settings = {str(key).lower(): value for key, value in settings.items()} if isinstance(settings, dict) else {}
    entries = next((settings[key] for key in SPLIT_SPELLINGS.get(split, (split,)) if settings.get(key)), None)
    entries = [entries] if isinstance(entries, str) else entries
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        raise DeployError(f"{path} has no '{split}' entry; expected a line such as '{split}: images/{split}'.")
    root = Path(str(settings.get("path") or "").replace("\\", "/")).expanduser()
    roots = [path.parent / root, root, Path("datasets") / root, path.parent] if root.parts else [path.parent]
    images = [image for entry in entries for image in _images_in(_locate(entry, roots, path))]
    return Dataset(list(dict.fromkeys(images)), _class_names(settings.get("names"), path))


def _class_names(names: Any, path: Path) -> tuple[str, ...] | None:
    if isinstance(names, dict):
        by_index = {int(key) if key.isdecimal() else -1: name for key, name in names.items()}
        if sorted(by_index) != list(range(len(names))):
            raise DeployError(f"The names in {path} are not numbered 0 to {len(names) - 1}. Number them so.")
        names = [by_index[index] for index in range(len(names))]
    if names and not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise DeployError(f"The names in {path} are neither a list nor numbered; expected e.g. names: [cat, dog].")
    return tuple(names) if names else None


def _images_near(annotations: Path) -> list[Path]:
    """Roboflow keeps the JSON among the pictures; COCO keeps it in annotations/, beside their folders."""
    folder = existing_file(annotations, "a COCO JSON").absolute().parent
    return find_files(folder.parent if folder.name.lower() == "annotations" else folder)


def _with_coco(images: list[Path], path: Path, names: tuple[str, ...]) -> Dataset:
    try:
        coco = json.loads(existing_file(path, "a COCO JSON").read_bytes())
        class_of = _classes_of_categories(coco, names, path)
        rows = defaultdict(list)
        for note in coco["annotations"]:
            x, y, width, height = map(float, note["bbox"])
            crowd, area = int(note.get("iscrowd", 0)), float(note.get("area") or width * height)
            rows[note["image_id"]].append((x, y, x + width, y + height, class_of[note["category_id"]], crowd, area))
        listed = {entry["id"]: Path(entry["file_name"].replace("\\", "/")) for entry in coco["images"]}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DeployError(f"{path} is not a COCO annotation file ({type(error).__name__}: {brief(error)}).") from error
    by_name = defaultdict(list)
    for image in images:
        by_name[image.name].append(image)
    truths = {}
    for image_id, name in listed.items():
        matches = by_name[name.name]
        matches = [one for one in matches if one.parts[-len(name.parts) :] == name.parts] if matches[1:] else matches
        if len(matches) != 1:
            raise DeployError(
                f"{path} lists {name}, and {len(matches)} pictures have that name. "
                f"Name its folder with --data FOLDER --annotations {path.name}."
            )
        table = np.reshape(rows[image_id], (-1, 7))
        truths[matches[0]] = Truth(table[:, :4], table[:, 4].astype(np.int64), table[:, 5] != 0, table[:, 6])
    if not truths:
        raise DeployError(f"{path} lists no pictures.")
    return Dataset(list(truths), coco=truths)


def _classes_of_categories(coco: dict[str, Any], names: tuple[str, ...], path: Path) -> dict[Any, int]:
    """By name; or, for a model whose classes have other names, in the order of the ids."""
    index = {name.strip().casefold(): position for position, name in enumerate(names)}
    categories = {one["id"]: str(one["name"]).strip().casefold() for one in coco["categories"]}
    used = {note["category_id"] for note in coco["annotations"]}
    if all(categories[id_] in index for id_ in used):
        return {id_: index[categories[id_]] for id_ in used}
    if len(categories) == len(names) and not any(name in index for name in categories.values()):
        return {id_: position for position, id_ in enumerate(sorted(categories))}
    unknown = sorted(categories[id_] for id_ in used if categories[id_] not in index)
    raise DeployError(f"{path} has classes that the model lacks: {', '.join(unknown[:5])}. Use the model's names.")


def size_distribution(dataset: Dataset, imgsz: int) -> dict[str, int]:
    """Labelled objects by COCO's size classes, measured as the network sees them: with the longest side at `imgsz`."""
    areas = []
    for image in dataset.images:
        size = picture_size(image)
        areas += list(dataset.truth(image, size, len(dataset.names or ()) or 1 << 30).area * (imgsz / max(size)) ** 2)
    counts = np.histogram(areas, [0, 32**2, 96**2, np.inf])[0]
    return dict(zip(("small", "medium", "large"), counts.tolist(), strict=True))
