"""Join pooled maps with one copy.

Before: Concat(x, MaxPool(x), MaxPool(MaxPool(x)), ...)
After:  the same Concat on [batch, channels, pixels], reshaped back

TensorRT has a feature map's producers write straight into a Concat. Its pooling kernel cannot, so each part would get
a copying kernel of its own.
"""

import onnx_ir as ir

from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.nodes import Declined, attribute, made_by, operands


def _rewrite(editor: Editor, node: ir.Node) -> bool:
    parts = operands(node)
    if sum(bool(made_by(part, "MaxPool", "AveragePool")) for part in parts) < 2:
        return False
    shape = editor.shape(node.outputs[0])
    if len(shape) != 4 or attribute(node, "axis") % 4 != 1:
        raise Declined("the maps are not joined on their channels")
    flat = [editor.reshape(part, (*editor.shape(part)[:2], shape[2] * shape[3])) for part in parts]
    editor.replace(node.outputs[0], editor.reshape(editor.concat(flat, 1), shape))
    return True


PASS = Pass("concat pools", {"Concat"}, _rewrite)
