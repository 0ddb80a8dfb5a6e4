"""Merge sibling projections whose outputs are concatenated.

Before: Concat(act(Conv(x, W1)), act(Conv(x, W2)))
After:  act(Conv(x, [W1; W2]))

Other readers of a sibling get a slice, which later passes fold away.

Preconditions:
- The siblings are next to each other in a Concat along their channels.
- They read the same tensor, and have the same kernel size, geometry and activation.
- No pointwise node reads a sibling, since that would need a copy of the slice.
"""

from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.layers.activation import Activation
from mqa_deploy.graph_opt.layers.projection import Projection
from mqa_deploy.graph_opt.nodes import POINTWISE, Declined, attribute, op_of, operands


class Sibling(NamedTuple):
    projection: Projection
    activation: Activation


class ConcatOfSiblings(NamedTuple):
    output: ir.Value
    axis: int
    parts: list[ir.Value | list[Sibling]]
    """The Concat's inputs in order. Those that will be merged are grouped, and the others stay as they are."""


def match(editor: Editor, node: ir.Node) -> ConcatOfSiblings | None:
    output = node.outputs[0]
    axis = attribute(node, "axis") % len(editor.shape(output))
    parts: list[ir.Value | list[Sibling]] = []
    for key, group in groupby(operands(node), lambda value: _merge_key(editor, value, axis)):
        values = list(group)
        if key is None or len(values) == 1:
            parts += values
            continue
        if any(op_of(reader) in POINTWISE for value in values for reader in value.consumers()):
            raise Declined("a sibling is needed as a tensor of its own")
        parts.append([sibling for value in values if (sibling := _sibling_before(value))])
    if len(parts) == len(operands(node)):
        return None
    return ConcatOfSiblings(output, axis, parts)


def _sibling_before(value: ir.Value) -> Sibling | None:
    activation = Activation.before(value)
    projection = Projection.before(activation.input)
    return Sibling(projection, activation) if projection else None


def _merge_key(editor: Editor, value: ir.Value, axis: int) -> tuple[Any, ...] | None:
    """Equal for values that one projection can make together, and None for a value that no projection makes."""
    sibling = _sibling_before(value)
    if sibling is None or sibling.projection.channel_axis(editor) != axis:
        return None
    projection, activation = sibling
    return projection.input, projection.weight.shape[1:], projection.geometry, activation.signature


def rewrite(editor: Editor, found: ConcatOfSiblings) -> None:
    inputs = []
    slices: dict[ir.Value, ir.Value] = {}
    for part in found.parts:
        if isinstance(part, ir.Value):
            inputs.append(part)
        else:
            merged = _merge(editor, part)
            inputs.append(merged)
            slices.update(_slice_for_each(editor, part, merged, found.axis))
    joined = editor.concat(inputs, found.axis)
    # One group may read a sibling of another, so nothing is replaced until every group is built.
    for old, new in slices.items():
        editor.replace(old, new)
    editor.replace(found.output, joined)


def _merge(editor: Editor, siblings: list[Sibling]) -> ir.Value:
    weight = np.concatenate([sibling.projection.weight for sibling in siblings])
    bias = np.concatenate([sibling.projection.bias for sibling in siblings])
    projection, activation = siblings[0]
    return activation.apply(editor, replace(projection, weight=weight, bias=bias).apply(editor))


def _slice_for_each(editor: Editor, siblings: list[Sibling], merged: ir.Value, axis: int) -> dict[ir.Value, ir.Value]:
    """Maps each sibling's old output to its channels of `merged`."""
    widths = editor.sizes([sibling.projection.out_channels for sibling in siblings])
    split = editor.node("Split", [merged, widths], outputs=len(siblings), axis=axis)
    return {sibling.activation.output: part for sibling, part in zip(siblings, split.outputs, strict=True)}


PASS = Pass("merge projections", {"Concat"}, match, rewrite)
