"""Transpose each level of the head before the levels are joined, where it is free.

Before: Transpose(Concat(Reshape(map1), Reshape(map2), ...))     NCHW -> [B, C, anchors] -> [B, anchors, C]
After:  Concat(map1 as NHWC, map2 as NHWC, ...)

Preconditions:
- Each part is a view of a feature map, and the Transpose puts that map's channels last.
- Only the Transpose reads the Concat.
"""

from typing import NamedTuple

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.feature_maps import is_feature_map
from mqa_deploy.graph_opt.analysis.view_chains import trace
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.movement import Movement
from mqa_deploy.graph_opt.nodes import Declined, attribute, made_by, only_reader, operand, operands
from mqa_deploy.graph_opt.realise import plan


class TransposedLevels(NamedTuple):
    output: ir.Value
    levels: list[Movement]
    axis: int
    """The axis on which the transposed levels are joined."""


def match(editor: Editor, node: ir.Node) -> TransposedLevels | None:
    concat = made_by(operand(node), "Concat")
    perm = attribute(node, "perm")
    if concat is None or perm is None:
        return None
    views = [trace(editor, part).view.transpose(perm) for part in operands(concat)]
    last_axis = len(perm) - 1
    if not all(is_feature_map(editor, view.source) and view.source_axis(last_axis) == 1 for view in views):
        return None
    if only_reader(operand(node)) is None:
        raise Declined("the joined tensor is also needed as it is")
    axis = perm.index(attribute(concat, "axis") % len(perm))
    return TransposedLevels(node.outputs[0], [plan(editor, view) for view in views], axis)


def rewrite(editor: Editor, found: TransposedLevels) -> None:
    levels = [level.build(editor) for level in found.levels]
    editor.replace(found.output, editor.concat(levels, found.axis))


PASS = Pass("transpose before concat", {"Transpose"}, match, rewrite)
