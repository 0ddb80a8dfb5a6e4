"""Telling feature maps from other tensors.

ONNX writes a feature map as NCHW, but the backends keep it channels-last (NHWC) in memory. What a transpose really
costs therefore depends on whether convolutions made its input or read its output.
"""

import onnx_ir as ir

from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.nodes import POINTWISE, attribute, only_reader, op_of, operands

TO_NHWC = (0, 2, 3, 1)
TO_NCHW = (0, 3, 1, 2)
SPATIAL_OPS = frozenset({"Conv", "ConvTranspose", "MaxPool", "AveragePool", "Resize", "BatchNormalization"})
KEEPS_LAYOUT = POINTWISE | {"Concat", "Pad", "Slice", "Split"}


def is_feature_map(editor: Editor, value: ir.Value, depth: int = 8) -> bool:
    """Whether a tensor is an NCHW map that comes from a convolution or the like, at most `depth` nodes back."""
    node = value.producer()
    if node is None or depth == 0 or len(editor.shapes[value].shape or ()) != 4:
        return False
    if op_of(node) in KEEPS_LAYOUT:
        return any(is_feature_map(editor, source, depth - 1) for source in operands(node))
    return op_of(node) in SPATIAL_OPS


def feeds_convolutions(editor: Editor, value: ir.Value, depth: int = 3) -> bool:
    """Whether a tensor reaches a convolution or the like, or joins a feature map, within `depth` nodes."""
    if depth == 0:
        return False
    for node in value.consumers():
        if op_of(node) in SPATIAL_OPS:
            return True
        if op_of(node) in KEEPS_LAYOUT:
            result = node.outputs[0]
            if is_feature_map(editor, result) or feeds_convolutions(editor, result, depth - 1):
                return True
    return False


def feeds_matmul(value: ir.Value) -> bool:
    return op_of(only_reader(value)) == "MatMul"


def joins_channels(node: ir.Node) -> bool:
    """Whether a node that reads NCHW maps is a Concat along their channels."""
    return op_of(node) == "Concat" and attribute(node, "axis") % 4 == 1
