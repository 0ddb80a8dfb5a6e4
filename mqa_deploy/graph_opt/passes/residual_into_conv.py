"""Fold a residual addition into the convolution that reads both of its ends.

Before: Conv(Concat(b, b + f), [Wb, Wm])
After:  Conv(Concat(b, f), [Wb + Wm, Wm])
"""

import onnx_ir as ir

from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.layers.projection import InputPart, Projection
from mqa_deploy.graph_opt.nodes import Declined, made_by, only_reader, operands


def _rewrite(editor: Editor, node: ir.Node) -> bool:
    conv = Projection.at(node)
    parts = conv.input_parts(editor) if conv else []
    values = [value for value, _ in parts]
    for index, (total, weight) in enumerate(parts):
        add = made_by(total, "Add")
        skip = next((value for value in operands(add) if value in values), None) if add else None
        if conv is None or add is None or skip is None:
            continue
        if only_reader(total) is None or only_reader(conv.input) is None:
            raise Declined("the sum is needed elsewhere anyway")
        branch = operands(add)[add.inputs[0] is skip]
        if not editor.shape(branch) == editor.shape(skip) == editor.shape(total):
            raise Declined("the addition broadcasts")
        parts[index] = InputPart(branch, weight)
        parts[values.index(skip)] = InputPart(skip, parts[values.index(skip)][1] + weight)
        editor.replace(conv.output, conv.apply_to_parts(editor, parts))
        return True
    return False


PASS = Pass("residual into conv", {"Conv"}, _rewrite)
