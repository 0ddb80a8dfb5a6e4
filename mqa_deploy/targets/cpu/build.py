"""ONNX -> a cpu engine, with OpenVINO."""

import io
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from mqa_deploy.build.checks import compare, int8_record, latencies
from mqa_deploy.build.precision.int8.quantiser import Scheme
from mqa_deploy.build.report import Built
from mqa_deploy.build.request import Request
from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.core.manifest import Manifest
from mqa_deploy.core.onnx_files import copy_of, save_onnx, write_manifest
from mqa_deploy.runtime.artefacts import CpuEngine
from mqa_deploy.runtime.backends import Backend, DeviceOptions
from mqa_deploy.targets.cpu.run import OpenVinoBackend, has_bf16, int8_saturates, ov


def best_float_type() -> str:
    return "bf16" if has_bf16(ov.Core()) else "f32"


def to_cpu_engine(model: onnx.ModelProto, manifest: Manifest, float_type: str) -> CpuEngine:
    """The weights stay in fp32 and the shapes variable: the runtime compiles for its own CPU and canvases."""
    converted = _convert(model)
    with tempfile.TemporaryDirectory() as folder:
        xml = Path(folder, "model.xml")
        ov.save_model(converted, xml, compress_to_fp16=False)
        library = f"OpenVINO {ov.__version__.partition('-')[0]}"
        build = {**manifest.build, "target": "cpu", "library": library, "float_type": float_type}
        return CpuEngine(replace(manifest, build=build), xml.read_bytes(), xml.with_suffix(".bin").read_bytes())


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


def build_for_cpu(request: Request) -> Built:
    if request.precision == "fp16":
        raise DeployError("A cpu engine has no FP16. Leave out --fp16 for bf16 where the CPU has it, or use --fp32.")
    if request.manifest.precision != "fp32":
        raise DeployError(f"This ONNX is already {request.manifest.precision}, for TensorRT. Use the FP32 export.")
    float_type = "f32" if request.precision == "fp32" else best_float_type()
    float_name = "fp32" if float_type == "f32" else float_type
    model, manifest = request.optimised_for("cpu")
    graph = model
    request.progress("Converting for OpenVINO")
    engine = in_float = to_cpu_engine(model, replace(manifest, precision=float_name), float_type)
    built = Built(request.output, engine.manifest, was_run=True)
    if request.dataset is None:
        request.progress("Comparing the engine with the ONNX")
        built.error = compare(
            _open(engine).infer, request.model, request.manifest, float_name, f"The {float_name} engine"
        )
    else:
        scheme = Scheme(symmetric=False, seven_bit_weights=int8_saturates())
        manifest = replace(manifest, precision="int8")

        def open_candidate(candidate: onnx.ModelProto) -> Backend:
            return _open(to_cpu_engine(candidate, manifest, float_type))

        quantised = request.quantised(model, scheme, open_candidate)
        build = {**manifest.build, "int8": int8_record(quantised), "weight_bits": 7 if scheme.seven_bit_weights else 8}
        graph = quantised.model
        engine = to_cpu_engine(graph, replace(manifest, build=build), float_type)
    request.progress("Timing the engine")
    # Through the compile cache, so that an app's first start on this machine is already a quick one.
    built.latency_ms = latencies(
        {one.manifest.precision: OpenVinoBackend(one, DeviceOptions()) for one in (in_float, engine)}
    )
    if request.save_onnx:
        write_manifest(graph, replace(request.manifest, precision="int8" if request.dataset else "fp32"))
        save_onnx(graph, request.save_onnx)
    engine.save(request.output)
    return replace(built, manifest=engine.manifest)


def _open(engine: CpuEngine) -> Backend:
    return OpenVinoBackend(engine, DeviceOptions(), on_trial=True)
