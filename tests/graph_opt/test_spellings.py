"""Every spelling of window attention folds to the same function, for every target."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.models.swin_transformer import SwinTransformerBlock
from torch import nn
from ultralytics.nn.modules.block import PSABlock

from mqa_deploy.graph_opt import optimize
from mqa_deploy.graph_opt.report import attention_blocks
from mqa_deploy.models import MobileMQA, WindowAttention
from tests.graph_opt.folded_form import assert_folded
from tests.support.graphs import TARGETS, Net, assert_same, ops, randomised, slow_except, to_onnx
from tests.support.spellings import MultiQuery, Overlapping, Swin, between_convs

PARTITIONS = ("nchw", "nhwc", "transpose", "einops", "grid")
ATTENTIONS = ("matmul", "scale_on_q", "expanded", "repeated", "einsum", "sdpa", "transposed")
BLOCKS = {
    **{f"mqa-{style}": lambda style=style: MultiQuery(partition=style) for style in PARTITIONS},
    **{f"mqa-{style}": lambda style=style: MultiQuery(attention=style) for style in ATTENTIONS},
    "mqa-scrambled": lambda: MultiQuery(scrambled=True),
    "mqa-rectangular": lambda: MultiQuery(window=(3, 5)),
    **{f"swin-{style}": lambda style=style: Swin(attention=style) for style in ("einsum", "sdpa", "transposed")},
    "swin-rectangular-norm": lambda: Swin(window=(3, 5), norm=True),
    "swin-shifted": lambda: Swin(shift=2),
    "swin-roll-then-pad": lambda: Swin(shift=2, roll_first=True, mask=-1e9),
    "ours-mqa": lambda: MobileMQA(32, 32, 2, 4, residual=True),
    "ours-scrambled": lambda: MobileMQA(32, 32, 2, 4, merge="scrambled"),
    "ours-window": lambda: WindowAttention(32, 4, 2, shift=True),
    "psa": lambda: PSABlock(32, num_heads=2),
}
# Padded, divisible, a single window, smaller than a window; and more than one image.
SHAPES = [(1, 32, 9, 14), (1, 32, 12, 20), (1, 32, 4, 4), (1, 32, 3, 3), (3, 32, 7, 6)]


def assert_folded_and_reported(model, shape):
    assert_folded(model, shape)
    assert [block.state for block in attention_blocks(model)] == ["folded"]


@pytest.mark.parametrize("target", ["cpu", "tensorrt"])
@pytest.mark.parametrize("name", slow_except(["ours-mqa", "swin-einsum"], BLOCKS))
def test_varying_canvas_and_batch(name, target):
    net = randomised(between_convs(BLOCKS[name]()))
    folded = optimize(to_onnx(net, (2, 32, 9, 14), varying=(0, 2, 3)), target).model
    assert_same(folded, net, *SHAPES)
    assert_folded_and_reported(folded, SHAPES[-1])
    assert "Mod" not in ops(folded)


@pytest.mark.parametrize("name", slow_except(["mqa-sdpa", "mqa-grid", "mqa-transposed", "ours-window", "psa"], BLOCKS))
def test_fixed_canvas_and_refolding_for_another_target(name):
    net = randomised(between_convs(BLOCKS[name]()))
    model = to_onnx(net, SHAPES[0])
    for target in ("onnxruntime", "tensorrt", "cpu"):
        model = optimize(model, target).model
        assert_same(model, net, SHAPES[0])
        assert_folded_and_reported(model, SHAPES[0])


@pytest.mark.parametrize("target", TARGETS)
def test_tensor_unfold_as_pytorch_exports_it(target):
    block, shape = MultiQuery(partition="unfold", pads=False), (1, 32, 8, 12)
    net = randomised(between_convs(block))
    model = to_onnx(net, shape)
    folded = optimize(model, target).model
    assert_same(folded, net, shape)
    assert ops(model)["Concat"] >= 6 and ops(folded)["Concat"] == 0


@pytest.mark.parametrize("target", TARGETS)
def test_timm_swin_block_with_its_mask_in_a_buffer(target):
    block = SwinTransformerBlock(32, (12, 16), num_heads=2, window_size=4, shift_size=2)
    net = randomised(between_convs(Net(lambda n, x: n.block(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), block=block)))
    folded = optimize(to_onnx(net, (2, 32, 12, 16)), target).model
    assert_same(folded, net, (2, 32, 12, 16))
    assert_folded_and_reported(folded, (2, 32, 12, 16))


@pytest.mark.parametrize("target", TARGETS)
def test_overlapping_neighbourhoods_are_not_taken_for_windows(target):
    net = randomised(between_convs(Overlapping()))
    assert_same(optimize(to_onnx(net, SHAPES[0]), target).model, net, SHAPES[0])


def test_a_softmax_that_is_not_attention_is_not_reported():
    net = Net(lambda n, x: n.linear(x).softmax(-1), linear=nn.Linear(8, 8))
    assert attention_blocks(to_onnx(net, (2, 8))) == []


def test_an_unfolded_block_is_reported_as_such():
    (block,) = attention_blocks(to_onnx(MultiQuery(), SHAPES[0]))
    assert (block.kind, block.keys, block.state) == ("window, multi-query", 16, "not folded")


@pytest.mark.parametrize("examples", slow_except([8], [8, 40]))
def test_any_window_on_any_map(examples):
    @settings(max_examples=examples)
    @given(
        window=st.tuples(st.integers(1, 6), st.integers(1, 6)),
        size=st.tuples(st.integers(1, 3), st.just(32), st.integers(1, 13), st.integers(1, 13)),
        partition=st.sampled_from(PARTITIONS),
        kind=st.sampled_from(["mqa", "scrambled", "swin"]),
        target=st.sampled_from(TARGETS),
    )
    def check(window, size, partition, kind, target):
        if kind == "swin":
            block = Swin(32, window, partition)
        else:
            block = MultiQuery(32, window, partition, scrambled=kind == "scrambled")
        net = randomised(between_convs(block))
        assert_same(optimize(to_onnx(net, size), target).model, net, size)

    check()
