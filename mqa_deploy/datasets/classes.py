"""A data set's class names, and how they correspond to a model's."""

import unicodedata
from functools import lru_cache
from pathlib import Path

from mqa_deploy.core.errors import DeployError
from mqa_deploy.datasets.text import read_lines

# As Label Studio and LabelImg, Darknet and CVAT, and Roboflow write them: one name on each line.
CLASS_LISTS = ("classes.txt", "classes.names", "obj.names", "_darknet.labels")


def plain_name(name: str) -> str:
    """Without the differences of case, spacing and Unicode form that editors and operating systems introduce."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def index_of(name: str, names: tuple[str, ...]) -> int | None:
    """The one class of that name, if there is one. The exact spelling comes first, for classes such as "A" and "a"."""
    exact = [index for index, other in enumerate(names) if other == name]
    if len(exact) == 1:
        return exact[0]
    alike = [index for index, other in enumerate(names) if plain_name(other) == plain_name(name)]
    return alike[0] if len(alike) == 1 else None


@lru_cache(maxsize=16)
def match_classes(data_names: tuple[str, ...], model_names: tuple[str, ...]) -> tuple[int, ...]:
    """The model's index for each of the data set's classes: by name, or else by position if no name rules that out."""
    by_name = [index_of(name, model_names) for name in data_names]
    if None not in by_name:
        return tuple(index for index in by_name if index is not None)
    has_no_names = all(plain_name(name).isdecimal() for name in model_names)
    if len(model_names) == len(data_names) and (has_no_names or not _numbers_differently(data_names, model_names)):
        return tuple(range(len(model_names)))
    unmatched = [name for name, index in zip(data_names, by_name, strict=True) if index is None]
    raise DeployError(
        f"The data set has {len(data_names)} classes and the model {len(model_names)}, and no single class of the "
        f"model is called {' or '.join(map(repr, unmatched[:5]))}. "
        "Use the model's names, or a folder of images without labels."
    )


def _numbers_differently(names: tuple[str, ...], reference: tuple[str, ...]) -> bool:
    """Whether one of `names` is in `reference` too, but under another number."""
    plain_reference = [plain_name(name) for name in reference]
    for index, name in enumerate(map(plain_name, names)):
        has_same_number = index < len(plain_reference) and plain_reference[index] == name
        if name in plain_reference and not has_same_number:
            return True
    return False


def folders_above(label_folder: Path) -> list[Path]:
    """Where a file that describes these labels may lie, nearest first: up to the folder that holds `labels`."""
    chain = [label_folder, *label_folder.parents]
    for index, folder in enumerate(chain):
        if folder.name.lower() == "labels":
            return chain[: index + 2]
    return chain[:2]  # with no `labels` folder, the labels' own folder and its parent


def find_class_list(label_folder: Path) -> Path | None:
    files = (folder / name for folder in folders_above(label_folder) for name in CLASS_LISTS)
    return next((file for file in files if file.is_file()), None)


def read_class_list(path: Path) -> tuple[str, ...]:
    return tuple(line.strip() for line in read_lines(path) if line.strip())


def agreed_names(lists: dict[Path, tuple[str, ...]]) -> tuple[str, ...] | None:
    """The longest list, given that every other is its beginning; LabelImg's lists grow as classes are met."""
    if not lists:
        return None
    longest = max(lists, key=lambda path: len(lists[path]))
    for path, names in lists.items():
        if list(map(plain_name, names)) != list(map(plain_name, lists[longest][: len(names)])):
            raise _disagreement(longest, path)
    return lists[longest] or None


def check_same_numbering(data_yaml: Path, names: tuple[str, ...], lists: dict[Path, tuple[str, ...]]) -> None:
    """A YAML may rename its classes, but the same names in another order mean that one of the two is wrong."""
    for path, listed in lists.items():
        if _numbers_differently(listed, names):
            raise _disagreement(data_yaml, path)


def _disagreement(first: Path, second: Path) -> DeployError:
    return DeployError(
        f"{first} and {second} number the classes differently; expected one numbering for all the labels. "
        "Correct or remove the list that is wrong, or use each part of the data on its own."
    )
