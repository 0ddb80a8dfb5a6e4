"""Opening any model file in the form that a command needs. PyTorch is imported only for a checkpoint."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import PathLike
from mqa_deploy.core.manifest import Canvas, Head, Manifest
from mqa_deploy.core.progress import Progress, silent
from mqa_deploy.runtime.artefacts import kind_of
from mqa_deploy.runtime.backends import Backend, Placing, open_backend

if TYPE_CHECKING:
    import onnx


def as_onnx(
    path: Path, code: Sequence[PathLike] = (), progress: Progress = silent, allow_unused_weights: bool = False
) -> tuple["onnx.ModelProto", Manifest]:
    """A graph with our inputs and outputs, from our export, Ultralytics' export or a checkpoint."""
    from mqa_deploy.core.onnx_files import load_onnx, read_manifest
    from mqa_deploy.graph_opt.layouts.from_ultralytics import from_ultralytics

    kind = kind_of(path)
    if kind == "checkpoint":
        from mqa_deploy.export.exporter import to_onnx
        from mqa_deploy.export.loading.checkpoint import load_checkpoint

        exported = to_onnx(load_checkpoint(path, code), progress=progress, allow_unused_weights=allow_unused_weights)
        for note in exported.notes:
            warnings.warn(note, stacklevel=2)
        return exported.model, exported.manifest
    if kind != "onnx":
        raise DeployError(f"{path} is already an engine; expected the .onnx or the checkpoint that it was made from.")
    model = load_onnx(path)
    manifest = read_manifest(model, path)
    return (model, manifest) if manifest else from_ultralytics(model, path)


def as_backend(
    path: Path,
    placing: Placing,
    code: Sequence[PathLike] = (),
    head: Head | None = None,
    imgsz: int | Canvas | None = None,
    allow_unused_weights: bool = False,
) -> Backend:
    """The arguments from `code` on concern a checkpoint; any other file has its head and size fixed."""
    if kind_of(path) == "checkpoint":
        from mqa_deploy.export.backend import TorchBackend
        from mqa_deploy.export.loading.checkpoint import load_checkpoint

        return TorchBackend(load_checkpoint(path, code), placing, head, imgsz, allow_unused_weights)
    backend = open_backend(path, placing)
    if head not in (None, backend.manifest.head):
        backend.close()
        raise DeployError(f"{path} has the {backend.manifest.head} head only. Export again with --head {head}.")
    return backend
