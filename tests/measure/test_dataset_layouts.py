"""Layouts that could be misread without a word: each gives the right images and boxes, or a refusal."""

import json
import warnings

import cv2
import numpy as np
import pytest

from mqa_deploy import DeployError
from mqa_deploy.datasets import load_dataset
from mqa_deploy.datasets.classes import match_classes

NAMES = ("ant", "bee", "fly")
SIZE = (40, 80)
ROW, BOX = "1 0.5 0.5 0.5 0.5\n", [20, 10, 60, 30]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    """A warning that a test does not expect is an error."""
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


@pytest.fixture
def make(tmp_path):
    def write(*names, text=ROW):
        for name in names:
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix in (".png", ".jpg"):
                cv2.imwrite(str(path), np.zeros((*SIZE, 3), np.uint8))
            else:
                path.write_text(text)

    return write


def objects(source, **options):
    """Each image's class names, as a model with NAMES would be scored on them."""
    dataset = load_dataset(source, names=NAMES, **options)
    dataset.check_labels()
    truths = {image: dataset.truth_for_model(image, SIZE, NAMES) for image in dataset.images}
    return {image.name: [NAMES[index] for index in truth.class_id] for image, truth in truths.items()}


@pytest.mark.parametrize("split", ["train", "valid", "test"])
def test_a_roboflow_export_inside_another_reads_its_own_images(make, split):
    make(f"{split}/images/old.png", f"new/{split}/images/new.png", f"new/{split}/labels/new.txt")
    make("new/data.yaml", text=f"val: ../{split}/images\n")
    with pytest.warns(UserWarning, match=f"taken to mean .*new/{split}/images"):
        assert objects("new/data.yaml") == {"new.png": ["bee"]}


def test_any_other_way_up_is_taken_as_written(make):
    make("images/a.png", "labels/a.txt", "config/images/b.png")
    make("config/data.yaml", text="val: ../images\n")
    with pytest.warns(UserWarning, match="not .*config/images"):
        assert objects("config/data.yaml") == {"a.png": ["bee"]}


@pytest.mark.parametrize("line", ["data/obj/a.png", "obj/a.png", "./obj/a.png", "data\\obj\\a.png", "obj"])
def test_a_list_is_read_from_its_own_folder_before_the_working_one(make, line):
    make("set/obj/a.png", "set/obj/a.txt", "data/obj/a.png", "obj/a.png")
    make("set/list.txt", text=line)
    assert objects("set/list.txt") == {"a.png": ["bee"]}


def test_a_list_may_start_from_the_yamls_root_and_counts_an_image_once(make):
    make("set/images/a.png", "set/labels/a.txt")
    make("set/lists/val.txt", text="images/a.png\nimages/../images/a.png\n")
    make("set/d.yaml", text="path: ~\nval: [lists/val.txt, images]\n")
    assert len(load_dataset("set/d.yaml").images) == 1


def test_an_image_missing_from_a_list_is_not_borrowed_from_elsewhere(make):
    make("set/images/a.png", "images/a.png", "images/b.png")
    make("set/list.txt", text="images/a.png\nimages/b.png\n")
    with pytest.raises(DeployError, match=r"set/images/b\.png does not exist"):
        load_dataset("set/list.txt")


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("set/valid/classes.txt", "\ufeffbee\r\nFly\r\nant\r\n\r\n"),
        ("set/valid/labels/classes.txt", "bee\nfly\n"),
        ("set/valid/obj.names", "ant\nfly\n"),
        ("set/valid/insects.yml", "val: images\nnames: [ant, fly, bee]"),
        ("set/data.yaml", "val: ../valid/images\nnames: [bee, fly, ant]"),
    ],
)
def test_classes_are_matched_by_the_names_that_lie_around_a_folder(make, file, text):
    make("set/valid/images/a.png", "set/valid/labels/a.txt")
    make(file, text=text)
    assert objects("set/valid/images") == {"a.png": ["fly"]}


@pytest.mark.parametrize(
    ("data", "model", "expected"),
    [
        (("cafe\u0301\u00a0cup", "TV"), ("tv", "caf\u00e9 cup"), (1, 0)),
        (("a", "A"), ("A", "a"), (1, 0)),
        (("1", "10", "2"), ("1", "2", "10"), (0, 2, 1)),
        (("crane", "hen", "crane"), ("crane", "hen", "crane"), (0, 1, 2)),
        (("ant", "bee"), ("0", "1"), (0, 1)),
        (("Ameise", "Biene"), ("ant", "bee"), (0, 1)),
    ],
)
def test_how_class_names_are_matched(data, model, expected):
    assert match_classes(data, model) == expected


def test_a_yaml_about_something_else_names_no_classes(make):
    make("set/images/a.png", "set/labels/a.txt", "other/b.png")
    make("data.yaml", text="val: other\nnames: [bee, fly, ant]")
    make("set/broken.yaml", text="[")
    assert objects("set") == {"a.png": ["bee"]}


def test_class_lists_that_contradict_each_other_are_refused(make):
    make("one/images/a.png", "one/labels/a.txt", "two/images/b.png", "two/labels/b.txt")
    make("one/classes.txt", text="ant\nbee\n")
    make("two/classes.txt", text="bee\nant\n")
    make("d.yaml", text="val: two/images\nnames: [ant, bee, fly]")
    for source in (".", "d.yaml"):
        with pytest.raises(DeployError, match="number the classes differently"):
            load_dataset(source)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("val: images\nnc: 3\nnames: [ant bee, fly]", "nc: 3 but 2 names"),
        ("val: images\nnames: {0: ant, 1: bee, 1: fly}", "'1' on line 2 is given again"),
        ("val: images\nval: other\n", "'val' on line 1 is given again"),
    ],
)
def test_a_yaml_that_contradicts_itself_is_refused(make, text, cause):
    make("images/a.png")
    make("d.yaml", text=text)
    with pytest.raises(DeployError, match=cause):
        load_dataset("d.yaml")


def test_keypoints_are_not_taken_for_a_polygon(make):
    make("images/a.png")
    make("labels/a.txt", text="1 0.5 0.5 0.5 0.5 0.1 0.1 0.9 0.9\n")
    make("d.yaml", text="val: images\nkpt_shape: [2, 2]\nnames: [ant, bee, fly]")
    for source in ("d.yaml", "images"):
        dataset = load_dataset(source)
        assert dataset.truth(dataset.images[0], SIZE, 3).xyxy.tolist() == [BOX]


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("images/Night/IMG_1.png", "Labels/night/img_1.TXT"),
        ("images/a.png", "labels/a.png.txt"),
        ("JPEGImages/a.png", "labels/a.txt"),
    ],
)
def test_label_files_are_found_in_other_spellings(make, image, label):
    make(image, label)
    assert list(objects(".").values()) == [["bee"]]


def test_an_image_does_not_take_the_labels_of_its_namesake(make):
    make("images/a.png", "images/A.png", "labels/a.txt")
    with pytest.warns(UserWarning, match="1 of 2 images have no label file"):
        assert objects("images") == {"A.png": [], "a.png": ["bee"]}


@pytest.mark.parametrize(
    "files",
    [
        ("images/cam_2/b.png", "labels/cam2/b.txt"),
        ("images/deep/b.png", "labels/b.txt"),
        ("images/frame_007.png", "labels/frame-7.txt"),
        ("images/x.png", "images/y.png", "labels/3f2a-x.txt", "labels/9c1b-y.txt"),
    ],
)
def test_labels_that_have_lost_their_images_are_refused(make, files):
    make("images/a.png", "labels/a.txt", *files)
    with pytest.raises(DeployError, match="label files have no image"):
        objects("images")


def test_backgrounds_are_counted_and_another_splits_labels_are_no_sign_of_trouble(make):
    make("images/val/a.png", "labels/val/a.txt", "images/val/b.png", "images/train/b.png", "labels/train/b.txt")
    make("labels/val/deleted.txt")
    with pytest.warns(UserWarning, match=r"1 of 2 images have no label file, such as images/val/b\.png"):
        assert objects("images/val") == {"a.png": ["bee"], "b.png": []}


def coco(make, images=({},), notes=({},), categories=()):
    """One labelled image, with some fields changed."""
    content = {
        "images": [{"id": 7, "file_name": "a.png", "height": 40, "width": 80, **one} for one in images],
        "annotations": [{"image_id": 7, "category_id": 4, "bbox": [20, 10, 40, 20], **one} for one in notes],
        "categories": [{"id": 4, "name": "bee"}, *categories],
    }
    make("a.png", "b.png")
    make("notes.json", text=json.dumps(content))
    return load_dataset("notes.json", names=NAMES)


@pytest.mark.parametrize(
    ("image", "note"),
    [
        ({"height": 120, "width": 240}, {"bbox": [60, 30, 120, 60], "area": 7200}),
        ({"height": 10, "width": 20}, {"bbox": [5, 2.5, 10, 5]}),
        ({"height": None, "width": 0}, {}),
        ({}, {"image_id": "7", "category_id": "4"}),
    ],
)
def test_coco_boxes_land_on_the_image_as_it_is(make, image, note):
    (truth,) = coco(make, [image], [note]).coco.values()
    assert (truth.xyxy.tolist(), truth.class_id.tolist(), truth.area.tolist()) == ([BOX], [1], [800])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"images": [{"height": 80, "width": 80}]}, "same proportions"),
        ({"images": [{"height": 80, "width": 40}]}, "EXIF"),
        ({"images": [{}, {"id": "7", "file_name": "b.png"}]}, "id 7 to several images"),
        ({"images": [{"file_name": "x/a.png"}, {"id": 8, "file_name": "y/a.png"}]}, "lists both"),
        ({"categories": [{"id": 4, "name": "fly"}]}, "id 4 to several categories"),
        ({"notes": [{"bbox": [0.25, 0.25, 0.5, 0.5]}]}, "fractions"),
        ({"notes": [{"bbox": [40, 20, 70, 35]}]}, "two corners"),
        ({"notes": [{"bbox": [200, 20, 10, 10]}]}, "outside"),
        ({"notes": [{"bbox": [20, 10, -5, 20]}]}, "positive size"),
    ],
)
def test_a_coco_file_that_does_not_fit_is_refused(make, changes, cause):
    with pytest.raises(DeployError, match=cause):
        coco(make, **changes)


def test_coco_annotations_of_unlisted_images_are_reported(make):
    with pytest.warns(UserWarning, match="does not list, such as 9"):
        coco(make, notes=[{}, {"image_id": 9}])
