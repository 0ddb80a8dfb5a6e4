"""Whether ONNX files can run here."""

import importlib
from functools import partial

from mqa_deploy.core.extras import install_command
from mqa_deploy.doctor.abilities import Ability


def abilities() -> list[Ability]:
    for_cuda = f"pip uninstall onnxruntime; {install_command('onnxruntime-gpu')}"
    return [
        Ability("Run .onnx on the CPU", partial(_starts_on, "cpu"), install_command("onnxruntime")),
        Ability("Run .onnx on CUDA", partial(_starts_on, "cuda"), for_cuda),
    ]


def _starts_on(device: str) -> str:
    """Only starting a session shows whether a provider works."""
    from mqa_deploy.runtime.backends import DeviceOptions
    from mqa_deploy.runtime.backends.onnxruntime import open_session, ort

    sample = importlib.import_module("onnxruntime.datasets").get_example("sigmoid.onnx")
    open_session(sample, DeviceOptions(device))
    return f"onnxruntime {ort.__version__}"
