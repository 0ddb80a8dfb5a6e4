"""Nodes that become a kernel of their own: convolutions, linear layers, pooling and normalisation."""

import numpy as np
import onnx_ir as ir

from mqa_deploy.build.precision.int8.structure import is_plain_conv
from mqa_deploy.build.precision.int8.weights import weights_of
from mqa_deploy.graph_opt.analysis.dims import Dim
from mqa_deploy.graph_opt.nodes import Declined, attribute, constant, operand, optional
from mqa_deploy.targets.cpu.compiler.lowering.assembler import Assembler
from mqa_deploy.targets.cpu.compiler.lowering.formats import IntegerWeights
from mqa_deploy.targets.cpu.compiler.lowering.maps import Map, Tensor
from mqa_deploy.targets.cpu.compiler.lowering.state import Lowering, channel_count
from mqa_deploy.targets.cpu.compiler.program import (
    FLOATS,
    LARGEST_WIDE,
    MAX_PARTS,
    MAX_WINDOW,
    ONE_PIXEL,
    Conv,
    Format,
    Normalise,
    PerChannel,
    Window,
)

MAX_GROUPS = 16
# If an output's weights add up to no more than this in magnitude, no wide input can overflow its 32-bit sum.
WIDE_WEIGHT_BUDGET = (2**31 - 1) // LARGEST_WIDE


def lower_conv(lowering: Lowering, node: ir.Node) -> None:
    if not is_plain_conv(node):
        raise Declined("its weights are computed")
    weight, bias = weights_of(node)
    window, groups = _window(node, weight.shape[2:]), attribute(node, "group", 1)
    is_depthwise = groups == len(weight) and weight.shape[1] == 1
    if groups > MAX_GROUPS and not is_depthwise:
        raise Declined("it has too many groups")
    _, _, height, width = lowering.editor.shape(node.outputs[0])
    source = lowering.feature_map(operand(node))
    if is_depthwise:
        result = _per_channel(lowering.assembler, source, (height, width), window, weight[:, 0], bias)
    else:
        integers = lowering.formats.weights.get(operand(node, 1))
        inputs, outputs = weight.shape[1], len(weight) // groups
        results = []
        for group in range(groups):
            part = source.cut(slice(group * inputs, (group + 1) * inputs))
            own = slice(group * outputs, (group + 1) * outputs)
            own_integers = integers and IntegerWeights(integers.integers[own], integers.scale[own])
            results.append(
                _conv(lowering.assembler, part, (height, width), window, weight[own], bias[own], own_integers)
            )
        result = Map.joined(results)
    lowering.record(node.outputs[0], Tensor.channels_first(result, is_private=True))


def lower_linear(lowering: Lowering, node: ir.Node) -> None:
    tensor, matrix = lowering.tensor(operand(node), [node]), constant(node.inputs[1])
    if matrix is None or matrix.ndim != 2 or not tensor.is_channels_last:
        raise Declined("it is not a linear layer on each pixel's channels")
    if attribute(node, "transA", 0) or attribute(node, "alpha", 1.0) != 1 or attribute(node, "beta", 1.0) != 1:
        raise Declined("it transposes its input, or scales")
    weight = (matrix if attribute(node, "transB", 0) else matrix.T)[:, :, None, None]
    bias = np.zeros(1) if optional(node, 2) is None else constant(node.inputs[2])
    if bias is None or bias.ndim != 1:
        raise Declined("its bias varies from pixel to pixel")
    result = _conv(lowering.assembler, tensor.map, (tensor.map.height, tensor.map.width), ONE_PIXEL, weight, bias, None)
    shape = lowering.editor.shape(node.outputs[0])
    lowering.record(node.outputs[0], Tensor.channels_last(result, shape, is_private=True))


def lower_max_pool(lowering: Lowering, node: ir.Node) -> None:
    window = _window(node, attribute(node, "kernel_shape"))
    if len(node.outputs) > 1 or window.dilation != (1, 1):
        raise Declined("it is dilated, or returns indices")
    _, _, height, width = lowering.editor.shape(node.outputs[0])
    result = _per_channel(lowering.assembler, lowering.feature_map(operand(node)), (height, width), window)
    lowering.record(node.outputs[0], Tensor.channels_first(result, is_private=True))


def lower_layer_norm(lowering: Lowering, node: ir.Node) -> None:
    tensor, assembler = lowering.tensor(operand(node), [node]), lowering.assembler
    shape, map = tensor.view.shape, tensor.map
    scale = constant(node.inputs[1])
    bias = np.zeros(1) if optional(node, 2) is None else constant(node.inputs[2])
    is_over_channels = tensor.is_channels_last and attribute(node, "axis", -1) % len(shape) == len(shape) - 1
    if not is_over_channels or len(node.outputs) > 1 or scale is None or bias is None or scale.ndim + bias.ndim != 2:
        raise Declined("it does not normalise each pixel's channels")
    origin = assembler.kernel(
        Normalise,
        map.height,
        map.width,
        map.channels,
        source=assembler.gathered(map).stored[FLOATS],
        epsilon=attribute(node, "epsilon", 1e-5),
        finish=[assembler.affine(map.channels, scale, bias)],
    )
    lowering.record(node.outputs[0], Tensor.channels_last(Map.of(origin), shape, is_private=True))


def _window(node: ir.Node, size: tuple[int, ...]) -> Window:
    stride, dilation = attribute(node, "strides", [1, 1]), attribute(node, "dilations", [1, 1])
    if len(size) != 2 or attribute(node, "auto_pad", "NOTSET") != "NOTSET":
        raise Declined("its window is not a plain two-dimensional one")
    if max(*size, *stride, *dilation) > MAX_WINDOW:
        raise Declined("its window is too large")
    top, left, _, _ = attribute(node, "pads", [0] * 4)
    return Window((size[0], size[1]), tuple(stride), tuple(dilation), (top, left))


def _conv(
    assembler: Assembler,
    source: Map,
    sides: tuple[Dim, Dim],
    window: Window,
    weight: np.ndarray,
    bias: np.ndarray,
    integers: IntegerWeights | None,
) -> Map:
    if len(source.parts) > MAX_PARTS:
        source = Map.of(assembler.gathered(source))
    formats, stored, scale = _choose_arithmetic(source, weight, integers)
    origin = assembler.kernel(
        Conv,
        *sides,
        channel_count(len(weight)),
        sources=[assembler.read(part, format) for part, format in zip(source.parts, formats, strict=True)],
        window=window,
        weights=assembler.array(stored.transpose(0, 2, 3, 1), stored.dtype.name),
        finish=[assembler.affine(len(weight), scale, bias)],
    )
    return Map.of(origin)


def _choose_arithmetic(
    source: Map, weight: np.ndarray, integers: IntegerWeights | None
) -> tuple[list[Format], np.ndarray, np.ndarray]:
    """The narrowest that the graph allows: each part's format, the weights to store, and the scale of the sums."""
    formats = [part.format or FLOATS for part in source.parts]
    dtypes = {format.dtype for format in formats}
    if integers and dtypes == {"uint8"} and len(set(formats)) == 1:
        return formats, integers.integers, integers.scale * formats[0].scale
    if dtypes == {"int16"}:
        input_scales = np.repeat([format.scale for format in formats], [part.channels for part in source.parts])
        return formats, *_as_int16(weight * input_scales[:, None, None])
    return [FLOATS] * len(formats), weight.astype(np.float32), np.ones(1)


def _as_int16(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    magnitudes = np.abs(weight).reshape(len(weight), -1)
    # Rounding can add half a step to each weight.
    budget = max(WIDE_WEIGHT_BUDGET - magnitudes.shape[1] / 2, WIDE_WEIGHT_BUDGET / 2)
    scale = np.maximum(magnitudes.sum(axis=1) / budget, magnitudes.max(axis=1) / np.iinfo(np.int16).max)
    scale = np.maximum(scale, 1e-30)
    return np.rint(weight / scale[:, None, None, None]).astype(np.int16), scale


def _per_channel(
    assembler: Assembler,
    source: Map,
    sides: tuple[Dim, Dim],
    window: Window,
    weight: np.ndarray | None = None,
    bias: np.ndarray | None = None,
) -> Map:
    """With no weights, it takes the maximum, and the result keeps the source's format."""
    results = []
    for channels, one in source.each_part():
        view, format = assembler.read_any(one.parts[0])
        origin = assembler.kernel(
            PerChannel,
            *sides,
            one.channels,
            source=view,
            window=window,
            weights=None if weight is None else assembler.array(weight[channels].transpose(1, 2, 0)),
            finish=[assembler.affine(one.channels, format.scale, 0 if bias is None else bias[channels])],
        )
        results.append(Map.of(origin, one.parts[0].format if weight is None else None))
    return Map.joined(results)
