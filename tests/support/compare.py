import numpy as np


def assert_like_ultralytics(found, result, pixels=0.05, score=1e-4, ties=False):
    """`ties` is for untrained models, whose equal scores may be picked in any order."""
    boxes = result.boxes
    assert len(found) == len(boxes)
    np.testing.assert_allclose(found.confidence, boxes.conf, atol=score)
    if len(found) and not ties:
        same_class = found.class_id[:, None] == boxes.cls.numpy()
        distance = np.abs(found.xyxy[:, None] - boxes.xyxy.numpy()).max(axis=2)
        assert np.where(same_class, distance, np.inf).min(axis=1).max() <= pixels


def assert_identical(first, second):
    for name in ("xyxy", "confidence", "class_id"):
        np.testing.assert_array_equal(getattr(first, name), getattr(second, name))
