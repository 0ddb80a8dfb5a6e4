"""Every error that a command reports comes with its limit."""

import re
from dataclasses import replace
from pathlib import Path

import onnx
import pytest

from mqa_deploy.build.precision.int8.gate import GateVerdict
from mqa_deploy.build.report import Built
from mqa_deploy.core.build_record import HELD_OUT, GateFigures, Int8Record
from mqa_deploy.core.onnx_files import read_manifest
from mqa_deploy.demo import ONNX


def test_export_and_optimize(command, checkpoint):
    form = r"Matches {}: largest error \d\.\de[-+]\d\d \(limit 1e-04\)"
    assert re.search(form.format("PyTorch"), command("export", checkpoint, "-o", "m.onnx", "--imgsz", "64x64").stdout)
    assert re.search(form.format("m.onnx"), command("optimize", "m.onnx", "--target", "cpu").stdout)


def test_build_engine_and_verify(command, images):
    built = command("build-engine", ONNX, "--target", "cpu", "--fp32", "-o", "m.cpu").stdout
    assert re.search(r"matches the ONNX: largest error \d\.\d\d% \(limit 0\.1%\)", built)
    verified = command("verify", ONNX, "m.cpu", "--data", images[0].parent).stdout
    assert "Limits of the fp32 tolerance: 99.5% found, 0.5% extra, score drift 0.0400." in verified


@pytest.mark.parametrize("max_drop", [0.5, 1, 3])
def test_the_int8_table_names_the_limits_that_the_gate_applies(command, monkeypatch, max_drop):
    perfect = GateFigures(images=24, estimated_drop=0, labelled_drop=None, labelled_error=0, drift=0, recall=1)
    manifest = read_manifest(onnx.load(ONNX)).with_build(
        int8=Int8Record(0.9, 64, (), {HELD_OUT: perfect}, max_drop=max_drop)
    )
    monkeypatch.setattr("mqa_deploy.build.quantize", lambda *_, **__: Built(Path("m.int8.onnx"), manifest))
    output = command("quantize", ONNX, "--data", "images", "--max-drop", max_drop).stdout
    limits = re.search(r"Limits: mAP lost ([\d.]+) .* score drift ([\d.]+), recall ([\d.]+)%", output)
    drop, drift, recall = map(float, limits.groups())

    def failures(margin):
        figures = replace(perfect, estimated_drop=drop + margin, drift=drift + margin, recall=recall / 100 - margin)
        return GateVerdict(figures, []).failures(max_drop)

    assert not failures(-0.001) and len(failures(0.001)) == 3
