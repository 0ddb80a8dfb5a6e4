"""Optional dependencies, and the command that installs each."""

import importlib
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from mqa_deploy.core.errors import DeployError, brief

EXTRA_FOR_MODULE = {
    "cuda": "cuda",
    "cv2": "opencv",
    "faster_coco_eval": "build",
    "llvmlite": "openvino",
    "matplotlib": "build",
    "polygraphy": "build",
    "pyarrow": "ray",
    "onnx": "build",
    "onnx_ir": "build",
    "onnxruntime": "onnxruntime",
    "onnxsim": "build",
    "openvino": "openvino",
    "ray": "ray",
    "supervision": "supervision",
    "torch": "export",
    "ultralytics": "export",
    "yaml": "build",
}
# Every install has these, unless its source was updated in place. Each has what to ask pip for.
REQUIRED_MODULES = {"av": '"av<19"', "msgspec": "msgspec"}
BACKEND_MODULES = ("onnxruntime", "openvino", "tensorrt", "tensorrt_rtx")
JETSON_RELEASE = Path("/etc/nv_tegra_release")
FIRST_RELEASE_OF_JETPACK_7 = 38


def install_command(*extras: str) -> str:
    """pip takes the extras from the installed mqa-deploy, whether that came from a checkout, a wheel or a git URL."""
    names = ",".join(dict.fromkeys(_for_this_machine(extra) for extra in extras))
    return f'pip install "mqa-deploy[{names}]"'


def explain_import_error(error: ImportError) -> DeployError:
    package = (error.name or "").partition(".")[0]
    if package in REQUIRED_MODULES:
        advice = f"Run: pip install {REQUIRED_MODULES[package]}"
    elif package not in EXTRA_FOR_MODULE:
        return DeployError(f"A library could not be imported: {brief(error)}")
    elif package == "cv2" and JETSON_RELEASE.is_file():
        advice = "Use JetPack's own: make the venv with --system-site-packages."
    else:
        advice = f"Run: {install_command(*_extras_for(package))}"
    return DeployError(f"This needs {package}, which could not be imported ({brief(error)}). {advice}")


def _extras_for(package: str) -> list[str]:
    """With what would otherwise be found missing next, so that one command is enough."""
    extra = EXTRA_FOR_MODULE[package]
    if extra == "opencv" and not any(map(_is_installed, BACKEND_MODULES)):
        return ["cpu"]
    if extra == "build" and not _is_installed("onnxruntime"):
        return [extra, "onnxruntime"]
    return [extra]


def _is_installed(module: str) -> bool:
    return module in sys.modules or find_spec(module) is not None


def _for_this_machine(extra: str) -> str:
    """On a Jetson, the GPU and build extras give way to JetPack's, which keep to its CUDA and its NumPy."""
    if extra not in ("build", "cuda", "onnxruntime", "tensorrt") or not JETSON_RELEASE.is_file():
        return extra
    release = re.search(r"R(\d+)", JETSON_RELEASE.read_text())
    jetpack = "jetpack7" if release and int(release[1]) >= FIRST_RELEASE_OF_JETPACK_7 else "jetpack6"
    return f"{jetpack}-run" if extra == "cuda" else jetpack


def require(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise explain_import_error(error) from error
