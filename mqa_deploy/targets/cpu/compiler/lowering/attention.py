"""An attention as one kernel, which reads windows and heads where they lie, and writes straight into the next map."""

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.attention import Attention, Bias
from mqa_deploy.graph_opt.analysis.dims import Dim, product
from mqa_deploy.graph_opt.analysis.runs import Axis, Run, coalesce
from mqa_deploy.graph_opt.analysis.shape_rules import Unknown
from mqa_deploy.graph_opt.analysis.view_chains import extend, is_view_of, whole
from mqa_deploy.graph_opt.analysis.views import View
from mqa_deploy.graph_opt.nodes import Declined, only_reader
from mqa_deploy.targets.cpu.compiler.lowering.maps import Map, Origin, Tensor
from mqa_deploy.targets.cpu.compiler.lowering.state import Lowering, channel_count
from mqa_deploy.targets.cpu.compiler.program import FLOATS, Attend, ScoreBias, Strides, Tokens


def lower_attention(lowering: Lowering, attention: Attention) -> None:
    assembler = lowering.assembler
    result, layout, placed = _destination(lowering, attention)
    origin = assembler.kernel(
        Attend,
        layout.map.height,
        layout.map.width,
        layout.map.channels,
        results=_first_features(lowering, placed, layout.map),
        queries=_tokens(lowering, attention.queries),
        keys=_tokens(lowering, attention.keys),
        values=_tokens(lowering, attention.values),
        key_width=channel_count(attention.keys.shape[-1]),
        value_width=channel_count(attention.values.shape[-1]),
        scale=attention.scale,
        biases=[_bias(lowering, bias) for bias in attention.biases],
    )
    lowering.record(result, Tensor(Map.of(origin, lowering.format_of(result)), layout.view))


def _tokens(lowering: Lowering, view: View) -> Tokens:
    source = _source_of(lowering, view)
    first_features = _first_features(lowering, view.over(source.view), source.map)
    map = source.map if len(source.map.parts) == 1 else Map.of(lowering.assembler.gathered(source.map))
    return Tokens(lowering.assembler.read(map.parts[0], FLOATS), first_features)


def _source_of(lowering: Lowering, view: View) -> Tensor:
    if view.source in lowering.tensors:
        return lowering.tensors[view.source]
    if view.axes[-1] != (Run(view.shape[-1], 1),):
        return Tensor.channels_first(lowering.feature_map(view.source))
    height, width, channels = _as_pixels(view.source_shape)
    origin = lowering.assembler.in_memory(lowering.dense(view.source), height, width, channels)
    return Tensor.channels_last(Map.of(origin), view.source_shape)


def _as_pixels(shape: tuple[Dim, ...]) -> tuple[Dim, Dim, int]:
    """The height, width and channels of a tensor whose last axis is the channels."""
    *outer, width, channels = (1, *shape)
    return product(outer), width, channel_count(channels)


def _first_features(lowering: Lowering, view: View, map: Map) -> Strides:
    """`view` is [..., tokens, features] on the map. A token's features must be neighbouring channels of one pixel."""
    *_, tokens, features = view.axes
    if any(view.crops) or features != coalesce([Run(view.shape[-1], map.height * map.width)]):
        raise Declined("a token's features do not lie side by side")
    return lowering.assembler.strides(view.offset, [_groups(view), tokens])


def _groups(view: View) -> Axis:
    return coalesce(run for axis in view.axes[:-2] for run in axis)


def _bias(lowering: Lowering, bias: Bias) -> ScoreBias:
    view = bias.view
    if any(view.crops):
        raise Declined("the bias is padded")
    elements = lowering.assembler.strides(view.offset, [_groups(view), *view.axes[-2:]])
    return ScoreBias(lowering.dense(view.source).buffer, elements, bias.factor)


def _destination(lowering: Lowering, attention: Attention) -> tuple[ir.Value, Tensor, View]:
    """The furthest rearrangement of the result that the kernel can write as a map.

    Returns that value, its layout, and the result [..., queries, features] as a view of the map.
    """
    for value, view in reversed(_whole_views_after(lowering, attention.output)):
        for layout in _layouts(view.shape):
            try:
                placed = view.inverse(value).over(layout.view)
                placed = placed.swap_last() if attention.output_is_transposed else placed
                _first_features(lowering, placed, layout.map)
            except Declined:
                continue
            return value, layout, placed
    raise Declined("its result never has a token's features side by side")


def _whole_views_after(lowering: Lowering, value: ir.Value) -> list[tuple[ir.Value, View]]:
    found = [(value, whole(lowering.editor, value))]
    while (node := only_reader(value)) and is_view_of(node, value):
        value = node.outputs[0]
        try:
            view = extend(lowering.editor, found[-1][1], value)
        except (Declined, Unknown):
            break
        if not view.is_whole:
            break
        found.append((value, view))
    return found


def _layouts(shape: tuple[Dim, ...]) -> list[Tensor]:
    """The ways to see a tensor as a map, which has no kernel yet."""
    layouts = []
    if len(shape) == 4 and shape[0] == 1 and isinstance(shape[1], int):
        layouts.append(Tensor.channels_first(Map.of(Origin(shape[2], shape[3], shape[1], None))))
    if isinstance(shape[-1], int):
        layouts.append(Tensor.channels_last(Map.of(Origin(*_as_pixels(shape), None)), shape))
    return layouts
