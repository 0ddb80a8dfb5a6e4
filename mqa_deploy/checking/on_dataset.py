"""Detecting in every image of a data set."""

from collections.abc import Sequence
from typing import Any

from mqa_deploy.core.progress import Progress, silent
from mqa_deploy.datasets import Dataset
from mqa_deploy.runtime import Detections, Detector
from mqa_deploy.runtime.tasks.truth import Truth

# Ultralytics' validation settings.
VAL_OPTIONS: dict[str, Any] = {"conf": 0.001, "multi_label": True}


def truths_for(dataset: Dataset, found: Sequence[Detections]) -> list[Truth]:
    """In the class numbers of the model that made `found`."""
    pairs = zip(dataset.images, found, strict=True)
    return [dataset.truth_for_model(image, one.image_size, one.names) for image, one in pairs]


def detect_all(detector: Detector, dataset: Dataset, progress: Progress = silent, **options: Any) -> list[Detections]:
    found = []
    for one in detector.stream(dataset.images, **options):
        found.append(one)
        progress(f"Detecting in image {len(found)} of {len(dataset.images)}")
    return found
