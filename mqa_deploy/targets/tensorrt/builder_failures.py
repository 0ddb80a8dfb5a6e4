"""Turning TensorRT's refusal of a graph into a message that names the layer and a way forward."""

import re
from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import onnx
import onnx.utils

from mqa_deploy.checking.tensors import layer_of
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.progress import Progress
from mqa_deploy.targets.tensorrt.library import summary


class Refusal(NamedTuple):
    messages: list[str]


def explain_refusal(
    title: str,
    refusal: Refusal,
    model: onnx.ModelProto,
    precision: str,
    builds: Callable[[onnx.ModelProto], bool],
    progress: Progress,
) -> DeployError:
    """`builds` says whether TensorRT accepts a part of `model`."""
    layer = _layer_named_in(refusal.messages, model) or _first_layer_that_fails(model, builds, progress)
    if layer is None:
        finding = "even its first layer alone fails, so the cause is not in the model"
        advice = "Free some GPU memory or raise --workspace, and check the set-up with: mqa-deploy doctor --test"
    else:
        finding = f"it fails at the layer {layer}"
        advice = f"Try one of these: {'; '.join(_ways_forward(model, precision))}."
    return DeployError(
        f"{title} could not build the engine: {finding}. {advice}\nTensorRT said: {summary(refusal.messages)}"
    )


def _layer_named_in(messages: list[str], model: onnx.ModelProto) -> str | None:
    """None unless they point to one layer or two neighbours: TensorRT often names both ends of a long stretch."""
    words = set(re.findall(r"[\w/:-]+(?:\.[\w/:-]+)*", " ".join(messages)))
    named = [node for node in model.graph.node if node.name in words or words.intersection(node.output)]
    layers = list(dict.fromkeys(layer_of(node.name) for node in model.graph.node if node.op_type == "Conv"))
    places = [layers.index(layer) for node in named if (layer := layer_of(node.name)) in layers]
    if not named or (places and max(places) - min(places) > 1):
        return None
    return " or ".join(dict.fromkeys(f"{layer_of(node.name)} ({node.op_type})" for node in named[:2]))


def _first_layer_that_fails(
    model: onnx.ModelProto, builds: Callable[[onnx.ModelProto], bool], progress: Progress
) -> str | None:
    """Bisects by building the graph up to the end of a layer. None if even the first layer fails."""
    typed = onnx.shape_inference.infer_shapes(model)
    float_types = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
    floats = {value.name for value in typed.graph.value_info if value.type.tensor_type.elem_type in float_types}
    nodes = [node for node in model.graph.node if node.output[0] in floats]
    in_layers = [node for node in nodes if layer_of(node.name) != node.name] or nodes
    ends = {layer_of(node.name): node.output[0] for node in in_layers}
    layers, extractor = list(ends), onnx.utils.Extractor(typed)

    def fails_by(layer: str) -> bool:
        progress(f"The build failed. Looking for the cause: building up to {layer}")
        return not builds(extractor.extract_model([model.graph.input[0].name], [ends[layer]]))

    index = bisect_left(layers, True, key=fails_by)
    return None if index == 0 else layers[min(index, len(layers) - 1)]


def _ways_forward(model: onnx.ModelProto, precision: str) -> list[str]:
    ways = []
    if any(dim.dim_param for dim in model.graph.input[0].type.tensor_type.shape.dim):
        ways.append("export again for one input shape, with --imgsz HxW and --batch 1")
    if precision != "fp32":
        ways.append("build with --fp16" if precision == "int8" else "build with --fp32")
    return [*ways, "export and build with --no-optimize", "build with --target cpu"]
