"""Turning a view back into nodes that move as little data as they can."""

from dataclasses import replace

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.dims import Dim, at_most, divides, product, remainder
from mqa_deploy.graph_opt.analysis.view_chains import whole
from mqa_deploy.graph_opt.analysis.views import Run, View, length, memory_order, strides_of
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.nodes import POINTWISE, Declined, only_reader, op_of, operands

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
MAX_RANK = 8  # TensorRT's limit
SPATIAL_OPS = frozenset({"Conv", "ConvTranspose", "MaxPool", "AveragePool", "Resize", "BatchNormalization"})
KEEPS_LAYOUT = POINTWISE | {"Concat", "Pad", "Slice", "Split"}


def realise(editor: Editor, view: View, replacing: ir.Value | None = None) -> ir.Value:
    """At most one cut and one reordering, shaped to suit whoever reads `replacing`.

    Backends keep feature maps channels-last, so a transpose to or from NHWC there is free or cheap, and what remains
    moves whole rows of channels rather than single numbers. MatMul reads a transposed operand for free.
    """
    if view.is_reordered and _axis_order(view) is None:
        rank = len(view.axes)
        if replacing and rank == 4 and feeds_convolutions(editor, replacing) and _holds_rows(editor, view, 1):
            return editor.transpose(realise(editor, view.transpose(TO_NHWC)), TO_NCHW)
        if replacing and rank > 1 and feeds_matmul(replacing) and _holds_rows(editor, view, rank - 2):
            return editor.transpose(realise(editor, view.swap_last()), [*range(rank - 2), rank - 1, rank - 2])
        if is_feature_map(editor, view.source) and view.runs[-1].stride == strides_of(view.source_shape)[1]:
            nhwc = editor.transpose(view.source, TO_NHWC)
            view = view.over(whole(editor, nhwc).transpose(TO_NCHW))
    value = _move_axes(editor, view) or _move_runs(editor, view)
    cuts, margins = {}, {}
    for axis, (runs, crop) in enumerate(zip(view.axes, view.crops, strict=True)):
        if crop and at_most(0, crop.start) and at_most(crop.start + crop.size, length(runs)):
            cuts[axis] = (crop.start, crop.size)
        elif crop:
            margins[axis] = (0 - crop.start, crop.start + crop.size - length(runs))
    return editor.pad(editor.slice(value, cuts), margins)


def is_feature_map(editor: Editor, value: ir.Value, depth: int = 8) -> bool:
    """Whether a tensor is an NCHW map that comes from convolutions."""
    node = value.producer()
    if len(editor.shapes[value].shape or ()) != 4 or depth == 0:
        return False
    if node is None or op_of(node) not in KEEPS_LAYOUT:
        return op_of(node) in SPATIAL_OPS
    return any(is_feature_map(editor, source, depth - 1) for source in operands(node))


def feeds_convolutions(editor: Editor, value: ir.Value, depth: int = 3) -> bool:
    return depth > 0 and any(
        op_of(node) in SPATIAL_OPS
        or (
            op_of(node) in KEEPS_LAYOUT
            and (is_feature_map(editor, node.outputs[0]) or feeds_convolutions(editor, node.outputs[0], depth - 1))
        )
        for node in value.consumers()
    )


def feeds_matmul(value: ir.Value) -> bool:
    return op_of(only_reader(value)) == "MatMul"


def _holds_rows(editor: Editor, view: View, axis: int) -> bool:
    """Whether an axis ends in what is contiguous in the backend's memory: channels, for a feature map."""
    row_stride = strides_of(view.source_shape)[1] if is_feature_map(editor, view.source) else 1
    return bool(view.axes[axis]) and view.axes[axis][-1].stride == row_stride


def _axis_order(view: View) -> list[int] | None:
    """For a view that only cuts and reorders the source's own axes: which of them each of its axes is."""
    if len(view.axes) != len(view.source_shape) or any(len(runs) > 1 for runs in view.axes):
        return None
    places = strides_of(view.source_shape)
    free, order = list(range(len(places))), {}
    for axis, runs in enumerate(view.axes):
        for size, stride in runs:
            index = next((i for i in free if places[i] == stride and view.source_shape[i] != 1), None)
            if index is None or not at_most(_start(view, index) + size, view.source_shape[index]):
                return None
            order[axis] = index
            free.remove(index)
    return [order[axis] if axis in order else free.pop(0) for axis in range(len(places))]


def _start(view: View, index: int) -> Dim:
    return remainder(view.offset // strides_of(view.source_shape)[index], view.source_shape[index])


def _move_axes(editor: Editor, view: View) -> ir.Value | None:
    order = _axis_order(view)
    if order is None:
        return None
    cuts = {index: (_start(view, index), length(runs)) for index, runs in zip(order, view.axes, strict=True)}
    value = editor.slice(view.source, cuts)
    return editor.transpose(value, order) if view.is_reordered else editor.reshape(value, tuple(map(length, view.axes)))


def _move_runs(editor: Editor, view: View) -> ir.Value:
    """Reshape the source to one axis for each run, then cut, transpose, repeat and reshape."""
    runs = view.runs
    real = [run for run in runs if run.stride != 0]
    in_memory = [real[index] for index in memory_order(real)]
    if not in_memory or in_memory[-1].stride != 1:
        in_memory.append(Run(1, 1))
    if max(len(in_memory), len(runs)) > MAX_RANK:
        raise Declined(f"the view needs more than {MAX_RANK} axes")
    extents, cuts = [], {}
    outer = product(view.source_shape)
    for axis, (size, stride) in enumerate(in_memory):
        start = remainder(view.offset, outer) // stride
        if not divides(stride, outer) or not at_most(start + size, outer // stride):
            raise Declined("the strides do not tile the source")
        extents.append(outer // stride)
        cuts[axis], outer = (start, size), stride
    value, shape = view.source, tuple(map(length, view.axes))
    if (
        view.is_reordered
        and len(real) == len(runs)
        and all(len(axis) < 2 for axis in view.axes)
        and replace(view, crops=()).is_whole
    ):
        # One transpose at the result's own rank is what backends absorb into their attention kernels.
        single, longer = ([i for i, axis in enumerate(view.axes) if len(axis) == count] for count in (0, 1))
        order = single + [longer[index] for index in memory_order([view.axes[i][0] for i in longer])]
        return editor.transpose(
            editor.reshape(value, [shape[i] for i in order]), [order.index(i) for i in range(len(shape))]
        )
    if view.is_reordered or length(real) != product(view.source_shape):
        value = editor.slice(editor.reshape(value, extents), cuts)
        value = editor.transpose(value, [in_memory.index(run) for run in real] + [*range(len(real), len(in_memory))])
    if len(real) < len(runs):
        per_axis = all(len({run.stride == 0 for run in axis}) < 2 for axis in view.axes)
        groups = view.axes if per_axis else [(run,) for run in runs]
        value = editor.reshape(value, [length(run for run in group if run.stride != 0) for group in groups])
        value = editor.op("Expand", value, editor.sizes([length(group) for group in groups]))
    return editor.reshape(value, shape)
