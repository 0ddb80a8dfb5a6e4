"""Output shapes of the operators that do arithmetic on sizes. ONNX's own inference covers the rest."""

from collections.abc import Callable
from functools import reduce
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.dims import (
    ENDLESS,
    Dim,
    Shape,
    at_most,
    compute,
    product,
    require,
    require_at_most,
    require_equal,
    samples_of,
    slice_bounds,
)
from mqa_deploy.graph_opt.analysis.reshape_rule import reshaped
from mqa_deploy.graph_opt.nodes import POINTWISE, attribute


class Fact(NamedTuple):
    """What is known of a tensor. `content` holds the Dims of a small tensor made from shapes and constants."""

    dtype: ir.DataType | None = None
    shape: Shape | None = None
    content: np.ndarray | None = None


class Unknown(Exception):
    """The shape depends on something that is not known."""

    def __str__(self) -> str:
        return "a shape is not known"


class AxisSlice(NamedTuple):
    """What a Slice node does to one axis."""

    axis: int
    start: Dim
    end: Dim
    step: int


class Call:
    """One node, with what is known of its inputs."""

    def __init__(self, node: ir.Node, facts: list[Fact | None]) -> None:
        self.node = node
        self.facts = facts

    def has(self, index: int) -> bool:
        """Whether an optional input is given. An empty vector counts as left out."""
        fact = self.facts[index] if index < len(self.facts) else None
        return fact is not None and fact.shape != (0,)

    def shape(self, index: int = 0) -> Shape:
        fact = self.facts[index]
        if fact is None or fact.shape is None:
            raise Unknown
        return fact.shape

    def numbers(self, index: int, default: Any = None) -> Any:
        """The content of an input as a flat list, or `default` if the input is left out."""
        if not self.has(index):
            return default
        fact = self.facts[index]
        if fact is None or fact.content is None:
            raise Unknown
        return fact.content.ravel().tolist()

    def slices(self) -> list[AxisSlice]:
        starts = self.numbers(1)
        ends = self.numbers(2)
        axes = [axis % len(self.shape()) for axis in self.numbers(3, range(len(starts)))]
        steps = self.numbers(4, [1] * len(starts))
        return [AxisSlice(*fields) for fields in zip(axes, starts, ends, steps, strict=True)]

    def pads(self) -> list[tuple[int, Dim, Dim]]:
        """A Pad node's (axis, before, after)."""
        pads = self.numbers(1)
        rank = len(self.shape())
        axes = self.numbers(3, range(rank))
        return [(axis % rank, pads[index], pads[index + len(axes)]) for index, axis in enumerate(axes)]


def broadcast(*shapes: Shape) -> Shape:
    from_the_right = zip_longest(*map(reversed, shapes), fillvalue=1)
    sizes = [reduce(_broadcast_sizes, dims) for dims in from_the_right]
    return tuple(reversed(sizes))


def _broadcast_sizes(a: Dim, b: Dim) -> Dim:
    require((samples_of(a) == samples_of(b)) | (samples_of(a) == 1) | (samples_of(b) == 1))
    if b in (1, a) or at_most(2, a):
        return a
    if a == 1 or at_most(2, b):
        return b
    if at_most(1, a) and at_most(1, b):
        return compute("Max", a, b)
    return compute("Where", compute("Equal", a, 1), b, a)  # An empty axis wins over one of size 1.


def _elementwise(call: Call) -> list[Shape]:
    shapes = [call.shape(index) for index, fact in enumerate(call.facts) if fact is not None]
    return [broadcast(*shapes)]


def _convolution_or_pool(call: Call) -> list[Shape]:
    node = call.node
    batch, channels, *sides = call.shape()
    kernel = attribute(node, "kernel_shape") or call.shape(1)[2:]
    strides = attribute(node, "strides", [1] * len(sides))
    if attribute(node, "ceil_mode") and max(strides) > 1:
        raise Unknown
    dilations = attribute(node, "dilations", [1] * len(sides))
    pads = attribute(node, "pads", [0, 0] * len(sides))
    pads_to_same_size = attribute(node, "auto_pad") in ("SAME_UPPER", "SAME_LOWER")
    if node.op_type == "Conv":
        channels = call.shape(1)[0]
    result = [batch, channels]
    for index, side in enumerate(sides):
        # At a stride of 1, the output would be longer than the input by `growth`.
        padding = pads[index] + pads[index + len(sides)]
        growth = 0 if pads_to_same_size else padding - dilations[index] * (kernel[index] - 1)
        require_at_most(1, side + growth)
        result.append((side + (growth + strides[index] - 1)) // strides[index])
    return [tuple(result)] * len(node.outputs)


def _transposed_convolution(call: Call) -> list[Shape]:
    node = call.node
    batch, _, *sides = call.shape()
    if attribute(node, "output_shape") or attribute(node, "auto_pad", "NOTSET") != "NOTSET":
        raise Unknown
    _, outputs_of_group, *kernel = call.shape(1)
    strides = attribute(node, "strides", [1] * len(sides))
    dilations = attribute(node, "dilations", [1] * len(sides))
    pads = attribute(node, "pads", [0, 0] * len(sides))
    extra = attribute(node, "output_padding", [0] * len(sides))
    result = [batch, outputs_of_group * attribute(node, "group", 1)]
    for index, side in enumerate(sides):
        uncut = (side - 1) * strides[index] + (kernel[index] - 1) * dilations[index] + 1 + extra[index]
        result.append(uncut - pads[index] - pads[index + len(sides)])
    return [tuple(result)]


def _depth_to_space(call: Call) -> list[Shape]:
    batch, channels, height, width = call.shape()
    block = attribute(call.node, "blocksize")
    return [(batch, channels // (block * block), height * block, width * block)]


def _resize(call: Call) -> list[Shape]:
    if attribute(call.node, "axes") or attribute(call.node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Unknown
    if call.has(3):
        return [tuple(call.numbers(3))]
    scales = call.numbers(2)
    if not all(isinstance(scale, float) and scale.is_integer() for scale in scales):
        raise Unknown
    return [tuple(dim * int(scale) for dim, scale in zip(call.shape(), scales, strict=True))]


def _reshape(call: Call) -> list[Shape]:
    return [reshaped(call.shape(), call.numbers(1, []), zero_copies=not attribute(call.node, "allowzero"))]


def _flatten(call: Call) -> list[Shape]:
    axis = attribute(call.node, "axis", 1)
    return [(product(call.shape()[:axis]), product(call.shape()[axis:]))]


def _concat(call: Call) -> list[Shape]:
    shapes = [call.shape(index) for index in range(len(call.facts))]
    sizes_by_axis = list(zip(*shapes, strict=True))
    axis = attribute(call.node, "axis") % len(sizes_by_axis)
    may_be_empty = not all(at_most(1, size) for shape in shapes for size in shape)
    for sizes in sizes_by_axis[:axis] + sizes_by_axis[axis + 1 :]:
        if may_be_empty and len(set(sizes)) > 1:  # ONNX Runtime skips an empty part, whatever its other sizes are.
            raise Unknown
        for size in sizes:
            require_equal(size, sizes[0])
    return [(*shapes[0][:axis], sum(sizes_by_axis[axis]), *shapes[0][axis + 1 :])]


def _split(call: Call) -> list[Shape]:
    shape = call.shape()
    count = len(call.node.outputs)
    axis = attribute(call.node, "axis", 0) % len(shape)
    # Unless the sizes are given, the parts are equal and the last one takes what is left.
    part = (shape[axis] + (count - 1)) // count
    last_part = shape[axis] - part * (count - 1)
    sizes = call.numbers(1, [part] * (count - 1) + [last_part])
    return [(*shape[:axis], size, *shape[axis + 1 :]) for size in sizes]


def _slice(call: Call) -> list[Shape]:
    shape = list(call.shape())
    for axis, start, end, step in call.slices():
        size = shape[axis]
        if at_most(1, step):
            first, stop = slice_bounds(start, end, size)
            shape[axis] = (stop - first + (step - 1)) // step
        else:
            shape[axis] = _backward_length(size, start, end, step)
    return [tuple(shape)]


def _backward_length(size: Dim, start: Dim, end: Dim, step: Dim) -> Dim:
    if (start, step) == (-1, -1) and isinstance(end, int) and end <= -ENDLESS:  # a flip
        return size
    if not (isinstance(size, int) and isinstance(start, int) and isinstance(end, int) and isinstance(step, int)):
        raise Unknown
    if start < -size or end >= ENDLESS:  # Runtimes and Python clamp these differently.
        raise Unknown
    return len(range(size)[start:end:step])


def _pad(call: Call) -> list[Shape]:
    shape = list(call.shape())
    for axis, before, after in call.pads():
        shape[axis] = shape[axis] + before + after
    return [tuple(shape)]


def _matmul(call: Call) -> list[Shape]:
    left, right = call.shape(0), call.shape(1)
    if min(len(left), len(right)) < 2:
        raise Unknown
    require_equal(left[-1], right[-2])
    return [(*broadcast(left[:-2], right[:-2]), left[-2], right[-1])]


def _range(call: Call) -> list[Shape]:
    (start,) = call.numbers(0)
    (limit,) = call.numbers(1)
    (step,) = call.numbers(2)
    if not isinstance(step, int) or step < 1:
        raise Unknown
    return [(compute("Max", (limit - start + (step - 1)) // step, 0),)]


RULES: dict[str, Callable[[Call], list[Shape]]] = {
    **dict.fromkeys(POINTWISE | {"Equal", "Greater", "Less", "Mod", "Where", "And", "Or", "Xor"}, _elementwise),
    **dict.fromkeys(("LessOrEqual", "GreaterOrEqual"), _elementwise),
    **dict.fromkeys(("Conv", "MaxPool", "AveragePool"), _convolution_or_pool),
    "ConvTranspose": _transposed_convolution,
    "DepthToSpace": _depth_to_space,
    "Resize": _resize,
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Concat": _concat,
    "Split": _split,
    "Slice": _slice,
    "Pad": _pad,
    "MatMul": _matmul,
    "Range": _range,
    "Expand": lambda call: [broadcast(call.shape(), tuple(call.numbers(1, [])))],
    "Tile": lambda call: [tuple(dim * count for dim, count in zip(call.shape(), call.numbers(1), strict=True))],
    "ConstantOfShape": lambda call: [tuple(call.numbers(0, []))],
}
