"""Faults 17 and 18, streams, run-time options and results."""

import json
import os
import subprocess
import sys
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from ultralytics import YOLO

from mqa_deploy import DeployError, Detector, draw
from mqa_deploy.demo.shapes import draw_scene
from mqa_deploy.runtime.backends import disk_cache
from mqa_deploy.runtime.tasks.drawing import font_file_for
from tests.support.compare import assert_identical, assert_like_ultralytics

SIZES = [(360, 640), (400, 300), (200, 200), (360, 640)] * 4
SCENES = [draw_scene(np.random.default_rng(index), *size).image for index, size in enumerate(SIZES)]


@pytest.fixture(params=["onnx_file", "cpu_engine"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def detect(model):
    with Detector(model) as detector:
        yield detector


def test_every_backend_gives_the_checkpoints_boxes(detect, checkpoint):
    for scene in SCENES[:4]:
        found = detect(scene)
        assert_like_ultralytics(found, YOLO(checkpoint)(scene, verbose=False)[0])
        assert (found.xyxy.dtype, found.confidence.dtype, found.class_id.dtype) == (np.float32, np.float32, np.int64)


def test_eight_threads_give_exactly_the_serial_results(detect):
    serial = [detect(scene) for scene in SCENES]
    copies = [found.xyxy.copy() for found in serial]
    with ThreadPoolExecutor(8) as pool:
        for found, expected in zip(pool.map(detect, SCENES * 10), serial * 10, strict=True):
            assert_identical(found, expected)
    assert all(np.array_equal(found.xyxy, copy) for found, copy in zip(serial, copies, strict=True))


def test_a_stream_keeps_order_even_if_its_source_refills_one_buffer(detect):
    scenes = [scene for scene in SCENES if scene.shape == SCENES[0].shape] * 5

    def refilled(buffer):
        for scene in scenes:
            buffer[:] = scene
            yield buffer

    for found, scene in zip(detect.stream(refilled(np.empty_like(scenes[0]))), scenes, strict=True):
        np.testing.assert_allclose(found.xyxy, detect(scene).xyxy, atol=1e-3)


def test_a_stream_reads_ahead_only_so_far_and_stops_when_dropped(detect):
    taken, before = [], threading.active_count()
    stream = detect.stream(taken.append(1) or SCENES[0] for _ in range(10_000))
    next(stream)
    time.sleep(0.3)
    assert len(taken) <= 2 * (detect.backend.workers + 1) + 2
    stream.close()
    assert threading.active_count() == before


def test_a_result_does_not_wait_for_the_next_frame(detect):
    seen = threading.Event()

    def source():
        yield SCENES[0]
        assert seen.wait(60)
        raise OSError("camera unplugged")

    stream = detect.stream(source())
    assert len(next(stream))
    seen.set()
    with pytest.raises(OSError, match="unplugged"):
        next(stream)


def test_a_bad_image_raises_unless_someone_takes_the_error(detect):
    errors, images = [], [SCENES[0], b"junk", SCENES[1]]
    assert [found.image_size for found in detect.stream(images, on_error=errors.append)] == SIZES[:2]
    assert len(errors) == 1 and detect([]) == []
    with pytest.raises(DeployError):
        detect(images)


def test_options_at_run_time(detect, checkpoint):
    options = {"conf": 0.01, "iou": 0.4, "max_det": 3}
    expected = YOLO(checkpoint)(SCENES[0], classes=[1, 2], agnostic_nms=True, verbose=False, **options)[0]
    assert_like_ultralytics(detect(SCENES[0], classes=["Square", 2], agnostic=True, **options), expected)
    assert len(detect(SCENES[0], classes=[])) == 0
    for bad, cause in [({"conf": 25}, "fraction"), ({"max_det": 0}, "whole number"), ({"classes": "cat"}, "circle")]:
        with pytest.raises(DeployError, match=cause):
            detect(SCENES[0], **bad)


def test_a_closed_detector_and_a_wrong_canvas_say_so(detect, model):
    detect.close()
    with pytest.raises(DeployError, match="closed"):
        detect(SCENES[0])
    with pytest.raises(DeployError, match="up to 256x256"):
        Detector(model, canvas=(512, 512))


def test_cuda_is_never_swapped_for_the_cpu(model, monkeypatch):
    # As onnxruntime-gpu does on a machine with no GPU.
    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
    )
    with pytest.raises(DeployError, match="cuda"):
        Detector(model, device="cuda")


def test_truncated_and_foreign_files_get_their_cause(model, checkpoint, tmp_path):
    broken = tmp_path / model.name
    for content in (model.read_bytes()[:-3000], b"\x89PNG and so on"):
        broken.write_bytes(content)
        with pytest.raises(DeployError, match="truncated, damaged or not"):
            Detector(broken)
    with pytest.raises(DeployError, match="mqa-deploy export"):
        Detector(checkpoint)


def test_a_bf16_engine_on_a_cpu_without_it_says_so(cpu_engine, tmp_path, monkeypatch):
    from mqa_deploy.targets.cpu import openvino_backend as openvino
    from mqa_deploy.targets.cpu.engine_file import CpuEngine

    engine = CpuEngine.load(cpu_engine)
    engine._replace(manifest=engine.manifest.with_build(engine={"float_type": "bf16"})).save(tmp_path / "m.cpu")
    assert zipfile.ZipFile(tmp_path / "m.cpu").namelist() == ["manifest.json", "model.xml", "model.bin"]
    monkeypatch.setattr(openvino, "has_bf16", lambda _: False)
    with pytest.warns(UserWarning, match="will use fp32"):
        assert Detector(tmp_path / "m.cpu").description.endswith("fp32")


def test_the_compile_cache_is_used_bounded_and_optional(cpu_engine, tmp_path, monkeypatch):
    monkeypatch.setenv("MQA_DEPLOY_CACHE", str(tmp_path / "cache"))
    with Detector(cpu_engine) as detect:
        detect.warmup((360, 640))
        expected = detect(SCENES[0])
    blobs = list((tmp_path / "cache").iterdir())
    assert blobs
    with monkeypatch.context() as patched:
        patched.setattr("mqa_deploy.targets.cpu.openvino_backend.read_engine", None)
        assert_identical(Detector(cpu_engine)(SCENES[0]), expected)
    for blob in blobs:
        blob.write_bytes(blob.read_bytes()[:50_000] + bytes(99_000) + blob.read_bytes()[149_000:])
    assert_identical(Detector(cpu_engine)(SCENES[0]), expected)
    monkeypatch.setattr(disk_cache, "MAX_BYTES", int(1.5 * blobs[0].stat().st_size))
    Detector(cpu_engine)(SCENES[1])
    assert len(list((tmp_path / "cache").iterdir())) == 1
    monkeypatch.setenv("MQA_DEPLOY_CACHE", str(cpu_engine))  # a file, so nothing can be written under it
    assert_identical(Detector(cpu_engine)(SCENES[0]), expected)


def test_results_in_other_tools_forms(detect, tmp_path):
    from faster_coco_eval import COCO

    from mqa_deploy.datasets import read_yolo_labels

    found = detect(SCENES[0])
    rows = json.loads(json.dumps(found.to_dict()))["detections"]
    assert [row["class_name"] for row in rows] == [detect.names[index] for index in found.class_id]
    (tmp_path / "a.txt").write_text(found.to_yolo())
    class_id, corners = read_yolo_labels(tmp_path / "a.txt", 3)
    assert class_id == found.class_id.tolist()
    np.testing.assert_allclose(corners * [640, 360, 640, 360], found.xyxy, atol=0.01)
    coco = COCO({"images": [{"id": 7}], "annotations": [], "categories": []}).loadRes(found.to_coco(7, [10, 20, 30]))
    areas = (found.xyxy[:, 2:] - found.xyxy[:, :2]).prod(axis=1)
    np.testing.assert_allclose([note["area"] for note in coco.anns.values()], areas, rtol=1e-4)


def test_supervision_tracks_our_detections(detect):
    from trackers import ByteTrackTracker

    tracker = ByteTrackTracker()
    ids = [
        sorted(tracker.update(found.to_supervision()).tracker_id)
        for found in detect.stream(np.roll(SCENES[0], step, axis=1) for step in range(6))
    ]
    assert ids[-3:] == [list(range(len(detect(SCENES[0]))))] * 3


def test_chinese_labels_are_drawn_as_their_own_glyphs(onnx_file):
    if not font_file_for("圆形"):
        pytest.skip("needs a Chinese font, such as fonts-wqy-microhei")
    found = Detector(onnx_file)(SCENES[0])
    circle, square = (draw(SCENES[0], replace(found, names=(name,) * 3)) for name in ("圆形", "方块"))
    assert not np.array_equal(circle, square)  # as two rows of missing-glyph boxes would be


SOAK = """
import sys, numpy, psutil
from mqa_deploy import Detector
model, frames, process = sys.argv[1], int(sys.argv[2]), psutil.Process()
rng = numpy.random.default_rng(0)
scenes = [rng.integers(0, 256, (*size, 3), "uint8") for size in [(90, 400), (400, 130), (64, 333), (100, 640)]]
with Detector(model) as detect:
    for index, _ in enumerate(detect.stream(scenes[i % 4] for i in range(frames)), 1):
        if index in (1000, frames - 10):
            print(process.memory_info().rss)
for cycle in range(60):
    with Detector(model) as detect:
        detect(scenes[0])
    if cycle in (9, 59):
        print(process.memory_info().rss)
assert "torch" not in sys.modules and "ultralytics" not in sys.modules and "onnx" not in sys.modules
"""


@pytest.mark.slow
def test_memory_is_flat_over_a_long_stream_and_many_opens(model):
    output = subprocess.run(
        [sys.executable, "-c", SOAK, model, "20000"], capture_output=True, text=True, env=os.environ
    )
    assert output.returncode == 0, output.stderr
    early, late, opened, reopened = map(int, output.stdout.split())
    assert late < 1.02 * early and reopened < 1.02 * opened
