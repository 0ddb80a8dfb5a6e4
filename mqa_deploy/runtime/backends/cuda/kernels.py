"""Compiling a file of CUDA kernels with NVRTC, and launching them."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from mqa_deploy.core.errors import DeviceError, brief
from mqa_deploy.core.extras import install_command, require
from mqa_deploy.runtime.backends.cuda.driver import Gpu, Stream, call

SOURCE = Path(__file__).with_name("kernels.cu")
THREADS_PER_BLOCK = 128


@cache
def compile_kernels(sm: int, source: Path = SOURCE) -> bytes:
    nvrtc = require("cuda.bindings.nvrtc")
    try:
        status, program = nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], [])
    except (RuntimeError, OSError) as error:
        raise DeviceError(
            f"Found no NVRTC library to compile the kernels with. On a Jetson, run sudo apt install nvidia-jetpack; "
            f"elsewhere, {install_command('cuda')}. The loader said: {brief(error)}"
        ) from error
    try:
        options = [f"--gpu-architecture=sm_{sm}".encode()]
        if int(status) != 0 or int(nvrtc.nvrtcCompileProgram(program, len(options), options)[0]) != 0:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise DeviceError(f"NVRTC could not compile for SM {sm}: {log.decode(errors='replace').strip(chr(0))}")
        binary = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, binary)
        return bytes(binary)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Kernels:
    """The kernels of one source file, loaded on a GPU."""

    def __init__(self, gpu: Gpu, source: Path = SOURCE) -> None:
        self._module = call("cuModuleLoadData", compile_kernels(gpu.sm, source))
        gpu.owns(self, "cuModuleUnload", self._module)
        self._functions: dict[str, Any] = {}

    def launch(self, name: str, stream: Stream, threads: int, arguments: Sequence[tuple[int, Any]]) -> None:
        """Each argument is a value and its ctypes type."""
        if name not in self._functions:
            self._functions[name] = call("cuModuleGetFunction", self._module, name.encode())
        grid, block = (-(-threads // THREADS_PER_BLOCK), 1, 1), (THREADS_PER_BLOCK, 1, 1)
        values, types = zip(*arguments, strict=True)
        call("cuLaunchKernel", self._functions[name], *grid, *block, 0, stream.handle, (values, types), 0)
