"""The gate: deciding, on images that calibration has not seen, whether a quantised model is still the same detector."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mqa_deploy.checking.on_dataset import VAL_OPTIONS, detect_all, truths_for
from mqa_deploy.core.build_record import GateFigures
from mqa_deploy.core.errors import DeployError
from mqa_deploy.datasets import Dataset
from mqa_deploy.runtime import Detections, Detector
from mqa_deploy.runtime.tasks.agreement import MAX_DRIFT, Tolerance, agree, pairwise_iou
from mqa_deploy.runtime.tasks.base import Task
from mqa_deploy.runtime.tasks.coco_scores import score
from mqa_deploy.runtime.tasks.symptoms import NOISE, Noise
from mqa_deploy.runtime.tasks.truth import Truth

WORKING_CONF = 0.25
MIN_RECALL = 0.93
JACKKNIFE_FOLDS = 8
MIN_DETECTIONS = 20
MIN_CONF = 0.05
DRAWN_IMAGES = 1024
# The median deviation of a labelled edge from the detector's, as a share of the box: measured on COCO train2017.
LABEL_JITTER = 0.032


class GateLimits(NamedTuple):
    drop: float
    drift: float
    recall: float
    noise: Noise

    @classmethod
    def for_max_drop(cls, max_drop: float) -> "GateLimits":
        """A `max_drop` above 1 widens the other limits in proportion."""
        slack = max(max_drop, 1)
        return cls(max_drop, MAX_DRIFT * slack, max(1 - (1 - MIN_RECALL) * slack, 0), NOISE["int8"].times(slack))


@dataclass(frozen=True)
class GateVerdict:
    figures: GateFigures
    symptoms: list[str]
    """Faults of one class, size or direction, which the means above would hide."""

    def failures(self, max_drop: float) -> list[str]:
        figures, limits = self.figures, GateLimits.for_max_drop(max_drop)
        failures = []
        if figures.estimated_drop > max_drop:
            failures.append(f"an estimated {figures.estimated_drop:.2f} mAP is lost (limit: {max_drop:g})")
        if figures.drift > limits.drift:
            failures.append(f"scores drift by {figures.drift:.3f} (limit: {limits.drift:.3f})")
        if figures.recall < limits.recall:
            failures.append(f"only {figures.recall:.0%} of FP32's detections are found (limit: {limits.recall:.0%})")
        if figures.labelled_drop is not None and figures.labelled_drop - 2 * figures.labelled_error > max_drop:
            failures.append(f"{figures.labelled_drop:.2f} mAP is lost on the labels (limit: {max_drop:g})")
        return failures + self.symptoms


class TooFewObjects(DeployError):
    pass


class Gate:
    """FP32's answers on the held-out images, and the labels drawn from them."""

    def __init__(self, reference: Detector, held_out: Dataset) -> None:
        self._held_out = held_out
        self._expected = detect_all(reference, held_out, **VAL_OPTIONS)
        confident = sum(int((one.confidence > WORKING_CONF).sum()) for one in self._expected)
        if confident < MIN_DETECTIONS:
            raise TooFewObjects(
                f"The FP32 model finds {confident} objects in the {len(held_out.images)} held-out images; at least "
                f"{MIN_DETECTIONS} are needed to judge INT8 by. Give --data more images like those it will see: "
                "blank or unrelated ones would also calibrate it wrongly."
            )
        self._truths = truths_for(held_out, self._expected) if held_out.is_labelled else None
        before_nms = detect_all(reference, held_out, conf=MIN_CONF, iou=1.0, max_det=1000, multi_label=True)
        self._drawn = _draw_labels(self._expected, before_nms)
        self._drawn_map = self._score_on_drawn(self._expected)

    def judge(self, candidate: Detector, max_drop: float = 1.0) -> GateVerdict:
        found = detect_all(candidate, self._held_out, **VAL_OPTIONS)
        agreement = agree(self._expected, found, Tolerance(iou=0.5), WORKING_CONF)
        # A partner must come near the threshold, so that halved confidences count as lost detections too.
        recall = float((agreement.score_changes.sum(axis=1) > 0.8 * WORKING_CONF).sum() / agreement.expected)
        drop, error = (
            _labelled_drop(candidate.task, self._expected, found, self._truths) if self._truths else (None, 0.0)
        )
        estimate = self._drawn_map - self._score_on_drawn(found)
        noise = GateLimits.for_max_drop(max_drop).noise
        symptoms = candidate.task.symptoms(_likely(self._expected), _likely(found), noise, WORKING_CONF)
        drift, _ = agreement.drift(WORKING_CONF)
        return GateVerdict(GateFigures(len(found), estimate, drop, error, drift, recall), symptoms)

    def _score_on_drawn(self, found: list[Detections]) -> float:
        return 100 * score([_pooled(one) for one in found] * (len(self._drawn) // len(found)), self._drawn).map


def _draw_labels(expected: list[Detections], before_nms: list[Detections]) -> list[Truth]:
    """Labels as they might be, if FP32 is the best guess at them, drawn many times over.

    Scoring against FP32's own boxes would count every small change as an error. Instead, each detection is real with
    the probability of its score. Its box is the mean of those that NMS merged into it, since keeping another of them
    is no mistake, and its edges are jittered as a labeller's are.
    """
    rng = np.random.default_rng(0)
    guesses = [_best_guess(_pooled(kept), _pooled(every)) for kept, every in zip(expected, before_nms, strict=True)]
    rounds = math.ceil(DRAWN_IMAGES / len(guesses))
    return [_draw_one(guess, rng) for _ in range(rounds) for guess in guesses]


def _best_guess(kept: Detections, before_nms: Detections) -> Detections:
    """Each kept box, replaced by the mean of the boxes that overlap it, weighted by their scores."""
    boxes = np.concatenate([kept.xyxy, before_nms.xyxy])
    # A kept box is among the others too. Its own small vote counts only if it is not.
    scores = np.append(kept.confidence * 1e-3, before_nms.confidence)
    votes = (pairwise_iou(kept.xyxy, boxes) > 0.7) * scores + np.eye(len(kept), len(boxes)) * 1e-9
    return replace(kept, xyxy=votes @ boxes / votes.sum(axis=1, keepdims=True))


def _draw_one(guess: Detections, rng: np.random.Generator) -> Truth:
    real = guess.xyxy[rng.random(len(guess)) < guess.confidence]
    sides = np.tile(real[:, 2:] - real[:, :2], 2)
    sloppiness = rng.lognormal(0, 1, (len(real), 1)).clip(max=6)  # some boxes are labelled far worse than others
    spread = LABEL_JITTER * sloppiness * sides
    return Truth.of(real + rng.normal(0, spread.clip(min=0)), np.zeros(len(real)))


def _labelled_drop(
    task: Task, expected: list[Detections], found: list[Detections], truths: list[Truth]
) -> tuple[float | None, float]:
    """The drop and its jackknife standard error; None if there are too few labelled images to tell."""
    if sum(not truth.is_crowd.all() for truth in truths) < JACKKNIFE_FOLDS:
        return None, 0.0

    def drop(without: int | None) -> float:
        kept = [index for index in range(len(truths)) if index % JACKKNIFE_FOLDS != without]
        before, after = (
            task.score([side[i] for i in kept], [truths[i] for i in kept]).map for side in (expected, found)
        )
        return 100 * (before - after)

    folds = [drop(fold) for fold in range(JACKKNIFE_FOLDS)]
    return drop(None), float(np.std(folds) * (JACKKNIFE_FOLDS - 1) ** 0.5)


def _likely(found: list[Detections]) -> list[Detections]:
    return [one.take(one.confidence > WORKING_CONF / 3) for one in found]


def _pooled(found: Detections) -> Detections:
    """All classes as one, kept apart in space. A mean over classes would be ruled by those with one or two objects."""
    kept = found.take(found.confidence > MIN_CONF)
    gap = 2.0 * kept.image_size[1]
    xyxy = kept.xyxy + kept.class_id[:, None] * [gap, 0, gap, 0]
    return replace(kept, xyxy=xyxy, class_id=np.zeros_like(kept.class_id), names=("any",))
