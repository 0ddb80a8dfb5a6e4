"""Rewrite attention in the one form that the backends fuse: 4-D, token-major, scale on Q, one bias.

Before: any mix of transposes, broadcasts, scales, biases and masks around MatMul -> Softmax -> MatMul
After:  softmax((s Q) K' + bias) V on [groups, heads, tokens, features]

Heads that share their keys and values become more rows of a single head, so nothing is copied for each head.
"""

from functools import partial, reduce

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.attention import Attention, match_attention
from mqa_deploy.graph_opt.analysis.dims import Dim, at_most, divides, product
from mqa_deploy.graph_opt.analysis.view_chains import whole
from mqa_deploy.graph_opt.analysis.views import View
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.realise import realise

SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)


def _rewrite(editor: Editor, node: ir.Node, for_tensorrt: bool) -> bool:
    attention = match_attention(editor, node)
    if attention is None:
        return False
    # TensorRT fuses a bias only where each head is a batch entry of its own, and never fuses a batch of one.
    is_alone = for_tensorrt and product(attention.batch) == attention.heads_per_key
    folds_heads = attention.heads_per_key != 1 and not attention.biases and not is_alone
    heads = attention.heads_per_key if folds_heads else (attention.batch or (1,))[-1]
    groups = product(attention.batch) // heads

    def four_axes(view: View) -> View:
        return view.reshape((groups, heads, *view.shape[-2:]))

    queries, keys, values = map(four_axes, (attention.queries, attention.keys, attention.values))
    tokens, width, value_width = queries.shape[2], queries.shape[3], values.shape[3]
    if folds_heads:
        queries = queries.transpose(SWAP_HEADS_AND_TOKENS).reshape((groups, 1, tokens * heads, width))
        keys, values = keys.slice(1, 0, 1), values.slice(1, 0, 1)
    unfolded_heads = _heads_among_rows(attention) if for_tensorrt else 1
    if unfolded_heads != 1:
        queries = queries.reshape((1, tokens // unfolded_heads, unfolded_heads, width)).transpose(SWAP_HEADS_AND_TOKENS)
        keys, values = (view.broadcast((1, unfolded_heads, *view.shape[2:])) for view in (keys, values))
    if for_tensorrt and at_most(width, value_width):
        queries, keys = queries.pad(3, 0, value_width - width), keys.pad(3, 0, value_width - width)

    def scaled(view: View, factor: float) -> ir.Value:
        value = realise(editor, view)
        return value if abs(factor - 1) < 1e-7 else editor.op("Mul", value, editor.number(factor, value))

    keys_transposed = editor.transpose(realise(editor, keys), (0, 1, 3, 2))
    scores = editor.op("MatMul", scaled(queries, attention.scale), keys_transposed)
    if terms := [scaled(four_axes(view).without_repeats(), factor) for view, factor in attention.biases]:
        scores = editor.op("Add", scores, reduce(partial(editor.op, "Add"), terms))
    output = editor.op("MatMul", editor.op("Softmax", scores, axis=-1), realise(editor, values))
    result = whole(editor, output)
    if folds_heads:
        result = result.reshape((groups, tokens, heads, value_width)).transpose(SWAP_HEADS_AND_TOKENS)
    if unfolded_heads != 1:
        result = result.transpose(SWAP_HEADS_AND_TOKENS)
    editor.replace(attention.output, realise(editor, result_view(editor, attention, result)))
    return True


def result_view(editor: Editor, attention: Attention, result: View) -> View:
    shape = editor.shape(attention.output)
    if attention.output_is_transposed:
        return result.reshape((*shape[:-2], shape[-1], shape[-2])).swap_last()
    return result.reshape(shape)


def _heads_among_rows(attention: Attention) -> Dim:
    """In a batch of one, how many heads an earlier fold made into rows. Rows are independent, so it can be undone."""
    rows, keys = attention.queries.shape[-2], attention.keys.shape[-2]
    if product(attention.batch) != 1 or attention.biases or not divides(keys, rows):
        return 1
    return rows // keys if isinstance(rows // keys, int) else 1


PASS = Pass("lower attention", {"Softmax"}, partial(_rewrite, for_tensorrt=False))
# TensorRT's fused kernel needs Q, K and V equally wide. Zero features change no score.
WIDENING_PASS = Pass("lower attention", {"Softmax"}, partial(_rewrite, for_tensorrt=True))
