"""Measuring the most 8-bit multiply-adds that one core can do, with the convolution's inner step and nothing else."""

import ctypes
import timeit
from functools import partial

from mqa_deploy.targets.cpu.compiler.codegen.conv import choose_tile
from mqa_deploy.targets.cpu.compiler.codegen.generate import link
from mqa_deploy.targets.cpu.compiler.codegen.kernel import KernelCode
from mqa_deploy.targets.cpu.compiler.codegen.products import WORD, accumulate, tile_sums
from mqa_deploy.targets.cpu.compiler.instruction_sets import InstructionSet
from mqa_deploy.targets.cpu.compiler.machine_code import Entry, Generated, MachineCode, aligned_bytes, target_machine

OUTPUTS, PIXEL_BYTES, ROUNDS = 64, 256, 2000
KERNEL = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)


def peak_rate(isa: InstructionSet) -> float:
    """In multiply-adds a second, on operands that stay in the first-level cache."""
    code, tile = KernelCode(isa, [], b""), choose_tile(isa, OUTPUTS)
    weights = code.scratch(PIXEL_BYTES * tile.outputs)
    pixels = [code.scratch(PIXEL_BYTES) for _ in range(tile.pixels)]
    places = [[code.scratch(WORD * isa.lanes) for _ in range(tile.vectors)] for _ in pixels]
    with (
        tile_sums(code, "uint8", isa.depth, places) as sums,
        code.loop(ROUNDS),
        code.loop(PIXEL_BYTES, WORD * isa.depth) as byte,
    ):
        accumulate(code, "uint8", sums, [one.at(byte) for one in pixels], weights.at(byte * tile.outputs), isa.depth)
    code.end()

    object_file = target_machine(isa).emit_object(link({str(code.function.module): "peak"}, isa))
    loaded = MachineCode(Generated(object_file, b"", [Entry("peak", [], 0)]))
    scratch = aligned_bytes(code.scratch_bytes)
    run = partial(KERNEL(loaded.addresses["peak"]), 0, 0, scratch.ctypes.data, 0)
    return ROUNDS * PIXEL_BYTES * tile.pixels * tile.outputs / min(timeit.repeat(run, number=1, repeat=30))
