"""The end of every kernel: scale, activation, residual and rounding, between the sums and the only store."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mqa_deploy.targets.cpu.compiler.codegen.functions import activate
from mqa_deploy.targets.cpu.compiler.codegen.kernel import KernelCode, Span
from mqa_deploy.targets.cpu.compiler.codegen.values import FLOAT, I32, TYPES, Value, joined, vector
from mqa_deploy.targets.cpu.compiler.program import LARGEST_WIDE, Activate, Affine, Format, Kernel

# An activation is a long chain of dependent instructions, so several vectors go through it side by side.
VECTORS_AT_ONCE = 4
RANGES = {"uint8": (0, 255), "int16": (-LARGEST_WIDE, LARGEST_WIDE)}

Locate = Callable[[str, Value], Value]
"""Gives the address of a pixel, from a view's name and the pixel's number among the sums."""


class Sums(NamedTuple):
    """[pixels, pitch] in scratch memory. `excess` is what the source's zero point has added to each channel."""

    start: Value
    pitch: int
    channels: int
    are_integers: bool = False
    excess: np.ndarray | float = 0.0


class Linear(NamedTuple):
    """x * scale + bias, for each channel. Neighbouring ones are merged before any code is written."""

    scale: np.ndarray
    bias: np.ndarray

    def then(self, scale: np.ndarray | float, bias: np.ndarray | float) -> "Linear":
        return Linear(self.scale * scale, self.bias * scale + bias)


class _Chunk(NamedTuple):
    """Some channels of some pixels, which make one long vector."""

    pixels: list[Value]
    first_channel: Value
    channels: int


def finish_span(code: KernelCode, step: Kernel, sums: Sums, span: Span) -> None:
    finish(code, step, sums, span.length, lambda view, pixel: code.pixel(view, code.unit, span.start + pixel))


def finish(code: KernelCode, step: Kernel, sums: Sums, count: Value, locate: Locate) -> None:
    """Up to three pixels past `count` may be finished too. Those past the map's edge are stored in a spare pixel."""
    wanted = VECTORS_AT_ONCE * code.isa.lanes
    pixels_at_once = next(pixels for pixels in (4, 2, 1) if pixels == 1 or pixels * sums.channels <= wanted)
    chunk_count = max(round(sums.channels / wanted), 1)
    chunk_size = math.ceil(sums.channels / chunk_count / code.isa.lanes) * code.isa.lanes
    with code.loop(count, pixels_at_once) as first:
        pixels = [first + index for index in range(pixels_at_once)]
        views = [f"finish{index}" for index, one in enumerate(step.finish) if not isinstance(one, Affine | Activate)]
        views += [f"store{index}" for index in range(len(step.stores))]
        places = {view: [locate(view, pixel) for pixel in pixels] for view in views}
        for first_channel, channels in code.chunks(sums.channels, chunk_size):
            _finish_chunk(code, step, sums, _Chunk(pixels, first_channel, channels), places)


def _finish_chunk(code: KernelCode, step: Kernel, sums: Sums, chunk: _Chunk, places: dict[str, list[Value]]) -> None:
    type = vector(I32 if sums.are_integers else FLOAT, chunk.channels)
    x = joined([sums.start.at((pixel * sums.pitch + chunk.first_channel) * 4).load(type) for pixel in chunk.pixels])
    x = x.convert("sitofp", FLOAT) if sums.are_integers else x
    unchanged = Linear(np.ones(sums.channels), np.zeros(sums.channels))
    pending = unchanged.then(1, -sums.excess)
    for index, operation in enumerate(step.finish):
        if isinstance(operation, Affine):
            pending = pending.then(operation.scale.read(code.data), operation.bias.read(code.data))
        elif isinstance(operation, Activate):
            x, pending = activate(operation.function, _apply(code, pending, x, chunk)), unchanged
        else:
            format = code.format_of(operation.other)
            pixels = places[f"finish{index}"]
            other = joined([code.load_numbers(one, format, chunk.first_channel, chunk.channels) for one in pixels])
            other = _apply(code, unchanged.then(format.scale, -format.zero * format.scale), other, chunk)
            x, pending = _apply(code, pending, x, chunk), unchanged
            x = x + other if operation.operator == "Add" else x * other
    for index, view in enumerate(step.stores):
        format = code.format_of(view)
        stored = _narrow(_apply(code, pending.then(1 / format.scale, format.zero), x, chunk), format)
        for number, pixel in enumerate(places[f"store{index}"]):
            lanes = range(number * chunk.channels, (number + 1) * chunk.channels)
            pixel.at(chunk.first_channel * format.itemsize).store(stored.take(lanes))


def _apply(code: KernelCode, linear: Linear, x: Value, chunk: _Chunk) -> Value:
    if (linear.scale == 1).all() and not linear.bias.any():
        return x
    # Several pixels share a vector only if it holds all of their channels.
    tables = (code.constant(np.tile(numbers, len(chunk.pixels)).astype(np.float32)) for numbers in linear)
    return x.times_plus(*(table.at(chunk.first_channel * 4).load(x.type) for table in tables))


def _narrow(x: Value, format: Format) -> Value:
    if format.dtype == "float32":
        return x
    lowest, highest = RANGES[format.dtype]
    return x.rounded().max(lowest).min(highest).convert("trunc", TYPES[format.dtype])
