"""Showing where a model that failed `verify` goes wrong: in which images, and from which layer on."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from mqa_deploy.checking.tensors import first_divergence, layer_of, rms_error
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import check_output
from mqa_deploy.datasets import Dataset
from mqa_deploy.runtime import Detections, Detector, draw
from mqa_deploy.runtime.letterbox import letterboxed
from mqa_deploy.runtime.media.writing import write_image
from mqa_deploy.runtime.tasks.agreement import Agreement

WORST_SHOWN = 4
# An inner tensor's root-mean-square error, over its spread, beyond which precision alone does not explain it.
LAYER_ERROR = {"fp32": 1e-3, "half": 0.1, "int8": 0.4}
GREEN, RED = (80, 220, 80), (80, 80, 255)


class Answers(NamedTuple):
    detector: Detector
    found: list[Detections]
    """For each image of the data set."""


def worst_images(agreement: Agreement, expected: list[Detections], conf: float) -> list[int]:
    """Those with the most detections that have no partner.

    A fault can leave every detection a partner, as when all boxes are a little too large. The busiest image shows that.
    """
    counts = [len(missing) + len(extra) for missing, extra in zip(agreement.missing, agreement.extra, strict=True)]
    worst = [int(index) for index in np.argsort(counts)[::-1][:WORST_SHOWN] if counts[index]]
    return worst or [int(np.argmax([np.count_nonzero(one.confidence > conf) for one in expected]))]


def draw_disagreement(
    dataset: Dataset, index: int, reference: Answers, other: Answers, agreement: Agreement, conf: float, folder: Path
) -> Path:
    """Left, in green: what only the reference finds. Right, in red: what only the other finds.

    If there is no such detection, all of them are drawn.
    """
    expected, found = reference.found[index], other.found[index]
    left, right = expected.take(agreement.missing[index]), found.take(agreement.extra[index])
    if len(left) == len(right) == 0:
        left, right = expected.take(expected.confidence > conf), found.take(found.confidence > conf)
    source = dataset.images[index]
    image, path = dataset.read(source), folder / f"{source.name}.jpg"
    check_output(path, source)
    write_image(path, np.hstack([draw(image, left, GREEN), draw(image, right, RED)]))
    return path


def first_diverging_layer(reference: Detector, other: Detector, dataset: Dataset, index: int, precision: str) -> str:
    if reference.manifest.channels != other.manifest.channels:
        return "the input"
    # Both must get the same input, so one with a fixed canvas decides it.
    manifest = reference.manifest if reference.manifest.fixed_canvas else other.manifest
    images = letterboxed(dataset.read(dataset.images[index], manifest.channels), manifest)
    try:
        expected, found = reference.backend.inner_tensors(images), other.backend.inner_tensors(images)
    except DeployError as error:
        return f"not known ({error})"
    if len(expected.keys() & found.keys()) < 3:
        return "not known (the two graphs share no layer names)"
    name = first_divergence(expected, found, LAYER_ERROR[precision], rms_error)
    return f"{layer_of(name)} (tensor {name})" if name else "none stands out: the differences build up gradually"
