"""COCO mean average precision, by faster-coco-eval."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from mqa_deploy.errors import DeployError
from mqa_deploy.measure.dataset import Dataset, Truth
from mqa_deploy.progress import Progress, silent
from mqa_deploy.runtime import Detections, Detector

# Ultralytics' validation settings.
VAL_OPTIONS: dict[str, Any] = {"conf": 0.001, "multi_label": True}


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

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "precision50"}


def score(found: Sequence[Detections], truths: Sequence[Truth]) -> Accuracy:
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
    evaluation.evaluate()
    evaluation.accumulate()
    precision = evaluation.eval["precision"][..., -1]  # [IoU, recall, class, size], at 100 detections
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
    pairs = zip(dataset.images, found, strict=True)
    return [dataset.truth(image, one.image_size, len(one.names)) for image, one in pairs]


def detect_all(detector: Detector, dataset: Dataset, progress: Progress = silent, **options: Any) -> list[Detections]:
    found = []
    for one in detector.stream(dataset.images, **options):
        found.append(one)
        progress(f"Detecting in picture {len(found)} of {len(dataset.images)}")
    return found


def validate(detector: Detector, dataset: Dataset, progress: Progress = silent) -> Accuracy:
    if not dataset.is_labelled:
        raise DeployError(
            f"Found no labels for {dataset.images[0]} and the rest. Expected YOLO .txt files in a labels/ folder that "
            "mirrors images/, or a COCO JSON given with --annotations."
        )
    dataset.check_classes(detector.names)
    found = detect_all(detector, dataset, progress, **VAL_OPTIONS)
    progress("Scoring")
    return score(found, truths_for(dataset, found))


def _mean(precision: np.ndarray) -> float | None:
    return float(precision[precision >= 0].mean()) if (precision >= 0).any() else None
