"""`verify`: running each model on the same images, and judging it against the first."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from mqa_deploy.checking.on_dataset import detect_all
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import PathLike
from mqa_deploy.core.progress import Progress, silent
from mqa_deploy.core.targets import is_checkpoint
from mqa_deploy.datasets import Dataset, load_dataset, readable_part
from mqa_deploy.measure.any_model import as_backend
from mqa_deploy.runtime import Detector
from mqa_deploy.runtime.backends import Backend, DeviceOptions
from mqa_deploy.runtime.tasks.agreement import Agreement, tolerance_name
from mqa_deploy.verify.diagnosis import Answers, draw_disagreement, first_diverging_layer, worst_images


@dataclass(frozen=True)
class Comparison:
    model: Path
    description: str
    precision: str
    """Whose tolerances applied: "fp32", "half" or "int8"."""
    agreement: Agreement
    failures: list[str]
    first_layer: str | None = None
    drawings: list[Path] = field(default_factory=list)


def verify(
    models: Sequence[PathLike],
    data: PathLike,
    *,
    code: Sequence[PathLike] = (),
    conf: float = 0.25,
    bits: int | None = None,
    save: PathLike = "verify-output",
    progress: Progress = silent,
) -> list[Comparison]:
    """Compare each later model with the first. A checkpoint takes the head and canvas of the first other artefact."""
    paths = [Path(model).expanduser() for model in models]
    if len(paths) < 2:
        raise DeployError("Got one model; expected a reference and at least one to compare with it.")
    with ExitStack() as stack:
        backends = _open_all(paths, code, stack)
        dataset = readable_part(load_dataset(data, names=backends[0].manifest.names, bits=bits))
        reference = _answers(backends[0], dataset, conf, progress)
        if not any((one.confidence > conf).any() for one in reference.found):
            raise DeployError(
                f"{paths[0]} finds nothing at conf {conf:g}, so there is nothing to compare. Use other --data."
            )
        comparisons = []
        for number, (path, backend) in enumerate(zip(paths[1:], backends[1:], strict=True), 1):
            other = _answers(backend, dataset, conf, progress)
            comparison = _compare(path, reference, other, conf)
            if comparison.failures:
                progress(f"Looking for where {path.name} diverges")
                comparison = _diagnosed(
                    comparison, reference, other, dataset, conf, Path(save, f"{number}-{path.name}")
                )
            comparisons.append(comparison)
        return comparisons


def _open_all(paths: list[Path], code: Sequence[PathLike], stack: ExitStack) -> list[Backend]:
    exports_and_engines = [path for path in dict.fromkeys(paths) if not is_checkpoint(path)]
    opened = {path: stack.enter_context(closing(as_backend(path, DeviceOptions()))) for path in exports_and_engines}
    head, size = None, None
    if exports_and_engines:
        like = opened[exports_and_engines[0]].manifest
        head, size = like.head, like.imgsz if like.fixed_canvas else max(like.imgsz)
    return [opened.get(path) or as_backend(path, DeviceOptions(), code, head, size) for path in paths]


def _answers(backend: Backend, dataset: Dataset, conf: float, progress: Progress) -> Answers:
    detector = Detector(backend, conf, bits=dataset.bits)
    # Lower than `conf`, so that a score which only just crosses it still finds its partner.
    return Answers(detector, detect_all(detector, dataset, progress, conf=conf / 3, max_det=1000))


def _compare(path: Path, reference: Answers, other: Answers, conf: float) -> Comparison:
    ours, theirs = reference.detector.manifest, other.detector.manifest
    if ours.task != theirs.task:
        raise DeployError(f"{path} is a {theirs.task} model; expected a {ours.task} model, as the reference is.")
    precision = tolerance_name(ours.precision, theirs.precision)
    agreement, failures = reference.detector.task.compare(reference.found, other.found, precision, conf)
    if ours.names != theirs.names:
        failures.insert(0, "the class names differ")
    if failures and (ours.head, ours.automatic_canvases()) != (theirs.head, theirs.automatic_canvases()):
        failures.append("their heads or canvases differ, which alone changes the boxes")
    return Comparison(path, other.detector.description, precision, agreement, failures)


def _diagnosed(
    comparison: Comparison, reference: Answers, other: Answers, dataset: Dataset, conf: float, folder: Path
) -> Comparison:
    worst = worst_images(comparison.agreement, reference.found, conf)
    drawings = [
        draw_disagreement(dataset, index, reference, other, comparison.agreement, conf, folder) for index in worst
    ]
    layer = first_diverging_layer(reference.detector, other.detector, dataset, worst[0], comparison.precision)
    return replace(comparison, first_layer=layer, drawings=drawings)
