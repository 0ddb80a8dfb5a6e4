"""The command that an error suggests installs what is missing. `.ci/installs` runs it on real installs."""

import re
from importlib.metadata import metadata

import pytest

from mqa_deploy.core import extras


def advice_for(package):
    return str(extras.explain_import_error(ImportError(f"No module named {package}", name=package)))


@pytest.mark.parametrize(("release", "jetpack"), [("# R36 (release), REVISION: 4.3", "6"), ("# R38 (release)", "7")])
def test_install_advice_on_a_jetson_names_jetpacks_extras(tmp_path, monkeypatch, release, jetpack):
    monkeypatch.setattr(extras, "JETSON_RELEASE", tmp_path / "release")
    assert "mqa-deploy[cuda]" in extras.install_command("cuda")
    extras.JETSON_RELEASE.write_text(release)
    assert f"mqa-deploy[jetpack{jetpack}-run]" in extras.install_command("cuda")
    assert f"mqa-deploy[jetpack{jetpack}]" in extras.install_command(
        "build"
    ) and "mqa-deploy[ray]" in extras.install_command("ray")
    assert "--system-site-packages" in advice_for("cv2")


@pytest.mark.parametrize(
    ("package", "installed", "expected"),
    [
        ("cv2", [], "cpu"),
        ("cv2", ["openvino"], "opencv"),
        ("onnx", ["openvino"], "build,onnxruntime"),
        ("onnx", ["onnxruntime"], "build"),
        ("torch", [], "export"),
    ],
)
def test_one_command_brings_all_that_is_missing(monkeypatch, package, installed, expected):
    monkeypatch.setattr(extras, "_is_installed", lambda module: module in installed)
    assert advice_for(package).endswith(f'Run: pip install "mqa-deploy[{expected}]"')


def test_every_extra_that_is_named_exists():
    named = {extra for package in extras.EXTRA_FOR_MODULE for extra in re.findall(r"\[(.*)\]", advice_for(package))}
    assert len(named) > 5 and named <= set(metadata("mqa-deploy").get_all("Provides-Extra"))
