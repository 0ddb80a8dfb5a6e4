"""Collecting a program's steps, buffers, weights and sizes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from mqa_deploy.core.manifest import Canvas
from mqa_deploy.graph_opt.analysis.dims import ARITHMETIC, Dim, Shape, Sym, product
from mqa_deploy.graph_opt.analysis.runs import Axis
from mqa_deploy.targets.cpu.compiler.lowering.maps import Map, Origin, Part
from mqa_deploy.targets.cpu.compiler.program import (
    FLOATS,
    Affine,
    Array,
    Buffer,
    Dense,
    Finish,
    Format,
    MapView,
    PerChannel,
    Size,
    Step,
    Strides,
)

ALIGNMENT = 8


class Assembler:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.buffers: list[Buffer] = []
        self.data = bytearray()
        self.size_names: dict[Sym, str] = {}
        self.layer = ""
        """The name of the node that is being lowered, which new steps take."""

    def size(self, dim: Dim) -> Size:
        if isinstance(dim, Sym):
            return self.size_names.setdefault(dim, f"size{len(self.size_names)}")
        return int(dim)

    def size_table(self, canvases: Sequence[Canvas]) -> Array:
        heights, widths = np.array(canvases).T
        columns = [_evaluate(sym, {1: heights, 2: widths}) for sym in self.size_names]
        return self.array(np.array(columns).reshape(len(columns), len(canvases)).T, "int64")

    def array(self, values: Any, dtype: Any = "float32") -> Array:
        values = np.ascontiguousarray(values, dtype)
        self.data += bytes(-len(self.data) % ALIGNMENT)
        stored = Array(len(self.data), dtype, values.shape)
        self.data += values.tobytes()
        return stored

    def affine(self, channels: int, scale: Any, bias: Any = 0) -> Affine:
        return Affine(*(self.array(np.broadcast_to(one, channels)) for one in (scale, bias)))

    def strides(self, offset: Dim, axes: Sequence[Axis]) -> Strides:
        runs = tuple(tuple((self.size(run.size), self.size(run.stride)) for run in axis) for axis in axes)
        return Strides(self.size(offset), runs)

    def dense(self, format: Format, shape: Shape, content: Array | None = None) -> Dense:
        """A new buffer."""
        self.buffers.append(Buffer(format, self.size(product(shape)), content))
        return Dense(len(self.buffers) - 1, tuple(map(self.size, shape)))

    def view_of(self, buffer: int, height: Dim, width: Dim, channels: int, start: Dim = 0) -> MapView:
        return MapView(buffer, self.size(start), self.size(height), self.size(width), channels, channels)

    def in_memory(self, tensor: Dense, height: Dim, width: Dim, channels: int) -> Origin:
        """A buffer that something other than a kernel fills."""
        view = self.view_of(tensor.buffer, height, width, channels)
        return Origin(height, width, channels, None, {self.buffers[tensor.buffer].format: view})

    def kernel(self, kind: Any, height: Dim, width: Dim, channels: int, **fields: Any) -> Origin:
        step = kind(name=self.layer, height=self.size(height), width=self.size(width), channels=channels, **fields)
        self.steps.append(step)
        return Origin(height, width, channels, step)

    def extend(self, kernel: Any, finish: Finish) -> None:
        """The kernel moves to the end, since what it now also reads may have been made after it."""
        kernel.finish.append(finish)
        kernel.result_name = None
        self.steps = [*(step for step in self.steps if step is not kernel), kernel]

    def read(self, part: Part, format: Format) -> MapView:
        origin = part.origin
        if format not in origin.stored:
            tensor = self.dense(format, (origin.height, origin.width, origin.channels))
            view = self.view_of(tensor.buffer, origin.height, origin.width, origin.channels)
            self.write(Map.of(origin), view)
            origin.stored[format] = view
        whole = origin.stored[format]
        return replace(whole, start=part.first_channel, channels=part.channels, rows=part.rows, columns=part.columns)

    def read_any(self, part: Part) -> tuple[MapView, Format]:
        """For a kernel that takes every format. A map that is in memory already is not converted first."""
        in_memory = [] if part.origin.kernel else list(part.origin.stored)
        format = next(iter(in_memory), part.format or FLOATS)
        return self.read(part, format), format

    def copy(self, map: Map) -> Origin:
        """Of a map of one part."""
        source, format = self.read_any(map.parts[0])
        finish = [self.affine(map.channels, format.scale)]
        return self.kernel(PerChannel, map.height, map.width, map.channels, source=source, finish=finish)

    def write(self, map: Map, destination: MapView) -> None:
        """Have a map of one part written to `destination`: by the kernel that makes it, if that can."""
        (part,) = map.parts
        kernel = part.origin.kernel if part.is_whole and part.origin.kernel else self.copy(map).kernel
        assert kernel is not None
        kernel.stores.append(destination)

    def gathered(self, map: Map) -> Origin:
        """The map as one whole origin, stored as floats."""
        if len(map.parts) == 1 and map.parts[0].is_whole:
            self.read(map.parts[0], FLOATS)
            return map.parts[0].origin
        tensor = self.dense(FLOATS, (map.height, map.width, map.channels))
        origin = self.in_memory(tensor, map.height, map.width, map.channels)
        for channels, one in map.each_part():
            self.write(one, replace(origin.stored[FLOATS], start=channels.start, channels=one.channels))
        return origin


def _evaluate(dim: Any, image_sides: dict[int, np.ndarray]) -> Any:
    """Follows a size's recipe, since its samples need not cover every canvas."""
    if not isinstance(dim, Sym):
        return dim
    if dim.op == "Shape":
        _, axis = dim.args
        return image_sides[axis]
    return ARITHMETIC[dim.op](*(_evaluate(argument, image_sides) for argument in dim.args))
