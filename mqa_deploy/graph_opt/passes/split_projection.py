"""Give each reader of part of a projection's output a projection of its own.

Before: a, b = Split(act(Conv(x, W)))
After:  a = act(Conv(x, W[:n])), b = act(Conv(x, W[n:]))

The arithmetic is the same and the copy is gone. This also takes a packed QKV projection apart.

Preconditions:
- Everything that reads the result reads a view of it.
- The views read at least two different sets of channels, and no channel is in two sets.
"""

from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.runs import Run, coalesce, strides_of
from mqa_deploy.graph_opt.analysis.view_chains import leaves, trace
from mqa_deploy.graph_opt.analysis.views import View
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.layers.activation import Activation
from mqa_deploy.graph_opt.layers.projection import PROJECTIONS, Projection
from mqa_deploy.graph_opt.nodes import Declined
from mqa_deploy.graph_opt.realise import replace_with_views

Channels = tuple[int, ...]


class SplitOutput(NamedTuple):
    projection: Projection
    activation: Activation
    views: dict[ir.Value, View]
    channels: dict[ir.Value, Channels]
    """For each of the views, the channels that it reads."""


def match(editor: Editor, node: ir.Node, *, plain_slices_only: bool = False) -> SplitOutput | None:
    projection = Projection.at(node)
    if projection is None:
        return None
    activation = Activation.after(projection.output)
    axis = projection.channel_axis(editor)
    views = {leaf: trace(editor, leaf).view for leaf in leaves(activation.output)}
    if len(views) < 2 or any(view.source is not activation.output for view in views.values()):
        return None
    if plain_slices_only and not all(view.only_cuts(axis) for view in views.values()):
        return None
    channels = {leaf: tuple(view.channels_read(axis)) for leaf, view in views.items()}
    parts = set(channels.values())
    if len(parts) == 1:
        return None
    computed = [channel for part in parts for channel in part]
    if len(set(computed)) < len(computed):
        raise Declined("the parts overlap, so some channels would be computed twice")
    return SplitOutput(projection, activation, views, channels)


def rewrite(editor: Editor, found: SplitOutput) -> None:
    outputs = {}
    for part in dict.fromkeys(found.channels.values()):
        projected = found.projection.rows(list(part)).apply(editor)
        outputs[part] = found.activation.apply(editor, projected)
    axis = found.projection.channel_axis(editor)
    views = {leaf: _on_part(editor, view, outputs[found.channels[leaf]], axis) for leaf, view in found.views.items()}
    replace_with_views(editor, views)


def _on_part(editor: Editor, view: View, part: ir.Value, channel_axis: int) -> View:
    """Restate `view` on `part`, which holds just the channels that the view reads, in the order it meets them."""
    shape = editor.shape(part)
    old_strides = strides_of(view.source_shape)
    new_strides = strides_of(shape)
    inner_channels = shape[channel_axis]
    axes: list[list[Run]] = [[] for _ in view.axes]
    for view_axis, source_axis, run in view.placed_runs():
        if source_axis is None:
            stride = run.stride
        elif source_axis == channel_axis:  # One step of this run passes over the channel runs that are nested in it.
            inner_channels = inner_channels // run.size
            stride = inner_channels * new_strides[channel_axis]
        else:
            stride = run.stride // old_strides[source_axis] * new_strides[source_axis]
        axes[view_axis].append(Run(run.size, stride))
    offset = sum(view.start_on(axis) * stride for axis, stride in enumerate(new_strides) if axis != channel_axis)
    return View(part, shape, tuple(map(coalesce, axes)), view.crops, offset)


PASS = Pass("split projections", PROJECTIONS, match, rewrite)
# On TensorRT, the copy that cuts the windows takes Q, K and V apart at no further cost, so they stay packed.
PLAIN_PASS = Pass("split projections", PROJECTIONS, partial(match, plain_slices_only=True), rewrite)
