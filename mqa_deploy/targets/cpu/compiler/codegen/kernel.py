"""What every kernel has: its arguments, its constants, scratch memory, and the walk along a row of pixels."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from mqa_deploy.targets.cpu.compiler.codegen.values import (
    FLOAT,
    I8,
    I32,
    I64,
    POINTER,
    TYPES,
    Code,
    Value,
    Variable,
    vector,
)
from mqa_deploy.targets.cpu.compiler.instruction_sets import InstructionSet
from mqa_deploy.targets.cpu.compiler.layout import SPAN, aligned
from mqa_deploy.targets.cpu.compiler.program import Buffer, Demand, Format, Kernel, MapView, Window

# The arguments, the memory, the scratch memory, and which unit of the work to do: a row, or a block of queries.
KERNEL_PARAMETERS = (POINTER, POINTER, POINTER, I64)


class KernelCode(Code):
    """Weights and sizes reach a kernel as arguments, so that layers of one shape share their code, on every canvas."""

    def __init__(self, isa: InstructionSet, buffers: list[Buffer], data: bytes) -> None:
        super().__init__(ir.Module(), "kernel", KERNEL_PARAMETERS)
        self.isa, self.data, self._buffers = isa, data, buffers
        self._table, self.memory, self._scratch, self.unit = self.parameters
        self.arguments: list[str | np.ndarray] = []
        """In order: the name of something that the plan supplies, or a constant."""
        self.scratch_bytes = 0
        self._named: dict[str, Value] = {}

    def format_of(self, view: MapView) -> Format:
        return self._buffers[view.buffer].format

    def argument(self, name: str, type: ir.Type = I64) -> Value:
        if name not in self._named:
            self._named[name] = self._add_argument(name, type)
        return self._named[name]

    def constant(self, array: np.ndarray) -> Value:
        return self._add_argument(array, POINTER)

    def _add_argument(self, argument: str | np.ndarray, type: ir.Type) -> Value:
        place = self.entry.gep(self._table.raw, [I64(len(self.arguments))], source_etype=I64)
        self.arguments.append(argument)
        return Value(self, self.entry.load(place, typ=type))

    def scratch(self, size: int) -> Value:
        """Memory of the thread's own."""
        start, self.scratch_bytes = self.scratch_bytes, self.scratch_bytes + aligned(size)
        return Value(self, self.entry.gep(self._scratch.raw, [I64(start)], source_etype=I8))

    def pixel(self, view: str, row: Value, column: Value) -> Value:
        """Where a pixel of the named view starts. Outside the map, that is a blank pixel."""
        row_start = self.argument(f"{view}.rows", POINTER).entry(row)
        offset = row_start + self.argument(f"{view}.columns", POINTER).entry(column)
        return self.memory.at(offset.max(self.argument(f"{view}.blank")))

    def load_numbers(self, pixel: Value, format: Format, first_channel: Value, count: int) -> Value:
        """Some of a pixel's stored numbers, as floats."""
        stored = pixel.at(first_channel * format.itemsize).load(vector(TYPES[format.dtype], count))
        if format.dtype == "float32":
            return stored
        return stored.convert("zext" if format.dtype == "uint8" else "sext", I32).convert("sitofp", FLOAT)


class Span(NamedTuple):
    """Up to SPAN neighbouring pixels of the kernel's row."""

    start: Value
    length: Value


@contextmanager
def spans(code: KernelCode, step: Kernel) -> Iterator[Span]:
    width = code.argument("width")
    with code.loop(width, SPAN) as start:
        span = Span(start, (width - start).min(SPAN))
        if step.demand is None:
            yield span
        else:
            span = _demanded_part(code, span, step.demand)
            with code.when(span.length.compare(">", 0)):
                yield span


def _demanded_part(code: KernelCode, span: Span, demand: Demand) -> Span:
    """From the span's first pixel that is near a marked anchor to its last. The marks' tables start a radius early."""
    reach = 2 * demand.radius
    first, last = Variable(code.integer(SPAN + reach)), Variable(code.integer(-1))
    with code.loop(reach + 1) as down, code.loop(span.length + reach) as across:
        mark = code.pixel("marks", code.unit + down, span.start + across).load(I8)
        with code.when(mark.compare("!=", 0)):
            first.value, last.value = first.value.min(across), last.value.max(across)
    start, stop = (first.value - reach).max(0), (last.value + 1).min(span.length)
    return Span(span.start + start, stop - start)


class Patch:
    """The addresses of the input pixels under a span's windows, worked out once for all of the output channels."""

    def __init__(self, code: KernelCode, view: str, window: Window, span: Span) -> None:
        self._code, self._columns = code, window.extent(1, SPAN)
        self._offsets = code.scratch(8 * window.size[0] * self._columns)
        rows, columns = code.argument(f"{view}.rows", POINTER), code.argument(f"{view}.columns", POINTER)
        columns = columns.at(span.start * (8 * window.stride[1]))
        with code.loop(window.size[0]) as down:
            row_start = rows.entry(code.unit * window.stride[0] + down * window.dilation[0])
            for start, count in code.chunks(self._columns, 2 * code.isa.lanes):
                offsets = columns.at(start * 8).load(vector(I64, count)) + row_start.splat(count)
                blank = code.argument(f"{view}.blank").splat(count)
                self._offsets.at((down * self._columns + start) * 8).store(offsets.max(blank))

    def pixels(self, window_row: Value, first_column: Value, distances: list[int]) -> Iterator[Value]:
        """The pixels that lie so far to the right of a column."""
        entries = self._offsets.at((window_row * self._columns + first_column) * 8)
        return (self._code.memory.at(entries.entry(distance)) for distance in distances)
