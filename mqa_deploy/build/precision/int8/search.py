"""Calibrate, quantise, judge, and give layers back to float until the gate holds."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import cv2
import numpy as np
import onnx

from mqa_deploy.build.precision.int8.augment import collage, variations
from mqa_deploy.build.precision.int8.gate import Gate, GateVerdict, TooFewObjects
from mqa_deploy.build.precision.int8.quantiser import Quantiser, Scheme
from mqa_deploy.build.precision.int8.sensitivity import RELEVANT_LOGIT, choose_int8_sites, measure_sensitivity
from mqa_deploy.build.precision.int8.structure import Site
from mqa_deploy.checking.probes import probe_images
from mqa_deploy.checking.tensors import GraphRun
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.manifest import INPUT, LOGITS, Manifest
from mqa_deploy.core.progress import Progress
from mqa_deploy.datasets import Dataset, readable_part
from mqa_deploy.runtime import Detector
from mqa_deploy.runtime.backends import Backend, DeviceOptions
from mqa_deploy.runtime.backends.onnxruntime import OnnxRuntimeBackend
from mqa_deploy.runtime.letterbox import letterboxed, plan_letterbox
from mqa_deploy.runtime.media.images import image_size

MIN_IMAGES, MAX_CALIBRATION, MAX_HELD_OUT = 16, 384, 128
SENSITIVITY_IMAGES = 16
COLLAGES, GENERATED_IMAGES, VARIATIONS = 32, 16, 40
HELD_OUT = "held-out images"
# The share of the arithmetic to keep in INT8, attempt by attempt. Below half, INT8 gains too little to be worth it.
SHARES = (0.91, 0.8, 0.65, 0.5)


@dataclass(frozen=True)
class Quantised:
    model: onnx.ModelProto
    verdicts: dict[str, GateVerdict]
    """By the images that were judged on. HELD_OUT is always there."""
    share: float
    calibration_images: int
    float_convs: list[str]


def split_images(dataset: Dataset) -> tuple[Dataset, Dataset]:
    """A fixed random choice: three quarters to calibrate on, and the rest to judge by."""
    # More than can be used are read, so that a damaged one costs nothing.
    order = readable_part(dataset.subset(_shuffled(dataset.images)[: 2 * (MAX_CALIBRATION + MAX_HELD_OUT)])).images
    if len(order) < MIN_IMAGES:
        raise DeployError(f"--data has {len(order)} images; INT8 needs {MIN_IMAGES} or more, ideally 500.")
    held_out = min(len(order) // 4, MAX_HELD_OUT)
    return dataset.subset(order[held_out:][:MAX_CALIBRATION]), _by_shape(dataset.subset(order[:held_out]))


def quantise_within(
    max_drop: float,
    model: onnx.ModelProto,
    manifest: Manifest,
    dataset: Dataset,
    scheme: Scheme,
    open_candidate: Callable[[onnx.ModelProto], Backend],
    progress: Progress,
    validation: Dataset | None = None,
) -> Quantised:
    """`open_candidate` runs a Q/DQ graph as nearly as can be to how the engine will.

    `validation` is only judged by, never calibrated on.
    """
    dataset.check_classes(manifest.names)
    calibration, held_out = split_images(dataset)
    with tempfile.TemporaryDirectory() as folder:
        progress("Running FP32 on the images to judge by")
        others = {"variations of them": _write_variations(held_out, manifest, Path(folder))}
        if validation and (unseen := sorted(set(validation.images) - set(dataset.images))):
            others["val images"] = _by_shape(readable_part(validation.subset(_shuffled(unseen)[:MAX_HELD_OUT])))
        gates = _open_gates(model, held_out, others)
        quantiser, sensitivity = _calibrate(model, manifest, calibration, scheme, progress)
        failures = ["too few of its layers can be quantised"]
        for attempt, least in enumerate(SHARES):
            sites = choose_int8_sites(sensitivity, least, thorough=attempt > 0)
            share = sum(site.share for site in sites)
            if share < SHARES[-1]:
                break
            progress(f"Judging the model with {share:.0%} of its arithmetic in INT8")
            quantised = quantiser.quantise(sites)
            with Detector(open_candidate(quantised), bits=dataset.bits) as candidate:
                verdicts = {name: gate.judge(candidate, max_drop) for name, gate in gates.items()}
            reasons = {name: verdict.failures(max_drop) for name, verdict in verdicts.items()}
            failures = [f"on the {name}, {' and '.join(texts[:3])}" for name, texts in reasons.items() if texts]
            if not failures:
                in_float = [name for site in quantiser.sites if site not in sites for name in site.convs]
                return Quantised(quantised, verdicts, share, len(calibration.images), in_float)
    raise DeployError(
        f"INT8 failed the gate even with half of the arithmetic in float: {'; '.join(failures)} "
        f"(--max-drop {max_drop:g}). No engine was written. Calibrate on more varied images, or leave out --int8."
    )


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


def _calibrate(
    model: onnx.ModelProto, manifest: Manifest, dataset: Dataset, scheme: Scheme, progress: Progress
) -> tuple[Quantiser, dict[Site, float]]:
    """On the given images, on collages of them and on generated ones. Returns each site's sensitivity too."""
    size = plan_letterbox((9, 16), manifest).canvas

    def given() -> Iterator[np.ndarray]:
        return (letterboxed(dataset.read(path, manifest.channels), manifest) for path in dataset.images)

    def collages() -> Iterator[np.ndarray]:
        rng = np.random.default_rng(0)
        return (collage(dataset, size, manifest.channels, rng)[None] for _ in range(COLLAGES))

    def announced(images: Iterator[np.ndarray], kind: str, count: int) -> Iterator[np.ndarray]:
        for number, image in enumerate(images, 1):
            progress(f"Calibrating on {kind} {number} of {count}")
            yield image

    generated = (probe_images(manifest.input_shape(size), seed) for seed in range(GENERATED_IMAGES))
    made_up = announced(chain(collages(), generated), "made-up image", COLLAGES + GENERATED_IMAGES)
    quantiser = Quantiser(model, scheme, announced(given(), "image", len(dataset.images)), made_up)
    candidates = [*islice(given(), 3 * SENSITIVITY_IMAGES), *islice(collages(), SENSITIVITY_IMAGES)]
    return quantiser, measure_sensitivity(quantiser, _busiest(model, candidates), progress)


def _busiest(model: onnx.ModelProto, images: list[np.ndarray]) -> list[np.ndarray]:
    """Images with many objects show a layer's effect soonest."""
    run = GraphRun(model)
    counts = [np.count_nonzero(run({INPUT: image})[LOGITS] > RELEVANT_LOGIT) for image in images]
    return [images[index] for index in np.argsort(counts)[::-1][:SENSITIVITY_IMAGES]]
