"""Faults 8, 9, 14 and 18."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest

from mqa_deploy import DeployError, Detector
from mqa_deploy.build import TensorRTOptions, build_engine, quantize
from mqa_deploy.build.precision.int8 import quantiser, search
from mqa_deploy.build.precision.int8.gate import Gate
from mqa_deploy.build.precision.int8.quantiser import Quantiser
from mqa_deploy.build.request import Request
from mqa_deploy.checking.tensors import GraphRun, relative_error, rms_error
from mqa_deploy.core.build_record import HELD_OUT
from mqa_deploy.core.onnx_files import read_manifest
from mqa_deploy.datasets import Dataset, load_dataset
from mqa_deploy.graph_opt import optimize
from mqa_deploy.measure.val import validate
from mqa_deploy.runtime.backends.base import Runner
from mqa_deploy.runtime.letterbox import letterboxed
from mqa_deploy.runtime.media.images import load_image
from mqa_deploy.targets.cpu.build import SCHEME as CPU_SCHEME
from mqa_deploy.targets.cpu.compiled_backend import CompiledRunner
from mqa_deploy.targets.cpu.engine_file import CpuEngine
from mqa_deploy.targets.tensorrt.graph import SCHEME as TENSORRT_SCHEME
from mqa_deploy.targets.tensorrt.graph import graph_for_tensorrt
from tests.support.records import tensorrt_record


def mean_ap(model, data):
    with Detector(model) as detect:
        return 100 * validate(detect, load_dataset(data)).map


@pytest.fixture(scope="module")
def canvases(onnx_file, images):
    return [letterboxed(load_image(path), read_manifest(onnx.load(onnx_file))) for path in images]


def test_a_cpu_engine_keeps_its_accuracy_and_reports_it(int8_engine, onnx_file, data_yaml):
    record = int8_engine.manifest.build.int8
    assert record.share >= 0.9 and record.calibration_images == 48 and len(int8_engine.latency_ms) == 2
    assert record.judged_on[HELD_OUT].labelled_drop is not None
    counts = {name: figures.images for name, figures in record.judged_on.items()}
    assert counts == {HELD_OUT: 16, "variations of them": 40, "val images": 24}
    assert mean_ap(int8_engine.path, data_yaml) > mean_ap(onnx_file, data_yaml) - 2


def test_openvino_really_runs_it_in_integers(int8_engine, canvases, monkeypatch):
    monkeypatch.setattr("mqa_deploy.targets.cpu.run.instruction_set", lambda: None)
    with Detector(int8_engine.path) as detect:
        kinds = [layer.kind for layer in detect.backend.layer_times(canvases[0], 1) if layer.kind.startswith("Conv")]
    assert sum(kind.endswith(("u8", "i8")) for kind in kinds) > len(kinds) / 2


@pytest.mark.slow
def test_the_tensorrt_graph_is_made_here_and_built_there(rtx, onnx_file, data_yaml, tmp_path):
    unlabelled = shutil.copytree(data_yaml.parent / "images" / "train", tmp_path / "photos")
    made = quantize(onnx_file, unlabelled, tmp_path / "q.onnx")
    assert made.manifest.build.int8.judged_on[HELD_OUT].labelled_drop is None
    model = onnx.load(made.path)
    onnx.checker.check_model(model, full_check=True)
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    made_by = {node.output[0]: node for node in model.graph.node}
    for node in (node for node in model.graph.node if node.op_type == "DequantizeLinear"):
        scale, zero = constants[node.input[1]], constants[node.input[2]]
        assert zero.dtype == np.int8 and not zero.any() and node.output[0] not in ("boxes", "logits")
        quantise = made_by[node.input[0]]  # TensorRT 8 takes no INT8 constant
        if (weights := constants.get(quantise.input[0])) is not None:
            assert weights.dtype == np.float32 and scale.shape == weights.shape[:1] and node.attribute[0].i == 0
            steps = weights / scale[:, None, None, None]
            assert np.abs(steps - steps.round()).max() < 1e-3 and np.abs(steps).max().round() == 127
        else:
            assert scale.size == 1
    assert mean_ap(made.path, data_yaml) > mean_ap(onnx_file, data_yaml) - 2
    built = build_engine(made.path, tensorrt=TensorRTOptions(sm=86))
    assert tensorrt_record(built).precision_share == pytest.approx(made.manifest.build.int8.share, abs=0.01)


def test_int8_constants_as_release_0_1_0_wrote_them_become_float_weights(onnx_file, canvases, tmp_path):
    model = onnx.load(onnx_file)
    calibrated = Quantiser(optimize(model, "tensorrt").model, TENSORRT_SCHEME, canvases[:4])
    older, manifest = calibrated.quantise(calibrated.sites), replace(read_manifest(model), precision="int8")
    newer, feed = graph_for_tensorrt(Request(older, manifest, tmp_path, None))[0], {"images": canvases[0]}
    for graph, has_int8_weights in ((older, True), (newer, False)):
        weights = [tensor for tensor in graph.graph.initializer if len(tensor.dims) == 4]
        assert any(tensor.data_type == onnx.TensorProto.INT8 for tensor in weights) == has_int8_weights
    assert rms_error(GraphRun(newer)(feed)["logits"], GraphRun(older)(feed)["logits"]) < 1e-6


@pytest.mark.parametrize(("target", "scheme"), [("cpu", CPU_SCHEME), ("tensorrt", TENSORRT_SCHEME)])
def test_equalising_changes_nothing_and_no_single_site_changes_much(onnx_file, canvases, target, scheme):
    model = optimize(onnx.load(onnx_file), target).model
    calibrated, feed = Quantiser(model, scheme, canvases), {"images": canvases[0]}
    expected = GraphRun(model)(feed)["logits"]
    assert relative_error(GraphRun(calibrated.float_model)(feed)["logits"], expected) < 1e-4
    for site in calibrated.sites[::3]:
        assert rms_error(GraphRun(calibrated.quantise([site]))(feed)["logits"], expected) < 0.1


@pytest.mark.parametrize(("count", "cause"), [(40, "finds 0 objects"), (5, "16 or more")])
def test_black_frames_and_too_few_are_refused(onnx_file, tmp_path, count, cause):
    for index in range(count):
        cv2.imwrite(str(tmp_path / f"{index}.png"), np.zeros((360, 640, 3), np.uint8))
    with pytest.raises(DeployError, match=cause):
        build_engine(onnx_file, tmp_path / "m.cpu", target="cpu", precision="int8", data=tmp_path)
    assert not (tmp_path / "m.cpu").exists()


@pytest.mark.slow
def test_a_collapsed_model_fails_the_build(onnx_file, data_yaml, tmp_path, monkeypatch):
    grid = Quantiser._grid
    monkeypatch.setattr(Quantiser, "_grid", lambda *a: grid(*a)._replace(scale=np.asarray(grid(*a).scale * 100)))
    monkeypatch.setattr(search, "SHARES", (0.91, 0.5))
    with pytest.raises(DeployError, match=r"failed the gate.*No engine was written"):
        build_engine(onnx_file, tmp_path / "m.cpu", target="cpu", precision="int8", data=data_yaml)
    assert not list(tmp_path.iterdir())


@pytest.fixture
def dim_images(data_yaml, tmp_path):
    """A data set whose train split is much darker than its val split."""
    copy = shutil.copytree(data_yaml.parent, tmp_path / "data")
    for path in (copy / "images" / "train").iterdir():
        cv2.imwrite(str(path), cv2.convertScaleAbs(cv2.imread(str(path)), alpha=0.62))
    return copy


@pytest.mark.slow
def test_calibration_on_dim_images_holds_on_bright_ones(onnx_file, data_yaml, dim_images, tmp_path):
    built = build_engine(
        onnx_file, tmp_path / "m.cpu", target="cpu", precision="int8", data=dim_images / "images/train"
    )
    assert built.manifest.build.int8.narrow_images
    assert mean_ap(built.path, data_yaml) > mean_ap(onnx_file, data_yaml) - 2


@pytest.mark.slow
def test_the_gate_sees_a_fault_that_the_calibration_images_never_show(onnx_file, dim_images, tmp_path, monkeypatch):
    def blind_in_bright_light(runner):
        outputs = runner.infer()
        is_blind = runner.manifest.precision == "int8" and runner.images.max() > 200
        runner._outputs = {**outputs, "logits": outputs["logits"] - 30} if is_blind else outputs

    for kind in (Runner, CompiledRunner):
        monkeypatch.setattr(kind, "run", blind_in_bright_light)
    monkeypatch.setattr(search, "SHARES", (0.8,))
    with pytest.raises(DeployError, match="failed the gate") as refusal:
        build_engine(onnx_file, tmp_path / "m.cpu", target="cpu", precision="int8", data=dim_images / "shapes.yaml")
    assert "on the val images" in str(refusal.value) and "on the variations" in str(refusal.value)
    assert "on the held-out" not in str(refusal.value)


@pytest.mark.slow
def test_a_ruinous_layer_goes_back_to_float(onnx_file, data_yaml, tmp_path, monkeypatch):
    """Its share is above what the first attempt may leave in float, so only a later one can pass."""
    grid = Quantiser._grid

    def coarse(self, site):
        is_largest = site is max(self.sites, key=lambda one: one.share)
        return grid(self, site)._replace(scale=np.asarray(grid(self, site).scale * (100 if is_largest else 1)))

    monkeypatch.setattr(quantiser.Quantiser, "_grid", coarse)
    monkeypatch.setattr(search, "SHARES", (0.99, 0.7, 0.5))
    built = build_engine(onnx_file, tmp_path / "m.cpu", target="cpu", precision="int8", data=data_yaml)
    assert 0.5 <= built.manifest.build.int8.share < 0.9


def test_halved_confidences_fail_though_map_holds(onnx_file, images):
    class Timid(Detector):
        def stream(self, *arguments, **options):
            return (replace(found, confidence=found.confidence / 2) for found in super().stream(*arguments, **options))

    gate = Gate(Detector(onnx_file), Dataset(images))
    verdict = gate.judge(Timid(onnx_file))
    assert abs(verdict.figures.labelled_drop) < 0.1 and "scores drift" in " ".join(verdict.failures(1.0))
    assert gate.judge(Detector(onnx_file)).failures(0.0) == []


@pytest.mark.slow
def test_openvino_without_vnni_gets_seven_bits_and_refuses_eight(
    int8_engine, onnx_file, data_yaml, images, cli, tmp_path
):
    avx2 = {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    if int8_engine.manifest.build.engine["weight_bits"] != 8 or os.uname().machine != "x86_64":
        pytest.skip("needs an x86 CPU with VNNI")
    engine = CpuEngine.load(int8_engine.path)
    record = {**engine.manifest.build.engine, "runs_on": "OpenVINO"}
    engine._replace(manifest=engine.manifest.with_build(engine=record), program=b"").save(tmp_path / "eight.cpu")
    assert "VNNI" in cli("predict", "eight.cpu", images[0], env=avx2, status=1).stderr
    # With the instruction set capped, OpenVINO may still claim bf16, which no real AVX2 CPU does.
    script = (
        "from mqa_deploy.targets.cpu import build; build.has_bf16 = lambda _: False\n"
        "from mqa_deploy.cli import main; main()"
    )
    arguments = ["build-engine", onnx_file, "--target", "cpu", "--int8", "--data", data_yaml, "-o", tmp_path / "m.cpu"]
    subprocess.run([sys.executable, "-c", script, *arguments], env={**os.environ, **avx2}, check=True)
    assert "weight_bits: 7" in cli("inspect", "m.cpu").stdout


CALIBRATE = """
import sys, onnx
from mqa_deploy.build.precision.int8.quantiser import Quantiser
from mqa_deploy.targets.cpu.build import SCHEME
from mqa_deploy.checking.probes import probe_images
Quantiser(onnx.load(sys.argv[1]), SCHEME, (probe_images((1, 256, 256, 3), i) for i in range(int(sys.argv[2]))))
"""


@pytest.mark.slow
def test_calibration_memory_does_not_grow_with_the_images(onnx_file):
    from mqa_deploy.measure.bench import first_result

    few, many = (first_result(CALIBRATE, str(onnx_file), str(count))[1] for count in (40, 400))
    assert many < 1.1 * few
