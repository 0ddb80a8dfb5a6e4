"""Run the last 1x1 convolutions of a level's box and class branches as one.

Before: boxes = Conv(a, Wa); logits = Conv(b, Wb)
After:  boxes, logits = Split(Conv(Concat(a, b), blockdiag(Wa, Wb)))

On TensorRT the Concat is written in place, and the Split joins the kernel that gathers the outputs.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.view_chains import leaves, trace, whole
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.layers.activation import Activation
from mqa_deploy.graph_opt.layers.projection import Projection
from mqa_deploy.graph_opt.nodes import POINTWISE, VIEW_OPS, Declined, made_by, only_reader, op_of
from mqa_deploy.graph_opt.realise import realise

# Past this, the zeros cost more arithmetic than the saved kernel is worth.
MAX_WASTE = 2.0


def _rewrite(editor: Editor, node: ir.Node) -> bool:
    first = _head_conv(node)
    if first is None:
        return False
    batch, _, *sides = editor.shape(first.output)
    others = (conv for other in editor.graph if other is not node and (conv := _head_conv(other)))
    second = next(
        (conv for conv in others if editor.shapes[conv.output].shape == (batch, len(conv.bias), *sides)), None
    )
    if second is None:
        return False
    rows, columns = first.weight.shape[:2]
    weight = np.zeros((rows + len(second.bias), columns + second.weight.shape[1], 1, 1), np.float32)
    if weight.size > MAX_WASTE * (first.weight.size + second.weight.size):
        raise Declined("the joined weights would be mostly zeros")
    weight[:rows, :columns], weight[rows:, columns:] = first.weight, second.weight
    paired = replace(first, weight=weight, bias=np.concatenate([first.bias, second.bias]))
    output = whole(editor, paired.apply(editor, editor.concat([first.input, second.input], 1)))
    parts = {first.output: output.slice(1, 0, rows), second.output: output.slice(1, rows, len(second.bias))}
    results = {
        leaf: realise(editor, trace(editor, leaf).view.over(part), leaf)
        for old, part in parts.items()
        for leaf in leaves(old)
    }
    for leaf, result in results.items():
        editor.replace(leaf, result)
    return True


def _head_conv(node: ir.Node) -> Projection | None:
    """A 1x1 convolution that alone reads another's output, and whose result is only gathered and decoded."""
    conv = Projection.at(node) if op_of(node) == "Conv" else None
    if conv is None or not conv.is_per_token or only_reader(conv.input) is None:
        return None
    if not made_by(Activation.before(conv.input).input, "Conv") or not made_by(conv.input, "Conv", *POINTWISE):
        return None
    gathered = all(leaf is not conv.output and op_of(only_reader(leaf)) == "Concat" for leaf in leaves(conv.output))
    return conv if gathered and not _reaches_a_layer(conv.output) else None


def _reaches_a_layer(value: ir.Value) -> bool:
    pending, seen = [value], set()
    while pending:
        for node in pending.pop().consumers():
            if op_of(node) not in VIEW_OPS | POINTWISE | {"Concat", "Cast"}:
                return True
            if node not in seen:
                seen.add(node)
                pending += node.outputs
    return False


PASS = Pass("pair head convs", {"Conv"}, _rewrite)
