"""The inner step of a convolution, on each instruction set.

It broadcasts one word (four bytes) of a pixel, multiplies it by a vector that holds one word of weights for each
output channel, and adds to that channel's sum. A word is four bytes, two 16-bit numbers or one float.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

import numpy as np

from mqa_deploy.targets.cpu.compiler.codegen.kernel import KernelCode
from mqa_deploy.targets.cpu.compiler.codegen.values import FLOAT, I8, I16, I32, Value, Variable, vector
from mqa_deploy.targets.cpu.compiler.instruction_sets import InstructionSet

WORD = 4
SIGN_BITS = 0x80808080
# 255 times this still fits in 16 bits.
LARGEST_WEIGHT_SUM = 128


def safe_depth(isa: InstructionSet, words: Sequence[np.ndarray]) -> int:
    """How many words may be taken at once, or 0 if even one would overflow. `words` are [..., words, 4] weights.

    Without a dot instruction, products are added in 16 bits, two neighbours of each word together. It pays to carry
    such a sum over several words before widening it, and the weights say how far that can never overflow.
    """
    if words[0].dtype != np.int8:
        return 1
    if isa.byte_dot:
        return isa.depth
    return next((depth for depth in (isa.depth, 2, 1) if all(_never_overflows(one, depth) for one in words)), 0)


def _never_overflows(words: np.ndarray, depth: int) -> bool:
    starts = np.arange(0, words.shape[-2], depth)
    for of_one_sign in (words.clip(min=0), words.clip(max=0)):
        by_byte = np.add.reduceat(of_one_sign, starts, axis=-2, dtype=np.int32)
        if np.abs(by_byte[..., ::2] + by_byte[..., 1::2]).max() > LARGEST_WEIGHT_SUM:
            return False
    return True


def accumulate(
    code: KernelCode, dtype: str, sums: list[list[Variable]], pixels: list[Value], weights: Value, depth: int
) -> None:
    """Adds `depth` words of each pixel to its sums. The weights lie as [depth, vectors, lanes] words."""
    isa, vectors = code.isa, len(sums[0])
    sums_in_16_bits = _sums_in_16_bits(isa, dtype)
    add_product = {"uint8": _add_bytes, "int16": _add_shorts, "float32": _add_floats}[dtype]
    if sums_in_16_bits and depth == 1 and len(pixels) > 1:  # then no 16-bit sum need wait in a register
        for pixel, totals in zip(pixels, sums, strict=True):
            accumulate(code, dtype, [totals], [pixel], weights, depth)
        return
    running = sums
    if sums_in_16_bits:
        running = [[Variable(code.number(vector(I16, 2 * isa.lanes), 0)) for _ in row] for row in sums]
    for word in range(depth):
        places = (weights.at((word * vectors + index) * WORD * isa.lanes) for index in range(vectors))
        loaded = [place.load(vector(I32, isa.lanes)) for place in places]
        for pixel, totals in zip(pixels, running, strict=True):
            activations = _broadcast(code, dtype, pixel, word, depth)
            for total, weight in zip(totals, loaded, strict=True):
                total.value = add_product(code, total.value, activations, weight)
    if sums_in_16_bits:
        for total, short in zip(chain(*sums), chain(*running), strict=True):
            total.value = total.value + code.call(
                "llvm.x86.avx2.pmadd.wd", total.value.type, short.value, short.value.like(1)
            )


def _broadcast(code: KernelCode, dtype: str, pixel: Value, word: int, depth: int) -> Value:
    if dtype == "uint8" and code.isa.has_signed_bytes:  # Arm loads all the words once, and multiplies by any lane
        return (pixel.load(vector(I32, depth)) ^ SIGN_BITS).take([word] * code.isa.lanes)
    return pixel.at(WORD * word).load(I32).splat(code.isa.lanes)


def _add_bytes(code: KernelCode, total: Value, *factors: Value) -> Value:
    as_bytes = [one.bits_as(vector(I8, 4 * one.lanes)) for one in factors]
    if code.isa.has_signed_bytes:  # only the last operand can be one lane of a register
        as_bytes.reverse()
    if code.isa.byte_dot:
        return code.call(code.isa.byte_dot, total.type, total, *as_bytes)
    return (total + code.call("llvm.x86.avx2.pmadd.ub.sw", total.type, *as_bytes)).pinned()


def _add_shorts(code: KernelCode, total: Value, *factors: Value) -> Value:
    shorts = [one.bits_as(vector(I16, 2 * one.lanes)) for one in factors]
    if code.isa.short_dot:
        return total + code.call(code.isa.short_dot, total.type, *shorts)
    for half in (0, 1):
        activation, weight = (one.take(range(half, one.lanes, 2)).convert("sext", I32) for one in shorts)
        total = total + activation * weight
    return total


def _add_floats(code: KernelCode, total: Value, *factors: Value) -> Value:
    activation, weight = (one.bits_as(total.type) for one in factors)
    return activation.times_plus(weight, total)


@contextmanager
def tile_sums(code: KernelCode, dtype: str, depth: int, places: list[list[Value]]) -> Iterator[list[list[Variable]]]:
    """Sums that start at zero and end in `places`. They are there all along if 16-bit sums need the registers."""
    zero = code.number(vector(FLOAT if dtype == "float32" else I32, code.isa.lanes), 0)
    if _sums_in_16_bits(code.isa, dtype) and depth > 1:
        yield [[Variable(zero, place) for place in row] for row in places]
        return
    sums = [[Variable(zero) for _ in row] for row in places]
    yield sums
    for place, total in zip(chain(*places), chain(*sums), strict=True):
        place.store(total.value)


def _sums_in_16_bits(isa: InstructionSet, dtype: str) -> bool:
    return dtype == "uint8" and not isa.byte_dot
