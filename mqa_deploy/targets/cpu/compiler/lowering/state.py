"""The tensors that have been lowered so far, and handing the graph's other layers to OpenVINO.

A node that has no kernel is simply passed over. When a kernel later needs its result, that node and those before it
are cut out as a model of their own, back to the nearest tensors that are in memory.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from mqa_deploy.core.manifest import INPUT
from mqa_deploy.graph_opt.analysis.dims import Shape, at_most, product
from mqa_deploy.graph_opt.analysis.feature_maps import TO_NCHW, TO_NHWC
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.nodes import VIEW_OPS, Declined, constant, made_by, op_of, operand, operands
from mqa_deploy.targets.cpu.compiler.lowering.assembler import Assembler
from mqa_deploy.targets.cpu.compiler.lowering.formats import Formats
from mqa_deploy.targets.cpu.compiler.lowering.maps import Map, Tensor
from mqa_deploy.targets.cpu.compiler.program import BYTES, FLOATS, MAX_CHANNELS, Dense, Foreign, Format
from mqa_deploy.targets.cpu.convert import to_openvino


class Lowering:
    def __init__(self, editor: Editor, formats: Formats) -> None:
        self.editor, self.formats, self.assembler = editor, formats, Assembler()
        self.tensors: dict[ir.Value, Tensor] = {}
        self.shared: set[ir.Value] = set(editor.graph.outputs)
        """Values that are read by more than their consumers in the graph."""
        self.absorbed: set[ir.Node] = set()
        """Nodes that were lowered together with an earlier one."""
        self._from_openvino: dict[tuple[ir.Value, bool], Dense] = {}

        images = editor.graph.inputs[0]
        _, height, width, channels = shape = editor.shape(images)
        self.image = self.assembler.dense(BYTES, shape)
        origin = self.assembler.in_memory(self.image, height, width, channel_count(channels))
        self.tensors[images] = Tensor.channels_last(Map.of(origin, BYTES), shape)

    def record(self, value: ir.Value, tensor: Tensor) -> None:
        if value in self.formats.tensors:
            tensor = replace(tensor, map=tensor.map.held_as(self.formats.tensors[value]))
        if value in self.shared:
            tensor = replace(tensor, is_private=False)
        self.tensors[value] = tensor

    def tensor(self, value: ir.Value, readers: Iterable[ir.Node]) -> Tensor:
        """A lowered value. It stays private only if `readers` are all that read it."""
        if value not in self.tensors:
            raise Declined("its input is computed by OpenVINO")
        others = {node for node in value.consumers() if op_of(node) != "Shape"} - set(readers)
        return replace(self.tensors[value], is_private=False) if others else self.tensors[value]

    def feature_map(self, value: ir.Value) -> Map:
        """A [1, channels, height, width] value, wherever it is computed."""
        if value in self.tensors and self.tensors[value].is_channels_first:
            return self.tensors[value].map
        shape = self.editor.shape(value)
        if len(shape) != 4 or shape[0] != 1:
            raise Declined("it is not a feature map of one image")
        channels = channel_count(shape[1])
        origin = self.assembler.in_memory(self.dense(value, to_channels_last=True), shape[2], shape[3], channels)
        self.tensors[value] = Tensor.channels_first(Map.of(origin, self.format_of(value)))
        return self.tensors[value].map

    def dense(self, value: ir.Value, to_channels_last: bool = False) -> Dense:
        """A buffer of floats that holds the value, which OpenVINO computes unless it is a constant."""
        if not self._fits_a_buffer(value):
            raise Declined("its input is not a tensor of floats whose size is known")
        if (array := constant(value)) is not None:
            array = array.transpose(TO_NHWC) if to_channels_last else array
            return self.assembler.dense(FLOATS, array.shape, self.assembler.array(array))
        if (value, to_channels_last) not in self._from_openvino:
            self._hand_to_openvino(value, to_channels_last)
        return self._from_openvino[value, to_channels_last]

    def format_of(self, value: ir.Value) -> Format | None:
        """A tensor may be rounded ahead of the views that lead to it."""
        while value not in self.formats.tensors and (view := made_by(value, *VIEW_OPS)):
            value = operand(view)
        return self.formats.tensors.get(value)

    def _fits_a_buffer(self, value: ir.Value) -> bool:
        dtype, shape, _ = self.editor.shapes[value]
        return dtype == ir.DataType.FLOAT and shape is not None and at_most(1, product(shape))

    def _is_in_memory(self, value: ir.Value) -> bool:
        is_map = value in self.tensors and "channels" in self.tensors[value].roles and self._fits_a_buffer(value)
        return is_map or (value, False) in self._from_openvino or value.name == INPUT

    def _hand_to_openvino(self, wanted: ir.Value, to_channels_last: bool) -> None:
        nodes, sources = self._stretch_before(wanted)
        copies: dict[ir.Value | None, ir.Value | None] = {None: None}
        graph = ir.Graph([], [], nodes=[], opset_imports=self.editor.graph.opset_imports, name="stretch")
        inputs = []
        for value in sources:
            copies[value], buffer = self._add_input(graph, value)
            inputs.append(buffer)
        for node in nodes:
            _add_copy(graph, node, copies)

        # Results that other layers need are kept too, so that none is computed twice.
        inside = set(nodes)
        results = [value for node in nodes for value in node.outputs if value is not wanted]
        also_needed = [one for one in results if not set(one.consumers()) <= inside and self._is_worth_keeping(one)]
        outputs = []
        for value, is_transposed in [(wanted, to_channels_last), *((value, False) for value in also_needed)]:
            shape = self.editor.shape(value)
            perm = TO_NHWC if is_transposed else range(len(shape))
            graph.outputs.append(_add_transpose(graph, copies[value], perm))
            outputs.append(self.assembler.dense(FLOATS, tuple(shape[axis] for axis in perm)))
            self._from_openvino[value, is_transposed] = outputs[-1]

        model = ir.to_proto(ir.Model(graph, ir_version=self.editor.model.ir_version))
        xml, weights = (self.assembler.array(np.frombuffer(one, np.uint8), "uint8") for one in to_openvino(model))
        on_floats = [node for node in nodes if self._fits_a_buffer(node.outputs[0]) and op_of(node) != "Identity"]
        name = (on_floats[-1].name if on_floats else wanted.name) or ""
        operators = sorted({op_of(node) for node in on_floats})
        self.assembler.steps.append(Foreign(name, operators, xml, weights, inputs, outputs))

    def _is_worth_keeping(self, value: ir.Value) -> bool:
        return self._fits_a_buffer(value) and value not in self.tensors and bool(self.editor.shape(value))

    def _stretch_before(self, wanted: ir.Value) -> tuple[list[ir.Node], list[ir.Value]]:
        """The nodes that compute `wanted`, in order, and the tensors in memory that they start from."""
        nodes: set[ir.Node] = set()
        sources: list[ir.Value] = []
        pending = [wanted]
        while pending:
            value = pending.pop()
            node = value.producer()
            if self._is_in_memory(value):
                sources.append(value)
            elif node is not None and node not in nodes:
                nodes.add(node)
                pending += operands(node)
        return [node for node in self.editor.graph if node in nodes], list(dict.fromkeys(sources))

    def _add_input(self, graph: ir.Graph, value: ir.Value) -> tuple[ir.Value, Dense]:
        """The value inside the new graph, and the buffer that the graph's new input is."""
        shape = self.editor.shape(value)
        is_transposed = False
        if value.name == INPUT:
            buffer = self.image
        elif (value, False) in self._from_openvino:
            buffer = self._from_openvino[value, False]
        else:
            tensor = self.tensors[value]
            is_transposed = tensor.is_channels_first
            shape = tuple(shape[axis] for axis in TO_NHWC) if is_transposed else shape
            stored = self.assembler.gathered(tensor.map).stored[FLOATS]
            buffer = Dense(stored.buffer, tuple(map(self.assembler.size, shape)))
        given = ir.val(f"input{len(graph.inputs)}", self.editor.shapes[value].dtype, _onnx_shape(shape))
        graph.inputs.append(given)
        return (_add_transpose(graph, given, TO_NCHW) if is_transposed else given), buffer


def channel_count(dim: object) -> int:
    if not isinstance(dim, int) or not 1 <= dim <= MAX_CHANNELS:
        raise Declined("the number of channels varies, or is too large")
    return dim


def _onnx_shape(shape: Shape) -> ir.Shape:
    return ir.Shape([dim if isinstance(dim, int) else None for dim in shape])


def _add_transpose(graph: ir.Graph, value: ir.Value | None, perm: Iterable[int]) -> ir.Value:
    node = ir.node("Transpose", [value], {"perm": list(perm)})
    graph.append(node)
    return node.outputs[0]


def _add_copy(graph: ir.Graph, node: ir.Node, copies: dict[ir.Value | None, ir.Value | None]) -> None:
    for value in operands(node):
        if value not in copies:
            weights = ir.Value(name=value.name, const_value=value.const_value)
            graph.register_initializer(weights)
            copies[value] = weights
    inputs = [copies[value] for value in node.inputs]
    copy = ir.node(node.op_type, inputs, node.attributes, domain=node.domain, num_outputs=len(node.outputs))
    for old, new in zip(node.outputs, copy.outputs, strict=True):
        new.name, copies[old] = old.name, new
    graph.append(copy)
