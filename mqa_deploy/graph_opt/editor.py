"""Editing a graph while its shapes stay known."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Generic, TypeVar

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from mqa_deploy.graph_opt.analysis.dims import Dim, Shape, Sym, at_most
from mqa_deploy.graph_opt.analysis.input_sizes import input_sizes
from mqa_deploy.graph_opt.analysis.shape_rules import Unknown
from mqa_deploy.graph_opt.analysis.shapes import Shapes
from mqa_deploy.graph_opt.nodes import VIEW_OPS, Declined, op_of, operands

Match = TypeVar("Match")


@dataclass(frozen=True)
class Pass(Generic[Match]):
    """One kind of rewrite, in two steps.

    `match` is offered each node whose operator is in `ops`, and must not change the graph. It returns a record of what
    it found, or None if the pattern is not there. It raises Declined if the pattern is there but must be left alone.

    `rewrite` takes that record, adds the new nodes and puts them in place of the old ones. Adding a node can still
    raise Declined, for a view that ONNX cannot express. The editor then removes whatever was left unused.
    """

    name: str
    ops: Collection[str]
    match: Callable[["Editor", ir.Node], Match | None]
    rewrite: Callable[["Editor", Match], None]


@dataclass
class PassReport:
    name: str
    fired: list[str] = field(default_factory=list)
    """The names of the nodes at which the graph was rewritten."""
    declined: list[tuple[str, str]] = field(default_factory=list)
    """The name of each node that was left alone, with the reason."""


class Editor:
    """A graph, what is known of its shapes, and ways to add and replace nodes.

    A value keeps its name only while it holds the same numbers, so that two graphs can be compared layer by layer.
    """

    def __init__(self, model: ir.Model) -> None:
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        common.NameFixPass()(model)
        self.model = model
        self.graph = model.graph
        self.graph.sort()
        self._taken_names = {*ir.convenience.create_value_mapping(self.graph), *(node.name for node in self.graph)}
        self._serial = count()
        # New nodes are named after the layer that is being rewritten, so that reports can still place them.
        self._scope = ""
        self._new_nodes: list[ir.Node] = []
        self._computed_sizes: dict[Any, ir.Value] = {}
        self._shapes: Shapes | None = None

    @property
    def shapes(self) -> Shapes:
        """The analysis runs on first use, so an edit that needs no shapes does not pay for it."""
        if self._shapes is None:
            self._shapes = Shapes(self.graph, input_sizes(self.model))
        return self._shapes

    def run(self, step: Pass) -> PassReport:
        """Offer the pass each node that was in the graph when it started."""
        report = PassReport(step.name)
        for node in [node for node in self.graph if op_of(node) in step.ops]:
            was_removed = node.graph is None
            if not was_removed:
                self._offer(step, node, report)
        self.graph.sort()
        return report

    def _offer(self, step: Pass, node: ir.Node, report: PassReport) -> None:
        name = node.name or node.op_type
        self._scope, _, _ = name.rpartition("/")
        self._new_nodes = []
        try:
            found = step.match(self, node)
            if found is not None:
                step.rewrite(self, found)
                report.fired.append(name)
        except (Declined, Unknown) as reason:
            report.declined.append((name, str(reason)))
        for new_node in reversed(self._new_nodes):
            self._prune(new_node)

    def finish(self, deduplicate: bool = True) -> ir.Model:
        """Tidy the model, and drop the annotations of inner tensors, which edits may have made stale."""
        if deduplicate:
            common.DeduplicateInitializersPass()(self.model)
            common.CommonSubexpressionEliminationPass()(self.model)
        common.RemoveUnusedNodesPass()(self.model)
        for node in self.graph:
            for value in node.outputs:
                if not value.is_graph_output():
                    value.shape = value.type = None
        return self.model

    def shape(self, value: ir.Value) -> Shape:
        shape = self.shapes[value].shape
        if shape is None:
            raise Unknown
        return shape

    def const(self, array: Any, dtype: Any = None) -> ir.Value:
        tensor = ir.tensor(np.asarray(array, dtype, order="C"))
        value = ir.Value(
            name=self._name("const"),
            const_value=tensor,
            type=ir.TensorType(tensor.dtype),
            shape=ir.Shape(tensor.shape.numpy()),
        )
        self.graph.register_initializer(value)
        return value

    def number(self, number: float, like: ir.Value) -> ir.Value:
        """A constant with the element type of `like`."""
        return self.const(number, (self.shapes[like].dtype or ir.DataType.FLOAT).numpy())

    def node(self, op: str, inputs: Sequence[ir.Value | None], outputs: int = 1, **attributes: Any) -> ir.Node:
        node = ir.node(op, inputs, attributes, num_outputs=outputs, name=self._name(op))
        for value in node.outputs:
            value.name = self._name(f"{op}_output")
        self.graph.append(node)
        self._new_nodes.append(node)
        if self._shapes is not None:
            self._shapes.add(node)
        return node

    def op(self, op: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.node(op, inputs, **attributes).outputs[0]

    def copy(self, node: ir.Node, *inputs: ir.Value | None) -> ir.Value:
        """The same operator on other inputs."""
        return self.op(node.op_type, *inputs, **node.attributes)

    def concat(self, values: Sequence[ir.Value], axis: int) -> ir.Value:
        return values[0] if len(values) == 1 else self.op("Concat", *values, axis=axis)

    def transpose(self, value: ir.Value, perm: Sequence[int]) -> ir.Value:
        return value if list(perm) == sorted(perm) else self.op("Transpose", value, perm=list(perm))

    def reshape(self, value: ir.Value, shape: Sequence[Dim]) -> ir.Value:
        """The target is a constant wherever 0 (copy this axis) and one -1 (take the rest) can express it."""
        source = self.shape(value)
        if source == tuple(shape):
            return value
        if not all(at_most(1, dim) for dim in shape):  # Reshape would take a 0 for "copy this axis"
            raise Declined("the tensor can be empty")
        target = list(shape)
        for axis, (old, new) in enumerate(zip(source, shape, strict=False)):
            if isinstance(new, Sym) and old == new:
                target[axis] = 0
        if sum(isinstance(dim, Sym) for dim in target) == 1:
            target = [-1 if isinstance(dim, Sym) else dim for dim in target]
        return self.op("Reshape", value, self.sizes(target))

    def slice(self, value: ir.Value, ranges: dict[int, tuple[Dim, Dim]]) -> ir.Value:
        """`ranges` maps axes to (start, size)."""
        ranges = {axis: span for axis, span in ranges.items() if span != (0, self.shape(value)[axis])}
        if not ranges:
            return value
        starts = [start for start, _ in ranges.values()]
        ends = [start + size for start, size in ranges.values()]
        return self.op("Slice", value, self.sizes(starts), self.sizes(ends), self.sizes(list(ranges)))

    def pad(self, value: ir.Value, margins: dict[int, tuple[Dim, Dim]]) -> ir.Value:
        """Zero-pad. `margins` maps axes to (before, after)."""
        by_axis = [margins.get(axis, (0, 0)) for axis in range(len(self.shape(value)))]
        pads = [before for before, _ in by_axis] + [after for _, after in by_axis]
        return value if all(pad == 0 for pad in pads) else self.op("Pad", value, self.sizes(pads))

    def sizes(self, dims: Sequence[Dim]) -> ir.Value:
        """An int64 vector, computed from the input's shape alone."""
        if not any(isinstance(dim, Sym) for dim in dims):
            return self.const(dims, np.int64)
        return self._once(tuple(dims), lambda: self.concat([self._size(dim, np.int64) for dim in dims], 0))

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Use `new` wherever `old` was, and drop what only `old` needed."""
        if old is new:
            return
        can_take_name = new.producer() in self._new_nodes and not new.is_graph_output()
        if old.is_graph_output() and not can_take_name:  # An output must keep its name.
            new = self.op("Identity", new)
            can_take_name = True
        if can_take_name:
            old.name, new.name = new.name, old.name
            new.type = old.type
            new.shape = old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        self._prune(old.producer())

    def change(self, old: ir.Value, new: ir.Value) -> None:
        """Like `replace`, for a `new` that holds other numbers. It and its views get new names."""
        self.replace(old, new)
        pending = [new]
        while pending:
            value = pending.pop()
            if not value.is_graph_output():
                value.name = self._name("changed")
            for node in value.consumers():
                if op_of(node) in VIEW_OPS:
                    pending += node.outputs

    def _size(self, dim: Any, dtype: Any) -> ir.Value:
        if not isinstance(dim, Sym):
            return self.const([dim], dtype)
        return self._once(dim, lambda: self._follow_recipe(dim))

    def _follow_recipe(self, sym: Sym) -> ir.Value:
        """Add the nodes that compute a varying size, as a vector of one element."""
        if sym.op == "Shape":
            source, axis = sym.args
            source_shape = self._once(source, lambda: self.op("Shape", source))
            return self.op("Gather", source_shape, self.const([axis], np.int64))
        if sym.op == "Cast":
            argument, dtype = sym.args
            return self.op("Cast", self._size(argument, None), to=int(ir.DataType.from_numpy(dtype)))
        # Plain numbers take the type of a varying operand. Where's first operand is a condition, so it cannot serve.
        typed = sym if sym.op == "Where" else next(arg for arg in sym.args if isinstance(arg, Sym))
        return self.op(sym.op, *(self._size(arg, typed.samples.dtype) for arg in sym.args))

    def _once(self, key: Any, make: Callable[[], ir.Value]) -> ir.Value:
        """Reuse the tensor that was made for `key`, unless its node has been removed since."""
        known = self._computed_sizes.get(key)
        node = None if known is None else known.producer()
        if node is None or node.graph is None:
            self._computed_sizes[key] = make()
        return self._computed_sizes[key]

    def _prune(self, start: ir.Node | None) -> None:
        """Remove a node if nothing reads it, and then whatever only that node read."""
        pending = [start]
        while pending:
            node = pending.pop()
            if node is None or node.graph is not self.graph:
                continue
            if not any(value.uses() or value.is_graph_output() for value in node.outputs):
                pending += [value.producer() for value in operands(node)]
                self.graph.remove(node, safe=True)

    def _name(self, stem: str) -> str:
        while True:
            name = f"{self._scope}/{stem}.{next(self._serial)}"
            if name not in self._taken_names:
                return name
