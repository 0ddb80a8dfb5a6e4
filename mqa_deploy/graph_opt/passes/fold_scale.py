"""Fold attention's scale into the weights that make Q.

Before: softmax(Q K' * s), or (Q * s) K', with Q = projection(x)
After:  softmax(Q K'), with Q's rows of the projection multiplied by s
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.view_chains import leaves, trace
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.layers.projection import Projection
from mqa_deploy.graph_opt.nodes import Declined, scaling


def _rewrite(editor: Editor, node: ir.Node) -> bool:
    """Lowering leaves the whole scale as one Mul on Q. Any constant factor on a projection folds the same way."""
    scaled = scaling(node)
    if scaled is None or editor.shapes[scaled[0]].shape != editor.shapes[node.outputs[0]].shape:
        return False
    value, factor = scaled
    view = trace(editor, value).view
    projection = Projection.before(view.source)
    if projection is None or len(value.consumers()) > 1 or value.is_graph_output():
        return False
    axis = projection.channel_axis(editor)
    rows = view.channels_read(axis)
    for leaf in leaves(view.source):
        other = trace(editor, leaf).view
        if leaf is not value and (other.source is not view.source or np.isin(other.channels_read(axis), rows).any()):
            raise Declined("the same channels are also used unscaled")
    gain = np.ones(len(projection.bias), np.float32)
    gain[rows] = factor
    folded = replace(projection, weight=projection.weight * gain[:, None, None, None], bias=projection.bias * gain)
    editor.replace(node.outputs[0], value)
    editor.change(projection.output, folded.apply(editor))
    return True


PASS = Pass("fold scale", {"Mul", "Div"}, _rewrite)
