"""Forks, exits, and closing a Detector that is in use."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
from PIL import Image

from mqa_deploy import DeployError, Detector
from mqa_deploy.core.onnx_files import read_manifest
from mqa_deploy.demo import ONNX
from mqa_deploy.runtime.media.images import load_image
from mqa_deploy.targets.cpu.openvino_backend import OpenVinoRunner
from tests.support import lifecycle
from tests.support.compare import assert_identical
from tests.support.image_files import encoded
from tests.support.lifecycle import SCENES


@pytest.mark.parametrize(
    "case",
    [
        "used_before_two_generations",
        "only_closed_in_the_child",
        "closed_on_another_thread_before",
        "busy_on_other_threads",
        "in_a_multiprocessing_worker",
        "in_the_middle_of_a_stream",
    ],
)
def test_a_detector_survives_a_fork(bundled_model, case):
    lifecycle.run(case, bundled_model)


@pytest.mark.parametrize(
    ("case", "printed"),
    [
        ("exit_while_the_source_decodes", "decoded"),
        ("exit_while_the_source_blocks", ""),
        ("stream_after_the_main_thread_ends", "10"),
    ],
)
def test_python_exits_cleanly_with_a_stream_open(case, printed):
    assert lifecycle.run(case, ONNX).strip() == printed


def test_closing_ends_a_stream_and_is_no_fault_of_an_image(bundled_model):
    detect, errors, before = Detector(bundled_model, threads=2), [], threading.active_count()

    def frames():
        detect.close()
        yield from [SCENES[0]] * 40

    with pytest.raises(DeployError, match="closed"):
        list(detect.stream(frames(), on_error=errors.append))
    assert not errors and threading.active_count() == before


def test_a_closed_backend_does_not_reopen_for_a_call_that_was_under_way(bundled_model):
    with Detector(bundled_model) as detect:
        backend = detect.backend
    with pytest.raises(DeployError, match="closed"):
        backend.infer(np.zeros((1, 256, 256, 3), np.uint8))


@pytest.mark.parametrize("keep_images", [False, True])
@pytest.mark.parametrize("kind", ["PIL", "bytearray", "array"])
def test_a_source_may_refill_any_kind_of_buffer(bundled_model, kind, keep_images):
    scenes = [scene[::4, ::4] for scene in SCENES] * 10

    def refilled():
        image, data, array = Image.new("RGB", (320, 180)), bytearray(encoded(".bmp", scenes[0])), scenes[0].copy()
        for scene in scenes:
            image.paste(Image.fromarray(scene[..., ::-1]))
            data[:], array[:] = encoded(".bmp", scene), scene
            yield {"PIL": image, "bytearray": data, "array": array}[kind]

    with Detector(bundled_model) as detect:
        for found, scene in zip(list(detect.stream(refilled(), keep_images=keep_images)), scenes, strict=True):
            assert_identical(found, detect(scene))
            assert not keep_images or np.array_equal(found.image, scene)


def test_threads_may_share_a_pil_image_that_is_not_yet_read():
    data = encoded(".png", SCENES[0])
    with Detector(ONNX) as detect:
        for _ in range(4):
            for found in detect.stream([Image.open(io.BytesIO(data))] * 8, keep_images=True):
                assert np.array_equal(found.image, load_image(data))


def test_two_threads_never_ask_openvino_for_their_first_arrays_together():
    """It deadlocks when they do, but too rarely to test with the real library."""
    meeting, met, compiled = threading.Barrier(2), [], Mock()

    def get_input_tensor():
        with suppress(threading.BrokenBarrierError):
            met.append(meeting.wait(0.5))
        return Mock()

    compiled.create_infer_request().get_input_tensor = get_input_tensor
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(OpenVinoRunner, [read_manifest(onnx.load(ONNX))] * 2, [compiled] * 2))
    assert not met
