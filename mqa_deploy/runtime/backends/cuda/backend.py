"""The backend for any network that runs on a CUDA stream. TensorRT is one; `doctor --test` has a toy one."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.manifest import Canvas, Manifest, Shape
from mqa_deploy.runtime.backends.base import Backend, LayerTime, Runner
from mqa_deploy.runtime.backends.cuda.driver import Gpu, Stream, no_other_capture
from mqa_deploy.runtime.backends.cuda.fast_runner import FastRunner
from mqa_deploy.runtime.backends.cuda.frames import device_frame
from mqa_deploy.runtime.backends.cuda.kernels import Kernels
from mqa_deploy.runtime.backends.cuda.plain_runner import CudaNetwork, PlainRunner
from mqa_deploy.runtime.backends.pools import Pool
from mqa_deploy.runtime.media.images import DeviceFrame


class FastPathOff(UserWarning):
    """Detection goes on by the plain path, with the same results."""


class ShapeProfile(NamedTuple):
    """A range of input shapes, and how to get a network that serves it."""

    smallest: Shape
    largest: Shape
    open_network: Callable[[], CudaNetwork]


def is_within(shape: Shape, smallest: Shape, largest: Shape) -> bool:
    return all(low <= side <= high for low, side, high in zip(smallest, shape, largest, strict=True))


class CudaBackend(Backend):
    # Two sets of buffers: one is filled and read while the GPU works on the other.
    workers = 2
    on_gpu = takes_gpu_frames = True

    def __init__(
        self, manifest: Manifest, gpu: Gpu, profiles: list[ShapeProfile], description: str, fast: bool = True
    ) -> None:
        self.manifest, self.gpu, self.description = manifest, gpu, description
        self._kernels: Kernels | None = None
        with gpu.current():
            self._frame_stream = Stream(gpu)  # it only ever waits for the work that writes a GPU frame
            try:
                self._kernels = Kernels(gpu) if fast else None
            except DeployError as error:
                self._switch_fast_path_off(str(error))
        self._pools = [(profile, Pool(self._open_runner, self.workers)) for profile in profiles]

    def accept(self, frame: Any, rgb: bool) -> DeviceFrame | None:
        return device_frame(frame, self.manifest.channels, rgb, self.gpu, self._frame_stream)

    @contextmanager
    def runner(self, batch: int, canvas: Canvas, overlapped: bool = False) -> Iterator[Runner]:
        shape = self.manifest.input_shape(canvas, batch)
        profile, pool = self._serving(shape)
        with self.gpu.current(), pool.borrow(profile, shape) as runner:
            runner.prepare(shape)
            yield runner

    def layer_times(self, images: np.ndarray, runs: int) -> list[LayerTime]:
        shape, totals = self.manifest.input_shape(images.shape[1:3], len(images)), Counter[str]()
        with self.gpu.current():
            network = self._serving(shape)[0].open_network()
            runner = PlainRunner(self.manifest, self.gpu, network, shape)
            runner.prepare(shape)
            runner.images[:] = images
            runner.infer()
            network.report_layers(lambda name, ms: totals.update({name: ms}))
            for _ in range(runs):
                runner.infer()
        return [LayerTime(name, "kernel", ms / runs) for name, ms in totals.items()]

    def _serving(self, shape: Shape) -> tuple[ShapeProfile, Pool[PlainRunner]]:
        for profile, pool in self._pools:
            if is_within(shape, profile.smallest, profile.largest):
                return profile, pool
        ranges = "; ".join(f"{profile.smallest} to {profile.largest}" for profile, _ in self._pools)
        raise DeployError(f"The input {shape} is outside this engine's profiles ({ranges}). Export and build for it.")

    def close(self) -> None:
        runners = [pool.drain() for _, pool in self._pools]
        with self.gpu.current(), no_other_capture():  # TensorRT frees its memory as the last references go
            runners.clear()
            self._pools, self._kernels = [], None

    def _open_runner(self, profile: ShapeProfile, first_shape: Shape) -> PlainRunner:
        network = profile.open_network()
        if kernels := self._kernels:
            runner = FastRunner(self.manifest, self.gpu, network, profile.largest, kernels)
            runner.prepare(first_shape)
            runner.infer()  # a failure up to here is not the fast path's
            try:
                if runner.agrees_with_plain_path():
                    return runner
                self._switch_fast_path_off("its answers differ from the plain path's.")
            except DeployError as error:
                self._switch_fast_path_off(str(error))
        return PlainRunner(self.manifest, self.gpu, network, profile.largest)

    def _switch_fast_path_off(self, reason: str) -> None:
        self._kernels = None
        message = f"The fast GPU path is off, so detection is slower but no different: {reason}"
        warnings.warn(message, FastPathOff, stacklevel=2)
