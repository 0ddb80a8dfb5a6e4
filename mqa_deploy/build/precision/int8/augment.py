"""Other scenes made from the few at hand, since calibration images often come from one fixed camera."""

from collections.abc import Callable, Iterator
from itertools import islice, pairwise, product

import cv2
import numpy as np

from mqa_deploy.core.manifest import Canvas
from mqa_deploy.datasets import Dataset


def collage(dataset: Dataset, size: Canvas, channels: int, rng: np.random.Generator) -> np.ndarray:
    """To calibrate on: a grid of parts of the images, each at its own scale and in its own colours and light."""
    result, cells = np.empty((*size, channels), np.uint8), int(rng.choice([1, 1, 2, 2, 3]))
    rows, columns = (np.linspace(0, side, cells + 1).astype(int).tolist() for side in size)
    for (top, bottom), (left, right) in product(pairwise(rows), pairwise(columns)):
        part = _random_part(dataset.read(dataset.images[int(rng.integers(len(dataset.images)))], channels), rng)
        result[top:bottom, left:right] = _relight(_resize(part, (bottom - top, right - left)), rng)
    return result


def variations(dataset: Dataset, size: Canvas, count: int) -> Iterator[np.ndarray]:
    """To judge by: the images as another camera might see them. None of these changes is made for calibration."""
    changes: list[Callable[[np.ndarray], np.ndarray]] = [_closer, _farther, _at_dusk, _overexposed, _in_grey]
    # Each round gives every image the next change, so that no pair comes twice.
    turns = islice(product(range(len(changes)), enumerate(dataset.images)), count)
    for round_number, (index, path) in turns:
        yield changes[(round_number + index) % len(changes)](_cover(dataset.read(path), size))


def _random_part(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    share = rng.uniform(0.3, 1)
    height, width = (max(round(side * share), 1) for side in image.shape[:2])
    top, left = rng.integers(image.shape[0] - height + 1), rng.integers(image.shape[1] - width + 1)
    part = image[top : top + height, left : left + width]
    if rng.random() < 0.5:
        part = part[:, ::-1]
    if rng.random() < 0.25:
        part = np.rot90(part, int(rng.integers(1, 4)))
    return np.ascontiguousarray(part)


def _relight(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    pixels = image.astype(np.float32)
    grey = pixels.mean(axis=2, keepdims=True)
    recoloured = grey + (pixels - grey)[..., rng.permutation(pixels.shape[2])] * rng.uniform(0, 3)
    sharpened = recoloured + (recoloured - np.atleast_3d(cv2.blur(recoloured, (5, 5)))) * rng.uniform(0, 2)
    contrast = rng.uniform(30, 90) / max(float(grey.std()), 4)
    brightness, tint = rng.uniform(70, 170), rng.normal(0, 15, pixels.shape[2])
    return ((sharpened - grey.mean()) * contrast + brightness + tint).clip(0, 255).astype(np.uint8)


def _resize(image: np.ndarray, size: Canvas) -> np.ndarray:
    return np.atleast_3d(cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA))


def _cover(image: np.ndarray, size: Canvas, zoom: float = 1) -> np.ndarray:
    """The middle of the image, filling `size` with its proportions kept."""
    scale = zoom * max(size[0] / image.shape[0], size[1] / image.shape[1])
    height, width = (max(round(side / scale), 1) for side in size)
    top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
    return _resize(image[top : top + height, left : left + width], size)


def _closer(image: np.ndarray) -> np.ndarray:
    return _cover(image, image.shape[:2], zoom=1.6)


def _farther(image: np.ndarray) -> np.ndarray:
    row = np.hstack([image, image[:, ::-1]])
    return _resize(np.vstack([row, row]), image.shape[:2])


def _at_dusk(image: np.ndarray) -> np.ndarray:
    return (image * 0.5).astype(np.uint8)


def _overexposed(image: np.ndarray) -> np.ndarray:
    """Its brightest twentieth is burnt out, however dim it was."""
    return cv2.convertScaleAbs(image, alpha=255 / max(float(np.quantile(image, 0.95)), 16))


def _in_grey(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)
