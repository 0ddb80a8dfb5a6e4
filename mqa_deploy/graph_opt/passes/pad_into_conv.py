"""Let a convolution do its own zero padding.

Before: Conv(Pad(x))
After:  Conv(x, pads=...)

The padding stays ahead of the weights and the bias, so padded tokens still carry the bias.
"""

from dataclasses import replace

import onnx_ir as ir

from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.layers import Projection
from mqa_deploy.graph_opt.nodes import Declined, made_by, operand
from mqa_deploy.graph_opt.tracing import apply, whole


def _rewrite(editor: Editor, node: ir.Node) -> bool:
    conv = Projection.at(node)
    pad = conv and made_by(conv.input, "Pad")
    if not conv or not pad:
        return False
    apply(editor, whole(editor, operand(pad)), conv.input)  # declines anything but zero padding
    pads = list(conv.geometry.get("pads", [0] * 4))
    for axis, before, after in editor.shapes.call(pad).pads():
        if not isinstance(before, int) or not isinstance(after, int):
            raise Declined("the padding varies with the input size")
        if "auto_pad" in conv.geometry or (axis < 2 and before + after):
            raise Declined("the convolution cannot pad this way")
        if axis >= 2:
            pads[axis - 2] += before
            pads[axis] += after
    editor.replace(conv.output, replace(conv, geometry={**conv.geometry, "pads": pads}).apply(editor, operand(pad)))
    return True


PASS = Pass("pad into conv", {"Conv"}, _rewrite)
