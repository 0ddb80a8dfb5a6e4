"""What calibration images do to the float graph, gathered in memory that does not grow with their number."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from mqa_deploy.build.precision.int8.structure import Site
from mqa_deploy.build.precision.int8.weights import weights_of
from mqa_deploy.checking.tensors import GraphRun
from mqa_deploy.core.manifest import INPUT
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.nodes import attribute, operand
from mqa_deploy.runtime.tasks.base import Tensors

PATCHES_PER_IMAGE = 256
# Correlations are kept within blocks of this many inputs, which bounds their size for the widest layers.
BLOCK = 1152


@dataclass
class ChannelRange:
    """Each channel's extremes."""

    low: np.ndarray
    high: np.ndarray

    def add(self, maps: np.ndarray) -> None:
        low, high = maps.min(axis=(0, 2, 3)), maps.max(axis=(0, 2, 3))
        self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)

    @property
    def peak(self) -> np.ndarray:
        return np.maximum(self.high, -self.low)


class PatchMoments:
    """The mean and covariance of the patches that one convolution multiplies by its weights."""

    def __init__(self, conv: ir.Node) -> None:
        weight_shape = weights_of(conv)[0].shape
        self.tensor = operand(conv).name or ""
        self._kernel = weight_shape[2:]
        self._dilations = attribute(conv, "dilations", [1, 1])
        groups = attribute(conv, "group", 1)
        size = groups * int(np.prod(weight_shape[1:]))
        self.blocks = [slice(start, min(start + BLOCK, size)) for start in range(0, size, BLOCK) if groups == 1]
        self._count, self._sum = 0, np.zeros(size)
        self._products = [np.zeros((block.stop - block.start,) * 2, np.float32) for block in self.blocks]

    def add(self, maps: np.ndarray, rng: np.random.Generator) -> None:
        height, width = maps.shape[2:]
        taps = [
            rng.integers(side, size=(PATCHES_PER_IMAGE, 1)) + (np.arange(kernel) - kernel // 2) * dilation
            for side, kernel, dilation in zip((height, width), self._kernel, self._dilations, strict=True)
        ]
        rows, columns = taps[0][:, :, None], taps[1][:, None, :]
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        patches = maps[0][:, rows.clip(0, height - 1), columns.clip(0, width - 1)] * inside
        patches = patches.transpose(1, 0, 2, 3).reshape(PATCHES_PER_IMAGE, -1)
        self._count, self._sum = self._count + len(patches), self._sum + patches.sum(axis=0)
        for block, products in zip(self.blocks, self._products, strict=True):
            part = np.ascontiguousarray(patches[:, block])
            products += part.T @ part

    @property
    def mean(self) -> np.ndarray:
        return self._sum / self._count

    def covariance(self, index: int) -> np.ndarray:
        mean = self.mean[self.blocks[index]]
        return self._products[index] / self._count - np.outer(mean, mean)


Ranges = dict[str, ChannelRange]
"""By the tensor's name."""


class Statistics:
    """Of the images that it has observed so far."""

    def __init__(self, editor: Editor, sites: list[Site]) -> None:
        self._tensors = [name for site in sites for name in site.tensors]
        self._run = GraphRun(ir.to_proto(editor.model), self._tensors)
        self._rng = np.random.default_rng(0)
        self.ranges = self.ranges_on([])
        convs = {name for site in sites for name in site.convs}
        self.patches = {node.name or "": PatchMoments(node) for node in editor.graph if node.name in convs}
        """By the convolution's name."""

    def observe(self, images: Iterable[np.ndarray]) -> None:
        for image in images:
            found = self._run_and_widen(self.ranges, image)
            for moments in self.patches.values():
                moments.add(found[moments.tensor], self._rng)

    def ranges_on(self, images: Iterable[np.ndarray]) -> Ranges:
        """Of these images alone, which are not observed."""
        ranges = {name: ChannelRange(*np.zeros((2, 1), np.float32)) for name in self._tensors}
        for image in images:
            self._run_and_widen(ranges, image)
        return ranges

    def _run_and_widen(self, ranges: Ranges, image: np.ndarray) -> Tensors:
        found = self._run({INPUT: image})
        for name, seen in ranges.items():
            seen.add(found[name])
        return found
