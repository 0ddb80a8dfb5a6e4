"""What this machine can do, and the command that fixes each thing it cannot."""

import importlib
from collections.abc import Callable
from importlib import metadata
from typing import NamedTuple

from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.core.extras import install_command
from mqa_deploy.core.offline_cores import check_onnxruntime_can_start

# Each pair's wheels install into one folder, so that neither works reliably.
RIVALS = (("onnxruntime", "onnxruntime-gpu"), ("opencv-python", "opencv-python-headless"))


class Finding(NamedTuple):
    ability: str
    works: bool
    detail: str
    fix: str = ""


def examine() -> list[Finding]:
    on_a_jetson = "On a Jetson, make the venv with --system-site-packages. Elsewhere: "
    checks: list[tuple[str, Callable[[], str], str]] = [
        ("Read images", lambda: _versions("cv2"), on_a_jetson + install_command("opencv")),
        ("Read videos", lambda: _versions("av"), install_command("")),
        ("Export checkpoints", lambda: _versions("torch", "ultralytics"), install_command("export")),
        ("Build engines", _build_tools, install_command("cpu")),
        ("Run .cpu engines", _openvino, install_command("openvino")),
        ("Run .onnx on the CPU", lambda: _onnxruntime("cpu"), install_command("onnxruntime")),
        (
            "Run .onnx on CUDA",
            lambda: _onnxruntime("cuda"),
            f"pip uninstall onnxruntime; {install_command('onnxruntime-gpu')}",
        ),
        ("Use a GPU", _gpu, f"Install the NVIDIA driver, and run: {install_command('cuda')}"),
        ("Use the fast GPU path", _kernels, f"It needs a GPU and NVRTC. On a PC, run: {install_command('cuda')}"),
        ("Build and run TensorRT engines here", _tensorrt, on_a_jetson + install_command("tensorrt")),
        ("Build RTX engines ahead of time", lambda: _versions("tensorrt_rtx"), install_command("tensorrt-rtx")),
        ("Predict on Ray", lambda: _versions("ray", "pyarrow"), install_command("ray")),
    ]
    findings = [_try(*check) for check in checks]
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


def _try(ability: str, check: Callable[[], str], fix: str) -> Finding:
    try:
        return Finding(ability, True, check())
    except Exception as error:  # a broken install can raise anything
        return Finding(ability, False, brief(error).partition(". ")[0][:160], fix)


def _versions(*modules: str) -> str:
    return ", ".join(f"{name} {importlib.import_module(name).__version__}" for name in modules)


def _build_tools() -> str:
    check_onnxruntime_can_start()
    return _versions("onnx", "onnx_ir", "onnxsim", "onnxruntime", "polygraphy")


def _openvino() -> str:
    from mqa_deploy.targets.cpu.run import has_bf16, int8_saturates, ov

    features = f"bf16: {'yes' if has_bf16(ov.Core()) else 'no'}, INT8 weights: {7 if int8_saturates() else 8} bits"
    return f"openvino {ov.__version__.partition('-')[0]}, {features}"


def _onnxruntime(device: str) -> str:
    """Only starting a session shows whether a provider works."""
    from mqa_deploy.runtime.backends import DeviceOptions
    from mqa_deploy.runtime.backends.onnxruntime import open_session, ort

    sample = importlib.import_module("onnxruntime.datasets").get_example("sigmoid.onnx")
    open_session(sample, DeviceOptions(device))
    return f"onnxruntime {ort.__version__}"


def _gpu() -> str:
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


def _tensorrt() -> str:
    from mqa_deploy.targets.tensorrt.library import TITLES, find_library, import_problem

    titles = [library.title for name in TITLES if (library := find_library(name))]
    if not titles:
        problems = [problem for name in TITLES if (problem := import_problem(name))]
        raise DeployError(f"Found {problems[0] if problems else 'no TensorRT'}")
    return f"{' and '.join(titles)} on {_gpu()}"
