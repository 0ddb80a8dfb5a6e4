"""Each pass fires, and declines a near miss.

`run_pass` checks every result against PyTorch, and that no `match` changes the graph.
"""

from pkgutil import iter_modules
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn import Conv2d

from mqa_deploy.graph_opt import passes
from mqa_deploy.graph_opt.common_passes import NORMALISE
from mqa_deploy.graph_opt.editor import Pass
from mqa_deploy.graph_opt.passes import (
    concat_pools,
    conv_before_upsample,
    einsum,
    flat_cast,
    fold_constants,
    fold_scale,
    fold_views,
    input_scaling,
    keep_convolutions,
    lower_attention,
    merge_projections,
    pair_head_convs,
    residual_into_conv,
    shape_arithmetic,
    share_partition,
    slice_into_conv,
    split_projection,
    stack_views,
    token_layers,
    transpose_before_concat,
    widen_depthwise,
)
from tests.support.graphs import Net, ops, reasons, run_pass
from tests.support.spellings import MultiQuery, Swin, between_convs, cut, join

MAP = (1, 8, 6, 10)
WIDE_MAP = (1, 32, 9, 14)
LOWERED = (*NORMALISE, lower_attention.PASS)
FOLDED = (*LOWERED, fold_scale.PASS, fold_views.PASS)


def convs(function, **sizes):
    return Net(function, **{name: Conv2d(*size, padding=size[2] // 2) for name, size in sizes.items()})


def c3k2(residual_is_output=False):
    def forward(n, x):
        a, b = F.silu(n.first(x)).chunk(2, 1)
        total = b + F.silu(n.inner(b))
        out = n.last(torch.cat([a, b, total], 1))
        return (out, total) if residual_is_output else out

    return convs(forward, first=(8, 8, 1), inner=(4, 4, 3), last=(12, 8, 1))


def upsampled(mode="nearest", kernel=1):
    def forward(n, x):
        return n.conv(torch.cat([x, F.interpolate(F.max_pool2d(x, 2), scale_factor=2, mode=mode)], 1))

    return convs(forward, conv=(16, 4, kernel))


def head(first=4, second=20, width=(8, 20)):
    def forward(n, x):
        maps = n.a(F.silu(n.pre_a(x))), n.b(F.silu(n.pre_b(x)))
        return tuple(torch.cat([m.flatten(2), m.new_ones(1, m.shape[1], 3)], 2) for m in maps)

    return convs(
        forward, pre_a=(8, width[0], 3), pre_b=(8, width[1], 3), a=(width[0], first, 1), b=(width[1], second, 1)
    )


def levels(share=False):
    def forward(n, x):
        joined = torch.cat([n.a(x).flatten(2), n.b(F.max_pool2d(x, 2)).flatten(2)], 2)
        return (joined.transpose(1, 2), joined + 1) if share else joined.transpose(1, 2)

    return convs(forward, a=(8, 4, 1), b=(8, 4, 1))


def pools(axis):
    return Net(lambda _, x: torch.cat([x, F.max_pool2d(x, 3, 1, 1), F.max_pool2d(x, 5, 1, 2)], axis))


def siblings(extra):
    def forward(n, x):
        a, b = F.silu(n.a(x)), F.silu(n.b(x))
        return torch.cat([a, b, *([b + x[:, :4]] if extra else [])], 1)

    return convs(forward, a=(8, 4, 1), b=(8, 4, 1))


def with_depthwise(**geometry):
    net = convs(lambda n, x: torch.cat([n.a(x), n.dw(n.b(x))], 1), a=(8, 4, 1), b=(8, 4, 1))
    net.dw = Conv2d(4, 4, 3, groups=4, **geometry)
    return net


def attention_on(x, keys=None):
    tokens = x.flatten(2).transpose(1, 2)
    keys = tokens if keys is None else keys.flatten(2).transpose(1, 2)
    return (tokens @ keys.transpose(1, 2)).softmax(-1), keys


def pooled_keys(n, x):
    weights, keys = attention_on(n.q(x), n.kv(F.max_pool2d(x, 2)))
    return weights @ keys


def weights_returned(_, x):
    weights, keys = attention_on(x)
    return weights @ keys, weights


def mixed_channels(n, x):
    return n.linear(x.transpose(1, 2).reshape(1, 6, 80)).reshape(1, 6, 4, 20).transpose(1, 2)


class Case(NamedTuple):
    step: Pass
    passes_before: tuple
    shape: tuple
    fires_on: nn.Module
    operators_after: dict
    near_miss: nn.Module
    reason: str
    near_miss_shape: tuple | None = None


CASES = {
    "einsum": Case(
        einsum.PASS, (), MAP,
        Net(lambda _, x: torch.einsum("bcij,bckj->bcik", x, x.exp())), {"Einsum": 0, "MatMul": 1},
        Net(lambda _, x: torch.einsum("bcij,bcij->bci", x, x.exp())), "not a matrix product",
    ),
    "input_scaling": Case(
        input_scaling.PASS, (), (1, 3, 6, 6),
        convs(lambda n, x: n.conv(x.index_select(1, torch.tensor([1, 2, 0])) / 255), conv=(3, 4, 3)),
        {"Div": 0, "Gather": 0},
        convs(lambda n, x: (n.conv(y := x / 255), y.exp()), conv=(3, 4, 3)), "needed elsewhere",
    ),
    "fold_views": Case(
        fold_views.PASS, NORMALISE, (1, 8, 6, 10),
        Net(lambda _, x: join(cut(F.pad(x, (0, 2, 0, 2)), (4, 4), "nchw"), (4, 4), 8, 12, "nchw")[..., :6, :10].exp()),
        {"Transpose": 0, "Reshape": 0, "Pad": 0, "Slice": 0},
        Net(lambda _, x: x.transpose(2, 3).reshape(1, 8, 4, 15).exp()), "cuts across a transposition",
    ),
    "stack_views": Case(
        stack_views.PASS, NORMALISE[:2], MAP,
        Net(lambda _, x: x.unfold(3, 5, 5).exp()), {"Concat": 0, "Slice": 0},
        Net(lambda _, x: x.unfold(3, 4, 3).exp()), "do not tile",
    ),
    "lower_attention": Case(
        lower_attention.PASS, NORMALISE, WIDE_MAP,
        MultiQuery(attention="expanded"), {"Expand": 0, "Softmax": 1},
        Net(weights_returned), "also used elsewhere",
    ),
    "fold_scale": Case(
        fold_scale.PASS, NORMALISE, MAP,
        convs(lambda n, x: ((y := n.conv(x))[:, :4].flatten(2) * 0.3, y[:, 4:].exp()), conv=(8, 8, 1)), {"Mul": 0},
        convs(lambda n, x: ((y := n.conv(x))[:, :4].flatten(2) * 0.3, y[:, 3:].exp()), conv=(8, 8, 1)), "used unscaled",
    ),
    "token_layers": Case(
        token_layers.PASS, LOWERED, WIDE_MAP,
        between_convs(Swin()), {"Conv": 4, "MatMul": 2},
        Net(mixed_channels, linear=nn.Linear(80, 80)), "mix the channels", MAP,
    ),
    "split_projection": Case(
        split_projection.PASS, NORMALISE, MAP,
        c3k2(), {"Conv": 4, "Split": 0, "Slice": 0},
        convs(lambda n, x: ((y := n.conv(x))[:, :5].exp(), y[:, 3:].exp()), conv=(8, 8, 1)), "overlap",
    ),
    "conv_before_upsample": Case(
        conv_before_upsample.PASS, NORMALISE, MAP,
        upsampled(), {"Conv": 2, "Concat": 0},
        upsampled(kernel=3), "only a 1x1",
    ),
    "residual_into_conv": Case(
        residual_into_conv.PASS, NORMALISE, MAP,
        c3k2(), {"Add": 0},
        c3k2(residual_is_output=True), "needed elsewhere",
    ),
    "slice_into_conv": Case(
        slice_into_conv.PASS, (*NORMALISE, residual_into_conv.PASS), MAP,
        c3k2(), {"Conv": 3, "Split": 0, "Slice": 0},
        c3k2(residual_is_output=True), "tensor of its own",
    ),
    "merge_projections": Case(
        merge_projections.PASS, NORMALISE, MAP,
        siblings(extra=False), {"Conv": 1, "Concat": 0},
        siblings(extra=True), "tensor of its own",
    ),
    "share_partition": Case(
        share_partition.PASS, FOLDED, WIDE_MAP,
        between_convs(MultiQuery()), {"Concat": 1},
        convs(pooled_keys, q=(32, 16, 1), kv=(32, 16, 1)), "different sizes",
    ),
    "widen_depthwise": Case(
        widen_depthwise.PASS, NORMALISE, MAP,
        with_depthwise(padding=1), {"Conv": 3},
        with_depthwise(padding=2, dilation=2), "no centre tap",
    ),
    "transpose_before_concat": Case(
        transpose_before_concat.PASS, NORMALISE, MAP,
        levels(), {"Transpose": 2},
        levels(share=True), "also needed",
    ),
    "concat_pools": Case(
        concat_pools.PASS, NORMALISE, MAP,
        pools(1), {"Reshape": 4},
        pools(2), "not joined on their channels",
    ),
    "pair_head_convs": Case(
        pair_head_convs.PASS, NORMALISE, MAP,
        head(), {"Conv": 3},
        head(width=(20, 8)), "mostly zeros",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_fires(name):
    case = CASES[name]
    model, report = run_pass(case.step, case.fires_on, case.shape, case.passes_before)
    assert report.fired
    assert {op: ops(model)[op] for op in case.operators_after} == case.operators_after


@pytest.mark.parametrize("name", CASES)
def test_declines_a_near_miss(name):
    case = CASES[name]
    _, report = run_pass(case.step, case.near_miss, case.near_miss_shape or case.shape, case.passes_before)
    assert not report.fired
    assert case.reason in reasons(report)


def test_every_pass_has_a_case():
    below = {"shape_arithmetic", "fold_constants", "flat_cast", "keep_convolutions"}
    assert {module.name for module in iter_modules(passes.__path__)} == set(CASES) | below


def test_siblings_merge_even_where_one_pair_reads_the_other():
    def forward(n, x):
        a, b = n.a(x), n.b(x)
        return torch.cat([a, b, n.c(b), n.d(b)], 1)

    net = convs(forward, a=(8, 4, 1), b=(8, 4, 1), c=(4, 4, 3), d=(4, 4, 3))
    model, _ = run_pass(merge_projections.PASS, net, MAP)
    assert ops(model)["Conv"] == 2


@pytest.mark.parametrize("step", [lower_attention.WIDENING_PASS, split_projection.PLAIN_PASS], ids=lambda one: one.name)
def test_the_variants_for_tensorrt_fire(step):
    assert run_pass(step, nn.Sequential(c3k2(), MultiQuery(channels=8)), MAP)[1].fired


@pytest.mark.parametrize(
    "edit",
    [
        lambda editor, node: editor.op("Relu", node.inputs[0]),
        lambda editor, node: editor.const(1.0),
        lambda editor, node: node.replace_input_with(1, node.inputs[0]),
    ],
    ids=["node", "constant", "input"],
)
def test_a_match_that_changes_the_graph_is_caught(edit):
    careless = Pass("careless", {"Concat"}, match=edit, rewrite=lambda *_: None)
    with pytest.raises(AssertionError, match="changed the graph"):
        run_pass(careless, pools(1), MAP)


def test_bilinear_upsampling_is_left_alone():
    _, report = run_pass(conv_before_upsample.PASS, upsampled("bilinear"), MAP)
    assert "not nearest" in reasons(report)


def test_an_input_offset_is_not_folded_since_it_would_change_the_padding():
    net = convs(lambda n, x: n.conv(x / 255 - 0.5), conv=(8, 4, 3))
    assert not run_pass(input_scaling.PASS, net, MAP, ())[1].fired


def test_a_layer_does_not_cross_padding():
    """Padded tokens get the bias in the original, so the Linear must stay behind the Pad."""
    model, report = run_pass(token_layers.PASS, between_convs(Swin()), WIDE_MAP, LOWERED)
    order = [node.op_type for node in model.graph.node if node.op_type in ("Pad", "Conv")]
    assert report.fired and order[:3] == ["Conv", "Pad", "Conv"]


def test_pointwise_layers_let_two_transposes_cancel():
    net = Net(lambda _, x: F.silu(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2) + 1)
    model, _ = run_pass(fold_views.PASS, net, MAP, (*NORMALISE, token_layers.PASS))
    assert ops(model)["Transpose"] == 0


def test_sizes_come_from_the_input_alone():
    model, report = run_pass(shape_arithmetic.PASS, between_convs(MultiQuery()), WIDE_MAP, (), varying=(2, 3))
    assert report.fired and ops(model)["Mod"] == 0
    assert {node.input[0] for node in model.graph.node if node.op_type == "Shape"} == {"x"}


def test_a_size_that_depends_on_the_data_is_left_alone():
    net = Net(lambda _, x: x.new_ones(x.flatten()[x.flatten() > 0].shape[0]))
    assert "not known" in reasons(run_pass(shape_arithmetic.PASS, net, MAP, ())[1])


def test_constants_left_by_lowering_are_folded_unless_huge(monkeypatch):
    model, report = run_pass(fold_constants.PASS, Swin(shift=2), WIDE_MAP, LOWERED)
    constants = {tensor.name for tensor in model.graph.initializer}
    assert report.fired and not any(set(node.input) <= constants for node in model.graph.node)
    monkeypatch.setattr(fold_constants, "MAX_ELEMENTS", 10)
    assert "too large" in reasons(run_pass(fold_constants.PASS, Swin(shift=2), WIDE_MAP, LOWERED)[1])


@pytest.mark.parametrize(("order", "fires"), [((0, 3, 1, 2), True), ((0, 3, 2, 1), False)])
def test_pixels_are_cast_as_rows(order, fires):
    net = convs(lambda n, x: n.conv(x.float().permute(order)), conv=(3, 4, 3))
    _, report = run_pass(flat_cast.PASS, net, (1, 6, 8, 3), dtype=torch.uint8)
    assert (bool(report.fired), bool(report.declined)) == (fires, not fires)


@pytest.mark.parametrize(("channels", "kernel", "fires"), [(256, 1, True), (128, 1, False), (256, 3, False)])
def test_only_wide_pointwise_convolutions_are_marked(channels, kernel, fires):
    net = convs(lambda n, x: n.conv(x), conv=(channels, channels, kernel))
    assert bool(run_pass(keep_convolutions.PASS, net, (1, channels, 3, 3))[1].fired) == fires
