"""Fault 12: what would overflow stays in fp32, and the check that says so can fail."""

import numpy as np
import onnx
import pytest
import torch

from mqa_deploy import DeployError
from mqa_deploy.build.precision import fp16
from mqa_deploy.build.request import Request
from mqa_deploy.checking.tensors import GraphRun, rms_error
from mqa_deploy.export import export
from mqa_deploy.targets.tensorrt.graph import graph_for_tensorrt
from tests.support.checkpoints import with_user_block
from tests.support.graphs import Net, randomised, to_onnx
from tests.support.spellings import Swin

LOUD = """
class Block(nn.Module):
    def forward(self, x):
        return (x * 3e4).relu().add(1).mul(9).sub(9) / 27e4
"""
FEED = {"x": np.random.default_rng(0).normal(size=(1, 32, 9, 14)).astype(np.float32)}


def in_fp16(net, varying=()):
    from mqa_deploy.graph_opt import optimize

    model = optimize(to_onnx(randomised(net), (1, 32, 9, 14), varying), "tensorrt").model
    half = fp16.to_fp16(model, [FEED])
    onnx.checker.check_model(half.model, full_check=True)
    (found,), (expected,) = (GraphRun(graph)(FEED).values() for graph in (fp16.simulate_fp16(half.model), model))
    return half, found, expected


def test_the_simulation_really_rounds():
    _, found, expected = in_fp16(Net(lambda _, x: (x + 1024) - 1024))
    assert np.array_equal(found * 2, np.round(found * 2)) and not np.array_equal(expected * 2, np.round(expected * 2))


@pytest.mark.parametrize("varying", [(), (2, 3)])
def test_a_mask_of_minus_1e9_keeps_nothing_in_fp32(varying):
    half, found, expected = in_fp16(Swin(shift=2, mask=-1e9), varying)
    assert half.fp32_nodes == [] and rms_error(found, expected) < 0.005


def test_a_hand_written_layer_norm_on_large_values():
    def norm(_, x):
        centred = x * 300 - (x * 300).mean(1, keepdim=True)
        return centred / (centred.pow(2).mean(1, keepdim=True) + 1e-8).sqrt()

    half, found, expected = in_fp16(Net(norm))
    assert half.fp32_nodes and rms_error(found, expected) < 0.005


def test_indices_above_2048_are_not_rounded():
    def odd_positions(_, x):
        position = torch.arange(x.shape[2] * x.shape[3]).float() + 4096
        return x.flatten(2) * (position - (position / 2).floor() * 2)

    _, found, expected = in_fp16(Net(odd_positions), (2, 3))
    assert rms_error(found, expected) < 0.005


def test_a_planted_overflow_is_kept_in_fp32_and_fails_the_check_otherwise(tmp_path, monkeypatch):
    path, code, _ = with_user_block(tmp_path, LOUD)
    exported = export(path, code=[code])
    request = Request(exported.model, exported.manifest, tmp_path / "m.engine", "fp16")
    _, manifest, error = graph_for_tensorrt(request)
    assert error < 0.01 and all("model.8" in name for name in manifest.build.fp32_nodes) and manifest.build.fp32_nodes
    monkeypatch.setattr(fp16, "LIMIT", np.inf)
    with pytest.raises(DeployError, match=r"FP16 graph does not match.*not finite"):
        graph_for_tensorrt(request)


def test_types_are_followed_through_linear_layers_and_reductions():
    def gates(net, x):
        x = x * net.mix(x.amax((2, 3)))[..., None, None].sigmoid()
        return x * torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1).sum(1, keepdim=True).sigmoid()

    half, found, expected = in_fp16(Net(gates, mix=torch.nn.Linear(32, 32)), (2, 3))
    assert len(half.fp32_nodes) == 2 and 0 < rms_error(found, expected) < 0.005


def test_types_are_followed_where_shapes_are_unknown():
    def enlarge(net, x):
        larger = torch.nn.functional.interpolate(x, scale_factor=1.5)
        return net.conv(torch.cat([larger.mean(1, keepdim=True), larger.amax(1, keepdim=True)], 1))

    _, found, expected = in_fp16(Net(enlarge, conv=torch.nn.Conv2d(2, 4, 1)), (2, 3))
    assert 0 < rms_error(found, expected) < 0.005
