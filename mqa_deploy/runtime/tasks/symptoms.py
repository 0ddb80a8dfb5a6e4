"""Telling a model that answers differently from one that merely rounds differently.

A symptom is one way in which a detection can be off, such as "too wide". A sound model at reduced precision shows each
in a small share of its detections. A model fails if, among all detections or those of one class or size, a symptom is
too common for that to be chance. So a few images can expose a gross fault, and cannot condemn a sound model.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mqa_deploy.runtime.detections import Detections
from mqa_deploy.runtime.tasks.agreement import Tolerance, pair_up, pairwise_iou

# The chance that one test fails a sound model. It is tiny since a data set has a test for each class and symptom.
FALSE_ALARM = 1e-6
# Two boxes of a class that overlap this much are the same object, however badly one of them fits.
SAME_OBJECT_IOU = 0.3
# Rounding seldom takes a detection from above the threshold to below a third of it, and the clearer it is, the less so.
# Each pair is a height above the threshold (1 being a score of 1), and the factor on `Noise.share_lost` from there on.
CLEARNESS = ((0, 1.5), (0.15, 1), (0.6, 0.05))
PLACES_ALONG_A_SIDE = 24
# Sizes by the square root of a box's area, over the image's longest side, so that each level of the head has its own.
SIZES = {
    "tiny objects": (0, 0.05),
    "small objects": (0, 0.1),
    "medium objects": (0.1, 0.3),
    "large objects": (0.3, np.inf),
}


class Noise(NamedTuple):
    """What rounding does to a sound model. The shares are upper bounds, with room to spare."""

    score: float
    box: float
    """As a fraction of the box's width or height."""
    share_beyond: float
    """Of detections whose score or box changes by more than that, in any one direction."""
    share_lost: float
    """Of clear detections that have no counterpart at all."""

    def times(self, slack: float) -> "Noise":
        return Noise(self.score * slack, self.box * slack, self.share_beyond, min(self.share_lost * slack, 0.5))


NOISE = {
    "fp32": Noise(score=0.002, box=0.002, share_beyond=0.005, share_lost=0.0005),
    "half": Noise(score=0.03, box=0.015, share_beyond=0.08, share_lost=0.005),
    "int8": Noise(score=0.08, box=0.03, share_beyond=0.15, share_lost=0.02),
}


class _Rows(NamedTuple):
    """One model's detections above the threshold, each beside its counterpart in the other. NaN where it has none."""

    class_id: np.ndarray
    size: np.ndarray
    score: np.ndarray
    is_lost: np.ndarray
    score_change: np.ndarray
    box_change: np.ndarray
    """[n, 4]: of the centre's x and y, the width and the height, as fractions of the box."""
    place: np.ndarray
    """[n, 4]: roughly where the box is, and how large."""


def find_symptoms(
    expected: Sequence[Detections], found: Sequence[Detections], noise: Noise, conf: float = 0.25
) -> list[str]:
    """One sentence for each symptom. Both sides must include detections down to a third of `conf`."""
    names = expected[0].names
    forward, backward = _rows(expected, found, conf), _rows(found, expected, conf)
    findings = []
    for rows, symptom in ((forward, "are gone"), (backward, "are new")):
        height = (rows.score - conf) / max(1 - conf, 1e-9)
        tests = (
            _too_common(rows, names, height > least, rows.is_lost, noise.share_lost * factor, symptom)
            for least, factor in CLEARNESS
        )
        findings.append(next(filter(None, tests), None))
    counted = _each_object_once(forward)
    for symptom, shows in _changes(forward, noise):
        findings.append(_too_common(forward, names, counted, shows, noise.share_beyond, symptom))
    return [finding for finding in findings if finding]


def most_by_chance(count: int, share: float) -> int:
    """How many of `count` cases can show something that has the probability `share`, short of a rare accident."""
    tail = 0.0
    for number in range(count, 0, -1):
        ways = math.lgamma(count + 1) - math.lgamma(number + 1) - math.lgamma(count - number + 1)
        tail += math.exp(ways + number * math.log(share) + (count - number) * math.log1p(-share))
        if tail >= FALSE_ALARM:
            return number
    return 0


def _rows(ours: Sequence[Detections], theirs: Sequence[Detections], conf: float) -> _Rows:
    images = [_rows_of_image(one.take(one.confidence > conf), other) for one, other in zip(ours, theirs, strict=True)]
    return _Rows(*map(np.concatenate, zip(*images, strict=True)))


def _rows_of_image(ours: Detections, theirs: Detections) -> _Rows:
    # Being lost does not depend on the pairing: NMS may keep one box where it kept two.
    overlaps = (pairwise_iou(ours.xyxy, theirs.xyxy) >= SAME_OBJECT_IOU) & (ours.class_id[:, None] == theirs.class_id)
    partners = pair_up(ours, theirs, Tolerance(iou=SAME_OBJECT_IOU))
    paired, boxes = partners >= 0, _centre_and_size(ours.xyxy)
    score_change, box_change = np.full(len(ours), np.nan), np.full((len(ours), 4), np.nan)
    score_change[paired] = theirs.confidence[partners[paired]] - ours.confidence[paired]
    sides = np.maximum(np.tile(boxes[paired, 2:], 2), 1)
    box_change[paired] = (_centre_and_size(theirs.xyxy[partners[paired]]) - boxes[paired]) / sides
    size = np.sqrt(np.abs(boxes[:, 2] * boxes[:, 3])) / max(ours.image_size)
    place = np.rint(boxes / max(ours.image_size) * PLACES_ALONG_A_SIDE)
    is_lost = ~overlaps.any(axis=1) & (boxes[:, 2:] > 0).all(axis=1)  # a box with no area overlaps nothing
    return _Rows(ours.class_id, size, ours.confidence, is_lost, score_change, box_change, place)


def _each_object_once(rows: _Rows) -> np.ndarray:
    """A mask of paired rows. An object that stands still before a camera is rounded the same way in every frame."""
    paired = np.flatnonzero(~np.isnan(rows.score_change))
    _, first = np.unique(np.column_stack([rows.class_id, rows.place])[paired], axis=0, return_index=True)
    return np.isin(np.arange(len(rows.score)), paired[first])


def _centre_and_size(xyxy: np.ndarray) -> np.ndarray:
    return np.concatenate([(xyxy[:, :2] + xyxy[:, 2:]) / 2, xyxy[:, 2:] - xyxy[:, :2]], axis=1)


def _changes(rows: _Rows, noise: Noise) -> Iterator[tuple[str, np.ndarray]]:
    yield f"score lower by over {noise.score:g}", rows.score_change < -noise.score
    yield f"score higher by over {noise.score:g}", rows.score_change > noise.score
    directions = [
        ("further left", "further right"),
        ("higher up", "lower down"),
        ("narrower", "wider"),
        ("shorter", "taller"),
    ]
    for change, (less, more) in zip(rows.box_change.T, directions, strict=True):
        yield f"are {less} by over {noise.box:.1%}", change < -noise.box
        yield f"are {more} by over {noise.box:.1%}", change > noise.box


def _too_common(
    rows: _Rows, names: Sequence[str], counted: np.ndarray, shows: np.ndarray, sound_share: float, symptom: str
) -> str | None:
    """Names the widest group in which the symptom is too common."""
    groups = [("detections", counted)]
    groups += [(name, counted & (rows.size >= low) & (rows.size < high)) for name, (low, high) in SIZES.items()]
    for index in np.unique(rows.class_id[counted & shows]):
        name = names[index] if index < len(names) else index
        groups.append((f"detections of {name!r}", counted & (rows.class_id == index)))
    for group, members in groups:
        count, showing = int(members.sum()), int((members & shows).sum())
        if showing and showing > (allowed := most_by_chance(count, sound_share)):
            return f"{showing} of {count} {group} {symptom} (limit: {allowed})"
    return None
