"""Run the last 1x1 convolutions of a level's box and class branches as one.

Before: boxes = Conv(a, Wa); logits = Conv(b, Wb)
After:  boxes, logits = Split(Conv(Concat(a, b), blockdiag(Wa, Wb)))

On TensorRT the Concat is written in place, and the Split joins the kernel that gathers the outputs.

Preconditions:
- Both are 1x1 convolutions on maps of the same size, and each is the only reader of another convolution's result.
- Their results are only rearranged, concatenated and decoded, and reach no further layer.
- The joined weight is at most MAX_GROWTH times as large as the two together.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.view_chains import leaves, trace, whole
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.layers.activation import Activation
from mqa_deploy.graph_opt.layers.projection import Projection
from mqa_deploy.graph_opt.nodes import POINTWISE, VIEW_OPS, Declined, made_by, only_reader, op_of
from mqa_deploy.graph_opt.realise import replace_with_views

# Past this, the zeros cost more arithmetic than the saved kernel is worth.
MAX_GROWTH = 2.0
DECODING_OPS = VIEW_OPS | POINTWISE | {"Concat", "Cast"}


class HeadPair(NamedTuple):
    first: Projection
    second: Projection


def match(editor: Editor, node: ir.Node) -> HeadPair | None:
    first = _head_conv(node)
    if first is None:
        return None
    second = _partner(editor, first)
    if second is None:
        return None
    joined_size = (first.out_channels + second.out_channels) * (first.in_channels + second.in_channels)
    if joined_size > MAX_GROWTH * (first.weight.size + second.weight.size):
        raise Declined("the joined weights would be mostly zeros")
    return HeadPair(first, second)


def _partner(editor: Editor, first: Projection) -> Projection | None:
    """Another head convolution on a map of the same size."""
    batch, _, *sides = editor.shape(first.output)
    for node in editor.graph:
        other = _head_conv(node)
        if other is None or other.output is first.output:
            continue
        if editor.shapes[other.output].shape == (batch, other.out_channels, *sides):
            return other
    return None


def _head_conv(node: ir.Node) -> Projection | None:
    conv = Projection.at(node)
    if conv is None or not conv.is_conv or not conv.is_per_token or only_reader(conv.input) is None:
        return None
    if not made_by(Activation.before(conv.input).input, "Conv"):
        return None
    is_gathered = all(leaf is not conv.output and op_of(only_reader(leaf)) == "Concat" for leaf in leaves(conv.output))
    return conv if is_gathered and not _reaches_a_layer(conv.output) else None


def _reaches_a_layer(value: ir.Value) -> bool:
    pending = [value]
    seen = set()
    while pending:
        for node in pending.pop().consumers():
            if op_of(node) not in DECODING_OPS:
                return True
            if node not in seen:
                seen.add(node)
                pending += node.outputs
    return False


def rewrite(editor: Editor, found: HeadPair) -> None:
    first, second = found
    joined_input = editor.concat([first.input, second.input], 1)
    output = whole(editor, _block_diagonal(first, second).apply(editor, joined_input))
    halves = {
        first.output: output.slice(1, 0, first.out_channels),
        second.output: output.slice(1, first.out_channels, second.out_channels),
    }
    views = {}
    for old_output, half in halves.items():
        for leaf in leaves(old_output):
            views[leaf] = trace(editor, leaf).view.over(half)
    replace_with_views(editor, views)


def _block_diagonal(first: Projection, second: Projection) -> Projection:
    rows = first.out_channels
    columns = first.in_channels
    weight = np.zeros((rows + second.out_channels, columns + second.in_channels, 1, 1), np.float32)
    weight[:rows, :columns] = first.weight
    weight[rows:, columns:] = second.weight
    return replace(first, weight=weight, bias=np.concatenate([first.bias, second.bias]))


PASS = Pass("pair head convs", {"Conv"}, match, rewrite)
