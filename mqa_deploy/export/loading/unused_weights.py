"""Finding weights that the installed code ignores: the sign that a checkpoint was trained with other code."""

import copy
import os
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from mqa_deploy.core.errors import DeployError
from mqa_deploy.export.loading.checkpoint import Checkpoint, model_record
from mqa_deploy.export.loading.dotted_names import dotted_prefixes, is_within
from mqa_deploy.export.loading.unpickle import Missing, read_records
from mqa_deploy.export.loading.weight_flow import Flow, follow_weights, weights_of
from mqa_deploy.export.torch_internals import saved_children, saved_parameters

OVERRIDE = "MQA_DEPLOY_ALLOW_UNUSED_WEIGHTS"
MAX_NAMED = 4


def check_weights_are_used(checkpoint: Checkpoint, allow_unused: bool = False) -> list[str]:
    """Refuses unused weights unless they are allowed. Returns what the user should know."""
    model = checkpoint.model
    flow = follow_weights(model, torch.zeros(1, checkpoint.channels, *checkpoint.canvas))
    unused = set(weights_of(model)) - flow.used
    if unused:
        unused -= _used_in_training(checkpoint) | _used_at_small_sizes(checkpoint)
    notes = []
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


def _used_in_training(checkpoint: Checkpoint) -> set[str]:
    """An auxiliary head's weights are used only then."""
    with suppress(Exception):  # the user's code need not run in every mode
        in_training = copy.deepcopy(checkpoint.model).train()
        return _used_on_noise(in_training, (2, checkpoint.channels, *checkpoint.canvas))
    return set()


def _used_at_small_sizes(checkpoint: Checkpoint) -> set[str]:
    height, width = checkpoint.canvas
    step = checkpoint.step
    used: set[str] = set()
    for canvas in [(step, width), (height, step), (step, step)]:
        with suppress(Exception):  # the user's code need not run at every size
            used |= _used_on_noise(checkpoint.model, (2, checkpoint.channels, *canvas))
    return used


def _used_on_noise(model: nn.Module, shape: tuple[int, ...]) -> set[str]:
    with torch.random.fork_rng(devices=[]):  # leaves the caller's random numbers as they were
        return follow_weights(model, torch.rand(shape)).used


def _idle_layers(model: Any, flow: Flow) -> list[str]:
    """The outermost layers that ran, and of which nothing reaches an output."""
    idle: list[str] = []
    for name, layer in model.named_modules():  # a layer comes before the layers inside it
        if layer is model or name not in flow.ran or any(is_within(name, outer) for outer in idle):
            continue
        ran_inside = {other for other in flow.ran if is_within(other, name)}
        if ran_inside.isdisjoint(flow.reach_output):
            idle.append(name)
    return [f"{name} ({_class_name(model, name)})" for name in idle]


def _layers_without_code(checkpoint: Checkpoint) -> list[str]:
    """Layers with weights whose class is not installed. They load as empty stand-ins, so the file is read again."""
    names = [name for name, layer in checkpoint.model.named_modules() if isinstance(layer, Missing)]
    if not names:
        return []
    model = model_record(read_records(checkpoint.path))
    return [name for name in names if _holds_parameters(_layer_record(model, name))]


def _layer_record(record: Any, dotted_name: str) -> Any:
    for name in dotted_name.split("."):
        record = saved_children(record.state)[name]
    return record


def _holds_parameters(record: Any) -> bool:
    state = getattr(record, "state", None)
    if not isinstance(state, dict):
        return False
    has_own = any(weight is not None for weight in saved_parameters(state).values())
    return has_own or any(map(_holds_parameters, saved_children(state).values()))


def _outermost(model: nn.Module, unused: set[str]) -> list[str]:
    """Names each unused weight by the largest part of the model around it that is wholly unused."""
    weights = list(weights_of(model))
    used = [name for name in weights if name not in unused]

    def largest_unused_part(weight: str) -> str:
        return next(part for part in dotted_prefixes(weight) if not any(is_within(name, part) for name in used))

    parts = [largest_unused_part(name) for name in weights if name in unused]
    return list(dict.fromkeys(parts))


def _with_owners(model: nn.Module, names: list[str]) -> str:
    """The owner's class is the one whose code should have used the part."""
    described = []
    for name in names:
        owner, _, _ = name.rpartition(".")
        described.append(f"{name} (in {_class_name(model, owner)})")
    return _shortened(described)


def _class_name(model: nn.Module, layer_name: str) -> str:
    return type(model.get_submodule(layer_name)).__name__


def _shortened(names: list[str]) -> str:
    rest = f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
    return ", ".join(names[:MAX_NAMED]) + rest
