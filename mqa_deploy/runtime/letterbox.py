"""Where an image sits on the network's canvas, and putting it there."""

from typing import NamedTuple

import cv2
import numpy as np

from mqa_deploy.core.manifest import Canvas, Manifest

PADDING = 114


class Letterbox(NamedTuple):
    """Sizes are (height, width)."""

    original: tuple[int, int]
    resized: tuple[int, int]
    canvas: Canvas

    @property
    def top(self) -> int:
        return (self.canvas[0] - self.resized[0]) // 2

    @property
    def left(self) -> int:
        return (self.canvas[1] - self.resized[1]) // 2


def plan_letterbox(original: tuple[int, int], manifest: Manifest, canvas: Canvas | None = None) -> Letterbox:
    """Fit an image as Ultralytics' predict does: on the smallest canvas that holds it, unless one is fixed."""
    limit = canvas or manifest.imgsz
    gain = min(limit[0] / original[0], limit[1] / original[1])
    height, width = (max(round(side * gain), 1) for side in original)
    if canvas is None and not manifest.fixed_canvas:
        limit = (height + -height % manifest.step, width + -width % manifest.step)
    return Letterbox(original, (height, width), limit)


def common_canvases(manifest: Manifest) -> list[Canvas]:
    """The canvases of square, 16:9, 4:3 and upright 9:16 images."""
    return list(dict.fromkeys(plan_letterbox(size, manifest).canvas for size in ((1, 1), (9, 16), (3, 4), (16, 9))))


def paint(image: np.ndarray, letterbox: Letterbox, canvas: np.ndarray) -> None:
    """Resize `image` [h, w, C] straight into `canvas` [H, W, C], and pad around it."""
    height, width = letterbox.resized
    top, left = letterbox.top, letterbox.left
    canvas[:top] = canvas[top + height :] = PADDING
    canvas[:, :left] = canvas[:, left + width :] = PADDING
    inside = canvas[top : top + height, left : left + width]
    cv2.resize(image, (width, height), dst=inside, interpolation=cv2.INTER_LINEAR)


def letterboxed(image: np.ndarray, manifest: Manifest, canvas: Canvas | None = None) -> np.ndarray:
    """An image as the network's input, [1, H, W, C]."""
    letterbox = plan_letterbox(image.shape[:2], manifest, canvas)
    batch = np.empty(manifest.input_shape(letterbox.canvas), np.uint8)
    paint(image, letterbox, batch[0])
    return batch


def to_original(xyxy: np.ndarray, letterbox: Letterbox) -> np.ndarray:
    """Boxes in canvas pixels -> boxes in the original image's pixels, clipped to it."""
    (height, width), (resized_height, resized_width) = letterbox.original, letterbox.resized
    offset = np.array([letterbox.left, letterbox.top] * 2, np.float32)
    gain = np.array([resized_width / width, resized_height / height] * 2, np.float32)
    return np.minimum(np.maximum((xyxy - offset) / gain, 0), np.array([width, height] * 2, np.float32))
