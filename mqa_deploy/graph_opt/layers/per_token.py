"""Layers that treat each token alone, and the moves that rearrange tokens whole. The two can swap places.

A token is one pixel's channels, wherever the tensor keeps them.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.view_chains import extend, whole
from mqa_deploy.graph_opt.analysis.views import View
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.layers.activation import Activation
from mqa_deploy.graph_opt.layers.projection import Projection
from mqa_deploy.graph_opt.nodes import (
    RESHAPES,
    Declined,
    attribute,
    constant,
    inverse_permutation,
    made_by,
    operand,
    operands,
)
from mqa_deploy.graph_opt.realise import realise


class TokenLayer(NamedTuple):
    """A Linear, a 1x1 Conv, a LayerNorm or an activation."""

    input: ir.Value
    channel_axis: int | None
    """None for an activation, which does not care where the channels are."""
    apply: Callable[[Editor, ir.Value, int], ir.Value]
    """Adds a copy of the layer that reads the given tensor, whose channels lie on the given axis."""


class TokenMove(NamedTuple):
    """A view or a roll that keeps each token's channels together on one axis."""

    input: ir.Value
    output: ir.Value
    input_channel_axis: int
    output_channel_axis: int
    reorders: bool
    apply: Callable[[Editor, ir.Value], ir.Value]
    """Adds a copy of the move that reads the given tensor, which may have another number of channels."""


def layer_before(editor: Editor, value: ir.Value) -> TokenLayer | None:
    """The per-token layer whose result is `value`."""
    projection = Projection.before(value)
    if projection and projection.is_per_token:
        return TokenLayer(projection.input, projection.channel_axis(editor), partial(_project, projection))
    if norm := made_by(value, "LayerNormalization"):
        last_axis = len(editor.shape(value)) - 1
        if attribute(norm, "axis", -1) not in (-1, last_axis) or not all(map(_is_constant_vector, operands(norm)[1:])):
            return None
        return TokenLayer(operand(norm), last_axis, partial(_normalise, norm))
    activation = Activation.before(value)
    if not activation.nodes or editor.shape(activation.input) != editor.shape(value):
        return None
    return TokenLayer(activation.input, None, partial(_activate, activation))


def _is_constant_vector(value: ir.Value) -> bool:
    array = constant(value)
    return array is not None and array.ndim == 1


def _project(projection: Projection, editor: Editor, value: ir.Value, channel_axis: int) -> ir.Value:
    """On an NCHW map this is a convolution, and anywhere else a matrix product."""
    if len(editor.shape(value)) == 4 and channel_axis == 1:
        return replace(projection, is_conv=True).apply(editor, value)
    perm = _channels_last(editor, value, channel_axis)
    projected = replace(projection, is_conv=False).apply(editor, editor.transpose(value, perm))
    return editor.transpose(projected, inverse_permutation(perm))


def _normalise(norm: ir.Node, editor: Editor, value: ir.Value, channel_axis: int) -> ir.Value:
    perm = _channels_last(editor, value, channel_axis)
    epsilon = attribute(norm, "epsilon", 1e-5)
    normalised = editor.op("LayerNormalization", editor.transpose(value, perm), *norm.inputs[1:], epsilon=epsilon)
    return editor.transpose(normalised, inverse_permutation(perm))


def _activate(activation: Activation, editor: Editor, value: ir.Value, _channel_axis: int) -> ir.Value:
    return activation.apply(editor, value)


def _channels_last(editor: Editor, value: ir.Value, channel_axis: int) -> list[int]:
    others = [axis for axis in range(len(editor.shape(value))) if axis != channel_axis]
    return [*others, channel_axis]


def moves_making(editor: Editor, output: ir.Value) -> list[TokenMove]:
    """The ways to read the node that makes `output` as a move: one for each axis that could hold the channels."""
    if concat := made_by(output, "Concat"):
        return _rolls(editor, concat)
    node = made_by(output, "Transpose", "Slice", *RESHAPES)
    if node is None:
        return []
    try:
        view = extend(editor, whole(editor, operand(node)), output)
    except Declined:
        return []
    moves = []
    for axis in range(len(view.axes)):
        source_axis = view.source_axis(axis)
        if source_axis is not None:
            repeat = partial(_repeat_view, view, source_axis)
            moves.append(TokenMove(view.source, output, source_axis, axis, view.is_reordered, repeat))
    return moves


def _repeat_view(view: View, channel_axis: int, editor: Editor, value: ir.Value) -> ir.Value:
    channels = editor.shape(value)[channel_axis]
    if not isinstance(channels, int) or channels < 2:
        raise Declined("there is a single channel")
    return realise(editor, view.with_channels(value, channel_axis, channels))


def _rolls(editor: Editor, concat: ir.Node) -> list[TokenMove]:
    """torch.roll is exported as two slices of one tensor, joined the other way round."""
    slices = [node for part in operands(concat) if (node := made_by(part, "Slice"))]
    if len(concat.inputs) != 2 or len(slices) != 2 or operand(slices[0]) is not operand(slices[1]):
        return []
    source = operand(slices[0])
    output = concat.outputs[0]
    cut_axes = {cut.axis for node in slices for cut in editor.shapes.call(node).slices()}
    if editor.shape(source) != editor.shape(output):
        return []
    uncut_axes = [axis for axis in range(len(editor.shape(source))) if axis not in cut_axes]
    repeat = partial(_repeat_roll, concat, slices)
    return [TokenMove(source, output, axis, axis, reorders=True, apply=repeat) for axis in uncut_axes]


def _repeat_roll(concat: ir.Node, slices: list[ir.Node], editor: Editor, value: ir.Value) -> ir.Value:
    parts = [editor.copy(node, value, *node.inputs[1:]) for node in slices]
    return editor.copy(concat, *parts)
