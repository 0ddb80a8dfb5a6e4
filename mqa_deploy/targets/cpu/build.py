"""ONNX -> a cpu engine. An INT8 one runs on generated kernels where those are faster, and any other on OpenVINO."""

from dataclasses import asdict, replace

import msgspec
import numpy as np
import onnx
import onnx_ir as ir

from mqa_deploy.build.checks import latencies, require_match
from mqa_deploy.build.options import TensorRTOptions, refuse_tensorrt_options
from mqa_deploy.build.precision.int8.scheme import Scheme
from mqa_deploy.build.precision.int8.search import Calibration, Candidate, quantise_with_gate
from mqa_deploy.build.report import Built
from mqa_deploy.build.request import Request
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.manifest import Manifest
from mqa_deploy.core.onnx_files import save_onnx, write_manifest
from mqa_deploy.core.progress import Progress
from mqa_deploy.graph_opt.analysis.dims import samples_of
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.nodes import op_of, operand
from mqa_deploy.runtime.backends import Backend, DeviceOptions
from mqa_deploy.targets.cpu.compiler.lowering import NotLowered, lower
from mqa_deploy.targets.cpu.convert import to_openvino
from mqa_deploy.targets.cpu.engine_file import CpuEngine, CpuRecord
from mqa_deploy.targets.cpu.openvino_backend import OPENVINO_RELEASE, has_bf16, int8_saturates, ov
from mqa_deploy.targets.cpu.run import instruction_set, open_engine

SCHEME = Scheme(signed_activations=False, carries_integers=True, quantises_image=True, quantises_grouped_convs=True)
BF16_NOTE = "This CPU has bf16, so float layers compute in it, with the decode in fp32. --fp32 turns that off."


def check_options(options: TensorRTOptions) -> None:
    refuse_tensorrt_options(options)


def build(request: Request) -> Built:
    if request.precision == "fp16":
        raise DeployError("A cpu engine has no FP16. Leave out --fp16 for bf16 where the CPU has it, or use --fp32.")
    if request.manifest.precision != "fp32":
        raise DeployError(f"This ONNX is already {request.manifest.precision}, for TensorRT. Use the FP32 export.")
    uses_bf16 = request.precision != "fp32" and has_bf16(ov.Core())
    graph, manifest = request.optimised_for("cpu")
    refuse_empty_convolutions(graph)
    request.progress("Converting for OpenVINO")
    if uses_bf16:
        in_float = to_cpu_engine(graph, replace(manifest, precision="bf16"), CpuRecord("bf16"))
    else:
        in_float = to_cpu_engine(graph, manifest, CpuRecord("f32"))

    notes: list[str] = []
    if request.calibration:
        graph, engine, notes = _quantise(graph, in_float, request.calibration, request.progress)
        error = None
    else:
        request.progress("Comparing the engine with the ONNX")
        engine, precision = in_float, in_float.manifest.precision
        on_trial = open_engine(engine, DeviceOptions(), on_trial=True)
        error = require_match(on_trial.infer, request.model, request.manifest, precision, f"The {precision} engine")
    if uses_bf16 and not engine.program:
        notes.append(BF16_NOTE)

    request.progress("Timing the engine")
    # Through the compile cache, so that an app's first start on this machine is already a quick one.
    latency = latencies({one.manifest.precision: open_engine(one, DeviceOptions()) for one in (in_float, engine)})
    if request.save_onnx:
        write_manifest(graph, replace(request.manifest, precision="int8" if request.calibration else "fp32"))
        save_onnx(graph, request.save_onnx)
    engine.save(request.output)
    return Built(request.output, engine.manifest, True, error, latency, list(notes))


def refuse_empty_convolutions(graph: onnx.ModelProto) -> None:
    """OpenVINO gives wrong numbers, and no error, for a convolution that sees nothing but its own padding."""
    editor = Editor(ir.from_proto(graph))
    for node in (node for node in editor.graph if op_of(node) == "Conv"):
        shape = editor.shapes[operand(node)].shape or ()
        if any(np.min(samples_of(side)) == 0 for side in shape[2:]):
            raise DeployError(
                f"The input of {node.name} is empty on the smallest canvases, which a cpu engine would get wrong. "
                "Export the model for one size, with --imgsz HxW."
            )


def to_cpu_engine(model: onnx.ModelProto, manifest: Manifest, record: CpuRecord) -> CpuEngine:
    """One that runs on OpenVINO."""
    manifest = manifest.with_build(target="cpu", library=f"OpenVINO {OPENVINO_RELEASE}", engine=asdict(record))
    return CpuEngine(manifest, *to_openvino(model))


def with_program(engine: CpuEngine, candidate: Candidate) -> CpuEngine:
    """The same engine, to run on generated kernels. Raises NotLowered if it cannot."""
    program, data = lower(candidate.model, engine.manifest, candidate.float_peaks)
    layers = tuple(step.name for step in program.foreign_steps)
    record = replace(engine.record, runs_on="generated kernels", openvino_layers=layers)
    manifest = engine.manifest.with_build(library="generated kernels", engine=asdict(record))
    return engine._replace(manifest=manifest, program=msgspec.json.encode(program), program_data=data)


def scheme_for_this_cpu() -> Scheme:
    """On x86 without VNNI, products of 8-bit weights would saturate."""
    return replace(SCHEME, weight_bits=7) if int8_saturates() else SCHEME


def faster_engine(on_openvino: CpuEngine, candidate: Candidate) -> tuple[CpuEngine, list[str]]:
    """The faster way to run a quantised graph on this machine, and what to tell the user about it."""
    isa = instruction_set()
    if isa is None:
        return on_openvino, ["Kernels cannot be generated for this CPU or system, so OpenVINO runs the engine."]
    try:
        compiled = with_program(on_openvino, candidate)
    except NotLowered as reason:
        return on_openvino, [f"OpenVINO runs the engine, since {reason}."]
    engines = {"OpenVINO": on_openvino, "generated": compiled}
    ms = latencies({name: open_engine(one, DeviceOptions(), on_trial=True) for name, one in engines.items()})
    times = f"Generated {isa.name} kernels take {ms['generated']:.1f} ms a frame, and OpenVINO {ms['OpenVINO']:.1f}"
    if ms["OpenVINO"] < ms["generated"]:
        return on_openvino, [f"{times}, so OpenVINO runs the engine."]
    notes = [f"{times}, so the generated kernels run the engine."]
    if layers := compiled.record.openvino_layers:
        notes.append(f"Some layers have no kernel, and run in OpenVINO: those up to {', '.join(layers)}.")
    return compiled, notes


def _quantise(
    graph: onnx.ModelProto, in_float: CpuEngine, calibration: Calibration, progress: Progress
) -> tuple[onnx.ModelProto, CpuEngine, list[str]]:
    scheme = scheme_for_this_cpu()
    manifest = replace(in_float.manifest, precision="int8")
    record = replace(in_float.record, weight_bits=scheme.weight_bits)
    tried = []

    def open_candidate(candidate: Candidate) -> Backend:
        """The gate judges the very engine that is then written."""
        engine, notes = faster_engine(to_cpu_engine(candidate.model, manifest, record), candidate)
        tried.append((engine, notes))
        return open_engine(engine, DeviceOptions(), on_trial=True)

    quantised = quantise_with_gate(graph, manifest, calibration, scheme, open_candidate, progress)
    engine, notes = tried[-1]
    engine = engine._replace(manifest=engine.manifest.with_build(int8=quantised.record))
    return quantised.candidate.model, engine, notes
