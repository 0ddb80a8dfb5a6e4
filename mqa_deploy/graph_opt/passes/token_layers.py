"""Move layers that treat each token alone across the views beside them, so that two copies become one.

Before: partition -> norm -> Linear -> split heads ... merge heads -> Linear -> reverse -> crop
After:  norm -> Conv -> (partition, split heads) ... (merge heads, reverse, crop) -> Conv

Pointwise functions, LayerNorm, Linear and 1x1 Conv move, across views and rolls. They never cross a Pad: padded
tokens must keep passing through the bias.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.dims import at_most
from mqa_deploy.graph_opt.analysis.feature_maps import feeds_convolutions
from mqa_deploy.graph_opt.analysis.view_chains import extend, is_view_of, trace, whole
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.layers.activation import Activation
from mqa_deploy.graph_opt.layers.projection import PROJECTIONS, Projection
from mqa_deploy.graph_opt.nodes import (
    POINTWISE,
    RESHAPES,
    VIEW_OPS,
    Declined,
    attribute,
    constant,
    made_by,
    only_reader,
    operand,
    operands,
)
from mqa_deploy.graph_opt.realise import realise


class Layer(NamedTuple):
    """`apply(value, axis)` runs it on a tensor whose channels lie on `axis`. A pointwise one has no axis of its own."""

    input: ir.Value
    axis: int | None
    apply: Callable[[ir.Value, int], ir.Value]


class Move(NamedTuple):
    """One step that moves tokens whole. `apply(value)` repeats it on a tensor with another channel count."""

    input: ir.Value
    output: ir.Value
    input_axis: int
    output_axis: int
    reorders: bool
    apply: Callable[[ir.Value], ir.Value]


def _rewrite(editor: Editor, node: ir.Node) -> bool:
    end = node.outputs[0]
    readers = end.consumers()
    if not readers or end.is_graph_output() or not all(is_view_of(reader, end) for reader in readers):
        return False
    layers = _layers_before(editor, end)
    if not layers or not made_by(layers[0].input, *VIEW_OPS):
        return False
    start = layers[0].input
    axis = next((layer.axis for layer in layers if layer.axis is not None), None)
    if axis is None:
        view = trace(editor, start, shared=False).view
        if not view.is_reordered or not view.is_whole:
            return False
        editor.replace(end, realise(editor, replace(view, source=_run(layers, view.source, 0))))
        return True

    earlier, later = _moves_before(editor, start, axis), _moves_after(editor, end, axis)
    if not _copies_after(editor, end):
        return False
    if any(move.reorders for move in earlier):
        result = _run(layers, earlier[0].input, earlier[0].input_axis)
        for move in earlier:
            result = move.apply(result)
        editor.replace(end, result)
    elif not trace(editor, start).view.is_reordered:
        return False
    elif any(move.reorders for move in later):
        result = start
        for move in later:
            result = move.apply(result)
        editor.replace(later[-1].output, _run(layers, result, later[-1].output_axis))
    else:
        raise Declined("the views on both sides mix the channels with other axes")
    return True


def _run(layers: list[Layer], value: ir.Value, axis: int) -> ir.Value:
    for layer in layers:
        value = layer.apply(value, axis)
    return value


def _copies_after(editor: Editor, value: ir.Value) -> bool:
    return any(
        is_view_of(node, value) and (node.op_type not in RESHAPES or _copies_after(editor, node.outputs[0]))
        for node in value.consumers()
    )


def _layers_before(editor: Editor, value: ir.Value) -> list[Layer]:
    layers: list[Layer] = []
    while layer := _layer_before(editor, value):
        if len({one.axis for one in [layer, *layers]} - {None}) > 1:
            break
        layers.insert(0, layer)
        value = layer.input
    return layers


def _layer_before(editor: Editor, value: ir.Value) -> Layer | None:
    if (projection := Projection.before(value)) and projection.is_per_token:

        def project(source: ir.Value, axis: int) -> ir.Value:
            if len(editor.shape(source)) == 4 and axis == 1:
                return replace(projection, is_conv=True).apply(editor, source)
            return _channels_last(editor, source, axis, lambda x: replace(projection, is_conv=False).apply(editor, x))

        return Layer(projection.input, projection.channel_axis(editor), project)
    if norm := made_by(value, "LayerNormalization"):
        last = len(editor.shape(value)) - 1
        per_channel = all((array := constant(known)) is not None and array.ndim == 1 for known in operands(norm)[1:])
        if attribute(norm, "axis", -1) not in (-1, last) or not per_channel:
            return None

        def normalise(source: ir.Value) -> ir.Value:
            return editor.op("LayerNormalization", source, *norm.inputs[1:], epsilon=attribute(norm, "epsilon", 1e-5))

        return Layer(operand(norm), last, lambda source, axis: _channels_last(editor, source, axis, normalise))
    activation = Activation.before(value)
    if not activation.nodes or editor.shape(activation.input) != editor.shape(value):
        return None
    return Layer(activation.input, None, lambda source, _: activation.apply(editor, source))


def _channels_last(editor: Editor, value: ir.Value, axis: int, layer: Callable[[ir.Value], ir.Value]) -> ir.Value:
    perm = [index for index in range(len(editor.shape(value))) if index != axis] + [axis]
    return editor.transpose(layer(editor.transpose(value, perm)), [perm.index(i) for i in range(len(perm))])


def _moves_before(editor: Editor, value: ir.Value, axis: int) -> list[Move]:
    moves: list[Move] = []
    while (move := _move(editor, value, axis, axis_is_input=False)) and _keeps_every_token(editor, move):
        moves.insert(0, move)
        value, axis = move.input, move.input_axis
    return moves


def _keeps_every_token(editor: Editor, move: Move) -> bool:
    """Moving a layer ahead of a crop would make it work on tokens that are thrown away."""
    return not made_by(move.output, "Slice") or editor.shape(move.input) == editor.shape(move.output)


def _moves_after(editor: Editor, value: ir.Value, axis: int) -> list[Move]:
    moves: list[Move] = []
    while not value.is_graph_output() and (readers := value.consumers()):
        reader = readers[0] if len(readers) == 1 else only_reader(readers[0].outputs[0])
        move = reader and _move(editor, reader.outputs[0], axis, axis_is_input=True)
        if not move or move.input is not value or len(readers) > 2:
            break
        moves.append(move)
        value, axis = move.output, move.output_axis
    # Stop on a feature map if there is one, so that a Linear can become a convolution.
    ends = [i for i, move in enumerate(moves) if move.output_axis == 1 and feeds_convolutions(editor, move.output)]
    return moves[: ends[-1] + 1] if ends else moves


def _move(editor: Editor, output: ir.Value, axis: int, axis_is_input: bool) -> Move | None:
    if roll := made_by(output, "Concat"):
        return _roll(editor, roll, axis)
    node = made_by(output, "Transpose", "Slice", *RESHAPES)
    if node is None:
        return None
    try:
        view = extend(editor, whole(editor, operand(node)), output)
    except Declined:
        return None
    pairs = [(view.source_axis(index), index) for index in range(len(view.axes))]
    source_axis, output_axis = next((pair for pair in pairs if pair[not axis_is_input] == axis), (None, 0))
    if source_axis is None:
        return None

    def repeat(value: ir.Value) -> ir.Value:
        channels = editor.shape(value)[source_axis]
        if not isinstance(channels, int) or not at_most(2, channels):
            raise Declined("there is a single channel")
        return realise(editor, view.with_channels(value, source_axis, channels))

    return Move(view.source, output, source_axis, output_axis, view.is_reordered, repeat)


def _roll(editor: Editor, concat: ir.Node, axis: int) -> Move | None:
    """torch.roll: two slices of one tensor, joined the other way round."""
    slices = [node for part in operands(concat) if (node := made_by(part, "Slice"))]
    if len(concat.inputs) != 2 or len(slices) != 2 or operand(slices[0]) is not operand(slices[1]):
        return None
    source, output = operand(slices[0]), concat.outputs[0]
    cut_axes = {cut[0] for node in slices for cut in editor.shapes.call(node).slices()}
    if axis in cut_axes or editor.shape(source) != editor.shape(output):
        return None

    def repeat(value: ir.Value) -> ir.Value:
        return editor.copy(concat, *(editor.copy(node, value, *node.inputs[1:]) for node in slices))

    return Move(source, output, axis, axis, True, repeat)


PASS = Pass("move token layers", POINTWISE | PROJECTIONS | {"LayerNormalization"}, _rewrite)
