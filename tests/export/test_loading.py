"""Faults 1 to 3: whose code runs, what a pickle may do, and which head is used."""

import os
import pickle
import sys
import zipfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from ultralytics.nn.tasks import DetectionModel

from mqa_deploy import DeployError
from mqa_deploy.export import export
from mqa_deploy.export.loading.checkpoint import load_checkpoint
from mqa_deploy.export.loading.user_code import Resolver
from tests.support.checkpoints import demo_model, save, untrained, user_block, with_user_block

BLOCK = """
class Gate(nn.Module):
    def forward(self, x):
        return x.sigmoid()

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.gate, self.act = nn.Conv2d(64, 64, 1), Gate(), F.gelu
    def forward(self, x):
        return self.act(self.conv(x)) * self.gate(x)

class Loss(nn.Module):
    pass
"""
X = torch.rand(1, 3, 64, 96, generator=torch.Generator().manual_seed(0))


def same_model(loaded, model):
    return torch.equal(loaded.model(X)[0], model.eval()(X)[0])


@pytest.mark.parametrize(
    "module", ["__main__", "ultralytics.nn.modules.block", "ultralytics.nn.Addmodules.A", "my.pkg"]
)
def test_a_class_from_anywhere_loads_with_code(tmp_path, module):
    path, code, model = with_user_block(tmp_path, BLOCK, module)
    assert same_model(load_checkpoint(path, [code]), model)


def test_one_message_names_every_missing_class_and_the_fix(tmp_path):
    path, _, _ = with_user_block(tmp_path, BLOCK, "my.pkg")
    with pytest.raises(
        DeployError, match=r"my\.pkg\.Block, my\.pkg\.Gate.*--code|my\.pkg\.Gate, my\.pkg\.Block.*--code"
    ):
        load_checkpoint(path)


def test_a_missing_loss_does_not_block_loading(tmp_path):
    path, code, model = with_user_block(
        tmp_path, BLOCK, edit=lambda model, own: setattr(model, "criterion", own.Loss())
    )
    code.write_text(code.read_text().replace("class Loss", "class Renamed"))
    assert same_model(load_checkpoint(path, [code]), model)


def test_code_may_be_a_module_in_the_working_folder(tmp_path, monkeypatch):
    path, _, model = with_user_block(tmp_path, BLOCK, file="my_blocks_module.py")
    monkeypatch.chdir(tmp_path)
    assert same_model(load_checkpoint(path, ["my_blocks_module"]), model)


def test_two_matches_are_an_error(tmp_path):
    path, code, _ = with_user_block(tmp_path, BLOCK)
    (tmp_path / "other.py").write_text(code.read_text())
    with pytest.raises(DeployError, match=r"blocks\.py and other\.py"):
        load_checkpoint(path, [code, tmp_path / "other.py"])


def test_our_block_is_never_substituted_for_theirs(tmp_path):
    source = BLOCK.replace("class Block", "class MobileMQA") + "\nBlock = MobileMQA\n"
    path, code, _ = with_user_block(tmp_path, source, "ultralytics.nn.extra_modules.block")
    code.write_text("from mqa_deploy.models import MobileMQA\n")
    with pytest.raises(DeployError, match=r"not installed.*extra_modules\.block\.MobileMQA"):
        load_checkpoint(path, [code])


def test_the_ema_is_preferred_and_numpy_values_survive(tmp_path):
    ema = demo_model()
    ema.table, ema.gain = np.arange(6, dtype=np.int16).reshape(2, 3), np.float32(1.5)
    loaded = load_checkpoint(save(torch.nn.Identity(), tmp_path / "last.pt", ema=ema))
    assert same_model(loaded, ema) and loaded.model.gain == 1.5 and np.array_equal(loaded.model.table, ema.table)


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("function", [os.system, eval, exec])
def test_a_checkpoint_cannot_run_code(tmp_path, function):
    marker = tmp_path / "marker"
    text = f"touch {marker}" if function is os.system else f"open({str(marker)!r}, 'w')"
    with pytest.raises(DeployError, match="was not run"):
        load_checkpoint(save(demo_model(), tmp_path / "bad.pt", extra=Call(function, text)))
    assert not marker.exists()


def test_not_even_an_allowed_class_is_constructed(tmp_path):
    """Ultralytics' parser calls eval on a YAML's `activation`."""
    marker, model = tmp_path / "marker", demo_model()
    model.extra = Call(DetectionModel, {**model.yaml, "activation": f"open({str(marker)!r}, 'w')"})
    with torch.serialization.safe_globals([DetectionModel]):  # as Ultralytics' own safe mode leaves it
        load_checkpoint(save(model, tmp_path / "bad.pt"))
    assert not marker.exists()


def test_a_checkpoint_cannot_cause_an_import(tmp_path, monkeypatch):
    path, _, _ = with_user_block(tmp_path, BLOCK, "planted")
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(DeployError, match="not installed"):
        load_checkpoint(path)
    assert not (tmp_path / "marker").exists() and "planted" not in sys.modules


@pytest.mark.parametrize(("kept", "gone"), [("nms", "nms-free"), ("nms-free", "nms")])
def test_a_head_that_fuse_deleted_is_an_error(tmp_path, kept, gone):
    model = demo_model()
    model.end2end = kept == "nms-free"
    path = save(model.fuse(verbose=False), tmp_path / "fused.pt")
    with pytest.raises(DeployError, match=f"no {gone} head"):
        export(path, head=gone)
    exported = export(path, imgsz=(64, 64))
    assert exported.manifest.head == kept and bool(exported.notes) == (kept == "nms-free")


@pytest.mark.parametrize("task", ["seg", "pose", "obb", "cls"])
def test_other_tasks_are_refused(tmp_path, task):
    from ultralytics import YOLO

    with pytest.raises(DeployError, match="detection models only"):
        load_checkpoint(save(YOLO(f"yolo26n-{task}.yaml").model, tmp_path / "other.pt"))


def test_files_that_are_not_checkpoints_get_their_cause(tmp_path, checkpoint):
    (tmp_path / "cut.pt").write_bytes(checkpoint.read_bytes()[:100_000])
    (tmp_path / "plain.pt").write_bytes(pickle.dumps({"a": 1}))
    zipfile.ZipFile(tmp_path / "zip.pt", "w").close()
    torch.save(demo_model().state_dict(), tmp_path / "weights.pt")
    (tmp_path / "empty.pt").touch()
    causes = {"cut": "truncated", "plain": "not a PyTorch", "zip": "not a PyTorch", "weights": "weights alone"}
    for name, cause in {**causes, "empty": "is empty", "absent": "does not exist"}.items():
        with pytest.raises(DeployError, match=cause):
            load_checkpoint(tmp_path / f"{name}.pt")


def test_a_checkpoint_that_the_code_does_not_fit_says_so(tmp_path):
    path, code, _ = with_user_block(tmp_path, BLOCK)
    code.write_text(code.read_text().replace("self.conv(x)", "self.renamed(x)"))
    with pytest.raises(DeployError, match=r"forward pass fails.*renamed"):
        load_checkpoint(path, [code])


def test_a_stock_model_needs_no_code(tmp_path):
    assert load_checkpoint(untrained("yolo26n.yaml", tmp_path / "stock.pt", nc=2)).names == ("0", "1")


def test_a_layer_that_compiles_its_attributes_is_not_rebuilt(tmp_path):
    """Copying a torch.fx module, as training does, executes the source code that its graph gives."""
    source = "class DualGraphModule(nn.Module):\n    pass\nBlock = DualGraphModule"
    path, _, _ = with_user_block(tmp_path, source, "torchvision.models.feature_extraction")
    with pytest.raises(DeployError, match=r"not installed.*DualGraphModule"):
        load_checkpoint(path)


@pytest.mark.parametrize(
    "path",
    [
        "ultralytics.nn.tasks.WorldModel",
        "ultralytics.nn.tasks.YOLOESegModel",
        "ultralytics.nn.distill_model.DistillationModel",
        "torchvision.models.resnet.ResNet18_Weights",
        "torchvision.models.feature_extraction._CodeOnlyModule",
        "torchvision.models._api.Enum",
        "mqa_deploy.models.heatmap.RawOutputModel",
    ],
)
def test_classes_that_download_or_only_pass_through_a_layers_module_do_not_resolve(path):
    assert Resolver().resolve(path) is None


@pytest.mark.parametrize("owner", ["layer", "child", "tensor"])
def test_copying_and_saving_cannot_be_redirected(tmp_path, owner):
    model = demo_model()
    layer = model.model[0]
    attributes = {"layer": vars(layer), "child": layer._modules, "tensor": vars(layer.conv.weight)}[owner]
    attributes["__deepcopy__"] = torch.nn.Identity()
    with pytest.raises(DeployError, match=r"__deepcopy__.*was not run"):
        load_checkpoint(save(model, tmp_path / "bad.pt"))


def test_what_code_merely_imports_cannot_be_called(tmp_path):
    marker, model, code = tmp_path / "marker", demo_model(), tmp_path / "blocks.py"
    code.write_text("from yaml import unsafe_load\n")
    payload = f"!!python/object/apply:io.FileIO [{marker}, w]"
    model.float = partial(yaml.unsafe_load, payload)
    with pytest.raises(DeployError):
        load_checkpoint(save(model, tmp_path / "bad.pt"), [code])
    assert not marker.exists()


def test_a_users_model_class_is_not_constructed_by_a_checkpoint(tmp_path):
    marker = tmp_path / "marker"

    def plant(model, own):
        config = {**model.yaml, "activation": f"open({str(marker)!r}, 'w')"}
        model.model[0].forward = partial(own.Mine, config)

    source = f"{BLOCK}\nfrom ultralytics.nn.tasks import DetectionModel\nclass Mine(DetectionModel):\n    pass\n"
    path, code, _ = with_user_block(tmp_path, source, edit=plant)
    with pytest.raises(DeployError):
        load_checkpoint(path, [code])
    assert not marker.exists()


def test_settings_are_plain_data_and_a_yaml_is_never_a_path(tmp_path):
    model = demo_model()
    settings = {"imgsz": np.int64(96), "data": Path("a/b.yaml"), "odd": torch.nn.ReLU(), "nested": [torch.nn.ReLU]}
    loaded = load_checkpoint(save(model, tmp_path / "a.pt", train_args=settings))
    assert loaded.train_args == {"imgsz": 96, "data": "a/b.yaml", "odd": None, "nested": [None]}
    with pytest.raises(DeployError, match="imgsz='large'"):
        load_checkpoint(save(model, tmp_path / "b.pt", train_args={"imgsz": "large"}))
    model.yaml = "other.yaml"
    with pytest.raises(DeployError, match="expected an Ultralytics"):
        load_checkpoint(save(model, tmp_path / "c.pt"))


class WithState:
    """Pickles as an instance of `cls` with this state, whatever form that has."""

    def __init__(self, cls, state):
        self.cls, self.state = cls, state

    def __reduce__(self):
        return self.cls, (), self.state


@pytest.mark.parametrize(
    ("cls", "state"),
    [
        (torch.nn.Identity, [("__reduce_ex__", torch.nn.Identity())]),
        (torch.nn.Identity, (["__module__", "planted"],)),
        (torch.nn.Identity, {"__module__": "planted"}),
        (SimpleNamespace, [("harmless", 1)]),
    ],
)
def test_state_in_any_form_cannot_redirect_saving(tmp_path, cls, state):
    model = demo_model()
    model.note = WithState(cls, state)
    with pytest.raises(DeployError, match="was not run"):
        load_checkpoint(save(model, tmp_path / "bad.pt"))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_block_with_weight_norm_is_exported(tmp_path):
    source = user_block("return self.conv(x)", "self.conv = nn.utils.weight_norm(nn.Conv2d(64, 64, 1))")
    path, code, model = with_user_block(tmp_path, source)
    assert same_model(load_checkpoint(path, [code]), model)
    assert export(path, code=[code], imgsz=(64, 64)).notes == []
