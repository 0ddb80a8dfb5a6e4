"""Our calls, and Polygraphy's, against the real bindings of each TensorRT and CUDA that users have.

Two versions of the bindings cannot share a process, so each runs native_cases.py in one of its own.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from mqa_deploy.build import quantize
from mqa_deploy.demo import ONNX
from tests.support.gpu import bindings

# Python would find the installed `cuda.bindings` through this namespace package too. The first one found wins.
RUN_CASES = """
import sys, cuda
cuda.__path__ = [*sys.argv[2:], *cuda.__path__]
import pytest
sys.exit(pytest.main([sys.argv[1], "-q", "--tb=short", "-p", "no:cacheprovider"]))
"""


@pytest.fixture(scope="module")
def int8_graph(data_yaml, work):
    return quantize(ONNX, data_yaml, work / "native.int8.onnx").path


@pytest.mark.slow
@pytest.mark.parametrize(("tensorrt", "cuda"), [("8.6", "12"), ("10.3", "12"), ("10.16", "13"), ("11", "13")])
def test_building_and_running(machine, int8_graph, tensorrt, cuda):
    if not (bindings.FOLDER / tensorrt).is_dir():
        pytest.skip("needs NVIDIA's bindings: python -m tests.support.gpu.bindings")
    command = [sys.executable, "-c", RUN_CASES, Path(__file__).with_name("native_cases.py")]
    if cuda == "12":
        command.append(bindings.FOLDER / "cuda12" / "cuda")
    settings = {"TENSORRT": tensorrt, "CUDA": cuda, "INT8_GRAPH": str(int8_graph)}
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
