"""Editing a graph while its shapes stay known."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from mqa_deploy.graph_opt.analysis.dims import Dim, Shape, Sym, at_most
from mqa_deploy.graph_opt.analysis.input_sizes import input_sizes
from mqa_deploy.graph_opt.analysis.shape_rules import Unknown
from mqa_deploy.graph_opt.analysis.shapes import Shapes
from mqa_deploy.graph_opt.nodes import VIEW_OPS, Declined, constant, op_of, operands


@dataclass(frozen=True)
class Pass:
    """`rewrite` is offered each node of the given operators. It returns whether it changed the graph, or raises
    Declined where the pattern is there but must be left alone."""

    name: str
    ops: Iterable[str]
    rewrite: Callable[["Editor", ir.Node], bool]


@dataclass
class PassReport:
    name: str
    fired: list[str] = field(default_factory=list)
    declined: list[tuple[str, str]] = field(default_factory=list)
    """(node, reason)"""


class Editor:
    """A value keeps its name only while it keeps its content, so that two graphs can be compared layer by layer."""

    def __init__(self, model: ir.Model) -> None:
        for tidy in (common.LiftConstantsToInitializersPass(True, 0), common.NameFixPass()):
            tidy(model)
        self.model, self.graph = model, model.graph
        self.graph.sort()
        self._taken = {*ir.convenience.create_value_mapping(self.graph), *(node.name for node in self.graph)}
        self._serial = count()
        self._scope = ""
        self._made: list[ir.Node] = []
        self._sizes: dict[Any, ir.Value] = {}

    @cached_property
    def shapes(self) -> Shapes:
        return Shapes(self.graph, input_sizes(self.model))

    def run(self, step: Pass) -> PassReport:
        report = PassReport(step.name)
        for node in [node for node in self.graph if op_of(node) in step.ops]:
            if node.graph is None:
                continue
            name = node.name or node.op_type
            self._scope, self._made = name.rpartition("/")[0], []
            try:
                if step.rewrite(self, node):
                    report.fired.append(name)
            except Declined as reason:
                report.declined.append((name, str(reason)))
            except Unknown:
                report.declined.append((name, "a shape is not known"))
            for made in reversed(self._made):
                self._prune(made)
        self.graph.sort()
        return report

    def finish(self, deduplicate: bool = True) -> ir.Model:
        for tidy in (common.DeduplicateInitializersPass(), common.CommonSubexpressionEliminationPass()) * deduplicate:
            tidy(self.model)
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
        return self.const(number, (self.shapes[like].dtype or ir.DataType.FLOAT).numpy())

    def node(self, op: str, inputs: Sequence[ir.Value | None], outputs: int = 1, **attributes: Any) -> ir.Node:
        node = ir.node(op, inputs, attributes, num_outputs=outputs, name=self._name(op))
        for value in node.outputs:
            value.name = self._name(f"{op}_output")
        self.graph.append(node)
        self._made.append(node)
        if "shapes" in vars(self):  # an edit that needs no shapes does not pay for them
            self.shapes.add(node)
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
        """With a constant target wherever copied axes and one -1 can express it."""
        source = self.shape(value)
        if source == tuple(shape):
            return value
        if not all(at_most(1, dim) for dim in shape):  # Reshape would take a 0 for "copy this axis"
            raise Declined("the tensor can be empty")
        target = [0 if isinstance(dim, Sym) and source[i : i + 1] == (dim,) else dim for i, dim in enumerate(shape)]
        if sum(isinstance(dim, Sym) for dim in target) == 1:
            target = [-1 if isinstance(dim, Sym) else dim for dim in target]
        return self.op("Reshape", value, self.sizes(target))

    def slice(self, value: ir.Value, ranges: dict[int, tuple[Dim, Dim]]) -> ir.Value:
        """`ranges` maps axes to (start, size)."""
        ranges = {axis: span for axis, span in ranges.items() if span != (0, self.shape(value)[axis])}
        if not ranges:
            return value
        starts, ends = [start for start, _ in ranges.values()], [start + size for start, size in ranges.values()]
        return self.op("Slice", value, self.sizes(starts), self.sizes(ends), self.sizes(list(ranges)))

    def pad(self, value: ir.Value, margins: dict[int, tuple[Dim, Dim]]) -> ir.Value:
        """Zero-pad. `margins` maps axes to (before, after)."""
        pads = [margins.get(axis, (0, 0))[side] for side in (0, 1) for axis in range(len(self.shape(value)))]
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
        is_fresh = new.producer() in self._made and not new.is_graph_output()
        if old.is_graph_output() and not is_fresh:
            new, is_fresh = self.op("Identity", new), True
        if is_fresh:
            old.name, new.name = new.name, old.name
            new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        self._prune(old.producer())

    def change(self, old: ir.Value, new: ir.Value) -> None:
        """Like `replace`, where `new` holds other numbers: it and its views get new names."""
        self.replace(old, new)
        pending = [new]
        while pending:
            value = pending.pop()
            if not value.is_graph_output():
                value.name = self._name("changed")
            for node in value.consumers():
                pending += node.outputs if op_of(node) in VIEW_OPS else []

    def _size(self, dim: Any, dtype: Any) -> ir.Value:
        if not isinstance(dim, Sym):
            return self.const([dim], dtype)
        return self._once(dim, lambda: self._follow_recipe(dim))

    def _follow_recipe(self, sym: Sym) -> ir.Value:
        if sym.op == "Shape":
            source, axis = sym.args
            return self.op("Gather", self._once(source, lambda: self.op("Shape", source)), self.const([axis], np.int64))
        if sym.op == "Cast":
            return self.op("Cast", self._size(sym.args[0], None), to=int(ir.DataType.from_numpy(sym.args[1])))
        typed = sym if sym.op == "Where" else next(arg for arg in sym.args if isinstance(arg, Sym))
        return self.op(sym.op, *(self._size(arg, typed.samples.dtype) for arg in sym.args))

    def _once(self, key: Any, make: Callable[[], ir.Value]) -> ir.Value:
        known = self._sizes.get(key)
        if known is None or (constant(known) is None and getattr(known.producer(), "graph", None) is None):
            known = self._sizes[key] = make()
        return known

    def _prune(self, start: ir.Node | None) -> None:
        pending = [start]
        while pending:
            node = pending.pop()
            if node is None or node.graph is not self.graph:
                continue
            if not any(value.uses() or value.is_graph_output() for value in node.outputs):
                pending += [value.producer() for value in operands(node)]
                self.graph.remove(node, safe=True)

    def _name(self, stem: str) -> str:
        while (name := f"{self._scope}/{stem}.{next(self._serial)}") in self._taken:
            pass
        return name
