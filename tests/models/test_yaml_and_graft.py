import subprocess
import sys

import cv2
import pytest
import torch
from ultralytics import YOLO
from ultralytics.nn.tasks import DetectionModel

from mqa_deploy import DeployError
from mqa_deploy.export.loading.checkpoint import load_checkpoint
from mqa_deploy.models import MobileMQA, WindowAttention, register
from mqa_deploy.models.graft import Plan, graft
from mqa_deploy.models.heatmap import heatmap
from tests.support.checkpoints import untrained, with_user_block

X = torch.rand(1, 3, 96, 128, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return untrained("yolo26n.yaml", tmp_path_factory.mktemp("stock") / "yolo26n.pt", nc=3)


def config(*rows):
    backbone = [[-1, 1, "Conv", [512, 3, 2]], *rows]
    return {"nc": 2, "width_multiple": 0.25, "backbone": backbone, "head": [[[-1], 1, "Detect", ["nc"]]]}


def test_rows_are_scaled_and_read_in_the_yamls_order():
    register()
    rows = [-1, 2, "MobileMQA", [256, 2, 5, {"merge": "scrambled"}]], [-1, 1, "WindowAttention", [256, 4, 8]]
    (first, second), window = DetectionModel(config(*rows), verbose=False).model[1:3]
    assert (first.q.in_channels, second.q.in_channels, second.proj.out_channels) == (128, 64, 64)
    assert (first.num_heads, first.win_size, first.merge) == (2, 5, "scrambled")
    assert (type(window), window.dim, window.num_heads, window.window_size) == (WindowAttention, 64, 4, 8)


@pytest.mark.parametrize(
    ("row", "cause"), [([-1, "MobileMQA", [512, 4, 7]], "repeat count"), ([-1, 1, "WindowAttention", [256]], "equal")]
)
def test_bad_rows(row, cause):
    register()
    with pytest.raises(ValueError, match=cause):
        DetectionModel(config(row), verbose=False)


@pytest.mark.parametrize(
    ("scale", "p5", "p4"),
    [
        ("n", 256, 128),
        ("s", 512, 256),
        pytest.param("m", 512, 512, marks=pytest.mark.slow),
        pytest.param("l", 512, 512, marks=pytest.mark.slow),
        pytest.param("x", 768, 768, marks=pytest.mark.slow),
    ],
)
def test_the_shipped_models(scale, p5, p4):
    register()
    for levels, expected in (("p5", {11: p5}), ("p4p5", {11: p5, 15: p4})):
        layers = YOLO(f"yolo26{scale}-mqa-{levels}.yaml").model.model
        assert {layer.i: layer.q.in_channels for layer in layers if isinstance(layer, MobileMQA)} == expected
    assert [layer.f for layer in layers if layer.f != -1] == [[-1, 6], [-1, 4], [-1, 15], [-1, 11], [18, 21, 24]]


def test_multi_gpu_workers_learn_our_rows_from_what_ultralytics_sends_them(tmp_path):
    import cloudpickle
    from ultralytics.utils.callbacks import get_default_callbacks

    register()
    torch.save(get_default_callbacks(), tmp_path / "sent.pt", pickle_module=cloudpickle)
    worker = (
        "import torch, ultralytics; torch.load('sent.pt', weights_only=False); ultralytics.YOLO('yolo26n-mqa-p5.yaml')"
    )
    worker += "; import sys; assert 'onnx' not in sys.modules"
    subprocess.run([sys.executable, "-c", worker], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("plan", "layers", "windows"),
    [
        (Plan(("p4", "p5"), (8,)), [11, 15], [8, 8]),
        (Plan(("P5", "p3", "p4"), (8, 7, 4), "window", shift=True), [11, 15, 19], [4, 7, 8]),
        (Plan(("backbone-p4", "neck-p5"), (5, None)), [7, 24], [5, 8]),
    ],
)
def test_a_parallel_graft_changes_nothing_and_its_yaml_rebuilds_it(stock, tmp_path, plan, layers, windows):
    path, blocks = graft(stock, tmp_path / "g.pt", plan)
    assert ([block.layer for block in blocks], [block.window for block in blocks]) == (layers, windows)
    grafted, expected = load_checkpoint(path).model, load_checkpoint(stock).model(X)[0]
    register()
    rebuilt = DetectionModel(grafted.yaml, verbose=False).eval()
    rebuilt.load_state_dict(grafted.state_dict())
    assert torch.equal(grafted(X)[0], expected) and torch.equal(rebuilt(X)[0], expected)


def test_an_inserted_block_has_no_residual(stock, tmp_path):
    path, _ = graft(stock, tmp_path / "g.pt", Plan(mode="insert"))
    assert not torch.equal(load_checkpoint(path).model(X)[0], load_checkpoint(stock).model(X)[0])


def test_replacing_a_gate_or_keeping_a_users_block(tmp_path):
    source = "class SELayer(nn.Module):\n def forward(self, x):\n  return x * x.mean((2, 3), True).sigmoid()"
    source += "\nBlock = SELayer"
    path, code, model = with_user_block(tmp_path, source, "fork.blocks")
    replaced = load_checkpoint(graft(path, tmp_path / "r.pt", Plan(mode="replace"), [code])[0]).model
    assert isinstance(replaced.model[8], MobileMQA) and len(replaced.model) == len(model.model)
    kept = load_checkpoint(graft(path, tmp_path / "k.pt", Plan(("p3",)), [code])[0], [code])
    assert list(kept.classes_from_code) == ["fork.blocks.SELayer"] and torch.equal(kept.model(X)[0], model.eval()(X)[0])


@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        ({"mode": "replace"}, "0 SE or CBAM"),
        ({"at": ["p6"]}, "0 stages"),
        ({"at": ["p5", "10"]}, "same layer"),
        ({"heads": 7}, "--heads"),
    ],
)
def test_bad_plans(stock, tmp_path, plan, cause):
    with pytest.raises(DeployError, match=cause):
        graft(stock, tmp_path / "g.pt", Plan(**plan))


def test_heat_maps_stand_side_by_side_and_follow_the_model(checkpoint, stock, images, tmp_path):
    left, same, other = (
        cv2.imread(str(heatmap([checkpoint, checkpoint, stock], images[0], tmp_path / "h.png")))
        .reshape(360, 3, 640, 3)
        .swapaxes(0, 1)
    )
    assert (left == same).all() and (left[40:] != other[40:]).mean() > 0.5
