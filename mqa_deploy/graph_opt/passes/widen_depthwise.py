"""Pass Q and K unchanged through V's depthwise convolution, so that one projection can make all three.

Before: Concat(Conv(x, Wqk), Depthwise(Conv(x, Wv)))
After:  Depthwise'(Concat(Conv(x, Wqk), Conv(x, Wv))), whose kernel is the identity on Q's and K's channels
"""

import numpy as np
import onnx_ir as ir

from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.layers.projection import Projection
from mqa_deploy.graph_opt.nodes import Declined, attribute, constant, made_by, only_reader, operand, operands, optional


def _rewrite(editor: Editor, node: ir.Node) -> bool:
    *plain, last = operands(node)
    depthwise = made_by(last, "Conv")
    weight = constant(depthwise.inputs[1]) if depthwise else None
    if depthwise is None or weight is None or weight.ndim != 4 or attribute(depthwise, "group", 1) != len(weight):
        return False
    siblings = [Projection.before(value) for value in (*plain, operand(depthwise))]
    if (
        not plain
        or attribute(node, "axis") % 4 != 1
        or len({one and one.input for one in siblings}) > 1
        or not siblings[0]
    ):
        return False
    channels, inputs, height, width = weight.shape
    bias = np.zeros(channels, weight.dtype) if optional(depthwise, 2) is None else constant(depthwise.inputs[2])
    centred = attribute(depthwise, "pads") == [height // 2, width // 2] * 2 and height % 2 == width % 2 == 1
    dense = attribute(depthwise, "strides", [1, 1]) == attribute(depthwise, "dilations", [1, 1]) == [1, 1]
    if inputs != 1 or bias is None or not centred or not dense:
        raise Declined("the depthwise kernel has no centre tap that leaves a map as it is")
    if only_reader(last) is None:
        raise Declined("the depthwise result is needed elsewhere anyway")
    extra = sum(len(one.bias) for one in siblings[:-1] if one)
    identity = np.zeros((extra, 1, height, width), weight.dtype)
    identity[:, 0, height // 2, width // 2] = 1
    widened = editor.op(
        "Conv",
        editor.concat([*plain, operand(depthwise)], 1),
        editor.const(np.concatenate([identity, weight])),
        editor.const(np.pad(bias, (extra, 0))),
        **{**depthwise.attributes, "group": extra + channels},
    )
    editor.replace(node.outputs[0], widened)
    return True


PASS = Pass("widen depthwise", {"Concat"}, _rewrite)
