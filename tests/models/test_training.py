"""Short real trainings on generated shapes."""

import json
import shutil

import pytest
import torch
from ultralytics import YOLO

from mqa_deploy import DeployError, Detector
from mqa_deploy.build import build_engine
from mqa_deploy.datasets import load_dataset
from mqa_deploy.demo import CHECKPOINT
from mqa_deploy.export import export
from mqa_deploy.export.loading.checkpoint import load_checkpoint
from mqa_deploy.export.ultralytics_internals import no_downloads
from mqa_deploy.jobs.ablate import Study, run_study
from mqa_deploy.measure.val import validate
from mqa_deploy.models import register
from mqa_deploy.models.graft import Plan, graft
from mqa_deploy.models.train import resume, train
from mqa_deploy.models.trainer import AttentionTrainer
from tests.support.checkpoints import demo_model, save

QUICK = {"batch": 8, "nbs": 8, "warmup_epochs": 0, "plots": False, "mosaic": 0.0, "imgsz": 128, "fraction": 0.25}


@pytest.fixture
def grafted(checkpoint, tmp_path):
    return graft(checkpoint, tmp_path / "g.pt", Plan(("p3",), (4,), "window", shift=True))[0]


def weights(path):
    return load_checkpoint(path).model.state_dict()


def interrupt_after(epoch, monkeypatch):
    save_model = AttentionTrainer.save_model

    def save_then_stop(trainer):
        saved = save_model(trainer)
        if trainer.epoch == epoch:
            monkeypatch.undo()
            raise KeyboardInterrupt
        return saved

    monkeypatch.setattr(AttentionTrainer, "save_model", save_then_stop)


@pytest.mark.slow
@pytest.mark.parametrize("block", ["mqa", "window"])
def test_graft_train_export_int8_and_detect(checkpoint, data_yaml, tmp_path, block):
    """An inserted block wrecks the detector, so only real training can make it detect again."""
    start, _ = graft(checkpoint, tmp_path / "g.pt", Plan(("p3",), (4,), block, "insert"))
    blind = validate(Detector(export(start).path), load_dataset(data_yaml)).map50
    settings = {**QUICK, "imgsz": 256, "fraction": 1.0, "val": False, "lr0": 0.003, "project": str(tmp_path)}
    best = train(start, data_yaml, epochs=12, frozen_epochs=4, block_lr=3, **settings)
    engine = build_engine(export(best).path, target="cpu", precision="int8", data=data_yaml, max_drop=2)
    trained = validate(Detector(engine.path), load_dataset(data_yaml)).map50
    assert trained > 0.85 and trained > blind + 0.05


def test_stage_one_moves_only_the_blocks(checkpoint, data_yaml, tmp_path):
    start, _ = graft(checkpoint, tmp_path / "g.pt", Plan(("p3",)))
    before = weights(start)
    after = weights(train(start, data_yaml, epochs=2, frozen_epochs=2, project=str(tmp_path), **QUICK))
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert {name.split(".")[1] for name in moved} == {"8", "12", "16"} and "model.16.proj.weight" in moved
    assert not list(data_yaml.parent.rglob("*.cache"))


@pytest.mark.slow
def test_the_schedule_survives_an_interruption(grafted, data_yaml, tmp_path, monkeypatch):
    interrupt_after(0, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        schedule = {"frozen_epochs": 1, "block_lr": 0.5, "windows": [(14, 2), (8, None)]}
        train(grafted, data_yaml, epochs=4, project=str(tmp_path), name="run", **schedule, **QUICK)
    last, seen = tmp_path / "run" / "weights" / "last.pt", []
    assert load_checkpoint(last).model.model[16].window == 14
    step = AttentionTrainer.optimizer_step

    def watch(trainer):
        step(trainer)
        table, averaged = (model.model[16].relative_position_bias_table for model in (trainer.model, trainer.ema.ema))
        (group,) = [group for group in trainer.optimizer.param_groups if any(one is table for one in group["params"])]
        assert trainer.optimizer.state[table]["exp_avg"].shape == averaged.shape == table.shape
        assert group["initial_lr"] == 0.0005 and torch.allclose(averaged, table, atol=1e-3)
        seen.append((trainer.epoch, len(table)))

    monkeypatch.setattr(AttentionTrainer, "optimizer_step", watch)
    best = resume(last)
    assert sorted(set(seen)) == [(1, 27**2), (2, 15**2), (3, 15**2)]
    model = load_checkpoint(best).model
    assert model.model[16].window == model.model[8].window == model.yaml["backbone"][8][3][2] == 8
    assert not torch.equal(weights(best)["model.0.conv.weight"], weights(grafted)["model.0.conv.weight"])
    with pytest.raises(DeployError, match="finished"):
        resume(last)


def test_other_classes_get_a_new_head_that_learns_in_stage_one(data_yaml, tmp_path):
    model = demo_model()
    model.names = {0: "cat", 1: "dog", 2: "bird"}
    start = save(model, tmp_path / "pets.pt")
    best = train(start, data_yaml, epochs=1, frozen_epochs=1, project=str(tmp_path), **QUICK)
    assert load_checkpoint(best).names == ("circle", "square", "triangle")
    assert not torch.equal(weights(best)["model.16.cv3.0.2.bias"], weights(start)["model.16.cv3.0.2.bias"])


@pytest.mark.slow
def test_plain_ultralytics_trains_and_resumes_our_yaml(data_yaml, tmp_path, monkeypatch):
    def stop(trainer):
        raise KeyboardInterrupt

    register()
    data = shutil.copytree(data_yaml.parent, tmp_path / "data") / data_yaml.name
    model = YOLO(CHECKPOINT.with_suffix(".yaml"))
    model.add_callback("on_model_save", stop)
    with no_downloads():
        with pytest.raises(KeyboardInterrupt):
            model.train(data=data, epochs=2, project=str(tmp_path), name="run", **QUICK)
        YOLO(tmp_path / "run" / "weights" / "last.pt").train(resume=True)
    assert export(tmp_path / "run" / "weights" / "best.pt").manifest.source["classes_from_code"] == []


@pytest.mark.slow
def test_an_ablation_resumes_and_refuses_other_settings(checkpoint, data_yaml, tmp_path, monkeypatch):
    settings = {**QUICK, "epochs": 2, "frozen_epochs": 1}
    study = Study(checkpoint, "window", ["5"], Plan(("p3",)), data_yaml, [0], precision="fp32", settings=settings)
    interrupt_after(0, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        run_study(study, tmp_path)
    results = run_study(study, tmp_path)
    assert [result.name for result in results] == ["no attention", "window 5", "global"]
    assert all(result.map > 0.3 and result.latency_ms > 0 for result in results) and any(r.is_pareto for r in results)
    assert results[0].parameters < results[1].parameters and results[0].gflops < results[1].gflops < results[2].gflops
    assert results[1].padding_waste == pytest.approx(1 - 12 * 16 / (15 * 20))
    monkeypatch.setattr("mqa_deploy.jobs.ablate.runs.train", None)
    assert [r.map for r in run_study(study, tmp_path)] == [
        row["map"] for row in json.loads((tmp_path / "results.json").read_text())
    ]
    with pytest.raises(DeployError, match="other settings"):
        run_study(Study(checkpoint), tmp_path)


def test_an_ablation_that_cannot_finish_fails_before_training(checkpoint, data_yaml, tmp_path, monkeypatch):
    monkeypatch.setattr("mqa_deploy.jobs.ablate.runs.train", None)
    with pytest.raises(DeployError, match="p9"):
        run_study(Study(checkpoint, "position", ["p3", "p9"], data=data_yaml), tmp_path / "study")
    assert not (tmp_path / "study").exists()
