"""Optional dependencies, and the command that installs each."""

import importlib
from types import ModuleType

from mqa_deploy.errors import DeployError, brief

EXTRA_FOR_MODULE = {
    "av": "",  # part of every install
    "cuda": "cuda",
    "cv2": "opencv",
    "faster_coco_eval": "build",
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


def install_command(extra: str) -> str:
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
