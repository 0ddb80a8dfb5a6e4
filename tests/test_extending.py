"""A new target is one folder and one table row, and a new task one class and one table row."""

import numpy as np
import pytest
from typer.testing import CliRunner

from mqa_deploy import DeployError, Detector, draw
from mqa_deploy.build import build_engine
from mqa_deploy.cli import app
from mqa_deploy.core.targets import TARGETS, Target
from mqa_deploy.datasets import load_dataset
from mqa_deploy.demo.shapes import draw_scene
from mqa_deploy.doctor.abilities import examine
from mqa_deploy.doctor.self_test import self_test
from mqa_deploy.measure.val import validate
from mqa_deploy.runtime.tasks import TASKS
from mqa_deploy.verify import verify
from tests.support.toy_task import MARK, WidthTask, add_widths, assert_widths_follow_their_boxes

SCENE = draw_scene(np.random.default_rng(3), 256, 256).image


@pytest.fixture
def toy_target():
    TARGETS.insert(0, Target("toy", "tests.support.toy_target", (".toy",)))
    yield
    del TARGETS[0]


@pytest.fixture
def width_model(onnx_file, tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, "width", WidthTask())
    return add_widths(onnx_file, tmp_path / "width.onnx")


def command(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def test_a_new_target_works_in_every_command(toy_target, onnx_file, data_yaml, images, tmp_path):
    engine = tmp_path / "m.toy"
    assert "only a toy" in command("build-engine", onnx_file, "--target", "toy", "-o", engine)
    assert "Wrote" in command("optimize", onnx_file, "--target", "toy", "-o", tmp_path / "m.onnx")
    assert "pass" in command("verify", onnx_file, engine, "--data", data_yaml)
    assert "toy engine" in command("inspect", engine)
    assert "the toy library" in command("predict", engine, images[0])
    assert "the toy library" in command("val", engine, "--data", data_yaml)
    assert any(finding.ability == "Run toy engines" and finding.works for finding in examine())
    assert next(self_test("cpu")).subject == "toy"


def test_a_new_tasks_values_follow_their_boxes_on_every_backend(width_model, toy_target):
    engines = [build_engine(width_model, target=target, precision="fp32").path for target in ("cpu", "toy")]
    for model in (width_model, *engines):
        found = Detector(model)(SCENE)
        assert_widths_follow_their_boxes(found)
        assert_widths_follow_their_boxes(found.take(slice(None, None, -1)))


def test_a_new_task_compares_scores_and_draws_in_its_own_way(width_model, onnx_file, data_yaml, tmp_path):
    wrong = add_widths(onnx_file, tmp_path / "wrong.onnx", gain=2)
    same, different = verify([width_model, width_model, wrong], data_yaml, save=tmp_path)
    assert (same.failures, different.failures) == ([], ["the widths differ"])
    detect = Detector(width_model)
    assert validate(detect, load_dataset(data_yaml)).by_size == {"toy": 1.0}
    assert (draw(SCENE, detect(SCENE)) == MARK).all(axis=2).any()
    with pytest.raises(DeployError, match="is a width model; expected a detect model"):
        verify([onnx_file, width_model], data_yaml)


def test_a_task_of_a_later_release_is_refused(onnx_file, tmp_path):
    with pytest.raises(DeployError, match=r"task is 'width'.*Upgrade"):
        Detector(add_widths(onnx_file, tmp_path / "m.onnx"))
    with pytest.raises(DeployError, match=r"task is 'width'.*Upgrade"):
        build_engine(tmp_path / "m.onnx", target="cpu", progress=pytest.fail)
