"""Where a model's time goes, by layer and by block."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mqa_deploy.checking.tensors import layer_of
from mqa_deploy.core.files import PathLike
from mqa_deploy.measure.frames import USUAL_FRAME, frame_to_time
from mqa_deploy.measure.reports import check_report, optional_path, write_json
from mqa_deploy.runtime.backends import Backend, DeviceOptions, open_backend
from mqa_deploy.runtime.backends.base import LayerTime
from mqa_deploy.runtime.letterbox import letterboxed

# The block of the layers whose names point to no layer of the PyTorch model.
OTHER = "other"


@dataclass(frozen=True)
class Profile:
    """Milliseconds for one frame. Layers are slowest first, and blocks in the network's order."""

    runs_on: str
    canvas: tuple[int, int]
    layers: list[LayerTime]
    blocks: dict[str, float]
    kinds: dict[str, float]


def profile_file(
    model: PathLike,
    *,
    image: PathLike | None = None,
    size: tuple[int, int] = USUAL_FRAME,
    json_file: PathLike | None = None,
    device: str | None = None,
    threads: int | None = None,
) -> Profile:
    """Profile an ONNX file or an engine on `image`, or else on a generated frame of `size` (height, width)."""
    model = Path(model).expanduser()
    json_file = optional_path(json_file)
    check_report(json_file, [model], [optional_path(image)])
    with closing(open_backend(model, DeviceOptions(device, threads))) as backend:
        found = profile(backend, frame_to_time(image, size))
    if json_file:
        write_json(json_file, {**vars(found), "layers": [layer._asdict() for layer in found.layers]})
    return found


def profile(backend: Backend, frame: np.ndarray, runs: int = 30) -> Profile:
    images = letterboxed(frame, backend.manifest)
    layers = backend.layer_times(images, runs)
    return Profile(
        runs_on=backend.description,
        canvas=images.shape[1:3],
        layers=sorted(layers, key=lambda layer: layer.ms, reverse=True),
        blocks=_by_block(layers),
        kinds=_by_kind(layers),
    )


def _by_block(layers: Sequence[LayerTime]) -> dict[str, float]:
    times: dict[str, float] = defaultdict(float)
    for layer in layers:
        block = layer_of(layer.name)
        times[OTHER if block == layer.name else block] += layer.ms
    # Shorter names come first, so that model.9 is before model.10.
    in_order = sorted(times, key=lambda block: (block == OTHER, len(block), block))
    return {block: times[block] for block in in_order}


def _by_kind(layers: Sequence[LayerTime]) -> dict[str, float]:
    times: dict[str, float] = defaultdict(float)
    for layer in layers:
        times[layer.kind] += layer.ms
    return dict(sorted(times.items(), key=lambda item: item[1], reverse=True))
