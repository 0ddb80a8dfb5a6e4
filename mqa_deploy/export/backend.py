"""A checkpoint behind the runtime's interface, so that it can be validated and compared like any artefact."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from threading import Lock

import numpy as np
import torch

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.manifest import INPUT, Canvas, Head, Manifest
from mqa_deploy.export.exporter import describe
from mqa_deploy.export.loading.checkpoint import Checkpoint
from mqa_deploy.export.loading.unused_weights import check_weights_are_used
from mqa_deploy.export.network import RawOutputModel
from mqa_deploy.export.trace import trace
from mqa_deploy.graph_opt.simplify import simplify
from mqa_deploy.runtime.backends.base import Backend, DeviceOptions, Runner
from mqa_deploy.runtime.backends.onnxruntime import run_exposed
from mqa_deploy.runtime.tasks.base import Tensors
from mqa_deploy.runtime.tasks.selection import Candidates


class TorchRunner(Runner):
    """Boxes are decoded by the model's own code, so that a comparison also tests ours."""

    def __init__(self, manifest: Manifest, network: RawOutputModel, lock: Lock, shape: tuple[int, ...]) -> None:
        super().__init__(manifest)
        self.images = np.empty(shape, np.uint8)
        self._network = network
        self._lock = lock

    def infer(self) -> Tensors:
        with self._lock:  # the head caches its anchors
            outputs, self._decoded = self._network.reference(self.images)
        return outputs

    def candidates(self, index: int) -> Candidates:
        rows = self._outputs[self.task.score_output][index].max(axis=1) > self.logit_floor
        return Candidates(self._decoded[index].xyxy[rows], self._decoded[index].scores[rows], len(rows))


class TorchBackend(Backend):
    def __init__(
        self,
        checkpoint: Checkpoint,
        device_options: DeviceOptions,
        head: Head | None = None,
        imgsz: int | Canvas | None = None,
        allow_unused_weights: bool = False,
    ) -> None:
        if device_options.gpu is not None:
            raise DeployError(
                f"A checkpoint is run on the CPU only, as the reference. Leave out --device {device_options.device}."
            )
        if threads := device_options.library_threads:
            torch.set_num_threads(threads)
        self.manifest, _ = describe(checkpoint, head, imgsz)
        self.network = RawOutputModel(checkpoint, self.manifest.head)
        self._lock = Lock()
        for note in check_weights_are_used(checkpoint, allow_unused_weights):
            warnings.warn(note, stacklevel=2)
        self.description = f"PyTorch {torch.__version__} on cpu, fp32"

    def runner(self, batch: int, canvas: Canvas, overlapped: bool = False) -> AbstractContextManager[Runner]:
        shape = self.manifest.input_shape(canvas, batch)
        return nullcontext(TorchRunner(self.manifest, self.network, self._lock, shape))

    def inner_tensors(self, images: np.ndarray) -> dict[str, np.ndarray]:
        """From a trace at this very shape, which names its tensors as an export does."""
        exact = replace(self.manifest, imgsz=images.shape[1:3], fixed_canvas=True)
        traced = trace(self.network, exact, exact.imgsz)
        return run_exposed(simplify(traced.model), {INPUT: images})

    def close(self) -> None:
        pass
