"""Opening a data set in whichever form it is given."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import PathLike
from mqa_deploy.datasets import classes
from mqa_deploy.datasets.coco import images_near, read_coco
from mqa_deploy.datasets.contents import Dataset
from mqa_deploy.datasets.data_yaml import DataYaml
from mqa_deploy.datasets.locate import images_in
from mqa_deploy.runtime.media.bit_depth import check_bits

YAML_SUFFIXES = (".yaml", ".yml")


def load_dataset(
    source: PathLike,
    split: str = "val",
    annotations: PathLike | None = None,
    names: tuple[str, ...] = (),
    bits: int | None = None,
) -> Dataset:
    """`split` chooses within a YAML. `annotations` is a COCO JSON to use in place of YOLO labels.

    `names` are the model's classes, which a COCO JSON's categories are matched with.
    `bits` is the depth of 16-bit images that state none. A YAML can give it too.
    """
    path = Path(source).expanduser()
    data_yaml = DataYaml(path) if is_data_yaml(path) else None
    if bits is None and data_yaml:
        bits = data_yaml.bits()
    check_bits(bits)
    if data_yaml:
        images = data_yaml.images(split)
    elif path.suffix.lower() == ".json" and not path.is_dir():
        images = images_near(path)
        annotations = annotations or path
    else:
        images = images_in(path)
    dataset = _from_coco(images, Path(annotations), names) if annotations else _from_yolo(Dataset(images), data_yaml)
    return replace(dataset, bits=bits)


def load_val_split(source: PathLike, bits: int | None = None) -> Dataset | None:
    """None unless `source` is a YAML that has one."""
    path = Path(source).expanduser()
    if is_data_yaml(path) and DataYaml(path).has_split("val"):
        return load_dataset(path, "val", bits=bits)
    return None


def is_data_yaml(path: Path) -> bool:
    return path.suffix.lower() in YAML_SUFFIXES and not path.is_dir()


def _from_coco(images: list[Path], annotations: Path, names: tuple[str, ...]) -> Dataset:
    truths = read_coco(annotations, images, names)
    return Dataset(list(truths), coco=truths)


def _from_yolo(unnamed: Dataset, given: DataYaml | None) -> Dataset:
    """YOLO labels hold only numbers, so their names come from the YAML given, or from what lies around them."""
    image_by_folder = {label.parent: image for image, label in unnamed.label_files.items()}
    class_lists = filter(None, map(classes.find_class_list, image_by_folder))
    lists = {path: classes.read_class_list(path) for path in class_lists}
    if given and (names := given.names()):
        classes.check_same_numbering(given.path, names, lists)
        return replace(unnamed, names=names, keypoint_numbers=given.keypoint_numbers())
    yamls = [given] if given else _yamls_around(image_by_folder)
    if not lists:  # a class list among the labels is believed before a YAML that merely lies near them
        lists = {one.path: one.names() or () for one in yamls}
    keypoint_numbers = max((one.keypoint_numbers() for one in yamls), default=0)
    return replace(unnamed, names=classes.agreed_names(lists), keypoint_numbers=keypoint_numbers)


def _yamls_around(image_by_folder: dict[Path, Path]) -> list[DataYaml]:
    """The data YAMLs of folders that were given without them. One image of each `labels` tree is enough to ask."""
    samples = {classes.folders_above(folder)[-1]: image for folder, image in image_by_folder.items()}
    found = [_yaml_that_covers(image, root) for root, image in samples.items()]
    return [data_yaml for data_yaml in found if data_yaml is not None]


def _yaml_that_covers(image: Path, root: Path) -> DataYaml | None:
    for folder in (root, root.parent):  # Roboflow's lies above the folders of its splits
        for path in sorted(folder.glob("*.y*ml")):
            with suppress(DeployError, OSError):  # it may be a YAML about anything else
                found = DataYaml(path)
                if found.covers(image) and found.names():
                    return found
    return None
