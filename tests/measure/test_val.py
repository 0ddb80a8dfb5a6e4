"""`val` on crowded, damaged and renumbered data."""

import json
import shutil

import numpy as np
import pytest

from mqa_deploy import DeployError, Detections, Detector
from mqa_deploy.datasets import Dataset, load_dataset, size_distribution
from mqa_deploy.measure.val import val, validate
from mqa_deploy.runtime.tasks.coco_scores import score
from mqa_deploy.runtime.tasks.truth import Truth


@pytest.fixture(scope="module")
def detect(onnx_file):
    with Detector(onnx_file) as detector:
        yield detector


@pytest.fixture
def root(images, data_yaml, tmp_path):
    for kind in ("images", "labels"):
        shutil.copytree(data_yaml.parent / kind / "val", tmp_path / "set" / kind)
    return tmp_path / "set"


@pytest.mark.parametrize("count", [101, 750])
def test_every_detection_of_a_crowd_is_scored(count):
    boxes = np.arange(count, dtype=np.float32)[:, None] * [10, 0, 10, 0] + [0, 0, 8, 8]
    classes = np.zeros(count, np.int64)
    found = Detections(boxes, np.linspace(0.9, 0.5, count), classes, ("seed",), (8, 10 * count))
    assert score([found], [Truth.of(boxes, classes)]).map == pytest.approx(1)


def test_a_cap_that_was_reached_is_reported(detect, root):
    dataset = load_dataset(root)
    free, capped = validate(detect, dataset), validate(detect, dataset, max_det=1)
    assert (free.max_det, free.capped_images, free.capped_confidence) == (300, 0, None)
    assert (capped.max_det, capped.capped_images) == (1, 24)
    assert capped.capped_confidence > 0.5 and capped.map < free.map - 0.2


def test_the_default_cap_leaves_room_for_every_object(detect, root):
    (root / "labels" / "0003.txt").write_text("".join(f"0 {x / 400} 0.5 0.01 0.01\n" for x in range(350)))
    assert validate(detect, load_dataset(root)).max_det == 350


def test_damaged_images_are_left_out_and_the_rest_keep_their_labels(detect, root):
    images = load_dataset(root).images
    damaged = [images[0], images[9], images[23]]
    expected = validate(detect, Dataset([image for image in images if image not in damaged]))
    for image, content in zip(damaged, (damaged[0].read_bytes()[:700], b"", b"<html>404</html>"), strict=True):
        image.write_bytes(content)
    with pytest.warns(UserWarning, match=r"(?s)Left out 3 of 24.*0000\.jpg.*0009\.jpg.*0023\.jpg"):
        accuracy = validate(detect, load_dataset(root))
    assert (accuracy.images, accuracy.map, accuracy.unreadable) == (21, expected.map, list(map(str, damaged)))
    assert sum(size_distribution(load_dataset(root), 256).values()) > 0
    with pytest.raises(DeployError, match="None of the 3 images"):
        validate(detect, Dataset(damaged))


def test_renumbered_classes_score_the_same(detect, root):
    expected = validate(detect, load_dataset(root))
    for label in (root / "labels").iterdir():
        label.write_text("".join(f"{(int(row[0]) + 1) % 3}{row[1:]}\n" for row in label.read_text().splitlines()))
    (root / "classes.txt").write_text("triangle\ncircle\nsquare\n")
    assert validate(detect, load_dataset(root)).by_class == expected.by_class


def test_val_opens_the_model_and_the_data_and_writes_its_reports(detect, onnx_file, root, tmp_path, capfd):
    steps = []
    done = val(str(onnx_file), str(root), json_file=str(tmp_path / "val.json"), progress=steps.append)
    assert done.accuracy.map == validate(detect, load_dataset(root)).map and steps[-1] == "Scoring"
    assert (done.head, done.runs_on) == ("nms", detect.description)
    assert json.loads((tmp_path / "val.json").read_text())["map"] == done.accuracy.map
    assert done.plot == tmp_path / "val-pr.png" and done.plot.exists()
    assert capfd.readouterr().out == ""


def test_val_writes_no_report_over_an_input(onnx_file, root):
    with pytest.raises(DeployError, match="would overwrite"):
        val(onnx_file, root, json_file=root / "images" / "0000.jpg")


def test_the_command_reports_the_cap_and_the_damage(cli, command, onnx_file, root, tmp_path):
    (root / "images" / "0005.jpg").write_bytes(b"\xff\xd8\xff")
    done = cli("val", onnx_file, "--data", root, "--max-det", 1, "--json", "val.json")
    assert "23 of them reached the cap of 1" in done.stdout and "0005.jpg is damaged" in done.stderr
    report = json.loads((tmp_path / "val.json").read_text())
    assert (report["max_det"], report["capped_images"], len(report["unreadable"])) == (1, 23, 1)
    assert "only a data YAML" in command("val", onnx_file, "--data", root, "--split", "test", status=1).stderr
