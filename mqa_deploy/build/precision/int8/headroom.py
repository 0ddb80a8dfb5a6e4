"""Room in the calibrated ranges for objects that the calibration images do not show.

The first layers respond to edges and colours, which any varied images bring out in full. Deeper channels respond to
particular objects. One whose object never appeared seems to have a small range, and would be cut off when it does.
Headroom costs precision, so varied images get none.
"""

import numpy as np
import onnx_ir as ir

from mqa_deploy.build.precision.int8.statistics import ChannelRange, Statistics
from mqa_deploy.graph_opt.nodes import attribute, operands

# From stride 16 on. Earlier layers lose more to a coarser grid than they gain.
DEEP_AFTER_HALVINGS = 4
# A deep channel is taken to be able to reach what this share of its tensor's channels stay below, and then some more.
TYPICAL_CHANNEL, MARGIN = 0.75, 1.5
# SiLU and GELU never go below this, so a tensor that stays above it needs no room underneath.
LOWEST_ACTIVATION = -0.3
# The share of deep channels that the made-up images drive harder than the user's do. Up to the first figure, the
# user's images count as varied; from the second on, as one scene. COCO measures 0.12, and a fixed camera 0.74.
VARIED, NARROW = 0.3, 0.6


def with_headroom(statistics: Statistics, graph: ir.Graph) -> dict[str, ChannelRange]:
    deep = _deep_tensors(graph) & set(statistics.ranges)
    outdone = [statistics.ranges[name].high > statistics.given_highs[name] for name in sorted(deep)]
    strength = float(np.interp(np.concatenate(outdone).mean(), (VARIED, NARROW), (0, 1))) if deep else 0
    return {name: _widened(seen, strength) if name in deep else seen for name, seen in statistics.ranges.items()}


def _widened(seen: ChannelRange, strength: float) -> ChannelRange:
    high = np.maximum(seen.high, np.quantile(seen.high, TYPICAL_CHANNEL)) * MARGIN
    low = np.where(seen.low < LOWEST_ACTIVATION, seen.low * MARGIN, seen.low)
    return ChannelRange(seen.low + strength * (low - seen.low), seen.high + strength * (high - seen.high))


def _deep_tensors(graph: ir.Graph) -> set[str]:
    halvings: dict[ir.Value, int] = {}
    for node in graph:
        before = max((halvings.get(value, 0) for value in operands(node)), default=0)
        stride = max(attribute(node, "strides", [1]))
        halvings.update(dict.fromkeys(node.outputs, before + stride.bit_length() - 1))
    return {value.name or "" for value, count in halvings.items() if count >= DEEP_AFTER_HALVINGS}
