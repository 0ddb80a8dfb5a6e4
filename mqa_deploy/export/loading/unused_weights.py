"""Finding weights that the installed code ignores: the sign that a checkpoint was trained with other code."""

import copy
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import reduce
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from mqa_deploy.core.errors import DeployError
from mqa_deploy.export.loading.checkpoint import Checkpoint
from mqa_deploy.export.loading.unpickle import Missing, read_records
from mqa_deploy.export.loading.weight_flow import Flow, follow_weights, weights_of

OVERRIDE = "MQA_DEPLOY_ALLOW_UNUSED_WEIGHTS"
MAX_NAMED = 4


def check_weights_are_used(checkpoint: Checkpoint, allow_unused: bool = False) -> list[str]:
    """Refuses unused weights unless they are allowed. Returns what the user should know."""
    model, step = checkpoint.model, max(32, int(checkpoint.detect.stride.max()))
    height, width = (side + -side % step for side in checkpoint.imgsz)
    flow, notes = follow_weights(model, torch.zeros(1, checkpoint.channels, height, width)), []
    unused = set(weights_of(model)) - flow.used
    if unused:
        unused -= _used_otherwise(checkpoint, [(height, width), (step, width), (height, step), (step, step)])
    if names := _outermost(model, unused) + _layers_without_code(checkpoint):
        finding = (
            f"{checkpoint.path.name} holds weights that the installed code never uses: {_with_owners(model, names)}."
        )
        if not allow_unused and os.environ.get(OVERRIDE) != "1":
            raise DeployError(
                f"{finding} If it was trained with a fork or another version of those classes, its answers here would "
                "be wrong: install that code, or pass it with --code. If the weights are only left over, export with "
                f"--allow-unused-weights, or set {OVERRIDE}=1 for any command."
            )
        notes.append(f"{finding} They are ignored.")
    if idle := _idle_layers(model, flow):
        notes.append(f"These layers run but reach no output, so they change nothing: {_shortened(idle)}.")
    return notes


def _used_otherwise(checkpoint: Checkpoint, canvases: list[tuple[int, int]]) -> set[str]:
    """Weights that the code uses at other sizes, or only in training, as it does an auxiliary head's."""
    used: set[str] = set()
    with torch.random.fork_rng(devices=[]):
        for is_training, canvas in [(True, canvases[0]), *((False, other) for other in canvases[1:])]:
            with suppress(Exception):  # the user's code need not run in every mode and at every size
                model = copy.deepcopy(checkpoint.model).train() if is_training else checkpoint.model
                used |= follow_weights(model, torch.rand(2, checkpoint.channels, *canvas)).used
    return used


def _idle_layers(model: Any, flow: Flow) -> list[str]:
    """The outermost layers that ran, and of which nothing reaches an output."""
    idle: list[str] = []
    for name, _ in list(model.named_modules())[1:]:  # the first is the whole model
        inside = {one for one in flow.ran if _is_within(one, name)} if name in flow.ran else set()
        if inside and not inside & flow.reach_output and not any(_is_within(name, outer) for outer in idle):
            idle.append(name)
    return [f"{name} ({type(model.get_submodule(name)).__name__})" for name in idle]


def _layers_without_code(checkpoint: Checkpoint) -> list[str]:
    """Layers with weights whose class is not installed. They load as empty stand-ins, so the file is read again."""
    names = [name for name, layer in checkpoint.model.named_modules() if isinstance(layer, Missing)]
    if not names:
        return []
    saved = read_records(checkpoint.path)
    model = (saved.get("ema") or saved.get("model")) if isinstance(saved, dict) else saved
    return [name for name in names if _holds_parameters(reduce(_child, name.split("."), model))]


def _child(record: Any, name: str) -> Any:
    return record.state["_modules"][name]


def _holds_parameters(record: Any) -> bool:
    state = getattr(record, "state", None)
    if not isinstance(state, dict):
        return False
    has_own = any(weight is not None for weight in state.get("_parameters", {}).values())
    return has_own or any(map(_holds_parameters, state.get("_modules", {}).values()))


def _outermost(model: nn.Module, unused: set[str]) -> list[str]:
    """Names each unused weight by the largest part of the model around it that is wholly unused."""
    weights, parts = list(weights_of(model)), []
    for name in (name for name in weights if name in unused):
        around = accumulate(name.split("."), "{}.{}".format)
        parts.append(next(part for part in around if all(one in unused for one in weights if _is_within(one, part))))
    return list(dict.fromkeys(parts))


def _with_owners(model: nn.Module, names: list[str]) -> str:
    """The owner's class is the one whose code should have used the part."""
    return _shortened(f"{name} (in {type(model.get_submodule(name.rpartition('.')[0])).__name__})" for name in names)


def _is_within(name: str, outer: str) -> bool:
    return name == outer or name.startswith(f"{outer}.")


def _shortened(names: Iterable[str]) -> str:
    names = list(names)
    rest = f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
    return ", ".join(names[:MAX_NAMED]) + rest
