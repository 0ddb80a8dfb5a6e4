"""Recognising attention, however it is spelled: softmax(scale * Q K' + biases) V."""

from dataclasses import dataclass
from itertools import pairwise

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.dims import Dim, Shape
from mqa_deploy.graph_opt.analysis.view_chains import trace
from mqa_deploy.graph_opt.analysis.views import View, length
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
    scaling,
)

MAX_STEPS = 8


@dataclass(frozen=True)
class Attention:
    """Views are [..., tokens, features], and biases [..., queries, keys], all on the scores' batch axes."""

    queries: View
    keys: View
    values: View
    scale: float
    biases: list[tuple[View, float]]
    """Each with the factor it is multiplied by."""
    output: ir.Value
    output_is_transposed: bool

    @property
    def batch(self) -> Shape:
        return self.queries.shape[:-2]

    @property
    def group(self) -> Dim:
        """How many neighbouring heads share one key and one value."""
        repeats = []
        for view in (self.keys, self.values):
            runs = [run for axis in view.axes[:-2] for run in axis]
            last_real = max((index for index, run in enumerate(runs) if run.stride != 0), default=-1)
            repeats.append(length(runs[last_real + 1 :]))
        return repeats[0] if repeats[0] == repeats[1] else 1


def match_attention(editor: Editor, softmax: ir.Node) -> Attention | None:
    """None where the Softmax has nothing to do with attention; Declined where it is attention that we cannot read."""
    path = _path_to_scores(operand(softmax))
    if path is None:
        return None
    matmul = path[-1].producer()
    assert matmul is not None
    if any(only_reader(value) is None for value in [*path, softmax.outputs[0]]):
        raise Declined("the attention weights are also used elsewhere")
    rank = len(editor.shape(softmax.outputs[0]))
    key_axis = attribute(softmax, "axis", -1) % rank
    if key_axis < rank - 2 or min(len(editor.shape(value)) for value in operands(matmul)) < 2:
        raise Declined("the softmax is not over the keys")

    # Walk from the softmax back to the scores. `swapped` says that the keys are the rows.
    swapped, scale, terms = key_axis == rank - 2, 1.0, []
    for value, source in pairwise(path):
        node = value.producer()
        assert node is not None
        if scaled := scaling(node):
            scale *= scaled[1]
        elif node.op_type == "Add":
            term = next(other for other in operands(node) if other is not source)
            if editor.shape(value) != editor.shape(source):
                raise Declined("a bias has more axes than the scores")
            view = trace(editor, term).view.broadcast(editor.shape(value))
            terms.append((view.swap_last() if swapped else view, scale))
        else:
            swapped ^= _swaps_last_axes(editor, node)

    batch = editor.shape(path[-1])[:-2]
    left, right = (trace(editor, value, scaled=True) for value in operands(matmul))
    rows, columns = _on_batch(left.view, batch), _on_batch(right.view, batch).swap_last()
    values, output, output_is_transposed = _follow_weights(editor, softmax.outputs[0], key_axis == rank - 2)
    if length(run for axis in values.axes[:-2] for run in axis) != length(r for a in rows.axes[:-2] for r in a):
        raise Declined("the values have more heads than the scores")
    return Attention(
        queries=columns if swapped else rows,
        keys=rows if swapped else columns,
        values=values.reshape((*batch, *values.shape[-2:])),
        scale=scale * left.factor * right.factor,
        biases=[(view.reshape((*batch, *view.shape[-2:])), factor) for view, factor in terms],
        output=output,
        output_is_transposed=output_is_transposed,
    )


def _path_to_scores(value: ir.Value, steps: int = MAX_STEPS) -> list[ir.Value] | None:
    """The tensors from `value` back to a product of two computed tensors."""
    if matmul := made_by(value, "MatMul"):
        return [value] if all(constant(known) is None for known in operands(matmul)) else None
    if scaled := scaling(value.producer()):
        sources = [scaled[0]]
    elif node := made_by(value, "Add"):
        sources = operands(node) if len(set(node.inputs)) == 2 else []
    else:
        sources = [operand(node)] if (node := made_by(value, "Transpose", *RESHAPES)) else []
    paths = (_path_to_scores(source, steps - 1) for source in sources if steps)
    return next(([value, *path] for path in paths if path), None)


def _swaps_last_axes(editor: Editor, node: ir.Node) -> bool:
    """Between the two products, the score matrices may be transposed or regrouped, but must stay whole."""
    before, after = editor.shape(operand(node)), editor.shape(node.outputs[0])
    rank = len(before)
    if op_of(node) == "Transpose" and attribute(node, "perm") == [*range(rank - 2), rank - 1, rank - 2]:
        return True
    if op_of(node) in RESHAPES and before[-2:] == after[-2:]:
        return False
    raise Declined(f"a {node.op_type} stands between the scores and the values")


def _follow_weights(editor: Editor, weights: ir.Value, swapped: bool) -> tuple[View, ir.Value, bool]:
    """(V, the output, whether that output is [features, queries])."""
    while (node := only_reader(weights)) and op_of(node) != "MatMul":
        swapped ^= _swaps_last_axes(editor, node)
        weights = node.outputs[0]
    if node is None:
        raise Declined("the attention weights are also used elsewhere")
    other = operand(node, int(not swapped))
    if node.inputs[int(swapped)] is not weights or other is weights or len(editor.shape(other)) < 2:
        raise Declined("the weights are summed over the queries, not the keys")
    values = _on_batch(trace(editor, other).view, editor.shape(node.outputs[0])[:-2])
    return values.swap_last() if swapped else values, node.outputs[0], swapped


def _on_batch(view: View, batch: Shape) -> View:
    return view.broadcast((*batch, *view.shape[-2:]))


def result_view(editor: Editor, attention: Attention, result: View) -> View:
    """`result`, whose elements are in [..., queries, features] order, in the shape of the original output."""
    shape = editor.shape(attention.output)
    if attention.output_is_transposed:
        return result.reshape((*shape[:-2], shape[-1], shape[-2])).swap_last()
    return result.reshape(shape)
