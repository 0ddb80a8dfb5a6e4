"""Which attention blocks a graph holds, and whether they are in folded form."""

import onnx
import onnx_ir as ir

from mqa_deploy.checking.tensors import layer_of
from mqa_deploy.core.build_record import AttentionBlock
from mqa_deploy.graph_opt.analysis.attention import Attention, match_attention
from mqa_deploy.graph_opt.analysis.dims import magnitude, product
from mqa_deploy.graph_opt.analysis.shape_rules import Unknown
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.nodes import Declined, made_by, only_reader, op_of, operand
from mqa_deploy.graph_opt.passes import einsum, shape_arithmetic


def attention_blocks(model: onnx.ModelProto) -> list[AttentionBlock]:
    """One row for each: where it is, its kind, its keys, head width and bias, and its state."""
    editor, rows = Editor(ir.from_proto(model)), []
    for step in (shape_arithmetic.PASS, einsum.PASS):
        editor.run(step)
    for node in [node for node in editor.graph if op_of(node) == "Softmax"]:
        layer = layer_of(node.name or "Softmax")
        try:
            if attention := match_attention(editor, node):
                rows.append(_describe(editor, attention, node, layer))
        except (Declined, Unknown) as reason:
            rows.append(AttentionBlock(layer, state=f"left alone: {str(reason) or 'a shape is not known'}"))
    return rows


def _describe(editor: Editor, attention: Attention, softmax: ir.Node, layer: str) -> AttentionBlock:
    (queries, width), keys = attention.queries.shape[-2:], attention.keys.shape[-2]
    images = editor.shape(editor.graph.inputs[0])[0]
    # Global attention has one set of keys for each image and head; windows multiply them by a map's size.
    sets = product(attention.batch[:-1] or attention.batch)
    scope = "global" if sets == images or not isinstance(keys, int) else "window"
    shares_keys = attention.group != 1 or queries != keys
    scores = made_by(operand(softmax), "MatMul") or made_by(
        operand(made_by(operand(softmax), "Add") or softmax), "MatMul"
    )
    is_folded = (
        scores is not None
        and op_of(only_reader(softmax.outputs[0])) == "MatMul"
        and len(attention.batch) == 2
        and (attention.group == 1 or bool(attention.biases) or attention.batch[0] == 1)
        and (attention.scale == 1 or made_by(operand(scores), "Mul") is not None)
    )
    return AttentionBlock(
        layer,
        kind=f"{scope}, {'multi-query' if shares_keys else 'multi-head'}",
        keys=keys if isinstance(keys, int) else "all",
        width=width if isinstance(width, int) else "?",
        bias="yes" if attention.biases else "no",
        state="folded" if is_folded else "not folded",
    )


def gflops(model: onnx.ModelProto, input_shape: tuple[int, ...]) -> float:
    """Of the convolutions and matrix products, with a multiply-add counted as two."""
    fixed = ir.from_proto(model)
    fixed.graph.inputs[0].shape = ir.Shape(input_shape)
    editor, total = Editor(fixed), 0.0
    for node in [node for node in editor.graph if op_of(node) in ("Conv", "Gemm", "MatMul")]:
        depth = editor.shape(operand(node, 1))[1:] if op_of(node) == "Conv" else editor.shape(operand(node))[-1:]
        total += 2 * magnitude(product((*editor.shape(node.outputs[0]), *depth)))
    return total / 1e9
