"""Fold attention's scale into the weights that make Q.

Before: view(projection(x)) * s
After:  view(projection(x)), with the rows of the projection that the view reads multiplied by s

lower_attention leaves the whole scale as one Mul on Q. Any other constant factor on a projection folds the same way.

Preconditions:
- The factor is one constant number, and adds no axes.
- The tensor that it multiplies is a view of a projection's output, and has no other reader.
- Nothing else reads the same channels of the projection.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.view_chains import leaves, trace
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.layers.projection import Projection
from mqa_deploy.graph_opt.nodes import Declined, only_reader, scaling


class ScaledChannels(NamedTuple):
    projection: Projection
    channels: np.ndarray
    factor: float
    unscaled: ir.Value
    scaled: ir.Value


def match(editor: Editor, node: ir.Node) -> ScaledChannels | None:
    multiplied = scaling(node)
    if multiplied is None:
        return None
    unscaled, factor = multiplied
    scaled = node.outputs[0]
    if editor.shapes[unscaled].shape != editor.shapes[scaled].shape:
        return None
    view = trace(editor, unscaled).view
    projection = Projection.before(view.source)
    if projection is None or only_reader(unscaled) is None:
        return None
    axis = projection.channel_axis(editor)
    channels = view.channels_read(axis)
    for leaf in leaves(projection.output):
        if leaf is unscaled:
            continue
        other = trace(editor, leaf).view
        if other.source is not projection.output or np.isin(other.channels_read(axis), channels).any():
            raise Declined("the same channels are also used unscaled")
    return ScaledChannels(projection, channels, factor, unscaled, scaled)


def rewrite(editor: Editor, found: ScaledChannels) -> None:
    projection = found.projection
    gain = np.ones(projection.out_channels, np.float32)
    gain[found.channels] = found.factor
    folded = replace(projection, weight=projection.weight * gain[:, None, None, None], bias=projection.bias * gain)
    editor.replace(found.scaled, found.unscaled)
    editor.change(projection.output, folded.apply(editor))


PASS = Pass("fold scale", {"Mul", "Div"}, match, rewrite)
