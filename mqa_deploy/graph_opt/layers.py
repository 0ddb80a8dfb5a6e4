"""Layers that passes take apart and put together again: projections and their activations."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.dims import remainder
from mqa_deploy.graph_opt.analysis.views import View, strides_of
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.nodes import (
    POINTWISE,
    Declined,
    attribute,
    constant,
    made_by,
    only_reader,
    op_of,
    operand,
    operands,
    optional,
    scalar,
)

MAX_ACTIVATION_NODES = 12
PROJECTIONS = frozenset({"Conv", "Gemm", "MatMul"})


@dataclass(frozen=True)
class Activation:
    """Pointwise nodes that depend on one tensor alone, such as SiLU's two or GELU's five. There may be none."""

    input: ir.Value
    output: ir.Value
    nodes: tuple[ir.Node, ...] = ()

    @classmethod
    def after(cls, value: ir.Value) -> "Activation":
        """The longest one whose input and inner results nobody else reads."""
        best, inside = cls(value, value), [value]
        nodes: list[ir.Node] = []
        while len(nodes) < MAX_ACTIVATION_NODES:
            readers = [node for known in inside for node in known.consumers() if node not in nodes]
            ready = next((node for node in readers if _is_pointwise_on(node, inside)), None)
            if ready is None:
                break
            nodes.append(ready)
            if all(not known.is_graph_output() and set(known.consumers()) <= set(nodes) for known in inside):
                best = cls(value, ready.outputs[0], tuple(nodes))
            inside.append(ready.outputs[0])
        return best

    @classmethod
    def before(cls, value: ir.Value) -> "Activation":
        best, source = cls(value, value), value
        for _ in range(MAX_ACTIVATION_NODES):
            node = made_by(source, *POINTWISE)
            varying = [known for known in operands(node) if scalar(known) is None] if node else []
            if not varying:
                break
            source = varying[0]
            if (found := cls.after(source)).output is value:
                best = found
        return best

    @property
    def signature(self) -> tuple[Any, ...]:
        """Equal for activations that compute the same function."""
        inside = [self.input, *(node.outputs[0] for node in self.nodes)]
        return tuple(
            (
                node.op_type,
                str(dict(node.attributes)),
                [inside.index(v) if v in inside else [scalar(v)] for v in node.inputs],
            )
            for node in self.nodes
        )

    def apply(self, editor: Editor, value: ir.Value) -> ir.Value:
        copies: dict[ir.Value | None, ir.Value] = {self.input: value}
        for node in self.nodes:
            # A one-element constant of high rank would raise the rank of a lower-rank tensor.
            numbers = {known: array.reshape(()) for known in node.inputs if (array := constant(known)) is not None}
            inputs = [editor.const(numbers[known]) if known in numbers else copies.get(known) for known in node.inputs]
            copies[node.outputs[0]] = editor.copy(node, *inputs)
        return copies[self.output]


def _is_pointwise_on(node: ir.Node, inside: list[ir.Value]) -> bool:
    return op_of(node) in POINTWISE and all(value in inside or scalar(value) is not None for value in operands(node))


@dataclass(frozen=True)
class Projection:
    """An ungrouped 2-D Conv, or a matrix product by a constant with its bias. `weight` is [out, in, height, width]."""

    input: ir.Value
    output: ir.Value
    weight: np.ndarray
    bias: np.ndarray
    is_conv: bool = True
    geometry: dict[str, Any] = field(default_factory=dict)
    """A Conv's strides, pads and dilations, where they are not the defaults."""

    @classmethod
    def at(cls, node: ir.Node | None) -> "Projection | None":
        if node is None or op_of(node) not in PROJECTIONS:
            return None
        weight = constant(node.inputs[1])
        if weight is None or weight.dtype != np.float32:
            return None
        if node.op_type == "Gemm":
            return cls._from_gemm(node, weight)
        return cls._from_conv(node, weight) if node.op_type == "Conv" else cls._from_matmul(node, weight)

    @classmethod
    def before(cls, value: ir.Value) -> "Projection | None":
        add = made_by(value, "Add")
        found = [cls.at(source.producer()) for source in (operands(add) if add else [value])]
        return next((one for one in found if one and one.output is value), None)

    @classmethod
    def _from_conv(cls, node: ir.Node, weight: np.ndarray) -> "Projection | None":
        bias = np.zeros(len(weight), np.float32) if optional(node, 2) is None else constant(node.inputs[2])
        if weight.ndim != 4 or bias is None or attribute(node, "group", 1) != 1:
            return None
        defaults = {"strides": [1, 1], "pads": [0] * 4, "dilations": [1, 1], "auto_pad": "NOTSET"}
        geometry = {key: found for key, usual in defaults.items() if (found := attribute(node, key, usual)) != usual}
        if weight.shape[2:] == (1, 1):
            geometry.pop("dilations", None)  # one tap has no spacing
        return cls(operand(node), node.outputs[0], weight, bias, True, geometry)

    @classmethod
    def _from_gemm(cls, node: ir.Node, weight: np.ndarray) -> "Projection | None":
        weight = weight if attribute(node, "transB") else weight.T
        bias = np.zeros(len(weight), np.float32) if optional(node, 2) is None else constant(node.inputs[2])
        is_plain = not attribute(node, "transA") and attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
        if not is_plain or bias is None or bias.shape != weight.shape[:1]:
            return None
        return cls(operand(node), node.outputs[0], weight[..., None, None], bias, False)

    @classmethod
    def _from_matmul(cls, node: ir.Node, weight: np.ndarray) -> "Projection | None":
        if weight.ndim != 2:
            return None
        output, bias = node.outputs[0], np.zeros(weight.shape[1], np.float32)
        add = only_reader(output)
        for term in map(constant, operands(add)) if add and op_of(add) == "Add" else ():
            if add and term is not None and term.shape == bias.shape:
                output, bias = add.outputs[0], term
        return cls(operand(node), output, weight.T[..., None, None], bias, False)

    @property
    def is_per_token(self) -> bool:
        return self.weight.shape[2:] == (1, 1) and not self.geometry

    def channel_axis(self, editor: Editor) -> int:
        return 1 if self.is_conv else len(editor.shape(self.output)) - 1

    def rows(self, rows: Sequence[int] | np.ndarray) -> "Projection":
        return replace(self, weight=self.weight[rows], bias=self.bias[rows])

    def apply(self, editor: Editor, value: ir.Value | None = None) -> ir.Value:
        source, bias = value or self.input, editor.const(self.bias, np.float32) if self.bias.any() else None
        if self.is_conv:
            inputs = [source, editor.const(self.weight, np.float32), *([bias] if bias else [])]
            return editor.op("Conv", *inputs, kernel_shape=list(self.weight.shape[2:]), **self.geometry)
        result = editor.op("MatMul", source, editor.const(self.weight[..., 0, 0].T, np.float32))
        return editor.op("Add", result, bias) if bias else result


def channels_read(view: View, channel_axis: int) -> np.ndarray:
    """The source's channels that a view reads, in the order in which it meets them."""
    place = strides_of(view.source_shape)[channel_axis]
    channels = np.array(remainder(view.offset // place, view.source_shape[channel_axis]))
    for _, index, (size, stride) in view.runs_by_source_axis():
        if index == channel_axis:
            if not isinstance(size, int) or not isinstance(step := stride // place, int):
                raise Declined("the channels read vary with the input size")
            channels = np.add.outer(channels, np.arange(size) * step)
    if channels.dtype.kind != "i":
        raise Declined("the channels read vary with the input size")
    return channels.ravel()


def concat_parts(editor: Editor, conv: Projection) -> list[tuple[ir.Value, np.ndarray]]:
    """The tensors that a convolution reads side by side, each with its columns of the weight."""
    concat = made_by(conv.input, "Concat")
    if concat is None or not conv.is_conv or attribute(concat, "axis") % 4 != 1:
        return [(conv.input, conv.weight)]
    sizes: Any = [editor.shape(value)[1] for value in operands(concat)]
    return list(zip(operands(concat), np.split(conv.weight, np.cumsum(sizes)[:-1], axis=1), strict=True))


def conv_of_parts(editor: Editor, conv: Projection, parts: list[tuple[ir.Value, np.ndarray]]) -> ir.Value:
    weight = np.concatenate([weight for _, weight in parts], axis=1)
    return replace(conv, weight=weight).apply(editor, editor.concat([value for value, _ in parts], 1))
