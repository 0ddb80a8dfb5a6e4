"""Convolutions and Linear layers in one form, so that a pass can edit the weights of either."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.feature_maps import joins_channels
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.nodes import attribute, constant, made_by, only_reader, op_of, operand, operands, optional

PROJECTIONS = frozenset({"Conv", "Gemm", "MatMul"})
DEFAULT_GEOMETRY = {"strides": [1, 1], "pads": [0, 0, 0, 0], "dilations": [1, 1], "auto_pad": "NOTSET"}


class InputPart(NamedTuple):
    """One of the tensors that a convolution reads side by side, with the columns of the weight that apply to it."""

    value: ir.Value
    weight: np.ndarray


@dataclass(frozen=True)
class Projection:
    """An ungrouped 2-D Conv, or a matrix product by a constant together with its bias.

    `weight` is always [out, in, height, width], so a row belongs to an output channel and a column to an input channel.
    """

    input: ir.Value
    output: ir.Value
    weight: np.ndarray
    bias: np.ndarray
    is_conv: bool = True
    geometry: dict[str, Any] = field(default_factory=dict)
    """A Conv's strides, pads and dilations, where they are not the defaults."""

    @classmethod
    def at(cls, node: ir.Node | None) -> "Projection | None":
        """The projection that starts at `node`, if that is one with constant FP32 weights."""
        if node is None or op_of(node) not in PROJECTIONS:
            return None
        weight = constant(node.inputs[1])
        if weight is None or weight.dtype != np.float32:
            return None
        if node.op_type == "Conv":
            return _from_conv(node, weight)
        if node.op_type == "Gemm":
            return _from_gemm(node, weight)
        return _from_matmul(node, weight)

    @classmethod
    def before(cls, value: ir.Value) -> "Projection | None":
        """The projection whose result is `value`."""
        add = made_by(value, "Add")  # A MatMul's bias is a node of its own.
        products = operands(add) if add else [value]
        for product in products:
            projection = cls.at(product.producer())
            if projection and projection.output is value:
                return projection
        return None

    @property
    def is_per_token(self) -> bool:
        """Whether each output pixel or token depends only on the input at the same place."""
        return self.weight.shape[2:] == (1, 1) and not self.geometry

    @property
    def out_channels(self) -> int:
        return self.weight.shape[0]

    @property
    def in_channels(self) -> int:
        return self.weight.shape[1]

    def channel_axis(self, editor: Editor) -> int:
        return 1 if self.is_conv else len(editor.shape(self.output)) - 1

    def rows(self, rows: Sequence[int] | np.ndarray) -> "Projection":
        """The projection that makes only these output channels."""
        return replace(self, weight=self.weight[rows], bias=self.bias[rows])

    def input_parts(self, editor: Editor) -> list[InputPart]:
        """The tensors that a Concat joins into the input. Without such a Concat, the input is the only part."""
        concat = made_by(self.input, "Concat")
        if concat is None or not self.is_conv or not joins_channels(concat):
            return [InputPart(self.input, self.weight)]
        widths: Any = [editor.shape(value)[1] for value in operands(concat)]
        weights = np.split(self.weight, np.cumsum(widths)[:-1], axis=1)
        return [InputPart(value, weight) for value, weight in zip(operands(concat), weights, strict=True)]

    def apply(self, editor: Editor, value: ir.Value | None = None) -> ir.Value:
        """Add this projection to the graph. It reads `value`, or by default its own input."""
        source = self.input if value is None else value
        bias = editor.const(self.bias, np.float32) if self.bias.any() else None
        if self.is_conv:
            inputs = [source, editor.const(self.weight, np.float32)]
            if bias is not None:
                inputs.append(bias)
            return editor.op("Conv", *inputs, kernel_shape=list(self.weight.shape[2:]), **self.geometry)
        product = editor.op("MatMul", source, editor.const(self.weight[..., 0, 0].T, np.float32))
        return product if bias is None else editor.op("Add", product, bias)

    def apply_to_parts(self, editor: Editor, parts: Sequence[InputPart]) -> ir.Value:
        """Add this convolution to the graph, with the input and the weight that `parts` make up."""
        weight = np.concatenate([part.weight for part in parts], axis=1)
        joined = editor.concat([part.value for part in parts], 1)
        return replace(self, weight=weight).apply(editor, joined)


def bias_of(node: ir.Node, weight: np.ndarray) -> np.ndarray | None:
    """The bias of a Conv or Gemm: zeros if it has none, and None if it is not a constant."""
    if optional(node, 2) is None:
        return np.zeros(len(weight), weight.dtype)
    return constant(node.inputs[2])


def _from_conv(node: ir.Node, weight: np.ndarray) -> Projection | None:
    bias = bias_of(node, weight)
    if weight.ndim != 4 or bias is None or attribute(node, "group", 1) != 1:
        return None
    geometry = {}
    for name, default in DEFAULT_GEOMETRY.items():
        if attribute(node, name, default) != default:
            geometry[name] = attribute(node, name)
    if weight.shape[2:] == (1, 1):
        geometry.pop("dilations", None)  # Dilating a 1x1 kernel changes nothing.
    return Projection(operand(node), node.outputs[0], weight, bias, geometry=geometry)


def _from_gemm(node: ir.Node, weight: np.ndarray) -> Projection | None:
    if attribute(node, "transA") or attribute(node, "alpha", 1) != 1 or attribute(node, "beta", 1) != 1:
        return None
    if not attribute(node, "transB"):
        weight = weight.T
    bias = bias_of(node, weight)
    if bias is None or bias.shape != (len(weight),):
        return None
    return Projection(operand(node), node.outputs[0], weight[..., None, None], bias, is_conv=False)


def _from_matmul(node: ir.Node, weight: np.ndarray) -> Projection | None:
    if weight.ndim != 2:
        return None
    zeros = np.zeros(weight.shape[1], np.float32)
    unbiased = Projection(operand(node), node.outputs[0], weight.T[..., None, None], zeros, is_conv=False)
    reader = only_reader(unbiased.output)
    if reader is not None and op_of(reader) == "Add":
        for term in map(constant, operands(reader)):
            if term is not None and term.shape == zeros.shape:
                return replace(unbiased, output=reader.outputs[0], bias=term)
    return unbiased
