"""The fast path: only the anchors above the threshold come back, and the launches are replayed as one CUDA graph."""

import os
from collections.abc import Sequence
from contextlib import suppress
from ctypes import c_int, c_void_p
from typing import Any

import numpy as np

from mqa_deploy.core.errors import DeviceError
from mqa_deploy.core.manifest import Manifest, Shape
from mqa_deploy.runtime.backends.cuda.driver import DeviceMemory, Gpu, Graph, InputMemory, PinnedMemory
from mqa_deploy.runtime.backends.cuda.kernels import Kernels
from mqa_deploy.runtime.backends.cuda.letterbox import GpuLetterbox
from mqa_deploy.runtime.backends.cuda.plain_runner import CudaNetwork, PlainRunner
from mqa_deploy.runtime.letterbox import Letterbox, paint
from mqa_deploy.runtime.media.images import DeviceFrame
from mqa_deploy.runtime.tasks.anchors import rows_above
from mqa_deploy.runtime.tasks.selection import Candidates

# The first run at a shape may allocate, which a graph cannot hold. The later counts are second chances, since the
# app can break a capture by waiting for the whole GPU.
CAPTURE_AFTER_RUNS = (1, 16, 256)
# An output's address and its width, as `struct Output` in kernels.cu has them.
TABLE_ENTRY_BYTES = 16


class FastRunner(PlainRunner):
    """Gives exactly the plain runner's results."""

    def __init__(self, manifest: Manifest, gpu: Gpu, network: CudaNetwork, largest: Shape, kernels: Kernels) -> None:
        super().__init__(manifest, gpu, network, largest)
        self._kernels = kernels
        self._gpu_letterbox = GpuLetterbox(gpu, kernels, self._stream, largest[1:3], manifest.channels)
        # The selection kernel's threshold, followed by its count of rows for each image.
        control_size = 4 * (1 + largest[0])
        self._control = DeviceMemory(gpu, control_size)
        self._control_before, self._control_after = PinnedMemory(gpu, control_size), PinnedMemory(gpu, control_size)
        self._control_before.array((control_size,), np.uint8)[:] = 0
        self._output_table = InputMemory(gpu, len(manifest.outputs) * TABLE_ENTRY_BYTES)
        self._upload_output_table()
        self._uses_graphs = os.environ.get("MQA_DEPLOY_CUDA_GRAPHS") != "0"
        self._graph: Graph | None = None
        self._runs_at_shape = 0

    def load(self, frames: Sequence[Any], letterboxes: Sequence[Letterbox], logit_floor: float) -> None:
        self._set_floor(logit_floor)
        size = self.images[0].nbytes
        for slot, (frame, letterbox) in enumerate(zip(frames, letterboxes, strict=True)):
            if isinstance(frame, DeviceFrame) and self._gpu_letterbox.matches_opencv(letterbox):
                self._gpu_letterbox.paint(frame, letterbox, self._input.address + slot * size)
            else:
                paint(self._on_host(frame), letterbox, self.images[slot])
                self._input.upload(self._stream, slot * size, size)

    def run(self) -> None:
        is_due = self._uses_graphs and self._graph is None and self._runs_at_shape in CAPTURE_AFTER_RUNS
        if is_due and self._network.can_be_captured(self._stream):
            with suppress(DeviceError):  # a fault that is not the capture's own shows again just below
                self._graph = self._stream.record(self._enqueue)
        if self._graph:
            self._graph.launch(self._stream)
        else:
            self._enqueue()
        self._stream.wait()
        self._runs_at_shape += 1

    def candidates(self, index: int) -> Candidates:
        rows = self._selected_rows(index)
        outputs, start = {}, 1
        for output in self.manifest.outputs:
            outputs[output.name] = rows[:, start : start + output.width]
            start += output.width
        return self._decode(outputs, rows[:, 0].astype(np.intp))

    def agrees_with_plain_path(self) -> bool:
        """Tries both on noise, at the prepared shape."""
        self.images[:] = np.random.default_rng(0).integers(0, 256, self.images.shape, np.uint8)
        last_image = {name: output[-1] for name, output in self.infer().items()}
        logits = last_image[self.task.score_output]
        floor = float(np.sort(logits.max(axis=1))[len(logits) * 9 // 10 - 1])  # a tenth of the anchors pass it
        kept = rows_above(floor, logits)
        expected = np.column_stack([kept, *(output[kept] for output in last_image.values())])
        self._set_floor(floor)
        for _ in range(CAPTURE_AFTER_RUNS[0] + 1):  # the last run is a replayed graph
            self._results.array((self._results.size,), np.uint8)[:] = 0
            self.run()
            if not np.array_equal(self._selected_rows(len(self.images) - 1), expected, equal_nan=True):
                return False
        return True

    def _bind(self, shape: Shape) -> None:
        self._graph, self._runs_at_shape = None, 0
        super()._bind(shape)

    def _upload_output_table(self) -> None:
        entries = [(self._device_outputs[output.name].address, output.width) for output in self.manifest.outputs]
        table = self._output_table.pinned.array((len(entries), 2), np.uint64)
        table[:] = entries
        self._output_table.upload(self._stream, 0, table.nbytes)
        self._stream.wait()

    def _set_floor(self, logit_floor: float) -> None:
        self._control_before.array((1,), np.float32)[0] = self.logit_floor = logit_floor

    def _enqueue(self) -> None:
        stream, control = self._stream, self._control.address
        stream.upload(control, self._control_before.host, self._control_before.size)
        self._network.enqueue(stream)
        batch, anchors = len(self.images), self._anchor_count
        widths = {output.name: output.width for output in self.manifest.outputs}
        arguments = [
            (self._device_outputs[self.task.score_output].address, c_void_p),
            *((number, c_int) for number in (batch, anchors, widths[self.task.score_output])),
            (self._output_table.address, c_void_p),
            *((number, c_int) for number in (len(self.manifest.outputs), self._row_width)),
            *((address, c_void_p) for address in (control, self._results.address)),
        ]
        self._kernels.launch("select_anchors", stream, batch * anchors, arguments)
        stream.download(self._control_after.host, control, self._control_after.size)

    def _selected_rows(self, index: int) -> np.ndarray:
        """[index, its row of each output] for each anchor of one image that passed the threshold."""
        batch = len(self.images)
        count = self._control_after.array((1 + batch,), np.int32)[1 + index]
        rows = self._results.array((batch, self._anchor_count, self._row_width), np.float32)[index, :count]
        return rows[np.argsort(rows[:, 0])]  # threads finish in any order, and ties must not depend on it
