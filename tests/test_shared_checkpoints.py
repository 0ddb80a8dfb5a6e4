"""The whole chain on the real checkpoints and COCO images in ../shared."""

import json
import runpy
import shutil
from functools import partial
from itertools import product

import cv2
import numpy as np
import onnx
import pytest
from faster_coco_eval import COCO, COCOeval_faster
from ultralytics import YOLO
from ultralytics.nn.modules import block

from mqa_deploy import Detections, Detector
from mqa_deploy.build import TensorRTOptions, build_engine
from mqa_deploy.build.precision.fp16 import simulate_fp16
from mqa_deploy.datasets import load_dataset
from mqa_deploy.export import export
from mqa_deploy.export.ultralytics_internals import no_downloads
from mqa_deploy.measure.val import validate
from mqa_deploy.models.graft import Plan, graft
from mqa_deploy.runtime.tasks.agreement import Tolerance, agree
from mqa_deploy.runtime.tasks.detect import DETECT
from tests.support.compare import assert_sound_on_random_subsets
from tests.support.defects import larger_boxes_at_one_level, lost_level, plant
from tests.support.records import tensorrt_record

pytestmark = pytest.mark.slow

MQA, STOCK = "yolo26n-mqa.pt", "yolo26n.pt"


@pytest.fixture(scope="module")
def val(shared):
    return load_dataset(shared / "data/coco/coco.yaml")


@pytest.fixture(scope="module")
def exported(shared, tmp_path_factory):
    folder, code = tmp_path_factory.mktemp("shared"), [shared / "checkpoints/user_blocks.py"]

    def make(name, head="nms"):
        path = folder / f"{name}-{head}.onnx"
        return path if path.exists() else export(shared / "checkpoints" / name, path, code=code, head=head).path

    return make


@pytest.fixture(scope="module")
def fp32_map(exported, val):
    return mean_ap(exported(MQA), val)


@pytest.fixture
def ultralytics_model(shared, monkeypatch):
    """Opens a checkpoint as its owner does: with the class pasted into Ultralytics."""

    def load(path):
        with monkeypatch.context() as patched:
            theirs = runpy.run_path(str(shared / "checkpoints/user_blocks.py"))["MobileMQA"]
            patched.setattr(block, "MobileMQA", theirs, raising=False)
            return YOLO(shared / "checkpoints" / path)

    return load


def predictions(model, paths, **options):
    results = (model(path, verbose=False, **options)[0] for path in paths)
    return [
        Detections(r.boxes.xyxy.numpy(), r.boxes.conf.numpy(), r.boxes.cls.numpy(), (), r.orig_shape) for r in results
    ]


def mean_ap(model, val, **options):
    with Detector(model, **options) as detect:
        return 100 * validate(detect, val).map


@pytest.mark.parametrize("head", ["nms", "nms-free"])
@pytest.mark.parametrize("name", [MQA, STOCK])
def test_the_onnx_returns_ultralytics_detections(exported, ultralytics_model, val, name, head):
    expected = predictions(ultralytics_model(name), val.images, nms=head == "nms" and None)
    with Detector(exported(name, head)) as detect:
        agreement = agree(expected, detect(val.images), Tolerance(pixels=0.5, score=0.002))
    assert agreement.expected > 1000 and agreement.recall >= 0.995 and agreement.extra_share <= 0.005


def test_fp16_and_the_cpu_engine_keep_the_map_and_the_engine_is_lean(rtx, exported, val, fp32_map, tmp_path):
    model, graph, options = exported(MQA), tmp_path / "graph.onnx", TensorRTOptions(86, [(640, 640)])
    kernels = build_engine(model, precision="fp16", tensorrt=options, save_onnx=graph).kernels[0]
    assert len(kernels) <= 130 and sum(kernel.is_attention for kernel in kernels) == 4
    assert sum(kernel.bytes_moved for kernel in kernels) < 165e6  # Ultralytics' export
    onnx.save(simulate_fp16(onnx.load(graph)), graph)
    assert abs(mean_ap(graph, val) - fp32_map) <= 0.2
    assert_sound_on_random_subsets(model, graph, val.images[:120], "half")
    assert abs(mean_ap(build_engine(model, target="cpu").path, val) - fp32_map) <= 0.2


@pytest.mark.parametrize(("target", "allowed"), [("cpu", 0.3), ("tensorrt", 0.5)])
def test_int8_from_the_calibration_folder_alone(rtx, shared, exported, val, fp32_map, tmp_path, target, allowed):
    model, graph = exported(MQA), tmp_path / "graph.onnx"
    options, data = TensorRTOptions(sm=86 if target == "tensorrt" else None), shared / "data/coco/images/calib"
    built = build_engine(model, target=target, precision="int8", data=data, tensorrt=options, save_onnx=graph)
    runnable = built.path if built.was_run else graph
    assert built.manifest.build.int8.share >= 0.9 and (target == "cpu" or tensorrt_record(built).precision_share >= 0.9)
    assert not built.manifest.build.int8.narrow_images
    assert fp32_map - mean_ap(runnable, val) <= allowed
    expected, found = (Detector(one, conf=0.1)(val.images) for one in (model, runnable))
    assert agree(expected, found, Tolerance(iou=0.5)).drift()[0] < 0.02
    assert_sound_on_random_subsets(model, runnable, val.images[:200], "int8")


def test_int8_calibrated_on_one_camera_holds_on_other_scenes(shared, exported, val, fp32_map, tmp_path):
    video = cv2.VideoCapture(str(shared / "data/video/one-by-one-person-detection.mp4"))
    for number in range(1, int(video.get(cv2.CAP_PROP_FRAME_COUNT))):
        _, frame = video.read()
        if number % 11 == 0:
            cv2.imwrite(str(tmp_path / f"{number}.jpg"), frame)
    built = build_engine(exported(MQA), tmp_path / "m.cpu", target="cpu", precision="int8", data=tmp_path)
    assert built.manifest.build.int8.narrow_images
    assert fp32_map - mean_ap(built.path, val) <= 1.0


def test_a_defect_at_any_one_level_is_found(exported, val, monkeypatch):
    """On the stock model: the MQA checkpoint finds next to nothing at stride 8."""
    detect = Detector(exported(STOCK), conf=0.25 / 3, canvas=(640, 640))
    expected = detect(images := val.images[:100])
    for defect, stride in product((lost_level, larger_boxes_at_one_level), (8, 16, 32)):
        plant(monkeypatch, "fp32", partial(defect, stride=stride))
        assert DETECT.compare(expected, detect(images), "int8")[1], (defect.__name__, stride)


def test_val_agrees_with_ultralytics_saved_predictions(shared, exported, ultralytics_model, tmp_path):
    copy = shutil.copytree(shared / "data/coco", tmp_path / "set", ignore=shutil.ignore_patterns("calib"))
    (copy / "labels").chmod(0o755)
    with no_downloads():
        options = {"rect": False, "save_json": True, "plots": False, "project": tmp_path, "name": "run"}
        ultralytics_model(MQA).val(data=copy / "coco.yaml", **options)
    truth, rows = COCO(copy / "instances_val.json"), json.loads((tmp_path / "run/predictions.json").read_text())
    ids = sorted(truth.cats)
    evaluation = COCOeval_faster(
        truth, truth.loadRes([{**r, "category_id": ids[r["category_id"] - 1]} for r in rows]), "bbox"
    )
    evaluation.run()
    with Detector(exported(MQA), canvas=(640, 640)) as detect:
        ours = validate(
            detect, load_dataset(copy / "images/val", annotations=copy / "instances_val.json", names=detect.names)
        )
    print(f"square canvas: ours {100 * ours.map:.2f}, Ultralytics {100 * evaluation.stats[0]:.2f}")
    assert abs(ours.map - evaluation.stats[0]) <= 0.003


def test_a_default_graft_gives_the_base_models_detections(shared, ultralytics_model, val, tmp_path):
    grafted, _ = graft(shared / "checkpoints" / STOCK, tmp_path / "g.pt", Plan(("p4", "p5"), (8,)))
    before, after = (predictions(ultralytics_model(path), val.images[:20]) for path in (STOCK, grafted))
    assert all(
        np.array_equal(a.xyxy, b.xyxy) and np.array_equal(a.confidence, b.confidence)
        for a, b in zip(before, after, strict=True)
    )
