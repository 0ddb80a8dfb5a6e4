"""Let convolutions read a whole tensor in place of a copy of some of its channels.

Before: a, b = Split(x); f = Conv(b, W); Concat(a, b, f)
After:  f = Conv(x, [0, W]); Concat(x, f)

On a GPU the zeros cost less than a kernel that copies the slice.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.view_chains import leaves, trace
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.layers.projection import Projection
from mqa_deploy.graph_opt.nodes import Declined, attribute, op_of, operand, operands


def _rewrite(editor: Editor, node: ir.Node) -> bool:
    source = operand(node)
    shape = editor.shapes[source].shape or ()
    if len(shape) != 4 or not isinstance(total := shape[1], int):
        return False
    channels = {}
    for leaf in leaves(source):
        view = trace(editor, leaf).view
        if view.source is source and view.only_cuts(1):
            channels[leaf] = view.channels_read(1).tolist()
    if not any(output in channels for output in node.outputs):
        return False
    parts = sorted(channels, key=channels.__getitem__)
    tiles = [channel for part in parts for channel in channels[part]] == list(range(total))
    readers = list(dict.fromkeys(reader for part in parts for reader in part.consumers()))
    convs = [conv for reader in readers if (conv := Projection.at(reader)) and conv.is_conv]
    joins = {reader: start for reader in readers if tiles and (start := _position(reader, parts)) is not None}
    if len(convs) + len(joins) < len(readers) or any(part.is_graph_output() for part in parts):
        raise Declined("a part is needed as a tensor of its own")
    if any(conv.weight.shape[1] * 2 < total for conv in convs):
        raise Declined("a convolution would do more than twice its work")
    for conv in convs:
        weight = np.zeros((len(conv.weight), total, *conv.weight.shape[2:]), np.float32)
        np.add.at(weight.swapaxes(0, 1), channels[conv.input], conv.weight.swapaxes(0, 1))
        editor.replace(conv.output, replace(conv, weight=weight).apply(editor, source))
    for join, start in joins.items():
        values = operands(join)
        editor.replace(join.outputs[0], editor.concat([*values[:start], source, *values[start + len(parts) :]], 1))
    return True


def _position(node: ir.Node, parts: list[ir.Value]) -> int | None:
    """Where a channel Concat puts all the parts back together."""
    values = operands(node)
    if op_of(node) != "Concat" or attribute(node, "axis") % 4 != 1 or [v for v in values if v in parts] != parts:
        return None
    start = values.index(parts[0])
    return start if values[start : start + len(parts)] == parts else None


PASS = Pass("slice into conv", {"Split", "Slice"}, _rewrite)
