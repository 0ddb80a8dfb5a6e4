"""Small questions about ONNX nodes."""

from typing import Any

import numpy as np
import onnx_ir as ir

UNARY = frozenset(
    {"Abs", "Ceil", "Clip", "Elu", "Erf", "Exp", "Floor", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Log"}
    | {"Mish", "Neg", "Reciprocal", "Relu", "Sigmoid", "Softplus", "Sqrt", "Swish", "Tanh"}
)
BINARY = frozenset({"Add", "Div", "Max", "Min", "Mul", "Pow", "Sub"})
POINTWISE = UNARY | BINARY
RESHAPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"})
VIEW_OPS = RESHAPES | {"Transpose", "Slice", "Split", "Gather", "Pad", "Expand", "Tile"}


class Declined(Exception):
    """A pass met its pattern, but rewriting it would be wrong or no gain. The message says why."""


def op_of(node: ir.Node | None) -> str:
    """The operator's name. Operators from other domains never pass for ONNX's own."""
    if node is None:
        return ""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def made_by(value: ir.Value | None, *ops: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if op_of(node) in ops else None


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def optional(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    if found is None:
        return default
    return list(found.value) if isinstance(found.value, tuple) else found.value


def only_reader(value: ir.Value) -> ir.Node | None:
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def constant(value: ir.Value | None) -> np.ndarray | None:
    # An initializer that is also an input is only a default.
    if value is None or value.const_value is None or value.is_graph_input():
        return None
    return value.const_value.numpy()


def scalar(value: ir.Value | None) -> float | None:
    array = constant(value)
    return float(array.item()) if array is not None and array.size == 1 and array.dtype.kind == "f" else None


def scaling(node: ir.Node | None) -> tuple[ir.Value, float] | None:
    """(x, factor), where the node multiplies or divides x by one number."""
    if node is None or op_of(node) not in ("Mul", "Div"):
        return None
    left, right = operands(node)
    if factor := scalar(right):
        return left, factor if node.op_type == "Mul" else 1 / factor
    if node.op_type == "Mul" and (factor := scalar(left)):
        return right, factor
    return None
