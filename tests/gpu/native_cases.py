"""Run by test_native_versions.py, once for each version of TensorRT's bindings."""

import inspect
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import cuda.bindings
import numpy as np
import onnx
import pytest

import mqa_deploy
from mqa_deploy import DeployError, Detector
from mqa_deploy.build import TensorRTOptions, build_engine
from mqa_deploy.build.precision import fp16
from mqa_deploy.core.onnx_files import read_manifest, write_manifest
from mqa_deploy.demo import ONNX
from mqa_deploy.demo.shapes import draw_scene
from mqa_deploy.doctor import checks
from mqa_deploy.doctor import machine as machine_facts
from mqa_deploy.measure.profile import profile
from mqa_deploy.runtime.backends import DeviceOptions, open_backend
from mqa_deploy.runtime.backends.cuda.driver import no_other_capture
from tests.support.gpu import Machine, bindings
from tests.support.gpu.tensorrt_runtime import recall
from tests.support.records import tensorrt_record

VERSION = os.environ.get("TENSORRT", "")
IS_8 = VERSION == "8.6"
SCENE = draw_scene(np.random.default_rng(0), 360, 640).image


@pytest.fixture(scope="session")
def machine(tmp_path_factory):
    assert cuda.bindings.__version__.startswith(os.environ["CUDA"])
    return Machine(str(tmp_path_factory.mktemp("gpu")), str(bindings.FOLDER / VERSION), sm=87, is_jetson=True)


@pytest.fixture
def one_shape(tmp_path):
    model = onnx.load(ONNX)
    write_manifest(model, replace(read_manifest(model), fixed_canvas=True, max_batch=1))
    onnx.save(model, tmp_path / "fixed.onnx")
    return tmp_path / "fixed.onnx"


def flags_of(built, machine):
    return recall(machine, built.path.read_bytes()).flags


def test_fp16_is_built_and_serves_threads_streams_and_gpu_frames(plug_in, machine, tmp_path, monkeypatch):
    gpu = plug_in(is_jetson=False)
    monkeypatch.setattr(fp16, "ALWAYS_FP32", {"Erf"})
    built = build_engine(ONNX, tmp_path / "m.engine", precision="fp16", tensorrt=TensorRTOptions(workspace_mib=64))
    assert built.manifest.build.library.startswith(f"TensorRT {VERSION}.") and len(built.kernels) == 2
    pins = {f"pinned {name}" for name in built.manifest.build.fp32_nodes}
    for_8 = {"FP16", "OBEY_PRECISION_CONSTRAINTS", "PROFILE_SHARING_0806", *pins} if IS_8 else set()
    assert pins and flags_of(built, machine) == {"TF32", f"WORKSPACE {64 << 20}", *for_8}
    with Detector(built.path) as detect:
        with detect.backend.runner(1, (160, 256)), ThreadPoolExecutor(1) as other:  # a second context on profile 0
            assert len(other.submit(detect, SCENE).result()) == len(Detector(ONNX)(SCENE)) > 0
        assert profile(detect.backend, SCENE).blocks == {"model.0": 0.5}
    for check in (checks.stream, checks.gpu_frames):
        check(checks.Subject(partial(open_backend, built.path, DeviceOptions()), open_reference=None))
    machine_facts.describe_machine()
    # So no call of ours escapes the real bindings' conversion of its arguments.
    sources = Path(inspect.getfile(mqa_deploy)).parent.rglob("*.py")
    in_our_code = {name for path in sources for name in re.findall(r'"(cu[A-Z]\w+)"', path.read_text())}
    with no_other_capture():
        assert len(in_our_code) > 25 and in_our_code <= gpu.calls_made


def test_fp32_turns_tf32_off_and_the_timing_cache_grows(plug_in, machine, tmp_path):
    plug_in()
    options = TensorRTOptions(timing_cache=tmp_path / "timings")
    for expected in (b"timings:.", b"timings:.."):
        built = build_engine(ONNX, tmp_path / "m.engine", tensorrt=options, optimize=False)
        assert options.timing_cache.read_bytes() == expected
    assert not flags_of(built, machine) & {"TF32", "FP16"}
    options.timing_cache.write_text("somebody's notes")
    with pytest.raises(DeployError, match="not a timing cache"):
        build_engine(ONNX, tmp_path / "m.engine", tensorrt=options, optimize=False)
    assert options.timing_cache.read_text() == "somebody's notes"


def test_int8_builds_even_where_strong_typing_fails(plug_in, machine, tmp_path):
    plug_in()
    built = build_engine(os.environ["INT8_GRAPH"], tmp_path / "m.engine")
    assert tensorrt_record(built).precision_share > 0.9 and ("INT8" in flags_of(built, machine)) == IS_8
    if VERSION.startswith("10."):
        plug_in(defect="strong typing fails")
        built = build_engine(os.environ["INT8_GRAPH"], tmp_path / "m.engine")
        assert {"INT8", "FP16"} <= flags_of(built, machine) and "strongly typed build failed" in str(built.details)


def test_a_dla_engine_is_fp16_on_the_dla_or_refused(plug_in, one_shape, tmp_path):
    gpu, on_dla = plug_in(), TensorRTOptions(dla=1)
    for arguments, cause in [
        ({"model": one_shape, "tensorrt": on_dla}, "Got --dla with fp32"),
        ({"model": os.environ["INT8_GRAPH"], "tensorrt": on_dla}, "Got --dla with int8"),
        ({"model": ONNX, "tensorrt": on_dla, "precision": "fp16"}, "fixed shapes"),
    ]:
        with pytest.raises(DeployError, match=cause):
            build_engine(output=tmp_path / "m.engine", **arguments)
    arguments = {"model": one_shape, "precision": "fp16", "optimize": False}
    with Detector(build_engine(tensorrt=on_dla, **arguments).path) as detect:
        assert "DLA" in detect.description and len(detect(SCENE)) and gpu.graph_launches == 0
    with pytest.raises(DeployError, match="has 2 DLA cores"):
        build_engine(tensorrt=TensorRTOptions(dla=2), **arguments)
    plug_in(defect="nothing fits the DLA")
    with pytest.raises(DeployError, match="put every layer on the GPU"):
        build_engine(tensorrt=on_dla, **arguments)


def test_polygraphys_runner_takes_the_engine(plug_in, tmp_path):
    plug_in(defect="the engine is wrong")
    with pytest.raises(DeployError, match="fault is in the engine"):
        build_engine(ONNX, tmp_path / "m.engine", optimize=False)


def test_an_opset_that_is_too_new(plug_in, tmp_path):
    plug_in()
    onnx.save(onnx.version_converter.convert_version(onnx.load(ONNX), 19), tmp_path / "new.onnx")
    if IS_8:
        with pytest.raises(DeployError, match="reads up to 17"):
            build_engine(tmp_path / "new.onnx", optimize=False)
    else:
        assert build_engine(tmp_path / "new.onnx", optimize=False).was_run
