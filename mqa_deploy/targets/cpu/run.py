"""Opens a cpu engine: with generated kernels where it has a program and this CPU can run one, and else in OpenVINO."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.extras import require
from mqa_deploy.runtime.backends.base import Backend, DeviceOptions
from mqa_deploy.targets.cpu.engine_file import CpuEngine

if TYPE_CHECKING:
    from mqa_deploy.targets.cpu.compiler.instruction_sets import InstructionSet


def open_backend(path: Path, device_options: DeviceOptions) -> Backend:
    return open_engine(CpuEngine.load(path), device_options)


def open_engine(engine: CpuEngine, device_options: DeviceOptions, on_trial: bool = False) -> Backend:
    """Each library is imported only if it is used, since that is much of an app's start-up."""
    if device_options.gpu is not None:
        raise DeployError(f"A cpu engine cannot run on {device_options.device}. Use a TensorRT engine or the .onnx.")
    if engine.program and (isa := instruction_set()):
        from mqa_deploy.targets.cpu.compiled_backend import CompiledBackend

        return CompiledBackend(engine, device_options, isa)
    from mqa_deploy.targets.cpu.openvino_backend import OpenVinoBackend

    return OpenVinoBackend(engine, device_options, on_trial)


def instruction_set() -> "InstructionSet | None":
    """The fastest one of this CPU that kernels can be generated for."""
    if sys.platform != "linux":
        return None
    require("llvmlite")
    from mqa_deploy.targets.cpu.compiler.instruction_sets import supported_here

    return next(iter(supported_here()), None)
