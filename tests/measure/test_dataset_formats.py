"""Data sets as people keep them."""

import json
import shutil

import numpy as np
import pytest

from mqa_deploy import DeployError, Detector
from mqa_deploy.datasets import load_dataset, read_yolo_labels, size_distribution
from mqa_deploy.measure.val import validate

NAMES = ("circle", "square", "triangle")


@pytest.fixture
def root(data_yaml, tmp_path):
    """A Roboflow layout."""
    for kind in ("images", "labels"):
        shutil.copytree(data_yaml.parent / kind / "val", tmp_path / "valid" / kind)
    return tmp_path


@pytest.mark.parametrize(
    "text",
    [
        "val: valid/images\nnames: [circle, square, triangle]\n",
        "\ufeffval: ../valid/images\r\nnc: 3\r\nnames: ['circle', 'square', 'triangle']\r\nroboflow: {version: 2}\r\n",
        "path: valid\nVal: [images]\nnames:\n  2: triangle\n  '0': circle\n  1: square\n",
        "path: /moved/away\nvalid: valid\\images\nnames: [circle, square, triangle]\ndownload: exit 1\n",
        "val: list.txt\nnames: [circle, square, triangle]\n",
    ],
)
def test_yaml_spellings(root, text):
    lines = [f"./valid/images/{path.name}" for path in sorted((root / "valid" / "images").iterdir())]
    (root / "list.txt").write_bytes(("\ufeff" + "\r\n\r\n".join(lines)).encode())
    (root / "data.YAML").write_bytes(text.encode())
    dataset = load_dataset(root / "data.YAML")
    assert (len(dataset.images), dataset.names, dataset.is_labelled) == (24, NAMES, True)


def test_class_names_stay_text(root):
    (root / "d.yaml").write_text("val: valid/images\nnames: [no, 007, 1e3]\n")
    assert load_dataset(root / "d.yaml").names == ("no", "007", "1e3")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("val: nowhere\n", "does not exist"),
        ("train: valid/images\n", "no 'val' entry"),
        ("val: [unclosed\n", "not valid YAML"),
        ("val: valid/images\nnames: {1: a, 2: b}\n", "not numbered 0 to 1"),
    ],
)
def test_bad_yaml(root, text, cause):
    (root / "d.yaml").write_text(text)
    with pytest.raises(DeployError, match=cause):
        load_dataset(root / "d.yaml")


@pytest.mark.parametrize(
    "text",
    [
        "1 0.5 0.4 0.2 0.4",
        "\ufeff\r\n1\t0.5\t0.4\t0.2\t0.4 \r\n\r\n",
        "1.0, 0.5, 0.4, 0.2, 0.4\n,,,,\n",
        "# class x y w h\n1 5e-1 .4 0.2 0.4\n1 0.5 0.4 0.2 0.4\n",
        "1 0.4 0.2 0.6 0.3 0.5 0.6\n",
    ],
)
def test_label_spellings(tmp_path, text):
    (tmp_path / "a.txt").write_bytes(text.encode())
    class_id, boxes = read_yolo_labels(tmp_path / "a.txt", 3)
    assert class_id == [1]
    np.testing.assert_allclose(boxes, [[0.4, 0.2, 0.6, 0.6]])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("1 0,5 0,4 0,2 0,4", "decimal commas"),
        ("1 320 200 50 60", "fractions"),
        ("3 0.5 0.5 0.1 0.1", "0 to 2"),
        ("cat 0.5 0.5 0.1 0.1", "numbers only"),
        ("1 0.5 0.5 0.1 0.1 0.9", "6 numbers"),
        ("1 nan 0.5 0.1 0.1", "fractions"),
    ],
)
def test_bad_labels_name_the_line(tmp_path, row, cause):
    (tmp_path / "a.txt").write_text(f"0 0.5 0.5 0.1 0.1\n{row}\n")
    with pytest.raises(DeployError, match=f"line 2.*{cause}"):
        read_yolo_labels(tmp_path / "a.txt", 3)


def test_coco_json_scores_as_yolo_labels_do_and_nothing_is_written(root, onnx_file):
    (root / "valid" / "labels" / "0000.txt").unlink()
    (root / "valid" / "labels" / "0001.txt").write_text("")
    with Detector(onnx_file) as detect:
        yolo = load_dataset(root / "valid" / "images")
        images = [{"id": 100 + index, "file_name": path.name} for index, path in enumerate(yolo.images)]
        notes = [
            {"image_id": 100 + index, "category_id": 9 - int(class_id), "bbox": [x, y, right - x, bottom - y]}
            for index, path in enumerate(yolo.images)
            for (x, y, right, bottom), class_id, *_ in zip(*yolo.truth(path, detect(path).image_size, 3), strict=True)
        ]
        categories = [{"id": 0, "name": "shapes"}] + [
            {"id": 9 - index, "name": name} for index, name in enumerate(NAMES)
        ]
        coco = root / "valid" / "images" / "_annotations.coco.json"
        coco.write_text(json.dumps({"images": images, "annotations": notes, "categories": categories}))
        before = sorted(root.rglob("*"))
        from_yolo, from_coco = (validate(detect, one) for one in (yolo, load_dataset(coco, names=NAMES)))
    assert 0.5 < from_yolo.map == pytest.approx(from_coco.map) and sorted(root.rglob("*")) == before
    assert sum(size_distribution(yolo, 256).values()) == len(notes) == sum(row["objects"] for row in from_coco.by_class)


def test_labels_of_other_classes_or_none_are_refused(root, onnx_file):
    (root / "d.yaml").write_text("val: valid/images\nnames: [square, star, triangle]\n")
    with pytest.raises(DeployError, match="called 'star'"):
        validate(Detector(onnx_file), load_dataset(root / "d.yaml"))
    shutil.rmtree(root / "valid" / "labels")
    with pytest.raises(DeployError, match="no labels"):
        validate(Detector(onnx_file), load_dataset(root / "valid" / "images"))
