"""Cut Q, K and V into windows with one copy instead of three.

Before: attention(partition(q), partition(k), partition(v))
After:  attention(*Split(partition(Concat(q, k, v))))

TensorRT makes one kernel of all that lies between the projections and the attention.

Preconditions:
- Q, K and V are views of maps that differ only in their number of channels.
- The keys' features come from that channel axis, and the keys hold every token of their map exactly once.
"""

from typing import NamedTuple

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.attention import match_attention
from mqa_deploy.graph_opt.analysis.dims import Dim
from mqa_deploy.graph_opt.analysis.runs import Run, coalesce
from mqa_deploy.graph_opt.analysis.view_chains import leaves, trace, whole
from mqa_deploy.graph_opt.analysis.views import View
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.nodes import Declined
from mqa_deploy.graph_opt.realise import realise, replace_with_views


class Partitions(NamedTuple):
    maps: list[ir.Value]
    """The tensors that Q, K and V are views of, each listed once."""
    channel_axis: int
    keys: View
    copies: dict[ir.Value, View]
    """Every view of the maps. Others than Q, K and V, such as V's for a positional convolution, join the kernel too."""


def match(editor: Editor, node: ir.Node) -> Partitions | None:
    attention = match_attention(editor, node)
    if attention is None:
        return None
    keys = attention.keys
    maps = list(dict.fromkeys(view.source for view in (attention.queries, keys, attention.values)))
    axis = _channel_axis(keys)
    shapes_without_channels = {shape[:axis] + shape[axis + 1 :] for shape in map(editor.shape, maps)}
    if len(shapes_without_channels) > 1:
        raise Declined("Q, K and V come from maps of different sizes")
    if not _tokens_in_key_order(whole(editor, keys.source), keys, axis).is_whole:
        raise Declined("the keys are a subset of the map")
    copies = {}
    for source in maps:
        for leaf in leaves(source):
            chain = trace(editor, leaf)
            if chain.nodes and chain.view.source in maps:
                copies[leaf] = chain.view
    return Partitions(maps, axis, keys, copies)


def _channel_axis(keys: View) -> int:
    """The source's axis that the features come from."""
    feature_axis = len(keys.axes) - 1
    found = list({placed.source_axis for placed in keys.placed_runs() if placed.view_axis == feature_axis})
    if len(found) != 1 or found[0] is None:
        raise Declined("the features do not come from one channel axis")
    return found[0]


def _tokens_in_key_order(maps: View, keys: View, channel_axis: int) -> View:
    """`maps` as [tokens, channels]. It is shaped like the keys' source, but may have more channels."""
    key_channels = keys.source_shape[channel_axis]
    tokens = []
    for _, source_axis, run in keys.placed_runs():
        if source_axis is None or source_axis == channel_axis:
            continue
        if source_axis < channel_axis:  # A step along this axis passes over all the channels.
            tokens.append(Run(run.size, run.stride // key_channels * maps.shape[channel_axis]))
        else:
            tokens.append(run)
    return View(maps.source, maps.source_shape, axes=(coalesce(tokens), maps.axes[channel_axis]), crops=(None, None))


def rewrite(editor: Editor, found: Partitions) -> None:
    axis = found.channel_axis
    joined = whole(editor, editor.concat(found.maps, axis))
    partition = _tokens_in_key_order(joined, found.keys, axis)
    # Describe each old map as a view of the one partitioned tensor, and then restate the old views on that.
    joined_again = partition.inverse(realise(editor, partition))
    map_views = {}
    start: Dim = 0
    for source in found.maps:
        channels = editor.shape(source)[axis]
        map_views[source] = joined_again.slice(axis, start, channels)
        start = start + channels
    replace_with_views(editor, {leaf: view.over(map_views[view.source]) for leaf, view in found.copies.items()})


PASS = Pass("share partition", {"Softmax"}, match, rewrite)
