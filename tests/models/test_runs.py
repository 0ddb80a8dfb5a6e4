"""Where a run is written, and what it does with an imperfect data set."""

import shutil

import pytest

from mqa_deploy import DeployError
from mqa_deploy.demo.shapes import write_dataset
from mqa_deploy.models.run_folder import new_run_folder, resumed_run_folder
from mqa_deploy.models.train import resume, train
from tests.support.training import TINY, interrupted_run


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_dataset(tmp_path / "data", train=6, val=3)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.slow
def test_runs_go_under_the_working_folder_and_never_replace_each_other(checkpoint, data, tmp_path):
    first, second = (train(checkpoint, data, epochs=1, **TINY) for _ in range(2))
    assert first == tmp_path / "runs/detect/train/weights/best.pt"
    assert second != first and second.parents[2] == first.parents[2]
    assert new_run_folder(None, {"project": "bees"}) == {"project": str(tmp_path / "runs/detect/bees")}


@pytest.mark.slow
def test_the_command_writes_to_its_output(cli, checkpoint, data, tmp_path):
    cli("train", checkpoint, "--data", data, "--epochs", 1, "-o", "out/model", *(f"{k}={v}" for k, v in TINY.items()))
    assert (tmp_path / "out/model/weights/best.pt").is_file() and not (tmp_path / "runs").exists()


def test_an_output_that_holds_anything_is_refused(checkpoint, data, tmp_path):
    for output in (data.parent, data):
        with pytest.raises(DeployError, match="is in use"):
            train(checkpoint, data, output=output)
    with pytest.raises(DeployError, match="both -o and name="):
        train(checkpoint, data, output="new", name="other")
    with pytest.raises(DeployError, match="does not exist"):
        train(checkpoint, "mistyped.yaml", output="new")
    assert new_run_folder("new", {}) == {"save_dir": str(tmp_path / "new")}


@pytest.mark.slow
def test_a_run_and_its_data_may_move_before_it_is_resumed(checkpoint, data, tmp_path):
    run = interrupted_run(checkpoint, data, tmp_path / "run").rename(tmp_path / "moved")
    shutil.move(data.parent, "elsewhere")
    assert resume(run / "weights/last.pt", data=f"elsewhere/{data.name}").parent == run / "weights"
    assert not (tmp_path / "run").exists()
    assert resumed_run_folder(run / "weights/last.pt", "copy", {}) == {"save_dir": str(tmp_path / "copy")}
    assert resumed_run_folder(tmp_path / "last.pt", None, {}) == {"project": str(tmp_path / "runs/detect")}


@pytest.mark.parametrize("cache", [False, "disk"])
def test_damage_is_reported_and_the_data_set_is_left_as_it_was(checkpoint, data, cache):
    images = data.parent / "images"
    for name, kept in (("train/0002.jpg", 900), ("train/0005.jpg", 0), ("val/0001.jpg", 20)):
        (images / name).write_bytes((images / name).read_bytes()[:kept])
    (images / "train/0000.npy").write_text("the user's own notes")
    (data.parent / "labels/train/0003.txt").unlink()
    before = contents(data.parent)
    with pytest.warns(UserWarning) as caught:
        best = train(checkpoint, data, epochs=1, cache=cache, **TINY)
    said = "\n".join(str(warning.message) for warning in caught)
    assert all(part in said for part in ("2 of 6", "0002.jpg", "0005.jpg", "1 of 3", "1 of 6 images have no label"))
    assert best.is_file() and contents(data.parent) == before
    assert len(list(best.parents[1].glob("cache/*.npy"))) == (6 if cache else 0)
