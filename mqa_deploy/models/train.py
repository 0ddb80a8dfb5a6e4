"""The training recipe for a model with our blocks."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.core.files import PathLike, existing_file
from mqa_deploy.export.loading.checkpoint import Checkpoint, load_checkpoint
from mqa_deploy.models.graft import MAX_WINDOW
from mqa_deploy.models.run_folder import new_run_folder, resumed_run_folder
from mqa_deploy.models.trainer import SCHEDULE_KEY, AttentionTrainer, Schedule, block_layers

RECIPE: dict[str, Any] = {
    "epochs": 300,
    "batch": 16,
    "optimizer": "AdamW",
    "lr0": 1e-3,
    "lrf": 0.01,
    "cos_lr": True,
    "weight_decay": 5e-4,
    "warmup_epochs": 3,
    "warmup_bias_lr": 1e-6,
    "mosaic": 0.5,
    "scale": 0.3,
    "fliplr": 0.5,
}
FROZEN_EPOCHS = 20


def train(
    model: PathLike,
    data: PathLike,
    *,
    output: PathLike | None = None,
    frozen_epochs: int | None = None,
    block_lr: float = 1.0,
    windows: Sequence[tuple[int, int | None]] = (),
    **settings: Any,
) -> Path:
    """Train a checkpoint or a model YAML, and return best.pt. `settings` are Ultralytics' own.

    `output` is the run's folder; by default a new one in ./runs/detect.
    `windows` holds (size, epochs) steps; the last step's epochs are None, as it lasts to the end.
    """
    is_yaml = Path(model).suffix.lower() in (".yaml", ".yml")
    checkpoint = None if is_yaml else load_checkpoint(model)
    overrides = {**RECIPE, "imgsz": max(checkpoint.imgsz) if checkpoint else 640, **settings}
    window_starts = _window_starts(windows, overrides["epochs"])
    if not block_lr > 0 or (frozen_epochs or 0) < 0:
        raise DeployError(f"Got --block-lr {block_lr} and --freeze-epochs {frozen_epochs}; neither can be negative.")
    trainer = _trainer({**overrides, **new_run_folder(output, settings), "model": str(model), "data": _full_path(data)})
    trainer.model = _starting_model(trainer, model, checkpoint)

    new_layers = block_layers(trainer.model)
    if frozen_epochs is None:
        frozen_epochs = usual_frozen_epochs(overrides["epochs"]) if checkpoint and new_layers else 0
    if (frozen_epochs or windows) and not new_layers:
        raise DeployError(f"{model} has none of our blocks to train first. Add some: mqa-deploy graft {model}")
    if checkpoint and checkpoint.names != tuple(trainer.data["names"].values()):
        new_layers.append(len(trainer.model.model) - 1)  # a head for other classes is new too
    trainer.model.yaml[SCHEDULE_KEY] = asdict(Schedule(frozen_epochs, new_layers, block_lr, window_starts))
    return _run(trainer)


def _window_starts(windows: Sequence[tuple[int, int | None]], total_epochs: int) -> list[list[int]]:
    """Turns (size, epochs) steps into [first epoch, size] pairs: [(14, 50), (8, None)] gives [[0, 14], [50, 8]]."""
    if not windows:
        return []
    *earlier_lengths, last_length = [epochs or 0 for _, epochs in windows]
    has_valid_sizes = all(0 < size <= MAX_WINDOW for size, _ in windows)
    only_the_last_is_open = all(earlier_lengths) and not last_length
    if not has_valid_sizes or not only_the_last_is_open or sum(earlier_lengths) >= total_epochs:
        raise DeployError("Expected a window schedule such as 14:50,8, whose last window starts before the last epoch.")
    return [[sum(earlier_lengths[:step]), size] for step, (size, _) in enumerate(windows)]


def _starting_model(trainer: AttentionTrainer, source: PathLike, checkpoint: Checkpoint | None) -> Any:
    try:
        if checkpoint is None:
            return trainer.get_model(str(source))
        return trainer.get_model(checkpoint.model.yaml, checkpoint.model)
    except (ValueError, TypeError, LookupError, FileNotFoundError) as error:
        raise DeployError(f"Could not build {source} ({type(error).__name__}: {brief(error)}).") from error


def usual_frozen_epochs(epochs: int) -> int:
    return min(FROZEN_EPOCHS, math.ceil(epochs / 2))


def resume(last: PathLike, *, output: PathLike | None = None, **settings: Any) -> Path:
    """Carry on an interrupted run from its last.pt, with the schedule that it was started with.

    The run stays in the folder that holds its weights now, unless `output` names another.
    """
    path = existing_file(last, "the last.pt of an interrupted run")
    if not load_checkpoint(path).is_resumable:
        raise DeployError(f"{path} is from a finished run. To train it further, leave out --resume.")
    if settings.get("data"):
        settings["data"] = _full_path(settings["data"])
    folder = resumed_run_folder(path, output, settings)
    return _run(_trainer({**settings, **folder, "model": str(path), "resume": str(path)}))


def _full_path(data: PathLike) -> str:
    """A run may be resumed from another working folder."""
    return str(Path(data).expanduser().absolute())


def _trainer(overrides: dict[str, Any]) -> AttentionTrainer:
    try:
        return AttentionTrainer(overrides=overrides)
    except (SyntaxError, ValueError, TypeError) as error:  # how Ultralytics refuses a setting
        reason, _, _ = brief(error).partition(" Arguments received")  # what follows is the help of its own CLI
        raise DeployError(f"Ultralytics refused a setting: {reason}") from error


def _run(trainer: AttentionTrainer) -> Path:
    trainer.train()
    return trainer.best if trainer.best.exists() else trainer.last
