"""Putting FP16 into the graph itself, with fp32 kept wherever FP16 would overflow."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from mqa_deploy.checking.tensors import GraphRun
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.nodes import POINTWISE, constant, made_by, op_of, operand, operands
from mqa_deploy.runtime.tasks.base import Tensors

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
# An eighth of FP16's range: real images may drive a layer harder than those it was measured on.
LIMIT = 65504 / 8
# As good as minus infinity to a softmax, and far from overflow when added to the scores.
MASK_FLOOR = -4000.0
QDQ = ("QuantizeLinear", "DequantizeLinear")
# Their results, or their running sums, outgrow their inputs.
ALWAYS_FP32 = frozenset({"CumSum", "Exp", "Log", "Pow", "Reciprocal", "ReduceL2", "ReduceMean", "ReduceSum", "Sqrt"})


@dataclass(frozen=True)
class HalfGraph:
    model: onnx.ModelProto
    fp32_nodes: list[str]
    """Nodes that compute on the image and stay in fp32."""


def to_fp16(model: onnx.ModelProto, feeds: Iterable[Tensors]) -> HalfGraph:
    """Inputs and outputs keep their types. Arithmetic on sizes and indices is never rounded."""
    editor = Editor(ir.from_proto(model))
    from_image = _computed_from_image(editor.graph)
    _clamp_masks(editor, from_image)
    every_float = _values_of_type(editor, FLOAT)
    peaks, in_int8 = _measure_peaks(editor, every_float, feeds), _int8_layers(editor.graph)
    casts: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}
    halves: set[ir.Value] = set()
    fp32_nodes = []

    def as_type(value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if (value in halves) == (dtype == HALF):
            return value
        if (value, dtype) not in casts:
            array = constant(value)
            cast = editor.op("Cast", value, to=int(dtype)) if array is None else editor.const(array, dtype.numpy())
            casts[value, dtype] = cast
        return casts[value, dtype]

    for node in list(editor.graph):
        floats = [value for value in (*operands(node), *node.outputs) if value in every_float]
        if not floats or op_of(node) == "Shape":
            continue
        on_image = node.outputs[0] in from_image and node not in in_int8
        fits = all(_fits(value, peaks) for value in floats) and op_of(node) not in ALWAYS_FP32
        is_half = (
            on_image and fits and not any(attr.type == ir.AttributeType.GRAPH for attr in node.attributes.values())
        )
        if on_image and not is_half:
            fp32_nodes.append(node.name or "")
        for index, value in enumerate(node.inputs):
            if value is not None and value in floats and (op_of(node) != "Resize" or index == 0):
                node.replace_input_with(index, as_type(value, HALF if is_half else FLOAT))
        if is_half:
            halves.update(value for value in node.outputs if value in floats)
            if op_of(node) == "Cast" and node.outputs[0] in floats:
                node.attributes["to"] = ir.AttrInt64("to", int(HALF))
    for index, output in enumerate(editor.graph.outputs):
        if output in halves:
            result = editor.graph.outputs[index] = as_type(output, FLOAT)
            output.name, result.name = result.name, output.name
            result.type, result.shape = output.type, output.shape
    editor.graph.sort()
    return HalfGraph(ir.to_proto(editor.finish()), fp32_nodes)


def simulate_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """An fp32 graph that rounds every FP16 tensor of `model`, as ONNX Runtime on a CPU would not."""
    editor = Editor(ir.from_proto(model))
    halves = _values_of_type(editor, HALF)
    for value in list(editor.graph.initializers.values()):
        if (array := constant(value)) is not None and array.dtype == np.float16:
            value.const_value, value.dtype = ir.tensor(array.astype(np.float32)), FLOAT
    for node in list(editor.graph):
        for value in [value for value in node.outputs if value in halves]:
            if op_of(node) == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", int(FLOAT))
            readers = list(value.uses())
            rounded = editor.op("Cast", editor.op("Cast", value, to=int(HALF)), to=int(FLOAT))
            value.name, rounded.name = rounded.name, value.name
            for reader, index in readers:
                reader.replace_input_with(index, rounded)
    editor.graph.sort()
    return ir.to_proto(editor.finish())


def _values_of_type(editor: Editor, dtype: ir.DataType) -> set[ir.Value]:
    """By ONNX's own inference, which knows a tensor's type even where its shape cannot be worked out."""
    typed = ir.from_proto(onnx.shape_inference.infer_shapes(ir.to_proto(editor.model)))
    names = {name for name, value in ir.convenience.create_value_mapping(typed.graph).items() if value.dtype == dtype}
    return {value for name, value in ir.convenience.create_value_mapping(editor.graph).items() if name in names}


def _computed_from_image(graph: ir.Graph) -> set[ir.Value]:
    found = set(graph.inputs)
    for node in graph:
        if op_of(node) != "Shape" and any(value in found for value in node.inputs):
            found.update(node.outputs)
    return found


def _int8_layers(graph: ir.Graph) -> set[ir.Node]:
    """Up to opset 18, Q and DQ take only fp32, so what fuses into an INT8 kernel between them is typed fp32 too."""
    found: set[ir.Node] = set()
    for node in graph:
        sources = [value.producer() for value in operands(node)]
        fuses = op_of(node) in POINTWISE | {"Concat", "MaxPool", "Resize"} and any(one in found for one in sources)
        if fuses or op_of(node) in QDQ or (op_of(node) == "Conv" and op_of(sources[1]) in QDQ):
            found.add(node)
    return found


def _clamp_masks(editor: Editor, from_image: set[ir.Value]) -> None:
    """A mask of -1e9 would keep the whole attention in fp32, which no fused kernel takes."""
    for node in [node for node in editor.graph if op_of(node) == "Softmax"]:
        add = made_by(operand(node), "Add")
        for index, term in enumerate(operands(add) if add else ()):
            if add and term not in from_image:
                array = constant(term)
                if array is None:
                    add.replace_input_with(index, editor.op("Max", term, editor.number(MASK_FLOOR, term)))
                else:
                    add.replace_input_with(index, editor.const(np.maximum(array, MASK_FLOOR), array.dtype))
    editor.graph.sort()


def _measure_peaks(editor: Editor, floats: set[ir.Value], feeds: Iterable[Tensors]) -> dict[str, float]:
    """The largest magnitude of each float tensor, reduced inside the graph so that memory stays small."""
    names = [value.name or "" for node in editor.graph for value in node.outputs if value in floats]
    probe = ir.to_proto(editor.model)
    for name in names:
        probe.graph.node.append(onnx.helper.make_node("Abs", [name], [f"{name}:abs"]))
        probe.graph.node.append(onnx.helper.make_node("ReduceMax", [f"{name}:abs"], [f"{name}:peak"], keepdims=0))
    run, peaks = GraphRun(probe, [f"{name}:peak" for name in names]), dict.fromkeys(names, 0.0)
    for feed in feeds:
        found = run(feed)
        peaks = {name: max(peak, float(found[f"{name}:peak"])) for name, peak in peaks.items()}
    return peaks


def _fits(value: ir.Value, peaks: dict[str, float]) -> bool:
    array = constant(value)
    if array is None:
        return peaks.get(value.name or "", 0) <= LIMIT
    peak = float(np.abs(array).max(initial=0))
    vanishes = 0 < peak < 1e-6  # an epsilon that FP16 would round to nothing
    return peak <= 65504 and not vanishes
