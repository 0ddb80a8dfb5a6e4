"""COCO mean average precision, by faster-coco-eval."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.progress import Progress, silent
from mqa_deploy.measure.dataset import Dataset, Truth, report_damaged
from mqa_deploy.runtime import Detections, Detector

# Ultralytics' validation settings.
VAL_OPTIONS: dict[str, Any] = {"conf": 0.001, "multi_label": True}
USUAL_MAX_DET = 300


@dataclass(frozen=True)
class Accuracy:
    """Fractions from 0 to 1. A size or class with no labelled object has None."""

    images: int
    map: float
    map50: float
    map75: float
    by_size: dict[str, float | None]
    by_class: list[dict[str, Any]]
    precision50: np.ndarray = field(repr=False)
    """[classes, 101]: precision at IoU 0.5 for recall 0, 0.01, ... 1; NaN for a class with no object."""
    max_det: int | None = None
    """The most detections that a picture could have."""
    capped_images: int = 0
    """How many pictures had that many, and so may have had more."""
    capped_confidence: float | None = None
    """The highest score at which the cap cut a picture's detections short."""
    unreadable: list[str] = field(default_factory=list)
    """The pictures that were left out."""

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "precision50"}


def score(found: Sequence[Detections], truths: Sequence[Truth]) -> Accuracy:
    """Every detection that is given counts, as in Ultralytics. COCO's own protocol stops at 100 of a class."""
    names = found[0].names
    notes = [
        {"image_id": image, "category_id": class_id + 1, "bbox": [x, y, x2 - x, y2 - y], "iscrowd": crowd, "area": area}
        for image, truth in enumerate(truths, 1)
        for (x, y, x2, y2), class_id, crowd, area in zip(*(column.tolist() for column in truth), strict=True)
    ]
    if not any(not note["iscrowd"] for note in notes):
        raise DeployError("The pictures have no labelled objects, so there is nothing to score against.")
    category_ids = list(range(1, len(names) + 1))
    rows = [row for image, one in enumerate(found, 1) for row in one.to_coco(image, category_ids)]
    coco = COCO(
        {
            "images": [{"id": image} for image in range(1, len(found) + 1)],
            "categories": [{"id": id_, "name": name} for id_, name in zip(category_ids, names, strict=True)],
            "annotations": [{"id": id_, **note} for id_, note in enumerate(notes, 1)],
        }
    )
    # The evaluator cannot take an empty list; one box outside every picture scores the same.
    rows = rows or [{"image_id": 1, "category_id": 1, "bbox": [-9, -9, 1, 1], "score": 0}]
    evaluation = COCOeval_faster(coco, coco.loadRes(rows), "bbox", print_function=lambda *_: None)
    evaluation.params.maxDets = [max(1, *map(len, found))]
    evaluation.evaluate()
    evaluation.accumulate()
    precision = evaluation.eval["precision"][..., -1]  # [IoU, recall, class, size]
    counts = np.bincount([note["category_id"] - 1 for note in notes if not note["iscrowd"]], minlength=len(names))
    every_size = precision[..., 0]
    return Accuracy(
        images=len(found),
        map=_mean(every_size) or 0.0,
        map50=_mean(every_size[0]) or 0.0,
        map75=_mean(every_size[5]) or 0.0,
        by_size={size: _mean(precision[..., index]) for index, size in enumerate(("small", "medium", "large"), 1)},
        by_class=[
            {
                "name": name,
                "objects": int(counts[i]),
                "map": _mean(every_size[..., i]),
                "map50": _mean(every_size[0, :, i]),
            }
            for i, name in enumerate(names)
        ],
        precision50=np.where(every_size[0] < 0, np.nan, every_size[0]).T,
    )


def truths_for(dataset: Dataset, found: Sequence[Detections]) -> list[Truth]:
    """In the class numbers of the model that made `found`."""
    pairs = zip(dataset.images, found, strict=True)
    return [dataset.truth_for_model(image, one.image_size, one.names) for image, one in pairs]


def detect_all(detector: Detector, dataset: Dataset, progress: Progress = silent, **options: Any) -> list[Detections]:
    found = []
    for one in detector.stream(dataset.images, **options):
        found.append(one)
        progress(f"Detecting in picture {len(found)} of {len(dataset.images)}")
    return found


def validate(detector: Detector, dataset: Dataset, progress: Progress = silent, max_det: int | None = None) -> Accuracy:
    """`max_det` is by default 300, or the number of objects in the fullest picture if that is more.

    A picture that cannot be read is left out, with a warning.
    """
    dataset.check_labels()
    dataset.check_classes(detector.names)
    most_objects = _most_objects(dataset, detector.names)  # also finds a bad label before the slow part
    if max_det is None:
        max_det = max(USUAL_MAX_DET, most_objects)
    found = _detect_in_readable(detector, dataset, progress, max_det)
    progress("Scoring")
    truths = [dataset.truth_for_model(image, one.image_size, one.names) for image, one in found.items()]
    cut_at = [float(one.confidence[-1]) for one in found.values() if len(one) == max_det]
    return replace(
        score(list(found.values()), truths),
        max_det=max_det,
        capped_images=len(cut_at),
        capped_confidence=max(cut_at, default=None),
        unreadable=[str(image) for image in dataset.images if image not in found],
    )


def _most_objects(dataset: Dataset, names: tuple[str, ...]) -> int:
    any_size = (1, 1)
    return max(len(dataset.truth_for_model(image, any_size, names).class_id) for image in dataset.images)


def _detect_in_readable(
    detector: Detector, dataset: Dataset, progress: Progress, max_det: int
) -> dict[Path, Detections]:
    found: dict[Path, Detections] = {}
    faults: list[DeployError] = []
    for one in detector.stream(dataset.images, on_error=faults.append, max_det=max_det, **VAL_OPTIONS):
        found[Path(str(one.path))] = one
        progress(f"Detecting in picture {len(found) + len(faults)} of {len(dataset.images)}")
    report_damaged(faults, len(dataset.images))
    return found


def _mean(precision: np.ndarray) -> float | None:
    return float(precision[precision >= 0].mean()) if (precision >= 0).any() else None
