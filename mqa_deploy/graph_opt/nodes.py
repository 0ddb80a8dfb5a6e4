"""Small questions about ONNX nodes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

UNARY = frozenset(
    {"Abs", "Ceil", "Clip", "Elu", "Erf", "Exp", "Floor", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Log"}
    | {"Mish", "Neg", "Reciprocal", "Relu", "Sigmoid", "Softplus", "Sqrt", "Swish", "Tanh"}
)
BINARY = frozenset({"Add", "Div", "Max", "Min", "Mul", "Pow", "Sub"})
POINTWISE = UNARY | BINARY
RESHAPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"})
# The operators that only move data.
VIEW_OPS = RESHAPES | {"Transpose", "Slice", "Split", "Gather", "Pad", "Expand", "Tile"}


class Declined(Exception):
    """A pass met its pattern, but rewriting it would be wrong or no gain. The message says why."""


class Scaling(NamedTuple):
    input: ir.Value
    factor: float


def op_of(node: ir.Node | None) -> str:
    """The operator's name. Operators from other domains never pass for ONNX's own."""
    if node is None:
        return ""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def made_by(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """The node that makes `value`, if it is one of the given operators."""
    node = None if value is None else value.producer()
    return node if op_of(node) in ops else None


def producer(value: ir.Value) -> ir.Node:
    """The node that makes a value which is known to be computed."""
    node = value.producer()
    assert node is not None
    return node


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def other_operand(node: ir.Node, value: ir.Value) -> ir.Value:
    """The input of a binary operator that goes with `value`."""
    left, right = operands(node)
    return right if left is value else left


def optional(node: ir.Node, index: int) -> ir.Value | None:
    """An input that the node may leave out."""
    return node.inputs[index] if index < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    if found is None:
        return default
    return list(found.value) if isinstance(found.value, tuple) else found.value


def permutation(transpose: ir.Node, rank: int) -> tuple[int, ...]:
    """The order of a Transpose's axes. Without the attribute, ONNX reverses them."""
    return tuple(attribute(transpose, "perm") or reversed(range(rank)))


def inverse_permutation(perm: Sequence[int]) -> list[int]:
    return [perm.index(axis) for axis in range(len(perm))]


def swap_last_axes(rank: int) -> tuple[int, ...]:
    """The permutation that transposes each matrix of a batch."""
    return (*range(rank - 2), rank - 1, rank - 2)


def only_reader(value: ir.Value) -> ir.Node | None:
    """The one node that reads `value`, if nothing else needs it."""
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def constant(value: ir.Value | None) -> np.ndarray | None:
    # An initializer that is also an input is only a default.
    if value is None or value.const_value is None or value.is_graph_input():
        return None
    return value.const_value.numpy()


def scalar(value: ir.Value | None) -> float | None:
    """The number in a floating-point constant of one element."""
    array = constant(value)
    if array is None or array.size != 1 or array.dtype.kind != "f":
        return None
    return float(array.item())


def scaling(node: ir.Node | None) -> Scaling | None:
    """What the node does, if it multiplies or divides a tensor by one number other than zero."""
    if node is None or op_of(node) not in ("Mul", "Div"):
        return None
    left, right = operands(node)
    if number := scalar(right):
        return Scaling(left, number if node.op_type == "Mul" else 1 / number)
    if node.op_type == "Mul" and (number := scalar(left)):
        return Scaling(right, number)
    return None
