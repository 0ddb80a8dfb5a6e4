"""Running a program with a forbidden page against every buffer, table and block of scratch memory."""

import ctypes
import mmap

import numpy as np

from mqa_deploy.targets.cpu.compiler.checks import check_program
from mqa_deploy.targets.cpu.compiler.codegen.generate import generate
from mqa_deploy.targets.cpu.compiler.layout import OVERREAD
from mqa_deploy.targets.cpu.compiler.machine_code import MachineCode
from mqa_deploy.targets.cpu.compiler.memory import Head, Memory
from mqa_deploy.targets.cpu.compiler.plan import Plan
from mqa_deploy.targets.cpu.compiler.workspace import Execution

PAGE = mmap.PAGESIZE
JUNK = 0xA5


def fenced(sizes, at_end=True):
    """One block with room for each size, and where each starts: against a forbidden page behind or ahead of it."""
    rooms = [size + -size % PAGE for size in sizes]
    fences = np.cumsum([0, *(PAGE + room for room in rooms)]).tolist()
    block = np.frombuffer(mmap.mmap(-1, fences[-1] + PAGE, flags=mmap.MAP_PRIVATE), np.uint8)
    block[:] = JUNK
    for fence in fences:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.ctypes.data + fence), ctypes.c_size_t(PAGE), 0) == 0
    if at_end:
        return block, [fence - size for fence, size in zip(fences[1:], sizes, strict=True)]
    return block, [fence + PAGE for fence in fences[:-1]]


def fenced_copy(array, at_end=True):
    block, (start,) = fenced([array.nbytes], at_end)
    copy = block[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class FencedPlan(Plan):
    def _word(self, argument):
        return super()._word(argument if isinstance(argument, int) else fenced_copy(np.asarray(argument, np.int64)))


def guarded_executions(program, data, isa):
    """Two: one that faults on any access past the end of something, and one on any access before its start."""
    check_program(program, data)
    code, head = MachineCode(generate(program, data, isa)), Head(program, data)
    for at_end in (True, False):
        code.constants = fenced_copy(code.constants, at_end)
        memory = Memory(program, head, {})
        buffers = [index for index in memory.offsets if index not in head.constants]
        sizes = [memory.elements(index) * memory.format(index).itemsize + OVERREAD for index in buffers]
        block, (start, *starts) = fenced([len(head.content), *sizes], at_end)
        memory.offsets |= {index: offset - start for index, offset in zip(buffers, starts, strict=True)}
        block = block[start:]
        block[: len(head.content)] = head.content
        plan = FencedPlan(program, code, memory)
        yield Execution(plan, block, fenced_copy(np.full((1, plan.scratch_bytes), JUNK, np.uint8), at_end), _skip)


def _skip(*_):
    """In place of a step that OpenVINO would run."""
    return lambda: None
