"""A data set from a 12-bit camera gives the results of its 8-bit twin, in every command that reads data sets."""

import pickle
import shutil

import cv2
import numpy as np
import pytest
from ultralytics.cfg import get_cfg

from mqa_deploy import DeployError
from mqa_deploy.build import build_engine
from mqa_deploy.datasets import load_dataset
from mqa_deploy.models.training_data import LabelledImages
from mqa_deploy.verify import verify


@pytest.fixture(scope="module")
def deep_yaml(data_yaml, tmp_path_factory):
    """It states no depth."""
    root = shutil.copytree(data_yaml.parent, tmp_path_factory.mktemp("deep") / "set")
    rng = np.random.default_rng(0)
    for path in sorted(root.glob("images/*/*.jpg")):
        image = cv2.imread(str(path)).astype(np.uint16)
        cv2.imwrite(str(path.with_suffix(".png")), image << 4 | rng.integers(0, 16, image.shape, np.uint16))
        path.unlink()
    return root / data_yaml.name


@pytest.fixture(scope="module")
def yaml_with_bits(deep_yaml):
    path = deep_yaml.with_name("stated.yaml")
    path.write_text(deep_yaml.read_text() + "\nbits: 12\n")
    return path


def test_val(command, onnx_file, data_yaml, deep_yaml, yaml_with_bits):
    expected = command("val", onnx_file, "--data", data_yaml).stdout
    assert command("val", onnx_file, "--data", deep_yaml, "--bits", 12).stdout == expected
    assert command("val", onnx_file, "--data", yaml_with_bits).stdout == expected
    assert "--bits" in command("val", onnx_file, "--data", deep_yaml, status=1).stderr


def test_verify(onnx_file, cpu_engine, data_yaml, deep_yaml):
    (expected,), (found,) = (
        verify([onnx_file, cpu_engine], data_yaml),
        verify([onnx_file, cpu_engine], deep_yaml, bits=12),
    )
    assert found.agreement.expected == expected.agreement.expected > 0 and not found.failures


@pytest.mark.slow
def test_int8(onnx_file, deep_yaml, data_yaml, tmp_path):
    built = build_engine(onnx_file, tmp_path / "m.cpu", target="cpu", precision="int8", data=deep_yaml, bits=12)
    assert not verify([onnx_file, built.path], data_yaml)[0].failures


def test_training_sees_the_image_that_an_app_will(yaml_with_bits, data_yaml, tmp_path):
    data = {"nc": 3, "names": dict(enumerate("abc")), "channels": 3, "cache_folder": tmp_path}
    deep, plain = (
        LabelledImages(load_dataset(path), data=data, imgsz=64, augment=False, hyp=get_cfg())
        for path in (yaml_with_bits, data_yaml)
    )
    deep.im_files = pickle.loads(pickle.dumps(deep.im_files))  # as on the way to a data loader's process
    assert np.array_equal(deep.load_image(0)[0], plain.load_image(0)[0])


@pytest.mark.parametrize("bits", ["twelve", "[12]", "40"])
def test_a_depth_that_is_no_depth_is_refused(deep_yaml, bits):
    path = deep_yaml.with_name("bad.yaml")
    path.write_text(deep_yaml.read_text() + f"\nbits: {bits}\n")
    with pytest.raises(DeployError, match="from 8 to 16"):
        load_dataset(path)
