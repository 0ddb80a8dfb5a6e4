"""The TensorRT backend and the CUDA layer, on the stand-in GPU. Faults 5, 15, 16 and 22."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from mqa_deploy import DeployError, Detector
from mqa_deploy.build import build_engine
from mqa_deploy.core.errors import DeviceError
from mqa_deploy.core.targets import sidecar_of
from mqa_deploy.demo import ONNX
from mqa_deploy.demo.shapes import draw_scene
from mqa_deploy.measure.profile import profile
from mqa_deploy.runtime.backends import DeviceOptions, open_backend
from mqa_deploy.runtime.backends.cuda import kernels
from mqa_deploy.runtime.backends.cuda.backend import FastPathOff
from mqa_deploy.runtime.backends.cuda.driver import DeviceMemory, Gpu
from mqa_deploy.runtime.tasks import TASKS
from mqa_deploy.targets.tensorrt.engine_file import TensorRTEngine
from tests.support.compare import assert_identical
from tests.support.gpu.driver import Refused, Status
from tests.support.gpu.tensorrt_runtime import recall, remember
from tests.support.gpu_runs import SCENES, OnGpu, assert_all_identical, open_detector
from tests.support.toy_task import WidthTask, add_widths, assert_widths_follow_their_boxes

pytestmark = pytest.mark.filterwarnings("error::mqa_deploy.runtime.backends.cuda.backend.FastPathOff")


@pytest.mark.parametrize("sm", [75, 87, 90, 120])
def test_nvrtc_compiles_the_kernels(rtx, sm):
    assert kernels.compile_kernels(sm).startswith(b"\x7fELF")


def test_the_kernels_use_no_double_precision(rtx):
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(kernels.SOURCE.read_bytes(), b"kernels.cu", 0, [], [])
    nvrtc.nvrtcCompileProgram(program, 1, [b"--gpu-architecture=compute_87"])
    nvrtc.nvrtcGetPTX(program, assembly := bytearray(nvrtc.nvrtcGetPTXSize(program)[1]))
    assert b".f32" in assembly and b".f64" not in assembly


@pytest.mark.parametrize("fast", [True, False])
def test_both_paths_give_the_onnx_answer_as_shapes_change(gpu, engine, expected, fast):
    with open_detector(engine, fast) as detect:
        assert_all_identical(map(detect, SCENES * 2), expected * 2)
        gpu.downloaded, launches = 0, gpu.graph_launches
        detect(SCENES[0])
        assert (gpu.graph_launches - launches, gpu.downloaded == 0) == ((1, True) if fast else (0, False))
        for found, wanted in zip(detect(SCENES), expected, strict=True):
            np.testing.assert_allclose(found.xyxy, wanted.xyxy, atol=1e-3)


def test_a_tasks_own_output_follows_its_boxes_on_both_paths(plug_in, onnx_file, tmp_path, monkeypatch):
    plug_in()
    monkeypatch.setitem(TASKS, "width", WidthTask())
    engine = build_engine(add_widths(onnx_file, tmp_path / "width.onnx")).path
    for fast in (False, True):
        with open_detector(engine, fast) as detect:
            assert_widths_follow_their_boxes(detect(draw_scene(np.random.default_rng(3), 256, 256).image, conf=0.5))


def test_a_fast_path_that_answers_differently_is_switched_off(plug_in, engine, expected):
    plug_in(defect="select_anchors does nothing")
    with pytest.warns(FastPathOff, match="answers differ"), open_detector(engine) as detect:
        assert_identical(detect(SCENES[0]), expected[0])


@pytest.mark.parametrize("call", ["cuModuleLoadData", "cuModuleGetFunction", "cuLaunchKernel"])
def test_without_the_kernels_even_gpu_frames_give_the_same_results(gpu, engine, expected, call):
    gpu.fail(call, Status.CUDA_ERROR_NO_BINARY_FOR_GPU)
    with pytest.warns(FastPathOff, match=call), open_detector(engine) as detect:
        assert_identical(detect(OnGpu(gpu, SCENES[0])), expected[0])


@pytest.mark.parametrize("cause", ["the app waits", "cuStreamBeginCapture", "cuGraphInstantiate"])
def test_a_capture_that_fails_costs_no_frame_and_is_tried_again(gpu, engine, expected, cause):
    def the_app_waits():
        gpu.during_capture = lambda: None
        with suppress(Refused):
            gpu.wait_for_everything()

    if cause == "the app waits":
        gpu.during_capture = the_app_waits
    else:
        gpu.fail(cause)
    with open_detector(engine) as detect:
        assert_all_identical(map(detect, SCENES[:3] * 3), expected[:3] * 3)
        assert gpu.graph_launches == 0
        assert_all_identical(map(detect, SCENES[:3] * 3), expected[:3] * 3)
        assert gpu.graph_launches > 0


def test_cuda_graphs_can_be_switched_off(gpu, engine, expected, monkeypatch):
    monkeypatch.setenv("MQA_DEPLOY_CUDA_GRAPHS", "0")
    with open_detector(engine) as detect:
        assert_all_identical(map(detect, SCENES), expected)
    assert "cuStreamBeginCapture" not in gpu.calls_made and "select_anchors" in gpu.launched


def test_nothing_else_of_ours_disturbs_a_capture(gpu, engine, expected):
    with Gpu().current():
        garbage = [DeviceMemory(Gpu(), 8), DeviceMemory(Gpu(), 8)]
    addresses, frame = {memory.address for memory in garbage}, OnGpu(gpu, SCENES[0])

    def meanwhile():
        garbage.pop()  # as the garbage collector might, on the capturing thread and on another
        other = threading.Thread(target=lambda: (garbage.clear(), detect.backend.accept(frame, False)))
        other.start()
        other.join()

    gpu.during_capture = meanwhile
    with open_detector(engine) as detect:
        assert_identical(detect(SCENES[0]), expected[0])
        assert gpu.graph_launches > 0 and not addresses & set(gpu.allocations)


@pytest.mark.parametrize("call", ["cuMemAlloc", "cuMemHostAlloc", "cuMemcpyDtoHAsync", "cuStreamSynchronize"])
def test_a_call_that_fails_raises_and_the_next_frame_is_right(gpu, engine, expected, call):
    with open_detector(engine) as detect:
        gpu.fail(call)
        with pytest.raises(DeviceError, match=f"{call} failed with CUDA_ERROR_OUT_OF_MEMORY"):
            detect(SCENES[0])
        assert_identical(detect(SCENES[0]), expected[0])


def test_a_dead_gpu_is_not_blamed_on_the_images(gpu, engine):
    passed_over = []
    with open_detector(engine) as detect, pytest.raises(DeviceError, match="ILLEGAL_ADDRESS"):
        frame = OnGpu(gpu, SCENES[0])
        gpu.sticky_error = Status.CUDA_ERROR_ILLEGAL_ADDRESS
        list(detect.stream([frame, SCENES[0]], on_error=passed_over.append))
    assert not passed_over


def test_rtx_compiles_once_for_all_starts(gpu, engine):
    for compiles in (True, False):
        gpu.launched.clear()
        with open_detector(engine) as detect:
            detect(SCENES[0])
        assert ("the compiler" in gpu.launched) == compiles


def test_an_rtx_plan_that_cannot_be_captured_is_launched_directly(gpu, engine, expected):
    """Release 0.1.0 built them so."""
    stored = TensorRTEngine.load(engine)
    remember(gpu.machine, b"older plan", recall(gpu.machine, stored.plan)._replace(flags=set()))
    stored._replace(plan=b"older plan").save(engine)
    with open_detector(engine) as detect:
        assert_all_identical(map(detect, SCENES), expected)
    assert gpu.graph_launches == 0 and "select_anchors" in gpu.launched


def test_the_cuda_context_outlives_the_engine(gpu, engine):
    detect = Detector(engine)
    detect(SCENES[0])
    del detect
    gc.collect()
    assert gpu.context_users > 0 and not gpu.allocations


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
    stored = TensorRTEngine.load(engine)
    record = {**stored.manifest.build.engine, "profiles": stored.record.profiles[:1]}
    stored._replace(manifest=stored.manifest.with_build(engine=record)).save(engine)
    with Detector(engine) as detect, pytest.raises(DeployError, match="outside this engine's profiles"):
        detect(SCENES[3])


def test_the_benchmarks_recording_gives_the_models_boxes(gpu):
    from benchmarks.around_the_network import replaying

    model = open_backend(ONNX, DeviceOptions())
    with Detector(replaying(model, SCENES[0])) as detect:
        assert_all_identical(map(detect, [SCENES[0]] * 3), [Detector(model)(SCENES[0])] * 3)


def test_layers_are_profiled(gpu, engine):
    with Detector(engine) as detect:
        assert profile(detect.backend, SCENES[0]).blocks == {"model.0": 0.5}


def test_an_engine_from_another_machine_says_what_to_do(gpu, engine):
    message = r"built with TensorRT 10\.7 for RTX 4090.*"
    message += r"has TensorRT-RTX 1\.[\d.]+ and Stand-in GPU \(SM 86\).*build-engine shapes\.onnx"
    stored = TensorRTEngine.load(engine)
    for module, plan in (("tensorrt_rtx", b"for another GPU"), ("tensorrt", stored.plan)):
        record = {**stored.manifest.build.engine, "module": module, "gpu": "RTX 4090"}
        TensorRTEngine(stored.manifest.with_build(library="TensorRT 10.7", engine=record), plan).save(engine)
        with pytest.raises(DeployError, match=message):
            Detector(engine)


def test_with_no_gpu_predict_neither_builds_nor_falls_back(engine):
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
