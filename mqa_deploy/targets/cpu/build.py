"""ONNX -> a cpu engine, with OpenVINO."""

import io
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import onnx

from mqa_deploy.build.checks import latencies, require_match
from mqa_deploy.build.options import TensorRTOptions, refuse_tensorrt_options
from mqa_deploy.build.precision.int8.scheme import Scheme
from mqa_deploy.build.precision.int8.search import Calibration, quantise_with_gate
from mqa_deploy.build.report import Built
from mqa_deploy.build.request import Request
from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.core.manifest import Manifest
from mqa_deploy.core.onnx_files import copy_of, save_onnx, write_manifest
from mqa_deploy.core.progress import Progress
from mqa_deploy.runtime.backends import Backend, DeviceOptions
from mqa_deploy.targets.cpu.engine_file import CpuEngine, CpuRecord
from mqa_deploy.targets.cpu.run import OPENVINO_RELEASE, OpenVinoBackend, has_bf16, int8_saturates, ov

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
    request.progress("Converting for OpenVINO")
    if uses_bf16:
        in_float = to_cpu_engine(graph, replace(manifest, precision="bf16"), CpuRecord("bf16"))
    else:
        in_float = to_cpu_engine(graph, manifest, CpuRecord("f32"))

    if request.calibration:
        graph, engine = _quantise(graph, in_float, request.calibration, request.progress)
        error = None
    else:
        request.progress("Comparing the engine with the ONNX")
        engine, precision = in_float, in_float.manifest.precision
        error = require_match(
            _on_trial(engine).infer, request.model, request.manifest, precision, f"The {precision} engine"
        )

    request.progress("Timing the engine")
    # Through the compile cache, so that an app's first start on this machine is already a quick one.
    latency = latencies({one.manifest.precision: OpenVinoBackend(one, DeviceOptions()) for one in (in_float, engine)})
    if request.save_onnx:
        write_manifest(graph, replace(request.manifest, precision="int8" if request.calibration else "fp32"))
        save_onnx(graph, request.save_onnx)
    engine.save(request.output)
    return Built(request.output, engine.manifest, True, error, latency, [BF16_NOTE] if uses_bf16 else [])


def to_cpu_engine(model: onnx.ModelProto, manifest: Manifest, record: CpuRecord) -> CpuEngine:
    """The weights stay in fp32 and the shapes variable: the runtime compiles for its own CPU and canvases."""
    library = f"OpenVINO {OPENVINO_RELEASE}"
    manifest = manifest.with_build(target="cpu", library=library, engine=asdict(record))
    with tempfile.TemporaryDirectory() as folder:
        xml = Path(folder, "model.xml")
        ov.save_model(_convert(model), xml, compress_to_fp16=False)
        return CpuEngine(manifest, xml.read_bytes(), xml.with_suffix(".bin").read_bytes())


def scheme_for_this_cpu() -> Scheme:
    """On x86 without VNNI, products of 8-bit weights would saturate."""
    return replace(SCHEME, weight_bits=7) if int8_saturates() else SCHEME


def _quantise(
    graph: onnx.ModelProto, in_float: CpuEngine, calibration: Calibration, progress: Progress
) -> tuple[onnx.ModelProto, CpuEngine]:
    scheme = scheme_for_this_cpu()
    manifest = replace(in_float.manifest, precision="int8")
    record = replace(in_float.record, weight_bits=scheme.weight_bits)

    def open_candidate(candidate: onnx.ModelProto) -> Backend:
        return _on_trial(to_cpu_engine(candidate, manifest, record))

    quantised = quantise_with_gate(graph, manifest, calibration, scheme, open_candidate, progress)
    return quantised.model, to_cpu_engine(quantised.model, manifest.with_build(int8=quantised.record), record)


def _convert(model: onnx.ModelProto) -> Any:
    """Unlike `read_model`, OpenVINO's converter fuses SiLU into one operation, which quantised convolutions need.

    It also fuses attention, and then drops the reshapes around it where their outer shapes agree, as a window's do.
    That is a different function. It leaves alone an attention whose weights are an output, so they are outputs while
    it runs. The CPU compiler later makes one kernel of the attention all the same.
    """
    exposed = copy_of(model)
    weights = [node.output[0] for node in model.graph.node if node.op_type == "Softmax"]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in weights)
    try:
        converted = ov.convert_model(io.BytesIO(exposed.SerializeToString()))
    except Exception as error:  # OpenVINO's front end raises several unrelated types
        raise DeployError(f"OpenVINO could not read the graph: {brief(error)}") from error
    for result in converted.get_results()[len(model.graph.output) :]:
        converted.remove_result(result)
    return converted


def _on_trial(engine: CpuEngine) -> Backend:
    return OpenVinoBackend(engine, DeviceOptions(), on_trial=True)
