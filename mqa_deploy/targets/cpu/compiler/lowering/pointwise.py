"""Nodes that treat each number alone. They join the kernel that makes their input, wherever nothing else reads that."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.layers.activation import Activation
from mqa_deploy.graph_opt.nodes import Declined, constant, op_of, operands, other_operand, scalar
from mqa_deploy.targets.cpu.compiler.lowering.maps import Map, Tensor
from mqa_deploy.targets.cpu.compiler.lowering.state import Lowering
from mqa_deploy.targets.cpu.compiler.program import MAX_PARTS, Activate, Attend, Combine, Finish

# An activation is known by its values, so that it does not matter how it is written. GELU's tanh form counts as GELU.
_MAGNITUDES = np.sort([*np.geomspace(1e-5, 1e4, 120), *np.linspace(0.07, 12, 100)])
TEST_POINTS = np.concatenate([-_MAGNITUDES, [0], _MAGNITUDES]).astype(np.float32)
ACTIVATIONS: dict[Any, np.ndarray] = {
    "silu": TEST_POINTS * (1 + np.tanh(TEST_POINTS / 2)) / 2,
    "gelu": TEST_POINTS * (1 + np.vectorize(math.erf)(TEST_POINTS / math.sqrt(2))) / 2,
    "relu": np.maximum(TEST_POINTS, 0),
}
TOLERANCE = np.minimum(6e-4, 1e-3 * np.abs(TEST_POINTS)) + 1e-5 * np.abs(TEST_POINTS)


def lower_pointwise(lowering: Lowering, node: ir.Node) -> None:
    computed = list(dict.fromkeys(value for value in operands(node) if constant(value) is None))
    if len(computed) == 1 and computed[0] in lowering.tensors:
        try:
            _lower_activation(lowering, node, computed[0])
        except Declined:
            _lower_affine(lowering, node, computed[0])
    elif len(computed) == 2 and op_of(node) in ("Add", "Mul"):
        _lower_combination(lowering, node)
    else:
        raise Declined("it has no kernel")


def _lower_activation(lowering: Lowering, first: ir.Node, value: ir.Value) -> None:
    """It may be a multiple of a known one, since the optimiser moves constant factors into the next weights."""
    if any(scalar(one) is None for one in operands(first) if one is not value):
        raise Declined("it treats channels in different ways")
    activation = Activation.after(value, first)
    found = _at_test_points(lowering.editor, activation)
    factor = float(found[-1] / TEST_POINTS[-1])
    matches = [name for name, known in ACTIVATIONS.items() if (abs(found - factor * known) <= factor * TOLERANCE).all()]
    if not matches or not 0 < factor < math.inf:
        raise Declined("it is no activation that has a kernel")
    tensor = _finished(lowering, lowering.tensor(value, activation.nodes), lambda _: Activate(matches[0]))
    tensor = _finished(lowering, tensor, lambda own: lowering.assembler.affine(own.stop - own.start, factor))
    lowering.record(activation.output, tensor)
    lowering.absorbed.update(activation.nodes)


def _at_test_points(editor: Editor, activation: Activation) -> np.ndarray:
    x = ir.val("x", ir.DataType.FLOAT, [len(TEST_POINTS)])
    trial = Editor(ir.Model(ir.Graph([x], [], nodes=[], opset_imports=editor.graph.opset_imports), ir_version=8))
    trial.graph.outputs.append(activation.apply(trial, x))
    with np.errstate(all="ignore"):
        (found,) = ReferenceEvaluator(ir.to_proto(trial.model)).run(None, {"x": TEST_POINTS})
    return np.asarray(found)


def _lower_affine(lowering: Lowering, node: ir.Node, value: ir.Value) -> None:
    tensor, op = lowering.tensor(value, [node]), op_of(node)
    other = constant(other_operand(node, value)) if op in ("Add", "Sub", "Mul", "Div") else None
    if other is None or (op == "Div" and value is not node.inputs[0]):
        raise Declined("it has no kernel")
    numbers = _for_each_channel(other, tensor)
    ones, zeros = np.ones_like(numbers), np.zeros_like(numbers)
    if op == "Sub":
        scale, bias = (ones, -numbers) if value is node.inputs[0] else (-ones, numbers)
    elif op == "Add":
        scale, bias = ones, numbers
    else:
        scale, bias = (numbers if op == "Mul" else 1 / numbers), zeros
    affine = lowering.assembler.affine
    result = _finished(lowering, tensor, lambda own: affine(len(scale[own]), scale[own], bias[own]))
    lowering.record(node.outputs[0], result)


def _for_each_channel(array: np.ndarray, tensor: Tensor) -> np.ndarray:
    rank = len(tensor.view.shape)
    shape = (1,) * (rank - array.ndim) + array.shape
    if array.dtype != np.float32 or len(shape) != rank or shape[tensor.channel_axis] != array.size:
        raise Declined("the constant varies from pixel to pixel")
    if array.size not in (1, tensor.map.channels):
        raise Declined("the constant adds channels")
    return np.broadcast_to(array.ravel(), tensor.map.channels)


def _lower_combination(lowering: Lowering, node: ir.Node) -> None:
    """A residual sum or a gate. The input whose kernel can take it on does, and the other is read from memory."""
    shape = lowering.editor.shape(node.outputs[0])
    if any(lowering.editor.shape(value) != shape for value in operands(node)):
        raise Declined("it broadcasts")
    known = {value: lowering.tensor(value, [node]) for value in operands(node) if value in lowering.tensors}
    if not known:
        raise Declined("its inputs are computed by OpenVINO")
    host_value = max(
        known, key=lambda value: all(_can_join(known[value], one) for _, one in known[value].map.each_part())
    )
    host = known[host_value]
    (other_value,) = (value for value in operands(node) if value is not host_value)
    if host.is_channels_first:
        other = lowering.feature_map(other_value)
    elif other_value in known and known[other_value].view == host.view:
        other = known[other_value].map
    else:
        raise Declined("its inputs are laid out in different ways")

    def combine(channels: slice) -> Combine:
        view, _ = lowering.assembler.read_any(other.cut(channels).parts[0])
        return Combine("Add" if op_of(node) == "Add" else "Mul", view)

    # Each kernel reads one part of the other map, so the host is cut wherever that is.
    edges = [0, *(channels.stop for channels, _ in other.each_part())]
    aligned = Map.joined([host.map.cut(slice(start, stop)) for start, stop in pairwise(edges)])
    lowering.record(node.outputs[0], _finished(lowering, replace(host, map=aligned), combine))


def _can_join(tensor: Tensor, one_part: Map) -> bool:
    (part,) = one_part.parts
    kernel = part.origin.kernel
    if kernel is None or isinstance(kernel, Attend):
        return False
    return tensor.is_private and part.is_whole and not kernel.stores and len(kernel.finish) < MAX_PARTS


def _finished(lowering: Lowering, tensor: Tensor, finish_for: Callable[[slice], Finish]) -> Tensor:
    """The tensor after one more operation. `finish_for` gives that for some of its channels."""
    if "channels" not in tensor.roles:
        raise Declined("the tensor's channels are mixed with its pixels")
    results = []
    for channels, one in tensor.map.each_part():
        finish = finish_for(channels)
        origin = one.parts[0].origin if _can_join(tensor, one) else lowering.assembler.copy(one)
        assert origin.kernel is not None
        lowering.assembler.extend(origin.kernel, finish)
        results.append(Map.of(origin))
    return Tensor(Map.joined(results), tensor.view, is_private=True)
