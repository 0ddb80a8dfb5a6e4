"""Anchors: the cells of the head's levels. Each output of the network has one row for each anchor."""

from functools import lru_cache

import numpy as np

from mqa_deploy.core.manifest import Canvas

SCAN_BLOCK = 16


@lru_cache(maxsize=128)
def anchor_grid(canvas: Canvas, strides: tuple[int, ...]) -> np.ndarray:
    """[anchors, 3]: each cell's centre (x, y), in cells, and its stride; level by level, row by row."""
    levels = []
    for stride in strides:
        rows, columns = np.indices((canvas[0] // stride, canvas[1] // stride)).reshape(2, -1)
        levels.append(np.stack([columns + 0.5, rows + 0.5, np.full(rows.size, stride)], axis=1))
    return np.concatenate(levels).astype(np.float32)


def rows_above(floor: float, logits: np.ndarray) -> np.ndarray:
    """The indices of the rows with a logit above `floor`. NaN counts as above, so that decoding reports it."""
    # NumPy finds the maximum of a long run far faster than of many short ones, so whole blocks are ruled out first.
    starts = np.arange(0, len(logits), SCAN_BLOCK)
    block_is_quiet = np.maximum.reduceat(logits.reshape(-1), starts * logits.shape[1]) <= floor
    rows = (starts[~block_is_quiet, None] + np.arange(SCAN_BLOCK)).ravel()
    rows = rows[rows < len(logits)]
    row_is_quiet = (logits[rows] <= floor).all(axis=1)
    return rows[~row_is_quiet]
