"""`ablate` as a library function. Studies that train are tested with the models."""

import json

import pytest

from mqa_deploy import DeployError
from mqa_deploy.jobs.ablate import ablate
from mqa_deploy.jobs.ablate.runs import Run


@pytest.fixture
def ready_made_runs(monkeypatch):
    """Each run ends at once, with an mAP that grows with the window and the seed."""
    studies = []

    def make_run(study, plan, seed, folder, study_folder):
        studies.append(study)
        window = (plan.windows[0] or 0) if plan else 0
        score = 0.5 + window / 100 + seed / 1000
        return Run("model.cpu", 1000, 1.0, 0.0, score, {"small": None, "medium": score, "large": score})

    def time_engines(engines):
        return {name: float(milliseconds) for milliseconds, name in enumerate(engines, 1)}

    monkeypatch.setattr("mqa_deploy.jobs.ablate.runs._make_run", make_run)
    monkeypatch.setattr("mqa_deploy.jobs.ablate.job.rehearse", lambda study: None)
    monkeypatch.setattr("mqa_deploy.jobs.ablate.job._time_engines", time_engines)
    return studies


def test_seeds_are_averaged_and_the_command_finds_the_same_study(ready_made_runs, command, checkpoint, data_yaml):
    options = {"values": [8, 4], "seeds": [0, 2], "at": "p3", "epochs": 4, "settings": {"imgsz": 128}}
    done = ablate(str(checkpoint), str(data_yaml), "study", freeze_epochs=1, **options)
    assert [variant.name for variant in done.variants] == ["no attention", "window 8", "window 4", "global"]
    assert [variant.map for variant in done.variants] == pytest.approx([0.501, 0.581, 0.541, 0.501])
    assert [variant.is_pareto for variant in done.variants] == [True, True, False, False]
    assert done.variants[1].map_spread == pytest.approx(2**0.5 / 1000) and done.variants[1].by_size["small"] is None
    assert ready_made_runs[0].settings == {"imgsz": 128, "epochs": 4, "frozen_epochs": 1}
    assert done.plot.exists() and done.object_sizes.imgsz == 128
    flags = "-o study --value 8,4 --seeds 0,2 --at p3 --epochs 4 --freeze-epochs 1 imgsz=128"
    output = command("ablate", checkpoint, "--data", data_yaml, *flags.split()).stdout
    assert len(ready_made_runs) == 8 and "58.10" in output and output.count("yes") == 2
    assert output.index("Objects at 128 px") < output.index("window 8")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "no data set"),
        ({"latency_only": True, "vary": "depth"}, "--vary"),
        ({"data": "d.yaml", "seeds": []}, "seeds"),
    ],
)
def test_a_study_that_cannot_run_is_refused(checkpoint, tmp_path, options, cause):
    with pytest.raises(DeployError, match=cause):
        ablate(checkpoint, output=tmp_path / "study", **options)
    assert not (tmp_path / "study").exists()


@pytest.mark.slow
def test_a_study_of_latency_builds_real_engines_and_prints_nothing(checkpoint, tmp_path, capfd):
    steps = []
    done = ablate(checkpoint, output=tmp_path, latency_only=True, at="p3", values=[5], progress=steps.append)
    assert [variant.name for variant in done.variants] == ["no attention", "window 5", "global"]
    assert all(variant.latency_ms > 0 and variant.map is None for variant in done.variants) and done.plot is None
    assert done.variants[1].padding_waste == pytest.approx(1 - 20 * 32 / (20 * 35))
    assert len(json.loads((tmp_path / "results.json").read_text())) == 3 and "Working on global, seed 0" in steps
    assert capfd.readouterr() == ("", "")
