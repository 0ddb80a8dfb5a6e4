import numpy as np
import pytest

from mqa_deploy import Detections
from mqa_deploy.runtime.tasks.agreement import TOLERANCES, agree
from mqa_deploy.runtime.tasks.coco_scores import score
from mqa_deploy.runtime.tasks.truth import Truth

BOX, ELSEWHERE = [0, 0, 100, 100], [200, 200, 220, 220]


def found(*rows):
    table = np.reshape(rows, (-1, 6)).astype(np.float32)
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(np.int64), ("a", "b"), (300, 300))


def test_map_of_cases_worked_by_hand():
    truth = [Truth.of([BOX], [0])]
    assert score([found([*BOX, 0.9, 0])], truth).map == pytest.approx(1)
    assert score([found()], truth).map == 0
    # An IoU of 0.72 passes five of the ten thresholds; a better-scored false positive halves the precision.
    accuracy = score([found([*ELSEWHERE, 0.9, 0], [0, 0, 100, 72, 0.8, 0])], truth)
    assert (accuracy.map, accuracy.map50) == pytest.approx((0.25, 0.5))
    assert accuracy.by_size["small"] is None and accuracy.by_class[1]["map"] is None


@pytest.mark.parametrize(
    ("other", "missing", "extra"),
    [
        ([[0.4, 0, 100, 100, 0.2515, 0]], 0, 0),
        ([[*BOX, 0.2495, 0]], 0, 0),
        ([[0.6, 0, 100, 100, 0.251, 0]], 1, 1),
        ([[*BOX, 0.254, 0]], 1, 1),
        ([[*BOX, 0.251, 1]], 1, 1),
        ([[*BOX, 0.251, 0], [*BOX, 0.251, 0]], 0, 1),
        ([], 1, 0),
    ],
)
def test_fp32_agreement(other, missing, extra):
    agreement = agree([found([*BOX, 0.251, 0])], [found(*other)], TOLERANCES["fp32"])
    assert (len(agreement.missing[0]), len(agreement.extra[0])) == (missing, extra)
