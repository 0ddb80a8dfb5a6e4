import runpy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from timm.models.swin_transformer import SwinTransformerBlock

from mqa_deploy.export.loading.checkpoint import load_checkpoint
from mqa_deploy.models import MobileMQA, WindowAttention
from tests.support.graphs import randomised
from tests.support.spellings import MultiQuery, Swin

maps = st.builds(torch.randn, st.tuples(st.integers(1, 3), st.just(32), st.integers(1, 15), st.integers(1, 15)))


def test_mobile_mqa_matches_the_shared_reference(shared):
    code = shared / "checkpoints" / "user_blocks.py"
    model = load_checkpoint(shared / "checkpoints" / "yolo26n-mqa.pt", [code]).model
    for trained in (model.model[11], model.model[15]):
        channels = trained.q.in_channels
        theirs, ours = runpy.run_path(str(code))["MobileMQA"](channels, channels), MobileMQA(channels, channels)
        for block in (theirs, ours):
            block.load_state_dict(trained.state_dict())
        for size in ((20, 20), (14, 21), (3, 40)):
            x = torch.randn(2, channels, *size, generator=torch.Generator().manual_seed(0))
            torch.testing.assert_close(ours(x), theirs(x), atol=1e-5, rtol=0)


@given(maps, st.integers(1, 7), st.sampled_from(["intended", "scrambled"]))
def test_both_merges_match_a_plain_spelling(x, window, merge):
    ours, plain = (
        randomised(MobileMQA(32, 32, 2, window, merge=merge)),
        MultiQuery(32, (window,) * 2, scrambled=merge[0] == "s"),
    )
    plain.load_state_dict(ours.state_dict())
    torch.testing.assert_close(ours(x), plain(x), atol=1e-5, rtol=1e-5)


@given(maps, st.integers(2, 7), st.booleans())
def test_window_attention_matches_a_plain_spelling(x, window, shift):
    ours, plain = (
        randomised(WindowAttention(32, window, 2, shift=shift)),
        Swin(32, (window,) * 2, shift=window // 2 * shift),
    )
    plain.qkv, plain.proj, plain.table = ours.qkv, ours.proj, ours.relative_position_bias_table
    torch.testing.assert_close(ours(x), plain(x), atol=1e-5, rtol=1e-5)


def test_shifted_window_attention_matches_timm():
    theirs = randomised(SwinTransformerBlock(32, (12, 16), num_heads=2, window_size=4, shift_size=2))
    ours, x = WindowAttention(32, 4, 2, shift=True), torch.randn(2, 12, 16, 32)
    ours.load_state_dict(theirs.attn.state_dict(), strict=False)
    torch.testing.assert_close(ours(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1), theirs._attn(x), atol=1e-5, rtol=1e-5)


def test_size_and_initialisation():
    block = MobileMQA(512, 512)
    assert sum(weight.numel() for weight in block.parameters()) == 329_216
    assert block.q.weight.std().item() == pytest.approx(0.02, rel=0.05) and not block.q.bias.any()
    assert MobileMQA(32, 48, dw_kernel=5)(torch.randn(1, 32, 5, 9)).shape == (1, 48, 5, 9)


@pytest.mark.parametrize("block", [MobileMQA(32, 32, residual=True), WindowAttention(32, shift=True, residual=True)])
def test_a_residual_block_starts_as_nothing_yet_learns_under_amp(block):
    x = torch.randn(2, 32, 9, 5)
    with torch.autocast("cpu", torch.bfloat16):
        out = block(x)
    out.square().sum().backward()
    assert torch.equal(out, x) and block.proj.weight.grad.isfinite().all() and block.proj.weight.grad.any()


def test_a_table_of_the_wrong_size_is_replaced_and_said():
    old, new = randomised(WindowAttention(32, 14)), WindowAttention(32, 8)
    with pytest.warns(UserWarning, match="not for window 8"):
        new.load_state_dict(old.state_dict())
    assert new.relative_position_bias_table.shape == (225, 8) and torch.equal(new.qkv.weight, old.qkv.weight)
