"""Compute every size once, from the input's shape.

Before: Shape -> Gather -> Mod -> Concat ... hanging off feature maps all through the network.
After:  a constant where the size is fixed; otherwise a few integer nodes on Shape(input), with no Mod.

Feature maps lose their Shape readers, which would otherwise block the other passes.
"""

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.contents import is_fixed
from mqa_deploy.graph_opt.analysis.dims import ARITHMETIC, Sym, at_most
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.nodes import VIEW_OPS, Declined, constant, op_of, operand, operands


def _rewrite(editor: Editor, node: ir.Node) -> bool:
    value = node.outputs[0]
    dtype, shape, content = editor.shapes[value]
    if content is None and op_of(node) == "Shape":
        raise Declined("the shape is not known")
    if content is None or dtype is None or shape is None:
        return False
    if is_fixed(content):
        editor.replace(value, editor.const(content, dtype.numpy()))
        return True
    users = [reader for reader in value.consumers() if editor.shapes[reader.outputs[0]].content is None]
    if not users or not dtype.is_integer() or _is_in_final_form(editor, value):
        return False
    for reshape in [user for user in users if op_of(user) == "Reshape" and user.inputs[1] is value]:
        if (target := editor.shapes[reshape.outputs[0]].shape) and editor.shapes[operand(reshape)].shape:
            editor.replace(reshape.outputs[0], editor.reshape(operand(reshape), target))
    if node.graph is not None:
        items: list[int | Sym] = content.ravel().tolist()
        sizes = editor.reshape(editor.sizes(items), shape)
        editor.replace(value, sizes if dtype == ir.DataType.INT64 else editor.op("Cast", sizes, to=int(dtype)))
    return True


def _is_in_final_form(editor: Editor, value: ir.Value) -> bool:
    """Whether it reads no feature map's shape, uses no Mod and divides no negative size."""
    pending, seen = [value], {value}
    while pending:
        node = pending.pop().producer()
        if node is None:
            continue
        if op_of(node) == "Mod" or (op_of(node) == "Shape" and not operand(node).is_graph_input()):
            return False
        dividend = editor.shapes[operand(node)].content if op_of(node) == "Div" else None
        if dividend is not None and not all(at_most(0, size) for size in dividend.flat):
            return False
        if op_of(node) != "Shape":
            pending += [known for known in operands(node) if known not in seen and constant(known) is None]
            seen.update(operands(node))
    return True


PASS = Pass("shape arithmetic", {*ARITHMETIC, *VIEW_OPS, "Shape", "Concat", "Mod", "ConstantOfShape"}, _rewrite)
