"""A program made ready for one canvas: its memory laid out, and each kernel's arguments in place."""

from itertools import groupby

import numpy as np

from mqa_deploy.targets.cpu.compiler.layout import QUERY_BLOCK, aligned
from mqa_deploy.targets.cpu.compiler.machine_code import MachineCode
from mqa_deploy.targets.cpu.compiler.memory import Memory
from mqa_deploy.targets.cpu.compiler.program import Foreign, Program
from mqa_deploy.targets.cpu.compiler.tables import Tables


class Plan:
    """Its addresses are offsets into a block of memory, so that threads with a block each can share it."""

    def __init__(self, program: Program, code: MachineCode, memory: Memory) -> None:
        self.program, self.code, self.memory = program, code, memory
        self.calls = np.zeros((len(program.steps), 3), np.int64)
        """For the scheduler: each step's kernel, arguments and units of work."""
        self.scratch_bytes = 0
        self._arrays: list[np.ndarray] = []
        tables, constants = Tables(memory), code.constants.ctypes.data
        for index, (step, entry) in enumerate(zip(program.steps, code.entries, strict=True)):
            if isinstance(step, Foreign) or entry is None:
                continue
            named, units = tables.arguments(step)
            words = [self._word(named[one]) if isinstance(one, str) else constants + one for one in entry.arguments]
            self.calls[index] = code.addresses[entry.function], self._word(np.array(words, np.int64)), units
            # An attention also keeps a block of scores for each key.
            scores = 4 * QUERY_BLOCK * (int(named.get("key_count", 0)) + QUERY_BLOCK)
            self.scratch_bytes = max(self.scratch_bytes, aligned(entry.scratch_bytes + scores))

    def _word(self, argument: int | np.ndarray) -> int:
        if isinstance(argument, int):
            return argument
        self._arrays.append(np.ascontiguousarray(argument, np.int64))
        return self._arrays[-1].__array_interface__["data"][0]


def stretches(program: Program) -> list[range]:
    """The steps' numbers, as runs of kernels and single steps for OpenVINO."""
    found = []
    for is_foreign, group in groupby(
        range(len(program.steps)), lambda index: isinstance(program.steps[index], Foreign)
    ):
        numbers = list(group)
        found += [range(one, one + 1) for one in numbers] if is_foreign else [range(numbers[0], numbers[-1] + 1)]
    return found
