"""Where in an image a layer is active, for several checkpoints side by side."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import PathLike, check_output
from mqa_deploy.export.exporter import describe
from mqa_deploy.export.loading.checkpoint import Checkpoint, load_checkpoint
from mqa_deploy.export.network import RawOutputModel
from mqa_deploy.runtime.letterbox import letterboxed, plan_letterbox
from mqa_deploy.runtime.media.images import load_image
from mqa_deploy.runtime.media.writing import check_image_name, write_image
from mqa_deploy.runtime.tasks.drawing import write_label


def heatmap(
    checkpoints: Sequence[PathLike], image: PathLike, output: PathLike, at: str = "p4", code: Sequence[PathLike] = ()
) -> Path:
    """`at` is a level, meaning the map that the head reads there, which any two models have; or a layer's index."""
    path, background, panels = Path(output).expanduser(), load_image(image), []
    check_output(path, Path(image), *map(Path, checkpoints))
    check_image_name(path)
    for source in checkpoints:
        checkpoint = load_checkpoint(source, code)
        heat, layer = activation_map(checkpoint, load_image(image, checkpoint.channels), at)
        low, high = np.percentile(heat, (1, 99.5))
        levels = (255 * np.clip((heat - low) / max(high - low, 1e-12), 0, 1)).astype(np.uint8)
        panels.append(cv2.addWeighted(background, 0.5, cv2.applyColorMap(levels, cv2.COLORMAP_TURBO), 0.5, 0))
        write_label(panels[-1], [checkpoint.path.name, layer], (0, 0), (255, 255, 255))
    write_image(path, np.hstack(panels))
    return path


def activation_map(checkpoint: Checkpoint, image: np.ndarray, at: str) -> tuple[np.ndarray, str]:
    """The length of each position's feature vector, at the image's own size; and the layer's name."""
    manifest, _ = describe(checkpoint)
    levels = {f"p{stride.bit_length() - 1}": f for stride, f in zip(manifest.strides, checkpoint.detect.f, strict=True)}
    network, text = RawOutputModel(checkpoint, manifest.head), at.strip().lower()
    with network.tapped() as taps:
        network.reference(letterboxed(image, manifest))
    name = next((name for name in taps if name.startswith(f"model.{levels.get(text, text)} ")), None)
    if name is None:
        raise DeployError(f"Got --at {at}; expected {', '.join(levels)} or a layer's index up to {len(taps) - 1}.")
    letterbox = plan_letterbox(image.shape[:2], manifest)
    on_canvas = cv2.resize(taps[name][0].norm(dim=0).numpy(), letterbox.canvas[::-1], interpolation=cv2.INTER_CUBIC)
    (height, width), top, left = letterbox.resized, letterbox.top, letterbox.left
    return cv2.resize(on_canvas[top : top + height, left : left + width], image.shape[1::-1]), name
