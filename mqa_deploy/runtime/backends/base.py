"""What a backend provides. It moves named tensors, and leaves their meaning to the model's task."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mqa_deploy.core.cores import default_threads, usable_cores
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.manifest import Canvas, Manifest
from mqa_deploy.runtime.letterbox import Letterbox, paint
from mqa_deploy.runtime.media.images import DeviceFrame
from mqa_deploy.runtime.tasks import task_of
from mqa_deploy.runtime.tasks.anchors import anchor_grid, rows_above
from mqa_deploy.runtime.tasks.base import Tensors
from mqa_deploy.runtime.tasks.selection import Candidates


@dataclass(frozen=True)
class DeviceOptions:
    """Where to run. `device` is "cpu", "cuda" or "cuda:N"; None leaves it to the kind of model."""

    device: str | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        if self.device and not (isinstance(self.device, str) and re.fullmatch(r"cpu|cuda(:\d+)?", self.device)):
            raise DeployError(f"Got device={self.device!r}; expected 'cpu', 'cuda' or 'cuda:N'.")
        if self.threads is not None and (not isinstance(self.threads, int) or self.threads < 1):
            raise DeployError(f"Got threads={self.threads!r}; expected 1 or more.")

    @property
    def gpu(self) -> int | None:
        """The index of the GPU that was asked for, if any."""
        if not self.device or self.device == "cpu":
            return None
        return int(self.device.partition(":")[2] or 0)

    @property
    def cores(self) -> int:
        return self.threads or usable_cores()

    @property
    def library_threads(self) -> int | None:
        """The number of threads to ask a library for. None leaves it to the library."""
        return self.threads or default_threads()


class LayerTime(NamedTuple):
    name: str
    kind: str
    ms: float
    peak_share: float | None = None
    """Its multiply-adds a second, as a share of the most that the machine can do in INT8."""


class Runner(ABC):
    """Buffers for one input shape, used by one thread at a time: `load`, `run`, then `candidates`."""

    images: np.ndarray
    """The network's input, uint8 [batch, height, width, channels]."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest, self.task = manifest, task_of(manifest)

    def load(self, frames: Sequence[Any], letterboxes: Sequence[Letterbox], logit_floor: float) -> None:
        """Take a copy of the frames, so that the caller may reuse them."""
        self.logit_floor = logit_floor
        for frame, letterbox, canvas in zip(frames, letterboxes, self.images, strict=True):
            paint(frame, letterbox, canvas)

    def run(self) -> None:
        self._outputs = self.infer()

    def candidates(self, index: int) -> Candidates:
        """The anchors of one image that score above the floor, decoded."""
        kept = self._rows_above_floor(index)
        return self._decode({name: output[index, kept] for name, output in self._outputs.items()}, kept)

    @abstractmethod
    def infer(self) -> Tensors:
        """The network's outputs for `images`, by name. They are valid until the next call."""

    def _rows_above_floor(self, index: int) -> np.ndarray:
        return rows_above(self.logit_floor, self._outputs[self.task.score_output][index])

    def _decode(self, rows: Tensors, indices: np.ndarray) -> Candidates:
        anchors = anchor_grid(self.images.shape[1:3], self.manifest.strides)
        return self.task.decode(rows, anchors[indices])._replace(anchors=len(anchors))


class Backend(ABC):
    manifest: Manifest
    description: str
    """The library, device and precision in use, for people."""
    workers: int = 1
    """How many runners it pays to keep busy at once."""
    takes_gpu_frames: bool = False
    on_gpu: bool = False

    @property
    def best_batch(self) -> int:
        """How many images it pays to give one runner."""
        return self.manifest.max_batch

    @abstractmethod
    def runner(self, batch: int, canvas: Canvas, overlapped: bool = False) -> AbstractContextManager[Runner]:
        """Borrow a runner. `overlapped` asks for throughput across `workers` threads rather than latency."""

    @abstractmethod
    def close(self) -> None: ...

    def accept(self, frame: Any, rgb: bool) -> DeviceFrame | None:
        """A frame in this backend's own memory, which bypasses `load_image`. None for any other."""
        return None

    def layer_times(self, images: np.ndarray, runs: int) -> list[LayerTime]:
        """Each layer's mean time on a letterboxed batch, as the library itself measures it."""
        raise DeployError(f"{self.description} gives no times for its layers. Profile an .onnx or an engine.")

    def inner_tensors(self, images: np.ndarray) -> dict[str, np.ndarray]:
        """The tensors between layers, in order, under their names in the ONNX."""
        raise DeployError(f"{self.description} does not show the tensors between its layers")

    def infer(self, images: np.ndarray) -> Tensors:
        """The raw outputs for an already letterboxed batch."""
        self.manifest.check_canvas(images.shape[1:3])
        with self.runner(len(images), images.shape[1:3]) as runner:
            runner.images[:] = images
            return {name: output.copy() for name, output in runner.infer().items()}
