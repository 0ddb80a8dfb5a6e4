"""`val`: a model's accuracy on a labelled data set."""

from dataclasses import replace
from pathlib import Path

from mqa_deploy.checking.on_dataset import VAL_OPTIONS
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.progress import Progress, silent
from mqa_deploy.datasets import Dataset, report_damaged
from mqa_deploy.runtime import Detections, Detector
from mqa_deploy.runtime.tasks.coco_scores import Accuracy

USUAL_MAX_DET = 300


def validate(detector: Detector, dataset: Dataset, progress: Progress = silent, max_det: int | None = None) -> Accuracy:
    """`max_det` is by default 300, or the number of objects in the fullest image if that is more.

    An image that cannot be read is left out, with a warning.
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
        detector.task.score(list(found.values()), truths),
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
        progress(f"Detecting in image {len(found) + len(faults)} of {len(dataset.images)}")
    report_damaged(faults, len(dataset.images))
    return found
