"""Fixtures for the stand-in GPU, which tests/support/gpu describes."""

import gc
import shutil
import sys

import pytest

from mqa_deploy.runtime.backends.cuda.driver import find_gpu
from mqa_deploy.targets.tensorrt import library
from tests.support.gpu import Machine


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
