"""The memory of one frame at a time, and running a plan in it."""

from collections.abc import Callable
from functools import partial

import numpy as np

from mqa_deploy.targets.cpu.compiler.layout import THRESHOLD_OFFSET
from mqa_deploy.targets.cpu.compiler.machine_code import aligned_bytes
from mqa_deploy.targets.cpu.compiler.plan import Plan, stretches
from mqa_deploy.targets.cpu.compiler.program import Dense, Foreign
from mqa_deploy.targets.cpu.compiler.threads import Helpers, Job

BindForeign = Callable[[Foreign, list[np.ndarray], list[np.ndarray]], Callable[[], None]]
"""Given a step and the arrays of its inputs and outputs, returns a function that runs it."""


class Workspace:
    """One block of memory, which serves every canvas in turn."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self.block, self.scratch = aligned_bytes(0), np.zeros((threads, 0), np.uint8)

    def make_room_for(self, plan: Plan) -> bool:
        """Returns whether that took new memory."""
        has_room = len(self.block) >= plan.memory.size and self.scratch.shape[1] >= plan.scratch_bytes
        if len(self.block) < plan.memory.size:
            self.block = aligned_bytes(plan.memory.size)
            self.block[: len(plan.memory.head.content)] = plan.memory.head.content
        if self.scratch.shape[1] < plan.scratch_bytes:
            self.scratch = aligned_bytes(self._threads * plan.scratch_bytes).reshape(self._threads, -1)
        return not has_room


class Execution:
    """A plan in a block of memory. Fill `image`, call `run`, then read `outputs`."""

    def __init__(self, plan: Plan, block: np.ndarray, scratch: np.ndarray, bind_foreign: BindForeign) -> None:
        self.plan, self.block, self.scratch = plan, block, scratch
        program = plan.program
        self.image = self.array(program.image)
        self.outputs = {name: self.array(tensor) for name, tensor in program.outputs.items()}
        self.marks = self.array(program.marks) if program.marks else None
        self._threshold = np.ndarray((), np.float32, block, THRESHOLD_OFFSET)
        self._stretches = stretches(program)
        self._foreign = {
            index: bind_foreign(step, list(map(self.array, step.inputs)), list(map(self.array, step.outputs)))
            for index, step in enumerate(program.steps)
            if isinstance(step, Foreign)
        }

    def array(self, tensor: Dense) -> np.ndarray:
        return self.plan.memory.array(self.block, tensor)

    def run(self, threshold: float = -np.inf, helpers: Helpers | None = None) -> None:
        """The outputs other than the scores are computed only for anchors with a logit that reaches `threshold`."""
        for run_stretch in self.steps(threshold, helpers, self._stretches):
            run_stretch()

    def steps(self, threshold: float, helpers: Helpers | None, ranges: list[range]) -> list[Callable[[], None]]:
        """A function for each range of steps, to be called in turn."""
        self._threshold[...] = threshold
        return [self._foreign.get(steps.start) or partial(self._run_kernels, steps, helpers) for steps in ranges]

    def _run_kernels(self, steps: range, helpers: Helpers | None) -> None:
        job = Job(self.plan, steps, self.block, self.scratch, len(self.scratch) if helpers else 1)
        if helpers:
            helpers.run(job)
        else:
            job.work(0)
