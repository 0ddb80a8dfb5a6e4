"""The rows of a YOLO label file."""

import re
from pathlib import Path

import numpy as np

from mqa_deploy.core.errors import DeployError
from mqa_deploy.datasets.text import read_lines

LabelRow = tuple[float, ...]
BOX_ROW_LENGTH = 5


def read_yolo_labels(path: Path, classes: int, keypoint_numbers: int = 0) -> tuple[list[int], np.ndarray]:
    """Class indices, and corners as fractions of the image. A polygon counts as its bounding box."""
    rows: dict[LabelRow, None] = {}  # a repeated row is one object, as in Ultralytics
    for number, line in enumerate(read_lines(path), 1):
        text = line.partition("#")[0].strip()
        if not text.strip(",; \t"):
            continue
        where = f"{path}, line {number} ({text[:60]!r})"
        row = _numbers(text, where)
        if len(row) == BOX_ROW_LENGTH + keypoint_numbers:
            row = row[:BOX_ROW_LENGTH]
        _check_row(row, classes, where)
        rows[row] = None
    class_ids = [int(row[0]) for row in rows]
    boxes = np.reshape([_corners(row[1:]) for row in rows], (-1, 4))
    return class_ids, boxes


def _numbers(text: str, where: str) -> LabelRow:
    if re.search(r"\d,\d", text) and "." not in text:
        raise DeployError(f"{where}: the numbers have decimal commas; expected points, as in 0.5.")
    try:
        return tuple(float(item) for item in re.split(r"[\s,;]+", text.strip(",;")))
    except ValueError:
        raise DeployError(f"{where}: expected numbers only: class x y width height.") from None


def _check_row(row: LabelRow, classes: int, where: str) -> None:
    if len(row) < BOX_ROW_LENGTH or len(row) % 2 == 0:
        raise DeployError(f"{where}: found {len(row)} numbers; expected class x y width height, or a polygon.")
    if not row[0].is_integer() or not 0 <= row[0] < classes:
        raise DeployError(f"{where}: found the class {row[0]:g}; expected 0 to {classes - 1}.")
    if not all(-0.01 <= item <= 1.01 for item in row[1:]):
        raise DeployError(f"{where}: expected fractions from 0 to 1. Divide pixels by the image's size.")


def _corners(numbers: LabelRow) -> np.ndarray:
    points = np.reshape(numbers, (-1, 2))
    if len(points) > 2:
        return np.concatenate([points.min(axis=0), points.max(axis=0)])
    centre, size = points
    return np.concatenate([centre - size / 2, centre + size / 2])
