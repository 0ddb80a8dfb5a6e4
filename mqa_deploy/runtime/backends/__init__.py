"""A backend runs one model with one library. This package holds what they share; each target has its own."""

from pathlib import Path

from mqa_deploy.core.files import PathLike
from mqa_deploy.core.targets import target_of
from mqa_deploy.runtime.backends.base import Backend, DeviceOptions
from mqa_deploy.runtime.forks import check_gpu_is_ours

__all__ = ["Backend", "DeviceOptions", "open_backend"]


def open_backend(path: PathLike, device_options: DeviceOptions) -> Backend:
    target = target_of(path)
    if target.needs_gpu or device_options.gpu is not None:
        check_gpu_is_ours()
    return target.module("run").open_backend(Path(path), device_options)
