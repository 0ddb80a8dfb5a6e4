"""A job replaces its own outputs and nothing else."""

import json
import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

from mqa_deploy import DeployError
from mqa_deploy.demo import ONNX
from mqa_deploy.demo.shapes import draw_scene
from mqa_deploy.jobs.predict.folder import Saving, open_folder
from tests.support.outputs import contents, put
from tests.support.videos import write_video

JOB = ("in", "--save", "out", "--format", "json,coco,yolo")
OUTPUTS = ["a.png", "yolo/a.txt", "detections.json", "coco.json", "clip.mkv.jsonl", "clip.mkv.mp4"]


@pytest.fixture(autouse=True)
def inputs(predict):
    put("in/a.png")
    write_video("in/clip.mkv", 3)


def assert_refused(predict, *arguments, **options):
    before = contents("out")
    with pytest.raises(DeployError, match="--overwrite"):
        predict(*arguments, **options)
    assert contents("out") == before


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_file_of_the_users_is_kept_whenever_it_came(predict, name):
    Path("out/yolo").mkdir(parents=True)
    for _ in ("before the first run", "in place of an output"):
        Path("out", name).write_text("mine")
        assert_refused(predict, *JOB)
        assert_refused(predict, *JOB, "--resume")
        predict(*JOB, "--overwrite")
        assert sorted(contents("out")) == sorted(OUTPUTS) and contents("out")[name] != b"mine"


def test_the_same_job_repeats_however_it_is_spelt_and_wherever_its_folder_moves(predict):
    predict(*JOB)
    put("in/b.png", 1)
    shutil.copytree("out", "copy", copy_function=shutil.copyfile)
    predict(Path("in").absolute(), "--save", "copy", "--threads", 1, model=shutil.copy(ONNX, "renamed.onnx"))
    assert len(json.loads(Path("copy/detections.json").read_text())) == 2


def test_other_sources_options_or_weights_are_another_job(predict):
    predict(*JOB)
    put("other/z.png")
    Path("new.onnx").write_bytes(ONNX.read_bytes() + b"\x32\x03new")  # the same graph, with a doc string
    assert_refused(predict, "other", "--save", "out")
    assert_refused(predict, *JOB, "--conf", 0.9)
    assert_refused(predict, *JOB, model="new.onnx")
    predict("other", "--save", "out", "--overwrite")
    assert_refused(predict, *JOB)


def test_jobs_with_different_outputs_share_a_folder(predict):
    for _ in range(2):
        predict("in/a.png", "--save", "out")
        predict("in/clip.mkv", "--save", "out")


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_overwrite_does_not_write_through_a_link(predict, link):
    Path("precious").write_text("mine")
    Path("out/yolo").mkdir(parents=True)
    for name in OUTPUTS:
        link(Path("precious").absolute(), Path("out", name))
    predict(*JOB, "--overwrite")
    assert Path("precious").read_text() == "mine"


def test_not_even_overwrite_replaces_an_input(predict):
    with pytest.raises(DeployError, match="would overwrite the input"):
        predict("in", "--save", "in", "--overwrite")


def test_a_glob_does_not_take_outputs_for_inputs(predict):
    for _ in range(2):
        predict("**/*.png", "--save", "out")
    assert sorted(contents("out")) == ["a.png", "detections.json"]


def test_a_file_that_appears_during_the_run_is_kept_and_a_twin_run_is_refused():
    saving, name = Saving(Path("out"), "job"), Path("late.png")
    with open_folder(saving, [name], [], {}) as folder:
        Path("out", name).write_text("mine")
        with pytest.raises(DeployError, match="--overwrite"):
            folder.write(name, b"ours")
        with pytest.raises(DeployError, match="already saving"), open_folder(saving, [], [], {}):
            pass


@pytest.fixture
def card(tmp_path):
    """Three images in a folder."""
    folder = tmp_path / "card"
    for seed, name in enumerate(["a/1.jpg", "b/2.jpg", "c.jpg"]):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(folder / name), draw_scene(np.random.default_rng(seed), 90, 160).image)
    return folder


@pytest.mark.parametrize("change", ["another image", "gone", "resumed with both", "resumed with a twin number"])
def test_the_results_of_images_that_the_source_no_longer_holds_are_kept(predict, card, tmp_path, change):
    command = ["card", "--save", "kept", "--format", "json,coco"]
    predict(*command)
    before = {path: path.read_bytes() for path in (tmp_path / "kept").rglob("*.j*")}
    if change in ("another image", "resumed with both"):
        (card / "a/1.jpg").write_bytes((card / "c.jpg").read_bytes())
    if change in ("gone", "resumed with both"):
        (card / "b/2.jpg").unlink()
    if change == "resumed with a twin number":
        (card / "b").rename(card / "d")
    resume = ["--resume"] if "resumed" in change else []
    with pytest.raises(DeployError, match="another --save folder"):
        predict(*command, *resume)
    assert {path: path.read_bytes() for path in before} == before
    predict(*command, "--overwrite")
