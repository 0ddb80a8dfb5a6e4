"""Opening a checkpoint, an ONNX file or an engine as a backend. PyTorch is imported only for a checkpoint."""

from collections.abc import Sequence
from pathlib import Path

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import PathLike
from mqa_deploy.core.manifest import Canvas, Head
from mqa_deploy.core.targets import is_checkpoint
from mqa_deploy.runtime.backends import Backend, DeviceOptions, open_backend


def as_backend(
    path: Path,
    device_options: DeviceOptions,
    code: Sequence[PathLike] = (),
    head: Head | None = None,
    imgsz: int | Canvas | None = None,
    allow_unused_weights: bool = False,
) -> Backend:
    """The arguments from `code` on concern a checkpoint; any other file has its head and size fixed."""
    if is_checkpoint(path):
        from mqa_deploy.export.backend import TorchBackend
        from mqa_deploy.export.loading.checkpoint import load_checkpoint

        return TorchBackend(load_checkpoint(path, code), device_options, head, imgsz, allow_unused_weights)
    backend = open_backend(path, device_options)
    if head not in (None, backend.manifest.head):
        backend.close()
        raise DeployError(f"{path} has the {backend.manifest.head} head only. Export again with --head {head}.")
    return backend
