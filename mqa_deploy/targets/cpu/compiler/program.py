"""What an engine file stores for the generated kernels: a list of steps over views of buffers, and their weights.

A map is [height, width, channels], with each pixel's channels side by side. No step moves data just to rearrange it.
Each reads and writes through views, which `plan` turns into tables of addresses once the canvas is known.

The bounds in the annotations are checked when a file is read.
"""

import math
from collections.abc import Iterator
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct

MAX_CHANNELS = 1 << 14
MAX_WINDOW = 64
MAX_PARTS = 64
# Wide values stop short of int16's range, which leaves the weights more bits before a sum could overflow.
LARGEST_WIDE = (1 << 14) - 1

Index = Annotated[int, Meta(ge=0, lt=1 << 32)]
Channels = Annotated[int, Meta(ge=1, le=MAX_CHANNELS)]
Small = Annotated[int, Meta(ge=1, le=MAX_WINDOW)]
Size = Annotated[int, Meta(gt=-(1 << 32), lt=1 << 32)] | str
"""A number, or the name of a size that depends on the canvas."""


class Record(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Array(Record, frozen=True):
    """Where an array lies in the program's data."""

    offset: Index
    dtype: Literal["uint8", "int8", "int16", "int64", "float32"]
    shape: tuple[Index, ...]

    def read(self, data: bytes) -> np.ndarray:
        return np.frombuffer(data, self.dtype, math.prod(self.shape), self.offset).reshape(self.shape)


class Format(Record, frozen=True):
    """A stored number n stands for (n - zero) * scale."""

    dtype: Literal["uint8", "int16", "float32"]
    scale: Annotated[float, Meta(gt=0)] = 1.0
    zero: Annotated[int, Meta(ge=0, le=255)] = 0

    @property
    def itemsize(self) -> int:
        return {"uint8": 1, "int16": 2, "float32": 4}[self.dtype]


FLOATS, BYTES = Format("float32"), Format("uint8")


class Buffer(Record, frozen=True):
    format: Format
    elements: Size
    content: Array | None = None
    """Given for a constant."""


class Pick(Record, frozen=True):
    """Chooses rows or columns: the pieces, each (start, count), one after the other, with each line repeated.

    One piece is a crop or, where it reaches past the map, zero padding. Two are a roll. Repeating is upsampling.
    """

    pieces: tuple[tuple[Size, Size], ...]
    repeat: Small = 1


class MapView(Record, frozen=True):
    """Some channels of a stored map, with its rows and columns picked in turn."""

    buffer: Index
    start: Size
    """The element of the buffer that is the first pixel's first channel."""
    height: Size
    width: Size
    pitch: Channels
    """The elements from one pixel to the next."""
    channels: Channels
    rows: tuple[Pick, ...] = ()
    columns: tuple[Pick, ...] = ()


class Strides(Record, frozen=True):
    """Element numbers, as in `graph_opt.analysis.views`: each axis is a list of nested runs of (size, stride)."""

    offset: Size
    axes: tuple[tuple[tuple[Size, Size], ...], ...]


class Tokens(Record, frozen=True):
    """[groups, tokens, features]. `first_features` numbers the elements of the map as [channels, height, width]."""

    map: MapView
    first_features: Strides


class ScoreBias(Record, frozen=True):
    """[groups, queries, keys], in a buffer of floats."""

    buffer: Index
    elements: Strides
    factor: float


class Dense(Record, frozen=True):
    """A whole buffer as a tensor."""

    buffer: Index
    shape: tuple[Size, ...]


class Window(Record, frozen=True):
    """Each pair is (vertical, horizontal). The padding is that before the map."""

    size: tuple[Small, Small] = (1, 1)
    stride: tuple[Small, Small] = (1, 1)
    dilation: tuple[Small, Small] = (1, 1)
    padding: tuple[Index, Index] = (0, 0)

    def extent(self, axis: int, outputs: int) -> int:
        """How many input rows (axis 0) or columns (axis 1) it takes to make this many."""
        return (outputs - 1) * self.stride[axis] + (self.size[axis] - 1) * self.dilation[axis] + 1


ONE_PIXEL = Window()


class Affine(Record, frozen=True, tag=True):
    """Multiplies and adds, with one pair of numbers for each channel."""

    scale: Array
    bias: Array


class Activate(Record, frozen=True, tag=True):
    function: Literal["silu", "gelu", "relu"]


class Combine(Record, frozen=True, tag=True):
    """Adds another map, or multiplies by it."""

    operator: Literal["Add", "Mul"]
    other: MapView


Finish = Affine | Activate | Combine


class Demand(Record, frozen=True):
    """A step's pixels are needed only within `radius` of an anchor that is marked in `marks`."""

    marks: MapView
    radius: Annotated[int, Meta(ge=0, le=MAX_WINDOW)]


class Kernel(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True, tag=True):
    """A generated step. It computes a map, applies `finish` to each pixel, and writes it to each of `stores`."""

    name: str
    height: Size
    width: Size
    channels: Channels
    finish: Annotated[list[Finish], Meta(max_length=MAX_PARTS)] = []
    stores: Annotated[list[MapView], Meta(max_length=MAX_PARTS)] = []
    demand: Demand | None = None
    result_name: str | None = None
    """In the ONNX, if the result is an ordinary feature map there."""

    def inputs(self) -> list[MapView]:
        raise NotImplementedError

    def buffers_read(self) -> Iterator[int]:
        yield from (view.buffer for view in self.inputs())
        yield from (one.other.buffer for one in self.finish if isinstance(one, Combine))
        if self.demand:
            yield self.demand.marks.buffer

    def buffers_written(self) -> list[int]:
        return [view.buffer for view in self.stores]


class Conv(Kernel, kw_only=True):
    """Sums weights [outputs, height, width, inputs] times (stored - zero). The inputs are the sources' channels."""

    sources: Annotated[list[MapView], Meta(min_length=1, max_length=MAX_PARTS)]
    window: Window
    weights: Array

    def inputs(self) -> list[MapView]:
        return self.sources


class PerChannel(Kernel, kw_only=True):
    """A depthwise convolution with weights [height, width, channels] or, with none, the window's maximum.

    Like Conv, it works on (stored - zero). The maximum of a window of one pixel is a copy.
    """

    source: MapView
    window: Window = ONE_PIXEL
    weights: Array | None = None

    def inputs(self) -> list[MapView]:
        return [self.source]


class Normalise(Kernel, kw_only=True):
    """Brings each pixel's channels to a mean of 0 and a variance of 1."""

    source: MapView
    epsilon: float

    def inputs(self) -> list[MapView]:
        return [self.source]


class Attend(Kernel, kw_only=True):
    """softmax(scale * Q K' + biases) V, in floats. `results` places each query's result in the map."""

    queries: Tokens
    keys: Tokens
    values: Tokens
    key_width: Channels
    value_width: Channels
    scale: float
    biases: Annotated[list[ScoreBias], Meta(max_length=MAX_PARTS)]
    results: Strides

    def inputs(self) -> list[MapView]:
        return [self.queries.map, self.keys.map, self.values.map]

    def buffers_read(self) -> Iterator[int]:
        yield from super().buffers_read()
        yield from (bias.buffer for bias in self.biases)


class Mark(Kernel, kw_only=True):
    """Stores one byte for each anchor, which is 1 if any of its logits reaches the run's threshold."""

    source: MapView

    def inputs(self) -> list[MapView]:
        return [self.source]


class Foreign(Struct, tag=True, forbid_unknown_fields=True):
    """Layers that have no generated kernel, as a model of their own for OpenVINO."""

    name: str
    operators: list[str]
    xml: Array
    weights: Array
    inputs: list[Dense]
    outputs: list[Dense]

    def buffers_read(self) -> Iterator[int]:
        return (tensor.buffer for tensor in self.inputs)

    def buffers_written(self) -> list[int]:
        return [tensor.buffer for tensor in self.outputs]


Step = Conv | PerChannel | Normalise | Attend | Mark | Foreign


class Program(Struct, forbid_unknown_fields=True):
    buffers: list[Buffer]
    steps: list[Step]
    image: Dense
    outputs: dict[str, Dense]
    marks: Dense | None
    """One byte for each anchor, if the outputs other than the scores are computed only on demand."""
    size_names: list[str]
    sizes: Array
    """[canvases, names]: each varying size on each of the manifest's valid canvases."""

    @property
    def foreign_steps(self) -> list[Foreign]:
        return [step for step in self.steps if isinstance(step, Foreign)]
