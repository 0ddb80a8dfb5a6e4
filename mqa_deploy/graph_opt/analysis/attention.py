"""Recognising attention, however it is written: softmax(scale * Q K' + biases) V.

The scores are the result of the first matrix product, Q K'. The weights are the result of the softmax. A matrix of
either is "transposed" where its rows are the keys and its columns the queries.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.dims import Dim, Shape
from mqa_deploy.graph_opt.analysis.runs import Run, length
from mqa_deploy.graph_opt.analysis.view_chains import trace
from mqa_deploy.graph_opt.analysis.views import View
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.nodes import (
    RESHAPES,
    Declined,
    attribute,
    constant,
    made_by,
    only_reader,
    op_of,
    operand,
    operands,
    other_operand,
    producer,
    scaling,
    swap_last_axes,
)

# How many nodes may stand between the first product and the softmax.
MAX_STEPS = 8


class Bias(NamedTuple):
    """`factor` times `view` is added to the scores. A mask is a bias too."""

    view: View
    factor: float


@dataclass(frozen=True)
class Attention:
    """Q, K and V are [..., tokens, features] and the biases are [..., queries, keys], all with the same batch axes."""

    queries: View
    keys: View
    values: View
    scale: float
    biases: list[Bias]
    output: ir.Value
    output_is_transposed: bool
    """Whether the output is [..., features, queries]."""

    @property
    def batch(self) -> Shape:
        return self.queries.shape[:-2]

    @property
    def heads_per_key(self) -> Dim:
        """How many neighbouring heads share one key and one value. It is 1 in ordinary multi-head attention."""
        sharing_keys = _neighbouring_repeats(self.keys)
        return sharing_keys if sharing_keys == _neighbouring_repeats(self.values) else 1


class _Adjustments(NamedTuple):
    """What happens to the scores on their way to the softmax."""

    scale: float
    biases: list[Bias]
    scores_are_transposed: bool


class _SecondProduct(NamedTuple):
    values: View
    output: ir.Value
    is_transposed: bool


def match_attention(editor: Editor, softmax: ir.Node) -> Attention | None:
    """Returns None if the Softmax is not part of an attention. Raises Declined for attention that we cannot read."""
    path = _path_to_scores(operand(softmax))
    if path is None:
        return None
    weights = softmax.outputs[0]
    first_product = producer(path[-1])
    if any(only_reader(value) is None for value in [*path, weights]):
        raise Declined("the attention weights are also used elsewhere")
    weights_are_transposed = _softmax_is_over_rows(editor, softmax, first_product)
    adjustments = _read_adjustments(editor, path, weights_are_transposed)

    batch = editor.shape(path[-1])[:-2]
    left, right = (trace(editor, value, scaled=True) for value in operands(first_product))
    rows = _on_batch(left.view, batch)
    columns = _on_batch(right.view, batch).swap_last()
    second_product = _follow_weights(editor, weights, weights_are_transposed)
    if length(_batch_runs(second_product.values)) != length(_batch_runs(rows)):
        raise Declined("the values have more heads than the scores")

    def with_batch_axes(view: View) -> View:
        return view.reshape((*batch, *view.shape[-2:]))

    return Attention(
        queries=columns if adjustments.scores_are_transposed else rows,
        keys=rows if adjustments.scores_are_transposed else columns,
        values=with_batch_axes(second_product.values),
        scale=adjustments.scale * left.factor * right.factor,
        biases=[Bias(with_batch_axes(bias.view), bias.factor) for bias in adjustments.biases],
        output=second_product.output,
        output_is_transposed=second_product.is_transposed,
    )


def _path_to_scores(value: ir.Value, steps: int = MAX_STEPS) -> list[ir.Value] | None:
    """The tensors from `value` back to a product of two computed tensors."""
    if matmul := made_by(value, "MatMul"):
        has_weights = any(constant(factor) is not None for factor in operands(matmul))
        return None if has_weights else [value]
    if steps == 0:
        return None
    for source in _possible_scores(value):
        if path := _path_to_scores(source, steps - 1):
            return [value, *path]
    return None


def _possible_scores(value: ir.Value) -> list[ir.Value]:
    """The inputs that may carry the scores, if `value` is a scaled, biased or rearranged form of them."""
    if scaled := scaling(value.producer()):
        return [scaled.input]
    if (add := made_by(value, "Add")) and add.inputs[0] is not add.inputs[1]:
        return operands(add)
    if node := made_by(value, "Transpose", *RESHAPES):
        return [operand(node)]
    return []


def _softmax_is_over_rows(editor: Editor, softmax: ir.Node, first_product: ir.Node) -> bool:
    rank = len(editor.shape(softmax.outputs[0]))
    axis = attribute(softmax, "axis", -1) % rank
    if axis < rank - 2 or any(len(editor.shape(value)) < 2 for value in operands(first_product)):
        raise Declined("the softmax is not over the keys")
    return axis == rank - 2


def _read_adjustments(editor: Editor, path: list[ir.Value], is_transposed: bool) -> _Adjustments:
    """Walks backwards from the softmax, so `scale` is always the factor that applies after the current node."""
    scale = 1.0
    biases = []
    for value, source in pairwise(path):
        node = producer(value)
        if scaled := scaling(node):
            scale *= scaled.factor
        elif node.op_type == "Add":
            if editor.shape(value) != editor.shape(source):
                raise Declined("a bias has more axes than the scores")
            view = trace(editor, other_operand(node, source)).view.broadcast(editor.shape(value))
            biases.append(Bias(view.swap_last() if is_transposed else view, scale))
        elif _swaps_last_axes(editor, node):
            is_transposed = not is_transposed
    return _Adjustments(scale, biases, is_transposed)


def _follow_weights(editor: Editor, weights: ir.Value, is_transposed: bool) -> _SecondProduct:
    """Walks forwards from the softmax to the product with V."""
    while (node := only_reader(weights)) and op_of(node) != "MatMul":
        if _swaps_last_axes(editor, node):
            is_transposed = not is_transposed
        weights = node.outputs[0]
    if node is None:
        raise Declined("the attention weights are also used elsewhere")
    if is_transposed:
        values, expected_weights = operands(node)
    else:
        expected_weights, values = operands(node)
    if expected_weights is not weights or values is weights or len(editor.shape(values)) < 2:
        raise Declined("the weights are summed over the queries, not the keys")
    output = node.outputs[0]
    view = _on_batch(trace(editor, values).view, editor.shape(output)[:-2])
    return _SecondProduct(view.swap_last() if is_transposed else view, output, is_transposed)


def _swaps_last_axes(editor: Editor, node: ir.Node) -> bool:
    """Between the two products, the score matrices may be transposed or regrouped, but each must stay whole."""
    before = editor.shape(operand(node))
    after = editor.shape(node.outputs[0])
    if op_of(node) == "Transpose" and tuple(attribute(node, "perm", ())) == swap_last_axes(len(before)):
        return True
    if op_of(node) in RESHAPES and before[-2:] == after[-2:]:
        return False
    raise Declined(f"a {node.op_type} stands between the scores and the values")


def _on_batch(view: View, batch: Shape) -> View:
    return view.broadcast((*batch, *view.shape[-2:]))


def _batch_runs(view: View) -> list[Run]:
    return [run for axis in view.axes[:-2] for run in axis]


def _neighbouring_repeats(view: View) -> Dim:
    """How many times in a row the same matrix comes up along the batch axes."""
    count: Dim = 1
    for run in reversed(_batch_runs(view)):
        if not run.is_repeat:
            break
        count = run.size * count
    return count
