"""Opening a data set in whichever form it is given."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mqa_deploy.errors import DeployError
from mqa_deploy.files import PathLike
from mqa_deploy.measure.dataset import classes
from mqa_deploy.measure.dataset.coco import images_near, read_coco
from mqa_deploy.measure.dataset.contents import Dataset
from mqa_deploy.measure.dataset.data_yaml import DataYaml
from mqa_deploy.measure.dataset.locate import images_in

YAML_SUFFIXES = (".yaml", ".yml")


def load_dataset(
    source: PathLike, split: str = "val", annotations: PathLike | None = None, names: tuple[str, ...] = ()
) -> Dataset:
    """`split` chooses within a YAML. `annotations` is a COCO JSON to use in place of YOLO labels.

    `names` are the model's classes, which a COCO JSON's categories are matched with.
    """
    path = Path(source).expanduser()
    suffix = "" if path.is_dir() else path.suffix.lower()
    if suffix == ".json":
        return _from_coco(images_near(path), Path(annotations or path), names)
    data_yaml = DataYaml(path) if suffix in YAML_SUFFIXES else None
    images = data_yaml.images(split) if data_yaml else images_in(path)
    if annotations:
        return _from_coco(images, Path(annotations), names)
    return _from_yolo(Dataset(images), data_yaml)


def _from_coco(images: list[Path], annotations: Path, names: tuple[str, ...]) -> Dataset:
    truths = read_coco(annotations, images, names)
    return Dataset(list(truths), coco=truths)


def _from_yolo(unnamed: Dataset, given: DataYaml | None) -> Dataset:
    """YOLO labels hold only numbers, so their names come from the YAML given, or from what lies around them."""
    picture_by_folder = {label.parent: image for image, label in unnamed.label_files.items()}
    class_lists = filter(None, map(classes.find_class_list, picture_by_folder))
    lists = {path: classes.read_class_list(path) for path in class_lists}
    if given and (names := given.names()):
        classes.check_same_numbering(given.path, names, lists)
        return replace(unnamed, names=names, keypoint_numbers=given.keypoint_numbers())
    yamls = [given] if given else _yamls_around(picture_by_folder)
    lists = lists or {one.path: one.names() or () for one in yamls}
    keypoint_numbers = max((one.keypoint_numbers() for one in yamls), default=0)
    return replace(unnamed, names=classes.agreed_names(lists), keypoint_numbers=keypoint_numbers)


def _yamls_around(picture_by_folder: dict[Path, Path]) -> list[DataYaml]:
    """The data YAMLs of folders that were given without them. One picture of each `labels` tree is enough to ask."""
    samples = {classes.folders_above(folder)[-1]: image for folder, image in picture_by_folder.items()}
    return list(filter(None, (_yaml_that_covers(image, root) for root, image in samples.items())))


def _yaml_that_covers(image: Path, root: Path) -> DataYaml | None:
    for folder in (root, root.parent):  # Roboflow's lies above the folders of its splits
        for path in sorted(folder.glob("*.y*ml")):
            with suppress(DeployError, OSError):  # it may be a YAML about anything else
                found = DataYaml(path)
                if found.covers(image) and found.names():
                    return found
    return None
