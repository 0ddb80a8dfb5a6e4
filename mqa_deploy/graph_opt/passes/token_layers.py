"""Move layers that treat each token alone across the views beside them, so that two copies become one.

Before: partition -> norm -> Linear -> split heads ... merge heads -> Linear -> reverse -> crop
After:  norm -> Conv -> (partition, split heads) ... (merge heads, reverse, crop) -> Conv

Activations, LayerNorm, Linear and 1x1 Conv move, across views and rolls.

Preconditions:
- The layers read a view that reorders data, and only views read their result.
- The views that they cross keep each token's channels on one axis. Activations alone need only a whole view.
- They never cross a Pad, because padded tokens must keep passing through the bias.
- They never move ahead of a crop, where they would work on tokens that are thrown away.
"""

from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.feature_maps import feeds_convolutions
from mqa_deploy.graph_opt.analysis.view_chains import is_view_of, trace
from mqa_deploy.graph_opt.analysis.views import View
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.layers.per_token import TokenLayer, TokenMove, layer_before, moves_making
from mqa_deploy.graph_opt.layers.projection import PROJECTIONS
from mqa_deploy.graph_opt.nodes import POINTWISE, RESHAPES, VIEW_OPS, Declined, made_by, only_reader, op_of
from mqa_deploy.graph_opt.realise import realise


class ActivationsFirst(NamedTuple):
    """Activations that can run on the source of the view that they read."""

    layers: list[TokenLayer]
    view: View
    output: ir.Value


class LayersFirst(NamedTuple):
    """Layers that can run ahead of the moves that now come before them."""

    layers: list[TokenLayer]
    moves: list[TokenMove]
    output: ir.Value


class MovesFirst(NamedTuple):
    """Layers that can run behind the moves that now come after them."""

    layers: list[TokenLayer]
    moves: list[TokenMove]
    output: ir.Value


Swap = ActivationsFirst | LayersFirst | MovesFirst


def match(editor: Editor, node: ir.Node) -> Swap | None:
    end = node.outputs[0]
    readers = end.consumers()
    if not readers or end.is_graph_output() or not all(is_view_of(reader, end) for reader in readers):
        return None
    layers = _layers_before(editor, end)
    if not layers or not made_by(layers[0].input, *VIEW_OPS):
        return None
    start = layers[0].input
    channel_axes = _channel_axes(layers)
    if not channel_axes:
        view = trace(editor, start, shared=False).view
        return ActivationsFirst(layers, view, end) if view.is_reordered and view.is_whole else None

    (axis,) = channel_axes
    earlier = _moves_before(editor, start, axis)
    later = _moves_after(editor, end, axis)
    if not _is_copied_later(end):
        return None
    if any(move.reorders for move in earlier):
        return LayersFirst(layers, earlier, end)
    if not trace(editor, start).view.is_reordered:
        return None
    if any(move.reorders for move in later):
        return MovesFirst(layers, later, later[-1].output)
    raise Declined("the views on both sides mix the channels with other axes")


def _channel_axes(layers: list[TokenLayer]) -> set[int]:
    return {layer.channel_axis for layer in layers if layer.channel_axis is not None}


def _layers_before(editor: Editor, value: ir.Value) -> list[TokenLayer]:
    """The layers that lead up to `value` and agree on where the channels are, first to last."""
    layers: list[TokenLayer] = []
    while (layer := layer_before(editor, value)) and len(_channel_axes([layer, *layers])) <= 1:
        layers.insert(0, layer)
        value = layer.input
    return layers


def _is_copied_later(value: ir.Value) -> bool:
    """Whether some view of `value` does more than reshape it."""
    views = [node for node in value.consumers() if is_view_of(node, value)]
    return any(op_of(node) not in RESHAPES or _is_copied_later(node.outputs[0]) for node in views)


def _moves_before(editor: Editor, value: ir.Value, channel_axis: int) -> list[TokenMove]:
    moves: list[TokenMove] = []
    while True:
        move = next((one for one in moves_making(editor, value) if one.output_channel_axis == channel_axis), None)
        if move is None or _drops_tokens(editor, move):
            return moves
        moves.insert(0, move)
        value = move.input
        channel_axis = move.input_channel_axis


def _drops_tokens(editor: Editor, move: TokenMove) -> bool:
    return made_by(move.output, "Slice") is not None and editor.shape(move.input) != editor.shape(move.output)


def _moves_after(editor: Editor, value: ir.Value, channel_axis: int) -> list[TokenMove]:
    moves = []
    while move := _move_reading(editor, value, channel_axis):
        moves.append(move)
        value = move.output
        channel_axis = move.output_channel_axis
    # Stop at the last feature map if there is one, so that a Linear can become a convolution.
    for index, move in reversed(list(enumerate(moves))):
        if move.output_channel_axis == 1 and feeds_convolutions(editor, move.output):
            return moves[: index + 1]
    return moves


def _move_reading(editor: Editor, value: ir.Value, channel_axis: int) -> TokenMove | None:
    readers = value.consumers()
    if value.is_graph_output() or len(readers) not in (1, 2):
        return None
    # Two readers may be the two slices of a roll, which ends at the Concat that reads them.
    last_node = readers[0] if len(readers) == 1 else only_reader(readers[0].outputs[0])
    if last_node is None:
        return None
    for move in moves_making(editor, last_node.outputs[0]):
        if move.input is value and move.input_channel_axis == channel_axis:
            return move
    return None


def rewrite(editor: Editor, found: Swap) -> None:
    if isinstance(found, ActivationsFirst):
        # Activations ignore the channel axis, so any will do.
        activated = _apply_layers(editor, found.layers, found.view.source, channel_axis=0)
        result = realise(editor, replace(found.view, source=activated))
    elif isinstance(found, LayersFirst):
        first_move = found.moves[0]
        computed = _apply_layers(editor, found.layers, first_move.input, first_move.input_channel_axis)
        result = _apply_moves(editor, found.moves, computed)
    else:
        moved = _apply_moves(editor, found.moves, found.layers[0].input)
        result = _apply_layers(editor, found.layers, moved, found.moves[-1].output_channel_axis)
    editor.replace(found.output, result)


def _apply_layers(editor: Editor, layers: list[TokenLayer], value: ir.Value, channel_axis: int) -> ir.Value:
    for layer in layers:
        value = layer.apply(editor, value, channel_axis)
    return value


def _apply_moves(editor: Editor, moves: list[TokenMove], value: ir.Value) -> ir.Value:
    for move in moves:
        value = move.apply(editor, value)
    return value


PASS = Pass("move token layers", POINTWISE | PROJECTIONS | {"LayerNormalization"}, match, rewrite)
