"""Merge sibling convolutions whose outputs are concatenated.

Before: Concat(act(Conv(x, W1)), act(Conv(x, W2)))
After:  act(Conv(x, [W1; W2]))

Other readers of a sibling get a slice, which later passes fold away.
"""

from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import onnx_ir as ir

from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.layers.activation import Activation
from mqa_deploy.graph_opt.layers.projection import Projection
from mqa_deploy.graph_opt.nodes import POINTWISE, Declined, attribute, op_of, operands


def _rewrite(editor: Editor, node: ir.Node) -> bool:
    axis = attribute(node, "axis") % len(editor.shape(node.outputs[0]))
    values, merged = operands(node), []
    for kind, group in groupby(values, lambda value: _kind(editor, value, axis)):
        siblings = list(group)
        merged += siblings if len(siblings) == 1 or isinstance(kind, ir.Value) else [_merge(editor, siblings, axis)]
    if len(merged) == len(values):
        return False
    editor.replace(node.outputs[0], editor.concat(merged, axis))
    return True


def _layer(value: ir.Value) -> tuple[Projection | None, Activation]:
    activation = Activation.before(value)
    return Projection.before(activation.input), activation


def _kind(editor: Editor, value: ir.Value, axis: int) -> Any:
    """Equal for values that one projection can make together."""
    projection, activation = _layer(value)
    if projection is None or projection.channel_axis(editor) != axis:
        return value
    return projection.input, projection.weight.shape[1:], projection.geometry, activation.signature


def _merge(editor: Editor, siblings: list[ir.Value], axis: int) -> ir.Value:
    if any(op_of(reader) in POINTWISE for value in siblings for reader in value.consumers()):
        raise Declined("a sibling is needed as a tensor of its own")
    projections = [projection for value in siblings if (projection := _layer(value)[0])]
    weight, bias = np.concatenate([p.weight for p in projections]), np.concatenate([p.bias for p in projections])
    merged = _layer(siblings[0])[1].apply(editor, replace(projections[0], weight=weight, bias=bias).apply(editor))
    parts = editor.node("Split", [merged, editor.sizes([len(p.bias) for p in projections])], len(siblings), axis=axis)
    for sibling, part in zip(siblings, parts.outputs, strict=True):
        editor.replace(sibling, part)
    return merged


PASS = Pass("merge projections", {"Concat"}, _rewrite)
