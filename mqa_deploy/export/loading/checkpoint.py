"""A training checkpoint, opened as a model that runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from ultralytics.nn import tasks
from ultralytics.nn.modules import Detect

from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.core.files import PathLike, existing_file
from mqa_deploy.core.manifest import Canvas, Head
from mqa_deploy.export.loading.unpickle import Missing, PickledObject, Rebuilder, Tampered, plain_data, read_records
from mqa_deploy.export.loading.user_code import Resolver
from mqa_deploy.export.torch_internals import forward_hooks_of, saved_children
from mqa_deploy.export.ultralytics_internals import heads_of, reset_head

OTHER_TASKS = ("Segment", "Pose", "OBB", "World", "YOLOE", "Classif", "RTDETR", "Depth", "Semantic")
# The averaged weights are the ones that Ultralytics validates and predicts with.
MODEL_KEYS = ("ema", "model")


@dataclass(frozen=True)
class Checkpoint:
    """`model` is in fp32 and eval mode, and otherwise as trained: nothing is fused or replaced."""

    path: Path
    model: Any
    imgsz: Canvas
    train_args: dict[str, Any]
    classes_from_code: dict[str, Any]
    notes: list[str]
    training_state: dict[str, Any] = field(repr=False)
    """Everything in the file but the model, as plain data: the epoch, the optimiser's state and so on."""

    @property
    def is_resumable(self) -> bool:
        """A run stopped just after its last epoch still holds its optimiser."""
        epoch = self.training_state.get("epoch")
        has_epochs_left = isinstance(epoch, int) and epoch + 1 != self.train_args.get("epochs")
        return bool(self.training_state.get("optimizer")) and has_epochs_left

    @property
    def detect(self) -> Any:
        return self.model.model[-1]

    @property
    def channels(self) -> int:
        return int(self.model.yaml.get("channels", self.model.yaml.get("ch", 3)))

    @property
    def names(self) -> tuple[str, ...]:
        names = getattr(self.model, "names", {})
        if not isinstance(names, dict):
            names = dict(enumerate(names))
        by_index = {int(index): name for index, name in names.items()}
        return tuple(str(by_index.get(index, index)) for index in range(self.detect.nc))

    @property
    def heads(self) -> list[Head]:
        """Those that `fuse()` has not deleted, Ultralytics' default first."""
        return heads_of(self.detect)

    @property
    def step(self) -> int:
        """The sides of the model's input must be multiples of this."""
        return max(32, int(self.detect.stride.max()))

    @property
    def canvas(self) -> Canvas:
        """The size that it was trained at, as the model can take it."""
        return rounded_up(self.imgsz, self.step)


def rounded_up(size: Canvas, step: int) -> Canvas:
    height, width = size
    return math.ceil(height / step) * step, math.ceil(width / step) * step


def model_record(saved: Any) -> PickledObject | None:
    """The model among what `read_records` returns. A file may also hold a bare model."""
    candidates = [saved.get(key) for key in MODEL_KEYS] if isinstance(saved, dict) else [saved]
    return next((candidate for candidate in candidates if isinstance(candidate, PickledObject)), None)


def load_checkpoint(path: PathLike, code: Sequence[PathLike] = ()) -> Checkpoint:
    path = existing_file(path, "a PyTorch checkpoint")
    resolver = Resolver(code)
    rebuilder = Rebuilder(resolver)
    model, state = _rebuild(path, rebuilder)
    _check_is_detector(path, model, rebuilder)
    if state.get("modelopt"):
        raise DeployError(f"{path} holds ModelOpt quantisation. Export the float checkpoint, then build with --int8.")
    train_args = state["train_args"]
    notes = [f"{name} is installed, so the class of that name in --code was not used." for name in resolver.shadowed]
    checkpoint = Checkpoint(path, model, _trained_size(path, train_args), train_args, resolver.from_code, notes, state)
    try:
        _prepare_and_try(checkpoint)
    except Exception as error:
        if rebuilder.missing and _holds_missing_code(model):
            raise _needs_code(path, rebuilder) from error
        raise DeployError(
            f"{path.name} loads, but its forward pass fails with {type(error).__name__}: {brief(error)}. "
            "Check that --code, or the installed Ultralytics, is the version it was trained with."
        ) from error
    return checkpoint


def _rebuild(path: Path, rebuilder: Rebuilder) -> tuple[Any, dict[str, Any]]:
    """The model, and everything else in the file as plain data."""
    saved = read_records(path)
    record = model_record(saved)
    if record is None:
        raise DeployError(
            f"{path} holds no model, or weights alone; expected the best.pt or last.pt from Ultralytics' training."
        )
    module, _, class_name = record.path.rpartition(".")
    if module == tasks.__name__:
        _refuse_other_tasks(path, class_name)
    try:
        for part in (record.state, saved_children(record.state)):
            part.pop("criterion", None)  # the loss, which only training needs
        state = _training_state(saved)
        return rebuilder.build(record), state
    except Tampered as error:
        raise DeployError(f"{path} asks to {error}, which no model needs. It was not run. Do not trust it.") from error
    except (TypeError, ValueError, AttributeError, LookupError, RuntimeError) as error:
        raise DeployError(f"The model in {path} could not be rebuilt ({brief(error)}). Copy it again.") from error


def _training_state(saved: Any) -> dict[str, Any]:
    entries = saved if isinstance(saved, dict) else {}
    state = plain_data({key: value for key, value in entries.items() if key not in MODEL_KEYS})
    state["train_args"] = dict(state.get("train_args") or {})
    return state


def _check_is_detector(path: Path, model: Any, rebuilder: Rebuilder) -> None:
    layers = getattr(model, "model", None) if isinstance(model, tasks.BaseModel) else None
    head = layers[-1] if isinstance(layers, nn.Sequential | nn.ModuleList) and len(layers) else None
    if any(isinstance(part, Missing) for part in (model, layers, head)):
        raise _needs_code(path, rebuilder)
    # Given text in place of a YAML's content, Ultralytics would open it as a file or a URL.
    if not isinstance(head, Detect) or not isinstance(getattr(model, "yaml", None), dict):
        raise DeployError(f"{path} holds a {type(model).__name__}; expected an Ultralytics YOLO26 detection model.")
    for base in type(head).__mro__:
        if base.__module__ == Detect.__module__:
            _refuse_other_tasks(path, base.__name__)


def _needs_code(path: Path, rebuilder: Rebuilder) -> DeployError:
    return DeployError(
        f"{path.name} uses code that is not installed: {', '.join(rebuilder.missing)}. "
        "Pass the file or module that defines it with --code FILE_OR_MODULE, or export where it was trained."
    )


def _trained_size(path: Path, train_args: dict[str, Any]) -> Canvas:
    size = train_args.get("imgsz") or 640
    sides = size if isinstance(size, list | tuple) else [size]
    try:
        return int(sides[0]), int(sides[-1])
    except (TypeError, ValueError, OverflowError) as error:
        raise DeployError(f"{path} records imgsz={size!r:.60}; expected a size in pixels. Copy it again.") from error


def _refuse_other_tasks(path: Path, class_name: str) -> None:
    """`class_name` is that of one of Ultralytics' own models or heads."""
    if class_name.startswith(OTHER_TASKS):
        raise DeployError(f"{path} holds a {class_name}; mqa-deploy handles YOLO26 detection models only.")


def _holds_missing_code(model: nn.Module) -> bool:
    for layer in model.modules():
        parts = [layer, *forward_hooks_of(layer), *vars(layer).values()]
        if any(isinstance(part, Missing) for part in parts):
            return True
    return False


def _prepare_and_try(checkpoint: Checkpoint) -> None:
    """Only running the model tells a missing layer from a missing loss."""
    checkpoint.model.float().eval().requires_grad_(False)
    reset_head(checkpoint.detect)
    checkpoint.model(torch.zeros(1, checkpoint.channels, *checkpoint.canvas))
