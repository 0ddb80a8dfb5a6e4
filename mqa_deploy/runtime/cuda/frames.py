"""Frames that are already on the GPU: a PyTorch or CuPy tensor, or anything else that speaks DLPack."""

import ctypes
from typing import Any, NamedTuple

from mqa_deploy.errors import DeployError
from mqa_deploy.runtime.images import check_size

DLPACK_CUDA, DLPACK_UINT8 = 2, (1, 8, 1)


class DeviceFrame(NamedTuple):
    """uint8 [height, width, channels] in the model's channel order, with strides in bytes."""

    address: int
    shape: tuple[int, int, int]
    strides: tuple[int, int, int]
    owner: Any = None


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


def device_frame(frame: Any, channels: int, rgb: bool, gpu_index: int) -> DeviceFrame | None:
    """None for anything that is not on a GPU."""
    device = frame.__dlpack_device__() if hasattr(frame, "__dlpack_device__") else None
    if device and device[0] == DLPACK_CUDA:
        if device[1] != gpu_index:
            raise DeployError(f"The frame is on cuda:{device[1]}, and this Detector on cuda:{gpu_index}. Move one.")
        # The capsule is never marked as consumed, so it frees its tensor when it is dropped.
        owner = frame.__dlpack__()
        tensor = _DLTensor.from_address(_capsule_pointer(owner, b"dltensor"))
        address, shape = tensor.data + tensor.byte_offset, tuple(tensor.shape[: tensor.ndim])
        strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None
        is_uint8 = (tensor.code, tensor.bits, tensor.lanes) == DLPACK_UINT8
    elif interface := getattr(frame, "__cuda_array_interface__", None):
        owner, address, shape, strides = frame, interface["data"][0], interface["shape"], interface.get("strides")
        is_uint8 = interface["typestr"][1:] == "u1"
    else:
        return None
    if len(shape) == 2:
        shape, strides = (*shape, 1), strides and (*strides, 1)
    if not is_uint8 or len(shape) != 3 or shape[2] not in ((1, 3, 4) if channels == 3 else (1,)):
        raise DeployError(
            f"The GPU frame has shape {tuple(shape)}{'' if is_uint8 else ' and is not uint8'}; "
            f"expected uint8 [height, width, {channels}]. For channels first, pass frame.permute(1, 2, 0)."
        )
    check_size(shape[0], shape[1], "The GPU frame")
    rows, columns, step = strides or (shape[1] * shape[2], shape[2], 1)
    if shape[2] == 1:
        step = 0
    elif rgb:
        address, step = address + 2 * step, -step
    return DeviceFrame(address, (shape[0], shape[1], channels), (rows, columns, step), owner)
