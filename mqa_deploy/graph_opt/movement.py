"""A planned chain of data-movement nodes, whose cost can be estimated before the graph is touched."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.dims import Dim, Shape, at_most
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.nodes import Declined


class Step(NamedTuple):
    """One planned node. `argument` is what the `Movement` method of the same name was given."""

    op: str
    input_shape: Shape
    argument: Any


@dataclass(frozen=True)
class Movement:
    """Steps that lead from `source` to a tensor of `shape`. Each method adds one, unless it would change nothing."""

    source: ir.Value
    shape: Shape
    steps: tuple[Step, ...] = ()

    def transpose(self, perm: Sequence[int]) -> "Movement":
        if list(perm) == sorted(perm):
            return self
        return self._then("Transpose", tuple(perm), [self.shape[axis] for axis in perm])

    def reshape(self, shape: Sequence[Dim]) -> "Movement":
        if tuple(shape) == self.shape:
            return self
        if not all(at_most(1, dim) for dim in shape):
            raise Declined("the tensor can be empty")
        return self._then("Reshape", shape, shape)

    def slice(self, ranges: dict[int, tuple[Dim, Dim]]) -> "Movement":
        """`ranges` maps axes to (start, size)."""
        ranges = {axis: kept for axis, kept in ranges.items() if kept != (0, self.shape[axis])}
        if not ranges:
            return self
        shape = list(self.shape)
        for axis, (_, size) in ranges.items():
            shape[axis] = size
        return self._then("Slice", ranges, shape)

    def pad(self, margins: dict[int, tuple[Dim, Dim]]) -> "Movement":
        """`margins` maps axes to the number of zeros (before, after)."""
        if all(margin == (0, 0) for margin in margins.values()):
            return self
        shape = list(self.shape)
        for axis, (before, after) in margins.items():
            shape[axis] = shape[axis] + before + after
        return self._then("Pad", margins, shape)

    def expand(self, shape: Sequence[Dim]) -> "Movement":
        return self._then("Expand", shape, shape)

    def build(self, editor: Editor) -> ir.Value:
        """Add the nodes to the graph, and return their result."""
        value = self.source
        for op, _, argument in self.steps:
            if op == "Transpose":
                value = editor.transpose(value, argument)
            elif op == "Reshape":
                value = editor.reshape(value, argument)
            elif op == "Slice":
                value = editor.slice(value, argument)
            elif op == "Pad":
                value = editor.pad(value, argument)
            else:
                value = editor.op("Expand", value, editor.sizes(argument))
        return value

    def _then(self, op: str, argument: Any, shape: Sequence[Dim]) -> "Movement":
        return Movement(self.source, tuple(shape), (*self.steps, Step(op, self.shape, argument)))
