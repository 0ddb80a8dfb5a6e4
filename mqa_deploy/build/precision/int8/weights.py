"""Reading and replacing the constant weights of a convolution."""

import numpy as np
import onnx_ir as ir

from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.nodes import constant, optional


def weights_of(conv: ir.Node) -> tuple[np.ndarray, np.ndarray]:
    """The weight [outputs, inputs of a group, height, width], and the bias, which is zero if there is none."""
    weight, bias = constant(conv.inputs[1]), constant(optional(conv, 2))
    assert weight is not None
    return weight, np.zeros(len(weight), np.float32) if bias is None else bias


def set_weights(editor: Editor, conv: ir.Node, weight: np.ndarray, bias: np.ndarray) -> None:
    conv.resize_inputs(3)
    conv.replace_input_with(1, editor.const(weight, np.float32))
    conv.replace_input_with(2, editor.const(bias, np.float32))
