"""`build-engine` with TensorRT-RTX's real builder, on a machine with the stand-in GPU."""

import json
import sys
from pathlib import Path

import polygraphy.cuda
import pytest

from mqa_deploy import DeployError, Detector
from mqa_deploy.build import build_engine
from mqa_deploy.demo import ONNX
from mqa_deploy.runtime.backends.cuda.driver import InputMemory
from mqa_deploy.targets.tensorrt.polygraphy_setup import show_polygraphy_the_cuda_runtime


def test_an_engine_is_run_compared_and_timed(plug_in, tmp_path):
    gpu = plug_in()
    built = build_engine(ONNX, tmp_path / "m.engine", precision="fp16")
    assert built.was_run and 0 < built.error < 0.01 and list(built.latency_ms) == ["fp16"] and gpu.graph_launches


def test_a_turing_card_can_load_what_it_has_just_built(plug_in, tmp_path):
    plug_in(sm=75)
    assert build_engine(ONNX, tmp_path / "m.engine", precision="fp16").was_run
    with pytest.raises(DeployError, match="no fp32 MatMul for SM 75"):
        build_engine(ONNX, tmp_path / "m.engine")


def test_a_card_that_is_too_old_is_refused_before_the_build(plug_in, tmp_path):
    plug_in(sm=61)
    with pytest.raises(DeployError, match=r"This GPU is SM 61.*--target cpu"):
        build_engine(ONNX, tmp_path / "m.engine", precision="fp16")


def test_polygraphy_shows_that_the_engine_is_at_fault(plug_in, tmp_path):
    plug_in(defect="the engine is wrong")
    with pytest.raises(DeployError, match=r"(?s)does not match the ONNX.*fault is in the engine.*--fp32"):
        build_engine(ONNX, tmp_path / "m.engine", precision="fp16")
    assert not list(tmp_path.glob("m.*"))


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["stale input", "dead context"])
def test_polygraphy_shows_that_our_cuda_layer_is_at_fault(plug_in, tmp_path, monkeypatch, fault):
    def upload(*_):
        gpu.sticky_error = gpu.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS if fault == "dead context" else None

    gpu = plug_in()
    monkeypatch.setattr(InputMemory, "upload", upload)
    with pytest.raises(DeployError, match="fault is in mqa-deploy's CUDA layer"):
        build_engine(ONNX, tmp_path / "m.engine", precision="fp16")


def test_a_graph_that_cuda_graphs_cannot_hold_still_builds_and_runs(plug_in, images, tmp_path):
    gpu = plug_in(defect="no capture")
    built = build_engine(ONNX, tmp_path / "m.engine")
    assert "cannot be replayed as a CUDA graph" in str(built.details) and gpu.graph_launches == 0
    assert len(Detector(built.path)(images[0])) == len(Detector(ONNX)(images[0])) > 0


@pytest.mark.slow
def test_the_chain_on_the_shared_checkpoint(plug_in, shared, cli, tmp_path):
    plug_in()
    checkpoints, images = shared / "checkpoints", sorted((shared / "data/coco/images/val").iterdir())[:12]
    cli("export", checkpoints / "yolo26n-mqa.pt", "--code", checkpoints / "user_blocks.py", "-o", "m.onnx")
    assert "The engine was run and matches" in cli("build-engine", "--fp16").stdout
    record = json.loads((tmp_path / "m.engine.json").read_text())["build"]["engine"]
    assert record["kernels"][0] <= 130 and record["fused_attentions"] == 4
    lines = cli("predict", "m.engine", *images, "--json").stdout.splitlines()
    assert len(lines) == len(images) and sum(len(json.loads(line)["detections"]) for line in lines) > 20
    (tmp_path / "images.txt").write_text("\n".join(map(str, images)))
    cli("verify", "m.onnx", "m.engine", "--data", "images.txt")


def test_polygraphy_finds_the_real_cuda_runtime_where_pip_put_it(rtx, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", "")
    show_polygraphy_the_cuda_runtime()
    assert Path(polygraphy.cuda.Cuda().handle._name).is_relative_to(sys.prefix)
