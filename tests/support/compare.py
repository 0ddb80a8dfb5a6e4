import numpy as np

from mqa_deploy import Detector
from mqa_deploy.runtime.tasks.detect import DETECT


def assert_like_ultralytics(found, result, pixels=0.05, score=1e-4):
    boxes = result.boxes
    assert len(found) == len(boxes)
    np.testing.assert_allclose(found.confidence, boxes.conf, atol=score)
    if len(found):
        same_class = found.class_id[:, None] == boxes.cls.numpy()
        distance = np.abs(found.xyxy[:, None] - boxes.xyxy.numpy()).max(axis=2)
        assert np.where(same_class, distance, np.inf).min(axis=1).max() <= pixels


def assert_same_rows_in_any_order(found, result, pixels=0.05, score=1e-4):
    """Each detection on either side has one on the other with its class, its box and its score.

    This suits untrained models, whose equal scores come in any order. Both sides must have kept every anchor.
    """
    ours = np.column_stack([found.xyxy, found.confidence, found.class_id])
    theirs = result.boxes.data.numpy()
    allowed = [pixels] * 4 + [score, 0]
    assert len(ours) == len(theirs) > 0
    for rows, others in ((ours, theirs), (theirs, ours)):
        for row in rows:
            assert (np.abs(others - row) <= allowed).all(axis=1).any(), f"nothing matches {row}"


def assert_identical(first, second):
    for name in ("xyxy", "confidence", "class_id"):
        np.testing.assert_array_equal(getattr(first, name), getattr(second, name))


def assert_sound_on_random_subsets(reference, engine, paths, tolerance):
    """`verify`'s verdict on 50 subsets of 5 to 100 images, small ones being as likely as large."""
    expected, found = (Detector(model, conf=0.25 / 3, max_det=1000)(paths) for model in (reference, engine))
    rng = np.random.default_rng(0)
    for size in np.geomspace(5, 100, 50).round().astype(int):
        chosen = rng.choice(len(paths), size, replace=False)
        _, failures = DETECT.compare([expected[i] for i in chosen], [found[i] for i in chosen], tolerance)
        assert not failures, (size, failures)
