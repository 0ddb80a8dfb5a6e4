"""Evaluate the nodes that other passes left on constants, such as a reshaped mask added to a bias table.

Before: Add(Reshape(mask), table)
After:  one constant

Preconditions:
- Every input of the node is a constant.
- The result has at most MAX_ELEMENTS elements.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from mqa_deploy.graph_opt.analysis.dims import at_most, product
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.nodes import POINTWISE, VIEW_OPS, Declined, constant, operands

MAX_ELEMENTS = 1 << 24


class ConstantNode(NamedTuple):
    node: ir.Node
    inputs: dict[str, np.ndarray]


def match(editor: Editor, node: ir.Node) -> ConstantNode | None:
    inputs = {}
    for value in operands(node):
        array = constant(value)
        if array is None:
            return None
        inputs[value.name or ""] = array
    if not at_most(product(editor.shape(node.outputs[0])), MAX_ELEMENTS):
        raise Declined("the result would be too large to store")
    return ConstantNode(node, inputs)


def rewrite(editor: Editor, found: ConstantNode) -> None:
    evaluator = ReferenceEvaluator(ir.serde.serialize_node(found.node), opsets=dict(editor.graph.opset_imports))
    for value, array in zip(tuple(found.node.outputs), evaluator.run(None, found.inputs), strict=True):
        editor.replace(value, editor.const(array))


PASS = Pass("fold constants", POINTWISE | VIEW_OPS | {"Concat"}, match, rewrite)
