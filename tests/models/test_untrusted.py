"""Nothing in a checkpoint is run by training. Each payload would only create a marker file."""

import copy
import shutil

import pytest
import torch
from ultralytics import YOLO
from ultralytics.nn.tasks import DetectionModel

from mqa_deploy import DeployError
from mqa_deploy.demo.shapes import write_dataset
from mqa_deploy.export import export
from mqa_deploy.export.loading.checkpoint import load_checkpoint
from mqa_deploy.measure.inspect import inspect
from mqa_deploy.models.graft import Plan, graft
from mqa_deploy.models.guards import no_unpickling
from mqa_deploy.models.heatmap import heatmap
from mqa_deploy.models.train import resume, train
from mqa_deploy.models.yaml_check import safe_to_build
from tests.support.checkpoints import demo_model, save
from tests.support.training import TINY, Touch, interrupted_run


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("tiny"), train=4, val=2)


@pytest.fixture(scope="module")
def stopped(checkpoint, data, tmp_path_factory):
    return interrupted_run(checkpoint, data, tmp_path_factory.mktemp("stopped") / "run")


@pytest.fixture
def last(stopped, tmp_path):
    """A run that someone else sent."""
    return shutil.copytree(stopped, tmp_path / "sent") / "weights" / "last.pt"


@pytest.fixture
def marker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield tmp_path / "marker"
    assert not (tmp_path / "marker").exists()


def edit(path, change):
    saved = torch.load(path, weights_only=False)
    change(saved)
    torch.save(saved, path)


def plant(config, route, marker):
    code = f"open({str(marker)!r}, 'w') and nn.SiLU()"
    torch.save(Touch(marker), marker.with_name("second.pt"))
    rows = {
        "function": [-1, 1, "torch_safe_load", [repr(str(marker.with_name("second.pt")))]],
        "nested model": [-1, 1, "DetectionModel", [{**copy.deepcopy(config), "activation": code}]],
    }
    if route in rows:
        config["backbone"][0] = rows[route]
    else:
        config["activation"] = code if route == "activation" else f"nn.LeakyReLU({code})"


@pytest.mark.parametrize("route", ["activation", "argument", "function", "nested model"])
def test_a_new_head_is_not_built_from_a_yaml_that_runs_code(data, tmp_path, marker, route):
    model = demo_model()
    model.names = {0: "cat", 1: "dog", 2: "bird"}
    plant(model.yaml, route, marker)
    with pytest.raises(DeployError, match="was not run"):
        train(save(model, tmp_path / "bad.pt"), data, epochs=1, **TINY)


def test_nothing_else_builds_the_yaml_at_all(data, images, tmp_path, marker):
    model = demo_model()
    plant(model.yaml, "activation", marker)
    path = save(model, tmp_path / "bad.pt", train_args={"imgsz": 64}, extra=Touch(marker))
    export(path, imgsz=(64, 64), layout="ultralytics")
    inspect(path)
    heatmap([path], images[0], tmp_path / "heat.jpg")
    train(graft(path, None, Plan(("p3",)))[0], data, epochs=1, **TINY)


def test_resuming_does_not_build_a_yaml_that_runs_code(last, marker):
    def change(saved):
        saved["ema"].names = {0: "cat", 1: "dog", 2: "bird"}
        plant(saved["ema"].yaml, "activation", marker)

    edit(last, change)
    with pytest.raises(DeployError, match="was not run"):
        resume(last)


@pytest.mark.parametrize(
    "row",
    [
        [-1, 1, "nn.DataParallel", []],
        [-1, 1, "nn.functional", []],
        [-1, 1, "Path", ["x"]],
        [-1, 1, "Conv", [8, "print(1)"]],
        [-1, 1, "Conv", [8, torch.nn.SiLU]],
        [-1, 1, "TorchVision", [8, "fasterrcnn_resnet50_fpn", None]],
        "Conv",
    ],
)
def test_rows_that_are_not_plain_layers_are_refused(row):
    with pytest.raises(DeployError, match="was not run"):
        safe_to_build({"backbone": [row], "head": []})


@pytest.mark.parametrize("activation", [None, "nn.ReLU6()", " torch.nn.LeakyReLU(0.1, inplace=True)"])
def test_honest_yamls_pass_unchanged(activation):
    for config in (demo_model().yaml, DetectionModel("yolo26n-p2.yaml", verbose=False).yaml):
        config["activation"] = activation
        assert safe_to_build(config) == config


def test_a_torchvision_backbone_is_rebuilt_without_its_download():
    config = {"backbone": [[-1, 1, "TorchVision", [512, "resnet18", "DEFAULT", True, 2]]], "head": []}
    assert safe_to_build(config)["backbone"][0][3] == [512, "resnet18", None, True, 2]


def test_resuming_unpickles_neither_last_nor_the_best_beside_it(last, marker):
    edit(last, lambda saved: saved.update(best_fitness=9.0, extra=Touch(marker)))  # so that best.pt is not replaced
    edit(last.with_name("best.pt"), lambda saved: saved.update(extra=Touch(marker)))
    assert not load_checkpoint(resume(last)).is_resumable


@pytest.mark.slow
def test_a_sound_last_does_not_vouch_for_the_best_beside_it(last, marker):
    edit(last, lambda saved: saved.update(best_fitness=9.0))
    torch.save(Touch(marker), last.with_name("best.pt"))
    resume(last)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("distill_model", "teacher.pt"),
        pytest.param("compile", True, marks=pytest.mark.slow),
        pytest.param("augmentations", [{"transform": {}}], marks=pytest.mark.slow),
    ],
)
def test_settings_that_load_code_are_not_taken_from_a_checkpoint(last, marker, key, value):
    torch.save(Touch(marker), "teacher.pt")
    edit(last, lambda saved: saved["train_args"].update({key: value}))
    with pytest.raises(DeployError, match=f"asks for {key}="):
        resume(last)
    assert resume(last, **{key: None if key != "compile" else False}).exists()


def test_a_checkpoint_does_not_choose_where_to_write(last, marker, tmp_path):
    edit(last, lambda saved: saved["train_args"].update(save_dir=str(marker), project=str(marker), name=str(marker)))
    alone = shutil.copy(last, tmp_path)
    assert resume(last).parent == last.parent
    assert resume(alone).parent == tmp_path / "runs/detect/train/weights"


def test_the_model_for_ultralytics_amp_check_is_not_unpickled_and_still_predicts(tmp_path, marker, images):
    honest, planted = save(demo_model(), tmp_path / "a.pt"), save(demo_model(), tmp_path / "b.pt", x=Touch(marker))
    expected = YOLO(honest)(images[0], verbose=False)[0].boxes.data
    with no_unpickling():
        assert len(expected) and torch.equal(YOLO(planted)(images[0], verbose=False)[0].boxes.data, expected)
