"""Calibrate, quantise, judge, and give layers back to float until the gate holds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from mqa_deploy.engine.int8.gate import Gate, Verdict
from mqa_deploy.engine.int8.quantiser import Quantiser, Scheme
from mqa_deploy.engine.int8.sensitivity import RELEVANT_LOGIT, choose_int8_sites, measure_sensitivity
from mqa_deploy.errors import DeployError
from mqa_deploy.measure.dataset import Dataset
from mqa_deploy.measure.tensors import GraphRun
from mqa_deploy.progress import Progress
from mqa_deploy.runtime import Detector
from mqa_deploy.runtime.backends import Backend, Placing
from mqa_deploy.runtime.backends.onnxruntime import OnnxRuntimeBackend
from mqa_deploy.runtime.images import load_image, picture_size
from mqa_deploy.runtime.letterbox import letterboxed
from mqa_deploy.runtime.manifest import INPUT, LOGITS, Manifest

MIN_PICTURES, MAX_CALIBRATION, MAX_HELD_OUT = 16, 384, 128
SENSITIVITY_PICTURES = 16
# The share of the arithmetic to keep in INT8, attempt by attempt. Below half, INT8 gains too little to be worth it.
SHARES = (0.91, 0.8, 0.65, 0.5)


@dataclass(frozen=True)
class Quantised:
    model: onnx.ModelProto
    verdict: Verdict
    share: float
    calibration_pictures: int
    float_convs: list[str]


def split_pictures(dataset: Dataset) -> tuple[list[Path], Dataset]:
    """A fixed random choice: three quarters to calibrate on, and the rest to judge by."""
    if len(dataset.images) < MIN_PICTURES:
        raise DeployError(f"--data has {len(dataset.images)} pictures; INT8 needs {MIN_PICTURES} or more, ideally 500.")
    order = [dataset.images[index] for index in np.random.default_rng(0).permutation(len(dataset.images))]
    held_out = min(len(order) // 4, MAX_HELD_OUT)
    # In order of shape, so that a candidate needs one compiled canvas at a time.
    judged = sorted(order[:held_out], key=lambda path: np.divide(*picture_size(path)))
    return order[held_out:][:MAX_CALIBRATION], Dataset(judged, dataset.names, dataset.coco)


def quantise_within(
    max_drop: float,
    model: onnx.ModelProto,
    manifest: Manifest,
    dataset: Dataset,
    scheme: Scheme,
    open_candidate: Callable[[onnx.ModelProto], Backend],
    progress: Progress,
) -> Quantised:
    """`open_candidate` runs a Q/DQ graph as nearly as can be to how the engine will."""
    dataset.check_classes(manifest.names)
    calibration, held_out = split_pictures(dataset)
    progress("Running FP32 on the held-out pictures")
    with Detector(OnnxRuntimeBackend(model.SerializeToString(), Placing())) as reference:
        gate = Gate(reference, held_out)

    def pictures(paths: list[Path], doing: str) -> Iterator[np.ndarray]:
        for index, path in enumerate(paths, 1):
            progress(f"{doing} picture {index} of {len(paths)}")
            yield letterboxed(load_image(path, manifest.channels), manifest)

    quantiser = Quantiser(model, scheme, pictures(calibration, "Calibrating on"))
    busiest = _busiest(model, list(pictures(calibration[: 3 * SENSITIVITY_PICTURES], "Looking at")))
    sensitivity = measure_sensitivity(quantiser, busiest, progress)
    failures = ["too few of its layers can be quantised"]
    for attempt, least in enumerate(SHARES):
        sites = choose_int8_sites(sensitivity, least, thorough=attempt > 0)
        share = sum(site.share for site in sites)
        if share < SHARES[-1]:
            break
        progress(f"Judging the model with {share:.0%} of its arithmetic in INT8")
        quantised = quantiser.quantise(sites)
        with Detector(open_candidate(quantised)) as candidate:
            verdict = gate.judge(candidate)
        if not (failures := verdict.failures(max_drop)):
            in_float = [name for site in quantiser.sites if site not in sites for name in site.convs]
            return Quantised(quantised, verdict, share, len(calibration), in_float)
    raise DeployError(
        f"INT8 failed the gate even with half of the arithmetic in float: {'; '.join(failures)} "
        f"(--max-drop {max_drop:g}). No engine was written. Calibrate on more typical pictures, or leave out --int8."
    )


def _busiest(model: onnx.ModelProto, pictures: list[np.ndarray]) -> list[np.ndarray]:
    """Pictures with many objects show a layer's effect soonest."""
    run = GraphRun(model)
    counts = [np.count_nonzero(run({INPUT: picture})[LOGITS] > RELEVANT_LOGIT) for picture in pictures]
    return [pictures[index] for index in np.argsort(counts)[::-1][:SENSITIVITY_PICTURES]]
