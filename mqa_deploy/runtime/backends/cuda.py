"""The backend for any network that runs on a CUDA stream. TensorRT is one; the GPU checks use PyTorch as another."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mqa_deploy.errors import DeployError
from mqa_deploy.runtime.backends.base import Backend, LayerTime, Pool, Runner
from mqa_deploy.runtime.cuda.driver import Gpu
from mqa_deploy.runtime.cuda.frames import device_frame
from mqa_deploy.runtime.cuda.kernels import Kernels
from mqa_deploy.runtime.cuda.runner import CudaRunner, Network, Shape
from mqa_deploy.runtime.manifest import Canvas, Manifest


class Profile(NamedTuple):
    """A range of input shapes, and how to get a network that serves it."""

    smallest: Shape
    largest: Shape
    open_network: Callable[[], Network]


class CudaBackend(Backend):
    # Two sets of buffers: one is filled and read while the GPU works on the other.
    workers = 2

    def __init__(
        self, manifest: Manifest, gpu: Gpu, profiles: list[Profile], description: str, fast: bool = True
    ) -> None:
        self.manifest, self.gpu, self.description = manifest, gpu, description
        self._kernels = None
        if fast:
            try:
                with gpu.current():
                    self._kernels = Kernels(gpu)
            except DeployError as error:
                warnings.warn(
                    f"The fast GPU path is off, so detection is slower but no different: {error}", stacklevel=2
                )
        self._pools = [(profile, Pool(partial(self._open_runner, profile), self.workers)) for profile in profiles]

    def accept(self, frame: Any, rgb: bool) -> Any:
        return device_frame(frame, self.manifest.channels, rgb, self.gpu.index)

    @contextmanager
    def runner(self, batch: int, canvas: Canvas, overlapped: bool = False) -> Iterator[Runner]:
        shape = self.manifest.input_shape(canvas, batch)
        with self.gpu.current(), self._serving(shape)[1].borrow() as runner:
            runner.prepare(shape)
            yield runner

    def layer_times(self, images: np.ndarray, runs: int) -> list[LayerTime]:
        shape, totals = self.manifest.input_shape(images.shape[1:3], len(images)), Counter[str]()
        with self.gpu.current():
            network = self._serving(shape)[0].open_network()
            runner = CudaRunner(self.manifest, self.gpu, network, shape)
            runner.prepare(shape)
            runner.images[:] = images
            runner.infer()
            network.report_layers(lambda name, ms: totals.update({name: ms}))
            for _ in range(runs):
                runner.infer()
        return [LayerTime(name, "kernel", ms / runs) for name, ms in totals.items()]

    def _serving(self, shape: Shape) -> tuple[Profile, Pool[CudaRunner]]:
        for profile, pool in self._pools:
            if all(
                low <= side <= high for low, side, high in zip(profile.smallest, shape, profile.largest, strict=True)
            ):
                return profile, pool
        ranges = "; ".join(f"{profile.smallest} to {profile.largest}" for profile, _ in self._pools)
        raise DeployError(f"The input {shape} is outside this engine's profiles ({ranges}). Export and build for it.")

    def close(self) -> None:
        with self.gpu.current():
            for _, pool in self._pools:
                pool.drain()
        self._pools, self._kernels = [], None

    def _open_runner(self, profile: Profile) -> CudaRunner:
        runner = CudaRunner(self.manifest, self.gpu, profile.open_network(), profile.largest)
        if self._kernels:
            runner.prepare(profile.largest)
            runner.speed_up(self._kernels)
        return runner
