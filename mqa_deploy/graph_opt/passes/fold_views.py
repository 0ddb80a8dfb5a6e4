"""Collapse each chain of Reshape, Transpose, Slice, Pad and the like to the least movement that gives its result.

Before: Reshape -> Transpose -> Reshape -> Reshape -> Transpose -> Slice
After:  at most one reordering and one cut; often nothing, as when a partition meets its own reverse
"""

from contextlib import suppress

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.feature_maps import (
    TO_NCHW,
    TO_NHWC,
    feeds_convolutions,
    feeds_matmul,
    is_feature_map,
)
from mqa_deploy.graph_opt.analysis.view_chains import extend, is_view_of, trace, whole
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.nodes import RESHAPES, VIEW_OPS, Declined, attribute, made_by, only_reader, op_of, operand
from mqa_deploy.graph_opt.realise import realise


def _rewrite(editor: Editor, node: ir.Node) -> bool:
    value = node.outputs[0]
    if len(node.outputs) > 1 or editor.shapes[value].content is not None or _chain_goes_on(editor, node):
        return False
    view, before, _ = trace(editor, value, shared=False)
    if made_by(view.source, *VIEW_OPS) and only_reader(view.source) and len(before) < 2:
        extend(editor, trace(editor, operand(node), shared=False).view, value)  # raises the reason why they stay apart
    if not before:
        return False
    result = realise(editor, view, value)
    after: list[ir.Node] = []
    end = result
    while end is not view.source and (made := end.producer()):
        after.insert(0, made)
        end = operand(made)
    if _cost(editor, after, value) >= _cost(editor, before, value):
        return False
    editor.replace(value, result)
    if last := made_by(result, *VIEW_OPS):  # what is left may now join the chain before it
        with suppress(Declined):
            _rewrite(editor, last)
    return True


def _chain_goes_on(editor: Editor, node: ir.Node) -> bool:
    """Whether a later node will fold this one along with itself."""
    value = node.outputs[0]
    readers = value.consumers()
    if len(readers) != 1 or not is_view_of(readers[0], value) or len(readers[0].outputs) > 1:
        return False
    return node in trace(editor, readers[0].outputs[0], shared=False).nodes


def _cost(editor: Editor, nodes: list[ir.Node], result: ir.Value) -> tuple[float, int]:
    """Passes over the data, roughly, and then the node count, of a chain whose readers are those of `result`."""
    cost = 0.0
    in_backend_order = not nodes or not is_feature_map(editor, operand(nodes[0]))
    for node in nodes:
        if op_of(node) != "Transpose":
            cost += op_of(node) not in RESHAPES
            continue
        rank = len(editor.shape(operand(node)))
        perm = tuple(attribute(node, "perm") or range(rank)[::-1])
        view, is_last = whole(editor, operand(node)).transpose(perm), node is nodes[-1]
        if not view.is_reordered:
            continue
        if perm == TO_NHWC and not in_backend_order:
            cost, in_backend_order = cost + 0.25, True
        elif (is_last and perm == TO_NCHW and feeds_convolutions(editor, result)) or (
            is_last and perm == (*range(rank - 2), rank - 1, rank - 2) and feeds_matmul(result)
        ):
            cost += 0.25
        else:  # whole rows are copied much faster than single numbers
            cost += 1 if in_backend_order and view.runs[-1].stride == 1 else 2
    return cost, len(nodes)


PASS = Pass("fold views", VIEW_OPS, _rewrite)
