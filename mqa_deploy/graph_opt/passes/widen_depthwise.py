"""Pass Q and K unchanged through V's depthwise convolution, so that one projection can make all three.

Before: Concat(Conv(x, Wqk), Depthwise(Conv(x, Wv)))
After:  Depthwise'(Concat(Conv(x, Wqk), Conv(x, Wv))), whose kernel is the identity on Q's and K's channels

Preconditions:
- The Concat is along the channels, and is the only reader of the depthwise convolution, which is its last part.
- The other parts and the depthwise convolution's input are projections of one tensor.
- The depthwise kernel has odd sides, centred padding, and no stride or dilation.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.feature_maps import joins_channels
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.layers.projection import Projection, bias_of
from mqa_deploy.graph_opt.nodes import Declined, attribute, constant, made_by, only_reader, operand, operands


class DepthwiseLast(NamedTuple):
    output: ir.Value
    others: list[Projection]
    """The projections that make the parts before the depthwise one."""
    depthwise: ir.Node
    weight: np.ndarray
    bias: np.ndarray


def match(editor: Editor, node: ir.Node) -> DepthwiseLast | None:
    *other_parts, last = operands(node)
    depthwise = made_by(last, "Conv")
    if depthwise is None or not other_parts or not joins_channels(node):
        return None
    weight = constant(depthwise.inputs[1])
    if weight is None or weight.ndim != 4 or attribute(depthwise, "group", 1) != len(weight):
        return None
    siblings = _projections_of_one_tensor([*other_parts, operand(depthwise)])
    if siblings is None:
        return None
    bias = bias_of(depthwise, weight)
    if bias is None or not _can_hold_an_identity(depthwise, weight):
        raise Declined("the depthwise kernel has no centre tap that leaves a map as it is")
    if only_reader(last) is None:
        raise Declined("the depthwise result is needed elsewhere anyway")
    return DepthwiseLast(node.outputs[0], siblings[:-1], depthwise, weight, bias)


def _projections_of_one_tensor(values: list[ir.Value]) -> list[Projection] | None:
    projections = [projection for value in values if (projection := Projection.before(value))]
    if len(projections) < len(values) or len({projection.input for projection in projections}) > 1:
        return None
    return projections


def _can_hold_an_identity(depthwise: ir.Node, weight: np.ndarray) -> bool:
    _, inputs_per_group, height, width = weight.shape
    has_centre = height % 2 == 1 and width % 2 == 1
    is_centred = attribute(depthwise, "pads") == [height // 2, width // 2, height // 2, width // 2]
    is_dense = all(attribute(depthwise, name, [1, 1]) == [1, 1] for name in ("strides", "dilations"))
    return inputs_per_group == 1 and has_centre and is_centred and is_dense


def rewrite(editor: Editor, found: DepthwiseLast) -> None:
    channels, _, height, width = found.weight.shape
    extra_channels = sum(projection.out_channels for projection in found.others)
    identity = np.zeros((extra_channels, 1, height, width), found.weight.dtype)
    identity[:, 0, height // 2, width // 2] = 1
    parts = [projection.output for projection in found.others]
    widened = editor.op(
        "Conv",
        editor.concat([*parts, operand(found.depthwise)], 1),
        editor.const(np.concatenate([identity, found.weight])),
        editor.const(np.pad(found.bias, (extra_channels, 0))),
        **{**found.depthwise.attributes, "group": extra_channels + channels},
    )
    editor.replace(found.output, widened)


PASS = Pass("widen depthwise", {"Concat"}, match, rewrite)
