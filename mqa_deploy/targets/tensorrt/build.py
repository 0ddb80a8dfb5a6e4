"""ONNX -> a TensorRT engine: the build, and the checks on what was built."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace

import onnx
import onnx_ir as ir

from mqa_deploy.build.checks import latencies, require_match
from mqa_deploy.build.options import TensorRTOptions
from mqa_deploy.build.precision.fp16 import simulate_fp16
from mqa_deploy.build.precision.int8.search import SHARES
from mqa_deploy.build.precision.int8.structure import conv_shares
from mqa_deploy.build.report import Built, Table
from mqa_deploy.build.request import Request
from mqa_deploy.core.errors import DeployError, DeviceError
from mqa_deploy.core.manifest import canvas_text
from mqa_deploy.core.onnx_files import save_onnx
from mqa_deploy.core.progress import Progress
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.runtime.backends import Backend, DeviceOptions
from mqa_deploy.targets.tensorrt.builder import Builder, BuiltPlan
from mqa_deploy.targets.tensorrt.engine_file import ShapeRange, TensorRTEngine, TensorRTRecord
from mqa_deploy.targets.tensorrt.graph import PreparedGraph, graph_for_tensorrt
from mqa_deploy.targets.tensorrt.kernels import Kernel, share_in
from mqa_deploy.targets.tensorrt.library import RTX
from mqa_deploy.targets.tensorrt.profiles import shape_ranges
from mqa_deploy.targets.tensorrt.run import open_tensorrt
from mqa_deploy.targets.tensorrt.second_opinion import second_opinion


@dataclass
class BuiltForTensorRT(Built):
    kernels: list[list[Kernel]] = field(default_factory=list)
    """For each profile."""

    def summary(self) -> str:
        first = self.kernels[0] if self.kernels else []
        return f"{super().summary()}, {len(first)} kernels, {_fused_attentions(first)} fused attentions"


def check_options(options: TensorRTOptions) -> None:
    """Refuses what the installed library or the GPU cannot do, before a checkpoint is exported for nothing."""
    Builder(options)


def build(request: Request) -> BuiltForTensorRT:
    builder = Builder(request.options)
    builder.check_precision_is_offered(request.precision or request.manifest.precision)
    ranges = shape_ranges(request.manifest, request.options)
    graph = graph_for_tensorrt(request, builder.library.name == RTX)
    engine, plan = _build(builder, graph, ranges, request.progress)

    error, latency = graph.error, {}
    if builder.can_run:
        error = _check_engine(engine, graph.model, request)
        latency = _time_engine(builder, engine, request)

    if request.save_onnx:
        save_onnx(graph.model, request.save_onnx)
    engine.save(request.output)
    details = [*_describe_kernels(engine, plan.kernels), *plan.notes, *_notes(builder, engine.manifest.precision)]
    return BuiltForTensorRT(request.output, engine.manifest, builder.can_run, error, latency, details, plan.kernels)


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
    builder: Builder, graph: PreparedGraph, ranges: Sequence[ShapeRange], progress: Progress
) -> tuple[TensorRTEngine, BuiltPlan]:
    """The engine, whose kernels have been found to be of the kind that was asked for."""
    progress("Building the engine")
    manifest, dla = graph.manifest, builder.options.dla
    plan = builder.build(graph.model, ranges, manifest.precision, manifest.build.fp32_nodes, progress)
    share = None
    if dla is not None:  # its layers are opaque blocks, whose types cannot be read
        _check_dla_is_used(plan, dla)
    elif manifest.precision != "fp32":
        share = check_precision(graph.model, plan.kernels, manifest.precision)
    record = TensorRTRecord(
        module=builder.library.name,
        gpu=builder.gpu_description,
        dla=dla,
        profiles=tuple(ranges),
        kernels=tuple(len(profile) for profile in plan.kernels),
        fused_attentions=_fused_attentions(plan.kernels[0]) if plan.kernels else 0,
        was_run=builder.can_run,
        precision_share=share,
    )
    manifest = manifest.with_build(target="tensorrt", library=builder.library.title, engine=asdict(record))
    return TensorRTEngine(manifest, plan.data), plan


def _check_dla_is_used(plan: BuiltPlan, dla: int) -> None:
    if not any(kernel.is_on_dla for profile in plan.kernels for kernel in profile):
        raise DeployError(
            f"Asked for --dla {dla}, but TensorRT put every layer on the GPU. No engine was written. "
            "Build without --dla."
        )


def _fused_attentions(kernels: list[Kernel]) -> int:
    return sum(kernel.is_attention for kernel in kernels)


def _check_engine(engine: TensorRTEngine, model: onnx.ModelProto, request: Request) -> float | None:
    """Runs it against the FP32 ONNX. An INT8 one is run against its own graph, which the gate has judged."""
    request.progress("Comparing the engine with the ONNX")
    precision = engine.manifest.precision
    has_fp32_reference = precision != "int8" and request.manifest.precision == "fp32"
    reference = request.model if has_fp32_reference else simulate_fp16(model)
    backend = open_tensorrt(engine, DeviceOptions(), request.output.name, fast=False)
    try:
        error = require_match(backend.infer, reference, engine.manifest, precision, "The engine", advice="")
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
    if request.calibration:
        in_fp16 = graph_for_tensorrt(replace(request, precision="fp16", calibration=None), builder.library.name == RTX)
        fp16_engine, _ = _build(builder, in_fp16, engine.record.profiles, request.progress)
        engines.append(fp16_engine)
    request.progress("Timing the engine")
    backends: dict[str, Backend] = {
        one.manifest.precision: open_tensorrt(one, DeviceOptions(), request.output.name) for one in engines
    }
    return latencies(backends)


def _describe_kernels(engine: TensorRTEngine, profiles: list[list[Kernel]]) -> Iterator[str | Table]:
    record, manifest = engine.record, engine.manifest
    if record.precision_share is not None:
        yield f"Its kernels do {record.precision_share:.0%} of the convolution arithmetic in {manifest.precision}."
    rows = []
    for (smallest, _, largest), kernels in zip(record.profiles, profiles, strict=False):
        canvas = canvas_text(largest[1:3]) if smallest[1:] == largest[1:] else f"up to {canvas_text(largest[1:3])}"
        fused = f"{_fused_attentions(kernels)} of {len(manifest.build.attention)}"
        megabytes = f"{sum(kernel.bytes_moved for kernel in kernels) / 1e6:.1f}" if smallest == largest else ""
        rows.append((canvas, len(kernels), fused, megabytes))
    if rows:
        yield Table(("Profile", "Kernels", "Fused attention", "MB read and written"), rows)


def _notes(builder: Builder, precision: str) -> list[str]:
    if builder.library.name != RTX:
        return []
    where = f"{builder.library.title}, on {builder.gpu_description}"
    notes = [f"It loads only in {where}. Build a Jetson's engine on the Jetson."]
    if precision == "int8":
        notes.append("TensorRT-RTX runs each INT8 convolution's activation as a kernel of its own: time --fp16 too.")
    return notes
