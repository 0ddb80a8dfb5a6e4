"""Comparing checkpoints, ONNX files and engines detection by detection."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from mqa_deploy.checking.on_dataset import detect_all
from mqa_deploy.checking.tensors import first_divergence, layer_of, rms_error
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import PathLike, check_output
from mqa_deploy.core.progress import Progress, silent
from mqa_deploy.datasets import Dataset, load_dataset, readable_part
from mqa_deploy.measure.any_model import as_backend
from mqa_deploy.runtime import Detections, Detector
from mqa_deploy.runtime.artefacts import kind_of
from mqa_deploy.runtime.backends import DeviceOptions
from mqa_deploy.runtime.letterbox import letterboxed
from mqa_deploy.runtime.media.writing import write_image
from mqa_deploy.runtime.tasks.agreement import Agreement
from mqa_deploy.runtime.tasks.drawing import draw
from mqa_deploy.runtime.tasks.verdict import compare_detections

WORST_SHOWN = 4
# An inner tensor's root-mean-square error, over its spread, beyond which precision alone does not explain it.
LAYER_ERROR = {"fp32": 1e-3, "half": 0.1, "int8": 0.4}
GREEN, RED = (80, 220, 80), (80, 80, 255)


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
    opened = {path: as_backend(path, DeviceOptions()) for path in paths if kind_of(path) != "checkpoint"}
    like = next((backend.manifest for backend in opened.values()), None)
    head, size = (like.head, like.imgsz if like.fixed_canvas else max(like.imgsz)) if like else (None, None)
    backends = [opened.get(path) or as_backend(path, DeviceOptions(), code, head, size) for path in paths]
    try:
        dataset = readable_part(load_dataset(data, names=backends[0].manifest.names, bits=bits))
        detectors = [Detector(backend, conf, bits=dataset.bits) for backend in backends]
        # Lower than `conf`, so that a score which only just crosses it still finds its partner.
        found = [detect_all(one, dataset, progress, conf=conf / 3, max_det=1000) for one in detectors]
        if not any((one.confidence > conf).any() for one in found[0]):
            raise DeployError(
                f"{paths[0]} finds nothing at conf {conf:g}, so there is nothing to compare. Use other --data."
            )
        comparisons = []
        for index, (path, detector) in enumerate(zip(paths[1:], detectors[1:], strict=True), 1):
            comparison = _compare(path, detectors[0], detector, found[0], found[index], conf)
            if comparison.failures:
                progress(f"Looking for where {path.name} diverges")
                worst = _worst(comparison.agreement) or _busiest(found[0], conf)
                folder = Path(save) / f"{index}-{path.name}"
                drawings = [
                    _draw(dataset, i, found[0][i], found[index][i], comparison.agreement, conf, folder) for i in worst
                ]
                layer = _first_layer(detectors[0], detector, dataset, worst[0], comparison.precision)
                comparison = replace(comparison, first_layer=layer, drawings=drawings)
            comparisons.append(comparison)
        return comparisons
    finally:
        for backend in backends:
            backend.close()


def _compare(
    path: Path, reference: Detector, other: Detector, expected: list[Detections], found: list[Detections], conf: float
) -> Comparison:
    precisions = {reference.manifest.precision, other.manifest.precision}
    precision = "int8" if "int8" in precisions else "fp32" if precisions == {"fp32"} else "half"
    agreement, failures = compare_detections(expected, found, precision, conf)
    if reference.names != other.names:
        failures.insert(0, "the class names differ")
    ours, theirs = reference.manifest, other.manifest
    if failures and (ours.head, ours.canvases()) != (theirs.head, theirs.canvases()):
        failures.append("their heads or canvases differ, which alone changes the boxes")
    return Comparison(path, other.description, precision, agreement, failures)


def _worst(agreement: Agreement) -> list[int]:
    counts = [len(missing) + len(extra) for missing, extra in zip(agreement.missing, agreement.extra, strict=True)]
    return [int(index) for index in np.argsort(counts)[::-1][:WORST_SHOWN] if counts[index]]


def _busiest(expected: list[Detections], conf: float) -> list[int]:
    """To show a fault that leaves every detection a partner, such as boxes that are all a little too large."""
    return [int(np.argmax([np.count_nonzero(one.confidence > conf) for one in expected]))]


def _draw(
    dataset: Dataset,
    index: int,
    expected: Detections,
    found: Detections,
    agreement: Agreement,
    conf: float,
    folder: Path,
) -> Path:
    """Left, in green: what only the reference finds. Right, in red: what only the other finds.

    If there is no such detection, all of them are drawn.
    """
    source = dataset.images[index]
    image, path = dataset.read(source), folder / f"{source.name}.jpg"
    sides = ((expected.take(agreement.missing[index]), GREEN), (found.take(agreement.extra[index]), RED))
    if not any(len(side) for side, _ in sides):
        sides = ((expected.take(expected.confidence > conf), GREEN), (found.take(found.confidence > conf), RED))
    check_output(path, source)
    write_image(path, np.hstack([draw(image, *side) for side in sides]))
    return path


def _first_layer(reference: Detector, other: Detector, dataset: Dataset, index: int, precision: str) -> str:
    if reference.manifest.channels != other.manifest.channels:
        return "the input"
    fixed = next((one.manifest for one in (reference, other) if one.manifest.fixed_canvas), other.manifest)
    images = letterboxed(dataset.read(dataset.images[index], fixed.channels), fixed)
    try:
        expected, found = (one.backend.inner_tensors(images) for one in (reference, other))
    except DeployError as error:
        return f"not known ({error})"
    if len(expected.keys() & found.keys()) < 3:
        return "not known (the two graphs share no layer names)"
    name = first_divergence(expected, found, LAYER_ERROR[precision], rms_error)
    return f"{layer_of(name)} (tensor {name})" if name else "none stands out: the differences build up gradually"
