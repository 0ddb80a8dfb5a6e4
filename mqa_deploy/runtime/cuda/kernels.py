"""Compiling kernels.cu with NVRTC, and launching its kernels."""

from ctypes import c_int, c_longlong, c_void_p
from pathlib import Path
from typing import Any

from mqa_deploy.errors import brief
from mqa_deploy.extras import require
from mqa_deploy.runtime.cuda.driver import CudaError, Gpu, Stream, call
from mqa_deploy.runtime.cuda.frames import DeviceFrame
from mqa_deploy.runtime.letterbox import PADDING, Placement

SOURCE = Path(__file__).with_name("kernels.cu")
BLOCK = 128


def compile_kernels(sm: int) -> bytes:
    nvrtc = require("cuda.bindings.nvrtc")
    try:
        status, program = nvrtc.nvrtcCreateProgram(SOURCE.read_bytes(), b"kernels.cu", 0, [], [])
    except (RuntimeError, OSError) as error:
        raise CudaError(f"Found no NVRTC library ({brief(error)}). It comes with the CUDA toolkit.") from error
    try:
        # A fused multiply-add would round differently from OpenCV.
        options = [f"--gpu-architecture=sm_{sm}".encode(), b"--fmad=false"]
        if int(status) != 0 or int(nvrtc.nvrtcCompileProgram(program, len(options), options)[0]) != 0:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise CudaError(f"NVRTC could not compile for SM {sm}: {log.decode(errors='replace').strip(chr(0))}")
        binary = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, binary)
        return bytes(binary)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Kernels:
    def __init__(self, gpu: Gpu) -> None:
        module = call("cuModuleLoadData", compile_kernels(gpu.sm))
        gpu.owns(self, "cuModuleUnload", module)
        self._letterbox = call("cuModuleGetFunction", module, b"letterbox")
        self._select = call("cuModuleGetFunction", module, b"select_anchors")

    def letterbox(self, stream: Stream, frame: DeviceFrame, placement: Placement, canvas: int) -> None:
        geometry = (*placement.original, *placement.resized, placement.top, placement.left)
        arguments = [
            (frame.address, c_void_p),
            *((stride, c_longlong) for stride in frame.strides),
            *((number, c_int) for number in geometry),
            (canvas, c_void_p),
            *((number, c_int) for number in (*placement.canvas, frame.shape[2], PADDING)),
        ]
        _launch(self._letterbox, stream, placement.canvas[0] * placement.canvas[1], arguments)

    def select(
        self, stream: Stream, boxes: int, logits: int, shape: tuple[int, int, int], control: int, rows: int
    ) -> None:
        """`shape` is that of the logits: (batch, anchors, classes)."""
        arguments = [
            *((address, c_void_p) for address in (boxes, logits)),
            *((number, c_int) for number in shape),
            *((address, c_void_p) for address in (control, rows)),
        ]
        _launch(self._select, stream, shape[0] * shape[1], arguments)


def _launch(kernel: Any, stream: Stream, threads: int, arguments: list[tuple[int, Any]]) -> None:
    values, types = zip(*arguments, strict=True)
    call("cuLaunchKernel", kernel, -(-threads // BLOCK), 1, 1, BLOCK, 1, 1, 0, stream.handle, (values, types), 0)
