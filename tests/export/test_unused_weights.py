"""A checkpoint whose weights the installed code ignores was trained with other code."""

import pytest
import torch
from torch import nn

from mqa_deploy import DeployError
from mqa_deploy.build.source import as_onnx
from mqa_deploy.export import export
from mqa_deploy.export.loading.checkpoint import load_checkpoint
from mqa_deploy.export.loading.unused_weights import OVERRIDE, check_weights_are_used
from mqa_deploy.measure.any_model import as_backend
from mqa_deploy.runtime.backends import DeviceOptions
from tests.support.checkpoints import demo_model, save, user_block, with_user_block

CONV = "self.conv = nn.Conv2d(64, 64, 1)"


@pytest.fixture
def forked(tmp_path):
    """From a fork whose stock Conv also has a learned gain."""
    model = demo_model()
    model.model[1].gain = nn.Parameter(torch.full((1,), 0.5))
    return save(model, tmp_path / "fork.pt")


def notes_for(tmp_path, body, setup):
    path, code, _ = with_user_block(tmp_path, user_block(body, setup))
    return check_weights_are_used(load_checkpoint(path, [code]))


@pytest.mark.parametrize("use", [export, as_onnx, lambda path: as_backend(path, DeviceOptions())])
def test_an_edited_stock_class_is_refused_wherever_the_checkpoint_runs(forked, use):
    with pytest.raises(DeployError, match=r"never uses: model\.1\.gain \(in Conv\).*--allow-unused-weights"):
        use(forked)
    assert not forked.with_suffix(".onnx").exists()


def test_the_override_still_names_the_weights(forked, monkeypatch):
    (note,) = export(forked, imgsz=(64, 64), allow_unused_weights=True).notes
    assert "model.1.gain" in note
    monkeypatch.setenv(OVERRIDE, "1")
    with pytest.warns(UserWarning, match=r"model\.1\.gain"):
        as_backend(forked, DeviceOptions())


def test_a_layer_whose_class_is_not_installed_counts_too(tmp_path):
    def move_into_a_stock_layer(model, _):
        model.model[2].extra, model.model[8] = model.model[8], demo_model().model[8]

    path, _, _ = with_user_block(tmp_path, user_block("return self.conv(x)", CONV), "fork", move_into_a_stock_layer)
    with pytest.raises(DeployError, match=r"never uses: model\.2\.extra "):
        check_weights_are_used(load_checkpoint(path))


def test_a_whole_unused_layer_is_named_once(tmp_path):
    setup = CONV + "\n  self.side = nn.Sequential(nn.Conv2d(64, 64, 1), nn.BatchNorm2d(64))"
    with pytest.raises(DeployError, match=r"never uses: model\.8\.side \(in Block\)\."):
        notes_for(tmp_path, "return self.conv(x)", setup)


@pytest.mark.parametrize(
    "body",
    [
        "return F.conv2d(x, self.conv.weight.data, self.conv.bias.detach())",
        "return x + self.conv(x) if self.training else x",
        "return self.conv(x) if x.shape[2] == 1 else x",
        "return self.conv(x) if x.mean() > 1e9 else x",
        "y = torch.zeros_like(x)\n  y[:, :9] = self.conv(x)[:, :9]\n  return x + y",
    ],
)
def test_weights_that_are_used_in_any_way_pass(tmp_path, body):
    assert notes_for(tmp_path, body, CONV) == []


def test_a_layer_that_reaches_no_output_is_reported(tmp_path):
    (note,) = notes_for(tmp_path, "self.conv(x)\n  return x.tanh()", CONV)
    assert "reach no output" in note and note.endswith(": model.8.conv (Conv2d).")
