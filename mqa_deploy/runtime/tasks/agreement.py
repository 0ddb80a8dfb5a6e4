"""Comparing two models' detections, one by one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mqa_deploy.runtime.detections import Detections


class Tolerance(NamedTuple):
    """When two detections of one class count as the same, and how many may be left over."""

    pixels: float = np.inf
    iou: float = 0.0
    score: float = np.inf
    unmatched: float = 0.0


MAX_DRIFT = 0.04
TOLERANCES = {
    "fp32": Tolerance(pixels=0.5, score=0.002, unmatched=0.005),
    "half": Tolerance(iou=0.8, score=0.1, unmatched=0.03),
    "int8": Tolerance(iou=0.6, score=0.25, unmatched=0.08),
}


def tolerance_name(*precisions: str) -> str:
    """Models are compared by the tolerance of the least precise among them. "half" serves fp16 and bf16."""
    if "int8" in precisions:
        return "int8"
    return "fp32" if set(precisions) == {"fp32"} else "half"


@dataclass(frozen=True)
class Agreement:
    """`missing` and `extra` hold, for each image, the indices of detections at the threshold with no partner."""

    expected: int
    missing: list[np.ndarray]
    extra: list[np.ndarray]
    score_changes: np.ndarray
    """For each partnered detection of the reference: (its score, the partner's less its own)."""
    corner_error: float
    """The largest among partners, in pixels."""

    @property
    def recall(self) -> float:
        return 1 - sum(map(len, self.missing)) / max(self.expected, 1)

    @property
    def extra_share(self) -> float:
        return sum(map(len, self.extra)) / max(self.expected, 1)

    def drift(self, confident: float = 0.5) -> tuple[float, float]:
        """(mean absolute change, mean signed change) of the scores from `confident` up."""
        changes = self.score_changes[self.score_changes[:, 0] >= confident, 1]
        return (float(np.abs(changes).mean()), float(changes.mean())) if len(changes) else (0.0, 0.0)


def pairwise_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    overlap = np.maximum(sides, 0).prod(axis=2)
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(axis=1) for boxes in (first, second)]
    return overlap / np.maximum(areas[0][:, None] + areas[1] - overlap, 1e-9)


def pair_up(expected: Detections, found: Detections, tolerance: Tolerance) -> np.ndarray:
    """For each expected detection, most confident first, the index of its partner, or -1."""
    iou = pairwise_iou(expected.xyxy, found.xyxy)
    gap = np.abs(expected.confidence[:, None] - found.confidence)
    allowed = (expected.class_id[:, None] == found.class_id) & (iou >= tolerance.iou) & (gap <= tolerance.score)
    allowed &= np.abs(expected.xyxy[:, None] - found.xyxy).max(axis=2) <= tolerance.pixels
    partners = np.full(len(expected), -1)
    for index in np.flatnonzero(allowed.any(axis=1)):
        if allowed[index].any():
            partners[index] = np.where(allowed[index], iou[index] - gap[index], -np.inf).argmax()
            allowed[:, partners[index]] = False
    return partners


def agree(
    expected: Sequence[Detections], found: Sequence[Detections], tolerance: Tolerance, conf: float = 0.25
) -> Agreement:
    """Detections under `conf` can be partners but need none, so a score that just crosses it is no disagreement."""
    missing, extra, changes, corner_error = [], [], [np.empty((0, 2))], 0.0
    for ours, theirs in zip(expected, found, strict=True):
        partners, counts = pair_up(ours, theirs, tolerance), ours.confidence > conf
        missing.append(np.flatnonzero(counts & (partners < 0)))
        extra.append(np.setdiff1d(np.flatnonzero(theirs.confidence > conf), partners))
        paired = counts & (partners >= 0)
        scores = ours.confidence[paired]
        changes.append(np.stack([scores, theirs.confidence[partners[paired]] - scores], axis=1))
        corner_error = np.abs(ours.xyxy[paired] - theirs.xyxy[partners[paired]]).max(initial=corner_error)
    total = sum(int((one.confidence > conf).sum()) for one in expected)
    return Agreement(total, missing, extra, np.concatenate(changes), float(corner_error))
