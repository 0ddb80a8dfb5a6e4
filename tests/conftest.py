import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

import mqa_deploy  # noqa: F401 (switches telemetry off before any test imports Ultralytics)
from mqa_deploy.demo import CHECKPOINT

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["MQA_DEPLOY_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "checkpoints").is_dir():
        pytest.skip("needs the checkpoints and COCO subset in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("work")


@pytest.fixture(scope="session")
def checkpoint(work):
    return Path(shutil.copy(CHECKPOINT, work / "shapes.pt"))


@pytest.fixture(scope="session")
def onnx_file(checkpoint):
    from mqa_deploy.export import export

    return export(checkpoint).path


@pytest.fixture(scope="session")
def cpu_engine(onnx_file):
    from mqa_deploy.build import build_engine

    return build_engine(onnx_file, target="cpu", precision="fp32").path


@pytest.fixture(scope="session")
def data_yaml(work):
    from mqa_deploy.demo.shapes import write_dataset

    return write_dataset(work / "data", train=64, val=24)


@pytest.fixture(scope="session")
def int8_engine(onnx_file, data_yaml, work):
    """On generated kernels wherever there are any, so that no test depends on which of the two was timed as faster."""
    from mqa_deploy.build import build_engine
    from mqa_deploy.targets.cpu import build

    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(build, "latencies", lambda backends: {name: 1.0 + (name == "OpenVINO") for name in backends})
        return build_engine(onnx_file, work / "int8.cpu", target="cpu", precision="int8", data=data_yaml)


@pytest.fixture(scope="session")
def images(data_yaml):
    return sorted((data_yaml.parent / "images" / "val").iterdir())


@pytest.fixture(scope="session")
def rtx():
    return pytest.importorskip("tensorrt_rtx", reason="needs TensorRT-RTX, which exists for x86-64 only")


@pytest.fixture
def cli(tmp_path):
    """Runs the real command in an empty folder. Whatever the outcome, it must not be a crash."""

    def run(*arguments, status=0, env=None, **options):
        command = [sys.executable, "-m", "mqa_deploy", *map(str, arguments)]
        done = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, env={**os.environ, **(env or {})}, **options
        )
        output = done.stdout + done.stderr
        assert "Traceback" not in output and "Unexpected" not in output, output
        assert done.returncode == status, output
        return done

    return run
