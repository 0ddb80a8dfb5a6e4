"""What keeps Ultralytics' trainer from acting on a checkpoint's instructions."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from mqa_deploy.core.errors import DeployError
from mqa_deploy.export.loading.checkpoint import load_checkpoint
from mqa_deploy.export.torch_internals import replacing_load

# These make Ultralytics import other packages, build objects by name, generate code or load another model.
SETTINGS_TO_REPEAT = ("augmentations", "compile", "distill_model", "quantize")
FOLDER_SETTINGS = ("project", "name", "save_dir")


@contextmanager
def no_unpickling() -> Iterator[None]:
    """Every file that `torch.load` is given goes through our own loader instead.

    Ultralytics opens checkpoints in many places: to resume, to recover from a NaN, to strip last.pt and best.pt, and
    for its AMP check. Guarding the one function that they all end in also covers those that a later release adds.
    """

    def load(source: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(source, str | os.PathLike):
            return _as_ultralytics_saves_it(source)
        return torch.serialization.load(source, *args, **kwargs)  # tensors that PyTorch passes between its workers

    with replacing_load(load):
        yield


def _as_ultralytics_saves_it(path: str | os.PathLike[str]) -> dict[str, Any]:
    checkpoint = load_checkpoint(path)
    checkpoint.model.args = dict(checkpoint.train_args)
    return {**checkpoint.training_state, "model": checkpoint.model, "ema": checkpoint.model}


def reset_saved_settings(args: Any, given: dict[str, Any]) -> None:
    """Take back from a resumed checkpoint the settings that only the user may choose, where to write among them."""
    for key in SETTINGS_TO_REPEAT:
        saved = getattr(args, key, None)
        if key in given:
            setattr(args, key, given[key])
        elif saved:
            raise DeployError(
                f"{given['resume']} asks for {key}={saved!r:.80}, which can load or generate code, so it is not taken "
                f"from a checkpoint. Give {key}=... again to resume with it, or {key}=None to resume without."
            )
    for key in FOLDER_SETTINGS:
        setattr(args, key, given.get(key))
    args.task, args.mode, args.exist_ok = "detect", "train", False
