"""The time that a 1080p frame spends outside the network on a GPU, against Ultralytics.

    python -m benchmarks.around_the_network CHECKPOINT.pt IMAGE

It needs a GPU and a CUDA build of PyTorch, but no TensorRT: our network is replaced by a copy of its true outputs.
"""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from mqa_deploy import DeployError, Detector
from mqa_deploy.cli import explained
from mqa_deploy.measure.any_model import as_backend
from mqa_deploy.measure.bench import StageClock
from mqa_deploy.runtime.backends import Backend, DeviceOptions
from mqa_deploy.runtime.backends.cuda.backend import CudaBackend, ShapeProfile
from mqa_deploy.runtime.backends.cuda.driver import DeviceMemory, Gpu, Stream, call
from mqa_deploy.runtime.letterbox import letterboxed
from mqa_deploy.runtime.media.images import load_image
from mqa_deploy.runtime.tasks.base import Tensors

ROUNDS, CALLS, WARM_UP_ROUNDS = 12, 20, 2


class RecordedNetwork:
    def __init__(self, gpu: Gpu, outputs: Tensors) -> None:
        self._outputs = outputs
        self._copies = {name: DeviceMemory(gpu, output.nbytes) for name, output in outputs.items()}

    def bind(self, shape: tuple[int, ...], addresses: Mapping[str, int], stream: Stream) -> None:
        self._addresses = addresses
        for name, output in self._outputs.items():
            stream.upload(self._copies[name].address, output.ctypes.data, output.nbytes)

    def enqueue(self, stream: Stream) -> None:
        for name, output in self._outputs.items():
            call("cuMemcpyDtoDAsync", self._addresses[name], self._copies[name].address, output.nbytes, stream.handle)

    def can_be_captured(self, stream: Stream) -> bool:
        return True

    def report_layers(self, report: Callable[[str, float], None]) -> None:
        raise DeployError("A recording has no layers.")


def replaying(model: Backend, frame: np.ndarray) -> CudaBackend:
    images, gpu = letterboxed(frame, model.manifest), Gpu()
    outputs, shape = model.infer(images), model.manifest.input_shape(images.shape[1:3])
    return CudaBackend(
        model.manifest, gpu, [ShapeProfile(shape, shape, lambda: RecordedNetwork(gpu, outputs))], "replay"
    )


def main(checkpoint: Path, image: Path) -> None:
    from ultralytics import YOLO

    frame = cv2.resize(load_image(image), (1920, 1080))
    clock = StageClock(replaying(as_backend(checkpoint, DeviceOptions()), frame))
    detect, speeds = Detector(clock), []
    peer: Any = YOLO(checkpoint)
    for _ in range(ROUNDS):
        for _ in range(CALLS):
            clock.timed_call(detect, frame)
        speeds += [peer(frame, device=0, verbose=False)[0].speed for _ in range(CALLS)]
    first = WARM_UP_ROUNDS * CALLS
    theirs = np.median([one["preprocess"] + one["postprocess"] for one in speeds[first:]])
    ours = np.median([one["total"] for one in clock.stages[first:]])  # the upload and the selection included
    print(f"Outside the network, 1080p: Ultralytics {theirs:.2f} ms, ours {ours:.2f} ms, {theirs / ours:.1f}x")


if __name__ == "__main__":
    with explained():
        main(*map(Path, sys.argv[1:3]))
