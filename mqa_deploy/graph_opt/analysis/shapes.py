"""The type and shape of every tensor, and the content of those that only carry sizes."""

from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.algebra import Algebra
from mqa_deploy.graph_opt.analysis.dims import (
    ARITHMETIC,
    Dim,
    Invalid,
    Sym,
    SymTable,
    compute,
    modulo,
    product,
    remainder,
    samples_of,
)
from mqa_deploy.graph_opt.analysis.input_sizes import InputSizes, axis_name
from mqa_deploy.graph_opt.analysis.shape_rules import RULES, Call, Fact, Unknown
from mqa_deploy.graph_opt.nodes import POINTWISE, attribute, constant, op_of, operands

MAX_CONTENT = 64
# Learning a fact can reveal another. Stopping early only leaves some unproven.
MAX_ROUNDS = 16
KEEPS_TYPE = POINTWISE | {"Conv", "Resize", "Reshape", "Concat", "Split", "Slice", "Pad", "MatMul", "Expand"}
# Narrower types wrap around or round at ordinary sizes, which we do not follow.
WIDE_TYPES = {ir.DataType.INT32, ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.BOOL}
OPPOSITES = {"LessOrEqual": "Greater", "GreaterOrEqual": "Less"}


class Shapes:
    """Facts for a graph's values. They hold at every valid input shape at which the graph runs."""

    def __init__(self, graph: ir.Graph, sizes: InputSizes) -> None:
        self._graph, self._sizes = graph, sizes
        self._facts: dict[ir.Value, Fact] = {}
        algebra = None if sizes.is_complete else Algebra()
        try:
            for _ in range(MAX_ROUNDS):
                known_before = algebra and algebra.facts_learnt
                self._analyse_where_it_runs(algebra)
                if algebra is None or algebra.facts_learnt == known_before:
                    break
        except Invalid:
            self._facts = {value: Fact(value.dtype) for value in graph.inputs}

    def __getitem__(self, value: ir.Value) -> Fact:
        if value not in self._facts and (array := constant(value)) is not None:
            small = array.size <= MAX_CONTENT and array.dtype.kind in "iufb"
            self._facts[value] = Fact(
                ir.DataType.from_numpy(array.dtype), array.shape, _objects(array) if small else None
            )
        return self._facts.get(value, Fact(value.dtype))

    def call(self, node: ir.Node) -> Call:
        return Call(node, [None if value is None else self[value] for value in node.inputs])

    def add(self, node: ir.Node) -> None:
        """Work out the facts of a node whose inputs have theirs."""
        call, op = self.call(node), op_of(node)
        shapes = None
        with suppress(Unknown):
            shapes = RULES[op](call) if op in RULES else None
        if shapes is not None and op in KEEPS_TYPE:
            facts = [Fact(self[operands(node)[0]].dtype, shape) for shape in shapes]
        else:
            facts = self._infer_with_onnx(node)
            if shapes is not None:
                facts = [fact._replace(shape=shape) for fact, shape in zip(facts, shapes, strict=True)]
        with suppress(Unknown):
            facts[0] = facts[0]._replace(content=_content(call, facts[0]))
        self._facts.update(zip(node.outputs, facts, strict=True))

    def example_inputs(self, count: int) -> list[dict[str, tuple[int, ...]]]:
        """Modest input shapes at which the graph runs: none if that is unknown, one if they are fixed."""
        shapes = {value.name or "": self[value].shape for value in self._graph.inputs if value.const_value is None}
        known = {name: shape for name, shape in shapes.items() if shape is not None}
        if len(known) < len(shapes):
            return []
        size = sum(product(shape) for shape in known.values())
        chosen = [0]
        if isinstance(size, Sym):
            _, by_size = np.unique(size.samples, return_index=True)
            modest = by_size[: max(count, np.count_nonzero(size.samples[by_size] <= 1 << 20))]
            chosen = list(dict.fromkeys(modest[np.linspace(0, len(modest) - 1, count).astype(int)]))
        return [
            {
                name: tuple(int(dim.samples[index]) if isinstance(dim, Sym) else dim for dim in shape)
                for name, shape in known.items()
            }
            for index in chosen
        ]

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
            if value.shape is None:
                continue
            shape: list[Dim] = []
            for axis, dim in enumerate(value.shape):
                if isinstance(dim, int):
                    shape.append(dim)
                    continue
                name = axis_name(value, axis)
                size = table.side(name, self._sizes.by_axis[name], (value, axis))
                for stride in (2, 4, 8, 16, 32, 64):  # the shortest recipes for a pyramid's sides
                    _ = (size + (stride - 1)) // stride
                shape.append(size)
            self._facts[value] = Fact(value.dtype, tuple(shape))
        for node in self._graph:
            self.add(node)
        table.is_learning = False

    def _infer_with_onnx(self, node: ir.Node) -> list[Fact]:
        """Varying sizes go through ONNX's inference as names."""
        syms: dict[str, Sym] = {}
        types, data = {}, {}
        for value in operands(node):
            dtype, shape, content = self[value]
            if dtype is None:
                return [Fact()] * len(node.outputs)
            syms.update({str(id(dim)): dim for dim in shape or () if isinstance(dim, Sym)})
            dims = None if shape is None else [str(id(dim)) if isinstance(dim, Sym) else dim for dim in shape]
            types[value.name or ""] = onnx.helper.make_tensor_type_proto(dtype, dims)
            if content is not None and is_fixed(content):
                data[value.name or ""] = onnx.numpy_helper.from_array(content.astype(dtype.numpy()))
        try:
            schema = onnx.defs.get_schema(node.op_type, self._graph.opset_imports[node.domain], node.domain)
            inferred = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, data)
        except (onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError, KeyError):
            return [Fact()] * len(node.outputs)
        facts = []
        for value in node.outputs:
            tensor = inferred.get(value.name or "", onnx.TypeProto()).tensor_type
            sizes: Any = [d.dim_value if d.HasField("dim_value") else syms.get(d.dim_param) for d in tensor.shape.dim]
            known = tensor.HasField("shape") and None not in sizes
            facts.append(Fact(ir.DataType(tensor.elem_type) or None, tuple(sizes) if known else None))
        return facts


def is_fixed(content: np.ndarray) -> bool:
    return not any(isinstance(item, Sym) for item in content.flat)


def _objects(items: Any) -> np.ndarray:
    return np.array(items.tolist() if isinstance(items, np.ndarray) else items, dtype=object)


def _content(call: Call, fact: Fact) -> np.ndarray:
    """Evaluate one step of shape arithmetic."""
    node, op = call.node, op_of(call.node)
    if op == "Shape":
        return _objects(call.shape()[attribute(node, "start", 0) : attribute(node, "end")])
    shape: Any = fact.shape
    if shape is None or fact.dtype is None or not isinstance(size := product(shape), int) or size > MAX_CONTENT:
        raise Unknown
    inputs: list[Any] = [known.content for known in call.facts if known is not None]
    if any(content is None for content in inputs):
        raise Unknown
    if op in ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity"):
        return inputs[0].reshape(shape)
    if op == "Concat":
        return np.concatenate(inputs, attribute(node, "axis"))
    if op == "Transpose":
        return inputs[0].transpose(attribute(node, "perm"))
    if op == "ConstantOfShape":
        fill = attribute(node, "value")
        return _objects(np.full(shape, 0.0 if fill is None else fill.numpy().item()))
    if op == "Gather" and is_fixed(inputs[1]):
        return _objects(np.take(inputs[0], inputs[1].astype(int), attribute(node, "axis", 0)))
    if op == "Slice" and all(map(is_fixed, inputs[1:])):
        index = [slice(None)] * inputs[0].ndim
        for axis, start, end, step in call.slices():
            index[axis] = slice(start, end, step)
        return inputs[0][tuple(index)]
    return _arithmetic(node, fact.dtype, inputs)


def _arithmetic(node: ir.Node, result_type: ir.DataType, inputs: list[np.ndarray]) -> np.ndarray:
    op = op_of(node)
    if result_type not in WIDE_TYPES:
        raise Unknown
    if op in OPPOSITES:
        return _elementwise(lambda a, b: compute("Not", compute(OPPOSITES[op], a, b)), inputs)
    if op == "Cast":
        dtype = np.dtype(np.int64) if result_type.is_integer() else result_type.numpy()
        return _elementwise(lambda item: compute("Cast", item, dtype), inputs)
    if op == "Neg":  # older TensorRT negates no integers
        return _elementwise(lambda item: compute("Sub", 0, item), inputs)
    if op == "Mod" and result_type.is_integer():
        return _elementwise(remainder if attribute(node, "fmod") else modulo, inputs)
    if op == "Div" and result_type.is_integer():  # it may be part of a remainder, whose best recipe `modulo` knows
        _elementwise(modulo, inputs)
    if op in ARITHMETIC and (op not in ("Min", "Max") or len(inputs) == 2):
        return _elementwise(lambda *items: _rounded(compute(op, *items), result_type), inputs)
    raise Unknown


def _rounded(number: Any, dtype: ir.DataType) -> Any:
    """Python's floats are doubles, so a float32 result must be rounded as the graph would."""
    if dtype == ir.DataType.FLOAT and np.asarray(samples_of(number)).dtype != np.float32:
        return compute("Cast", number, dtype.numpy())
    return number


def _elementwise(function: Any, inputs: list[np.ndarray]) -> np.ndarray:
    return _objects(np.frompyfunc(function, len(inputs), 1)(*inputs))
