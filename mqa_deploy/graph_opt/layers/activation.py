"""Activation functions, which ONNX often writes as several nodes."""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.nodes import POINTWISE, constant, made_by, op_of, operands, scalar

MAX_ACTIVATION_NODES = 12


@dataclass(frozen=True)
class Activation:
    """Pointwise nodes that depend on one tensor alone, such as SiLU's two or GELU's five. There may be none."""

    input: ir.Value
    output: ir.Value
    nodes: tuple[ir.Node, ...] = ()

    @classmethod
    def after(cls, value: ir.Value, first: ir.Node | None = None) -> "Activation":
        """The longest activation of `value` whose input and inner results nothing else reads.

        If its `first` node is given, others may read the input too.
        """
        longest = cls(value, value)
        computed = [value]
        nodes: list[ir.Node] = []
        node = first or _next_pointwise_node(computed, nodes)
        while node and len(nodes) < MAX_ACTIVATION_NODES:
            nodes.append(node)
            if all(_is_read_only_by(inner, nodes) for inner in (computed[1:] if first else computed)):
                longest = cls(value, node.outputs[0], tuple(nodes))
            computed.append(node.outputs[0])
            node = _next_pointwise_node(computed, nodes)
        return longest

    @classmethod
    def before(cls, value: ir.Value) -> "Activation":
        """The longest activation whose result is `value`."""
        longest = cls(value, value)
        source = value
        for _ in range(MAX_ACTIVATION_NODES):
            node = made_by(source, *POINTWISE)
            if node is None:
                break
            tensors = [one for one in operands(node) if scalar(one) is None]
            if not tensors:
                break
            source = tensors[0]
            candidate = cls.after(source)
            if candidate.output is value:
                longest = candidate
        return longest

    @property
    def signature(self) -> tuple[Any, ...]:
        """A value that is equal for two activations only if they compute the same function."""
        computed = [self.input, *(node.outputs[0] for node in self.nodes)]

        def describe(value: ir.Value | None) -> tuple[str, float | None]:
            return ("result", computed.index(value)) if value in computed else ("number", scalar(value))

        return tuple((node.op_type, str(dict(node.attributes)), [*map(describe, node.inputs)]) for node in self.nodes)

    def apply(self, editor: Editor, value: ir.Value) -> ir.Value:
        """Add a copy of this activation that reads `value`."""
        copies: dict[ir.Value | None, ir.Value] = {self.input: value}

        def copy_of(original: ir.Value | None) -> ir.Value | None:
            number = constant(original)
            if number is None:
                return copies.get(original)
            # A one-element constant with many axes would add axes to a tensor that has fewer.
            return editor.const(number.reshape(()))

        for node in self.nodes:
            copies[node.outputs[0]] = editor.copy(node, *map(copy_of, node.inputs))
        return copies[self.output]


def _next_pointwise_node(computed: list[ir.Value], taken: list[ir.Node]) -> ir.Node | None:
    """A further pointwise node that reads only `computed` tensors and single numbers."""
    for value in computed:
        for node in value.consumers():
            if node in taken or op_of(node) not in POINTWISE:
                continue
            if all(one in computed or scalar(one) is not None for one in operands(node)):
                return node
    return None


def _is_read_only_by(value: ir.Value, nodes: list[ir.Node]) -> bool:
    return not value.is_graph_output() and set(value.consumers()) <= set(nodes)
