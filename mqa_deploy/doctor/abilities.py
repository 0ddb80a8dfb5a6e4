"""What this machine can do, and the command that fixes each thing it cannot."""

import importlib
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import NamedTuple

from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.core.extras import REQUIRED_MODULES, install_command
from mqa_deploy.core.offline_cores import check_onnxruntime_can_start
from mqa_deploy.core.targets import TARGETS

BUILD_MODULES = ("onnx", "onnx_ir", "onnxsim", "onnxruntime")
ON_A_JETSON = "On a Jetson, make the venv with --system-site-packages. Elsewhere: "
# Each pair's wheels install into one folder, so that neither works reliably.
RIVALS = (("onnxruntime", "onnxruntime-gpu"), ("opencv-python", "opencv-python-headless"))


class Finding(NamedTuple):
    ability: str
    works: bool
    detail: str
    fix: str = ""


class Ability(NamedTuple):
    name: str
    check: Callable[[], str]
    """Says what it found, or raises."""
    fix: str


def examine() -> list[Finding]:
    abilities = [
        Ability("Read images", partial(versions, "cv2"), ON_A_JETSON + install_command("opencv")),
        Ability("Read videos", partial(versions, "av"), f"pip install {REQUIRED_MODULES['av']}"),
        Ability("Read model files", partial(versions, "msgspec"), "pip install msgspec"),
        Ability("Export checkpoints", partial(versions, "torch", "ultralytics"), install_command("export")),
        Ability("Build engines", _build_tools, install_command("cpu")),
        Ability("Use a GPU", describe_gpu, f"Install the NVIDIA driver, and run: {install_command('cuda')}"),
        Ability(
            "Use the fast GPU path", _kernels, f"It needs a GPU and NVRTC. On a PC, run: {install_command('cuda')}"
        ),
        *(ability for target in TARGETS for ability in target.module("doctor").abilities()),
        Ability("Predict on Ray", partial(versions, "ray", "pyarrow"), install_command("ray")),
    ]
    return [*map(_try, abilities), *_problems()]


def _problems() -> list[Finding]:
    """What is worth a line only when it is wrong."""
    findings = []
    try:
        check_onnxruntime_can_start()
    except DeployError as error:
        findings.append(Finding("All CPU cores are on", False, "ONNX Runtime needs them", str(error)))
    installed = {(one.metadata["Name"] or "").lower().replace("_", "-") for one in metadata.distributions()}
    for pair in RIVALS:
        if installed.issuperset(pair):
            fix = f"pip uninstall {' '.join(pair)}, then install one"
            findings.append(Finding("No clashing packages", False, f"{' and '.join(pair)} overwrite each other", fix))
    return findings


def _try(ability: Ability) -> Finding:
    try:
        return Finding(ability.name, True, ability.check())
    except Exception as error:  # a broken install can raise anything
        first_sentence = brief(error).partition(". ")[0]
        return Finding(ability.name, False, first_sentence[:160], ability.fix)


def versions(*modules: str) -> str:
    return ", ".join(f"{name} {importlib.import_module(name).__version__}" for name in modules)


def _build_tools() -> str:
    check_onnxruntime_can_start()
    return versions(*BUILD_MODULES, "polygraphy")


def describe_gpu() -> str:
    from mqa_deploy.runtime.backends.cuda.driver import Gpu

    gpu = Gpu()
    return f"{gpu.name} (SM {gpu.sm})"


def _kernels() -> str:
    from mqa_deploy.runtime.backends.cuda.driver import Gpu
    from mqa_deploy.runtime.backends.cuda.kernels import Kernels

    gpu = Gpu()
    with gpu.current():
        Kernels(gpu)
    return f"The kernels compile and load for SM {gpu.sm}"
