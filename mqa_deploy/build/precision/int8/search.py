"""Calibrate, quantise, judge, and give layers back to float until the gate holds."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import onnx

from mqa_deploy.build.precision.int8.augment import collage, variations
from mqa_deploy.build.precision.int8.gate import Gate, GateVerdict, TooFewObjects
from mqa_deploy.build.precision.int8.quantiser import Quantiser
from mqa_deploy.build.precision.int8.scheme import Scheme
from mqa_deploy.build.precision.int8.sensitivity import choose_int8_sites, measure_sensitivity
from mqa_deploy.build.precision.int8.structure import Site
from mqa_deploy.checking.probes import probe_images
from mqa_deploy.checking.tensors import GraphRun
from mqa_deploy.core.build_record import HELD_OUT, Int8Record
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.manifest import INPUT, Canvas, Manifest
from mqa_deploy.core.progress import Progress
from mqa_deploy.datasets import Dataset, readable_part
from mqa_deploy.runtime import Detector
from mqa_deploy.runtime.backends import Backend, DeviceOptions
from mqa_deploy.runtime.backends.onnxruntime import OnnxRuntimeBackend
from mqa_deploy.runtime.letterbox import letterboxed, plan_letterbox
from mqa_deploy.runtime.media.images import image_size
from mqa_deploy.runtime.tasks import task_of
from mqa_deploy.runtime.tasks.base import RELEVANT_LOGIT

MIN_IMAGES, MAX_CALIBRATION, MAX_HELD_OUT = 16, 384, 128
SENSITIVITY_IMAGES = 16
COLLAGES, GENERATED_IMAGES, VARIATIONS = 32, 16, 40
# The share of the arithmetic to keep in INT8, attempt by attempt. Below half, INT8 gains too little to be worth it.
SHARES = (0.91, 0.8, 0.65, 0.5)


@dataclass(frozen=True)
class Calibration:
    """What the user gives for INT8."""

    images: Dataset
    validation: Dataset | None = None
    """Images that are only judged by, and never calibrated on."""
    max_drop: float = 1.0
    """The mAP points that may be lost."""


class Candidate(NamedTuple):
    model: onnx.ModelProto
    """A Q/DQ graph."""
    float_peaks: dict[str, float]
    """The largest magnitude in each tensor that is left in float, for a target that holds those in wider integers."""


class Quantised(NamedTuple):
    candidate: Candidate
    record: Int8Record


def split_images(dataset: Dataset) -> tuple[Dataset, Dataset]:
    """A fixed random choice: three quarters to calibrate on, and the rest to judge by."""
    # More than can be used are read, so that a damaged one costs nothing.
    order = readable_part(dataset.subset(_shuffled(dataset.images)[: 2 * (MAX_CALIBRATION + MAX_HELD_OUT)])).images
    if len(order) < MIN_IMAGES:
        raise DeployError(f"--data has {len(order)} images; INT8 needs {MIN_IMAGES} or more, ideally 500.")
    held_out = min(len(order) // 4, MAX_HELD_OUT)
    return dataset.subset(order[held_out:][:MAX_CALIBRATION]), _by_shape(dataset.subset(order[:held_out]))


def quantise_with_gate(
    model: onnx.ModelProto,
    manifest: Manifest,
    calibration: Calibration,
    scheme: Scheme,
    open_candidate: Callable[[Candidate], Backend],
    progress: Progress,
) -> Quantised:
    """`open_candidate` runs a Q/DQ graph as nearly as can be to how the engine will."""
    calibration.images.check_classes(manifest.names)
    to_calibrate_on, held_out = split_images(calibration.images)
    with tempfile.TemporaryDirectory() as folder:
        progress("Running FP32 on the images to judge by")
        gates = _open_gates(model, held_out, _other_images(calibration, held_out, manifest, Path(folder)))
        quantiser = calibrate(model, manifest, to_calibrate_on, scheme, progress)
        sensitivity = rank_sites(quantiser, model, manifest, to_calibrate_on, progress)
        failures = ["too few of its layers can be quantised"]
        for sites in _choices_of_sites(sensitivity):
            share = sum(site.share for site in sites)
            progress(f"Judging the model with {share:.0%} of its arithmetic in INT8")
            candidate = Candidate(quantiser.quantise(sites), quantiser.float_peaks(sites))
            with Detector(open_candidate(candidate), bits=held_out.bits) as detector:
                verdicts = {name: gate.judge(detector, calibration.max_drop) for name, gate in gates.items()}
            failures = _failures(verdicts, calibration.max_drop)
            if not failures:
                record = Int8Record(
                    share=share,
                    calibration_images=len(to_calibrate_on.images),
                    float_convs=tuple(name for site in quantiser.sites if site not in sites for name in site.convs),
                    judged_on={name: verdict.figures for name, verdict in verdicts.items()},
                    narrow_images=quantiser.had_narrow_images,
                    max_drop=calibration.max_drop,
                )
                return Quantised(candidate, record)
    raise DeployError(
        f"INT8 failed the gate even with half of the arithmetic in float: {'; '.join(failures)} "
        f"(--max-drop {calibration.max_drop:g}). No engine was written. "
        "Calibrate on more varied images, or leave out --int8."
    )


def _choices_of_sites(sensitivity: dict[Site, float]) -> Iterator[list[Site]]:
    """The sites to quantise in each attempt: fewer each time."""
    for attempt, least in enumerate(SHARES):
        sites = choose_int8_sites(sensitivity, least, thorough=attempt > 0)
        if sum(site.share for site in sites) < SHARES[-1]:
            return
        yield sites


def _failures(verdicts: dict[str, GateVerdict], max_drop: float) -> list[str]:
    reasons = {name: verdict.failures(max_drop) for name, verdict in verdicts.items()}
    return [f"on the {name}, {' and '.join(texts[:3])}" for name, texts in reasons.items() if texts]


def _other_images(calibration: Calibration, held_out: Dataset, manifest: Manifest, folder: Path) -> dict[str, Dataset]:
    """Sets that differ from the calibration images more than the held-out ones do, by their names in the report."""
    others = {"variations of them": _write_variations(held_out, manifest, folder)}
    if validation := calibration.validation:
        unseen = sorted(set(validation.images) - set(calibration.images.images))
        if unseen:
            others["val images"] = _by_shape(readable_part(validation.subset(_shuffled(unseen)[:MAX_HELD_OUT])))
    return others


def _shuffled(paths: list[Path]) -> list[Path]:
    return [paths[index] for index in np.random.default_rng(0).permutation(len(paths))]


def _by_shape(dataset: Dataset) -> Dataset:
    """In order of shape, so that a candidate needs one compiled canvas at a time."""
    return dataset.subset(sorted(dataset.images, key=lambda path: np.divide(*image_size(path))))


def _write_variations(held_out: Dataset, manifest: Manifest, folder: Path) -> Dataset:
    size = plan_letterbox(image_size(held_out.images[len(held_out.images) // 2]), manifest).resized
    paths = []
    for index, image in enumerate(variations(held_out, size, VARIATIONS)):
        paths.append(folder / f"{index}.bmp")
        paths[-1].write_bytes(cv2.imencode(".bmp", image)[1].tobytes())
    return Dataset(paths)


def _open_gates(model: onnx.ModelProto, held_out: Dataset, others: dict[str, Dataset]) -> dict[str, Gate]:
    with Detector(OnnxRuntimeBackend(model.SerializeToString(), DeviceOptions()), bits=held_out.bits) as reference:
        gates = {HELD_OUT: Gate(reference, held_out)}
        for name, images in others.items():
            with suppress(TooFewObjects):  # the build's report lists the images that it was judged on
                gates[name] = Gate(reference, images)
    return gates


def calibrate(
    model: onnx.ModelProto, manifest: Manifest, images: Dataset, scheme: Scheme, progress: Progress
) -> Quantiser:
    """On the given images and, if those are narrow, also on collages of them and on generated ones."""

    def made_up() -> Iterator[np.ndarray]:
        shape = manifest.input_shape(_made_up_canvas(manifest))
        generated = (probe_images(shape, seed) for seed in range(GENERATED_IMAGES))
        both = chain(_collages(images, manifest), generated)
        return _announced(both, "made-up image", COLLAGES + GENERATED_IMAGES, progress)

    given = _announced(_inputs(images, manifest), "image", len(images.images), progress)
    return Quantiser(model, scheme, given, made_up)


def rank_sites(
    quantiser: Quantiser, model: onnx.ModelProto, manifest: Manifest, images: Dataset, progress: Progress
) -> dict[Site, float]:
    """How much rounding each site disturbs the detections."""
    task = task_of(manifest)
    candidates = list(islice(_inputs(images, manifest), 3 * SENSITIVITY_IMAGES))
    if quantiser.had_narrow_images:
        candidates += islice(_collages(images, manifest), SENSITIVITY_IMAGES)
    return measure_sensitivity(quantiser, task, _busiest(model, task.score_output, candidates), progress)


def _inputs(images: Dataset, manifest: Manifest) -> Iterator[np.ndarray]:
    return (letterboxed(images.read(path, manifest.channels), manifest) for path in images.images)


def _collages(images: Dataset, manifest: Manifest) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(0)
    return (collage(images, _made_up_canvas(manifest), manifest.channels, rng)[None] for _ in range(COLLAGES))


def _made_up_canvas(manifest: Manifest) -> Canvas:
    return plan_letterbox((9, 16), manifest).canvas


def _announced(inputs: Iterator[np.ndarray], kind: str, count: int, progress: Progress) -> Iterator[np.ndarray]:
    for number, one in enumerate(inputs, 1):
        progress(f"Calibrating on {kind} {number} of {count}")
        yield one


def _busiest(model: onnx.ModelProto, score_output: str, images: list[np.ndarray]) -> list[np.ndarray]:
    """Images with many objects show a layer's effect soonest."""
    run = GraphRun(model)
    counts = [np.count_nonzero(run({INPUT: image})[score_output] > RELEVANT_LOGIT) for image in images]
    return [images[index] for index in np.argsort(counts)[::-1][:SENSITIVITY_IMAGES]]
