"""Counting a graph's arithmetic."""

import onnx
import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.dims import Shape, magnitude, product
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.nodes import op_of, operand


def gflops(model: onnx.ModelProto, input_shape: tuple[int, ...]) -> float:
    """Billions of operations in the convolutions and matrix products. A multiply-add counts as two."""
    fixed = ir.from_proto(model)
    fixed.graph.inputs[0].shape = ir.Shape(input_shape)
    editor = Editor(fixed)
    multiply_adds = 0.0
    for node in editor.graph:
        if op_of(node) in ("Conv", "Gemm", "MatMul"):
            multiply_adds += magnitude(product((*editor.shape(node.outputs[0]), *_summed_axes(editor, node))))
    return 2 * multiply_adds / 1e9


def _summed_axes(editor: Editor, node: ir.Node) -> Shape:
    """The sizes of the axes that are summed to make one element of the output."""
    if op_of(node) == "Conv":
        return editor.shape(operand(node, 1))[1:]
    return editor.shape(operand(node))[-1:]
