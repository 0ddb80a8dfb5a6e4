"""Making up for calibration images that are narrow, such as the frames of one fixed camera.

Made-up images show whether they are: they drive the network harder than narrow images do. In that case they join the
calibration, and the deep channels also get headroom. Those respond to particular objects, and one whose object never
appeared would be cut off when it does. Both cost precision, so varied images get neither.
"""

from collections.abc import Callable, Iterable

import numpy as np
import onnx_ir as ir

from mqa_deploy.build.precision.int8.statistics import ChannelRange, Ranges, Statistics
from mqa_deploy.graph_opt.nodes import attribute, operands

# From stride 16 on. Earlier layers lose more to a coarser grid than they gain.
DEEP_AFTER_HALVINGS = 4
# A deep channel is taken to be able to reach what this share of its tensor's channels stay below, and then some more.
TYPICAL_CHANNEL, MARGIN = 0.75, 1.5
# SiLU and GELU never go below this, so a tensor that stays above it needs no room underneath.
LOWEST_ACTIVATION = -0.3
# The share of deep channels that the made-up images drive harder than the user's do. Up to the first figure, the
# user's images count as varied; from the second on, as one scene. COCO measures about 0.15, and a fixed camera 0.74.
VARIED, NARROW = 0.3, 0.6
# The first layers respond to contrast and colour. Images lack those if the made-up ones drive a tenth of the early
# channels this many times harder. COCO measures about 1.35.
DULL = 1.5


def widen_if_narrow(statistics: Statistics, made_up: Callable[[], Iterable[np.ndarray]], graph: ir.Graph) -> bool:
    """`statistics` has observed the user's images. Returns whether they were narrow."""
    own, other = statistics.ranges, statistics.ranges_on(made_up())
    deep = _deep_tensors(graph) & set(own)
    outdone = _share_outdone(own, other, deep)
    if outdone <= VARIED and _dullness(own, other, set(own) - deep) <= DULL:
        return False
    statistics.observe(made_up())
    strength = float(np.interp(outdone, (VARIED, NARROW), (0, 1)))
    for name in deep:
        statistics.ranges[name] = _widened(statistics.ranges[name], strength)
    return True


def _share_outdone(own: Ranges, other: Ranges, names: set[str]) -> float:
    outdone = [other[name].high > own[name].high for name in names]
    return float(np.concatenate(outdone).mean()) if names else 0


def _dullness(own: Ranges, other: Ranges, names: set[str]) -> float:
    ratios = [other[name].peak / np.maximum(own[name].peak, 1e-3) for name in names]
    return float(np.quantile(np.concatenate(ratios), 0.9)) if names else 0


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
