"""Adding attention blocks to a trained model, keeping all of its weights."""

import copy
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.files import PathLike, check_output, write_files
from mqa_deploy.core.targets import CHECKPOINT_SUFFIXES, check_suffix
from mqa_deploy.export.loading.checkpoint import Checkpoint, load_checkpoint
from mqa_deploy.export.loading.user_code import under_recorded_names
from mqa_deploy.models.architecture import Block, adopt, build_block, rows_of, shifted, with_row

BLOCKS = {"mqa": "MobileMQA", "window": "WindowAttention"}
MODES = ("parallel", "insert", "replace")
PLACE = re.compile(r"(?:(backbone|neck)[-.: ]?)?p([1-6])")
GATES = re.compile(r"^(SE|ESE|ECA)([A-Z_]|$)|CBAM|Squeeze|SEAttention|ChannelAttention")
# The rest of a neck's layers only resize or join maps.
PLUMBING = ("Concat", "Conv", "Upsample")
MAX_WINDOW = 128


class Stage(NamedTuple):
    layer: int
    name: str
    section: str
    level: int
    """P-level: its stride is 2 to this power."""
    channels: int


class Grafted(NamedTuple):
    layer: int
    beside: Stage
    window: int
    parameters: int


@dataclass(frozen=True)
class Plan:
    """`at` holds places such as "p5", "neck-p4" or a layer's index. `windows` holds one size for all of them, one
    for each, or three for P3, P4 and P5; None makes a window as large as the map."""

    at: Sequence[str] = ("p5",)
    windows: Sequence[int | None] = (7,)
    block: str = "mqa"
    mode: str = "parallel"
    heads: int | None = None
    shift: bool = False

    def __post_init__(self) -> None:
        if self.block not in BLOCKS or self.mode not in MODES:
            raise DeployError(f"Got {self.block!r} and {self.mode!r}; expected mqa or window, and {', '.join(MODES)}.")
        if not self.at or len(self.windows) not in (1, 3, len(self.at)):
            raise DeployError(
                f"Got {len(self.windows)} windows for {len(self.at)} places; expected one, one each, or P3,P4,P5."
            )
        if not all(window is None or 0 < window <= MAX_WINDOW for window in self.windows):
            raise DeployError(f"Got the windows {list(self.windows)}; expected sizes from 1 to {MAX_WINDOW}.")
        if self.shift and self.block != "window":
            raise DeployError("Only --block window can shift. Add that, or leave out --shift.")

    def window_at(self, position: int, stage: Stage, imgsz: int) -> int:
        index = min(max(stage.level, 3), 5) - 3 if len(self.windows) == 3 else position % len(self.windows)
        return self.windows[index] or -(-imgsz // 2**stage.level)


def graft(
    checkpoint: PathLike,
    output: PathLike | None,
    plan: Plan,
    code: Sequence[PathLike] = (),
    seed: int = 0,
    imgsz: int | None = None,
) -> tuple[Path, list[Grafted]]:
    """`imgsz`, by default the checkpoint's, sets the size of windows that cover a whole map."""
    source = Path(checkpoint).expanduser()
    path = Path(output).expanduser() if output else source.with_name(f"{source.stem}-{plan.block}.pt")
    check_output(path, source)
    check_suffix(path, CHECKPOINT_SUFFIXES)
    loaded = load_checkpoint(source, code)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        added = add_blocks(loaded, plan, imgsz or max(loaded.imgsz))
    save_checkpoint(loaded, path)
    return path, added


def stages_of(checkpoint: Checkpoint) -> list[Stage]:
    model, side, stages = checkpoint.model, 256, []

    def note(layer: Any, _: Any, output: Any) -> None:
        if torch.is_tensor(output) and output.ndim == 4:
            section = "backbone" if layer.i < len(model.yaml["backbone"]) else "neck"
            level = (side // output.shape[2]).bit_length() - 1
            stages.append(Stage(layer.i, type(layer).__name__, section, level, output.shape[1]))

    hooks = [layer.register_forward_hook(note) for layer in model.model[:-1]]
    model(torch.zeros(1, checkpoint.channels, side, side))
    for hook in hooks:
        hook.remove()
    return stages


def add_blocks(checkpoint: Checkpoint, plan: Plan, imgsz: int) -> list[Grafted]:
    """Changes the model, and its YAML to match, since Ultralytics rebuilds a model from that to train it."""
    model, stages = checkpoint.model, stages_of(checkpoint)
    if len(rows_of(model.yaml)) != len(model.model):
        raise DeployError(
            f"The YAML in {checkpoint.path.name} does not describe its layers. Graft onto its base model."
        )
    chosen = {_find(place, stages, plan.mode): position for position, place in enumerate(plan.at)}
    if len(chosen) < len(plan.at):
        raise DeployError(f"Two of the places {', '.join(plan.at)} are the same layer. Name each once.")
    layers, config, blocks = list(model.model), copy.deepcopy(model.yaml), {}
    for stage in sorted(chosen, reverse=True):  # from the back, so that earlier indices stay valid
        row = _row(plan, stage, config, plan.window_at(chosen[stage], stage, imgsz))
        try:
            block = blocks[stage] = build_block(row, stage.channels, stage.channels)
        except ValueError as error:
            raise DeployError(f"{error}. Choose other --heads.") from error
        if plan.mode == "replace":
            rows_of(config)[stage.layer][1:] = row[1:]
            layers[stage.layer] = adopt(block, stage.layer, layers[stage.layer].f, row[2])
            continue
        for index, layer in enumerate(layers):
            layer.f = shifted(layer.f, index, stage.layer)
        layers.insert(stage.layer + 1, adopt(block, 0, -1, row[2]))
        config = with_row(config, stage.layer, row)
    for index, layer in enumerate(layers):
        layer.i = index
    sources = ((layer.i, one) for layer in layers for one in ([layer.f] if isinstance(layer.f, int) else layer.f))
    model.save = sorted({source % index for index, source in sources if source != -1})
    model.model, model.yaml = nn.Sequential(*layers).eval(), config
    for block in blocks.values():
        block.half().float()  # as it will be stored
    return [_describe(block, stage) for stage, block in sorted(blocks.items())]


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """In fp16, as Ultralytics does, unless that would round a weight."""
    model, buffer = checkpoint.model, io.BytesIO()
    if all(
        torch.equal(one.half().to(one.dtype), one) for one in model.state_dict().values() if one.is_floating_point()
    ):
        model = model.half()
    for name in ("criterion", "pt_path"):
        if hasattr(model, name):
            delattr(model, name)
    model.args, checkpoint.detect.shape = dict(checkpoint.train_args), None
    with under_recorded_names(checkpoint.classes_from_code):
        torch.save({"model": model, "train_args": checkpoint.train_args, "epoch": -1}, buffer)
    write_files({path: buffer.getvalue()})


def _describe(block: Block, stage: Stage) -> Grafted:
    return Grafted(vars(block)["i"], stage, block.window, vars(block)["np"])


def _find(place: str, stages: list[Stage], mode: str) -> Stage:
    """A bare "p5" is the backbone's last layer; finer levels are the neck's first stage at that scale."""
    text = place.strip().lower()
    named = PLACE.fullmatch(text)
    if text.isdecimal():
        found = [stage for stage in stages if stage.layer == int(text)]
    elif named is None:
        raise DeployError(f"Got the place {place!r}; expected e.g. p4, p5, backbone-p4, neck-p5 or a layer's index.")
    elif mode == "replace":
        gates = [stage for stage in stages if GATES.search(stage.name) and named[1] in (None, stage.section)]
        found = [stage for stage in gates if stage.level == int(named[2])]
    else:
        at_level = [stage for stage in stages if stage.level == int(named[2])]
        deepest = max(stage.level for stage in stages if stage.section == "backbone")
        if (named[1] or ("backbone" if int(named[2]) == deepest else "neck")) == "backbone":
            found = [stage for stage in at_level if stage.section == "backbone"][-1:]
        else:
            found = [stage for stage in at_level if stage.section == "neck" and stage.name not in PLUMBING][:1]
    if len(found) != 1:
        listing = ", ".join(f"{one.layer} {one.name} ({one.section} P{one.level})" for one in stages)
        what = "SE or CBAM layers" if mode == "replace" else "stages"
        raise DeployError(f"Found {len(found)} {what} at {place}; expected one. Give a layer's index: {listing}.")
    before = next((stage for stage in stages if stage.layer == found[0].layer - 1), None)
    if mode == "replace" and (before is None or before[3:] != found[0][3:]):
        raise DeployError(
            f"Layer {found[0].layer} ({found[0].name}) changes its map's shape, so no block can replace it."
        )
    return found[0]


def _row(plan: Plan, stage: Stage, config: dict[str, Any], window: int) -> list[Any]:
    scales = config.get("scales")
    width = scales[config.get("scale") or next(iter(scales))][1] if scales else config.get("width_multiple", 1)
    # TensorRT fuses heads of 16 channels, but not of 8.
    usual = 4 if plan.block == "mqa" else max(n for n in (1, 2, 4, 8) if n == 1 or stage.channels % (16 * n) == 0)
    options = {name: True for name, is_on in {"residual": plan.mode != "insert", "shift": plan.shift}.items() if is_on}
    numbers = [int(stage.channels / width), plan.heads or usual, window]
    return [-1, 1, BLOCKS[plan.block], [*numbers, *([options] if options else [])]]
