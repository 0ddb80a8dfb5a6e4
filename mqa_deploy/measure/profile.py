"""Where a model's time goes, by layer and by block."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from mqa_deploy.checking.tensors import layer_of
from mqa_deploy.runtime.backends import Backend
from mqa_deploy.runtime.backends.base import LayerTime
from mqa_deploy.runtime.letterbox import letterboxed


@dataclass(frozen=True)
class Profile:
    """Milliseconds for one frame. Layers are slowest first, and blocks in the network's order."""

    runs_on: str
    canvas: tuple[int, int]
    layers: list[LayerTime]
    blocks: dict[str, float]
    kinds: dict[str, float]


def profile(backend: Backend, frame: np.ndarray, runs: int = 30) -> Profile:
    images = letterboxed(frame, backend.manifest)
    layers = backend.layer_times(images, runs)
    blocks: Counter[str] = Counter()
    kinds: Counter[str] = Counter()
    for layer in layers:
        block = layer_of(layer.name)
        blocks.update({block if block != layer.name else "other": layer.ms})
        kinds.update({layer.kind: layer.ms})
    in_order = sorted(blocks, key=lambda name: (name == "other", len(name), name))
    by_time = sorted(layers, key=lambda layer: -layer.ms)
    return Profile(
        backend.description, images.shape[1:3], by_time, {n: blocks[n] for n in in_order}, dict(kinds.most_common())
    )
