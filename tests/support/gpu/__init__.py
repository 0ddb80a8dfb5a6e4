"""A stand-in GPU. It tests our logic and our calls, and is no evidence that CUDA or TensorRT really ran.

- `driver` keeps CUDA's rules for contexts, streams and captures, on host memory.
- `kernels` runs our real .cu files, compiled for the CPU.
- `tensorrt_runtime` runs, in place of a plan, the ONNX graph that it was built from.
- TensorRT-RTX's builder is the real one. `native_builder` stands in for that of TensorRT 8.6 to 11.
- Every call is checked against the real bindings of the library in question.
"""

import importlib.util
import json
import os
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path

VARIABLE = "MQA_DEPLOY_STAND_IN_GPU"


@dataclass(frozen=True)
class Machine:
    folder: str
    """For the compiled kernels and the graphs behind plans, which other processes need too."""
    tensorrt: str | None = "rtx"
    """"rtx", the folder of a native version's bindings, or None."""
    sm: int = 86
    is_jetson: bool = False
    gpus: int = 1
    defect: str | None = None

    def but(self, **changes):
        return replace(self, **changes)

    def environment(self):
        """With these variables, a Python process starts on this machine."""
        paths = [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH", "")]
        return {VARIABLE: json.dumps(asdict(self)), "PYTHONPATH": os.pathsep.join(filter(None, paths))}

    def modules(self):
        """The driver, and what to put into `sys.modules`. None there makes an import fail."""
        from . import bindings, native_builder, rtx_builder
        from .driver import Driver

        driver = Driver(self)
        modules = {"cuda.bindings.driver": driver, "tensorrt": None, "tensorrt_rtx": None}
        if self.tensorrt == "rtx":
            modules["tensorrt_rtx"] = rtx_builder.module(bindings.real_rtx(), driver)
        elif self.tensorrt:
            modules["tensorrt"] = native_builder.module(bindings.real_native(Path(self.tensorrt)), driver)
        return driver, modules


def install_for_this_process():
    driver, modules = Machine(**json.loads(os.environ[VARIABLE])).modules()
    sys.modules.update(modules)
    if importlib.util.find_spec("polygraphy"):
        from .driver import CudaRuntime

        importlib.import_module("polygraphy.cuda.cuda").G_CUDA = CudaRuntime(driver)
    return driver
