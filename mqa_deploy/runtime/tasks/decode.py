"""From the network's raw outputs to final boxes, in fp32, by Ultralytics' rules."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.manifest import Canvas, Head

# Ultralytics' bounds: candidates that enter NMS, and the least that the NMS-free head keeps before a class filter.
MAX_NMS_CANDIDATES = 30_000
MIN_TOP_K = 300
SCAN_BLOCK = 16


@dataclass(frozen=True)
class Selection:
    """Which detections to keep. `multi_label` lets one box count for several classes, as validation does."""

    conf: float = 0.25
    iou: float = 0.7
    max_det: int = 300
    classes: tuple[int, ...] | None = None
    agnostic: bool = False
    multi_label: bool = False

    def __post_init__(self) -> None:
        for name, value in (("conf", self.conf), ("iou", self.iou)):
            if not isinstance(value, int | float | np.floating) or not 0 <= value <= 1:
                raise DeployError(f"Got {name}={value!r}; expected a fraction from 0 to 1, such as 0.25.")
        if not isinstance(self.max_det, int | np.integer) or self.max_det < 1:
            raise DeployError(f"Got max_det={self.max_det!r}; expected a whole number of 1 or more.")

    @property
    def logit_floor(self) -> float:
        """Just under the logit of `conf`, so that rounding never hides a candidate from the exact test."""
        conf = self.conf * (1 - 1e-5)
        return math.log(conf / (1 - conf)) if conf > 0 else -math.inf


class Candidates(NamedTuple):
    """Anchors that may hold a detection: boxes [n, 4] in canvas pixels and scores [n, classes]."""

    xyxy: np.ndarray
    scores: np.ndarray
    anchors: int = MAX_NMS_CANDIDATES
    """How many the canvas has in all. The NMS-free head never returns more detections than that."""


@lru_cache(maxsize=128)
def anchor_grid(canvas: Canvas, strides: tuple[int, ...]) -> np.ndarray:
    """[anchors, 3]: each cell's centre (x, y), in cells, and its stride; level by level, row by row."""
    levels = []
    for stride in strides:
        rows, columns = np.indices((canvas[0] // stride, canvas[1] // stride)).reshape(2, -1)
        levels.append(np.stack([columns + 0.5, rows + 0.5, np.full(rows.size, stride)], axis=1))
    return np.concatenate(levels).astype(np.float32)


def decode(distances: np.ndarray, logits: np.ndarray, anchors: np.ndarray) -> Candidates:
    """Rows of the `boxes` and `logits` outputs, with their rows of the anchor grid."""
    if not np.isfinite(distances).all() or np.isnan(logits).any():
        raise DeployError("The network returned values that are not finite. Build the engine again with --fp32.")
    centres = anchors[:, :2]
    xyxy = np.concatenate([centres - distances[:, :2], centres + distances[:, 2:]], axis=1) * anchors[:, 2:]
    return Candidates(xyxy, 1 / (1 + np.exp(-np.maximum(logits, -80))))


def decode_above(floor: float, distances: np.ndarray, logits: np.ndarray, anchors: np.ndarray) -> Candidates:
    """Decode only the anchors with a logit above `floor`. NaN passes, so that `decode` reports it."""
    # NumPy finds the maximum of a long run far faster than of many short ones, so whole blocks are ruled out first.
    starts = np.arange(0, len(logits), SCAN_BLOCK)
    busy = starts[~(np.maximum.reduceat(logits.reshape(-1), starts * logits.shape[1]) <= floor)]
    rows = (busy[:, None] + np.arange(SCAN_BLOCK)).ravel()
    rows = rows[rows < len(logits)]
    rows = rows[~(logits[rows] <= floor).all(axis=1)]
    return decode(distances[rows], logits[rows], anchors[rows])._replace(anchors=len(anchors))


def select(candidates: Candidates, head: Head, rules: Selection) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The final (xyxy, confidence, class_id), most confident first."""
    xyxy, scores, anchors = candidates
    every_class = rules.multi_label if head == "nms" else not rules.agnostic
    if every_class:
        rows, class_id = np.nonzero(scores > rules.conf)
    else:
        rows = np.flatnonzero(scores.max(axis=1) > rules.conf)
        class_id = scores[rows].argmax(axis=1)
    confidence = scores[rows, class_id]
    order = np.argsort(-confidence, kind="stable")
    if head == "nms-free":
        order = order[: min(max(rules.max_det, MIN_TOP_K), anchors)]
    if rules.classes is not None:
        order = order[np.isin(class_id[order], rules.classes)]
    if head == "nms":
        order = order[:MAX_NMS_CANDIDATES]
        order = order[_suppress(xyxy[rows[order]], class_id[order], rules)]
    order = order[: rules.max_det]
    return xyxy[rows[order]], confidence[order], class_id[order]


def _suppress(xyxy: np.ndarray, class_id: np.ndarray, rules: Selection) -> np.ndarray:
    """Greedy NMS over boxes sorted by score. Returns at least the first `max_det` survivors' indices."""
    boxes = xyxy.astype(np.float64)
    boxes[:, 2:] -= boxes[:, :2]
    # A box with no area overlaps nothing, but OpenCV counts two of them as equal.
    flat = (boxes[:, 2:] <= 0).any(axis=1)
    boxes[flat] = 1
    group = np.where(flat, -1 - np.arange(len(boxes)), 0 if rules.agnostic else class_id)
    boxes[:, 0] += group * 1e6
    # A box's fate depends only on better ones, so a crowded scene can stop at a prefix.
    count = 4 * rules.max_det
    while True:
        prefix = boxes[:count]
        ranks = np.arange(len(prefix), 0, -1, dtype=np.float32)
        kept = np.asarray(cv2.dnn.NMSBoxes(prefix, ranks, 0, rules.iou), np.intp)  # type: ignore[arg-type]
        if len(kept) >= rules.max_det or count >= len(boxes):
            return kept
        count *= 2
