"""What the labels say about one image, whichever format they came in."""

from typing import Any, NamedTuple

import numpy as np


class Truth(NamedTuple):
    """One image's labelled objects, in its pixels."""

    xyxy: np.ndarray
    class_id: np.ndarray
    is_crowd: np.ndarray
    area: np.ndarray

    @classmethod
    def of(cls, xyxy: Any, class_id: Any) -> "Truth":
        boxes = np.asarray(xyxy, np.float64).reshape(-1, 4)
        area = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
        return cls(boxes, np.asarray(class_id, np.int64), np.zeros(len(boxes), bool), area)
