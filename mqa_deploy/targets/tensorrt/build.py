"""ONNX -> a TensorRT engine: the build, and the checks on what was built."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import onnx
import onnx_ir as ir

from mqa_deploy.build.checks import compare, latencies
from mqa_deploy.build.options import TensorRTOptions, shape_ranges
from mqa_deploy.build.precision.fp16 import simulate_fp16
from mqa_deploy.build.precision.int8.search import SHARES
from mqa_deploy.build.precision.int8.structure import conv_shares
from mqa_deploy.build.report import Built
from mqa_deploy.build.request import Request
from mqa_deploy.core.errors import DeployError, DeviceError
from mqa_deploy.core.manifest import Manifest
from mqa_deploy.core.onnx_files import save_onnx
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.runtime.artefacts import TensorRTEngine
from mqa_deploy.runtime.backends import Backend, DeviceOptions
from mqa_deploy.targets.tensorrt.builder import Builder, BuiltPlan
from mqa_deploy.targets.tensorrt.graph import graph_for_tensorrt
from mqa_deploy.targets.tensorrt.kernels import Kernel, share_in
from mqa_deploy.targets.tensorrt.library import RTX
from mqa_deploy.targets.tensorrt.run import open_tensorrt
from mqa_deploy.targets.tensorrt.second_opinion import second_opinion


def build_for_tensorrt(request: Request, options: TensorRTOptions) -> Built:
    builder = Builder(options)
    builder.check_precision_is_offered(request.precision or request.manifest.precision)
    shape_ranges(request.manifest, options)  # refuses a bad --profile before any work is done
    model, manifest, error = graph_for_tensorrt(request, builder.library.name == RTX)
    engine, plan = _build(builder, model, manifest, request)
    latency = {}
    if builder.can_run:
        error = _check_engine(engine, model, request)
        latency = _time_engine(builder, engine, request)
    if request.save_onnx:
        save_onnx(model, request.save_onnx)
    engine.save(request.output)
    notes = plan.notes + _notes(builder, manifest.precision)
    return Built(request.output, engine.manifest, builder.can_run, error, plan.kernels, latency, notes)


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


def _build(
    builder: Builder, model: onnx.ModelProto, manifest: Manifest, request: Request
) -> tuple[TensorRTEngine, BuiltPlan]:
    """The engine, whose kernels have been found to be of the kind that was asked for."""
    request.progress("Building the engine")
    ranges, dla = shape_ranges(manifest, builder.options), builder.options.dla
    plan = builder.build(model, ranges, manifest.precision, manifest.build.get("fp32_nodes", ()), request.progress)
    record: dict[str, Any] = {
        **manifest.build,
        "target": "tensorrt",
        "module": builder.library.name,
        "library": builder.library.title,
        "gpu": builder.gpu_description,
        "dla": dla,
        "profiles": ranges,
        "kernels": [len(profile) for profile in plan.kernels],
        "fused_attentions": sum(kernel.is_attention for kernel in plan.kernels[0]) if plan.kernels else 0,
        "was_run": builder.can_run,
    }
    if dla is not None:  # its layers are opaque blocks, whose types cannot be read
        if not any(kernel.is_on_dla for profile in plan.kernels for kernel in profile):
            raise DeployError(
                f"Asked for --dla {dla}, but TensorRT put every layer on the GPU. No engine was written. "
                "Build without --dla."
            )
    elif manifest.precision != "fp32":
        record["precision_share"] = check_precision(model, plan.kernels, manifest.precision)
    return TensorRTEngine(replace(manifest, build=record), plan.data), plan


def _check_engine(engine: TensorRTEngine, model: onnx.ModelProto, request: Request) -> float | None:
    """Runs it against the FP32 ONNX. An INT8 one is run against its own graph, which the gate has judged."""
    request.progress("Comparing the engine with the ONNX")
    precision = engine.manifest.precision
    has_fp32_reference = precision != "int8" and request.manifest.precision == "fp32"
    reference = request.model if has_fp32_reference else simulate_fp16(model)
    backend = open_tensorrt(engine, DeviceOptions(), request.output.name, fast=False)
    try:
        error = compare(backend.infer, reference, engine.manifest, precision, "The engine", advice="")
    except DeployError as failure:
        with suppress(DeviceError):
            backend.close()  # which leaves its memory to the second run
        request.progress("The check failed. Running the engine through Polygraphy too")
        raise DeployError(f"{failure}\n{second_opinion(engine, reference)}") from failure
    backend.close()
    return None if precision == "int8" else error


def _time_engine(builder: Builder, engine: TensorRTEngine, request: Request) -> dict[str, float]:
    """A newly calibrated INT8 engine is timed beside the FP16 one, which is sometimes faster."""
    engines = [engine]
    if request.dataset:
        in_fp16 = replace(request, precision="fp16", dataset=None)
        model, manifest, _ = graph_for_tensorrt(in_fp16, builder.library.name == RTX)
        engines.append(_build(builder, model, manifest, in_fp16)[0])
    request.progress("Timing the engine")
    backends: dict[str, Backend] = {
        one.manifest.precision: open_tensorrt(one, DeviceOptions(), request.output.name) for one in engines
    }
    return latencies(backends)


def _notes(builder: Builder, precision: str) -> list[str]:
    if builder.library.name != RTX:
        return []
    where = f"{builder.library.title}, on {builder.gpu_description}"
    notes = [f"It loads only in {where}. Build a Jetson's engine on the Jetson."]
    if precision == "int8":
        notes.append("TensorRT-RTX runs each INT8 convolution's activation as a kernel of its own: time --fp16 too.")
    return notes
