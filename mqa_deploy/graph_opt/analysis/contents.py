"""Following the numbers inside the small tensors with which a graph computes sizes.

A tensor's content is a NumPy array of objects, each a plain number or a `Sym`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.dims import ARITHMETIC, Sym, compute, modulo, product, remainder, samples_of
from mqa_deploy.graph_opt.analysis.shape_rules import Call, Fact, Unknown
from mqa_deploy.graph_opt.nodes import RESHAPES, attribute, op_of

# A tensor with more elements than this is data, not sizes.
MAX_CONTENT = 64
# Narrower types wrap around or round at ordinary sizes, which we do not follow.
WIDE_TYPES = {ir.DataType.INT32, ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.BOOL}
OPPOSITES = {"LessOrEqual": "Greater", "GreaterOrEqual": "Less"}


def is_fixed(content: np.ndarray) -> bool:
    """Whether the content is the same at every input shape."""
    return not any(isinstance(item, Sym) for item in content.flat)


def content_of_constant(array: np.ndarray) -> np.ndarray | None:
    is_numeric = array.dtype.kind in "iufb"
    return _objects(array) if is_numeric and array.size <= MAX_CONTENT else None


def content_of_output(call: Call, output: Fact) -> np.ndarray:
    """Evaluate one node, given the type and shape of its output. Raises Unknown if that cannot be done."""
    node = call.node
    op = op_of(node)
    if op == "Shape":
        return _objects(call.shape()[attribute(node, "start", 0) : attribute(node, "end")])
    shape: Any = output.shape
    if shape is None or output.dtype is None:
        raise Unknown
    size = product(shape)
    inputs: list[Any] = [fact.content for fact in call.facts if fact is not None]
    if not isinstance(size, int) or size > MAX_CONTENT or any(content is None for content in inputs):
        raise Unknown

    if op in RESHAPES:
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
    return _arithmetic(node, output.dtype, inputs)


def _arithmetic(node: ir.Node, result_type: ir.DataType, inputs: list[np.ndarray]) -> np.ndarray:
    op = op_of(node)
    if result_type not in WIDE_TYPES:
        raise Unknown
    if op in OPPOSITES:
        return _elementwise(lambda a, b: compute("Not", compute(OPPOSITES[op], a, b)), inputs)
    if op == "Cast":
        dtype = np.dtype(np.int64) if result_type.is_integer() else result_type.numpy()
        return _elementwise(lambda item: compute("Cast", item, dtype), inputs)
    if op == "Neg":  # Older TensorRT cannot negate integers.
        return _elementwise(lambda item: compute("Sub", 0, item), inputs)
    if op == "Mod" and result_type.is_integer():
        return _elementwise(remainder if attribute(node, "fmod") else modulo, inputs)
    if op == "Div" and result_type.is_integer():
        # The graph may be spelling out a remainder. Computing that here records the best recipe for it.
        _elementwise(modulo, inputs)
    if op not in ARITHMETIC or (op in ("Min", "Max") and len(inputs) != 2):
        raise Unknown
    return _elementwise(lambda *items: _rounded(compute(op, *items), result_type), inputs)


def _rounded(number: Any, dtype: ir.DataType) -> Any:
    """Python's floats are doubles, so a float32 result must be rounded as the graph would round it."""
    if dtype == ir.DataType.FLOAT and np.asarray(samples_of(number)).dtype != np.float32:
        return compute("Cast", number, dtype.numpy())
    return number


def _elementwise(function: Callable[..., Any], inputs: list[np.ndarray]) -> np.ndarray:
    return _objects(np.frompyfunc(function, len(inputs), 1)(*inputs))


def _objects(items: Any) -> np.ndarray:
    return np.array(items.tolist() if isinstance(items, np.ndarray) else items, dtype=object)
