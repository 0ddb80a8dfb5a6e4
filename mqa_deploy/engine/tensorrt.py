"""ONNX -> a TensorRT engine: precision into the graph, the build, and the checks on what was built."""

from dataclasses import replace

import onnx
import onnx_ir as ir

from mqa_deploy.engine.checks import compare, int8_record, latencies, outputs_of, range_feeds
from mqa_deploy.engine.fp16 import simulate_fp16, to_fp16
from mqa_deploy.engine.int8.quantiser import Scheme
from mqa_deploy.engine.int8.search import SHARES, quantise_within
from mqa_deploy.engine.int8.structure import conv_shares
from mqa_deploy.engine.kernels import Kernel, share_in
from mqa_deploy.engine.report import Built
from mqa_deploy.engine.request import Request
from mqa_deploy.engine.tensorrt_builder import Builder, TensorRTOptions
from mqa_deploy.errors import DeployError
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.passes import concat_pools, keep_convolutions, pair_head_convs, widen_depthwise
from mqa_deploy.onnx_files import save_onnx, write_manifest
from mqa_deploy.runtime.artefacts import TensorRTEngine
from mqa_deploy.runtime.backends import Backend, Placing
from mqa_deploy.runtime.backends.onnxruntime import OnnxRuntimeBackend
from mqa_deploy.runtime.backends.tensorrt import open_tensorrt
from mqa_deploy.runtime.manifest import Manifest
from mqa_deploy.runtime.tensorrt_library import RTX

# They would make unlike tensors share a scale, or put reshapes between a Q/DQ pair and its layer.
NOT_FOR_INT8 = (concat_pools.PASS, keep_convolutions.PASS, pair_head_convs.PASS, widen_depthwise.PASS)


def graph_for_tensorrt(request: Request, for_rtx: bool = False) -> tuple[onnx.ModelProto, Manifest, float | None]:
    """The exact graph for the builder, its manifest and its error. This needs no TensorRT."""
    manifest, precision = request.manifest, request.precision or request.manifest.precision
    if manifest.precision != "fp32":
        if precision != manifest.precision or request.dataset:
            raise DeployError(f"This ONNX is already {manifest.precision}. Build it as it is, or use the FP32 export.")
        return request.model, manifest, None
    # The pass that answers a habit of TensorRT-RTX's compiler has not been measured on any other.
    skip = NOT_FOR_INT8 if request.dataset else () if for_rtx else (keep_convolutions.PASS,)
    model, manifest = request.optimised_for("tensorrt", skip)
    build, error = dict(manifest.build), None
    if request.dataset:

        def open_candidate(candidate: onnx.ModelProto) -> Backend:
            rounded = simulate_fp16(to_fp16(candidate, range_feeds(manifest)).model)
            return OnnxRuntimeBackend(rounded.SerializeToString(), Placing())

        quantised = quantise_within(
            request.max_drop, model, manifest, request.dataset, Scheme(symmetric=True), open_candidate, request.progress
        )
        model, build["int8"] = quantised.model, int8_record(quantised)
    if precision != "fp32":
        request.progress("Measuring ranges for FP16")
        half = to_fp16(model, range_feeds(manifest))
        model, build["fp32_nodes"] = half.model, half.fp32_nodes
    if precision == "fp16":
        error = compare(outputs_of(simulate_fp16(model)), request.model, manifest, "fp16", "The FP16 graph")
    model, manifest = _cast_input_first(model), replace(manifest, precision=precision, build=build)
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


def build_for_tensorrt(request: Request, options: TensorRTOptions) -> Built:
    builder = Builder(options)
    ranges, library = builder.shape_ranges(request.manifest), builder.library
    if options.sm == 75 and (request.precision or request.manifest.precision) == "fp32":
        raise DeployError(f"{library.title} has no fp32 MatMul for SM 75. Build with --fp16.")
    model, manifest, error = graph_for_tensorrt(request, library.name == RTX)
    build = {
        **manifest.build,
        "target": "tensorrt",
        "module": library.name,
        "library": library.title,
        "gpu": builder.gpu_description,
        "dla": options.dla,
        "profiles": ranges,
    }

    def make(graph: onnx.ModelProto, precision: str) -> tuple[TensorRTEngine, list[list[Kernel]]]:
        request.progress("Building the engine")
        plan, kernels = builder.build(graph, ranges, precision, build.get("fp32_nodes", ()), request.progress)
        return TensorRTEngine(replace(manifest, precision=precision, build=build), plan), kernels

    engine, kernels = make(model, manifest.precision)
    build["kernels"] = [len(profile) for profile in kernels]
    build["fused_attentions"] = sum(kernel.is_attention for kernel in kernels[0]) if kernels else 0
    if manifest.precision != "fp32" and options.dla is None:  # a DLA's layers are one opaque block
        build["precision_share"] = check_precision(model, kernels, manifest.precision)
    built = Built(request.output, engine.manifest, builder.can_run, error, kernels)
    if library.name == RTX:
        built.notes.append(
            f"It loads only in {library.title}, on {build['gpu']}. Build a Jetson's engine on the Jetson."
        )
    if library.name == RTX and manifest.precision == "int8":
        built.notes.append(
            "TensorRT-RTX runs each INT8 convolution's activation as a kernel of its own: time --fp16 too."
        )
    if builder.can_run:
        request.progress("Comparing the engine with the ONNX")
        backends = {manifest.precision: open_tensorrt(engine, Placing(), request.output.name)}
        is_int8 = manifest.precision == "int8"
        reference = simulate_fp16(model) if is_int8 or request.manifest.precision != "fp32" else request.model
        error = compare(backends[manifest.precision].infer, reference, manifest, manifest.precision, "The engine")
        built.error = None if is_int8 else error
        if request.dataset:
            in_fp16 = graph_for_tensorrt(replace(request, precision="fp16", dataset=None), library.name == RTX)[0]
            backends["fp16"] = open_tensorrt(make(in_fp16, "fp16")[0], Placing(), request.output.name)
        built.latency_ms = latencies(dict(backends))
    build["was_run"] = built.was_run
    if request.save_onnx:
        save_onnx(model, request.save_onnx)
    engine.save(request.output)
    return built


def check_precision(model: onnx.ModelProto, kernels: list[list[Kernel]], precision: str) -> float:
    """The least share, over the profiles, of the convolutions' arithmetic that kernels of `precision` do."""
    shares = conv_shares(Editor(ir.from_proto(model)))
    least = min((share_in(precision, profile, shares) for profile in kernels), default=0.0)
    if least < SHARES[-1]:
        raise DeployError(
            f"Asked for {precision}, but only {least:.0%} of the engine's convolution arithmetic runs in it. No engine "
            f"was written. Either this GPU lacks {precision} or most layers overflow it: build with --fp32."
        )
    return least
