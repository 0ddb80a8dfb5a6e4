"""Generated images that exercise a network when no data is at hand."""

import cv2
import numpy as np


def probe_images(shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    """uint8 [batch, height, width, channels]: gradients, shapes and grain, different in every place and image."""
    rng = np.random.default_rng([seed, *shape])
    batch, height, width, channels = shape
    images = []
    for _ in range(batch):
        image = cv2.resize(rng.integers(0, 256, (6, 6, 3), np.uint8), (width, height), interpolation=cv2.INTER_CUBIC)
        for scale in np.geomspace(0.3, 0.01, 60) * max(height, width):
            x, y = int(rng.integers(width)), int(rng.integers(height))
            a, b = (rng.uniform(0.3, 1, 2) * scale).astype(int).tolist()
            colour = rng.integers(0, 256, 3).tolist()
            if rng.random() < 0.5:
                cv2.ellipse(image, (x, y), (a, b), rng.uniform(0, 180), 0, 360, colour, -1)
            else:
                cv2.rectangle(image, (x - a, y - b), (x + a, y + b), colour, -1)
        images.append(cv2.add(image, rng.integers(0, 16, image.shape, np.uint8)))
    return np.ascontiguousarray(np.stack(images)[..., :channels])


def extreme_images(shape: tuple[int, ...]) -> list[np.ndarray]:
    """Black, white, noise and a chequerboard: what drives activations furthest."""
    rows, columns = np.indices(shape[1:3]) // 8
    chequer = np.broadcast_to((rows + columns)[..., None] % 2 * 255, shape)
    noise = np.random.default_rng(0).integers(0, 256, shape)
    return [np.ascontiguousarray(image, np.uint8) for image in (np.zeros(shape), np.full(shape, 255), noise, chequer)]
