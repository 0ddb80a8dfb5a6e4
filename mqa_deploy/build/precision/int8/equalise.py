"""Cross-layer equalisation: rescaling a tensor's channels to similar ranges, which does not change the output.

One INT8 scale must serve a whole tensor. If one channel reaches 100 and another only 1, the second gets two or three
of the 256 levels. So each channel is multiplied by a gain where it is made, which backends fuse into the layer that
makes it, and the convolutions that read it divide their weights by the same gain.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mqa_deploy.build.precision.int8.statistics import Statistics
from mqa_deploy.build.precision.int8.structure import Partition, Site, is_plain_conv, moved_inputs
from mqa_deploy.build.precision.int8.weights import set_weights, weights_of
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.nodes import VIEW_OPS, attribute, constant, op_of, operands

# Full equalisation would move all of the imbalance into the weights; a little over half measured best.
STRENGTH = 0.6
# A channel with less than this share of its site's range is treated as if it had this much.
SMALLEST_RANGE = 1 / 100
# Channels that are tied to this keep a gain of 1.
FIXED = "fixed"


class Channel(NamedTuple):
    """A channel, named by where it is computed. It keeps that name through Concat, pooling and residual sums."""

    made_in: ir.Value
    number: int


class ChannelMap:
    """Which channels each tensor holds, and which channels must get the same gain."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self.channels: dict[ir.Value, list[Channel]] = {}
        self.ties = Partition()

    def add(self, value: ir.Value) -> list[Channel]:
        """Adds the tensor, and those that its channels came through."""
        if value not in self.channels:
            self.channels[value] = self._follow_back(value)
        return self.channels[value]

    def is_origin(self, value: ir.Value) -> bool:
        """Whether the tensor's channels are computed here, rather than passed on from another tensor."""
        return all(channel.made_in is value for channel in self.channels[value])

    def _follow_back(self, value: ir.Value) -> list[Channel]:
        node, shape = value.producer(), self._editor.shape(value)
        if node and (sources := moved_inputs(self._editor, node)):
            return [channel for source in sources for channel in self.add(source)]
        if node and self._is_residual_sum(node, shape):
            left, right = (self.add(term) for term in operands(node))
            for first, second in zip(left, right, strict=True):
                self.ties.join(first, second)
            return left
        return [Channel(value, number) for number in range(int(shape[1]))]  # type: ignore[arg-type]

    def _is_residual_sum(self, node: ir.Node, shape: tuple[object, ...]) -> bool:
        return op_of(node) == "Add" and all(
            constant(term) is None and self._editor.shapes[term].shape == shape for term in operands(node)
        )


def equalise(editor: Editor, sites: list[Site], statistics: Statistics) -> dict[str, np.ndarray]:
    """Rewrite the graph in place, and return the gains of each tensor's channels by the tensor's name."""
    sites = [site for site in sites if not site.is_image]
    by_name = ir.convenience.create_value_mapping(editor.graph)
    channel_map = ChannelMap(editor)
    for site in sites:
        for name in site.tensors:
            channel_map.add(by_name[name])
    _fix_what_cannot_be_scaled(channel_map)
    gains = _choose_gains(channel_map, _relative_ranges(channel_map, sites, statistics, by_name))
    gains_by_name = {value.name or "": gain for value, gain in gains.items()}

    for value, gain in gains.items():
        _undo_in_readers(editor, value, gain)
    for value, gain in gains.items():
        if channel_map.is_origin(value) and (gain != 1).any():
            _amplify(editor, value, gain)
    editor.graph.sort()
    return gains_by_name


def _fix_what_cannot_be_scaled(channel_map: ChannelMap) -> None:
    for value, channels in channel_map.channels.items():
        is_undone = not value.is_graph_output() and all(_takes_gain(node, channel_map) for node in value.consumers())
        # A gain after a transpose would be a pass over the data of its own.
        is_costly = channel_map.is_origin(value) and op_of(value.producer()) in VIEW_OPS
        if is_costly or not is_undone:
            for channel in channels:
                channel_map.ties.join(channel, FIXED)


def _takes_gain(reader: ir.Node, channel_map: ChannelMap) -> bool:
    """Whether a node can undo a gain on its input, passes it on to one that can, or does not look at the numbers."""
    output = reader.outputs[0]
    passes_it_on = output in channel_map.channels and not channel_map.is_origin(output)
    return is_plain_conv(reader) or passes_it_on or op_of(reader) == "Shape"


def _relative_ranges(
    channel_map: ChannelMap, sites: list[Site], statistics: Statistics, by_name: dict[str, ir.Value]
) -> dict[Hashable, float]:
    """For each group of tied channels, the largest share of a site's range that one of them uses."""
    ranges: dict[Hashable, float] = defaultdict(float)
    for site in sites:
        site_peak = max(statistics.ranges[name].peak.max(initial=1e-12) for name in site.tensors)
        for name in site.tensors:
            shares = statistics.ranges[name].peak / site_peak
            for channel, share in zip(channel_map.channels[by_name[name]], shares, strict=True):
                group = channel_map.ties.find(channel)
                ranges[group] = max(ranges[group], share)
    ranges[channel_map.ties.find(FIXED)] = 1
    return ranges


def _choose_gains(channel_map: ChannelMap, ranges: dict[Hashable, float]) -> dict[ir.Value, np.ndarray]:
    def gain_of(channel: Channel) -> float:
        return max(ranges[channel_map.ties.find(channel)], SMALLEST_RANGE) ** -STRENGTH

    return {
        value: np.array([gain_of(channel) for channel in channels], np.float32)
        for value, channels in channel_map.channels.items()
    }


def _undo_in_readers(editor: Editor, value: ir.Value, gain: np.ndarray) -> None:
    for conv in filter(is_plain_conv, value.consumers()):
        weight, bias = weights_of(conv)
        gain_by_group = gain.reshape(-1, weight.shape[1])
        gain_by_output = np.repeat(gain_by_group, len(weight) // attribute(conv, "group", 1), axis=0)
        set_weights(editor, conv, weight / gain_by_output[..., None, None], bias)


def _amplify(editor: Editor, value: ir.Value, gain: np.ndarray) -> None:
    node = value.producer()
    if node and is_plain_conv(node):
        weight, bias = weights_of(node)
        set_weights(editor, node, weight * gain[:, None, None, None], bias * gain)
        return
    readers = list(value.uses())
    amplified = editor.op("Mul", value, editor.const(gain.reshape(1, -1, 1, 1)))
    value.name, amplified.name = amplified.name, value.name  # the sites know the tensor by its name
    for reader, index in readers:
        reader.replace_input_with(index, amplified)
