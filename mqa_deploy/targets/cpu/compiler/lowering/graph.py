"""Lowering a whole graph, node by node."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import onnx
import onnx_ir as ir

from mqa_deploy.core.manifest import Manifest
from mqa_deploy.core.manifest_json import METADATA_KEY, manifest_to_json
from mqa_deploy.graph_opt.analysis.attention import Attention, match_attention
from mqa_deploy.graph_opt.analysis.shape_rules import Unknown
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.nodes import POINTWISE, VIEW_OPS, Declined, op_of
from mqa_deploy.runtime.tasks import task_of
from mqa_deploy.targets.cpu.compiler.lowering import layers, moves
from mqa_deploy.targets.cpu.compiler.lowering.attention import lower_attention
from mqa_deploy.targets.cpu.compiler.lowering.formats import take_formats
from mqa_deploy.targets.cpu.compiler.lowering.outputs import compute_on_demand, write_output
from mqa_deploy.targets.cpu.compiler.lowering.pointwise import lower_pointwise
from mqa_deploy.targets.cpu.compiler.lowering.state import Lowering
from mqa_deploy.targets.cpu.compiler.program import Dense, Kernel, Program, Step

# Each raises Declined for a node that it has no kernel for, and that node is left to OpenVINO.
RULES: dict[str, Callable[[Lowering, ir.Node], None]] = {
    **dict.fromkeys(VIEW_OPS, moves.lower_view),
    **dict.fromkeys(POINTWISE, lower_pointwise),
    "Cast": moves.lower_cast,
    "Concat": moves.lower_concat,
    "Resize": moves.lower_resize,
    "Conv": layers.lower_conv,
    "MatMul": layers.lower_linear,
    "Gemm": layers.lower_linear,
    "MaxPool": layers.lower_max_pool,
    "LayerNormalization": layers.lower_layer_norm,
}


class NotLowered(Exception):
    """The whole graph must be left to OpenVINO. The message says why."""


def lower(model: onnx.ModelProto, manifest: Manifest, float_peaks: dict[str, float]) -> tuple[Program, bytes]:
    """The program for one image at a time, and the data that its arrays lie in.

    `model` is a float or Q/DQ graph. The tensors in `float_peaks` are held in 16 bits: see `take_formats`.
    """
    editor = Editor(ir.from_proto(model))
    if any(one.type == ir.AttributeType.GRAPH for node in editor.graph for one in node.attributes.values()):
        raise NotLowered("the graph has a branch or a loop")
    # The analysis of shapes takes the valid inputs from here.
    editor.model.metadata_props[METADATA_KEY] = manifest_to_json(replace(manifest, max_batch=1))
    try:
        lowering = Lowering(editor, take_formats(editor, float_peaks))
        _lower_nodes(lowering)
        lowering.assembler.layer = "outputs"
        written = {value.name or "": write_output(lowering, value) for value in editor.graph.outputs}
    except (Declined, Unknown) as reason:
        unknown = (node.name for node in editor.graph if editor.shapes[node.outputs[0]].shape is None)
        raise NotLowered(f"the size of what {next(unknown, 'it')} computes is not known ahead of a run") from reason

    assembler, outputs = lowering.assembler, {name: one.tensor for name, one in written.items()}
    assembler.steps[:] = _needed_steps(assembler.steps, list(outputs.values()))
    scores = written.pop(task_of(manifest).score_output)
    marks = compute_on_demand(lowering, scores, list(written.values()))
    sizes = assembler.size_table(manifest.valid_shapes.canvases)
    size_names = list(assembler.size_names.values())
    program = Program(assembler.buffers, assembler.steps, lowering.image, outputs, marks, size_names, sizes)
    return program, bytes(assembler.data)


def _lower_nodes(lowering: Lowering) -> None:
    attentions = _find_attentions(lowering.editor)
    # An attention reads these past the views and scalings that follow them, so no kernel may change them in passing.
    for attention in attentions.values():
        views = attention.queries, attention.keys, attention.values, *(bias.view for bias in attention.biases)
        lowering.shared.update(view.source for view in views)

    for node in lowering.editor.graph:
        output = node.outputs[0]
        lowering.assembler.layer = node.name or node.op_type
        with suppress(Declined, Unknown):
            if output in attentions:
                lower_attention(lowering, attentions[output])
            elif node not in lowering.absorbed and op_of(node) in RULES:
                RULES[op_of(node)](lowering, node)
        _name_result(lowering, output)


def _find_attentions(editor: Editor) -> dict[ir.Value, Attention]:
    """By their outputs."""
    found = {}
    for node in editor.graph:
        with suppress(Declined, Unknown):
            if op_of(node) == "Softmax" and (attention := match_attention(editor, node)):
                found[attention.output] = attention
    return found


def _name_result(lowering: Lowering, value: ir.Value) -> None:
    """Lets `verify` compare a kernel's result with the ONNX's tensor."""
    tensor = lowering.tensors.get(value)
    if tensor and tensor.is_private and tensor.is_channels_first and op_of(value.producer()) not in VIEW_OPS:
        part, *others = tensor.map.parts
        if part.origin.kernel and not others:
            part.origin.kernel.result_name = value.name


def _needed_steps(steps: list[Step], outputs: list[Dense]) -> list[Step]:
    """A node may have been lowered although its only readers went to OpenVINO, or into an attention."""
    needed, kept = {tensor.buffer for tensor in outputs}, []
    for step in reversed(steps):
        if needed.intersection(step.buffers_written()):
            needed.update(step.buffers_read())
            kept.append(step)
            if isinstance(step, Kernel):
                step.stores = [view for view in step.stores if view.buffer in needed]
    return kept[::-1]
