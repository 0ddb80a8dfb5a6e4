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
LARGEST_FP16 = 65504
# An eighth of FP16's range: real images may drive a layer harder than those it was measured on.
LIMIT = LARGEST_FP16 / 8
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
    floats = _values_of_type(editor, FLOAT)
    peaks = _measure_peaks(editor, floats, feeds)
    in_int8 = _int8_layers(editor.graph)

    retyper, fp32_nodes = _Retyper(editor, floats), []
    for node in list(editor.graph):
        own_floats = [value for value in (*operands(node), *node.outputs) if value in floats]
        if not own_floats or op_of(node) == "Shape":
            continue
        if node.outputs[0] not in from_image or node in in_int8:
            retyper.compute_in(FLOAT, node)
        elif _is_safe_in_fp16(node, own_floats, peaks):
            retyper.compute_in(HALF, node)
        else:
            retyper.compute_in(FLOAT, node)
            fp32_nodes.append(node.name or "")
    retyper.restore_outputs()
    editor.graph.sort()
    return HalfGraph(ir.to_proto(editor.finish()), fp32_nodes)


class _Retyper:
    """Gives each node its type, in the graph's order, and puts a Cast wherever the type changes."""

    def __init__(self, editor: Editor, floats: set[ir.Value]) -> None:
        self._editor, self._floats = editor, floats
        self._halves: set[ir.Value] = set()
        self._casts: dict[ir.Value, ir.Value] = {}

    def compute_in(self, dtype: ir.DataType, node: ir.Node) -> None:
        data_inputs = node.inputs[:1] if op_of(node) == "Resize" else node.inputs  # its scales are always fp32
        for index, value in enumerate(data_inputs):
            if value is not None and value in self._floats:
                node.replace_input_with(index, self._as_type(value, dtype))
        if dtype == HALF:
            self._halves.update(value for value in node.outputs if value in self._floats)
            if op_of(node) == "Cast" and node.outputs[0] in self._floats:
                node.attributes["to"] = ir.AttrInt64("to", int(HALF))

    def restore_outputs(self) -> None:
        """The graph's outputs stay fp32, under their own names."""
        outputs = self._editor.graph.outputs
        for index, output in enumerate(outputs):
            if output in self._halves:
                restored = outputs[index] = self._as_type(output, FLOAT)
                output.name, restored.name = restored.name, output.name
                restored.type, restored.shape = output.type, output.shape

    def _as_type(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        current = HALF if value in self._halves else FLOAT
        if current == dtype:
            return value
        if value not in self._casts:
            array = constant(value)
            if array is None:
                self._casts[value] = self._editor.op("Cast", value, to=int(dtype))
            else:
                self._casts[value] = self._editor.const(array, dtype.numpy())
        return self._casts[value]


def _is_safe_in_fp16(node: ir.Node, own_floats: list[ir.Value], peaks: dict[str, float]) -> bool:
    has_subgraph = any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())
    return op_of(node) not in ALWAYS_FP32 and not has_subgraph and all(_fits(value, peaks) for value in own_floats)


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
    sums = [made_by(operand(node), "Add") for node in editor.graph if op_of(node) == "Softmax"]
    for add in filter(None, sums):
        for index, term in enumerate(operands(add)):
            if term in from_image:
                continue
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
    return peak <= LARGEST_FP16 and not vanishes
