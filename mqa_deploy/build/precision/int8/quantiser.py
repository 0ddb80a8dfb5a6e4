"""A calibrated graph, from which Q/DQ graphs are made."""

from collections.abc import Callable, Iterable

import numpy as np
import onnx
import onnx_ir as ir

from mqa_deploy.build.precision.int8.equalise import equalise
from mqa_deploy.build.precision.int8.narrow_images import widen_if_narrow
from mqa_deploy.build.precision.int8.qdq import Grid, place_pairs
from mqa_deploy.build.precision.int8.rounding import RoundedWeights, round_weights
from mqa_deploy.build.precision.int8.scheme import Scheme
from mqa_deploy.build.precision.int8.statistics import Statistics
from mqa_deploy.build.precision.int8.structure import Site, find_sites
from mqa_deploy.build.precision.int8.weights import set_weights, weights_of
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.nodes import operand


class Quantiser:
    def __init__(
        self,
        model: onnx.ModelProto,
        scheme: Scheme,
        images: Iterable[np.ndarray],
        made_up: Callable[[], Iterable[np.ndarray]] = tuple,
    ) -> None:
        """`made_up` gives images that widen what the user's own `images` show, if those are narrow."""
        self._scheme = scheme
        editor = Editor(ir.from_proto(model))
        sites = find_sites(editor, scheme.quantises_grouped_convs)
        self.sites = [site for site in sites if scheme.quantises_image or not site.is_image]
        statistics = Statistics(editor, self.sites)
        statistics.observe(images)
        self.had_narrow_images = widen_if_narrow(statistics, made_up, editor.graph)
        gains = equalise(editor, self.sites, statistics)
        self._amplified = {name for name, gain in gains.items() if (gain != 1).any()}
        self._ranges = {site: _range_of(site, statistics, gains) for site in self.sites}
        self._rounded = _round_all_weights(editor.graph, statistics, gains, scheme.weight_bits)
        self.float_model = ir.to_proto(editor.finish())
        """The input's function, with equalised channels."""

    def quantise(self, sites: list[Site]) -> onnx.ModelProto:
        """Q/DQ pairs on the given sites' tensors, and INT8 weights for their convolutions. Biases stay in float."""
        editor = Editor(ir.from_proto(self.float_model))
        input_shifts = {name: self._grid(site).shift for site in sites for name in site.convs}
        for node in list(editor.graph):
            if node.name in input_shifts:
                rounded = self._rounded[node.name]
                weight = rounded.values
                set_weights(editor, node, weight, rounded.bias + input_shifts[node.name] * weight.sum(axis=(1, 2, 3)))
                node.replace_input_with(1, _as_int8(editor, rounded))
        for site in sites:
            place_pairs(editor, site, self._grid(site), self._scheme.carries_integers)
        for name, value in ir.convenience.create_value_mapping(editor.graph).items():
            value.name = self._final_name(name)
        editor.graph.sort()
        return ir.to_proto(editor.finish(deduplicate=False))

    def float_peaks(self, sites: list[Site]) -> dict[str, float]:
        """For the tensors that `quantise(sites)` leaves in float: the largest magnitude that calibration saw."""
        others = [site for site in self.sites if site not in sites]
        return {
            self._final_name(name): float(np.abs(self._ranges[site]).max()) for site in others for name in site.tensors
        }

    def _final_name(self, name: str) -> str:
        """An amplified tensor's numbers are no longer those of the FP32 graph's tensor."""
        return f"{name}:equalised" if name in self._amplified else name

    def with_noise_at(self, site: Site) -> onnx.ModelProto:
        """The float graph with one site's tensors rounded: a quick stand-in for quantising that site alone."""
        editor = Editor(ir.from_proto(self.float_model))
        if self._scheme.weight_bits < 8:  # then the weights add nearly as much noise as the tensors do
            for node in [node for node in editor.graph if node.name in site.convs]:
                rounded = self._rounded[node.name or ""]
                set_weights(editor, node, rounded.values, rounded.bias)
        scale, zero, shift = self._grid(site)
        same_grid = Grid(scale, np.array(-round(shift / float(scale)), np.int8)) if shift else Grid(scale, zero)
        place_pairs(editor, site, same_grid, carries_integers=True)
        editor.graph.sort()
        return ir.to_proto(editor.model)

    def _grid(self, site: Site) -> Grid:
        low, high = self._ranges[site]
        if self._scheme.signed_activations:
            return _signed_grid(low, high, may_centre=not site.is_zero_padded)
        return _unsigned_grid(low, high)


def _range_of(site: Site, statistics: Statistics, gains: dict[str, np.ndarray]) -> tuple[float, float]:
    """The lowest and highest value of the site's tensors, once they are equalised."""
    if site.is_image:
        return 0, 255
    low = min((statistics.ranges[name].low * gains.get(name, 1)).min(initial=0) for name in site.tensors)
    high = max((statistics.ranges[name].high * gains.get(name, 1)).max(initial=0) for name in site.tensors)
    return low, max(high, 1e-6)


def _round_all_weights(
    graph: ir.Graph, statistics: Statistics, gains: dict[str, np.ndarray], bits: int
) -> dict[str, RoundedWeights]:
    """By each convolution's name."""
    rounded = {}
    for node in graph:
        if node.name and (moments := statistics.patches.get(node.name)):
            channels = len(statistics.ranges[moments.tensor].low)
            gain = gains.get(operand(node).name or "", np.ones(channels))
            rounded[node.name] = round_weights(*weights_of(node), moments, gain, bits)
    return rounded


def _unsigned_grid(low: float, high: float) -> Grid:
    low = min(low, 0)
    scale = np.array((high - low) / 255, np.float32)
    return Grid(scale, np.array(round(-low / float(scale)), np.uint8))


def _signed_grid(low: float, high: float, may_centre: bool) -> Grid:
    """Activations are almost all positive, so unless they are centred first, half of the levels go unused."""
    centre = (low + high) / 2 if may_centre else 0.0
    scale = np.array(max(centre - low, high - centre) / 127, np.float32)
    # A whole number of steps, so that 0, where most activations lie, stays on the grid.
    return Grid(scale, np.array(0, np.int8), round(centre / float(scale)) * float(scale))


def _as_int8(editor: Editor, weights: RoundedWeights) -> ir.Value:
    zero_points = editor.const(np.zeros(len(weights.scale)), np.int8)
    return editor.op(
        "DequantizeLinear", editor.const(weights.integers), editor.const(weights.scale), zero_points, axis=0
    )
