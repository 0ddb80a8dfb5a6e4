"""The exact graph that TensorRT's builder gets, with the precision written into it. This needs no TensorRT."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import onnx
import onnx_ir as ir

from mqa_deploy.build.checks import outputs_of, range_feeds, require_match
from mqa_deploy.build.precision.fp16 import simulate_fp16, to_fp16
from mqa_deploy.build.precision.int8.scheme import Scheme
from mqa_deploy.build.precision.int8.search import Candidate, quantise_with_gate
from mqa_deploy.build.request import Request
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.manifest import Manifest
from mqa_deploy.core.onnx_files import write_manifest
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.nodes import constant, op_of, operand
from mqa_deploy.graph_opt.passes import concat_pools, keep_convolutions, pair_head_convs, widen_depthwise
from mqa_deploy.runtime.backends import Backend, DeviceOptions
from mqa_deploy.runtime.backends.onnxruntime import OnnxRuntimeBackend

# They would make unlike tensors share a scale, or put reshapes between a Q/DQ pair and its layer.
NOT_FOR_INT8 = (concat_pools.PASS, keep_convolutions.PASS, pair_head_convs.PASS, widen_depthwise.PASS)
# The first convolution stays in float, since signed 8 bits cannot hold pixels exactly. So do depthwise ones, whose INT8
# kernels pad every channel to four.
SCHEME = Scheme(signed_activations=True, carries_integers=False, quantises_image=False, quantises_grouped_convs=False)


class PreparedGraph(NamedTuple):
    model: onnx.ModelProto
    manifest: Manifest
    error: float | None = None
    """Of an FP16 graph, run with every result rounded."""


def graph_for_tensorrt(request: Request, for_rtx: bool = False) -> PreparedGraph:
    if request.manifest.precision != "fp32":
        return _prepared_earlier(request)
    precision, error = request.precision or "fp32", None
    model, manifest = request.optimised_for("tensorrt", _passes_to_skip(request, for_rtx))
    if request.calibration:
        open_candidate = partial(_simulated_engine, manifest=manifest)
        (model, _), record = quantise_with_gate(
            model, manifest, request.calibration, SCHEME, open_candidate, request.progress
        )
        manifest = manifest.with_build(int8=record)
    if precision != "fp32":  # an INT8 engine's other layers are FP16 too
        request.progress("Measuring ranges for FP16")
        half = to_fp16(model, range_feeds(manifest))
        model, manifest = half.model, manifest.with_build(fp32_nodes=tuple(half.fp32_nodes))
    if precision == "fp16":
        error = require_match(outputs_of(simulate_fp16(model)), request.model, manifest, "fp16", "The FP16 graph")
    if precision == "int8":
        model = _with_float_weights(model)
    model, manifest = _cast_input_first(model), replace(manifest, precision=precision)
    write_manifest(model, manifest)
    return PreparedGraph(model, manifest, error)


def _prepared_earlier(request: Request) -> PreparedGraph:
    """A graph from `quantize` or from --save-onnx."""
    precision = request.manifest.precision
    if request.precision not in (None, precision) or request.calibration:
        raise DeployError(f"This ONNX is already {precision}. Build it as it is, or use the FP32 export.")
    return PreparedGraph(_with_float_weights(request.model), request.manifest)


def _passes_to_skip(request: Request, for_rtx: bool) -> tuple[Pass, ...]:
    if request.calibration:
        return NOT_FOR_INT8
    # This pass answers a habit of TensorRT-RTX's compiler, and has not been measured on any other.
    return () if for_rtx else (keep_convolutions.PASS,)


def _simulated_engine(candidate: Candidate, manifest: Manifest) -> Backend:
    rounded = simulate_fp16(to_fp16(candidate.model, range_feeds(manifest)).model)
    return OnnxRuntimeBackend(rounded.SerializeToString(), DeviceOptions())


def _cast_input_first(model: onnx.ModelProto) -> onnx.ModelProto:
    """TensorRT lets nothing but a Cast read a uint8 input, so the input's shape is taken from the Cast."""
    edited = ir.from_proto(model)
    readers = edited.graph.inputs[0].consumers()
    cast = next((node for node in readers if node.op_type == "Cast"), None)
    for node in readers:
        if cast and node.op_type == "Shape":
            node.replace_input_with(0, cast.outputs[0])
    edited.graph.sort()
    return ir.to_proto(edited)


def _with_float_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """INT8 weights as fp32 followed by Q and DQ. TensorRT 8 takes no other form, and every version takes this one."""
    editor = Editor(ir.from_proto(model))
    for node in [node for node in editor.graph if op_of(node) == "DequantizeLinear"]:
        integers, scale = constant(operand(node)), constant(operand(node, 1))
        if integers is not None and scale is not None:
            weights = editor.const(integers * scale.reshape(-1, 1, 1, 1), scale.dtype)
            node.replace_input_with(0, editor.op("QuantizeLinear", weights, *node.inputs[1:], **node.attributes))
    editor.graph.sort()
    return ir.to_proto(editor.finish(deduplicate=False))
