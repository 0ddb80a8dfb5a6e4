"""A GPU that fails under a Ray worker."""

import sys
from types import SimpleNamespace

import pyarrow
import pytest
import ray

from mqa_deploy import DeployError
from mqa_deploy.build import build_engine
from mqa_deploy.core.errors import DeviceError
from mqa_deploy.demo import ONNX
from mqa_deploy.jobs.predict import predict, ray_worker


def test_a_worker_whose_gpu_fails_is_replaced_but_not_forever(plug_in, images, tmp_path, monkeypatch):
    gpu = plug_in()
    build_engine(ONNX, tmp_path / "m.engine", optimize=False)
    files = {name: (tmp_path / name).read_bytes() for name in ("m.engine", "m.engine.json")}
    block = pyarrow.table({"path": [str(images[0]), str(tmp_path / "missing.jpg")]})
    monkeypatch.setattr(ray, "get", lambda files: files)
    monkeypatch.setattr(ray_worker.os, "_exit", sys.exit)
    for is_replacement, has_worked, ending in [(0, 0, SystemExit), (1, 1, SystemExit), (1, 0, DeviceError)]:
        context = SimpleNamespace(was_current_actor_reconstructed=is_replacement)
        monkeypatch.setattr(ray, "get_runtime_context", lambda context=context: context)
        gpu.sticky_error = None
        worker = ray_worker.Worker([files], {})
        if has_worked:
            assert worker(block)["error"].is_null().to_pylist() == [True, False]
        gpu.sticky_error = gpu.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
        with pytest.raises(ending):
            worker(block)


def test_one_gpu_cannot_be_named_for_all_workers(images, tmp_path):
    with pytest.raises(DeployError, match="Use --device cuda"):
        predict(ONNX, images, save=tmp_path / "out", ray=True, device="cuda:1")
