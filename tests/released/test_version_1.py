"""Files that release 0.1.0 wrote, in format version 1, open whole. `v1/` holds its samples of the demo model."""

import json
import zipfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from mqa_deploy import DeployError, Detector
from mqa_deploy.build import build_engine
from mqa_deploy.core.manifest_json import FORMAT_VERSION, manifest_from_json, manifest_to_json, read_record
from mqa_deploy.export import export
from mqa_deploy.targets.cpu import openvino_backend
from mqa_deploy.targets.tensorrt.engine_file import TensorRTRecord

V1 = Path(__file__).with_name("v1")
EXPECTED = json.loads((V1 / "expected.json").read_text())
STORED_MANIFESTS = {
    "shapes.engine.json": (V1 / "shapes.engine.json").read_bytes(),
    **{name: zipfile.Path(V1 / name, "manifest.json").read_bytes() for name in ("shapes.cpu", "shapes-int8.cpu")},
}
# The engines computed in bf16 where they were recorded, which not every CPU does.
pytestmark = pytest.mark.filterwarnings("ignore:This engine was built for bf16")


def assert_expected_detections(model, name, pixels):
    with Detector(model, conf=0.5) as detect:
        found = detect(V1 / "scene.png")
    assert found.class_id.tolist() == EXPECTED[name]["class_id"]
    np.testing.assert_allclose(found.xyxy, EXPECTED[name]["xyxy"], atol=pixels)
    np.testing.assert_allclose(found.confidence, EXPECTED[name]["confidence"], atol=0.002)


def leaves(value):
    if isinstance(value, dict | list):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in leaves(item)]
    return [value]


@pytest.mark.parametrize(("name", "pixels"), [("shapes.onnx", 0.01), ("shapes.cpu", 0.3)])
def test_it_gives_the_recorded_detections(name, pixels):
    assert_expected_detections(V1 / name, name, pixels)


def test_the_int8_engine_gives_them_wherever_its_products_fit(monkeypatch):
    if openvino_backend.int8_saturates():  # 0.1.0 refused it here too, so its graph is then run without integer kernels
        with pytest.raises(DeployError, match="VNNI"):
            Detector(V1 / "shapes-int8.cpu")(V1 / "scene.png")
        settings = openvino_backend.OpenVinoBackend._settings
        monkeypatch.setattr(openvino_backend, "int8_saturates", lambda: False)
        monkeypatch.setattr(
            openvino_backend.OpenVinoBackend, "_settings", lambda *a: {**settings(*a), "LP_TRANSFORMS_MODE": "NO"}
        )
    assert_expected_detections(V1 / "shapes-int8.cpu", "shapes-int8.cpu", 0.5)


def test_its_onnx_builds(tmp_path):
    built = build_engine(V1 / "shapes.onnx", tmp_path / "m.cpu", target="cpu", precision="fp32")
    assert_expected_detections(built.path, "shapes.onnx", 0.02)


def test_its_grafted_checkpoint_exports(tmp_path):
    """A graft starts out with the detections of its base."""
    assert_expected_detections(export(V1 / "grafted.pt", tmp_path / "m.onnx").path, "shapes.onnx", 0.02)


@pytest.mark.slow
def test_its_export_of_the_real_model_opens(shared, tmp_path):
    image = shared / "data/coco/images/calib/000000000544.jpg"
    fresh = export(
        shared / "checkpoints/yolo26n-mqa.pt", tmp_path / "m.onnx", code=[shared / "checkpoints/user_blocks.py"]
    )
    expected, found = Detector(fresh.path)(image), Detector(shared / "released/v1/yolo26n-mqa.onnx")(image)
    assert len(found) > 3
    np.testing.assert_allclose(found.xyxy, expected.xyxy, atol=0.05)


@pytest.mark.parametrize("name", STORED_MANIFESTS)
def test_the_upgrade_loses_no_value(name):
    stored = json.loads(STORED_MANIFESTS[name])
    manifest = manifest_from_json(STORED_MANIFESTS[name], name)
    upgraded = json.loads(manifest_to_json(manifest))
    assert (stored.pop("format_version"), upgraded["format_version"]) == (1, FORMAT_VERSION)
    left = leaves(upgraded)
    for value in leaves(stored):
        left.remove(value)
    assert manifest_from_json(json.dumps(upgraded), name) == manifest


def test_a_tensorrt_manifest_keeps_what_the_runtime_needs():
    build = manifest_from_json(STORED_MANIFESTS["shapes.engine.json"], "it").build
    record = read_record(TensorRTRecord, build.engine)
    assert (record.module, record.profiles[1][2], record.dla) == ("tensorrt_rtx", (1, 256, 256, 3), None)
    assert record.plan_sha256.startswith("119369b8") and asdict(build.attention[1])["keys"] == 49


@pytest.fixture
def fields():
    return json.loads(manifest_to_json(manifest_from_json(STORED_MANIFESTS["shapes-int8.cpu"], "it")))


def test_keys_that_a_later_release_adds_are_passed_over(fields):
    expected = manifest_from_json(json.dumps(fields), "it")
    fields["licence"] = fields["build"]["signed_by"] = fields["build"]["int8"]["method"] = "new"
    assert manifest_from_json(json.dumps(fields), "it") == expected


@pytest.mark.parametrize(
    "change",
    [
        {"format_version": 0},
        {"format_version": "2"},
        {"names": "circle"},
        {"imgsz": [256]},
        {"strides": [8, -16]},
        {"head": "other"},
        {"fixed_canvas": "no"},
        {"outputs": []},
        {"build": {"int8": {"share": 1}}},
        {"format_version": 1, "build": [3]},
        {"format_version": 1, "build": {"int8": "yes"}},
    ],
)
def test_a_wrong_value_is_reported_as_damage(fields, change):
    with pytest.raises(DeployError, match="damaged"):
        manifest_from_json(json.dumps({**fields, **change}), "it")


def test_a_later_version_asks_for_an_upgrade(fields):
    with pytest.raises(DeployError, match="Upgrade mqa-deploy"):
        manifest_from_json(json.dumps({**fields, "format_version": FORMAT_VERSION + 1}), "it")
