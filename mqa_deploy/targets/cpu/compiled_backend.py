"""Runs a cpu engine's program with generated kernels."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec
import numpy as np

from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.core.manifest import Canvas, Manifest
from mqa_deploy.runtime.backends.base import Backend, DeviceOptions, LayerTime, Runner
from mqa_deploy.runtime.backends.pools import Pool, RecentCache
from mqa_deploy.runtime.forks import Reopened, between_forks
from mqa_deploy.runtime.tasks.anchors import anchor_grid
from mqa_deploy.runtime.tasks.base import Tensors
from mqa_deploy.runtime.tasks.selection import Selection
from mqa_deploy.targets.cpu.compiler.checks import check_program, require
from mqa_deploy.targets.cpu.compiler.instruction_sets import InstructionSet
from mqa_deploy.targets.cpu.compiler.machine_code import MachineCode, generated_for
from mqa_deploy.targets.cpu.compiler.memory import Head, Memory
from mqa_deploy.targets.cpu.compiler.plan import Plan
from mqa_deploy.targets.cpu.compiler.program import BYTES, FLOATS, Foreign, Program
from mqa_deploy.targets.cpu.compiler.threads import Helpers
from mqa_deploy.targets.cpu.compiler.workspace import Execution, Workspace
from mqa_deploy.targets.cpu.engine_file import MAX_WORKERS, CpuEngine

CACHED_PLANS = 48
OTHER_WEIGHTS = (
    "This INT8 engine was built on a CPU with VNNI. Its results here are the same, but one that is built here is much "
    "faster: mqa-deploy build-engine MODEL.onnx --target cpu --int8 --data IMAGES"
)


class CompiledRunner(Runner):
    def __init__(self, manifest: Manifest, execution: Execution, helpers: Helpers | None) -> None:
        super().__init__(manifest)
        self.execution, self.images, self._helpers = execution, execution.image, helpers

    def run(self) -> None:
        self.execution.run(self.logit_floor, self._helpers)
        self._outputs = self.execution.outputs

    def _rows_above_floor(self, index: int) -> np.ndarray:
        marks = self.execution.marks
        return super()._rows_above_floor(index) if marks is None else np.flatnonzero(marks.view(bool))

    def infer(self) -> Tensors:
        self.execution.run(helpers=self._helpers)
        return self.execution.outputs


class _Lane:
    """What one frame at a time runs in."""

    def __init__(self, threads: int) -> None:
        self.workspace = Workspace(threads)
        self.executions: dict[tuple[Canvas, int], Execution] = {}
        """By canvas and number of threads."""


class _Threaded:
    """Everything that keeps threads alive."""

    def __init__(self, data: bytes, threads: int, lanes: int) -> None:
        self.lanes = Pool(partial(_Lane, threads), lanes)
        # Started on first use. A fork frees them with this object.
        self.helpers = Reopened(partial(Helpers, threads - 1), survives_forks=False)
        self._data, self._lock = data, threading.Lock()
        self._openvino: Any = None

    def bind_foreign(self, threads: int, step: Foreign, *arrays: list[np.ndarray]) -> Callable[[], None]:
        with self._lock:
            if self._openvino is None:  # most programs never need it, and start sooner without
                from mqa_deploy.targets.cpu.foreign_steps import ForeignSteps

                self._openvino = ForeignSteps(self._data)
        return self._openvino.bind(step, *arrays, threads)


class CompiledBackend(Backend):
    @between_forks()
    def __init__(self, engine: CpuEngine, device_options: DeviceOptions, isa: InstructionSet) -> None:
        self.manifest, self._data, self._isa = engine.manifest, engine.program_data, isa
        with _reporting_damage():
            self._program = msgspec.json.decode(engine.program, type=Program)
            check_program(self._program, self._data)
            self._head = Head(self._program, self._data)
            self._sizes = self._program.sizes.read(self._data)
            canvases = self.manifest.valid_shapes.canvases
            require(self._sizes.shape == (len(canvases), len(self._program.size_names)), "its sizes are cut off")
        if engine.record.weight_bits == 8 and not isa.byte_dot:
            warnings.warn(OTHER_WEIGHTS, stacklevel=4)
        self._canvas_numbers = {canvas: number for number, canvas in enumerate(canvases)}
        self._code = MachineCode(generated_for(self._program, self._data, isa))
        self._plans: RecentCache[Plan] = RecentCache(CACHED_PLANS)
        self.workers = min(device_options.library_threads or device_options.cores, MAX_WORKERS)
        # A stream has one thread more than there are cores, and making it wait for a lane leaves a core idle now and
        # then. It waits only where the user has set a number of threads, which must not be exceeded.
        lanes = self.workers if device_options.threads else self.workers + 1
        self._threaded = Reopened(partial(_Threaded, self._data, self.workers, lanes))
        self._busy_lanes: set[_Lane] = set()
        self.description = f"generated {isa.name} kernels on cpu, {self.manifest.precision}"
        if operators := sorted({name for step in self._program.foreign_steps for name in step.operators}):
            self.description += f", with OpenVINO for {', '.join(operators)}"

    @property
    def best_batch(self) -> int:
        return 1

    @contextmanager
    def runner(self, batch: int, canvas: Canvas, overlapped: bool = False) -> Iterator[CompiledRunner]:
        """A frame that runs alone is shared among the cores. Frames side by side get one each, and never wait."""
        assert batch == 1
        with between_forks():
            threaded = self._threaded.get()
            with threaded.lanes.borrow() as lane:
                is_shared = self.workers > 1 and not overlapped and not self._busy_lanes
                execution = self._execution(threaded, lane, canvas, self.workers if is_shared else 1)
                self._busy_lanes.add(lane)
                try:
                    yield CompiledRunner(self.manifest, execution, threaded.helpers.get() if is_shared else None)
                finally:
                    self._busy_lanes.remove(lane)

    def infer(self, images: np.ndarray) -> Tensors:
        each = [Backend.infer(self, image[None]) for image in images]
        return {name: np.concatenate([outputs[name] for outputs in each]) for name in each[0]}

    def close(self) -> None:
        self._threaded.close()

    def layer_times(self, images: np.ndarray, runs: int) -> list[LayerTime]:
        from mqa_deploy.targets.cpu.compiler.codegen.peak import peak_rate
        from mqa_deploy.targets.cpu.compiler.inspection import step_times

        with self.runner(1, images.shape[1:3], overlapped=True) as runner:
            runner.images[:] = images
            return step_times(runner.execution, runs, Selection().logit_floor, peak_rate(self._isa))

    def inner_tensors(self, images: np.ndarray) -> dict[str, np.ndarray]:
        from mqa_deploy.targets.cpu.compiler.inspection import named_tensors

        with self.runner(1, images.shape[1:3], overlapped=True) as runner:
            runner.images[:] = images
            return named_tensors(runner.execution)

    def _execution(self, threaded: _Threaded, lane: _Lane, canvas: Canvas, threads: int) -> Execution:
        plan = self._plans.get(canvas, partial(self._plan, canvas))
        if lane.workspace.make_room_for(plan) or len(lane.executions) > CACHED_PLANS:
            lane.executions.clear()
        if (canvas, threads) not in lane.executions:
            bind_foreign = partial(threaded.bind_foreign, threads)
            with _reporting_damage():
                lane.executions[canvas, threads] = Execution(
                    plan, lane.workspace.block, lane.workspace.scratch, bind_foreign
                )
        return lane.executions[canvas, threads]

    def _plan(self, canvas: Canvas) -> Plan:
        self.manifest.check_canvas(canvas)
        program, anchors = self._program, len(anchor_grid(canvas, self.manifest.strides))
        sizes = dict(zip(program.size_names, self._sizes[self._canvas_numbers[canvas]].tolist(), strict=True))
        with _reporting_damage():
            memory = Memory(program, self._head, sizes)
            expected: list[tuple[Any, ...]] = [(program.image, BYTES, self.manifest.input_shape(canvas))]
            expected += [(program.outputs[one.name], FLOATS, (1, anchors, one.width)) for one in self.manifest.outputs]
            expected += [(program.marks, BYTES, (anchors,))] if program.marks else []
            for tensor, format, shape in expected:
                found = memory.format(tensor.buffer), memory.shape(tensor)
                require(found == (format, shape), "its inputs or outputs are not those of its manifest")
            return Plan(program, self._code, memory)


@contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, OverflowError) as error:
        raise DeployError(
            f"This cpu engine's program is damaged ({brief(error)}). "
            "Copy the file again, or run: mqa-deploy build-engine --target cpu"
        ) from error
