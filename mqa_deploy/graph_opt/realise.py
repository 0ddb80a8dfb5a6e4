"""Realising a view: turning it back into ONNX nodes that move as little data as they can.

Backends keep feature maps channels-last, so a transpose to or from NHWC next to a convolution is free or cheap. What
then remains to be done moves whole rows of channels, which is much faster than moving single numbers. MatMul likewise
reads a transposed operand for free.
"""

from dataclasses import replace

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.dims import Dim, at_most, divides, product, remainder
from mqa_deploy.graph_opt.analysis.feature_maps import (
    TO_NCHW,
    TO_NHWC,
    feeds_convolutions,
    feeds_matmul,
    is_feature_map,
)
from mqa_deploy.graph_opt.analysis.runs import Run, length, memory_order, strides_of
from mqa_deploy.graph_opt.analysis.views import View
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.movement import Movement
from mqa_deploy.graph_opt.nodes import Declined, inverse_permutation, swap_last_axes

MAX_RANK = 8  # TensorRT's limit


def realise(editor: Editor, view: View, replacing: ir.Value | None = None) -> ir.Value:
    """Add the nodes that `plan` chooses, and return the tensor that holds the view."""
    return plan(editor, view, replacing).build(editor)


def replace_with_views(editor: Editor, views: dict[ir.Value, View]) -> None:
    """Replace each tensor by its view. All are built first, so that none is replaced if one is declined."""
    results = {old: realise(editor, view, replacing=old) for old, view in views.items()}
    for old, new in results.items():
        editor.replace(old, new)


def plan(editor: Editor, view: View, replacing: ir.Value | None = None) -> Movement:
    """Choose the nodes for a view, to suit the readers of `replacing`. This does not change the graph.

    Apart from the cheap transposes and the view's crops, there is at most one cut and one reordering.
    """
    start = Movement(view.source, view.source_shape)
    if view.is_reordered and _source_axes(view) is None:
        rank = len(view.axes)
        if replacing is not None:
            if rank == 4 and feeds_convolutions(editor, replacing) and _is_contiguous(editor, view, axis=1):
                return plan(editor, view.transpose(TO_NHWC)).transpose(TO_NCHW)
            if rank > 1 and feeds_matmul(replacing) and _is_contiguous(editor, view, axis=rank - 2):
                return plan(editor, view.swap_last()).transpose(swap_last_axes(rank))
        if is_feature_map(editor, view.source) and view.runs[-1].stride == _channel_stride(view):
            # The view ends in the channels, so go channels-last first and restate the view on that tensor.
            start = start.transpose(TO_NHWC)
            view = view.over(View.of(view.source, start.shape).transpose(TO_NCHW))
    source_axes = _source_axes(view)
    if source_axes is None:
        return _apply_crops(_move_runs(start, view), view)
    return _apply_crops(_move_axes(start, view, source_axes), view)


def _channel_stride(view: View) -> Dim:
    return strides_of(view.source_shape)[1]


def _is_contiguous(editor: Editor, view: View, axis: int) -> bool:
    """Whether an axis's innermost run is contiguous in the backend's memory. In a feature map, the channels are."""
    contiguous_stride = _channel_stride(view) if is_feature_map(editor, view.source) else 1
    runs = view.axes[axis]
    return len(runs) > 0 and runs[-1].stride == contiguous_stride


def _apply_crops(movement: Movement, view: View) -> Movement:
    ranges = {}
    margins = {}
    for axis, crop in enumerate(view.crops):
        if crop is None:
            continue
        size = length(view.axes[axis])
        if crop.lies_within(size):
            ranges[axis] = (crop.start, crop.size)
        else:
            margins[axis] = (0 - crop.start, crop.end - size)
    return movement.slice(ranges).pad(margins)


# The simple case: the view only cuts and reorders the source's own axes.


def _source_axes(view: View) -> list[int] | None:
    """For each axis of the view, the source's axis that it comes from. None if the view is not that simple."""
    rank = len(view.source_shape)
    if len(view.axes) != rank or any(len(runs) > 1 for runs in view.axes):
        return None
    strides = strides_of(view.source_shape)
    unused = list(range(rank))
    found = {}
    for axis, runs in enumerate(view.axes):
        if not runs:
            continue
        (run,) = runs
        index = next((i for i in unused if strides[i] == run.stride and view.source_shape[i] != 1), None)
        if index is None or not at_most(view.start_on(index) + run.size, view.source_shape[index]):
            return None
        found[axis] = index
        unused.remove(index)
    # Axes of size 1 take the source's remaining axes, in order.
    return [found[axis] if axis in found else unused.pop(0) for axis in range(rank)]


def _move_axes(start: Movement, view: View, source_axes: list[int]) -> Movement:
    shape = view.uncropped_shape
    cut = start.slice({index: (view.start_on(index), size) for index, size in zip(source_axes, shape, strict=True)})
    return cut.transpose(source_axes) if view.is_reordered else cut.reshape(shape)


# The general case, in which each run of the view becomes an axis of its own for a while.


def _move_runs(start: Movement, view: View) -> Movement:
    """For the windows in views.py, this reshapes to (2, 2, 2, 2), transposes by (0, 2, 1, 3) and reshapes to (4, 4)."""
    moving = [run for run in view.runs if not run.is_repeat]
    in_memory = _runs_in_memory(moving)
    if max(len(in_memory), len(view.runs)) > MAX_RANK:
        raise Declined(f"the view needs more than {MAX_RANK} axes")
    extents, ranges = _axes_for_runs(view, in_memory)
    if _is_one_transpose(view):
        return _reshape_then_transpose(start, view)

    movement = start
    skips_elements = length(moving) != product(view.source_shape)
    if view.is_reordered or skips_elements:
        movement = movement.reshape(extents).slice(ranges).transpose(_view_order(moving, in_memory))
    if any(run.is_repeat for run in view.runs):
        movement = _expand_repeats(movement, view)
    return movement.reshape(view.uncropped_shape)


def _runs_in_memory(runs: list[Run]) -> list[Run]:
    """The runs by falling stride. If the last one skips elements, a run of one element is added to stand for them."""
    in_memory = [runs[index] for index in memory_order(runs)]
    if not in_memory or in_memory[-1].stride != 1:
        in_memory.append(Run(1, 1))
    return in_memory


def _axes_for_runs(view: View, in_memory: list[Run]) -> tuple[list[Dim], dict[int, tuple[Dim, Dim]]]:
    """A shape for the source with one axis for each run, and the (start, size) that the run takes of that axis."""
    extents = []
    ranges = {}
    span = product(view.source_shape)  # The number of elements in this axis and those inside it.
    for axis, (size, stride) in enumerate(in_memory):
        first = remainder(view.offset, span) // stride
        if not divides(stride, span) or not at_most(first + size, span // stride):
            raise Declined("the strides do not tile the source")
        extents.append(span // stride)
        ranges[axis] = (first, size)
        span = stride
    return extents, ranges


def _view_order(moving: list[Run], in_memory: list[Run]) -> list[int]:
    """The permutation from memory order to the view's order. The run that `_runs_in_memory` added stays last."""
    return [in_memory.index(run) for run in moving] + list(range(len(moving), len(in_memory)))


def _is_one_transpose(view: View) -> bool:
    """Whether the view reorders all of its source and has at most one run for each axis."""
    return view.is_reordered and all(len(runs) <= 1 for runs in view.axes) and replace(view, crops=()).is_whole


def _reshape_then_transpose(start: Movement, view: View) -> Movement:
    """Backends absorb a transpose into their attention kernels if it comes last, with no reshape after it."""
    axes_of_one = [axis for axis, runs in enumerate(view.axes) if not runs]
    longer_axes = [axis for axis, runs in enumerate(view.axes) if runs]
    by_stride = memory_order([view.axes[axis][0] for axis in longer_axes])
    order = axes_of_one + [longer_axes[index] for index in by_stride]
    shape = view.uncropped_shape
    return start.reshape([shape[axis] for axis in order]).transpose(inverse_permutation(order))


def _expand_repeats(movement: Movement, view: View) -> Movement:
    """Expand grows only axes of size 1. So if an axis mixes repeats with other runs, every run gets its own axis."""
    is_mixed = any(len({run.is_repeat for run in runs}) > 1 for runs in view.axes)
    axes = [(run,) for run in view.runs] if is_mixed else view.axes
    without_repeats = [length(run for run in runs if not run.is_repeat) for runs in axes]
    return movement.reshape(without_repeats).expand([length(runs) for runs in axes])
