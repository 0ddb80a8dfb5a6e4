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


class Call:
    """One node, with what is known of its inputs."""

    def __init__(self, node: ir.Node, facts: list[Fact | None]) -> None:
        self.node, self.facts = node, facts

    def has(self, index: int) -> bool:
        fact = self.facts[index] if index < len(self.facts) else None
        return fact is not None and fact.shape != (0,)

    def shape(self, index: int = 0) -> Shape:
        fact = self.facts[index]
        if fact is None or fact.shape is None:
            raise Unknown
        return fact.shape

    def numbers(self, index: int, default: Any = None) -> Any:
        if not self.has(index):
            return default
        fact = self.facts[index]
        if fact is None or fact.content is None:
            raise Unknown
        return fact.content.ravel().tolist()

    def slices(self) -> list[tuple[int, Dim, Dim, int]]:
        """A Slice node's (axis, start, end, step)."""
        starts = self.numbers(1)
        axes = [axis % len(self.shape()) for axis in self.numbers(3, range(len(starts)))]
        return list(zip(axes, starts, self.numbers(2), self.numbers(4, [1] * len(starts)), strict=True))

    def pads(self) -> list[tuple[int, Dim, Dim]]:
        """A Pad node's (axis, before, after)."""
        pads, rank = self.numbers(1), len(self.shape())
        axes = self.numbers(3, range(rank))
        return [(axis % rank, pads[index], pads[index + len(axes)]) for index, axis in enumerate(axes)]


def broadcast(*shapes: Shape) -> Shape:
    columns = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(reduce(_broadcast_sizes, dims) for dims in columns)[::-1]


def _broadcast_sizes(a: Dim, b: Dim) -> Dim:
    require((samples_of(a) == samples_of(b)) | (samples_of(a) == 1) | (samples_of(b) == 1))
    if b in (1, a) or at_most(2, a):
        return a
    if a == 1 or at_most(2, b):
        return b
    if at_most(1, a) and at_most(1, b):
        return compute("Max", a, b)
    return compute("Where", compute("Equal", a, 1), b, a)  # an empty axis wins over one of size 1


def _elementwise(call: Call) -> list[Shape]:
    return [broadcast(*(call.shape(index) for index in range(len(call.facts)) if call.facts[index] is not None))]


def _sliding(call: Call) -> list[Shape]:
    node, (batch, channels, *sides) = call.node, call.shape()
    kernel = attribute(node, "kernel_shape") or call.shape(1)[2:]
    ones = [1] * len(sides)
    pads, mode = attribute(node, "pads", [0] * 2 * len(sides)), attribute(node, "auto_pad", "NOTSET")
    if attribute(node, "ceil_mode"):
        raise Unknown
    result = [batch, call.shape(1)[0] if node.op_type == "Conv" else channels]
    for index, side in enumerate(sides):
        stride, dilation = attribute(node, "strides", ones)[index], attribute(node, "dilations", ones)[index]
        slack = 0 if "SAME" in mode else pads[index] + pads[index + len(sides)] - dilation * (kernel[index] - 1)
        require_at_most(1, side + slack)
        result.append((side + (slack + stride - 1)) // stride)
    return [tuple(result)] * len(node.outputs)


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
    columns = list(zip(*(call.shape(index) for index in range(len(call.facts))), strict=True))
    axis = attribute(call.node, "axis") % len(columns)
    may_be_empty = not all(at_most(1, dim) for dims in columns for dim in dims)
    for dims in columns[:axis] + columns[axis + 1 :]:
        if may_be_empty and len(set(dims)) > 1:  # ONNX Runtime skips an empty part, whatever its other sizes
            raise Unknown
        for dim in dims:
            require_equal(dim, dims[0])
    return [tuple(sum(dims) if index == axis else dims[0] for index, dims in enumerate(columns))]


def _split(call: Call) -> list[Shape]:
    shape, count = call.shape(), len(call.node.outputs)
    axis = attribute(call.node, "axis", 0) % len(shape)
    part = (shape[axis] + (count - 1)) // count
    sizes = call.numbers(1, [part] * (count - 1) + [shape[axis] - part * (count - 1)])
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


def _backward_length(size: Dim, start: Dim, end: Dim, step: Dim) -> int:
    if not (isinstance(size, int) and isinstance(start, int) and isinstance(end, int) and isinstance(step, int)):
        raise Unknown
    if start < -size or end >= ENDLESS:  # runtimes clamp these otherwise than Python does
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
    (start,), (limit,), (step,) = (call.numbers(index) for index in range(3))
    if not isinstance(step, int) or step < 1:
        raise Unknown
    return [(compute("Max", (limit - start + (step - 1)) // step, 0),)]


RULES: dict[str, Callable[[Call], list[Shape]]] = {
    **dict.fromkeys(POINTWISE | {"Equal", "Greater", "Less", "Mod", "Where", "And", "Or", "Xor"}, _elementwise),
    **dict.fromkeys(("LessOrEqual", "GreaterOrEqual"), _elementwise),
    **dict.fromkeys(("Conv", "MaxPool", "AveragePool"), _sliding),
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
