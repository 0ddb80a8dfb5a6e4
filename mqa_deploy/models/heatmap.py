"""Where in an image a layer is active, for several checkpoints side by side."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import PathLike, check_output
from mqa_deploy.core.manifest import Manifest
from mqa_deploy.export.exporter import describe
from mqa_deploy.export.loading.checkpoint import Checkpoint, load_checkpoint
from mqa_deploy.export.network import RawOutputModel
from mqa_deploy.models.stages import level_of
from mqa_deploy.runtime.letterbox import letterboxed, plan_letterbox
from mqa_deploy.runtime.media.images import load_image
from mqa_deploy.runtime.media.writing import check_image_name, write_image
from mqa_deploy.runtime.tasks.drawing import write_label


def heatmap(
    checkpoints: Sequence[PathLike], image: PathLike, output: PathLike, at: str = "p4", code: Sequence[PathLike] = ()
) -> Path:
    """`at` is a level, meaning the map that the head reads there, which any two models have; or a layer's index."""
    path = Path(output).expanduser()
    background = load_image(image)
    check_output(path, Path(image), *map(Path, checkpoints))
    check_image_name(path)
    panels = []
    for source in checkpoints:
        checkpoint = load_checkpoint(source, code)
        heat, layer = activation_map(checkpoint, load_image(image, checkpoint.channels), at)
        panel = _overlay(heat, background)
        write_label(panel, [checkpoint.path.name, layer], (0, 0), (255, 255, 255))
        panels.append(panel)
    write_image(path, np.hstack(panels))
    return path


def activation_map(checkpoint: Checkpoint, image: np.ndarray, at: str) -> tuple[np.ndarray, str]:
    """The length of each position's feature vector, at the image's own size; and the layer's name."""
    manifest, _ = describe(checkpoint)
    network = RawOutputModel(checkpoint, manifest.head)
    with network.tapped() as taps:
        network.reference(letterboxed(image, manifest))
    name = _layer_at(at, list(taps), checkpoint, manifest)
    heat = taps[name][0].norm(dim=0).numpy()
    return _onto_image(heat, image, manifest), name


def _layer_at(at: str, layer_names: list[str], checkpoint: Checkpoint, manifest: Manifest) -> str:
    head_inputs = zip(manifest.strides, checkpoint.detect.f, strict=True)
    index_by_level = {f"p{level_of(stride)}": index for stride, index in head_inputs}
    text = at.strip().lower()
    index = index_by_level.get(text, text)
    for name in layer_names:
        if name.startswith(f"model.{index} "):
            return name
    levels = ", ".join(index_by_level)
    raise DeployError(f"Got --at {at}; expected {levels} or a layer's index up to {len(layer_names) - 1}.")


def _onto_image(heat: np.ndarray, image: np.ndarray, manifest: Manifest) -> np.ndarray:
    """Enlarge a map to the canvas, cut the padding off, and resize the rest to the image."""
    letterbox = plan_letterbox(image.shape[:2], manifest)
    canvas_height, canvas_width = letterbox.canvas
    on_canvas = cv2.resize(heat, (canvas_width, canvas_height), interpolation=cv2.INTER_CUBIC)
    height, width = letterbox.resized
    unpadded = on_canvas[letterbox.top : letterbox.top + height, letterbox.left : letterbox.left + width]
    image_height, image_width = image.shape[:2]
    return cv2.resize(unpadded, (image_width, image_height))


def _overlay(heat: np.ndarray, background: np.ndarray) -> np.ndarray:
    low, high = np.percentile(heat, (1, 99.5))  # so that a few outliers do not take up the whole colour range
    scaled = np.clip((heat - low) / max(high - low, 1e-12), 0, 1)
    colours = cv2.applyColorMap((255 * scaled).astype(np.uint8), cv2.COLORMAP_TURBO)
    return cv2.addWeighted(background, 0.5, colours, 0.5, 0)
