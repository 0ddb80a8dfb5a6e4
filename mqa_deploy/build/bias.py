"""Errors that lean one way, in one class or one side of the boxes at one level. An overall mean would hide them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mqa_deploy.core.manifest import Canvas, Manifest
from mqa_deploy.runtime.backends.base import Outputs
from mqa_deploy.runtime.tasks.decode import anchor_grid

SIDES = ("left", "top", "right", "bottom")


class Limits(NamedTuple):
    distance: float
    """On the mean change of the distances to one side, as a fraction of their mean."""
    logit: float
    """On the mean change of one class's logits."""


LIMITS = {"fp32": Limits(1e-3, 0.01), "fp16": Limits(0.015, 0.15), "bf16": Limits(0.05, 0.6), "int8": Limits(0.08, 1.0)}
# The errors of neighbouring anchors go together, so the mean over a small map gets more room.
ENOUGH_ANCHORS = 100


class Bias(NamedTuple):
    what: str
    size: float
    limit: float


class BiasCheck:
    """Sums the errors of all the outputs that it is given."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest, levels = manifest, len(manifest.strides)
        self._anchors = np.zeros(levels)
        self._distances, self._distance_errors = np.zeros((levels, 4)), np.zeros((levels, 4))
        self._logit_errors = np.zeros((levels, len(manifest.names)))

    def add(self, found: Outputs, expected: Outputs, canvas: Canvas) -> None:
        strides = anchor_grid(canvas, self._manifest.strides)[:, 2]
        for level, stride in enumerate(self._manifest.strides):
            (distances, logits), (true_distances, true_logits) = (
                [output[:, strides == stride] for output in side] for side in (found, expected)
            )
            self._anchors[level] += distances[..., 0].size
            self._distances[level] += np.abs(true_distances).sum(axis=(0, 1))
            self._distance_errors[level] += (distances - true_distances).sum(axis=(0, 1))
            self._logit_errors[level] += (logits - true_logits).sum(axis=(0, 1))

    def worst(self, precision: str) -> Bias:
        return max(self._biases(LIMITS[precision]), key=lambda bias: abs(bias.size) / bias.limit)

    def _biases(self, limits: Limits) -> Iterator[Bias]:
        for level, stride in enumerate(self._manifest.strides):
            room = max(ENOUGH_ANCHORS / self._anchors[level], 1) ** 0.5
            shifts = self._distance_errors[level] / np.maximum(self._distances[level], 1e-30)
            for side, shift in zip(SIDES, shifts, strict=True):
                yield Bias(
                    f"the relative distance to the {side} edge at stride {stride}", shift, limits.distance * room
                )
            for name, shift in zip(self._manifest.names, self._logit_errors[level] / self._anchors[level], strict=True):
                yield Bias(f"the logit of {name!r} at stride {stride}", shift, limits.logit * room)
