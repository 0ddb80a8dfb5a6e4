"""Cut Q, K and V into windows with one copy instead of three.

Before: attention(partition(q), partition(k), partition(v))
After:  attention(*Split(partition(Concat(q, k, v))))

TensorRT makes one kernel of all that lies between the projections and the attention.
"""

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.attention import match_attention
from mqa_deploy.graph_opt.analysis.runs import Run, coalesce
from mqa_deploy.graph_opt.analysis.view_chains import leaves, trace, whole
from mqa_deploy.graph_opt.analysis.views import View
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.nodes import Declined
from mqa_deploy.graph_opt.realise import realise


def _rewrite(editor: Editor, node: ir.Node) -> bool:
    attention = match_attention(editor, node)
    if attention is None:
        return False
    sources = list(dict.fromkeys(view.source for view in (attention.queries, attention.keys, attention.values)))
    axis = _channel_axis(attention.keys)
    shapes = [editor.shape(source) for source in sources]
    if len({(*shape[:axis], *shape[axis + 1 :]) for shape in shapes}) > 1:
        raise Declined("Q, K and V come from maps of different sizes")
    # Any other copy of these maps, such as V's for a positional convolution, joins the same kernel.
    traces = {leaf: trace(editor, leaf) for source in sources for leaf in leaves(source)}
    views = {leaf: found.view for leaf, found in traces.items() if found.nodes and found.view.source in sources}

    joined = whole(editor, editor.concat(sources, axis))
    tokens = _token_view(attention.keys, axis, joined)
    shared = tokens.inverse(realise(editor, tokens))
    results = {}
    for leaf, view in views.items():
        position = sources.index(view.source)
        start = sum(shape[axis] for shape in shapes[:position])
        results[leaf] = realise(editor, view.over(shared.slice(axis, start, shapes[position][axis])), leaf)
    for leaf, result in results.items():
        editor.replace(leaf, result)
    return True


def _channel_axis(keys: View) -> int:
    """The source's axis that the features come from."""
    found = {index for axis, index, _ in keys.placed_runs() if axis == len(keys.axes) - 1}
    if len(found) != 1 or (axis := found.pop()) is None:
        raise Declined("the features do not come from one channel axis")
    return axis


def _token_view(keys: View, channel_axis: int, joined: View) -> View:
    """`joined` as [tokens, channels], with the tokens in the order in which the keys have them."""
    tokens = []
    for _, index, run in keys.placed_runs():
        if index is not None and index < channel_axis:
            channels, before = joined.shape[channel_axis], keys.source_shape[channel_axis]
            tokens.append(Run(run.size, run.stride // before * channels))
        elif index is not None and index > channel_axis:
            tokens.append(run)
    view = View(joined.source, joined.source_shape, (coalesce(tokens), joined.axes[channel_axis]), (None, None))
    if not view.is_whole:
        raise Declined("the keys are a subset of the map")
    return view


PASS = Pass("share partition", {"Softmax"}, _rewrite)
