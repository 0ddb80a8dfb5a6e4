"""Strided views, which ONNX lacks: where each element of a tensor lies in another tensor's memory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.dims import Dim, Shape, at_most, divides, magnitude, product, remainder
from mqa_deploy.graph_opt.nodes import Declined


class Run(NamedTuple):
    """`size` elements, `stride` apart. A stride of 0 repeats one element."""

    size: Dim
    stride: Dim


class Crop(NamedTuple):
    """The part of an axis that is kept. Where it reaches past the axis, it is zero padding."""

    start: Dim
    size: Dim


Axis = tuple[Run, ...]


def strides_of(shape: Shape) -> list[Dim]:
    return [product(shape[axis + 1 :]) for axis in range(len(shape))]


def length(axis: Iterable[Run]) -> Dim:
    return product(run.size for run in axis)


def coalesce(runs: Iterable[Run]) -> Axis:
    merged: list[Run] = []
    for run in runs:
        if run.size == 1:
            continue
        if merged and merged[-1].stride == run.size * run.stride:
            merged[-1] = Run(merged[-1].size * run.size, run.stride)
        else:
            merged.append(run)
    return tuple(merged)


def memory_order(runs: Sequence[Run]) -> list[int]:
    """The runs' positions, by falling stride."""
    order = sorted(range(len(runs)), key=lambda index: -magnitude(runs[index].stride))
    if not _strides_fall(runs[index] for index in order):
        raise Declined("the order of the strides depends on the input size")
    return order


def _strides_fall(runs: Iterable[Run]) -> bool:
    return all(at_most(inner.stride, outer.stride) for outer, inner in pairwise(runs))


def regroup(runs: Iterable[Run], sizes: Sequence[Dim]) -> tuple[Axis, ...]:
    """Deal runs out to axes of the given sizes, splitting a run where an axis ends inside it."""
    pending = list(coalesce(runs))
    if length(pending) != product(sizes):
        raise Declined("a reshape is not proven to fit at every input size")
    axes = []
    for size in sizes:
        axis = []
        while size != 1:
            run = pending.pop(0)
            if not divides(run.size, size):
                if not divides(size, run.size):
                    raise Declined("a reshape cuts across a transposition, so no strides describe it")
                rest = run.size // size
                pending.insert(0, Run(rest, run.stride))
                run = Run(size, run.stride * rest)
            axis.append(run)
            size = size // run.size
        axes.append(tuple(axis))
    return tuple(axes)


@dataclass(frozen=True)
class View:
    """Each axis is a nest of runs, outermost first: a row of windows is (windows, pixels within one).

    A cut that strides cannot express, and any padding, is kept as a crop that applies last.
    """

    source: ir.Value
    source_shape: Shape
    axes: tuple[Axis, ...]
    crops: tuple[Crop | None, ...]
    offset: Dim = 0

    @classmethod
    def of(cls, source: ir.Value, shape: Shape) -> "View":
        if not all(at_most(1, dim) for dim in shape):
            raise Declined("the tensor can be empty")
        axes = tuple(coalesce([Run(*run)]) for run in zip(shape, strides_of(shape), strict=True))
        return cls(source, shape, axes, (None,) * len(shape))

    @property
    def shape(self) -> Shape:
        return tuple(crop.size if crop else length(axis) for axis, crop in zip(self.axes, self.crops, strict=True))

    @property
    def runs(self) -> Axis:
        return coalesce(run for axis in self.axes for run in axis)

    @property
    def is_reordered(self) -> bool:
        return not _strides_fall(run for run in self.runs if run.stride != 0)

    @property
    def is_whole(self) -> bool:
        """Whether every element of the source appears exactly once."""
        plain = not any(self.crops) and all(run.stride != 0 for run in self.runs)
        return plain and length(self.runs) == product(self.source_shape)

    def transpose(self, perm: Sequence[int]) -> "View":
        return replace(self, axes=tuple(self.axes[i] for i in perm), crops=tuple(self.crops[i] for i in perm))

    def swap_last(self) -> "View":
        rank = len(self.axes)
        return self.transpose([*range(rank - 2), rank - 1, rank - 2])

    def reshape(self, shape: Sequence[Dim]) -> "View":
        sizes, crops = list(shape), [None] * len(shape)
        kept: list[Crop | None] = list(crops)
        for axis, crop in enumerate(self.crops):
            if crop:
                moved = find_axis(self.shape, axis, tuple(shape))
                if moved is None:
                    raise Declined("a cropped or padded axis is reshaped")
                sizes[moved], kept[moved] = length(self.axes[axis]), crop
        return replace(self, axes=regroup(self.runs, sizes), crops=tuple(kept))

    def slice(self, axis: int, start: Dim, size: Dim, step: int = 1) -> "View":
        if (start, size) == (0, self.shape[axis]):
            return self
        if not at_most(1, size):
            raise Declined("the slice can be empty")
        runs, crop = self.axes[axis], self.crops[axis]
        inner = length(runs[1:])
        if runs and not crop and divides(inner, start) and divides(inner, size) and (step == 1 or inner == 1):
            outer = Run(size // inner, runs[0].stride * step)
            moved = replace(self, offset=self.offset + start // inner * runs[0].stride)
            return moved._with(axis, coalesce([outer, *runs[1:]]), None)
        if step != 1:
            raise Declined("a stepped slice crosses a transposition")
        return self._cropped(axis, Crop(start + (crop.start if crop else 0), size))

    def pad(self, axis: int, before: Dim, after: Dim) -> "View":
        if (before, after) == (0, 0):
            return self
        if self.crops[axis]:
            raise Declined("an axis is padded after a crop or another padding")
        return self._cropped(axis, Crop(0 - before, self.shape[axis] + before + after))

    def broadcast(self, shape: Shape) -> "View":
        view = self.reshape((1,) * (len(shape) - len(self.axes)) + self.shape)
        for axis, (have, want) in enumerate(zip(view.shape, shape, strict=True)):
            if have != want:
                if have != 1 or view.crops[axis]:
                    raise Declined("an axis is broadcast at some input sizes only")
                view = view._with(axis, (Run(want, 0),), None)
        return view

    def without_repeats(self) -> "View":
        """Axes that only repeat one element shrink to size 1, for the consumer to broadcast."""
        return replace(self, axes=tuple(() if all(run.stride == 0 for run in axis) else axis for axis in self.axes))

    def over(self, base: "View") -> "View":
        """This view restated on `base.source`, given that `base` describes this view's source."""
        if any(base.crops):
            raise Declined("the source is cropped or padded")
        digits = base.runs
        places = strides_of(tuple(run.size for run in digits))
        offset = base.offset
        for digit, place in zip(digits, places, strict=True):
            offset = offset + remainder(self.offset // place, digit.size) * digit.stride
        axes = tuple(
            coalesce(
                Run(part.size, part.stride // places[index] * digits[index].stride) if index is not None else part
                for run in axis
                for index, part in split_at(run, places, [digit.size for digit in digits], self.offset)
            )
            for axis in self.axes
        )
        return View(base.source, base.source_shape, axes, self.crops, offset)

    def inverse(self, result: ir.Value) -> "View":
        """The source as a view of `result`, a tensor that holds this whole view."""
        runs = self.runs
        places = strides_of(tuple(run.size for run in runs))
        axes = regroup([Run(runs[index].size, places[index]) for index in memory_order(runs)], self.source_shape)
        return View(result, self.shape, axes, (None,) * len(axes))

    def runs_by_source_axis(self) -> list[tuple[int, int | None, Run]]:
        """(view axis, source axis, run) for each run, split so that none spans two axes of the source."""
        places = strides_of(self.source_shape)
        return [
            (axis, index, part)
            for axis, runs in enumerate(self.axes)
            for run in runs
            for index, part in split_at(run, places, self.source_shape, self.offset)
        ]

    def source_axis(self, axis: int) -> int | None:
        """The source's axis that `axis` is, whole and in order."""
        run = coalesce(self.axes[axis])
        whole = [(Run(*pair),) for pair in zip(self.source_shape, strides_of(self.source_shape), strict=True)]
        return whole.index(run) if run in whole and not self.crops[axis] else None

    def only_cuts(self, axis: int) -> bool:
        """Whether this is its source with part of one axis left out."""
        source = View.of(self.source, self.source_shape).axes
        others_stay = self.axes[:axis] + self.axes[axis + 1 :] == source[:axis] + source[axis + 1 :]
        return others_stay and not any(self.crops) and self.shape != self.source_shape

    def with_channels(self, source: ir.Value, source_axis: int, count: int) -> "View":
        """The same movement of tokens, on a source that differs only in the size of one axis that stays whole."""
        before, place = self.source_shape[source_axis], strides_of(self.source_shape)[source_axis]

        def rescale(distance: Dim) -> Dim:
            return distance // (before * place) * (count * place) + remainder(distance, place)

        axes: list[list[Run]] = [[] for _ in self.axes]
        for axis, index, run in self.runs_by_source_axis():
            if index == source_axis:
                axes[axis].append(Run(count, place))
            elif index is not None and index < source_axis:
                axes[axis].append(Run(run.size, rescale(run.stride)))
            else:  # the axes behind the channels keep their strides
                axes[axis].append(run)
        shape = (*self.source_shape[:source_axis], count, *self.source_shape[source_axis + 1 :])
        return View(source, shape, tuple(map(coalesce, axes)), self.crops, rescale(self.offset))

    def _cropped(self, axis: int, crop: Crop) -> "View":
        size, end = length(self.axes[axis]), crop.start + crop.size
        if not (at_most(0, crop.start) and at_most(end, size)) and not (at_most(crop.start, 0) and at_most(size, end)):
            raise Declined("an axis is both cropped and padded")
        return self._with(axis, self.axes[axis], None if crop == (0, size) else crop)

    def _with(self, axis: int, runs: Axis, crop: Crop | None) -> "View":
        axes, crops = list(self.axes), list(self.crops)
        axes[axis], crops[axis] = runs, crop
        return replace(self, axes=tuple(axes), crops=tuple(crops))


def find_axis(before: Shape, axis: int, after: Shape) -> int | None:
    """Where an axis ends up after a reshape, if it is neither split nor merged."""
    outer = product(before[:axis])
    return next((i for i, dim in enumerate(after) if dim == before[axis] and product(after[:i]) == outer), None)


def split_at(run: Run, places: Sequence[Dim], sizes: Sequence[Dim], offset: Dim) -> list[tuple[int | None, Run]]:
    """Split a run among the digits of a mixed-radix index, outermost first. A repeat belongs to no digit."""
    if run.stride == 0:
        return [(None, run)]
    parts: list[tuple[int | None, Run]] = []
    size, stride = run
    for index in reversed(range(len(places))):
        span = places[index] * sizes[index]
        if size == 1 or sizes[index] == 1 or at_most(span, stride):
            continue
        if not divides(places[index], stride):
            break
        if at_most(remainder(offset, span) + (size - 1) * stride, span - 1):
            return [(index, Run(size, stride)), *parts]
        if not (divides(stride, span) and divides(span // stride, size)) or remainder(offset, span) // stride != 0:
            break
        parts.insert(0, (index, Run(span // stride, stride)))
        size, stride = size // (span // stride), span
    if size != 1:
        raise Declined("the view straddles the source's axes")
    return parts
