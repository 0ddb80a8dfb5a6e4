"""Evening out the channels of each tensor that will be quantised, without changing the function.

One scale must serve a whole tensor, so a few loud channels leave the rest a handful of levels. Each channel is
multiplied by a gain where it is made, which backends fuse into the layer that makes it, and the convolutions that
read it divide their weights by the same gain.
"""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from mqa_deploy.build.precision.int8.statistics import Statistics
from mqa_deploy.build.precision.int8.structure import Partition, Site, is_plain_conv, moved_inputs
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.nodes import VIEW_OPS, attribute, constant, op_of, operands, optional

# Full equalisation would move all of the imbalance into the weights; a little over half measured best.
STRENGTH = 0.6
QUIETEST = 1 / 100
FIXED = "fixed"


def equalise(editor: Editor, sites: list[Site], statistics: Statistics) -> dict[str, np.ndarray]:
    """Rewrite the graph in place, and return each changed tensor's gains by its name."""
    by_name = ir.convenience.create_value_mapping(editor.graph)
    ties = Partition()
    channels: dict[ir.Value, list[Hashable]] = {}
    for site in sites:
        for name in site.tensors if not site.is_image else ():
            _channels_of(editor, by_name[name], channels, ties)
    peaks: dict[Hashable, float] = defaultdict(float)
    for value, ids in channels.items():
        is_pinned = value.is_graph_output() or not all(_absorbs_gain(node, channels) for node in value.consumers())
        # A gain after a transpose would be a pass over the data of its own.
        is_pinned |= ids[0] == (value, 0) and op_of(value.producer()) in VIEW_OPS
        for channel in ids if is_pinned else ():
            ties.join(channel, FIXED)
    for site in (site for site in sites if not site.is_image):
        loudest = max(statistics.ranges[name].peak.max(initial=1e-12) for name in site.tensors)
        for name in site.tensors:
            for channel, peak in zip(channels[by_name[name]], statistics.ranges[name].peak / loudest, strict=True):
                peaks[ties.find(channel)] = max(peaks[ties.find(channel)], peak)
    peaks[ties.find(FIXED)] = 1
    gains = {
        value: np.array([max(peaks[ties.find(channel)], QUIETEST) ** -STRENGTH for channel in ids], np.float32)
        for value, ids in channels.items()
    }
    named = {value.name or "": gain for value, gain in gains.items()}
    for value, gain in gains.items():
        for conv in filter(is_plain_conv, value.consumers()):
            weight = weights_of(conv)[0]
            columns = np.repeat(gain.reshape(-1, weight.shape[1]), len(weight) // attribute(conv, "group", 1), axis=0)
            set_weights(editor, conv, weight / columns[..., None, None], weights_of(conv)[1])
    for value, gain in gains.items():
        if channels[value][0] == (value, 0) and (gain != 1).any():
            _amplify(editor, value, gain)
    editor.graph.sort()
    return named


def weights_of(conv: ir.Node) -> tuple[np.ndarray, np.ndarray]:
    weight, bias = constant(conv.inputs[1]), constant(optional(conv, 2))
    assert weight is not None
    return weight, np.zeros(len(weight), np.float32) if bias is None else bias


def set_weights(editor: Editor, conv: ir.Node, weight: np.ndarray, bias: np.ndarray) -> None:
    conv.resize_inputs(3)
    conv.replace_input_with(1, editor.const(weight, np.float32))
    conv.replace_input_with(2, editor.const(bias, np.float32))


def _channels_of(
    editor: Editor, value: ir.Value, known: dict[ir.Value, list[Hashable]], ties: Partition
) -> list[Hashable]:
    """Name each channel by where it is made. Both terms of a residual sum must get the same gains."""
    if value not in known:
        node, shape = value.producer(), editor.shape(value)
        if node and (sources := moved_inputs(editor, node)):
            known[value] = [channel for source in sources for channel in _channels_of(editor, source, known, ties)]
        elif node and op_of(node) == "Add" and all(_is_map(editor, term, shape) for term in operands(node)):
            left, right = (_channels_of(editor, term, known, ties) for term in operands(node))
            for first, second in zip(left, right, strict=True):
                ties.join(first, second)
            known[value] = left
        else:
            known[value] = [(value, index) for index in range(int(shape[1]))]  # type: ignore[arg-type]
    return known[value]


def _is_map(editor: Editor, value: ir.Value, shape: tuple[object, ...]) -> bool:
    return constant(value) is None and editor.shapes[value].shape == shape


def _absorbs_gain(node: ir.Node, channels: dict[ir.Value, list[Hashable]]) -> bool:
    passes_it_on = (output := node.outputs[0]) in channels and channels[output][0] != (output, 0)
    return is_plain_conv(node) or passes_it_on or op_of(node) == "Shape"


def _amplify(editor: Editor, value: ir.Value, gain: np.ndarray) -> None:
    """The tensor keeps its name, by which the sites know it."""
    node = value.producer()
    if node and is_plain_conv(node):
        weight, bias = weights_of(node)
        set_weights(editor, node, weight * gain[:, None, None, None], bias * gain)
        return
    readers = list(value.uses())
    amplified = editor.op("Mul", value, editor.const(gain.reshape(1, -1, 1, 1)))
    value.name, amplified.name = amplified.name, value.name
    for reader, index in readers:
        reader.replace_input_with(index, amplified)
