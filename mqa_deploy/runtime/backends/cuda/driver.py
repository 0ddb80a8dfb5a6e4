"""The CUDA driver, with every call checked and every resource freed by its owner."""

import ctypes
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from mqa_deploy.core.errors import DeployError, DeviceError, brief
from mqa_deploy.core.extras import require

# Freeing memory waits for the whole GPU, which breaks a graph capture. The garbage collector can ask for that at any
# moment, so what it finds during a capture is freed afterwards.
_capture_lock = threading.Lock()
_waiting_frees: deque[Callable[[], None]] = deque()


def api() -> Any:
    return require("cuda.bindings.driver")


def call(name: str, *args: Any) -> Any:
    try:
        status, *results = getattr(api(), name)(*args)
    except (RuntimeError, OSError) as error:  # no driver library on this machine
        raise DeviceError(f"Found no NVIDIA driver ({brief(error)}).") from error
    if int(status) != 0:
        raise DeviceError(f"The CUDA call {name} failed with {getattr(status, 'name', status)}.")
    return results[0] if results else None


@contextmanager
def no_other_capture() -> Iterator[None]:
    """While the block runs, none of our other threads captures a graph, and none of our memory is freed."""
    try:
        with _capture_lock:
            yield
    finally:
        _free_unless_capturing()


def _free_unless_capturing() -> None:
    while _waiting_frees and _capture_lock.acquire(blocking=False):
        try:
            while _waiting_frees:
                _waiting_frees.popleft()()
        finally:
            _capture_lock.release()


class Gpu:
    """A device's primary context, which TensorRT and PyTorch share.

    It is kept until the process ends, since TensorRT's objects may be destroyed at any later time and need it then.
    """

    def __init__(self, index: int = 0) -> None:
        call("cuInit", 0)
        if index >= (count := int(call("cuDeviceGetCount"))):
            raise DeviceError(f"Asked for cuda:{index}, but this machine has {count} GPU(s), counted from 0.")
        self.index, self._device = index, call("cuDeviceGet", index)
        self._context = call("cuDevicePrimaryCtxRetain", self._device)
        self.name = call("cuDeviceGetName", 128, self._device).partition(b"\0")[0].decode().strip()
        self.sm = 10 * self._attribute("COMPUTE_CAPABILITY_MAJOR") + self._attribute("COMPUTE_CAPABILITY_MINOR")
        self.shares_memory = bool(self._attribute("INTEGRATED"))
        """True on a Jetson, where the GPU reads pinned host memory as fast as its own."""

    @contextmanager
    def current(self) -> Iterator[None]:
        call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")

    def owns(self, owner: object, release: str, handle: Any) -> None:
        """Call `release` on the handle when its owner is collected."""

        def free() -> None:
            with suppress(DeployError), self.current():
                call(release, handle)

        def free_when_safe() -> None:
            _waiting_frees.append(free)
            _free_unless_capturing()

        weakref.finalize(owner, free_when_safe).atexit = False

    def _attribute(self, name: str) -> int:
        attribute = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", attribute, self._device))


def find_gpu() -> tuple[Gpu | None, str | None]:
    """The first GPU, or else why there is none."""
    try:
        return Gpu(), None
    except DeployError as error:
        return None, str(error).rstrip(".")


class DeviceMemory:
    def __init__(self, gpu: Gpu, size: int) -> None:
        self.address = int(call("cuMemAlloc", size))
        gpu.owns(self, "cuMemFree", self.address)


class PinnedMemory:
    """Page-locked host memory, which kernels can also reach at `address`. It lives as long as any array on it."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        host = int(call("cuMemHostAlloc", size, api().CU_MEMHOSTALLOC_DEVICEMAP))
        self._bytes: Any = (ctypes.c_uint8 * size).from_address(host)
        gpu.owns(self._bytes, "cuMemFreeHost", host)
        self.host, self.size, self.address = host, size, int(call("cuMemHostGetDevicePointer", host, 0))

    def array(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        return np.frombuffer(self._bytes, dtype, math.prod(shape)).reshape(shape)


class InputMemory:
    """Bytes that the host writes and the GPU reads at `address`: in place on a Jetson, and after a copy elsewhere."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self.pinned = PinnedMemory(gpu, size)
        self._on_device = None if gpu.shares_memory else DeviceMemory(gpu, size)
        self.address = (self._on_device or self.pinned).address

    def upload(self, stream: "Stream", start: int, size: int) -> None:
        if self._on_device:
            stream.upload(self.address + start, self.pinned.host + start, size)


class Stream:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.handle = call("cuStreamCreate", int(api().CUstream_flags.CU_STREAM_NON_BLOCKING))
        gpu.owns(self, "cuStreamDestroy", self.handle)

    def upload(self, address: int, host: int, size: int) -> None:
        call("cuMemcpyHtoDAsync", address, host, size, self.handle)

    def download(self, host: int, address: int, size: int) -> None:
        call("cuMemcpyDtoHAsync", host, address, size, self.handle)

    def wait(self) -> None:
        call("cuStreamSynchronize", self.handle)

    def record(self, work: Callable[[], None]) -> "Graph":
        """Capture what `work` enqueues, to replay it with one call. After a failure the stream can still be used."""
        captured = None
        with no_other_capture():
            mode = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
            call("cuStreamBeginCapture", self.handle, mode)
            try:
                try:
                    work()
                finally:
                    captured = call("cuStreamEndCapture", self.handle)
                return Graph(self._gpu, call("cuGraphInstantiate", captured, 0))
            finally:
                if captured is not None:
                    call("cuGraphDestroy", captured)


class Graph:
    def __init__(self, gpu: Gpu, handle: Any) -> None:
        self._handle = handle
        gpu.owns(self, "cuGraphExecDestroy", handle)

    def launch(self, stream: Stream) -> None:
        call("cuGraphLaunch", self._handle, stream.handle)
