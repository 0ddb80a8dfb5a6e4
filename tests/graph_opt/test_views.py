"""Views: the worked example, and random chains of them against PyTorch."""

import doctest
import math
import random

import numpy as np
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mqa_deploy.core.targets import target_named
from mqa_deploy.graph_opt import rewrite
from mqa_deploy.graph_opt.analysis import views
from mqa_deploy.graph_opt.common_passes import NORMALISE
from mqa_deploy.graph_opt.passes import fold_views
from tests.support.graphs import TARGETS, Net, assert_same, ops, randomised, slow_except, to_onnx


def test_the_worked_example_runs_as_written():
    failed, attempted = doctest.testmod(views)
    assert attempted > 0 and failed == 0


def test_the_worked_example_lists_the_pixels_that_its_strides_give():
    windows = views.View.of(ir.val("map"), (4, 4)).reshape((2, 2, 2, 2)).transpose((0, 2, 1, 3)).reshape((4, 4))
    sizes, strides = zip(*windows.runs, strict=True)
    places = np.lib.stride_tricks.as_strided(np.arange(16, dtype=np.uint8), sizes, strides).reshape(4, 4)
    for index, window in enumerate(places):
        assert f"window {index}: " + "".join(f"{place:3}" for place in window) in views.__doc__


def random_step(rng, shape):
    """A function that applies to a tensor of this shape."""
    axis = rng.randrange(len(shape))
    kind = rng.choice(["reshape"] * 3 + ["transpose"] * 3 + ["slice"] * 2 + ["pad", "expand", "split", "index"])
    size = shape[axis]
    if kind == "reshape":
        left, target = math.prod(shape), []
        while len(target) < rng.randint(1, 5):
            target.append(rng.choice([d for d in range(1, min(left, 24) + 1) if left % d == 0]))
            left //= target[-1]
        return lambda x: x.reshape(*target, left)
    if kind == "transpose":
        order = rng.sample(range(len(shape)), len(shape))
        return lambda x: x.permute(order)
    if kind == "slice":
        start = rng.randrange(size)
        part = slice(start, rng.randint(start + 1, size), rng.choice([1, 1, 1, 2, 3]))
        return lambda x: x[(slice(None),) * axis + (part,)]
    if kind == "pad":
        margins = [0, 0] * (len(shape) - 1 - axis) + [rng.randint(0, 2), rng.randint(0, 2)]
        return lambda x: F.pad(x, margins)
    if kind == "expand" and len(shape) < 6:
        return lambda x: x.unsqueeze(axis).expand(*shape[:axis], 2, *shape[axis:])
    if kind == "split" and size > 1:
        return lambda x: x.split([1, size - 1], axis)[1]
    index = rng.randrange(-size, size)
    return (lambda x: x.select(axis, index)) if len(shape) > 1 else (lambda x: x)


def random_chain(seed, shape, length):
    rng = random.Random(seed)
    steps = []
    example = torch.zeros(shape)
    for _ in range(rng.randint(1, length)):
        steps.append(random_step(rng, tuple(example.shape)))
        example = steps[-1](example)

    def chain(x):
        for step in steps:
            x = step(x)
        return x

    return chain


def copies(model):
    return sum(ops(model)[op] for op in ("Transpose", "Slice", "Pad", "Expand", "Split", "Gather"))


@pytest.mark.parametrize("block", slow_except([0, 1], range(8)))
def test_a_folded_chain_gives_the_same_numbers_with_no_more_copies(block):
    shape = (2, 6, 4, 12)
    for seed in range(60 * block, 60 * block + 60):
        chain = random_chain(seed, shape, 7)
        net = Net(lambda _, x, chain=chain: chain(x.exp()) + 1)
        plain, _ = rewrite(to_onnx(net, shape), NORMALISE)
        folded, _ = rewrite(plain, [fold_views.PASS])
        assert_same(folded, net, shape)
        assert copies(folded) <= copies(plain) + 1, seed  # one slow transpose may become two quick ones


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("block", slow_except([0], range(4)))
def test_random_views_of_one_convolution_survive_every_pass(block, target):
    shape = (2, 5, 4, 6)
    for seed in range(25 * block, 25 * block + 25):
        chains = [random_chain(1000 * part + seed, (2, 12, 4, 6), 3) for part in range(2)]

        def branches(net, x, chains=chains):
            maps = net.conv(x)
            return tuple(chain(maps) * 0.5 for chain in chains)

        net = randomised(Net(branches, conv=nn.Conv2d(5, 12, 1)))
        assert_same(rewrite(to_onnx(net, shape), target_named(target).module("passes").PASSES)[0], net, shape)
