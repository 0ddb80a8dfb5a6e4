"""Turning views into tables of addresses, for one canvas.

A pixel's address is its row's entry plus its column's. So padding, crops, rolls, upsampling and a Split's offset all
come down to different entries, and no kernel knows about them. Every entry is checked against its buffer here.
"""

import math

import numpy as np

from mqa_deploy.targets.cpu.compiler.checks import require
from mqa_deploy.targets.cpu.compiler.layout import OUTSIDE, QUERY_BLOCK, SPAN
from mqa_deploy.targets.cpu.compiler.memory import Memory
from mqa_deploy.targets.cpu.compiler.program import (
    FLOATS,
    ONE_PIXEL,
    Attend,
    Combine,
    Conv,
    Kernel,
    MapView,
    PerChannel,
    Pick,
    ScoreBias,
    Size,
    Strides,
    Window,
)

MAX_SIDE = 1 << 24
MAX_TOKENS = 1 << 27
PADDING = -1

Arguments = dict[str, int | np.ndarray]


class Tables:
    def __init__(self, memory: Memory) -> None:
        self._memory, self._number = memory, memory.number
        self._known_lines: dict[object, np.ndarray] = {}

    def arguments(self, step: Kernel) -> tuple[Arguments, int]:
        """What the step's kernel may ask for by name, and its units of work."""
        if isinstance(step, Attend):
            return self._for_attention(step)
        sides = height, width = self._side(step.height), self._side(step.width)
        window = step.window if isinstance(step, Conv | PerChannel) else ONE_PIXEL
        # For a maximum, repeating the edge is the same as leaving out what lies beyond it.
        repeats_edges = isinstance(step, PerChannel) and step.weights is None
        arguments: Arguments = {"width": width}
        for index, view in enumerate(step.inputs()):
            arguments |= self._map(f"source{index}", view, sides, window, repeats_edges)
        for index, operation in enumerate(step.finish):
            if isinstance(operation, Combine):
                arguments |= self._map(f"finish{index}", operation.other, sides)
        for index, view in enumerate(step.stores):
            arguments |= self._map(f"store{index}", view, sides) | {
                f"store{index}.blank": self._memory.head.spare_pixel
            }
        if step.demand:
            radius = step.demand.radius
            around = Window(size=(2 * radius + 1, 2 * radius + 1), padding=(radius, radius))
            arguments |= self._map("marks", step.demand.marks, sides, around)
        return arguments, height

    def _side(self, size: Size) -> int:
        require(0 < self._number(size) <= MAX_SIDE, "a map is empty, or too large")
        return self._number(size)

    def _map(
        self, name: str, view: MapView, sides: tuple[int, int], window: Window = ONE_PIXEL, repeats_edges: bool = False
    ) -> Arguments:
        """The tables cover every window over an output of these sides, and a span more to the right."""
        start, row_bytes, pixel_bytes = self._place(view)
        row_count, column_count = window.extent(0, sides[0]), window.extent(1, sides[1] + SPAN)
        rows = self._lines(view.height, view.rows, -window.padding[0], row_count, repeats_edges)
        columns = self._lines(view.width, view.columns, -window.padding[1], column_count, repeats_edges)
        return {
            f"{name}.rows": _offsets(rows, start, row_bytes),
            f"{name}.columns": _offsets(columns, 0, pixel_bytes),
            f"{name}.blank": self._memory.head.blank_pixel(self._memory.format(view.buffer)),
        }

    def _place(self, view: MapView) -> tuple[int, int, int]:
        """In bytes: where the stored map starts, and its strides."""
        height, width, start = self._side(view.height), self._side(view.width), self._number(view.start)
        end = start + (height * width - 1) * view.pitch + view.channels
        require(start >= 0 and end <= self._memory.elements(view.buffer), "a view reaches past its buffer")
        itemsize = self._memory.format(view.buffer).itemsize
        pixel_bytes = view.pitch * itemsize
        return self._memory.offsets[view.buffer] + start * itemsize, width * pixel_bytes, pixel_bytes

    def _lines(self, side: Size, picks: tuple[Pick, ...], start: int, count: int, repeats_edges: bool) -> np.ndarray:
        key = side, picks, start, count, repeats_edges
        if key not in self._known_lines:
            self._known_lines[key] = _take(self.picked(side, picks), start, count, repeats_edges)
        return self._known_lines[key]

    def picked(self, side: Size, picks: tuple[Pick, ...]) -> np.ndarray:
        """The stored row or column that each of a view's is, or PADDING."""
        lines = np.arange(self._side(side))
        for pick in picks:
            pieces = [(self._number(start), self._number(count)) for start, count in pick.pieces]
            self._side(sum(abs(count) for _, count in pieces) * pick.repeat)
            lines = np.concatenate([_take(lines, start, count) for start, count in pieces]).repeat(pick.repeat)
        return lines

    def _for_attention(self, step: Attend) -> tuple[Arguments, int]:
        inputs = {"queries": (step.queries, step.key_width), "keys": (step.keys, step.key_width)}
        inputs["values"] = step.values, step.value_width
        tables = {name: self._tokens(one.map, one.first_features, width) for name, (one, width) in inputs.items()}
        (groups, queries), (_, keys) = tables["queries"].shape, tables["keys"].shape
        require(tables["keys"].shape == tables["values"].shape == (groups, keys), "an attention's inputs disagree")
        padded = ((0, 0), (0, QUERY_BLOCK))
        arguments: Arguments = {name: np.pad(table, padded, "edge") for name, table in tables.items()}
        for index, view in enumerate(step.stores):
            table = self._tokens(view, step.results, step.value_width)
            require(table.shape == (groups, queries), "an attention's result does not fit its queries")
            arguments[f"store{index}"] = np.pad(table, padded, constant_values=self._memory.head.spare_pixel)
        for index, bias in enumerate(step.biases):
            by_axis = self._bias(bias, (groups, queries, keys))
            arguments |= {f"bias{index}.{axis}": table for axis, table in by_axis.items()}
        return arguments | {"query_count": queries, "key_count": keys}, groups * math.ceil(queries / QUERY_BLOCK)

    def _tokens(self, view: MapView, first_features: Strides, width: int) -> np.ndarray:
        """[groups, tokens]: the address of each token's first feature."""
        start, row_bytes, pixel_bytes = self._place(view)
        rows, columns = self.picked(view.height, view.rows), self.picked(view.width, view.columns)
        groups, tokens = self._elements(first_features)
        elements = self._number(first_features.offset) + groups[:, None] + tokens
        channel, pixel = np.divmod(elements, len(rows) * len(columns))
        require(channel.min() >= 0 and channel.max() + width <= view.channels, "a token reaches past its map")
        row, column = np.divmod(pixel, len(columns))
        format = self._memory.format(view.buffer)
        offsets = _offsets(rows, start, row_bytes)[row] + _offsets(columns, 0, pixel_bytes)[column]
        return np.maximum(offsets + channel * format.itemsize, self._memory.head.blank_pixel(format))

    def _bias(self, bias: ScoreBias, shape: tuple[int, int, int]) -> dict[str, np.ndarray]:
        groups, queries, keys = by_axis = self._elements(bias.elements)
        offset = self._number(bias.elements.offset)
        lowest, highest = (offset + sum(int(extreme(axis)) for axis in by_axis) for extreme in (np.min, np.max))
        fits = tuple(map(len, by_axis)) == shape and self._memory.format(bias.buffer) == FLOATS
        require(fits and lowest >= 0 and highest < self._memory.elements(bias.buffer), "a bias does not fit its scores")
        return {
            "groups": self._memory.offsets[bias.buffer] + 4 * (offset + groups),
            "queries": 4 * np.pad(queries, (0, QUERY_BLOCK), "edge"),
            "keys": 4 * keys,
        }

    def _elements(self, strides: Strides) -> list[np.ndarray]:
        """For each axis, how far each of its elements lies from the first."""
        axes = [[(self._side(size), self._number(stride)) for size, stride in runs] for runs in strides.axes]
        lengths = [math.prod(size for size, _ in runs) for runs in axes]
        require(math.prod(lengths[:2]) <= MAX_TOKENS and max(lengths) <= MAX_TOKENS, "an attention is too large")
        found = []
        for runs in axes:
            elements = np.zeros(1, np.int64)
            for size, stride in runs:
                elements = np.add.outer(elements, np.arange(size) * stride).ravel()
            found.append(elements)
        return found


def _take(lines: np.ndarray, start: int, count: int, repeats_edges: bool = False) -> np.ndarray:
    require(count <= MAX_SIDE, "a window reaches too far")
    wanted = np.arange(start, start + count)
    taken = lines.take(wanted, mode="clip")
    return taken if repeats_edges else np.where((wanted < 0) | (wanted >= len(lines)), PADDING, taken)


def _offsets(lines: np.ndarray, start: int, stride: int) -> np.ndarray:
    return np.where(lines == PADDING, OUTSIDE, start + lines * stride)
