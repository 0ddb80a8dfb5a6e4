"""Choosing among results."""

import json
import pickle

import numpy as np
import pytest

from mqa_deploy import DeployError, Detections

FOUND = Detections(
    np.arange(16, dtype=np.float32).reshape(4, 4),
    np.array([0.9, 0.8, 0.7, 0.6], np.float32),
    np.array([2, 0, 2, 1]),
    ("cat", "dog", "bird"),
    (40, 60),
    "a.jpg",
)


@pytest.mark.parametrize(
    ("which", "rows"),
    [
        (FOUND.class_name == "bird", [0, 2]),
        (FOUND.class_name != "bird", [1, 3]),
        (FOUND.class_name == "horse", []),
        ((FOUND.class_name == "bird") & (FOUND.confidence < 0.8), [2]),
        (np.isin(FOUND.class_name, ["cat", "dog"]), [1, 3]),
        ([name == "dog" for name in FOUND.class_name], [3]),
        (0, [0]),
        (-1, [3]),
        (FOUND.confidence.argmin(), [3]),
        ([3, 0], [3, 0]),
        ((1, 2), [1, 2]),
        (range(2), [0, 1]),
        ([], []),
        (slice(1, 9), [1, 2, 3]),
        (np.where(FOUND.class_id == 2), [0, 2]),
    ],
)
def test_take_gives_whole_rows(which, rows):
    taken = FOUND.take(which)
    assert taken.xyxy.shape == (len(rows), 4) and len(taken) == len(rows)
    assert taken.to_dict() == {**FOUND.to_dict(), "detections": [FOUND.to_dict()["detections"][row] for row in rows]}


def test_nothing_can_be_filtered_again():
    nothing = FOUND.take([])
    assert nothing.take(nothing.class_name == "cat").xyxy.shape == (0, 4)
    assert nothing.take(nothing.class_name != "cat").xyxy.shape == (0, 4)


@pytest.mark.parametrize(
    ("which", "cause"),
    [
        *[
            (which, "expected an index")
            for which in (True, None, "cat", ["cat"], 0.5, [[0, 1]], [[0], 1], {0}, FOUND.xyxy > 3, slice(0.5))
        ],
        (FOUND.class_name == ["cat"], "expected an index"),
        ([True, False], "2 values for 4"),
        (4, "index 4"),
        ([0, -5], "index -5"),
    ],
)
def test_a_malformed_selection_is_refused(which, cause):
    with pytest.raises(DeployError, match=cause):
        FOUND.take(which)


def test_class_name_is_still_a_list_of_names():
    names, plain = FOUND.class_name, ["bird", "cat", "bird", "dog"]
    assert isinstance(names, list) and (names == plain) is True and (names != plain) is False
    assert (json.dumps(names), repr(names), pickle.loads(pickle.dumps(names))) == (
        json.dumps(plain),
        repr(plain),
        plain,
    )
    assert "cat" in names and names.count("bird") == 2 and not FOUND.take([]).class_name
