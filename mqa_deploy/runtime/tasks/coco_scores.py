"""COCO mean average precision, by faster-coco-eval."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.extras import require
from mqa_deploy.runtime.detections import Detections
from mqa_deploy.runtime.tasks.truth import Truth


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
    """The most detections that an image could have."""
    capped_images: int = 0
    """How many images had that many, and so may have had more."""
    capped_confidence: float | None = None
    """The highest score at which the cap cut an image's detections short."""
    unreadable: list[str] = field(default_factory=list)
    """The images that were left out."""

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
        raise DeployError("The images have no labelled objects, so there is nothing to score against.")
    category_ids = list(range(1, len(names) + 1))
    rows = [row for image, one in enumerate(found, 1) for row in one.to_coco(image, category_ids)]
    library = require("faster_coco_eval")
    coco = library.COCO(
        {
            "images": [{"id": image} for image in range(1, len(found) + 1)],
            "categories": [{"id": id_, "name": name} for id_, name in zip(category_ids, names, strict=True)],
            "annotations": [{"id": id_, **note} for id_, note in enumerate(notes, 1)],
        }
    )
    # The evaluator cannot take an empty list; one box outside every image scores the same.
    rows = rows or [{"image_id": 1, "category_id": 1, "bbox": [-9, -9, 1, 1], "score": 0}]
    evaluation = library.COCOeval_faster(coco, coco.loadRes(rows), "bbox", print_function=lambda *_: None)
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


def _mean(precision: np.ndarray) -> float | None:
    return float(precision[precision >= 0].mean()) if (precision >= 0).any() else None
