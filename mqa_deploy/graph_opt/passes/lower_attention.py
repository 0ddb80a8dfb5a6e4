"""Rewrite attention in the one form that the backends fuse into a single kernel.

Before: any mix of transposes, broadcasts, scales, biases and masks around MatMul -> Softmax -> MatMul
After:  softmax((s Q) K' + bias) V on [groups, heads, tokens, features]

A group is one window of one image. Heads that share their keys and values are stacked: they become more rows of a
single head, so that K and V are not copied for each of them.

Preconditions:
- The Softmax is over the keys, and stands between two products of computed tensors.
- The scores are only scaled by constants, added to, transposed or regrouped, and nothing else reads them.
- Q, K, V and each bias can be written as a view with those four axes.
"""

from dataclasses import dataclass, replace

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.attention import Attention, Bias, match_attention
from mqa_deploy.graph_opt.analysis.dims import Dim, at_most, divides, product
from mqa_deploy.graph_opt.analysis.view_chains import whole
from mqa_deploy.graph_opt.analysis.views import View
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.nodes import swap_last_axes
from mqa_deploy.graph_opt.realise import realise

HEAD_AXIS = 1
FEATURE_AXIS = 3
SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)


@dataclass(frozen=True)
class Lowering:
    """An attention, and its inputs in the new form."""

    original: Attention
    queries: View
    keys: View
    values: View
    biases: list[Bias]
    stacked_heads: Dim = 1
    """How many heads were stacked into the rows of one."""
    unstacked_heads: Dim = 1
    """How many heads were taken out of the rows of one."""


def match(editor: Editor, node: ir.Node) -> Lowering | None:
    attention = match_attention(editor, node)
    if attention is None:
        return None
    return _stacked(attention) if _can_stack(attention) else _on_four_axes(attention, _head_count(attention))


def match_for_tensorrt(editor: Editor, node: ir.Node) -> Lowering | None:
    """TensorRT never fuses a single head of a single group, and needs Q, K and V to be equally wide."""
    attention = match_attention(editor, node)
    if attention is None:
        return None
    would_leave_one_head = product(attention.batch) == attention.heads_per_key
    if _can_stack(attention) and not would_leave_one_head:
        return _widened(_stacked(attention))
    lowering = _on_four_axes(attention, _head_count(attention))
    heads = _heads_stacked_earlier(attention)
    if heads != 1:
        lowering = _unstacked(lowering, heads)
    return _widened(lowering)


def _head_count(attention: Attention) -> Dim:
    return attention.batch[-1] if attention.batch else 1


def _can_stack(attention: Attention) -> bool:
    """TensorRT fuses a bias only where each head is a batch entry of its own."""
    return attention.heads_per_key != 1 and not attention.biases


def _on_four_axes(attention: Attention, heads: Dim) -> Lowering:
    groups = product(attention.batch) // heads

    def regrouped(view: View) -> View:
        return view.reshape((groups, heads, *view.shape[-2:]))

    return Lowering(
        attention,
        regrouped(attention.queries),
        regrouped(attention.keys),
        regrouped(attention.values),
        [Bias(regrouped(bias.view).without_repeats(), bias.factor) for bias in attention.biases],
    )


def _stacked(attention: Attention) -> Lowering:
    lowering = _on_four_axes(attention, attention.heads_per_key)
    groups, heads, tokens, width = lowering.queries.shape
    return replace(
        lowering,
        queries=lowering.queries.transpose(SWAP_HEADS_AND_TOKENS).reshape((groups, 1, tokens * heads, width)),
        keys=lowering.keys.slice(HEAD_AXIS, 0, 1),
        values=lowering.values.slice(HEAD_AXIS, 0, 1),
        stacked_heads=heads,
    )


def _heads_stacked_earlier(attention: Attention) -> int:
    """How many heads an export seems to have stacked into a lone one. Rows are independent, so any guess is safe."""
    rows = attention.queries.shape[-2]
    keys = attention.keys.shape[-2]
    if product(attention.batch) != 1 or attention.biases or not divides(keys, rows):
        return 1
    heads = rows // keys
    return heads if isinstance(heads, int) else 1


def _unstacked(lowering: Lowering, heads: int) -> Lowering:
    _, _, rows, width = lowering.queries.shape
    return replace(
        lowering,
        queries=lowering.queries.reshape((1, rows // heads, heads, width)).transpose(SWAP_HEADS_AND_TOKENS),
        keys=lowering.keys.broadcast((1, heads, *lowering.keys.shape[2:])),
        values=lowering.values.broadcast((1, heads, *lowering.values.shape[2:])),
        unstacked_heads=heads,
    )


def _widened(lowering: Lowering) -> Lowering:
    """Pad Q and K to V's width. Features that are zero change no score."""
    width = lowering.queries.shape[FEATURE_AXIS]
    value_width = lowering.values.shape[FEATURE_AXIS]
    if not at_most(width, value_width):
        return lowering
    return replace(
        lowering,
        queries=lowering.queries.pad(FEATURE_AXIS, 0, value_width - width),
        keys=lowering.keys.pad(FEATURE_AXIS, 0, value_width - width),
    )


def rewrite(editor: Editor, found: Lowering) -> None:
    keys_transposed = editor.transpose(realise(editor, found.keys), swap_last_axes(4))
    scores = editor.op("MatMul", _scaled(editor, found.queries, found.original.scale), keys_transposed)
    if found.biases:
        scores = editor.op("Add", scores, _sum_of_biases(editor, found.biases))
    weights = editor.op("Softmax", scores, axis=-1)
    result = editor.op("MatMul", weights, realise(editor, found.values))
    editor.replace(found.original.output, realise(editor, _as_original_output(editor, found, result)))


def _scaled(editor: Editor, view: View, factor: float) -> ir.Value:
    value = realise(editor, view)
    if abs(factor - 1) < 1e-7:
        return value
    return editor.op("Mul", value, editor.number(factor, like=value))


def _sum_of_biases(editor: Editor, biases: list[Bias]) -> ir.Value:
    total, *others = [_scaled(editor, bias.view, bias.factor) for bias in biases]
    for term in others:
        total = editor.op("Add", total, term)
    return total


def _as_original_output(editor: Editor, found: Lowering, result: ir.Value) -> View:
    view = whole(editor, result)
    if found.stacked_heads != 1:
        groups = found.queries.shape[0]
        tokens = found.original.queries.shape[-2]
        width = found.values.shape[FEATURE_AXIS]
        view = view.reshape((groups, tokens, found.stacked_heads, width)).transpose(SWAP_HEADS_AND_TOKENS)
    if found.unstacked_heads != 1:
        view = view.transpose(SWAP_HEADS_AND_TOKENS)
    shape = editor.shape(found.original.output)
    if found.original.output_is_transposed:
        return view.reshape((*shape[:-2], shape[-1], shape[-2])).swap_last()
    return view.reshape(shape)


PASS = Pass("lower attention", {"Softmax"}, match, rewrite)
WIDENING_PASS = Pass("lower attention", {"Softmax"}, match_for_tensorrt, rewrite)
