"""ONNX -> OpenVINO's own format."""

import io
import tempfile
from pathlib import Path
from typing import Any

import onnx

from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.core.onnx_files import copy_of
from mqa_deploy.targets.cpu.openvino_backend import ov


def to_openvino(model: onnx.ModelProto) -> tuple[bytes, bytes]:
    """The XML and the weights. These stay in fp32 and the shapes variable: the runtime compiles for its own CPU."""
    with tempfile.TemporaryDirectory() as folder:
        xml = Path(folder, "model.xml")
        ov.save_model(_convert(model), xml, compress_to_fp16=False)
        return xml.read_bytes(), xml.with_suffix(".bin").read_bytes()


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
