"""The check that the other tests rely on rejects graphs that give the right numbers but are not folded."""

from functools import cache

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from mqa_deploy.graph_opt import optimize
from mqa_deploy.graph_opt.passes import fold_views, lower_attention
from tests.graph_opt.folded_form import assert_folded
from tests.support.graphs import assert_same, randomised, to_onnx
from tests.support.spellings import MultiQuery, Swin, between_convs

SHAPE = (1, 32, 9, 14)


@cache
def traced(block=MultiQuery, **options):
    net = randomised(between_convs(block(**options)))
    return net, to_onnx(net, SHAPE)


@pytest.mark.parametrize(
    ("block", "attention", "reason"),
    [
        (MultiQuery, "matmul", "between the scores and the softmax"),
        (MultiQuery, "scale_on_q", "broadcast K or V"),
        (MultiQuery, "sdpa", "repeated for each head"),
        (MultiQuery, "transposed", "not over the last axis"),
        (Swin, "scale_on_q", "reordered more than once"),
    ],
)
def test_an_unoptimised_graph_fails(block, attention, reason):
    _, model = traced(block, attention=attention)
    with pytest.raises(AssertionError, match=reason):
        assert_folded(model, SHAPE)


@pytest.mark.parametrize("skipped", [fold_views.PASS, lower_attention.PASS], ids=lambda step: step.name)
def test_a_graph_that_missed_a_pass_fails(skipped):
    _, model = traced()
    with pytest.raises(AssertionError):
        assert_folded(optimize(model, "cpu", skip=[skipped]).model, SHAPE)


def with_detour(model, steps):
    """Put (operator, constant inputs, attributes) steps between the last MatMul and its readers."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    graph = result.graph
    position = max(index for index, node in enumerate(graph.node) if node.op_type == "MatMul")
    names = [f"detour{index}" for index in range(len(steps))] + [graph.node[position].output[0]]
    graph.node[position].output[0] = names[0]
    for index, (op, constants, attributes) in enumerate(steps):
        tensors = [numpy_helper.from_array(np.array(item), f"{names[index]}.{i}") for i, item in enumerate(constants)]
        graph.initializer.extend(tensors)
        inputs = [names[index], *(tensor.name for tensor in tensors)]
        graph.node.insert(position + 1 + index, helper.make_node(op, inputs, [names[index + 1]], **attributes))
    return result


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        ([("Transpose", [], {"perm": [2, 1, 0, 3]})] * 2, "reordered more than once"),
        ([("Expand", [[1, 1, 1, 1]], {})], "reordered more than once"),
        ([("Slice", [[0], [1000], [0]], {})] * 4, "slices copy"),
    ],
)
def test_a_planted_copy_that_changes_no_number_fails(steps, reason):
    net, model = traced()
    folded = optimize(model, "cpu").model
    assert_folded(folded, SHAPE)
    planted = with_detour(folded, steps)
    assert_same(planted, net, SHAPE)
    with pytest.raises(AssertionError, match=reason):
        assert_folded(planted, SHAPE)
