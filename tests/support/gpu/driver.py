"""A stand-in for `cuda.bindings.driver`.

Device memory is host memory, and a stream does its work only when it is waited for, so a missing wait gives stale data.
What CUDA refuses is refused with CUDA's status. What CUDA leaves undefined is noted in `broken_rules`.
"""

import ctypes
import itertools
import re
import threading
from dataclasses import dataclass, field

import numpy as np
from cuda.bindings import driver as real

from . import kernels

Status = real.CUresult
NEED_A_CONTEXT = ("cuMem", "cuStream", "cuGraph", "cuModule", "cuLaunch", "cuCtxSynchronize")
LEGACY_STREAM = 1
# No handle or address is ever used twice, since garbage from an earlier test may still free its own.
_handles, _all_drivers = itertools.count(16), []


class Refused(Exception):
    """Carries the status that the call returns."""


@dataclass
class Allocation:
    data: np.ndarray
    device: int
    is_host: bool


@dataclass
class Capture:
    thread: int
    work: list = field(default_factory=list)
    is_broken: bool = False


class Driver:
    def __init__(self, machine):
        self.machine, self.broken_rules, self.allocations = machine, [], {}
        self.graph_launches = self.downloaded = self.context_users = 0
        self.launched, self.calls_made = set(), set()
        self.sticky_error, self.during_capture = None, lambda: None
        self._failures, self._local = {}, threading.local()
        _all_drivers.append(self)
        self._queues, self._locks, self._captures, self._named = {LEGACY_STREAM: []}, {}, {}, {}

    def fail(self, name, status=Status.CUDA_ERROR_OUT_OF_MEMORY, after=0):
        """Lets `after` calls succeed, and fails the next one."""
        self._failures[name] = [None] * after + [status]

    def __getattr__(self, name):
        found = getattr(real, name)
        if not re.match("cu[A-Z]", name):
            return found
        implementation = getattr(type(self), f"_{name}")

        def call(*arguments):
            if name not in self.calls_made:
                self.calls_made.add(name)
                _convert_arguments(found, arguments)
            try:
                if planned := self._failures.get(name) and self._failures[name].pop(0):
                    raise Refused(planned)
                if name.startswith(NEED_A_CONTEXT):
                    self.check_context()
                return Status.CUDA_SUCCESS, implementation(self, *arguments)
            except Refused as refusal:
                return refusal.args[0], None

        return call

    @property
    def current_device(self):
        return self._context_stack[-1] if self._context_stack else None

    @property
    def _context_stack(self):
        return vars(self._local).setdefault("stack", [])

    def check_context(self):
        if self.current_device is None:
            self.broken_rules.append("a call with no current context")
            raise Refused(Status.CUDA_ERROR_INVALID_CONTEXT)
        if self.sticky_error:
            raise Refused(self.sticky_error)

    def is_capturing(self, stream):
        return int(stream) in self._captures

    def enqueue(self, stream, work):
        capture = self._captures.get(int(stream))
        if capture and capture.is_broken:
            raise Refused(Status.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
        (capture.work if capture else self._queues[int(stream)]).append(work)

    def wait_for_everything(self):
        """What an app's torch.cuda.synchronize() does. It breaks the captures of all threads."""
        if self._break_captures(list(self._captures.values())):
            raise Refused(Status.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        for stream in list(self._queues):
            self._cuStreamSynchronize(stream)

    def allocation_at(self, address, size=1):
        everything = list(self.allocations.items())
        return next((one for start, one in everything if start <= address <= start + len(one.data) - size), None)

    def view(self, address, shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        if self.allocation_at(address, size) is None:
            self.broken_rules.append("the GPU reached outside its allocations")
            raise Refused(Status.CUDA_ERROR_ILLEGAL_ADDRESS)
        return np.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype).reshape(shape)

    def allocate(self, size, device, is_host=False):
        own_captures = [one for one in list(self._captures.values()) if one.thread == threading.get_ident()]
        if self._break_captures(own_captures):
            raise Refused(Status.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        if size < 1:
            raise Refused(Status.CUDA_ERROR_INVALID_VALUE)
        block = np.full(size + 256, 0xFF, np.uint8)  # NaN as floats, so that a stale read shows
        data = block[-block.ctypes.data % 256 :][:size]
        self.allocations[data.ctypes.data] = Allocation(data, device, is_host)
        return data.ctypes.data

    def _break_captures(self, captures):
        for capture in captures:
            capture.is_broken = True
        return bool(captures)

    def _new(self, kind, thing):
        self._named[handle := next(_handles)] = thing
        return kind(handle)

    def _cuInit(self, flags):
        if not self.machine.gpus:
            raise Refused(Status.CUDA_ERROR_NO_DEVICE)

    def _cuDriverGetVersion(self):
        return 12060

    def _cuDeviceGetCount(self):
        return self.machine.gpus

    def _cuDeviceGet(self, index):
        return real.CUdevice(index)

    def _cuDeviceGetName(self, length, device):
        return b"Stand-in GPU\0".ljust(length)

    def _cuDeviceGetAttribute(self, attribute, device):
        major, minor = divmod(self.machine.sm, 10)
        return {"MAJOR": major, "MINOR": minor, "INTEGRATED": self.machine.is_jetson}[attribute.name.split("_")[-1]]

    def _cuDevicePrimaryCtxRetain(self, device):
        self.context_users += 1
        return real.CUcontext(1 + int(device))

    def _cuDevicePrimaryCtxRelease(self, device):
        self.context_users -= 1

    def _cuCtxPushCurrent(self, context):
        self._context_stack.append(int(context) - 1)

    def _cuCtxPopCurrent(self):
        self._context_stack.pop()

    def _cuCtxSynchronize(self):
        self.broken_rules.append("a wait for the whole GPU, which breaks the captures of other threads")
        self.wait_for_everything()

    def _cuMemAlloc(self, size):
        return real.CUdeviceptr(self.allocate(size, self.current_device))

    def _cuMemHostAlloc(self, size, flags):
        return self.allocate(size, self.current_device, is_host=True)

    def _cuMemHostGetDevicePointer(self, host, flags):
        return real.CUdeviceptr(host)

    def _cuMemFree(self, address):
        if self._break_captures(list(self._captures.values())):
            self.broken_rules.append("memory was freed during a capture")
        self.allocations.pop(address, None)  # unknown if it is null, or left over from an earlier test

    _cuMemFreeHost = _cuMemFree

    def _cuPointerGetAttribute(self, attribute, address):
        if (allocation := self.allocation_at(address)) is None:
            raise Refused(Status.CUDA_ERROR_INVALID_VALUE)
        return allocation.device

    def _cuMemcpyHtoDAsync(self, target, source, size, stream):
        if self.allocation_at(source, size) is None:  # ordinary memory is read at once
            if self.is_capturing(stream):
                self.broken_rules.append("a copy from ordinary memory was captured")
            staged = np.frombuffer(ctypes.string_at(source, size), np.uint8)
            self.enqueue(stream, lambda: np.copyto(self.view(target, size, np.uint8), staged))
        else:
            self._cuMemcpyDtoDAsync(target, source, size, stream)

    def _cuMemcpyDtoHAsync(self, target, source, size, stream):
        self.downloaded += size
        self.enqueue(stream, lambda: ctypes.memmove(target, self.view(source, size, np.uint8).ctypes.data, size))

    def _cuMemcpyDtoDAsync(self, target, source, size, stream):
        self.enqueue(stream, lambda: np.copyto(self.view(target, size, np.uint8), self.view(source, size, np.uint8)))

    def _cuStreamCreate(self, flags):
        self._queues[handle := next(_handles)] = []
        return real.CUstream(handle)

    def _cuStreamDestroy(self, stream):
        self._queues.pop(int(stream), None)

    def _cuStreamSynchronize(self, stream):
        if self.is_capturing(stream):
            self.broken_rules.append("a stream was waited for during its capture")
            self._break_captures([self._captures[int(stream)]])
            raise Refused(Status.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        queue = self._queues[int(stream)]
        with self._locks.setdefault(int(stream), threading.Lock()):
            while queue:
                queue.pop(0)()

    def _cuStreamBeginCapture(self, stream, mode):
        if self.is_capturing(stream):
            raise Refused(Status.CUDA_ERROR_ILLEGAL_STATE)
        self._captures[int(stream)] = Capture(threading.get_ident())
        self.during_capture()

    def _cuStreamEndCapture(self, stream):
        capture = self._captures.pop(int(stream))
        if capture.is_broken:
            raise Refused(Status.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
        return self._new(real.CUgraph, capture.work)

    def _cuGraphInstantiate(self, graph, flags):
        return self._new(real.CUgraphExec, self._named[int(graph)])

    def _cuGraphLaunch(self, graph, stream):
        self.graph_launches += 1
        self._queues[int(stream)] += self._named[int(graph)]

    def _cuGraphDestroy(self, handle):
        self._named.pop(int(handle), None)

    _cuGraphExecDestroy = _cuModuleUnload = _cuGraphDestroy

    def _cuModuleLoadData(self, binary):
        if not binary.startswith(b"\x7fELF"):
            raise Refused(Status.CUDA_ERROR_INVALID_IMAGE)
        return self._new(real.CUmodule, binary)

    def _cuModuleGetFunction(self, module, name):
        if name not in self._named[int(module)]:
            raise Refused(Status.CUDA_ERROR_NOT_FOUND)
        return self._new(real.CUfunction, name.decode())

    def _cuLaunchKernel(self, kernel, blocks, _y, _z, threads, _ty, _tz, shared, stream, parameters, extra):
        name, (values, types) = self._named[int(kernel)], parameters
        assert types == kernels.ctypes_of(name)
        self.launched.add(name)
        launch = getattr(kernels.compiled(self.machine.folder), f"launch_{name}")
        addresses = [value for value, kind in zip(values, types, strict=True) if kind is ctypes.c_void_p]

        def run():
            for address in addresses:
                self.view(address, 1, np.uint8)
            if self.machine.defect == f"{name} crashes":
                ctypes.string_at(0)
            if self.machine.defect != f"{name} does nothing":
                launch(blocks, threads, (ctypes.c_longlong * len(values))(*values))

        self.enqueue(stream, run)


def _convert_arguments(function, arguments):
    """With no driver here, a real function converts its arguments and then gives up."""
    try:
        function(*arguments)
    except (TypeError, ValueError, OverflowError, AttributeError):
        raise
    except Exception:
        pass


class CudaRuntime:
    """What Polygraphy's runner uses of libcudart."""

    def __init__(self, driver):
        self.create_stream = lambda: int(driver._cuStreamCreate(0))
        self.stream_synchronize, self.destroy_stream = driver._cuStreamSynchronize, driver._cuStreamDestroy
        self.malloc, self.free, self._driver = lambda size: driver.allocate(size, 0), driver._cuMemFree, driver

    def memcpy(self, dst, src, nbytes, kind, stream_ptr=None):
        self._driver.enqueue(stream_ptr, lambda: ctypes.memmove(dst, src, nbytes))
