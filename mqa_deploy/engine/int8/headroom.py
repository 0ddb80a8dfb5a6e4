"""Room in the calibrated ranges for objects that the calibration images do not show.

The first layers respond to edges and colours, which any varied images bring out in full. Deeper channels respond to
particular objects. One whose object never appeared looks quiet, and would be cut off when it does.
"""

import numpy as np
import onnx_ir as ir

from mqa_deploy.engine.int8.statistics import ChannelRange
from mqa_deploy.graph_opt.nodes import attribute, operands

# From stride 16 on. Earlier layers lose more to a coarser grid than they gain.
DEEP_AFTER_HALVINGS = 4
# A deep channel is taken to be able to reach what this share of its tensor's channels stay below, and then some more.
TYPICAL_CHANNEL, MARGIN = 0.75, 1.5
# SiLU and GELU never go below this, so a tensor that stays above it needs no room underneath.
LOWEST_ACTIVATION = -0.3


def with_headroom(ranges: dict[str, ChannelRange], graph: ir.Graph) -> dict[str, ChannelRange]:
    deep = _deep_tensors(graph)
    return {name: _widened(seen) if name in deep else seen for name, seen in ranges.items()}


def _widened(seen: ChannelRange) -> ChannelRange:
    high = np.maximum(seen.high, np.quantile(seen.high, TYPICAL_CHANNEL)) * MARGIN
    return ChannelRange(np.where(seen.low < LOWEST_ACTIVATION, seen.low * MARGIN, seen.low), high)


def _deep_tensors(graph: ir.Graph) -> set[str | None]:
    halvings: dict[ir.Value, int] = {}
    for node in graph:
        before = max((halvings.get(value, 0) for value in operands(node)), default=0)
        stride = max(attribute(node, "strides", [1]))
        halvings.update(dict.fromkeys(node.outputs, before + stride.bit_length() - 1))
    return {value.name for value, count in halvings.items() if count >= DEEP_AFTER_HALVINGS}
