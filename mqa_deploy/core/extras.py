"""Optional dependencies, and the command that installs each."""

import importlib
import re
from pathlib import Path
from types import ModuleType

from mqa_deploy.core.errors import DeployError, brief

EXTRA_FOR_MODULE = {
    "av": "",  # part of every install
    "cuda": "cuda",
    "cv2": "opencv",
    "faster_coco_eval": "build",
    "matplotlib": "build",
    "msgspec": "",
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
JETSON_RELEASE = Path("/etc/nv_tegra_release")
FIRST_RELEASE_OF_JETPACK_7 = 38


def install_command(extra: str) -> str:
    """On a Jetson, the GPU and build extras give way to JetPack's, which keep to its CUDA and its NumPy."""
    if extra in ("build", "cuda", "onnxruntime", "tensorrt") and JETSON_RELEASE.is_file():
        release = re.search(r"R(\d+)", JETSON_RELEASE.read_text())
        jetpack = "jetpack7" if release and int(release[1]) >= FIRST_RELEASE_OF_JETPACK_7 else "jetpack6"
        extra = f"{jetpack}-run" if extra == "cuda" else jetpack
    target = f'".[{extra}]"' if extra else "."
    return f"pip install {target} (in your mqa-deploy checkout)"


def explain_import_error(error: ImportError) -> DeployError:
    package = (error.name or "").partition(".")[0]
    if package not in EXTRA_FOR_MODULE:
        return DeployError(f"A library could not be imported: {brief(error)}")
    return DeployError(
        f"This needs {package}, which could not be imported ({brief(error)}). "
        f"Run: {install_command(EXTRA_FOR_MODULE[package])}"
    )


def require(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise explain_import_error(error) from error
