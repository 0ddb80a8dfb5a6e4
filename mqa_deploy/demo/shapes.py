"""Generated images of circles, squares and triangles, with their labels."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from mqa_deploy.core.files import write_files
from mqa_deploy.runtime import Detections
from mqa_deploy.runtime.media.writing import write_image

NAMES = ("circle", "square", "triangle")
SIZES = ((360, 640), (300, 400), (320, 320), (480, 360))


class Scene(NamedTuple):
    image: np.ndarray
    xyxy: np.ndarray
    class_id: np.ndarray


def draw_scene(rng: np.random.Generator, height: int, width: int) -> Scene:
    """Up to six bright shapes that do not overlap, on a dark mottled ground."""
    ground = rng.integers(0, 130, (4, 4, 3), dtype=np.uint8)
    image = cv2.resize(ground, (width, height), interpolation=cv2.INTER_CUBIC)
    boxes: list[tuple[int, int, int, int]] = []
    classes = []
    for _ in range(6):
        side = min(int(max(height, width) * rng.uniform(0.08, 0.4)), height - 2, width - 2)
        left, top = int(rng.integers(width - side)), int(rng.integers(height - side))
        right, bottom = left + side, top + side
        if any(left < x2 and x1 < right and top < y2 and y1 < bottom for x1, y1, x2, y2 in boxes):
            continue
        class_id = int(rng.integers(len(NAMES)))
        colour = rng.permutation([rng.integers(200, 256), rng.integers(256), rng.integers(256)]).tolist()
        if NAMES[class_id] == "circle":
            cv2.circle(image, (left + side // 2, top + side // 2), side // 2, colour, -1, cv2.LINE_AA)
        elif NAMES[class_id] == "square":
            cv2.rectangle(image, (left, top), (right, bottom), colour, -1)
        else:
            corners = np.array([(left, bottom), (right, bottom), (left + side // 2, top)])
            cv2.fillConvexPoly(image, corners, colour, cv2.LINE_AA)
        boxes.append((left, top, right, bottom))
        classes.append(class_id)
    grain = np.asarray(rng.integers(0, 12, image.shape, dtype=np.uint8))
    image = cv2.add(image, grain)
    return Scene(image, np.array(boxes, np.float32), np.array(classes))


def write_dataset(folder: Path, train: int, val: int, seed: int = 1) -> Path:
    """Scenes of several proportions in YOLO's layout. Returns the data YAML."""
    rng = np.random.default_rng(seed)
    for split, count in (("train", train), ("val", val)):
        for index in range(count):
            size = SIZES[index % len(SIZES)]
            image, xyxy, class_id = draw_scene(rng, *size)
            labels = Detections(xyxy, np.ones(len(xyxy)), class_id, NAMES, size).to_yolo()
            write_image(folder / "images" / split / f"{index:04}.jpg", image)
            write_files({folder / "labels" / split / f"{index:04}.txt": labels.encode()}, durable=False)
    path = folder / "shapes.yaml"
    write_files({path: f"train: images/train\nval: images/val\nnames: [{', '.join(NAMES)}]\n".encode()})
    return path
