"""The graph that a build starts from. PyTorch is imported only for a checkpoint."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import onnx

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import PathLike
from mqa_deploy.core.manifest import Manifest
from mqa_deploy.core.onnx_files import load_onnx, read_manifest
from mqa_deploy.core.progress import Progress, silent
from mqa_deploy.core.targets import is_checkpoint, target_of
from mqa_deploy.graph_opt.layouts.from_ultralytics import from_ultralytics
from mqa_deploy.runtime.tasks import task_of


def as_onnx(path: Path, code: Sequence[PathLike] = (), progress: Progress = silent) -> tuple[onnx.ModelProto, Manifest]:
    """A graph with our inputs and outputs, from our export, Ultralytics' export or a checkpoint."""
    if is_checkpoint(path):
        from mqa_deploy.export.exporter import to_onnx
        from mqa_deploy.export.loading.checkpoint import load_checkpoint

        exported = to_onnx(load_checkpoint(path, code), progress=progress)
        for note in exported.notes:
            warnings.warn(note, stacklevel=2)
        return exported.model, exported.manifest
    if target_of(path).has_engines:
        raise DeployError(f"{path} is already an engine; expected the .onnx or the checkpoint that it was made from.")
    model = load_onnx(path)
    manifest = read_manifest(model, path)
    if manifest is None:
        return from_ultralytics(model, path)
    task_of(manifest)  # refuses a task of a later release
    return model, manifest
