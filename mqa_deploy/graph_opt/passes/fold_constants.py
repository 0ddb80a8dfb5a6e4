"""Evaluate the nodes that other passes left on constants, such as a reshaped mask added to a bias table.

Before: Add(Reshape(mask), table)
After:  one constant
"""

import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from mqa_deploy.graph_opt.analysis.dims import at_most, product
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.nodes import POINTWISE, VIEW_OPS, Declined, constant, operands

MAX_ELEMENTS = 1 << 24


def _rewrite(editor: Editor, node: ir.Node) -> bool:
    feeds = {value.name or "": constant(value) for value in operands(node)}
    if any(array is None for array in feeds.values()):
        return False
    if not at_most(product(editor.shape(node.outputs[0])), MAX_ELEMENTS):
        raise Declined("the result would be too large to store")
    evaluator = ReferenceEvaluator(ir.serde.serialize_node(node), opsets=dict(editor.graph.opset_imports))
    for value, array in zip(tuple(node.outputs), evaluator.run(None, feeds), strict=True):
        editor.replace(value, editor.const(array))
    return True


PASS = Pass("fold constants", POINTWISE | VIEW_OPS | {"Concat"}, _rewrite)
