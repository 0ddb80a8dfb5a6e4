"""Kernels that reduce each pixel's channels: layer normalisation, and marking the anchors that score high enough."""

from collections.abc import Callable

from llvmlite import ir

from mqa_deploy.targets.cpu.compiler.codegen.finish import Sums, finish_span
from mqa_deploy.targets.cpu.compiler.codegen.kernel import KernelCode, spans
from mqa_deploy.targets.cpu.compiler.codegen.values import FLOAT, I8, Value, Variable, vector
from mqa_deploy.targets.cpu.compiler.layout import SPAN, THRESHOLD_OFFSET
from mqa_deploy.targets.cpu.compiler.program import FLOATS, Mark, Normalise


def write_normalise(code: KernelCode, step: Normalise) -> None:
    channels = step.channels
    sums = Sums(code.scratch(SPAN * channels * 4), channels, channels)
    with spans(code, step) as span:
        with code.loop(span.length) as index:
            pixel = code.pixel("source0", code.unit, span.start + index)
            mean = _mean(code, pixel, channels, lambda x: x)
            variance = _mean(code, pixel, channels, lambda x: (x - mean.splat(x.lanes)) * (x - mean.splat(x.lanes)))
            scale = 1 / code.call("llvm.sqrt.f32", FLOAT, variance + step.epsilon)
            for first, count in code.chunks(channels, code.isa.lanes):
                centred = code.load_numbers(pixel, FLOATS, first, count) - mean.splat(count)
                sums.start.at((index * channels + first) * 4).store(centred * scale.splat(count))
        finish_span(code, step, sums, span)


def _mean(code: KernelCode, pixel: Value, channels: int, function: Callable[[Value], Value]) -> Value:
    lanes = code.isa.lanes
    total = Variable(code.number(vector(FLOAT, lanes), 0))
    for first, count in code.chunks(channels, lanes):
        terms = function(code.load_numbers(pixel, FLOATS, first, count))
        padded_with_zeros = terms.take([min(lane, count) for lane in range(lanes)], terms.like(0))
        total.value = total.value + padded_with_zeros
    folded = total.value
    while (half := folded.lanes // 2) > 0:
        folded = folded.take(range(half)) + folded.take(range(half, 2 * half))
    return folded.bits_as(FLOAT) * (1 / channels)


def write_mark(code: KernelCode, step: Mark) -> None:
    """A NaN is marked too, so that decoding reports it."""
    threshold = code.memory.at(THRESHOLD_OFFSET).load(FLOAT)
    with code.loop(code.argument("width")) as column:
        pixel, is_marked = code.pixel("source0", code.unit, column), Variable(code.number(ir.IntType(1), 0))
        for first, count in code.chunks(step.source.channels, 4 * code.isa.lanes):
            reaches = code.load_numbers(pixel, FLOATS, first, count).compare(">=", threshold.splat(count))
            is_marked.value = is_marked.value | reaches.bits_as(ir.IntType(count)).compare("!=", 0)
        code.pixel("store0", code.unit, column).store(is_marked.value.convert("zext", I8))
