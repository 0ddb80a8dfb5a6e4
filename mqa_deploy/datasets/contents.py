"""A data set once it has been found: its images, its classes and its labels."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from mqa_deploy.core.errors import DeployError
from mqa_deploy.datasets.classes import match_classes
from mqa_deploy.datasets.label_files import check_pairing, find_label_files
from mqa_deploy.datasets.yolo_labels import read_yolo_labels
from mqa_deploy.runtime.media.images import image_size, load_image
from mqa_deploy.runtime.tasks.truth import Truth

# For a data set that names no classes, so that no class number is refused.
ANY_CLASS_COUNT = 1 << 30


@dataclass(frozen=True)
class Dataset:
    images: list[Path]
    names: tuple[str, ...] | None = None
    coco: dict[Path, Truth] | None = field(default=None, repr=False)
    """The objects of each image, if they come from a COCO JSON and not from YOLO label files."""
    keypoint_numbers: int = 0
    """How many numbers follow the box in each YOLO row of a pose data set."""
    bits: int | None = None
    """The depth of images that are stored in 16 bits and state none."""

    def subset(self, images: Iterable[Path]) -> "Dataset":
        return replace(self, images=list(images))

    def read(self, image: Path, channels: int = 3) -> np.ndarray:
        return load_image(image, channels, bits=self.bits)

    @cached_property
    def label_files(self) -> dict[Path, Path]:
        """The YOLO label file of each image that has one."""
        return find_label_files(self.images)

    @property
    def is_labelled(self) -> bool:
        return self.coco is not None or bool(self.label_files)

    def truth(self, image: Path, size: tuple[int, int], classes: int) -> Truth:
        """In the data set's own class numbers. `size` is (height, width). No label file means no objects."""
        if self.coco is not None:
            return self.coco[image]
        if image not in self.label_files:
            return Truth.of([], [])
        class_id, boxes = read_yolo_labels(self.label_files[image], classes, self.keypoint_numbers)
        height, width = size
        return Truth.of(boxes * [width, height, width, height], class_id)

    def truth_for_model(self, image: Path, size: tuple[int, int], names: tuple[str, ...]) -> Truth:
        """In the class numbers of a model with these `names`."""
        model_class = np.array(match_classes(self.names or names, names))
        truth = self.truth(image, size, len(model_class))
        return truth._replace(class_id=model_class[truth.class_id])

    def check_classes(self, names: tuple[str, ...]) -> None:
        """Labels of classes that the model lacks would give a low score and no hint why."""
        match_classes(self.names or names, names)

    def check_labels(self) -> None:
        """Refuse label files that have lost their images, and warn of images that have no label file."""
        if self.coco is None:
            check_pairing(self.images, self.label_files)


def size_distribution(dataset: Dataset, imgsz: int) -> dict[str, int]:
    """Labelled objects by COCO's size classes, measured as the network sees them: with the longest side at `imgsz`."""
    classes = len(dataset.names) if dataset.names else ANY_CLASS_COUNT
    areas = []
    for image in dataset.images:
        try:
            size = image_size(image)
        except DeployError:
            continue  # training reports the damaged images
        truth = dataset.truth(image, size, classes)
        areas += list(truth.area * (imgsz / max(size)) ** 2)
    counts = np.histogram(areas, [0, 32**2, 96**2, np.inf])[0]
    return dict(zip(("small", "medium", "large"), counts.tolist(), strict=True))
