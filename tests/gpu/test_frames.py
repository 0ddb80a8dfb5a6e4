"""Frames that are already on the stand-in GPU, and the kernel that letterboxes them."""

import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mqa_deploy import DeployError, Detector
from mqa_deploy.demo.shapes import draw_scene
from mqa_deploy.runtime.backends.cuda import frames, kernels, letterbox
from mqa_deploy.runtime.backends.cuda.driver import Gpu, Stream
from mqa_deploy.runtime.letterbox import plan_letterbox
from mqa_deploy.targets.tensorrt.engine_file import TensorRTEngine
from tests.support.compare import assert_identical
from tests.support.gpu_runs import SCENES, OnGpu, assert_all_identical, open_detector

pytestmark = pytest.mark.filterwarnings("error::mqa_deploy.runtime.backends.cuda.backend.FastPathOff")


class TorchTensor:
    """As PyTorch exports a CUDA tensor, whose pixels are written only once the consumer's stream has waited."""

    def __init__(self, gpu, array, view=lambda whole: whole, device=0):
        self._memory = OnGpu(gpu, np.zeros_like(array), device=device).memory
        self._gpu, self._array, self._view, self._device = gpu, array, view, device
        self.exported_on = None

    def __dlpack_device__(self):
        return frames.DLPACK_CUDA, self._device

    def __dlpack__(self, stream=None):
        if self._gpu.current_device != self._device:
            raise BufferError("Can't export tensors on a different CUDA device index.")
        self.exported_on = threading.get_ident()
        self._gpu.enqueue(stream, lambda: np.copyto(self._memory, self._array))
        return self._view(torch.from_numpy(self._memory)).__dlpack__()


@pytest.mark.parametrize("fast", [True, False])
def test_frames_that_are_already_on_the_gpu(gpu, engine, expected, fast):
    scene = SCENES[0]
    planar_rgb, with_alpha = scene[..., ::-1].transpose(2, 0, 1).copy(), np.dstack([scene, scene[..., 0]])
    with open_detector(engine, fast) as detect, open_detector(engine, fast, rgb=True) as detect_rgb:
        assert_identical(detect(OnGpu(gpu, scene)), expected[0])
        assert_identical(detect(OnGpu(gpu, with_alpha)), expected[0])
        assert_identical(detect(OnGpu(gpu, scene[::-1], lambda whole: whole[::-1])), expected[0])
        assert_identical(detect(OnGpu(gpu, scene, lambda whole: whole[9:, 5:, 1])), detect(scene[9:, 5:, 1]))
        assert_identical(detect_rgb(TorchTensor(gpu, planar_rgb, lambda whole: whole.permute(1, 2, 0))), expected[0])
        assert ("letterbox" in gpu.launched) == fast
        for frame, cause in [
            (TorchTensor(gpu, planar_rgb), "permute"),
            (OnGpu(gpu, scene.astype(np.float32)), "not uint8"),
            (TorchTensor(gpu, scene, device=1), "cuda:1"),
            (OnGpu(gpu, scene, device=1), "cuda:1"),
            (OnGpu(gpu, scene, lambda _: scene), "does not know its memory"),
        ]:
            with pytest.raises(DeployError, match=cause):
                detect(frame)


def test_a_tensor_on_the_second_gpu(plug_in, engine, expected):
    gpu = plug_in(gpus=2)
    with Detector(engine, conf=0.05, device="cuda:1") as detect:
        assert_identical(detect(TorchTensor(gpu, SCENES[0], device=1)), expected[0])


@pytest.mark.parametrize("source", [list, iter])
def test_a_tensor_is_exported_on_the_callers_thread(gpu, engine, source):
    """Only there is the stream that writes it the current one."""
    tensors = [TorchTensor(gpu, scene) for scene in SCENES * 2]
    with Detector(engine) as detect:
        assert len(list(detect.stream(source(tensors)))) == len(tensors)
    assert {tensor.exported_on for tensor in tensors} == {threading.get_ident()}


@pytest.mark.parametrize("fast", [True, False])
def test_gpu_frames_from_one_refilled_buffer_keep_their_own_boxes(gpu, engine, fast):
    scenes = [draw_scene(np.random.default_rng(seed), 360, 640).image for seed in range(12)]
    buffer = OnGpu(gpu, scenes[0])

    def refilled():
        for scene in scenes:
            buffer.memory[:] = scene
            yield buffer

    with open_detector(engine, fast) as detect:
        assert detect.manifest.max_batch == 2
        assert_all_identical(detect.stream(refilled()), map(detect, scenes))


def test_the_letterbox_kernel_matches_opencv_byte_for_byte(gpu, engine):
    manifest, device = TensorRTEngine.load(engine).manifest, Gpu()
    with device.current():
        painter = letterbox.GpuLetterbox(device, kernels.Kernels(device), Stream(device), (256, 256), 3)

        @settings(max_examples=150)
        @given(st.integers(1, 1100), st.integers(1, 1100), st.sampled_from([None, 512, 256, 768]))
        def check(height, width, both):
            assert painter.matches_opencv(plan_letterbox((both or height, both or width), manifest))

        check()


def test_where_opencv_rounds_differently_gpu_frames_still_get_its_results(gpu, engine, expected, monkeypatch):
    taps = letterbox.linear_taps
    monkeypatch.setattr(letterbox, "linear_taps", lambda *a, **k: taps(*a, **k) - np.int32([0, 0, 1, 0]))
    with open_detector(engine) as detect:
        assert_identical(detect(OnGpu(gpu, SCENES[0])), expected[0])
