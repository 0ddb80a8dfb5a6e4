"""Strided views, which ONNX lacks.

A view says where each element of a tensor lies in the memory of another tensor, its source. Take a 4 x 4 map, with
each pixel labelled by its place in memory, and cut it into four windows of 2 x 2:

     0  1 |  2  3        window 0:   0  1  4  5
     4  5 |  6  7        window 1:   2  3  6  7
    ------+------        window 2:   8  9 12 13
     8  9 | 10 11        window 3:  10 11 14 15
    12 13 | 14 15

In the map, the rows are 4 apart and the columns 1 apart. Each axis is one run: a size and a stride.

>>> pixels = View.of(ir.val("map"), (4, 4))
>>> pixels.axes
((Run(size=4, stride=4),), (Run(size=4, stride=1),))

The usual partition is a reshape, a transpose and a reshape. On a view, these only change the runs.

>>> windows = pixels.reshape((2, 2, 2, 2)).transpose((0, 2, 1, 3)).reshape((4, 4))
>>> windows.axes[0]
(Run(size=2, stride=8), Run(size=2, stride=2))
>>> windows.axes[1]
(Run(size=2, stride=4), Run(size=2, stride=1))

One stride is no longer enough for an axis, so each is two nested runs. The windows start at 0, 2, 8 and 10: the next
row of windows is 8 further on, and the next window in a row is 2 further on. Within a window, the next row is 4
further on and the next pixel 1. So pixel 3 of window 2 is at (1 * 8 + 0 * 2) + (1 * 4 + 1 * 1) = 13.

A slice moves the offset, which is the place of the first element. These are windows 2 and 3:

>>> lower = windows.slice(axis=0, start=2, size=2)
>>> lower.offset, lower.axes[0]
(8, (Run(size=2, stride=2),))

Joining the windows again gives the view that we started from, so the six nodes together need no copy at all.

>>> windows.reshape((2, 2, 2, 2)).transpose((0, 2, 1, 3)).reshape((4, 4)) == pixels
True
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.dims import Dim, Shape, at_most, divides, product, remainder
from mqa_deploy.graph_opt.analysis.runs import (
    Axis,
    Run,
    coalesce,
    is_in_memory_order,
    length,
    memory_order,
    regroup,
    split_by_axis,
    strides_of,
)
from mqa_deploy.graph_opt.nodes import Declined, swap_last_axes


class Crop(NamedTuple):
    """The part of an axis that is kept. Where it reaches past the axis, it is zero padding."""

    start: Dim
    size: Dim

    @property
    def end(self) -> Dim:
        return self.start + self.size

    def lies_within(self, axis_length: Dim) -> bool:
        return at_most(0, self.start) and at_most(self.end, axis_length)

    def covers(self, axis_length: Dim) -> bool:
        return at_most(self.start, 0) and at_most(axis_length, self.end)


class PlacedRun(NamedTuple):
    """A run, with the view's axis that it is part of and the source's axis that it moves along (none for a repeat)."""

    view_axis: int
    source_axis: int | None
    run: Run


@dataclass(frozen=True)
class View:
    """Each axis is a list of nested runs, outermost first.

    A cut that strides cannot express, and any padding, is kept as a crop that applies last. An operation whose result
    is not a view raises Declined.
    """

    source: ir.Value
    source_shape: Shape
    axes: tuple[Axis, ...]
    crops: tuple[Crop | None, ...]
    offset: Dim = 0

    @classmethod
    def of(cls, source: ir.Value, shape: Shape) -> "View":
        """The view that is the source itself."""
        if not all(at_most(1, dim) for dim in shape):
            raise Declined("the tensor can be empty")
        axes = tuple(coalesce([Run(size, stride)]) for size, stride in zip(shape, strides_of(shape), strict=True))
        return cls(source, shape, axes, (None,) * len(shape))

    @property
    def shape(self) -> Shape:
        return tuple(crop.size if crop else length(axis) for axis, crop in zip(self.axes, self.crops, strict=True))

    @property
    def uncropped_shape(self) -> Shape:
        return tuple(length(axis) for axis in self.axes)

    @property
    def runs(self) -> Axis:
        """The runs of all the axes together, which give the elements in the view's order."""
        return coalesce(run for axis in self.axes for run in axis)

    @property
    def is_reordered(self) -> bool:
        """Whether the elements come in another order than in the source."""
        return not is_in_memory_order(run for run in self.runs if not run.is_repeat)

    @property
    def is_whole(self) -> bool:
        """Whether every element of the source appears exactly once."""
        if any(self.crops) or any(run.is_repeat for run in self.runs):
            return False
        return length(self.runs) == product(self.source_shape)

    # What ONNX's data-movement operators do to a view.

    def transpose(self, perm: Sequence[int]) -> "View":
        return replace(self, axes=tuple(self.axes[i] for i in perm), crops=tuple(self.crops[i] for i in perm))

    def swap_last(self) -> "View":
        return self.transpose(swap_last_axes(len(self.axes)))

    def reshape(self, shape: Sequence[Dim]) -> "View":
        uncropped_shape = list(shape)
        crops: list[Crop | None] = [None] * len(shape)
        for axis, crop in enumerate(self.crops):
            if crop:
                new_axis = _axis_after_reshape(self.shape, axis, tuple(shape))
                uncropped_shape[new_axis] = length(self.axes[axis])
                crops[new_axis] = crop
        return replace(self, axes=regroup(self.runs, uncropped_shape), crops=tuple(crops))

    def slice(self, axis: int, start: Dim, size: Dim, step: int = 1) -> "View":
        if (start, size) == (0, self.shape[axis]):
            return self
        if not at_most(1, size):
            raise Declined("the slice can be empty")
        if self._cuts_only_the_outer_run(axis, start, size, step):
            outer, *inner = self.axes[axis]
            shortened = Run(size // length(inner), outer.stride * step)
            offset = self.offset + start // length(inner) * outer.stride
            return replace(self, offset=offset)._with_axis(axis, coalesce([shortened, *inner]))
        if step != 1:
            raise Declined("a stepped slice crosses a transposition")
        if earlier := self.crops[axis]:
            start = start + earlier.start
        return self._cropped(axis, Crop(start, size))

    def pad(self, axis: int, before: Dim, after: Dim) -> "View":
        if (before, after) == (0, 0):
            return self
        if self.crops[axis]:
            raise Declined("an axis is padded after a crop or another padding")
        return self._cropped(axis, Crop(0 - before, self.shape[axis] + before + after))

    def broadcast(self, shape: Shape) -> "View":
        new_axes = (1,) * (len(shape) - len(self.axes))
        view = self.reshape(new_axes + self.shape)
        for axis, (size, wanted) in enumerate(zip(view.shape, shape, strict=True)):
            if size == wanted:
                continue
            if size != 1 or view.crops[axis]:
                raise Declined("an axis is broadcast at some input sizes only")
            view = view._with_axis(axis, (Run(wanted, 0),))
        return view

    def without_repeats(self) -> "View":
        """Shrink each axis that only repeats one element to size 1, for a reader that broadcasts."""
        return replace(self, axes=tuple(() if all(run.is_repeat for run in axis) else axis for axis in self.axes))

    # Restating a view on another source.

    def over(self, base: "View") -> "View":
        """Restate this view on `base.source`, given that this view's own source holds the elements of `base`."""
        if any(base.crops):
            raise Declined("the source is cropped or padded")
        # Think of our source as having one axis for each run of `base`. A step along such an axis is then a step of
        # that run's stride in the new source.
        base_runs = base.runs
        shape = tuple(run.size for run in base_runs)
        strides = strides_of(shape)
        offset = base.offset
        for base_run, stride in zip(base_runs, strides, strict=True):
            first_index = remainder(self.offset // stride, base_run.size)
            offset = offset + first_index * base_run.stride

        def restate(axis: Axis) -> Axis:
            restated = []
            for run in axis:
                for index, part in split_by_axis(run, shape, self.offset):
                    if index is None:
                        restated.append(part)
                    else:
                        restated.append(Run(part.size, part.stride // strides[index] * base_runs[index].stride))
            return coalesce(restated)

        return View(base.source, base.source_shape, tuple(map(restate, self.axes)), self.crops, offset)

    def inverse(self, result: ir.Value) -> "View":
        """The source as a view of `result`, a tensor that holds this whole view."""
        sizes = tuple(run.size for run in self.runs)
        strides_in_result = strides_of(sizes)
        runs = [Run(sizes[index], strides_in_result[index]) for index in memory_order(self.runs)]
        axes = regroup(runs, self.source_shape)
        return View(result, self.shape, axes, (None,) * len(axes))

    def with_channels(self, source: ir.Value, channel_axis: int, count: int) -> "View":
        """The same view of a source that has `count` channels. The view must keep the channel axis whole."""
        old_count = self.source_shape[channel_axis]
        channel_stride = strides_of(self.source_shape)[channel_axis]

        def rescale(distance: Dim) -> Dim:
            outer_steps = distance // (old_count * channel_stride)
            return outer_steps * (count * channel_stride) + remainder(distance, channel_stride)

        axes: list[list[Run]] = [[] for _ in self.axes]
        for view_axis, source_axis, run in self.placed_runs():
            if source_axis == channel_axis:
                axes[view_axis].append(Run(count, channel_stride))
            elif source_axis is not None and source_axis < channel_axis:
                axes[view_axis].append(Run(run.size, rescale(run.stride)))
            else:  # The axes behind the channels keep their strides.
                axes[view_axis].append(run)
        shape = (*self.source_shape[:channel_axis], count, *self.source_shape[channel_axis + 1 :])
        return View(source, shape, tuple(map(coalesce, axes)), self.crops, rescale(self.offset))

    # How the view relates to the source's own axes.

    def placed_runs(self) -> list[PlacedRun]:
        """Every run, split so that none spans two axes of the source."""
        placed = []
        for view_axis, runs in enumerate(self.axes):
            for run in runs:
                for source_axis, part in split_by_axis(run, self.source_shape, self.offset):
                    placed.append(PlacedRun(view_axis, source_axis, part))
        return placed

    def start_on(self, source_axis: int) -> Dim:
        """The index of the view's first element along one axis of the source."""
        stride = strides_of(self.source_shape)[source_axis]
        return remainder(self.offset // stride, self.source_shape[source_axis])

    def source_axis(self, axis: int) -> int | None:
        """The source's axis that `axis` is, whole and in order, if there is one."""
        if self.crops[axis]:
            return None
        runs = coalesce(self.axes[axis])
        for index, stride in enumerate(strides_of(self.source_shape)):
            if runs == (Run(self.source_shape[index], stride),):
                return index
        return None

    def only_cuts(self, axis: int) -> bool:
        """Whether this is its source with part of one axis left out."""
        original = View.of(self.source, self.source_shape).axes
        others_stay = self.axes[:axis] + self.axes[axis + 1 :] == original[:axis] + original[axis + 1 :]
        return others_stay and not any(self.crops) and self.shape != self.source_shape

    def channels_read(self, channel_axis: int) -> np.ndarray:
        """The source's channels that the view reads, in the order in which it meets them."""
        channel_stride = strides_of(self.source_shape)[channel_axis]
        channels = np.array(self.start_on(channel_axis))
        for _, source_axis, run in self.placed_runs():
            if source_axis != channel_axis:
                continue
            step = run.stride // channel_stride
            if not isinstance(run.size, int) or not isinstance(step, int):
                raise Declined("the channels read vary with the input size")
            channels = np.add.outer(channels, np.arange(run.size) * step)
        if channels.dtype.kind != "i":
            raise Declined("the channels read vary with the input size")
        return channels.ravel()

    def _cuts_only_the_outer_run(self, axis: int, start: Dim, size: Dim, step: int) -> bool:
        """Whether a slice keeps the axis's inner runs whole, so that strides can express it."""
        if not self.axes[axis] or self.crops[axis]:
            return False
        inner_length = length(self.axes[axis][1:])
        return divides(inner_length, start) and divides(inner_length, size) and (step == 1 or inner_length == 1)

    def _cropped(self, axis: int, crop: Crop) -> "View":
        size = length(self.axes[axis])
        if not crop.lies_within(size) and not crop.covers(size):
            raise Declined("an axis is both cropped and padded")
        return self._with_axis(axis, self.axes[axis], None if crop == (0, size) else crop)

    def _with_axis(self, axis: int, runs: Axis, crop: Crop | None = None) -> "View":
        axes = (*self.axes[:axis], runs, *self.axes[axis + 1 :])
        crops = (*self.crops[:axis], crop, *self.crops[axis + 1 :])
        return replace(self, axes=axes, crops=crops)


def _axis_after_reshape(before: Shape, axis: int, after: Shape) -> int:
    """Where a cropped axis ends up. A crop survives a reshape only if its axis is neither split nor merged."""
    outer = product(before[:axis])
    for index, size in enumerate(after):
        if size == before[axis] and product(after[:index]) == outer:
            return index
    raise Declined("a cropped or padded axis is reshaped")
