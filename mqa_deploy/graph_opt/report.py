"""Which attention blocks a graph holds, and whether each is in the form that the passes give it."""

import onnx
import onnx_ir as ir

from mqa_deploy.checking.tensors import layer_of
from mqa_deploy.core.build_record import AttentionBlock
from mqa_deploy.graph_opt.analysis.attention import Attention, match_attention
from mqa_deploy.graph_opt.analysis.dims import product
from mqa_deploy.graph_opt.analysis.shape_rules import Unknown
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.nodes import Declined, made_by, only_reader, op_of, operand
from mqa_deploy.graph_opt.passes import einsum, shape_arithmetic


def attention_blocks(model: onnx.ModelProto) -> list[AttentionBlock]:
    """Describe each attention: where it is, its kind, its keys, head width and bias, and its state."""
    editor = Editor(ir.from_proto(model))
    editor.run(shape_arithmetic.PASS)
    editor.run(einsum.PASS)
    blocks = []
    for node in editor.graph:
        if op_of(node) != "Softmax":
            continue
        layer = layer_of(node.name or "Softmax")
        try:
            if attention := match_attention(editor, node):
                blocks.append(_describe(editor, attention, node, layer))
        except (Declined, Unknown) as reason:
            blocks.append(AttentionBlock(layer, state=f"left alone: {reason}"))
    return blocks


def _describe(editor: Editor, attention: Attention, softmax: ir.Node, layer: str) -> AttentionBlock:
    query_count, width = attention.queries.shape[-2:]
    key_count = attention.keys.shape[-2]
    # Once heads that share their keys have become rows of one head, there are more queries than keys.
    shares_keys = attention.heads_per_key != 1 or query_count != key_count
    scope = "global" if _is_global(editor, attention) else "window"
    heads = "multi-query" if shares_keys else "multi-head"
    return AttentionBlock(
        layer,
        kind=f"{scope}, {heads}",
        keys=key_count if isinstance(key_count, int) else "all",
        width=width if isinstance(width, int) else "?",
        bias="yes" if attention.biases else "no",
        state="folded" if _is_folded(attention, softmax) else "not folded",
    )


def _is_global(editor: Editor, attention: Attention) -> bool:
    """Global attention has one group of tokens for each image. Window attention has many, of a fixed size."""
    images = editor.shape(editor.graph.inputs[0])[0]
    has_head_axis = len(attention.batch) > 1
    groups = product(attention.batch[:-1] if has_head_axis else attention.batch)
    return groups == images or not isinstance(attention.keys.shape[-2], int)


def _is_folded(attention: Attention, softmax: ir.Node) -> bool:
    """Whether it is MatMul, an optional Add, Softmax and MatMul on 4-D tensors, as the backends fuse it."""
    scores = operand(softmax)
    if add_bias := made_by(scores, "Add"):
        scores = operand(add_bias)
    first_product = made_by(scores, "MatMul")
    if first_product is None or op_of(only_reader(softmax.outputs[0])) != "MatMul" or len(attention.batch) != 2:
        return False
    # lower_attention has its reasons to keep heads apart where there is a bias or only one group.
    may_repeat_keys = bool(attention.biases) or attention.batch[0] == 1
    if attention.heads_per_key != 1 and not may_repeat_keys:
        return False
    return attention.scale == 1 or made_by(operand(first_product), "Mul") is not None
