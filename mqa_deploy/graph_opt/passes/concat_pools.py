"""Join pooled maps with one copy.

Before: Concat(x, MaxPool(x), MaxPool(MaxPool(x)), ...)
After:  the same Concat on [batch, channels, pixels], reshaped back

TensorRT lets the layers before a Concat of feature maps write straight into its result. Its pooling kernel cannot do
that, so each part would get a copying kernel of its own.

Preconditions:
- At least two of the parts are made by pooling.
- They are NCHW maps, joined on their channels.
"""

from typing import NamedTuple

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.dims import product
from mqa_deploy.graph_opt.analysis.feature_maps import joins_channels
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.nodes import Declined, made_by, operands


class PooledMaps(NamedTuple):
    parts: list[ir.Value]
    joined: ir.Value


def match(editor: Editor, node: ir.Node) -> PooledMaps | None:
    parts = operands(node)
    pooled = [part for part in parts if made_by(part, "MaxPool", "AveragePool")]
    if len(pooled) < 2:
        return None
    joined = node.outputs[0]
    if len(editor.shape(joined)) != 4 or not joins_channels(node):
        raise Declined("the maps are not joined on their channels")
    return PooledMaps(parts, joined)


def rewrite(editor: Editor, found: PooledMaps) -> None:
    shape = editor.shape(found.joined)
    pixels = product(shape[2:])
    flat_parts = [editor.reshape(part, (*editor.shape(part)[:2], pixels)) for part in found.parts]
    editor.replace(found.joined, editor.reshape(editor.concat(flat_parts, 1), shape))


PASS = Pass("concat pools", {"Concat"}, match, rewrite)
