"""The type and shape of every tensor, and the content of those that only carry sizes."""

from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.algebra import Algebra
from mqa_deploy.graph_opt.analysis.contents import content_of_constant, content_of_output, is_fixed
from mqa_deploy.graph_opt.analysis.dims import Dim, Invalid, Shape, Sym, SymTable, product
from mqa_deploy.graph_opt.analysis.input_sizes import InputSizes, axis_name
from mqa_deploy.graph_opt.analysis.shape_rules import RULES, Call, Fact, Unknown
from mqa_deploy.graph_opt.nodes import POINTWISE, constant, op_of, operand, operands

# Learning a fact can reveal another. Stopping early only leaves some unproven.
MAX_ROUNDS = 16
# Example inputs have at most this many elements, unless too few valid shapes are that small.
MAX_EXAMPLE_ELEMENTS = 1 << 20
PYRAMID_STRIDES = (2, 4, 8, 16, 32, 64)
KEEPS_TYPE = POINTWISE | {"Conv", "Resize", "Reshape", "Concat", "Split", "Slice", "Pad", "MatMul", "Expand"}


class Shapes:
    """A `Fact` for each of a graph's values. Facts hold at every valid input shape at which the graph runs."""

    def __init__(self, graph: ir.Graph, sizes: InputSizes) -> None:
        self._graph = graph
        self._sizes = sizes
        self._facts: dict[ir.Value, Fact] = {}
        try:
            if sizes.is_complete:
                self._analyse_where_it_runs(algebra=None)
            else:
                self._analyse_until_nothing_is_learnt(Algebra())
        except Invalid:  # The graph runs at none of the shapes, so nothing is known.
            self._facts = {value: Fact(value.dtype) for value in graph.inputs}

    def __getitem__(self, value: ir.Value) -> Fact:
        if value not in self._facts and (array := constant(value)) is not None:
            self._facts[value] = Fact(ir.DataType.from_numpy(array.dtype), array.shape, content_of_constant(array))
        return self._facts.get(value, Fact(value.dtype))

    def call(self, node: ir.Node) -> Call:
        return Call(node, [None if value is None else self[value] for value in node.inputs])

    def add(self, node: ir.Node) -> None:
        """Work out the facts of a node whose inputs have theirs."""
        call = self.call(node)
        facts = self._types_and_shapes(call)
        with suppress(Unknown):
            facts[0] = facts[0]._replace(content=content_of_output(call, facts[0]))
        self._facts.update(zip(node.outputs, facts, strict=True))

    def example_inputs(self, count: int) -> list[dict[str, tuple[int, ...]]]:
        """Up to `count` sets of input shapes at which the graph runs: none if that is unknown, one if it is fixed."""
        shapes: dict[str, Shape] = {}
        for value in self._graph.inputs:
            if value.const_value is not None:
                continue
            shape = self[value].shape
            if shape is None:
                return []
            shapes[value.name or ""] = shape
        elements = sum(product(shape) for shape in shapes.values())
        chosen = _spread_of_modest_samples(elements.samples, count) if isinstance(elements, Sym) else [0]
        return [{name: _shape_at(shape, sample) for name, shape in shapes.items()} for sample in chosen]

    def _analyse_until_nothing_is_learnt(self, algebra: Algebra) -> None:
        for _ in range(MAX_ROUNDS):
            known_before = algebra.facts_learnt
            self._analyse_where_it_runs(algebra)
            if algebra.facts_learnt == known_before:
                return

    def _analyse_where_it_runs(self, algebra: Algebra | None) -> None:
        """Drops the input shapes at which a node cannot run. Raises Invalid if that leaves none."""
        while True:
            try:
                return self._analyse(SymTable(algebra))
            except Invalid as invalid:
                if not np.any(invalid.valid):
                    raise
                self._sizes = self._sizes.keep(invalid.valid)

    def _analyse(self, table: SymTable) -> None:
        self._facts = {}
        for value in self._graph.inputs:
            if value.shape is not None:
                shape = tuple(
                    dim if isinstance(dim, int) else self._varying_axis(table, value, axis)
                    for axis, dim in enumerate(value.shape)
                )
                self._facts[value] = Fact(value.dtype, shape)
        for node in self._graph:
            self.add(node)
        table.is_learning = False

    def _varying_axis(self, table: SymTable, graph_input: ir.Value, axis: int) -> Dim:
        name = axis_name(graph_input, axis)
        size = table.side(name, self._sizes.by_axis[name], (graph_input, axis))
        # The table keeps the shortest recipe it has seen for each size. Show it one division for each level of a
        # feature pyramid, or it would know those sizes only as a chain of halvings.
        for stride in PYRAMID_STRIDES:
            _ = (size + (stride - 1)) // stride
        return size

    def _types_and_shapes(self, call: Call) -> list[Fact]:
        """Our own rules come first, since ONNX's inference cannot do arithmetic on varying sizes."""
        op = op_of(call.node)
        if op not in RULES:
            return self._infer_with_onnx(call.node)
        try:
            shapes = RULES[op](call)
        except Unknown:
            return self._infer_with_onnx(call.node)
        if op in KEEPS_TYPE:
            return [Fact(self[operand(call.node)].dtype, shape) for shape in shapes]
        inferred = self._infer_with_onnx(call.node)
        return [Fact(fact.dtype, shape) for fact, shape in zip(inferred, shapes, strict=True)]

    def _infer_with_onnx(self, node: ir.Node) -> list[Fact]:
        nothing_known = [Fact()] * len(node.outputs)
        syms: dict[str, Sym] = {}
        types = {}
        data = {}
        for value in operands(node):
            dtype, shape, content = self[value]
            if dtype is None:
                return nothing_known
            dims = None if shape is None else _with_named_syms(shape, syms)
            types[value.name or ""] = onnx.helper.make_tensor_type_proto(dtype, dims)
            if content is not None and is_fixed(content):
                data[value.name or ""] = onnx.numpy_helper.from_array(content.astype(dtype.numpy()))
        try:
            schema = onnx.defs.get_schema(node.op_type, self._graph.opset_imports[node.domain], node.domain)
            inferred = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, data)
        except (onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError, KeyError):
            return nothing_known
        return [_fact_from_onnx(inferred.get(value.name or "", onnx.TypeProto()), syms) for value in node.outputs]


def _with_named_syms(shape: Shape, syms: dict[str, Sym]) -> list[int | str]:
    """ONNX's inference carries a varying size as a name. `syms` records what each name stands for."""
    dims: list[int | str] = []
    for dim in shape:
        if isinstance(dim, Sym):
            name = str(id(dim))
            syms[name] = dim
            dims.append(name)
        else:
            dims.append(dim)
    return dims


def _fact_from_onnx(inferred: onnx.TypeProto, syms: dict[str, Sym]) -> Fact:
    tensor = inferred.tensor_type
    dtype = None if tensor.elem_type == onnx.TensorProto.UNDEFINED else ir.DataType(tensor.elem_type)
    sizes: Any = [dim.dim_value if dim.HasField("dim_value") else syms.get(dim.dim_param) for dim in tensor.shape.dim]
    if not tensor.HasField("shape") or None in sizes:
        return Fact(dtype)
    return Fact(dtype, tuple(sizes))


def _spread_of_modest_samples(elements: np.ndarray, count: int) -> list[int]:
    """Choose samples evenly from the smallest to the largest modest one, given how many elements each has."""
    _, smallest_first = np.unique(elements, return_index=True)
    modest_count = int(np.count_nonzero(elements[smallest_first] <= MAX_EXAMPLE_ELEMENTS))
    modest = smallest_first[: max(count, modest_count)]
    positions = np.linspace(0, len(modest) - 1, count).astype(int)
    return list(dict.fromkeys(modest[positions]))


def _shape_at(shape: Shape, sample: int) -> tuple[int, ...]:
    return tuple(int(dim.samples[sample]) if isinstance(dim, Sym) else dim for dim in shape)
