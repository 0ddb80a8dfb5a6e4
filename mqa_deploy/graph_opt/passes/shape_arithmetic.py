"""Compute every size once, from the input's shape.

Before: Shape -> Gather -> Mod -> Concat ... hanging off feature maps all through the network
After:  a constant where the size is fixed; otherwise a few integer nodes on Shape(input), with no Mod

Feature maps lose their Shape readers, which would otherwise block the other passes.

Preconditions:
- The analysis knows the numbers in the tensor.
- If they vary, they are integers, a node that works on data reads them, and they are not in the final form already.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.contents import is_fixed
from mqa_deploy.graph_opt.analysis.dims import ARITHMETIC, at_most
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.nodes import VIEW_OPS, Declined, op_of, operand, operands


class KnownSizes(NamedTuple):
    value: ir.Value
    dtype: ir.DataType
    content: np.ndarray
    reshapes: list[ir.Node]
    """The Reshapes of known shapes whose target this varying tensor is. A constant target may do for them."""


def match(editor: Editor, node: ir.Node) -> KnownSizes | None:
    value = node.outputs[0]
    dtype, shape, content = editor.shapes[value]
    if content is None and op_of(node) == "Shape":
        raise Declined("the shape is not known")
    if content is None or dtype is None or shape is None:
        return None
    if is_fixed(content):
        return KnownSizes(value, dtype, content, reshapes=[])
    # Only the last step of a calculation is rewritten. The steps before it are then left unused.
    data_readers = [reader for reader in value.consumers() if editor.shapes[reader.outputs[0]].content is None]
    if not data_readers or not dtype.is_integer() or _is_in_final_form(editor, value):
        return None
    reshapes = [reader for reader in data_readers if _is_known_reshape_to(editor, reader, value)]
    return KnownSizes(value, dtype, content, reshapes)


def _is_known_reshape_to(editor: Editor, node: ir.Node, target: ir.Value) -> bool:
    if op_of(node) != "Reshape" or node.inputs[1] is not target:
        return False
    return all(editor.shapes[value].shape for value in (operand(node), node.outputs[0]))


def _is_in_final_form(editor: Editor, value: ir.Value) -> bool:
    """Whether its calculation reads no feature map's shape, uses no Mod and divides no negative size."""
    pending = [value]
    seen = {value}
    while pending:
        node = pending.pop().producer()
        if node is None:
            continue
        if op_of(node) == "Shape":
            if not operand(node).is_graph_input():
                return False
            continue
        if op_of(node) == "Mod" or _may_divide_a_negative(editor, node):
            return False
        pending += [source for source in operands(node) if source not in seen]
        seen.update(operands(node))
    return True


def _may_divide_a_negative(editor: Editor, node: ir.Node) -> bool:
    if op_of(node) != "Div":
        return False
    dividends = editor.shapes[operand(node)].content
    return dividends is not None and not all(at_most(0, size) for size in dividends.flat)


def rewrite(editor: Editor, found: KnownSizes) -> None:
    value, dtype, content, reshapes = found
    if is_fixed(content):
        editor.replace(value, editor.const(content, dtype.numpy()))
        return
    for reshape in reshapes:
        result = reshape.outputs[0]
        editor.replace(result, editor.reshape(operand(reshape), editor.shape(result)))
    if not value.uses() and not value.is_graph_output():  # The Reshapes were its only readers.
        return
    sizes = editor.reshape(editor.sizes(content.ravel().tolist()), editor.shape(value))
    if dtype != ir.DataType.INT64:
        sizes = editor.op("Cast", sizes, to=int(dtype))
    editor.replace(value, sizes)


PASS = Pass("shape arithmetic", {*ARITHMETIC, *VIEW_OPS, "Shape", "Concat", "Mod", "ConstantOfShape"}, match, rewrite)
