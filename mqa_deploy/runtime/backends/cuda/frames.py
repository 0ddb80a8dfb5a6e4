"""Frames that are already on the GPU: a PyTorch or CuPy tensor, or anything else that speaks DLPack."""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.runtime.backends.cuda.driver import Gpu, Stream, api, call
from mqa_deploy.runtime.media.images import DeviceFrame, check_size

# DLPack's numbers for device memory and managed memory, and its (kind, bits, lanes) for uint8.
DLPACK_CUDA, DLPACK_CUDA_MANAGED, DLPACK_UINT8 = 2, 13, (1, 8, 1)
DEFAULT_STREAM = 1


class _Tensor(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    is_uint8: bool
    capsule: Any = None


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def device_frame(frame: Any, channels: int, rgb: bool, gpu: Gpu, stream: Stream) -> DeviceFrame | None:
    """The frame, once the work that writes it has finished. None for anything that is not on a GPU.

    Call it on the thread that made the frame, because PyTorch and CuPy keep a current stream for each thread.
    """
    device = frame.__dlpack_device__() if hasattr(frame, "__dlpack_device__") else None
    if device and device[0] in (DLPACK_CUDA, DLPACK_CUDA_MANAGED):
        _check_device(device[1], gpu)
        with gpu.current():  # PyTorch exports a tensor only while its device is the current one
            tensor = _from_dlpack(frame, stream)
    elif interface := getattr(frame, "__cuda_array_interface__", None):
        with gpu.current():
            tensor = _from_array_interface(interface, gpu)
    else:
        return None
    return _as_image(tensor, channels, rgb)._replace(original=frame)


def download(frame: DeviceFrame, stream: Stream) -> np.ndarray:
    """A copy of the frame in host memory."""
    reaches = [(size - 1) * stride for size, stride in zip(frame.shape, frame.strides, strict=True)]
    lowest, highest = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
    span = np.empty(highest - lowest + 1, np.uint8)
    stream.download(span.ctypes.data, frame.address + lowest, len(span))
    stream.wait()
    return np.ascontiguousarray(np.ndarray(frame.shape, np.uint8, span.data, -lowest, frame.strides))


def _check_device(index: int, gpu: Gpu) -> None:
    if index != gpu.index:
        raise DeployError(f"The frame is on cuda:{index}, and this Detector on cuda:{gpu.index}. Move one.")


def _from_dlpack(frame: Any, stream: Stream) -> _Tensor:
    # The producer makes `stream` wait for its own. Waiting for the whole GPU would break other threads' captures.
    try:
        capsule = frame.__dlpack__(stream=int(stream.handle))
    except BufferError as error:
        raise DeployError(f"The GPU frame cannot be shared through DLPack: {brief(error)}") from error
    stream.wait()
    # The capsule is never marked as consumed, so it frees its tensor when it is dropped.
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    return _Tensor(
        address=(tensor.data or 0) + tensor.byte_offset,
        shape=tuple(tensor.shape[: tensor.ndim]),
        strides=tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None,
        is_uint8=(tensor.code, tensor.bits, tensor.lanes) == DLPACK_UINT8,
        capsule=capsule,
    )


def _from_array_interface(interface: dict[str, Any], gpu: Gpu) -> _Tensor:
    address = interface["data"][0]
    if address:  # an empty array has none, and is refused for its size
        ordinal = api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        try:
            index = int(call("cuPointerGetAttribute", ordinal, address))
        except DeployError as error:
            raise DeployError(f"The frame claims to be on a GPU, but CUDA does not know its memory. {error}") from error
        _check_device(index, gpu)
    # From version 3 on, the interface names the stream that writes the array, or None if none does.
    if (writer := interface.get("stream", DEFAULT_STREAM)) is not None:
        call("cuStreamSynchronize", writer)
    return _Tensor(address, tuple(interface["shape"]), interface.get("strides"), interface["typestr"][1:] == "u1")


def _as_image(tensor: _Tensor, channels: int, rgb: bool) -> DeviceFrame:
    address, shape, strides = tensor.address, tensor.shape, tensor.strides
    if len(shape) == 2:
        shape, strides = (*shape, 1), strides and (*strides, 1)
    if not tensor.is_uint8 or len(shape) != 3 or shape[2] not in ((1, 3, 4) if channels == 3 else (1,)):
        raise DeployError(
            f"The GPU frame has shape {shape}{'' if tensor.is_uint8 else ' and is not uint8'}; "
            f"expected uint8 [height, width, {channels}]. For channels first, pass frame.permute(1, 2, 0)."
        )
    check_size(shape[0], shape[1], "The GPU frame")
    rows, columns, step = strides or (shape[1] * shape[2], shape[2], 1)
    if shape[2] == 1:
        step = 0  # a grey frame's one channel serves as all of them
    elif rgb:
        address, step = address + 2 * step, -step
    return DeviceFrame(address, (shape[0], shape[1], channels), (rows, columns, step), capsule=tensor.capsule)
