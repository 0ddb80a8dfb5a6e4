"""The TensorRT backend and the CUDA layer, on stand-ins (see fake_gpu.py). Faults 5, 15, 16 and 22."""

import gc
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mqa_deploy import DeployError, Detector
from mqa_deploy.demo.shapes import draw_scene
from mqa_deploy.export import export
from mqa_deploy.measure.profile import profile
from mqa_deploy.onnx_files import read_manifest
from mqa_deploy.runtime.artefacts import TensorRTEngine, sidecar_of
from mqa_deploy.runtime.backends import tensorrt
from mqa_deploy.runtime.cuda import driver, frames
from mqa_deploy.runtime.cuda.kernels import Kernels, compile_kernels
from mqa_deploy.runtime.letterbox import letterboxed, place
from mqa_deploy.runtime.tensorrt_library import Library
from tests.support.compare import assert_identical
from tests.support.fake_gpu import FakeDriver, compile_for_cpu, fake_tensorrt

PROFILES = [
    [[1, 160, 256, 3], [2, 160, 256, 3], [2, 160, 256, 3]],
    [[1, 64, 64, 3], [2, 256, 256, 3], [2, 256, 256, 3]],
]
SIZES = [(360, 640), (360, 640), (360, 640), (400, 300), (200, 200), (360, 640), (400, 300)]
SCENES = [draw_scene(np.random.default_rng(index), *size).image for index, size in enumerate(SIZES)]


@pytest.fixture(scope="module")
def cpu_kernels(tmp_path_factory):
    if not shutil.which("g++") or driver.gpu_count():
        pytest.skip("needs g++ and no GPU; with a GPU, run make test-gpu")
    return compile_for_cpu(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(scope="module")
def batched(checkpoint, work):
    return export(checkpoint, work / "batched.onnx", batch=2).path


@pytest.fixture(params=["discrete", "jetson"])
def gpu(request, cpu_kernels, rtx, monkeypatch):
    fake = FakeDriver(cpu_kernels, integrated=request.param == "jetson")
    library = Library("tensorrt", fake_tensorrt(rtx, fake, PROFILES))
    monkeypatch.setattr(driver, "api", lambda: fake)
    monkeypatch.setattr(tensorrt, "find_library", lambda name: library if name == "tensorrt" else None)
    yield fake
    gc.collect()


def save_engine(model, path, plan=None, **changes):
    build = {
        "module": "tensorrt",
        "library": "TensorRT 10.7",
        "gpu": "RTX 4090",
        "onnx": "m.onnx",
        "profiles": PROFILES,
    }
    manifest = replace(read_manifest(onnx.load(model)), build=build | changes)
    TensorRTEngine(manifest, plan or model.read_bytes()).save(path)
    return path


@pytest.fixture
def engine(batched, tmp_path):
    return save_engine(batched, tmp_path / "m.engine")


@pytest.fixture(scope="module")
def expected(batched):
    with Detector(batched, conf=0.05) as detect:
        return [detect(scene) for scene in SCENES]


@pytest.mark.parametrize("sm", [75, 87, 90, 120])
def test_nvrtc_compiles_the_kernels(rtx, sm):
    assert compile_kernels(sm).startswith(b"\x7fELF")


@pytest.mark.filterwarnings("error")
def test_the_fast_path_gives_the_onnx_answer_as_shapes_change(gpu, engine, expected):
    with Detector(engine, conf=0.05) as detect:
        for scene, wanted in zip(SCENES * 2, expected * 2, strict=True):
            assert_identical(detect(scene), wanted)
        gpu.downloaded, launches = 0, gpu.graph_launches
        detect(SCENES[0])
        assert gpu.graph_launches == launches + 1 and gpu.downloaded == 0  # one replay, with its tiny download inside
        for found, wanted in zip(detect(SCENES), expected, strict=True):
            np.testing.assert_allclose(found.xyxy, wanted.xyxy, atol=1e-3)


def test_a_fast_path_that_answers_differently_is_switched_off(gpu, engine, expected, monkeypatch):
    monkeypatch.setattr(Kernels, "select", lambda *_: None)
    with pytest.warns(UserWarning, match="fast GPU path is off"), Detector(engine, conf=0.05) as detect:
        assert_identical(detect(SCENES[0]), expected[0])


def test_threads_share_one_engine(gpu, engine, expected):
    with Detector(engine, conf=0.05) as detect, ThreadPoolExecutor(8) as pool:
        for found, wanted in zip(pool.map(detect, SCENES * 6), expected * 6, strict=True):
            assert_identical(found, wanted)


def test_buffers_are_reused_and_then_freed(gpu, engine):
    with Detector(engine) as detect:
        for scene in SCENES:
            detect(scene)
        held = set(gpu.allocations)
        for scene in SCENES:
            detect(scene)
        assert set(gpu.allocations) == held
    gc.collect()
    assert not gpu.allocations


def test_a_shape_outside_the_profiles_raises(gpu, engine):
    with Detector(engine) as detect, pytest.raises(DeployError, match="outside this engine's profiles"):
        detect(np.zeros((10, 900, 3), np.uint8))


class OnGpu:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__array_interface__


class ViaDlpack:
    def __init__(self, tensor, device=0):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, lambda: (frames.DLPACK_CUDA, device)


def test_frames_that_are_already_on_the_gpu(gpu, engine, expected):
    scene = SCENES[0]
    planar_rgb = torch.from_numpy(scene[..., ::-1].transpose(2, 0, 1).copy())
    with Detector(engine, conf=0.05) as detect, Detector(engine, conf=0.05, rgb=True) as detect_rgb:
        assert_identical(detect(OnGpu(scene)), expected[0])
        assert_identical(detect_rgb(ViaDlpack(planar_rgb.permute(1, 2, 0))), expected[0])
        for frame, cause in [
            (ViaDlpack(planar_rgb), "permute"),
            (OnGpu(scene.astype(np.float32)), "not uint8"),
            (ViaDlpack(planar_rgb, device=1), "cuda:1"),
        ]:
            with pytest.raises(DeployError, match=cause):
                detect(frame)


def test_the_letterbox_kernel_matches_opencv_byte_for_byte(gpu, engine):
    with Detector(engine) as detect:
        manifest = detect.manifest

        @settings(max_examples=150)
        @given(st.integers(40, 1100), st.integers(40, 1100), st.sampled_from([None, 512, 256, 768]))
        def check(height, width, both):
            frame = np.random.default_rng(height).integers(0, 256, (both or height, both or width, 3), np.uint8)
            placement = place(frame.shape[:2], manifest, (256, 256))
            with detect.backend.runner(1, (256, 256)) as runner:
                runner.load([detect.backend.accept(OnGpu(frame), False)], [placement], 0)
                painted = gpu.allocations[runner._device_images.address][: 256 * 256 * 3].reshape(1, 256, 256, 3)
                assert np.array_equal(painted, letterboxed(frame, manifest, (256, 256)))

        check()


def test_layers_are_profiled(gpu, engine):
    with Detector(engine) as detect:
        assert profile(detect.backend, SCENES[0]).blocks == {"model.0": 0.5}


def test_an_engine_from_another_machine_says_what_to_do(gpu, batched, tmp_path):
    message = r"built with TensorRT 10\.7 for RTX 4090.*"
    message += r"has TensorRT 10\.3\.0 and Stand-in GPU \(SM 86\).*build-engine m\.onnx"
    for changes in ({"plan": b"for another GPU"}, {"module": "tensorrt_rtx"}):
        with pytest.raises(DeployError, match=message):
            Detector(save_engine(batched, tmp_path / "m.engine", **changes))


def test_with_no_gpu_predict_neither_builds_nor_falls_back(cpu_kernels, engine):
    with pytest.raises(DeployError, match=r"no usable GPU.*--target cpu"):
        Detector(engine)
    with pytest.raises(DeployError, match="cannot run on the CPU"):
        Detector(engine, device="cpu")


def test_metadata_that_is_missing_or_belongs_elsewhere(engine):
    engine.write_bytes(engine.read_bytes()[:-9])
    with pytest.raises(DeployError, match="belongs to another engine"):
        Detector(engine)
    sidecar_of(engine).write_text('{"format_version": 99}')
    with pytest.raises(DeployError, match=r"version 99.*Upgrade"):
        Detector(engine)
    sidecar_of(engine).write_text('{"format_version": 1, "na')
    with pytest.raises(DeployError, match="damaged"):
        Detector(engine)
    sidecar_of(engine).unlink()
    with pytest.raises(DeployError, match=r"no m\.engine\.json"):
        Detector(engine)
    engine.write_bytes(b'\x10\0\0\0{"stride": 32}  plan')
    with pytest.raises(DeployError, match="Ultralytics engine"):
        Detector(engine)
