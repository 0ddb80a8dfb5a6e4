"""An Ultralytics data YAML. Its `download:` script is never run."""

import math
from pathlib import Path
from typing import Any

import yaml

from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.core.files import existing_file
from mqa_deploy.datasets.locate import as_path, entry_candidates, images_in, locate_entry, without_repeats

SPLIT_SPELLINGS = {"val": ("val", "valid", "validation")}
NULLS = ("", "~", "null", "Null", "NULL", "None")
MAX_BYTES = 16 << 20


class TextLoader(yaml.BaseLoader):
    """Every value stays text, so that classes called no, on or 007 keep their names."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """PyYAML would silently keep the last of two `val:` lines, or of two classes with one number."""
        mapping = super().construct_mapping(node, deep)
        for key, value in node.value:
            if self.construct_object(value, deep=True) != mapping[self.construct_object(key)]:
                raise yaml.YAMLError(f"{key.value!r} on line {key.start_mark.line + 1} is given again later. Keep one.")
        return mapping


class DataYaml:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            settings = yaml.load(existing_file(path, "a data YAML", MAX_BYTES).read_bytes(), TextLoader)
        except (yaml.YAMLError, RecursionError) as error:
            raise DeployError(f"{path} is not valid YAML: {brief(error)}") from error
        self._settings: dict[str, Any] = {}
        if isinstance(settings, dict):
            self._settings = {str(key).lower(): value for key, value in settings.items() if value not in NULLS}

    def has_split(self, split: str) -> bool:
        return bool(self._entries(split))

    def images(self, split: str) -> list[Path]:
        entries = self._entries(split)
        if not entries:
            raise DeployError(f"{self.path} has no '{split}' entry; expected a line such as '{split}: images/{split}'.")
        roots = self._roots()
        places = [locate_entry(entry, roots, self.path) for entry in entries]
        return without_repeats(image for place in places for image in images_in(place, roots))

    def covers(self, image: Path) -> bool:
        """Whether the image is in a folder that one of the splits names."""
        folder = image.absolute().parent.resolve()
        for entry in self._entries("train") + self._entries("val") + self._entries("test"):
            place = next((path for path in entry_candidates(entry, self._roots()) if path.exists()), None)
            if place and folder.is_relative_to(place.resolve()):
                return True
        return False

    def names(self) -> tuple[str, ...] | None:
        names = self._settings.get("names")
        if not names:
            return None
        if isinstance(names, dict):
            names = self._in_numbered_order(names)
        if not _is_list_of_text(names):
            raise DeployError(
                f"The names in {self.path} are neither a list nor numbered; expected e.g. names: [cat, dog]."
            )
        count = str(self._settings.get("nc", len(names)))
        if count.isdecimal() and int(count) != len(names):
            raise DeployError(
                f"{self.path} has nc: {count} but {len(names)} names; expected as many of each. "
                "Look for a missing comma or name, since it shifts every later class."
            )
        return tuple(names)

    def bits(self) -> int | None:
        bits = self._settings.get("bits")
        if bits is not None and not str(bits).isdecimal():
            raise DeployError(f"{self.path} has bits: {bits}; expected a whole number from 8 to 16.")
        return None if bits is None else int(bits)

    def keypoint_numbers(self) -> int:
        """How many numbers follow each box. Without this, a pose row would be taken for a polygon."""
        shape = self._settings.get("kpt_shape", ["0"])
        if not _is_list_of_text(shape) or not all(side.isdecimal() for side in shape):
            raise DeployError(f"{self.path} has kpt_shape: {shape}; expected two whole numbers, such as [17, 3].")
        return math.prod(map(int, shape))

    def _entries(self, split: str) -> list[str]:
        keys = SPLIT_SPELLINGS.get(split, (split,))
        entries: Any = next((self._settings[key] for key in keys if self._settings.get(key)), [])
        if isinstance(entries, str):
            entries = [entries]
        if not _is_list_of_text(entries):
            return []
        return [entry for entry in entries if entry not in NULLS]

    def _roots(self) -> list[Path]:
        """The folders that entries may start from. The last serves a data set that has been moved."""
        folder = self.path.parent
        if "path" not in self._settings:
            return [folder]
        root = as_path(str(self._settings["path"]))
        return [folder / root, root, "datasets" / root, folder]

    def _in_numbered_order(self, names: dict[str, Any]) -> list[Any]:
        by_index = {int(key): name for key, name in names.items() if key.isdecimal()}
        if sorted(by_index) != list(range(len(names))):
            raise DeployError(f"The names in {self.path} are not numbered 0 to {len(names) - 1}. Number them so.")
        return [by_index[index] for index in range(len(names))]


def _is_list_of_text(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)
