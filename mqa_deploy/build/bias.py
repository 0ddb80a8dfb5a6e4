"""Errors that lean one way, in one column of an output at one level of the head. An overall mean would hide them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mqa_deploy.core.manifest import Canvas, Manifest
from mqa_deploy.runtime.tasks import task_of
from mqa_deploy.runtime.tasks.anchors import anchor_grid
from mqa_deploy.runtime.tasks.base import Tensors


class Limits(NamedTuple):
    """On a column's mean error."""

    relative: float
    """As a fraction of the column's mean size, for values such as the distances to a box's sides."""
    absolute: float
    """For values such as one class's logits."""


LIMITS = {"fp32": Limits(1e-3, 0.01), "fp16": Limits(0.015, 0.15), "bf16": Limits(0.05, 0.6), "int8": Limits(0.08, 1.0)}
# The errors of neighbouring anchors go together, so the mean over a small map gets more room.
ENOUGH_ANCHORS = 100


class Bias(NamedTuple):
    what: str
    size: float
    limit: float


class _Sums:
    """Over all the rows seen, of one output at one level."""

    def __init__(self, width: int) -> None:
        self.rows, self.errors, self.sizes = 0, np.zeros(width), np.zeros(width)

    def add(self, found: np.ndarray, expected: np.ndarray) -> None:
        self.rows += expected[..., 0].size
        self.errors += (found - expected).sum(axis=(0, 1))
        self.sizes += np.abs(expected).sum(axis=(0, 1))


class BiasCheck:
    """Sums the errors of all the outputs that it is given."""

    def __init__(self, manifest: Manifest) -> None:
        self._strides, self._columns = manifest.strides, task_of(manifest).columns(manifest.names)
        self._sums = {
            (name, stride): _Sums(len(columns.labels))
            for name, columns in self._columns.items()
            for stride in self._strides
        }

    def add(self, found: Tensors, expected: Tensors, canvas: Canvas) -> None:
        stride_of_row = anchor_grid(canvas, self._strides)[:, 2]
        for (name, stride), sums in self._sums.items():
            rows = stride_of_row == stride
            sums.add(found[name][:, rows], expected[name][:, rows])

    def worst(self, precision: str) -> Bias:
        return max(self._biases(LIMITS[precision]), key=lambda bias: abs(bias.size) / bias.limit)

    def _biases(self, limits: Limits) -> Iterator[Bias]:
        for (name, stride), sums in self._sums.items():
            columns = self._columns[name]
            if columns.is_relative:
                means, limit = sums.errors / np.maximum(sums.sizes, 1e-30), limits.relative
            else:
                means, limit = sums.errors / sums.rows, limits.absolute
            room = max(ENOUGH_ANCHORS / sums.rows, 1) ** 0.5
            for label, mean in zip(columns.labels, means, strict=True):
                yield Bias(f"{label} at stride {stride}", mean, limit * room)
