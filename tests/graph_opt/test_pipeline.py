import re
from pathlib import Path

import onnx
import pytest
import torch
import torchvision
from torch import nn

from mqa_deploy import DeployError
from mqa_deploy.core.onnx_files import metadata_of
from mqa_deploy.graph_opt import optimize, rewrite
from mqa_deploy.graph_opt.editor import Pass
from tests.support.graphs import TARGETS, assert_same, ops, randomised, slow_except, to_onnx
from tests.support.spellings import MultiQuery, between_convs

SHAPE = (1, 32, 9, 14)


@pytest.mark.parametrize("target", TARGETS)
def test_inputs_outputs_and_metadata_are_kept(target):
    model = to_onnx(randomised(MultiQuery()), SHAPE, varying=(0, 2, 3))
    onnx.helper.set_model_props(model, {"names": "{0: '猫'}"})
    result = optimize(model, target).model
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    assert metadata_of(result) == {"names": "{0: '猫'}"}


def test_a_wrong_pass_is_caught_and_placed(monkeypatch):
    def use_the_wrong_axis(editor, node):
        editor.replace(node.outputs[0], editor.op("Softmax", node.inputs[0], axis=-2))

    wrong = Pass("wrong", {"Softmax"}, match=lambda _, node: node, rewrite=use_the_wrong_axis)
    monkeypatch.setattr("mqa_deploy.targets.cpu.passes.PASSES", (wrong,))
    with pytest.raises(DeployError, match=r"differs from its input.*first at /2/Softmax"):
        optimize(to_onnx(randomised(between_convs(MultiQuery())), SHAPE), "cpu")


def test_the_manuals_example_pass_works():
    page = (Path(__file__).parents[2] / "docs/optimiser.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", page, re.S)
    example = {"__name__": "example"}
    exec(code, example)
    net = nn.Sequential(nn.ReLU(), nn.ReLU(), nn.Sigmoid())
    model, _ = rewrite(to_onnx(net, SHAPE), [example["PASS"]])
    assert ops(model) == {"Relu": 1, "Sigmoid": 1}
    assert_same(model, net, SHAPE)


def test_batch_norm_that_the_exporter_left_is_folded():
    net = randomised(nn.Sequential(nn.Conv2d(32, 8, 3), nn.BatchNorm2d(8)))
    net[1].running_mean.normal_()
    model = to_onnx(net, SHAPE, fold=False)
    assert ops(model)["BatchNormalization"] == 1
    result = optimize(model, "cpu").model
    assert ops(result) == {"Conv": 1}
    assert_same(result, net, SHAPE)


@pytest.mark.parametrize("target", slow_except(["tensorrt"], TARGETS))
@pytest.mark.parametrize(("name", "opset"), [("shufflenet_v2_x0_5", 11), ("squeezenet1_1", 13), ("swin_t", 17)])
def test_other_peoples_networks(name, opset, target):
    torch.manual_seed(0)
    net = getattr(torchvision.models, name)().eval()
    net = net.features[:3] if name == "swin_t" else net
    assert_same(optimize(to_onnx(net, (1, 3, 64, 64), opset=opset), target).model, net, (1, 3, 64, 64))
