"""Let convolutions read a whole tensor in place of a copy of some of its channels.

Before: a, b = Split(x); f = Conv(b, W); Concat(a, b, f)
After:  f = Conv(x, [0, W]); Concat(x, f)

On a GPU the zeros cost less than a kernel that copies the slice.

Preconditions:
- The parts are ranges of the channels of an NCHW map.
- Each reader of a part is a convolution, or a Concat that puts all the parts back together in order.
- Each such convolution reads at least half of the channels.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.feature_maps import joins_channels
from mqa_deploy.graph_opt.analysis.view_chains import leaves, trace
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.layers.projection import Projection
from mqa_deploy.graph_opt.nodes import Declined, operand, operands


class ChannelParts(NamedTuple):
    source: ir.Value
    channel_count: int
    channels: dict[ir.Value, list[int]]
    """For each part, the source's channels that it holds."""
    convs: list[Projection]
    concats: dict[ir.Node, int]
    """For each Concat that puts the parts back together, the position of the first among its inputs."""


def match(editor: Editor, node: ir.Node) -> ChannelParts | None:
    source = operand(node)
    shape = editor.shapes[source].shape
    if shape is None or len(shape) != 4 or not isinstance(channel_count := shape[1], int):
        return None
    channels = _channels_of_parts(editor, source)
    if not any(output in channels for output in node.outputs):
        return None
    parts = sorted(channels, key=lambda part: channels[part])
    parts_make_up_source = [channel for part in parts for channel in channels[part]] == list(range(channel_count))
    if any(part.is_graph_output() for part in parts):
        raise Declined("a part is needed as a tensor of its own")

    convs = []
    concats = {}
    readers = dict.fromkeys(reader for part in parts for reader in part.consumers())
    for reader in readers:
        if (conv := Projection.at(reader)) and conv.is_conv:
            convs.append(conv)
        elif parts_make_up_source and (position := _position_in_concat(reader, parts)) is not None:
            concats[reader] = position
        else:
            raise Declined("a part is needed as a tensor of its own")
    if any(2 * conv.in_channels < channel_count for conv in convs):
        raise Declined("a convolution would do more than twice its work")
    return ChannelParts(source, channel_count, channels, convs, concats)


def _channels_of_parts(editor: Editor, source: ir.Value) -> dict[ir.Value, list[int]]:
    channels = {}
    for leaf in leaves(source):
        view = trace(editor, leaf).view
        if view.source is source and view.only_cuts(1):
            channels[leaf] = view.channels_read(1).tolist()
    return channels


def _position_in_concat(node: ir.Node, parts: list[ir.Value]) -> int | None:
    """Where the parts start among a Concat's inputs, if it has each of them once, side by side and in order."""
    values = operands(node)
    if not joins_channels(node) or [value for value in values if value in parts] != parts:
        return None
    start = values.index(parts[0])
    return start if values[start : start + len(parts)] == parts else None


def rewrite(editor: Editor, found: ChannelParts) -> None:
    for conv in found.convs:
        weight = np.zeros((conv.out_channels, found.channel_count, *conv.weight.shape[2:]), np.float32)
        for column, channel in enumerate(found.channels[conv.input]):
            weight[:, channel] += conv.weight[:, column]
        editor.replace(conv.output, replace(conv, weight=weight).apply(editor, found.source))
    for concat, start in found.concats.items():
        values = operands(concat)
        values[start : start + len(found.channels)] = [found.source]
        editor.replace(concat.outputs[0], editor.concat(values, 1))


PASS = Pass("slice into conv", {"Split", "Slice"}, match, rewrite)
