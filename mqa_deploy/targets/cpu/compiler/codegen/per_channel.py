"""The kernel for depthwise convolutions, max pooling and copies. It computes in floats, one channel to a lane."""

import numpy as np

from mqa_deploy.targets.cpu.compiler.codegen.finish import Sums, finish_span
from mqa_deploy.targets.cpu.compiler.codegen.kernel import KernelCode, Patch, spans
from mqa_deploy.targets.cpu.compiler.codegen.values import FLOAT, Variable, vector
from mqa_deploy.targets.cpu.compiler.layout import SPAN
from mqa_deploy.targets.cpu.compiler.program import PerChannel, Window

TILE_PIXELS = 10


def write_per_channel(code: KernelCode, step: PerChannel) -> None:
    format, window, channels = code.format_of(step.source), step.window, step.channels
    weights = None if step.weights is None else step.weights.read(code.data)
    excess = format.zero * (1 if weights is None else weights.sum(axis=(0, 1), dtype=np.float64))
    sums = Sums(code.scratch(SPAN * channels * 4), channels, channels, excess=excess)
    all_weights = None if weights is None else code.constant(weights)
    readers = _readers(window)

    with spans(code, step) as span:
        patch = Patch(code, "source0", window, span)
        with code.loop(span.length, TILE_PIXELS) as first_pixel:
            for first_channel, count in code.chunks(channels, code.isa.lanes):
                type = vector(FLOAT, count)
                totals = [Variable(code.number(type, -np.inf if weights is None else 0)) for _ in range(TILE_PIXELS)]
                with code.loop(window.size[0]) as down:
                    row = all_weights and all_weights.at((down * (window.size[1] * channels) + first_channel) * 4)
                    factors = [row.at(tap * channels * 4).load(type) for tap in range(window.size[1])] if row else []
                    pixels = patch.pixels(down, first_pixel * window.stride[1], list(readers))
                    for pixel, uses in zip(pixels, readers.values(), strict=True):
                        x = code.load_numbers(pixel, format, first_channel, count)
                        for output, tap in uses:
                            total = totals[output]
                            total.value = x.times_plus(factors[tap], total.value) if factors else x.max(total.value)
                corner = sums.start.at((first_pixel * channels + first_channel) * 4)
                for output, total in enumerate(totals):
                    corner.at(output * channels * 4).store(total.value)
        finish_span(code, step, sums, span)


def _readers(window: Window) -> dict[int, list[tuple[int, int]]]:
    """For each input column of a tile, the (output pixel, window column) pairs that use it. It is loaded only once."""
    readers: dict[int, list[tuple[int, int]]] = {}
    for output in range(TILE_PIXELS):
        for tap in range(window.size[1]):
            readers.setdefault(output * window.stride[1] + tap * window.dilation[1], []).append((output, tap))
    return dict(sorted(readers.items()))
