"""The detection task: a box and class scores for each anchor. It is always decoded in fp32."""

from collections.abc import Sequence

import numpy as np

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.manifest import Output
from mqa_deploy.runtime.detections import Detections
from mqa_deploy.runtime.letterbox import Letterbox, to_original
from mqa_deploy.runtime.tasks import coco_scores
from mqa_deploy.runtime.tasks.agreement import Agreement
from mqa_deploy.runtime.tasks.base import RELEVANT_LOGIT, Columns, Task, Tensors
from mqa_deploy.runtime.tasks.drawing import Colour, draw_boxes
from mqa_deploy.runtime.tasks.selection import Candidates, Kept
from mqa_deploy.runtime.tasks.symptoms import NOISE, Noise, find_symptoms
from mqa_deploy.runtime.tasks.truth import Truth
from mqa_deploy.runtime.tasks.verdict import compare_overall

# The distances from a cell's centre to a box's four sides, in cells; and the class scores before the sigmoid.
BOXES, LOGITS = "boxes", "logits"
SIDES = ("left", "top", "right", "bottom")
# A box edge that moves by 1 % of its size costs about as much mAP as a score that moves by 0.04.
BOX_WEIGHT = 16


class DetectTask(Task):
    name, score_output = "detect", LOGITS

    def outputs(self, classes: int) -> tuple[Output, ...]:
        return Output(BOXES, len(SIDES)), Output(LOGITS, classes)

    def decode(self, rows: Tensors, anchors: np.ndarray) -> Candidates:
        distances, logits = rows[BOXES], rows[LOGITS]
        if not np.isfinite(distances).all() or np.isnan(logits).any():
            raise DeployError("The network returned values that are not finite. Build the engine again with --fp32.")
        centres, strides = anchors[:, :2], anchors[:, 2:]
        xyxy = np.concatenate([centres - distances[:, :2], centres + distances[:, 2:]], axis=1) * strides
        return Candidates(xyxy, _sigmoid(logits))

    def result(
        self, candidates: Candidates, kept: Kept, letterbox: Letterbox, names: tuple[str, ...], path: str | None
    ) -> Detections:
        xyxy = to_original(candidates.xyxy[kept.rows], letterbox)
        data = {name: values[kept.rows] for name, values in candidates.data.items()}
        return Detections(
            xyxy, kept.confidence, kept.class_id, names, letterbox.original, path, task=self.name, data=data
        )

    def compare(
        self, expected: Sequence[Detections], found: Sequence[Detections], precision: str, conf: float = 0.25
    ) -> tuple[Agreement, list[str]]:
        """Both sides must include detections down to a third of `conf`. `precision` is "fp32", "half" or "int8"."""
        agreement, failures = compare_overall(expected, found, precision, conf)
        return agreement, failures + self.symptoms(expected, found, NOISE[precision], conf)

    def symptoms(
        self, expected: Sequence[Detections], found: Sequence[Detections], noise: Noise, conf: float
    ) -> list[str]:
        return find_symptoms(expected, found, noise, conf)

    def score(self, found: Sequence[Detections], truths: Sequence[Truth]) -> coco_scores.Accuracy:
        return coco_scores.score(found, truths)

    def draw(self, image: np.ndarray, found: Detections, colour: Colour | None = None) -> np.ndarray:
        return draw_boxes(image, found, colour)

    def columns(self, names: Sequence[str]) -> dict[str, Columns]:
        return {
            BOXES: Columns([f"the relative distance to the {side} edge" for side in SIDES], is_relative=True),
            LOGITS: Columns([f"the logit of {name!r}" for name in names], is_relative=False),
        }

    def disturbance(self, found: Tensors, expected: Tensors) -> float:
        """Squared changes of score and of relative box edges, weighted by each anchor's score."""
        anchors = np.flatnonzero(expected[LOGITS][0].max(axis=1) > RELEVANT_LOGIT)
        classes = expected[LOGITS][0, anchors].argmax(axis=1)
        old_score, new_score = (_sigmoid(side[LOGITS][0, anchors, classes]) for side in (expected, found))
        old_box, new_box = expected[BOXES][0, anchors], found[BOXES][0, anchors]
        sizes = np.maximum(np.tile(old_box[:, :2] + old_box[:, 2:], 2), 1)
        moved = np.square((new_box - old_box) / sizes).mean(axis=1)
        return float((old_score * (np.square(new_score - old_score) + BOX_WEIGHT * moved)).sum())


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-np.maximum(logits, -80)))


DETECT = DetectTask()
