"""`doctor --test`, on the CPU and on stand-in GPUs with planted defects."""

import re

import onnx
import pytest

from mqa_deploy.checking.probes import probe_images
from mqa_deploy.checking.tensors import GraphRun, relative_error
from mqa_deploy.core.onnx_files import read_manifest
from mqa_deploy.demo import ONNX
from mqa_deploy.export import export


def outcomes(report):
    rows = [line for line in report.splitlines() if re.match("pass|FAIL|not run", line)]
    return {(row[8:30].strip(), row[30:45].strip()): row[:8].strip() for row in rows}


def failures(report):
    return {check for check, outcome in outcomes(report).items() if outcome == "FAIL"}


def test_the_bundled_onnx_is_the_bundled_checkpoint(checkpoint, tmp_path):
    fresh, bundled = export(checkpoint, tmp_path / "m.onnx", batch=2), onnx.load(ONNX)
    assert read_manifest(bundled).source["sha256"] == fresh.manifest.source["sha256"]
    feed = {"images": probe_images((2, 160, 256, 3))}
    assert max(map(relative_error, GraphRun(bundled)(feed).values(), GraphRun(fresh.model)(feed).values())) < 1e-4


@pytest.mark.slow
def test_with_no_gpu_cpu_engines_are_tested_without_pytorch(machine, cli, tmp_path):
    for name in ("torch", "ultralytics"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('not installed')")
    report = cli("doctor", "--test").stdout
    assert outcomes(report).pop(("GPU", "")) == "not run" and "Checks: 10 pass, 0 fail, 1 not run" in report
    assert re.search(r"Export checkpoints +no", report) and re.search(r"cpu int8 +time +1080p: letterbox", report)
    assert str(tmp_path) not in report and len(list(tmp_path.glob("[!_]*"))) == 2
    assert failures(cli("doctor", "--test", "--device", "cuda", status=1).stdout) == {("GPU", "")}


@pytest.mark.slow
def test_a_sound_gpu_passes_every_check(plug_in, cli):
    plug_in()
    report = cli("doctor", "--test").stdout
    assert "Checks: 35 pass, 0 fail, 0 not run" in report and "CUDA driver: 12.6" in report
    assert re.search(r"Use the fast GPU path +yes", report)
    assert {subject for subject, _ in outcomes(report)} >= {"TensorRT fp16, plain", "TensorRT int8, fast"}


@pytest.mark.slow
def test_a_crash_in_one_check_stops_no_other(plug_in, cli):
    plug_in(tensorrt=None, defect="letterbox crashes")
    report = cli("doctor", "--test", status=1).stdout
    assert failures(report) == {("CUDA layer, fast", "GPU frames")} and "SIGSEGV" in report
    assert outcomes(report)["TensorRT", ""] == "not run" and "Checks: 10 pass" in report


@pytest.mark.slow
def test_a_fast_path_that_switches_itself_off_fails(plug_in, cli):
    plug_in(tensorrt=None, defect="select_anchors does nothing")
    failed = failures(cli("doctor", "--test", status=1).stdout)
    assert len(failed) == 6 and {subject for subject, _ in failed} == {"CUDA layer, fast"}


@pytest.mark.slow
def test_wrong_answers_fail(plug_in, cli):
    plug_in(tensorrt=None, defect="toy_network does nothing")
    assert ("CUDA layer, plain", "boxes") in failures(cli("doctor", "--test", status=1).stdout)
