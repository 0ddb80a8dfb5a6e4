"""Our CUDA kernels, compiled as C++. One CPU thread plays all of a launch's threads in turn."""

import ctypes
import os
import re
import subprocess
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).parents[3] / "mqa_deploy"
PRELUDE = """
#include <algorithm>
#define __global__
static thread_local struct { int x; } blockIdx, blockDim, threadIdx;
static int atomicAdd(int* at, int by) { return (*at += by) - by; }
"""
# Backwards, since nothing may depend on the order of threads.
LAUNCHER = """
extern "C" void launch_%s(int blocks, int threads, long long* arguments) {
    for (blockDim.x = threads, blockIdx.x = blocks - 1; blockIdx.x >= 0; --blockIdx.x)
        for (threadIdx.x = threads - 1; threadIdx.x >= 0; --threadIdx.x) %s(%s);
}
"""
NUMBERS = {"long long": ctypes.c_longlong, "int": ctypes.c_int}


@cache
def parameter_types():
    """For each kernel, the C type of each parameter."""
    text = "".join(path.read_text() for path in PACKAGE.rglob("*.cu"))
    return {
        name: [one.strip().rpartition(" ")[0] for one in parameters.split(",")]
        for name, parameters in re.findall(r"__global__ void (\w+)\((.*?)\)", text, re.S)
    }


def ctypes_of(kernel):
    return tuple(ctypes.c_void_p if "*" in kind else NUMBERS[kind] for kind in parameter_types()[kernel])


@cache
def compiled(folder):
    library = Path(folder, "kernels.so")
    if not library.exists():
        source = PRELUDE + "".join(f'#include "{path}"\n' for path in PACKAGE.rglob("*.cu"))
        for name, kinds in parameter_types().items():
            source += LAUNCHER % (name, name, ", ".join(f"({kind})arguments[{i}]" for i, kind in enumerate(kinds)))
        scratch = library.with_suffix(f".{os.getpid()}")
        command = ["g++", "-O2", "-shared", "-fPIC", "-x", "c++", "-", "-o", scratch]
        subprocess.run(command, input=source, text=True, check=True)
        scratch.replace(library)
    return ctypes.CDLL(str(library))
