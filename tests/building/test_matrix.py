"""A seeded sample of benchmarks/matrix.py: every export that passes its check must build."""

import random

import pytest

from benchmarks.matrix import build, combination

SAMPLE = sorted(random.Random(5).sample(range(150), 12))


def test_the_sample_spans_the_matrix():
    cases = [combination(number) for number in SAMPLE]
    assert {(case.plan.block, case.plan.shift) for case in cases} == {
        ("mqa", False),
        ("window", False),
        ("window", True),
    }
    assert {case.target for case in cases} == {"cpu", "tensorrt"} and {"fp16", "int8"} <= {c.precision for c in cases}
    for axis in (lambda case: case.head, lambda case: case.batch > 1, lambda case: isinstance(case.imgsz, int)):
        assert len(set(map(axis, cases))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("number", SAMPLE)
def test_it_builds(rtx, checkpoint, data_yaml, tmp_path, number):
    case = combination(number)
    manifest = build(case, checkpoint, data_yaml, tmp_path).manifest
    assert (manifest.head, manifest.max_batch, manifest.build.target) == (case.head, case.batch, case.target)
    assert len(manifest.build.attention) == 3 + len(case.plan.at)
