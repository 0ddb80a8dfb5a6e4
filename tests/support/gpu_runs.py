"""What the tests of the TensorRT backend and of GPU frames share."""

import numpy as np

from mqa_deploy import Detector
from mqa_deploy.demo.shapes import draw_scene
from mqa_deploy.runtime.backends import DeviceOptions
from mqa_deploy.targets.tensorrt.engine_file import TensorRTEngine
from mqa_deploy.targets.tensorrt.run import open_tensorrt
from tests.support.compare import assert_identical

SIZES = [(360, 640), (360, 640), (360, 640), (400, 300), (200, 200), (360, 640), (400, 300)]
SCENES = [draw_scene(np.random.default_rng(index), *size).image for index, size in enumerate(SIZES)]


def open_detector(engine, fast=True, **options):
    return Detector(
        open_tensorrt(TensorRTEngine.load(engine), DeviceOptions(), engine.name, fast), conf=0.05, **options
    )


def assert_all_identical(found, expected):
    for one, wanted in zip(found, expected, strict=True):
        assert_identical(one, wanted)


class OnGpu:
    """An array as CuPy shows it. `view` picks a strided part of what was uploaded."""

    def __init__(self, gpu, array, view=lambda whole: whole, device=0):
        self.memory = gpu.view(gpu.allocate(array.nbytes, device), array.shape, array.dtype)
        self.memory[:] = array
        self.__cuda_array_interface__ = {**view(self.memory).__array_interface__, "stream": None}
