"""Which YOLO label file belongs to which image."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from mqa_deploy.core.errors import DeployError
from mqa_deploy.runtime.media.sources import IMAGE_SUFFIXES, find_files

IMAGE_FOLDERS = ("images", "jpegimages")
NOT_LABELS = ("classes.txt", "labels.txt", "readme.txt")


class FolderListings:
    """Finds files in any letter case, as the Windows or macOS machine that made a data set did."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def find(self, folder: Path, *parts: str) -> Path | None:
        for part in parts:
            spellings = self._listing(folder).get(part.casefold())
            if not spellings:
                return None
            folder = folder / (part if part in spellings else spellings[0])
        return folder

    def _listing(self, folder: Path) -> dict[str, list[str]]:
        """The names in a folder, grouped by their lower-case form."""
        if folder not in self._listings:
            listing: dict[str, list[str]] = {}
            if folder.is_dir():
                for name in sorted(entry.name for entry in folder.iterdir()):
                    listing.setdefault(name.casefold(), []).append(name)
            self._listings[folder] = listing
        return self._listings[folder]


def images_root(image: Path) -> Path | None:
    """The nearest folder called `images` above an image. The `labels` folder beside it mirrors its layout."""
    return next((folder for folder in image.absolute().parents if folder.name.lower() in IMAGE_FOLDERS), None)


def find_label_files(images: Sequence[Path]) -> dict[Path, Path]:
    listings = FolderListings()
    found = {image: label for image in images if (label := _find_label(image, listings))}
    # Where both A.jpg and a.jpg exist, a.txt belongs to the second alone.
    owned = {label for image, label in found.items() if _is_spelled_alike(image, label)}
    return {image: label for image, label in found.items() if label not in owned or _is_spelled_alike(image, label)}


def _find_label(image: Path, listings: FolderListings) -> Path | None:
    """In the mirrored folder, or else beside the image; as a.txt, or else as a.jpg.txt."""
    folder = image.absolute().parent
    root = images_root(image)
    places: list[tuple[Path, tuple[str, ...]]] = [(folder, ())]
    if root is not None:
        places.insert(0, (root.parent, ("labels", *folder.relative_to(root).parts)))
    for start, parts in places:
        for name in (f"{image.stem}.txt", f"{image.name}.txt"):
            if label := listings.find(start, *parts, name):
                return label
    return None


def _is_spelled_alike(image: Path, label: Path) -> bool:
    return label.stem == image.stem and label.parent.name in (image.absolute().parent.name, "labels")


def check_pairing(images: Sequence[Path], label_files: dict[Path, Path]) -> None:
    """An image with no label file has no objects, unless there are signs that its file was merely not found."""
    unlabelled = [image for image in images if image not in label_files]
    _refuse_misplaced_labels(unlabelled, label_files)
    if not label_files:
        raise DeployError(
            f"Found no labels for {images[0]} and the rest. Expected YOLO .txt files in a labels/ folder that "
            "mirrors images/, or a COCO JSON given with --annotations."
        )
    if unlabelled:
        warnings.warn(
            f"{len(unlabelled)} of {len(images)} images have no label file, such as {unlabelled[0]}. "
            "They count as background, with no objects.",
            stacklevel=2,
        )
    if shared := [label for label, count in Counter(label_files.values()).items() if count > 1]:
        warnings.warn(
            f"{len(shared)} label files, such as {shared[0]}, each serve several images that differ only in their "
            "suffix. Every one of those images is used, with the same labels.",
            stacklevel=2,
        )


def _refuse_misplaced_labels(unlabelled: Sequence[Path], label_files: dict[Path, Path]) -> None:
    """A "stray" is a label file with no image. It is suspect if it may well belong to an image with no labels."""
    used = set(label_files.values())
    roots = dict.fromkeys(filter(None, map(images_root, unlabelled)))
    strays = [label for root in roots for label in _labels_without_image(root) if label not in used]
    by_name = {_bare_name(label): label for label in strays}
    suspects = [(image, by_name[_bare_name(image)]) for image in unlabelled if _bare_name(image) in by_name]
    if not suspects and len(unlabelled) > len(label_files):  # the images or the labels may have been renamed
        folders = {label.parent for label in used}
        suspects = [(unlabelled[0], label) for label in strays if label.parent in folders]
    if suspects:
        image, label = suspects[0]
        raise DeployError(
            f"{len(unlabelled)} images have no label file, such as {image}, while {len(strays)} label files have no "
            f"image, such as {label}. Expected labels/ to mirror images/ in its folders and names. "
            "Rename them to match, or give each background image an empty label file."
        )


def _labels_without_image(root: Path) -> list[Path]:
    """Judged by the images on disk, so that the labels of another split do not count."""
    labels_root = FolderListings().find(root.parent, "labels")
    if labels_root is None:
        return []
    images = {_place(image, root) for image in find_files(root)}
    labels = [label for label in sorted(labels_root.rglob("*.[tT][xX][tT]")) if not label.name.startswith(".")]
    return [one for one in labels if one.name.lower() not in NOT_LABELS and _place(one, labels_root) not in images]


def _place(file: Path, root: Path) -> str:
    """The same for an image and for its label file, each under its own root."""
    return str(file.parent.relative_to(root) / _stem(file)).casefold()


def _stem(file: Path) -> str:
    """Each of a.jpg, a.txt and a.jpg.txt has the stem "a"."""
    inner = Path(file.stem)
    return inner.stem if inner.suffix.lower() in IMAGE_SUFFIXES else file.stem


def _bare_name(file: Path) -> tuple[str, ...]:
    """The words and numbers of a name, so that "IMG 007" equals "img_7"."""
    return tuple(word.lstrip("0") for word in re.findall(r"\d+|[^\W\d_]+", _stem(file).casefold()))
