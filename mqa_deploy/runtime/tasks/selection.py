"""Choosing the final detections among the candidates, by Ultralytics' rules."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

import cv2
import numpy as np

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.manifest import Head

# Ultralytics' bounds: candidates that enter NMS, and the least that the NMS-free head keeps before a class filter.
MAX_NMS_CANDIDATES = 30_000
MIN_TOP_K = 300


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
    data: Mapping[str, np.ndarray] = MappingProxyType({})
    """Any further values that the task has for each candidate."""


class Kept(NamedTuple):
    """The detections among the candidates, most confident first. One row may be kept for several classes."""

    rows: np.ndarray
    class_id: np.ndarray
    confidence: np.ndarray


def class_ids(names: Sequence[str], wanted: int | str) -> list[int]:
    """By exact name, else by name in any letter case, else by index."""
    text = str(wanted).strip()
    if isinstance(wanted, str):
        exact = [index for index, name in enumerate(names) if name == text]
        in_any_case = [index for index, name in enumerate(names) if name.casefold() == text.casefold()]
        if exact or in_any_case:
            return exact or in_any_case
    if text.isdecimal() and int(text) < len(names):
        return [int(text)]
    known = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
    raise DeployError(f"No class {wanted!r}; expected an index under {len(names)} or one of: {known}")


def select(candidates: Candidates, head: Head, rules: Selection) -> Kept:
    xyxy, scores = candidates.xyxy, candidates.scores
    # Whether an anchor can count for each of its classes, or only for its best one.
    every_class = rules.multi_label if head == "nms" else not rules.agnostic
    if every_class:
        rows, class_id = np.nonzero(scores > rules.conf)
    else:
        rows = np.flatnonzero(scores.max(axis=1) > rules.conf)
        class_id = scores[rows].argmax(axis=1)
    confidence = scores[rows, class_id]
    order = np.argsort(-confidence, kind="stable")
    if head == "nms-free":
        order = order[: min(max(rules.max_det, MIN_TOP_K), candidates.anchors)]
    if rules.classes is not None:
        order = order[np.isin(class_id[order], rules.classes)]
    if head == "nms":
        order = order[:MAX_NMS_CANDIDATES]
        order = order[_suppress(xyxy[rows[order]], class_id[order], rules)]
    order = order[: rules.max_det]
    return Kept(rows[order], class_id[order], confidence[order])


def _suppress(xyxy: np.ndarray, class_id: np.ndarray, rules: Selection) -> np.ndarray:
    """Greedy NMS over boxes sorted by score. Returns at least the first `max_det` survivors' indices."""
    boxes = xyxy.astype(np.float64)
    boxes[:, 2:] -= boxes[:, :2]
    # A box with no area overlaps nothing, but OpenCV counts two of them as equal.
    flat = (boxes[:, 2:] <= 0).any(axis=1)
    boxes[flat] = 1
    group = np.where(flat, -1 - np.arange(len(boxes)), 0 if rules.agnostic else class_id)
    boxes[:, 0] += group * 1e6  # groups lie far apart, so that one NMS serves them all
    # A box's fate depends only on better ones, so a crowded scene can stop at a prefix.
    count = 4 * rules.max_det
    while True:
        prefix = boxes[:count]
        ranks = np.arange(len(prefix), 0, -1, dtype=np.float32)
        kept = np.asarray(cv2.dnn.NMSBoxes(prefix, ranks, 0, rules.iou), np.intp)  # type: ignore[arg-type]
        if len(kept) >= rules.max_det or count >= len(boxes):
            return kept
        count *= 2
