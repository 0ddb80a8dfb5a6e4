"""`verify`, the INT8 gate and the build's check fail every planted defect, and pass sound engines on few images."""

import math
from functools import partial

import cv2
import numpy as np
import onnx
import pytest

from mqa_deploy import Detections, Detector
from mqa_deploy.build.checks import mismatch, outputs_of
from mqa_deploy.build.precision.fp16 import simulate_fp16
from mqa_deploy.build.precision.int8.gate import Gate
from mqa_deploy.build.request import Request
from mqa_deploy.core.onnx_files import read_manifest
from mqa_deploy.datasets import load_dataset
from mqa_deploy.demo.shapes import draw_scene
from mqa_deploy.runtime.tasks.detect import DETECT
from mqa_deploy.runtime.tasks.symptoms import FALSE_ALARM, most_by_chance
from mqa_deploy.targets.tensorrt.graph import graph_for_tensorrt
from mqa_deploy.verify import verify
from tests.support.compare import assert_sound_on_random_subsets
from tests.support.defects import DEFECTS, larger_boxes_at_one_level, lost_class, plant, spoil

TRIANGLE = 2


def write_scenes(folder, count, triangles):
    """Scenes of which only `triangles` show that class."""
    rng, written = np.random.default_rng(11), 0
    while written < count:
        scene = draw_scene(rng, 360, 640)
        if (TRIANGLE in scene.class_id) == (written < triangles):
            cv2.imwrite(str(folder / f"{written}.png"), scene.image)
            written += 1
    return folder


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), 100, triangles=15)


@pytest.fixture(scope="module")
def few_scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("few"), 24, triangles=12)


@pytest.fixture(scope="module")
def engines(onnx_file, cpu_engine, int8_engine, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("engines"), onnx.load(onnx_file)
    half = graph_for_tensorrt(Request(model, read_manifest(model), folder, "fp16"))[0]
    onnx.save(simulate_fp16(half), folder / "fp16.onnx")
    return {"fp32": cpu_engine, "fp16": folder / "fp16.onnx", "int8": int8_engine.path}


@pytest.mark.parametrize("defect", DEFECTS)
def test_verify_fails_a_defect_at_its_widest_tolerances(onnx_file, engines, few_scenes, tmp_path, monkeypatch, defect):
    plant(monkeypatch, "int8", defect)
    (comparison,) = verify([onnx_file, engines["int8"]], few_scenes, save=tmp_path)
    assert comparison.failures and comparison.drawings


def test_verify_names_a_class_that_only_three_images_show(onnx_file, engines, tmp_path, monkeypatch):
    plant(monkeypatch, "int8", lost_class)
    (comparison,) = verify(
        [onnx_file, engines["int8"]], write_scenes(tmp_path, 100, triangles=3), save=tmp_path / "out"
    )
    assert comparison.agreement.recall > 0.95 and "detections of 'triangle' are gone" in comparison.failures[0]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", "fp32"), ("fp16", "half"), ("int8", "int8")])
def test_verify_passes_a_sound_engine_on_any_subset(onnx_file, engines, scenes, precision, tolerance):
    assert_sound_on_random_subsets(onnx_file, engines[precision], sorted(scenes.iterdir()), tolerance)


def test_one_still_object_in_many_frames_counts_once():
    def frames(growth):
        boxes = np.float32([[40 * index, 10, 40 * index + 20, 30] for index in range(11)])
        boxes[:, 2] += growth
        return [Detections(boxes, np.full(11, 0.9, np.float32), np.arange(11), tuple("abcdefghijk"), (360, 640))] * 40

    assert DETECT.compare(frames(0), frames(0.7 * np.eye(11)[0]), "int8")[1] == []
    assert "11 of 11 detections are wider" in DETECT.compare(frames(0), frames(0.7), "int8")[1][0]


@pytest.mark.parametrize(("drift", "count", "passes"), [(0.046, 25, True), (0.046, 1000, False), (0.075, 25, False)])
def test_score_drift_is_judged_with_the_number_of_detections_in_mind(drift, count, passes):
    """A sound NMS-free INT8 engine drifts by 0.03 in all, and by up to 0.046 on 25 detections."""

    def frames(change):
        box, names = np.float32([[10, 10, 50, 50]]), ("a",)
        scores = 0.6 + change * np.resize([1, -1], count)
        return [Detections(box, np.float32([score]), np.array([0]), names, (360, 640)) for score in scores]

    assert (DETECT.compare(frames(0), frames(drift), "int8")[1] == []) == passes


def test_the_gate_fails_every_defect(onnx_file, engines, few_scenes, monkeypatch):
    gate, candidate = Gate(Detector(onnx_file), load_dataset(few_scenes)), Detector(engines["int8"])
    assert not gate.judge(candidate).failures(1.0)
    for defect in DEFECTS:
        plant(monkeypatch, "int8", defect)
        assert gate.judge(candidate).failures(1.0), defect.__name__


@pytest.mark.parametrize("defect", [*DEFECTS, partial(larger_boxes_at_one_level, stride=32)])
def test_the_builds_check_fails_a_defect_at_bf16s_tolerances(onnx_file, defect):
    model = onnx.load(onnx_file)
    manifest, run = read_manifest(model), outputs_of(model)
    assert mismatch(lambda images: spoil(run(images), images, manifest, defect), model, manifest, "bf16")[1]


@pytest.mark.parametrize(("count", "share"), [(1, 0.02), (9, 0.02), (40, 0.15), (300, 0.005)])
def test_the_limit_is_the_binomial_one(count, share):
    def chance_of_more_than(limit):
        return sum(math.comb(count, k) * share**k * (1 - share) ** (count - k) for k in range(limit + 1, count + 1))

    limit = most_by_chance(count, share)
    assert chance_of_more_than(limit) < FALSE_ALARM <= chance_of_more_than(limit - 1)
