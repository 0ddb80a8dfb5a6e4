"""Stand-ins for the CUDA driver and TensorRT. They test our logic, and are no evidence that either really ran.

Device memory is host memory, streams run their work only when waited on, the kernels are our real kernels.cu compiled
for the CPU, and a "plan" is an ONNX file. Every call is also checked against the real module's API.
"""

import ctypes
import itertools
import re
import subprocess
import threading
from types import SimpleNamespace

import numpy as np
import onnxruntime
from cuda.bindings import driver as real_driver

from mqa_deploy.runtime.cuda.kernels import SOURCE

SHIM = """
#include <algorithm>
#include <cmath>
using std::max; using std::min;
#define __device__
#define __global__
static thread_local struct { int x; } blockIdx, blockDim, threadIdx;
static int atomicAdd(int* at, int by) { return (*at += by) - by; }
#include "%s"
// Backwards, since nothing may depend on the order of threads.
#define LAUNCH(name) extern "C" void launch_##name(int blocks, int threads, long long* a)
#define EACH for (blockDim.x = threads, blockIdx.x = blocks - 1; blockIdx.x >= 0; --blockIdx.x) \\
    for (threadIdx.x = threads - 1; threadIdx.x >= 0; --threadIdx.x)
typedef unsigned char* bytes;
LAUNCH(letterbox) { EACH letterbox((bytes)a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], (bytes)a[10],
    a[11], a[12], a[13], a[14]); }
LAUNCH(select_anchors) { EACH select_anchors((float*)a[0], (float*)a[1], a[2], a[3], a[4], (int*)a[5], (float*)a[6]); }
"""
C_TYPES = {"long long": ctypes.c_longlong, "int": ctypes.c_int}


def compile_for_cpu(folder):
    (folder / "shim.cpp").write_text(SHIM % SOURCE)
    subprocess.run(
        ["g++", "-O2", "-ffp-contract=off", "-shared", "-fPIC", "shim.cpp", "-o", "k.so"], cwd=folder, check=True
    )
    return ctypes.CDLL(str(folder / "k.so"))


def declared_types(kernel):
    parameters = re.search(rf"void {kernel}\((.*?)\)", SOURCE.read_text(), re.S)[1].split(",")
    return tuple(ctypes.c_void_p if "*" in one else C_TYPES[one.strip().rpartition(" ")[0]] for one in parameters)


def memory(address, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype).reshape(shape)


class FakeDriver:
    def __init__(self, kernels, integrated=False):
        self._kernels, self._integrated, self._local = kernels, integrated, threading.local()
        self._ids, self._queues, self._capturing, self._named, self._checked = itertools.count(1), {}, {}, {}, set()
        self.allocations, self.graph_launches, self.launched, self.downloaded = {}, 0, set(), 0

    def __getattr__(self, name):
        real = getattr(real_driver, name)
        if not name.startswith("cu"):
            return real
        fake = getattr(type(self), f"_{name}", lambda *_: None)

        def call(*arguments):
            if name not in self._checked and name != "cuLaunchKernel":
                self._checked.add(name)
                try:  # with no driver here, the real function converts its arguments and then gives up
                    real(*arguments)
                except (TypeError, ValueError, OverflowError, AttributeError):
                    raise
                except Exception:
                    pass
            needs_context = name.startswith(("cuMem", "cuStream", "cuGraph", "cuModule", "cuLaunch"))
            assert not needs_context or getattr(self._local, "depth", 0), f"{name} with no current context"
            result = fake(self, *arguments)
            return (real_driver.CUresult.CUDA_SUCCESS, *(() if result is None else (result,)))

        return call

    def enqueue(self, stream, work):
        self._capturing.get(int(stream), self._queues[int(stream)]).append(work)

    def _cuDeviceGetCount(self):
        return 1

    def _cuDeviceGet(self, index):
        return real_driver.CUdevice(index)

    def _cuDevicePrimaryCtxRetain(self, device):
        return real_driver.CUcontext(1)

    def _cuDeviceGetName(self, length, device):
        return b"Stand-in GPU\0".ljust(length)

    def _cuDeviceGetAttribute(self, attribute, device):
        return {"MAJOR": 8, "MINOR": 6, "INTEGRATED": int(self._integrated)}[attribute.name.rpartition("_")[2]]

    def _cuCtxPushCurrent(self, context):
        self._local.depth = getattr(self._local, "depth", 0) + 1

    def _cuCtxPopCurrent(self):
        self._local.depth -= 1

    def _cuMemHostAlloc(self, size, flags=0):
        block = np.full(size, 0xFF, np.uint8)  # NaN as floats, so that a stale read shows
        self.allocations[block.ctypes.data] = block
        return block.ctypes.data

    def _cuMemAlloc(self, size):
        return real_driver.CUdeviceptr(FakeDriver._cuMemHostAlloc(self, size))

    def _cuMemFree(self, address):
        del self.allocations[address]

    _cuMemFreeHost = _cuMemFree

    def _cuMemHostGetDevicePointer(self, host, flags):
        return real_driver.CUdeviceptr(host)

    def _cuStreamCreate(self, flags):
        self._queues[handle := next(self._ids)] = []
        return real_driver.CUstream(handle)

    def _cuMemcpyHtoDAsync(self, target, source, size, stream):
        for address in (target, source):
            assert any(start <= address <= start + len(block) - size for start, block in [*self.allocations.items()])
        self.enqueue(stream, lambda: ctypes.memmove(target, source, size))

    def _cuMemcpyDtoHAsync(self, target, source, size, stream):
        self.downloaded += size
        FakeDriver._cuMemcpyHtoDAsync(self, target, source, size, stream)

    def _cuStreamSynchronize(self, stream):
        assert int(stream) not in self._capturing
        queue = self._queues[int(stream)]
        while queue:
            queue.pop(0)()

    def _cuStreamBeginCapture(self, stream, mode):
        self._capturing[int(stream)] = []

    def _cuStreamEndCapture(self, stream):
        self._named[handle := next(self._ids)] = self._capturing.pop(int(stream))
        return real_driver.CUgraph(handle)

    def _cuGraphInstantiate(self, graph, flags):
        return real_driver.CUgraphExec(int(graph))

    def _cuGraphLaunch(self, graph, stream):
        self.graph_launches += 1
        self._queues[int(stream)] += self._named[int(graph)]

    def _cuModuleLoadData(self, binary):
        assert binary.startswith(b"\x7fELF")
        return real_driver.CUmodule(1)

    def _cuModuleGetFunction(self, module, name):
        self._named[handle := next(self._ids)] = name.decode()
        return real_driver.CUfunction(handle)

    def _cuLaunchKernel(self, kernel, blocks, _y, _z, threads, _ty, _tz, shared, stream, parameters, extra):
        name, (values, types) = self._named[int(kernel)], parameters
        assert types == declared_types(name)
        self.launched.add(name)
        packed = (ctypes.c_longlong * len(values))(*values)
        self.enqueue(stream, lambda: getattr(self._kernels, f"launch_{name}")(blocks, threads, packed))


class Checked:
    """Each method call must fit a signature that the real class of the same name documents."""

    def __init__(self, real_class):
        vars(self)["real_class"] = real_class

    def __getattribute__(self, name):
        found = object.__getattribute__(self, name)
        if name.startswith("_") or name == "real_class":
            return found
        documented = getattr(self.real_class, name).__doc__

        def call(*arguments):
            signatures = re.findall(rf"{name}\(self: [\w.]+,? ?(.*?)\) ->", documented)
            counts = [(text.count(": ") - text.count(" = "), text.count(": ")) for text in signatures]
            assert any(least <= len(arguments) <= most for least, most in counts), documented
            return found(*arguments)

        return call

    def __setattr__(self, name, value):
        assert name.startswith("_") or hasattr(self.real_class, name)
        vars(self)[name] = value


def fake_tensorrt(real, driver, profiles):
    class Context(Checked):
        def __init__(self, session):
            super().__init__(real.IExecutionContext)
            self._session, self._profile, self._addresses, self._shape = session, 0, {}, None

        def set_optimization_profile_async(self, index, stream):
            self._profile = index
            return isinstance(stream, int)

        def set_input_shape(self, name, shape):
            low, _, high = profiles[self._profile]
            self._shape = tuple(real.Dims(shape))
            return name == "images" and all(a <= b <= c for a, b, c in zip(low, shape, high, strict=True))

        def set_tensor_address(self, name, address):
            self._addresses[name] = address
            return isinstance(address, int)

        def execute_async_v3(self, stream):
            shape, addresses = self._shape, dict(self._addresses)

            def run():
                outputs = self._session.run(
                    ["boxes", "logits"], {"images": memory(addresses["images"], shape, np.uint8)}
                )
                for name, output in zip(["boxes", "logits"], outputs, strict=True):
                    memory(addresses[name], output.shape, np.float32)[:] = output
                if profiler := vars(self).get("profiler"):
                    profiler.report_layer_time("/yolo/model.0/conv", 0.5)

            driver.enqueue(stream, run)
            return isinstance(stream, int)

    class Engine(Checked):
        def create_execution_context(self):
            return Context(self._session)

    class Runtime(Checked):
        def __init__(self, logger):
            super().__init__(real.Runtime)

        def deserialize_cuda_engine(self, plan):
            if plan.startswith(b"for another GPU"):
                return None
            engine = Engine(real.ICudaEngine)
            engine._session = onnxruntime.InferenceSession(plan)
            return engine

    return SimpleNamespace(__version__="10.3.0", Runtime=Runtime, ILogger=real.ILogger, IProfiler=real.IProfiler)
