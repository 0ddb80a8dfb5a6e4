"""A calibrated graph, from which Q/DQ graphs are made with ONNX Runtime's quantiser."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
from onnxruntime.quantization import QuantType
from onnxruntime.quantization.qdq_quantizer import QDQQuantizer
from onnxruntime.quantization.quant_utils import compute_scale_zp

from mqa_deploy.engine.int8.equalise import equalise, set_weights, weights_of
from mqa_deploy.engine.int8.placement import Grid, place_pairs
from mqa_deploy.engine.int8.rounding import round_weights
from mqa_deploy.engine.int8.statistics import gather
from mqa_deploy.engine.int8.structure import Site, find_sites
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.nodes import operand
from mqa_deploy.onnx_files import metadata_of


@dataclass(frozen=True)
class Scheme:
    """TensorRT takes only signed activations with a zero point of 0. CPUs take unsigned ones with any."""

    symmetric: bool
    seven_bit_weights: bool = False
    """For x86 CPUs without VNNI, whose 8-bit products saturate."""


class Quantiser:
    def __init__(self, model: onnx.ModelProto, scheme: Scheme, pictures: Iterable[np.ndarray]) -> None:
        self._scheme = scheme
        editor = Editor(ir.from_proto(model))
        # For TensorRT two kinds stay in float: the first convolution, as signed 8 bits cannot hold pixels exactly,
        # and depthwise ones, whose INT8 kernels pad every channel to four.
        sites = find_sites(editor, grouped_convs=not scheme.symmetric)
        self.sites = [site for site in sites if not (site.is_picture and scheme.symmetric)]
        statistics = gather(ir.to_proto(editor.model), editor, self.sites, pictures)
        gains = equalise(editor, self.sites, statistics)
        self._amplified = {name for name, gain in gains.items() if (gain != 1).any()}
        self._ranges: dict[Site, tuple[float, float]] = {}
        for site in self.sites:
            seen = [(statistics.ranges[name], gains.get(name, 1)) for name in site.tensors]
            low, high = (
                min((one.low * gain).min() for one, gain in seen),
                max((one.high * gain).max() for one, gain in seen),
            )
            self._ranges[site] = (0, 255) if site.is_picture else (low, max(high, 1e-6))
        self._rounded = {}
        for node in editor.graph:
            if moments := statistics.patches.get(node.name or ""):
                channels = len(statistics.ranges[moments.tensor].low)
                gain = gains.get(operand(node).name or "", np.ones(channels))
                levels = 64 if scheme.seven_bit_weights else 127
                self._rounded[node.name] = round_weights(*weights_of(node), moments, gain, levels)
        self.float_model = ir.to_proto(editor.finish())
        """The input's function, with equalised channels."""

    def quantise(self, sites: list[Site]) -> onnx.ModelProto:
        """Q/DQ pairs on the given sites' tensors, and INT8 weights for their convolutions. Biases stay in float."""
        editor = Editor(ir.from_proto(self.float_model))
        convs = {name: self._grid(site).shift for site in sites for name in site.convs}
        for node in editor.graph:
            if node.name in convs:
                weight, bias = self._rounded[node.name]
                set_weights(editor, node, weight, bias + convs[node.name] * weight.sum(axis=(1, 2, 3)))
        for site in sites:
            place_pairs(editor, site, self._grid(site), self._scheme.symmetric)
        for name, value in ir.convenience.create_value_mapping(editor.graph).items():
            if name in self._amplified:  # its numbers are no longer those of the FP32 graph's tensor
                value.name = f"{name}:equalised"
        editor.graph.sort()
        weights = [operand(node, 1).name for node in editor.graph if node.name in convs]
        result = _quantise_weights(ir.to_proto(editor.finish(deduplicate=False)), weights, self._scheme)
        result.producer_name = self.float_model.producer_name
        onnx.helper.set_model_props(result, metadata_of(self.float_model))
        return result

    def with_noise_at(self, site: Site) -> onnx.ModelProto:
        """The float graph with one site's tensors rounded: a quick stand-in for quantising that site alone."""
        editor = Editor(ir.from_proto(self.float_model))
        scale, zero, shift = self._grid(site)
        same_grid = Grid(scale, np.array(-round(shift / float(scale)), np.int8)) if shift else Grid(scale, zero)
        place_pairs(editor, site, same_grid, for_tensorrt=False)
        editor.graph.sort()
        return ir.to_proto(editor.model)

    def _grid(self, site: Site) -> Grid:
        """Activations are almost all positive, so a signed grid would waste half its levels. Where no reader pads
        the tensor, it is centred first."""
        (low, high), symmetric = self._ranges[site], self._scheme.symmetric
        shift = (low + high) / 2 if symmetric and not site.is_zero_padded else 0.0
        limits = np.array((-127, 127), np.int8) if symmetric else np.array((0, 255), np.uint8)
        bounds = np.array((low - shift, high - shift), np.float32)
        zero, scale = compute_scale_zp(*map(np.array, (*bounds, *limits)), symmetric)
        if shift:  # a whole number of steps, so that 0, where most activations lie, stays on the grid
            shift = round(shift / float(scale)) * float(scale)
        return Grid(scale, zero, shift)


def _quantise_weights(model: onnx.ModelProto, weights: list[str | None], scheme: Scheme) -> onnx.ModelProto:
    quantiser = QDQQuantizer(
        model,
        per_channel=True,
        reduce_range=scheme.seven_bit_weights,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QInt8,
        tensors_range=None,
        nodes_to_quantize=[""],  # none: the activations' pairs are in place
        nodes_to_exclude=[],
        op_types_to_quantize=["Conv"],
        extra_options={"WeightSymmetric": True},
    )
    with _quiet():
        for name in weights:
            quantiser.quantize_weight_tensor_per_channel(name, axis=0)
        result = ir.from_proto(quantiser.quantize_model())
    result.graph.sort()
    return ir.to_proto(result)


@contextmanager
def _quiet() -> Iterator[None]:
    """The quantiser logs to the root logger, and would give it a handler if it had none."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)
