"""Fixtures for the stand-in GPU, which tests/support/gpu describes."""

import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mqa_deploy import Detector
from mqa_deploy.core.targets import sidecar_of
from mqa_deploy.demo import ONNX
from mqa_deploy.runtime.backends.cuda.driver import find_gpu
from mqa_deploy.targets.tensorrt import library
from tests.support.gpu import Machine
from tests.support.gpu_runs import SCENES


@pytest.fixture(scope="session")
def machine(rtx, tmp_path_factory):
    if not shutil.which("g++") or find_gpu()[0]:
        pytest.skip("needs g++ and no GPU; with a GPU, run make test-gpu")
    return Machine(str(tmp_path_factory.mktemp("gpu")))


@pytest.fixture
def plug_in(machine, monkeypatch, tmp_path):
    """`plug_in(**changes)` gives a stand-in GPU to this process and to those that it starts."""
    drivers = []

    def plug(**changes):
        driver, modules = machine.but(**changes).modules()
        for name, module in modules.items():
            monkeypatch.setitem(sys.modules, name, module)
        for name, value in {**driver.machine.environment(), "MQA_DEPLOY_CACHE": str(tmp_path / "cache")}.items():
            monkeypatch.setenv(name, value)
        library._load.cache_clear()
        drivers.append(driver)
        return driver

    yield plug
    gc.collect()
    library._load.cache_clear()
    assert not [rule for driver in drivers for rule in driver.broken_rules]


@pytest.fixture(scope="session")
def built(machine, work):
    """A real TensorRT-RTX engine, and the graph that it was built from."""
    engine, graph = work / "gpu.engine", work / "gpu-graph.onnx"
    command = [sys.executable, "-m", "mqa_deploy", "build-engine", ONNX, "-o", engine, "--save-onnx", graph]
    subprocess.run(command, env=os.environ | machine.environment(), check=True)
    return engine, graph


@pytest.fixture
def engine(built, tmp_path):
    shutil.copy(sidecar_of(built[0]), tmp_path / "m.engine.json")
    return Path(shutil.copy(built[0], tmp_path / "m.engine"))


@pytest.fixture(scope="session")
def expected(built):
    with Detector(built[1], conf=0.05, threads=1) as detect:
        return [detect(scene) for scene in SCENES]


@pytest.fixture(params=["discrete", "jetson"])
def gpu(request, plug_in):
    return plug_in(is_jetson=request.param == "jetson")
