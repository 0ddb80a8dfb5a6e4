"""Finding the layer that a place such as "p5" or "neck-p4" means."""

import re
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from mqa_deploy.core.errors import DeployError
from mqa_deploy.export.loading.checkpoint import Checkpoint

PLACE = re.compile(r"(?:(?P<section>backbone|neck)[-.: ]?)?p(?P<level>[1-6])")
# The usual class names of squeeze-and-excitation and CBAM layers, which a block can replace.
CHANNEL_ATTENTION = re.compile(r"^(SE|ESE|ECA)([A-Z_]|$)|CBAM|Squeeze|SEAttention|ChannelAttention")
# In a neck, these layers only resize or join maps.
CONNECTING_LAYERS = ("Concat", "Conv", "Upsample")
PROBE_SIDE = 256


class Stage(NamedTuple):
    """A layer whose output is a feature map."""

    layer: int
    name: str
    section: str
    level: int
    """P-level: its stride is 2 to this power."""
    channels: int


def stages_of(checkpoint: Checkpoint) -> list[Stage]:
    model = checkpoint.model
    stages = []

    def note(layer: Any, _: Any, output: Any) -> None:
        if torch.is_tensor(output) and output.ndim == 4:
            _, channels, height, _ = output.shape
            section = "backbone" if layer.i < len(model.yaml["backbone"]) else "neck"
            stride = PROBE_SIDE // height
            stages.append(Stage(layer.i, type(layer).__name__, section, level_of(stride), channels))

    with ExitStack() as hooks:
        for layer in model.model[:-1]:
            hooks.enter_context(layer.register_forward_hook(note))
        model(torch.zeros(1, checkpoint.channels, PROBE_SIDE, PROBE_SIDE))
    return stages


def level_of(stride: int) -> int:
    """3 for a stride of 8, 4 for 16, and so on."""
    return stride.bit_length() - 1


def find_stage(place: str, stages: list[Stage], to_replace: bool) -> Stage:
    """The stage that a block is to follow or, with `to_replace`, the one whose place it is to take."""
    found = _stages_at(place, stages, to_replace)
    if len(found) != 1:
        listing = ", ".join(f"{stage.layer} {stage.name} ({stage.section} P{stage.level})" for stage in stages)
        what = "SE or CBAM layers" if to_replace else "stages"
        raise DeployError(f"Found {len(found)} {what} at {place}; expected one. Give a layer's index: {listing}.")
    (stage,) = found
    if to_replace and not _keeps_its_inputs_shape(stage, stages):
        raise DeployError(f"Layer {stage.layer} ({stage.name}) changes its map's shape, so no block can replace it.")
    return stage


def _stages_at(place: str, stages: list[Stage], to_replace: bool) -> list[Stage]:
    text = place.strip().lower()
    if text.isdecimal():
        return [stage for stage in stages if stage.layer == int(text)]
    named = PLACE.fullmatch(text)
    if named is None:
        raise DeployError(f"Got the place {place!r}; expected e.g. p4, p5, backbone-p4, neck-p5 or a layer's index.")
    level, section = int(named["level"]), named["section"]
    at_level = [stage for stage in stages if stage.level == level]
    if to_replace:
        replaceable = [stage for stage in at_level if CHANNEL_ATTENTION.search(stage.name)]
        return [stage for stage in replaceable if section in (None, stage.section)]
    if section is None:
        section = _usual_section(level, stages)
    in_section = [stage for stage in at_level if stage.section == section]
    if section == "backbone":
        return in_section[-1:]
    return [stage for stage in in_section if stage.name not in CONNECTING_LAYERS][:1]


def _usual_section(level: int, stages: list[Stage]) -> str:
    """A bare "p5" is the backbone's last layer. A finer level is the neck's first stage at that scale."""
    deepest = max(stage.level for stage in stages if stage.section == "backbone")
    return "backbone" if level == deepest else "neck"


def _keeps_its_inputs_shape(stage: Stage, stages: list[Stage]) -> bool:
    before = next((other for other in stages if other.layer == stage.layer - 1), None)
    return before is not None and before.level == stage.level and before.channels == stage.channels
