"""`val`: a model's accuracy on a labelled data set."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from mqa_deploy.checking.on_dataset import VAL_OPTIONS
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import PathLike
from mqa_deploy.core.manifest import Canvas, Head, canvas_text
from mqa_deploy.core.progress import Progress, silent
from mqa_deploy.datasets import Dataset, load_dataset, report_damaged
from mqa_deploy.datasets.loading import is_data_yaml
from mqa_deploy.measure.any_model import as_backend
from mqa_deploy.measure.reports import check_report, optional_path, write_json
from mqa_deploy.runtime import Detections, Detector
from mqa_deploy.runtime.backends import DeviceOptions
from mqa_deploy.runtime.tasks.coco_scores import Accuracy

USUAL_MAX_DET = 300


@dataclass(frozen=True)
class Validation:
    accuracy: Accuracy
    head: Head
    runs_on: str
    """The library, device and precision."""
    plot: Path | None
    """The precision-recall plot, if one was written."""


def val(
    model: PathLike,
    data: PathLike,
    *,
    split: str = "val",
    annotations: PathLike | None = None,
    canvas: Canvas | None = None,
    max_det: int | None = None,
    bits: int | None = None,
    json_file: PathLike | None = None,
    plot: PathLike | None = None,
    code: Sequence[PathLike] = (),
    head: Head | None = None,
    imgsz: int | Canvas | None = None,
    device: str | None = None,
    threads: int | None = None,
    progress: Progress = silent,
) -> Validation:
    """The COCO mAP of a checkpoint, an ONNX file or an engine. The options are those of `mqa-deploy val`.

    With `json_file` and no `plot`, the plot is written beside the JSON.
    """
    model = Path(model).expanduser()
    data = Path(data).expanduser()
    annotations = optional_path(annotations)
    json_file = optional_path(json_file)
    plot = _plot_path(optional_path(plot), json_file)
    if split != "val" and not is_data_yaml(data):
        raise DeployError(
            f"Got --split {split}, but only a data YAML has splits. Give --data that, or the split's folder."
        )
    with closing(as_backend(model, DeviceOptions(device, threads), code, head, imgsz)) as backend:
        dataset = load_dataset(data, split, annotations, backend.manifest.names, bits)
        for report in (json_file, plot):
            # Only a report that exists can be one of the images, and comparing with them all takes time.
            images = dataset.images if report and report.exists() else []
            check_report(report, [model], [data, annotations, *images])
        detector = Detector(backend, canvas=canvas, bits=dataset.bits)
        accuracy = validate(detector, dataset, progress, max_det)
    if json_file:
        setup = {"model": model, "runs_on": detector.description, "canvas": canvas_text(canvas) if canvas else None}
        write_json(json_file, accuracy.to_dict() | setup)
    if plot:
        from mqa_deploy.measure.plots import plot_precision_recall

        plot_precision_recall(accuracy, plot)
    return Validation(accuracy, detector.manifest.head, detector.description, plot)


def validate(detector: Detector, dataset: Dataset, progress: Progress = silent, max_det: int | None = None) -> Accuracy:
    """The scoring step of `val`, for a Detector and a data set that are already open.

    `max_det` is by default 300, or the number of objects in the fullest image if that is more.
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
    last_scores_at_cap = [float(one.confidence[-1]) for one in found.values() if len(one) == max_det]
    return replace(
        detector.task.score(list(found.values()), truths),
        max_det=max_det,
        capped_images=len(last_scores_at_cap),
        capped_confidence=max(last_scores_at_cap, default=None),
        unreadable=[str(image) for image in dataset.images if image not in found],
    )


def _plot_path(plot: Path | None, json_file: Path | None) -> Path | None:
    if plot is None and json_file is not None:
        plot = json_file.with_name(f"{json_file.stem}-pr.png")
    if plot is not None:
        from mqa_deploy.measure.plots import check_plot_name  # here, since matplotlib is slow to import

        check_plot_name(plot)
    return plot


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
