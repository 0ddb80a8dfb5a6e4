"""The index arithmetic behind views. views.py has a worked example.

A run is a number of elements that lie an equal distance apart in memory. A list of runs is read like nested loops,
outermost first.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from mqa_deploy.graph_opt.analysis.dims import Dim, Shape, at_most, divides, magnitude, product, remainder
from mqa_deploy.graph_opt.nodes import Declined


class Run(NamedTuple):
    """`size` elements, `stride` apart."""

    size: Dim
    stride: Dim

    @property
    def is_repeat(self) -> bool:
        """Whether it gives one element again and again, as a broadcast does."""
        return self.stride == 0


Axis = tuple[Run, ...]
"""The runs that make up one axis of a view. An axis of size 1 has none."""


def strides_of(shape: Shape) -> list[Dim]:
    """The strides of a contiguous tensor: (2, 3, 4) has [12, 4, 1]."""
    return [product(shape[axis + 1 :]) for axis in range(len(shape))]


def length(runs: Iterable[Run]) -> Dim:
    return product(run.size for run in runs)


def coalesce(runs: Iterable[Run]) -> Axis:
    """Describe the same elements with the fewest runs: Run(3, 4), Run(4, 1) becomes Run(12, 1)."""
    merged: list[Run] = []
    for run in runs:
        if run.size == 1:
            continue
        if merged and merged[-1].stride == run.size * run.stride:
            merged[-1] = Run(merged[-1].size * run.size, run.stride)
        else:
            merged.append(run)
    return tuple(merged)


def is_in_memory_order(runs: Iterable[Run]) -> bool:
    return all(at_most(inner.stride, outer.stride) for outer, inner in pairwise(runs))


def memory_order(runs: Sequence[Run]) -> list[int]:
    """The positions of the runs, from the largest stride to the smallest."""
    order = sorted(range(len(runs)), key=lambda index: -magnitude(runs[index].stride))
    if not is_in_memory_order(runs[index] for index in order):
        raise Declined("the order of the strides depends on the input size")
    return order


def regroup(runs: Iterable[Run], sizes: Sequence[Dim]) -> tuple[Axis, ...]:
    """Share runs out among axes of the given sizes, which is what a reshape does."""
    pending = list(coalesce(runs))
    if length(pending) != product(sizes):
        raise Declined("a reshape is not proven to fit at every input size")
    axes = []
    for size in sizes:
        axis = []
        unfilled = size
        while unfilled != 1:
            run = pending.pop(0)
            if not divides(run.size, unfilled):  # The axis ends inside this run, so the next axis gets the rest.
                run, rest = _split(run, unfilled)
                pending.insert(0, rest)
            axis.append(run)
            unfilled = unfilled // run.size
        axes.append(tuple(axis))
    return tuple(axes)


def _split(run: Run, outer_size: Dim) -> tuple[Run, Run]:
    if not divides(outer_size, run.size):
        raise Declined("a reshape cuts across a transposition, so no strides describe it")
    inner_size = run.size // outer_size
    return Run(outer_size, run.stride * inner_size), Run(inner_size, run.stride)


def split_by_axis(run: Run, shape: Shape, offset: Dim) -> list[tuple[int | None, Run]]:
    """Split a run through a contiguous tensor into parts that each move along one axis, and give each with its axis.

    In a 3 x 4 tensor, Run(12, 1) becomes Run(3, 4) on axis 0 and Run(4, 1) on axis 1. A repeat is on no axis.
    """
    if run.is_repeat:
        return [(None, run)]
    strides = strides_of(shape)
    parts: list[tuple[int | None, Run]] = []
    size, stride = run
    for axis in reversed(range(len(shape))):
        span = strides[axis] * shape[axis]
        if size == 1 or shape[axis] == 1 or at_most(span, stride):
            continue  # The run does not move along this axis.
        if not divides(strides[axis], stride):
            break
        start = remainder(offset, span)
        if at_most(start + (size - 1) * stride, span - 1):
            return [(axis, Run(size, stride)), *parts]
        # The run carries over into the next axis out. It splits only if it crosses this one a whole number of times.
        if not divides(stride, span) or not divides(span // stride, size) or start // stride != 0:
            break
        steps = span // stride
        parts.insert(0, (axis, Run(steps, stride)))
        size = size // steps
        stride = span
    if size != 1:
        raise Declined("the view straddles the source's axes")
    return parts
