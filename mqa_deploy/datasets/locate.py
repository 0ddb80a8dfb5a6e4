"""From the paths that a YAML or a list names to the images on this machine."""

import os
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import existing_file
from mqa_deploy.datasets.text import read_lines
from mqa_deploy.runtime.media.sources import find_files

# Roboflow writes this for a folder that lies beside the YAML.
ROBOFLOW_ENTRY = re.compile(r"\.\./(train|valid|test)/images/?")
# Darknet and CVAT start each listed path with "data/", a folder that their exports do not have.
DROPPED_PREFIXES = ("", "../", "data/")


def as_path(text: str) -> Path:
    return Path(os.path.expanduser(text.replace("\\", "/")))  # noqa: PTH111 (Path's own raises for "~name.jpg")


def images_in(path: Path, roots: Sequence[Path] = ()) -> list[Path]:
    """The images of a folder, a glob or a .txt list. `roots` are further folders that a list may start from."""
    if path.suffix.lower() != ".txt" or path.is_dir():
        return find_files(path)
    lines = [line.strip() for line in read_lines(existing_file(path, "a list of images"))]
    entries = [line.strip('"').replace("\\", "/") for line in lines if line and not line.startswith("#")]
    if not entries:
        raise DeployError(f"{path} lists no images; expected one path on each line.")
    images = []
    for listed in _locate_list(entries, [path.parent, *roots, Path()], path):
        images += find_files(listed) if listed.is_dir() else [listed]
    return without_repeats(images)


def without_repeats(images: Iterable[Path]) -> list[Path]:
    """An image that is named twice, in whichever spelling, counts once."""
    by_place: dict[str, Path] = {}
    for image in images:
        by_place.setdefault(os.path.normpath(image.absolute()), image)
    return list(by_place.values())


def entry_candidates(entry: str, roots: Sequence[Path]) -> list[Path]:
    """What a YAML's entry may mean, the likeliest first."""
    entry = entry.replace("\\", "/")
    spellings = [entry, entry.removeprefix("../")]
    if ROBOFLOW_ENTRY.fullmatch(entry):  # read as written, it would find an export that was unzipped one level up
        spellings.reverse()
    return [root / as_path(spelling) for spelling in spellings for root in roots]


def locate_entry(entry: str, roots: Sequence[Path], data_yaml: Path) -> Path:
    candidates = entry_candidates(entry, roots)
    found = [path for path in candidates if path.exists()]
    if not found:
        raise DeployError(f"{data_yaml} names {entry!r}, but {candidates[0]} does not exist. Correct the path.")
    if other := next((path for path in found if not path.samefile(found[0])), None):
        warnings.warn(
            f"{entry!r} in {data_yaml} was taken to mean {found[0].resolve()}, not {other.resolve()}. "
            "Write the full path if you meant the other.",
            stacklevel=2,
        )
    return found[0]


def _locate_list(entries: list[str], roots: Sequence[Path], named_in: Path) -> list[Path]:
    """All lines are read from one root, so that a missing image is never replaced by another data set's."""
    relative = [entry for entry in entries if not as_path(entry).is_absolute()]
    root, prefix = _root_of_list(relative, roots)
    paths = [root / as_path(entry.removeprefix(prefix)) for entry in entries]
    for entry, path in zip(entries, paths, strict=True):
        if not path.exists():
            raise DeployError(f"{named_in} names {entry!r}, but {path} does not exist. Correct or remove that line.")
    return paths


def _root_of_list(entries: list[str], roots: Sequence[Path]) -> tuple[Path, str]:
    """The first root, and prefix to drop, with which any of the entries is found."""
    for root in roots:
        for prefix in DROPPED_PREFIXES:
            if any((root / as_path(entry.removeprefix(prefix))).exists() for entry in entries):
                return root, prefix
    return roots[0], ""
