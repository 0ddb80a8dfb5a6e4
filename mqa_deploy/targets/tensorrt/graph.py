"""The exact graph that TensorRT's builder gets, with the precision written into it. This needs no TensorRT."""

from dataclasses import replace

import onnx
import onnx_ir as ir

from mqa_deploy.build.checks import compare, int8_record, outputs_of, range_feeds
from mqa_deploy.build.precision.fp16 import simulate_fp16, to_fp16
from mqa_deploy.build.precision.int8.quantiser import Scheme
from mqa_deploy.build.request import Request
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.manifest import Manifest
from mqa_deploy.core.onnx_files import write_manifest
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.nodes import constant, op_of, operand
from mqa_deploy.graph_opt.passes import concat_pools, keep_convolutions, pair_head_convs, widen_depthwise
from mqa_deploy.runtime.backends import Backend, DeviceOptions
from mqa_deploy.runtime.backends.onnxruntime import OnnxRuntimeBackend

# They would make unlike tensors share a scale, or put reshapes between a Q/DQ pair and its layer.
NOT_FOR_INT8 = (concat_pools.PASS, keep_convolutions.PASS, pair_head_convs.PASS, widen_depthwise.PASS)


def graph_for_tensorrt(request: Request, for_rtx: bool = False) -> tuple[onnx.ModelProto, Manifest, float | None]:
    """The graph, its manifest and, for FP16, its error."""
    manifest, precision = request.manifest, request.precision or request.manifest.precision
    if manifest.precision != "fp32":
        if precision != manifest.precision or request.dataset:
            raise DeployError(f"This ONNX is already {manifest.precision}. Build it as it is, or use the FP32 export.")
        return _with_float_weights(request.model), manifest, None
    # The pass that answers a habit of TensorRT-RTX's compiler has not been measured on any other.
    skip = NOT_FOR_INT8 if request.dataset else () if for_rtx else (keep_convolutions.PASS,)
    model, manifest = request.optimised_for("tensorrt", skip)
    build, error = dict(manifest.build), None
    if request.dataset:

        def open_candidate(candidate: onnx.ModelProto) -> Backend:
            rounded = simulate_fp16(to_fp16(candidate, range_feeds(manifest)).model)
            return OnnxRuntimeBackend(rounded.SerializeToString(), DeviceOptions())

        quantised = request.quantised(model, Scheme(symmetric=True), open_candidate)
        model, build["int8"] = quantised.model, int8_record(quantised)
    if precision != "fp32":
        request.progress("Measuring ranges for FP16")
        half = to_fp16(model, range_feeds(manifest))
        model, build["fp32_nodes"] = half.model, half.fp32_nodes
    if precision == "fp16":
        error = compare(outputs_of(simulate_fp16(model)), request.model, manifest, "fp16", "The FP16 graph")
    model = _cast_input_first(_with_float_weights(model) if precision == "int8" else model)
    manifest = replace(manifest, precision=precision, build=build)
    write_manifest(model, manifest)
    return model, manifest, error


def _cast_input_first(model: onnx.ModelProto) -> onnx.ModelProto:
    """TensorRT lets nothing but a Cast read a uint8 input, so the input's shape is taken from the Cast."""
    edited = ir.from_proto(model)
    readers = edited.graph.inputs[0].consumers()
    for cast in [node for node in readers if node.op_type == "Cast"][:1]:
        for node in (node for node in readers if node.op_type == "Shape"):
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
