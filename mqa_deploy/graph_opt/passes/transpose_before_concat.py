"""Transpose each level of the head before the levels are joined, where it is free.

Before: Transpose(Concat(Reshape(map1), Reshape(map2), ...))     NCHW -> [B, C, anchors] -> [B, anchors, C]
After:  Concat(map1 as NHWC, map2 as NHWC, ...)
"""

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.feature_maps import is_feature_map
from mqa_deploy.graph_opt.analysis.view_chains import trace
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.nodes import Declined, attribute, made_by, only_reader, operand, operands
from mqa_deploy.graph_opt.realise import realise


def _rewrite(editor: Editor, node: ir.Node) -> bool:
    concat, perm = made_by(operand(node), "Concat"), attribute(node, "perm")
    if concat is None or perm is None:
        return False
    views = [trace(editor, part).view.transpose(perm) for part in operands(concat)]
    if not all(is_feature_map(editor, view.source) and view.source_axis(len(perm) - 1) == 1 for view in views):
        return False
    if only_reader(operand(node)) is None:
        raise Declined("the joined tensor is also needed as it is")
    axis = perm.index(attribute(concat, "axis") % len(perm))
    editor.replace(node.outputs[0], editor.concat([realise(editor, view) for view in views], axis))
    return True


PASS = Pass("transpose before concat", {"Transpose"}, _rewrite)
