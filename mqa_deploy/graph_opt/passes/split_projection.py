"""Give each reader of part of a convolution's output a convolution of its own.

Before: a, b = Split(act(Conv(x, W)))
After:  a = act(Conv(x, W[:n])), b = act(Conv(x, W[n:]))

The arithmetic is the same and the copy is gone. It also takes a packed QKV projection apart.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.dims import remainder
from mqa_deploy.graph_opt.analysis.runs import Run, coalesce, strides_of
from mqa_deploy.graph_opt.analysis.view_chains import leaves, trace
from mqa_deploy.graph_opt.analysis.views import View
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.layers.activation import Activation
from mqa_deploy.graph_opt.layers.projection import PROJECTIONS, Projection
from mqa_deploy.graph_opt.nodes import Declined
from mqa_deploy.graph_opt.realise import realise


def _rewrite(editor: Editor, node: ir.Node, views_too: bool) -> bool:
    projection = Projection.at(node)
    if projection is None:
        return False
    activation, axis = Activation.after(projection.output), projection.channel_axis(editor)
    readers = {leaf: trace(editor, leaf).view for leaf in leaves(activation.output)}
    if len(readers) < 2 or any(view.source is not activation.output for view in readers.values()):
        return False
    if not views_too and not all(view.only_cuts(axis) for view in readers.values()):
        return False
    rows = {leaf: tuple(view.channels_read(axis)) for leaf, view in readers.items()}
    parts = list(dict.fromkeys(rows.values()))
    if len(parts) == 1:
        return False
    if len(np.unique(np.concatenate(parts))) < sum(map(len, parts)):
        raise Declined("the parts overlap, so some channels would be computed twice")
    outputs = {part: activation.apply(editor, projection.rows(list(part)).apply(editor)) for part in parts}
    results = {
        leaf: realise(editor, _on_part(editor, view, outputs[rows[leaf]], axis), leaf) for leaf, view in readers.items()
    }
    for leaf, result in results.items():
        editor.replace(leaf, result)
    return True


def _on_part(editor: Editor, view: View, part: ir.Value, channel_axis: int) -> View:
    """`view` restated on `part`, which holds just the channels that it reads, in the order it meets them."""
    old, new = strides_of(view.source_shape), strides_of(editor.shape(part))
    channels_left = editor.shape(part)[channel_axis]
    axes: list[list[Run]] = [[] for _ in view.axes]
    for axis, index, run in view.placed_runs():
        if index == channel_axis:
            channels_left = channels_left // run.size
            run = Run(run.size, channels_left * new[channel_axis])
        elif index is not None:
            run = Run(run.size, run.stride // old[index] * new[index])
        axes[axis].append(run)
    starts = [remainder(view.offset // place, size) for place, size in zip(old, view.source_shape, strict=True)]
    offset = sum(
        start * place for index, (start, place) in enumerate(zip(starts, new, strict=True)) if index != channel_axis
    )
    return View(part, editor.shape(part), tuple(map(coalesce, axes)), view.crops, offset)


PASS = Pass("split projections", PROJECTIONS, partial(_rewrite, views_too=True))
# For TensorRT, where the copy that cuts windows takes Q, K and V apart at no further cost.
PLAIN_PASS = Pass("split projections", PROJECTIONS, partial(_rewrite, views_too=False))
