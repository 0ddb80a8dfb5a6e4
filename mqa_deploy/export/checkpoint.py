"""A training checkpoint, opened as a model that runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from ultralytics.nn import tasks
from ultralytics.nn.modules import Detect

from mqa_deploy.errors import DeployError, brief
from mqa_deploy.export.unpickle import Missing, Rebuilder, read_records
from mqa_deploy.export.user_code import Resolver
from mqa_deploy.files import PathLike, existing_file
from mqa_deploy.runtime.manifest import Canvas, Head

OTHER_TASKS = ("Segment", "Pose", "OBB", "World", "YOLOE", "Classif", "RTDETR", "Depth", "Semantic")


@dataclass(frozen=True)
class Checkpoint:
    """`model` is in fp32 and eval mode, and otherwise as trained: nothing is fused or replaced."""

    path: Path
    model: Any
    imgsz: Canvas
    train_args: dict[str, Any]
    classes_from_code: dict[str, Any]
    notes: list[str]
    is_resumable: bool

    @property
    def detect(self) -> Any:
        return self.model.model[-1]

    @property
    def channels(self) -> int:
        return int(self.model.yaml.get("channels", self.model.yaml.get("ch", 3)))

    @property
    def names(self) -> tuple[str, ...]:
        names = getattr(self.model, "names", {})
        by_index = {
            int(index): name for index, name in (names.items() if isinstance(names, dict) else enumerate(names))
        }
        return tuple(str(by_index.get(index, index)) for index in range(self.detect.nc))

    @property
    def heads(self) -> list[Head]:
        """Those that `fuse()` has not deleted, Ultralytics' default first."""
        branches: dict[Head, str] = {"nms": "cv2", "nms-free": "one2one_cv2"}
        return [head for head, branch in branches.items() if getattr(self.detect, branch, None) is not None]


def load_checkpoint(path: PathLike, code: Sequence[PathLike] = ()) -> Checkpoint:
    path = existing_file(path, "a PyTorch checkpoint")
    resolver = Resolver(code)
    rebuilder, saved = Rebuilder(resolver), read_records(path)
    record: Any = (saved.get("ema") or saved.get("model")) if isinstance(saved, dict) else saved
    if not hasattr(record, "path"):
        raise DeployError(
            f"{path} holds no model, or weights alone; expected the best.pt or last.pt from Ultralytics' training."
        )
    _refuse_other_tasks(path, record.path)
    try:
        for part in (record.state, record.state.get("_modules", {})):
            part.pop("criterion", None)  # the loss, which only training needs
        model = rebuilder.build(record)
        train_args = rebuilder.build(saved.get("train_args") or {}) if isinstance(saved, dict) else {}
    except (TypeError, ValueError, AttributeError, KeyError, RecursionError) as error:
        raise DeployError(f"The model in {path} could not be rebuilt ({brief(error)}). Copy it again.") from error
    needs_code = DeployError(
        f"{path.name} uses code that is not installed: {', '.join(rebuilder.missing)}. "
        "Pass the file or module that defines it with --code FILE_OR_MODULE, or export where it was trained."
    )
    head = model.get_submodule("model")[-1] if isinstance(model, tasks.BaseModel) else None  # type: ignore[index]
    if isinstance(model, Missing) or isinstance(head, Missing):
        raise needs_code
    if not isinstance(head, Detect):
        raise DeployError(f"{path} holds a {type(model).__name__}; expected an Ultralytics YOLO26 detection model.")
    for base in type(head).__mro__:
        if base.__module__ == Detect.__module__:
            _refuse_other_tasks(path, base.__name__)
    if isinstance(saved, dict) and saved.get("modelopt"):
        raise DeployError(f"{path} holds ModelOpt quantisation. Export the float checkpoint, then build with --int8.")

    size = train_args.get("imgsz") or 640
    sides = [size] if isinstance(size, int | float) else list(size)
    notes = [f"{name} is installed, so the class of that name in --code was not used." for name in resolver.shadowed]
    model = model.float().eval().requires_grad_(False)
    imgsz, state = (int(sides[0]), int(sides[-1])), saved if isinstance(saved, dict) else {}
    # A run stopped just after its last epoch still holds its optimiser.
    is_resumable = bool(state.get("optimizer")) and state.get("epoch", 0) + 1 != train_args.get("epochs")
    checkpoint = Checkpoint(path, model, imgsz, train_args, resolver.from_code, notes, is_resumable)
    try:
        _try_forward(checkpoint)
    except Exception as error:
        if rebuilder.missing and any(isinstance(module, Missing) for module in _attributes(model)):
            raise needs_code from error
        raise DeployError(
            f"{path.name} loads, but its forward pass fails with {type(error).__name__}: {brief(error)}. "
            "Check that --code, or the installed Ultralytics, is the version it was trained with."
        ) from error
    return checkpoint


def _refuse_other_tasks(path: Path, class_path: str) -> None:
    name = class_path.rpartition(".")[2]
    if name.startswith(OTHER_TASKS) and class_path.startswith(("ultralytics.nn.tasks", name)):
        raise DeployError(f"{path} holds a {name}; mqa-deploy handles YOLO26 detection models only.")


def _attributes(model: nn.Module) -> list[Any]:
    modules = list(model.modules())
    hooks = [
        hook for module in modules for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    ]
    return [*modules, *hooks, *(value for module in modules for value in vars(module).values())]


def _try_forward(checkpoint: Checkpoint) -> None:
    """Only running the model tells a missing layer from a missing loss."""
    checkpoint.detect.export, checkpoint.detect.shape = False, None
    step = max(32, int(checkpoint.detect.stride.max()))
    checkpoint.model(torch.zeros(1, checkpoint.channels, *(side + -side % step for side in checkpoint.imgsz)))
