"""Adding attention blocks to a trained model, keeping all of its weights."""

import copy
import io
import math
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
from mqa_deploy.export.ultralytics_internals import reset_head, set_routing
from mqa_deploy.models.architecture import (
    DEFAULT_HEADS,
    Block,
    Row,
    block_arguments,
    build_block,
    rows_of,
    source_after_insertion,
    with_row,
)
from mqa_deploy.models.stages import Stage, find_stage, stages_of

BLOCKS = {"mqa": "MobileMQA", "window": "WindowAttention"}
MODES = ("parallel", "insert", "replace")
MAX_WINDOW = 128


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
        """The window for the place at this position of `at`."""
        if len(self.windows) == 1:
            window = self.windows[0]
        elif len(self.windows) == 3:
            by_level = dict(zip((3, 4, 5), self.windows, strict=True))
            window = by_level[min(max(stage.level, 3), 5)]
        else:
            window = self.windows[position]
        map_side = math.ceil(imgsz / 2**stage.level)
        return window or map_side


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


def add_blocks(checkpoint: Checkpoint, plan: Plan, imgsz: int) -> list[Grafted]:
    """Changes the model, and its YAML to match, since Ultralytics rebuilds a model from that to train it."""
    model = checkpoint.model
    if len(rows_of(model.yaml)) != len(model.model):
        raise DeployError(
            f"The YAML in {checkpoint.path.name} does not describe its layers. Graft onto its base model."
        )
    windows = _windows_by_stage(checkpoint, plan, imgsz)
    layers = list(model.model)
    config = copy.deepcopy(model.yaml)
    blocks = {}
    for stage in sorted(windows, reverse=True):  # from the back, so that earlier indices stay valid
        row = _row(plan, stage, config, windows[stage])
        blocks[stage] = _new_block(row, stage)
        if plan.mode == "replace":
            _replace_layer(layers, stage.layer, blocks[stage])
            rows_of(config)[stage.layer][1:] = row[1:]  # all but its source
        else:
            _insert_layer(layers, stage.layer, blocks[stage])
            config = with_row(config, stage.layer, row)
    _set_layers(model, layers)
    model.yaml = config
    return [_describe(block, stage, layers) for stage, block in sorted(blocks.items())]


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """In fp16, as Ultralytics does, unless that would round a weight."""
    model = checkpoint.model
    if _fits_fp16(model):
        model = model.half()
    for name in ("criterion", "pt_path"):
        if hasattr(model, name):
            delattr(model, name)
    model.args = dict(checkpoint.train_args)
    reset_head(checkpoint.detect)
    buffer = io.BytesIO()
    with under_recorded_names(checkpoint.classes_from_code):
        torch.save({"model": model, "train_args": checkpoint.train_args, "epoch": -1}, buffer)
    write_files({path: buffer.getvalue()})


def _fits_fp16(model: nn.Module) -> bool:
    floats = [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
    return all(torch.equal(tensor.half().to(tensor.dtype), tensor) for tensor in floats)


def _windows_by_stage(checkpoint: Checkpoint, plan: Plan, imgsz: int) -> dict[Stage, int]:
    stages = stages_of(checkpoint)
    chosen = [find_stage(place, stages, to_replace=plan.mode == "replace") for place in plan.at]
    if len(set(chosen)) < len(chosen):
        raise DeployError(f"Two of the places {', '.join(plan.at)} are the same layer. Name each once.")
    return {stage: plan.window_at(position, stage, imgsz) for position, stage in enumerate(chosen)}


def _row(plan: Plan, stage: Stage, config: dict[str, Any], window: int) -> Row:
    options = {}
    if plan.mode != "insert":
        options["residual"] = True
    if plan.shift:
        options["shift"] = True
    unscaled_channels = int(stage.channels / _width_multiple(config))
    heads = plan.heads or _usual_heads(plan.block, stage.channels)
    return [-1, 1, BLOCKS[plan.block], block_arguments(unscaled_channels, heads, window, options)]


def _width_multiple(config: dict[str, Any]) -> float:
    """The factor by which Ultralytics scales the channels that a row gives."""
    scales = config.get("scales")
    if not scales:
        return config.get("width_multiple", 1)
    scale = config.get("scale") or next(iter(scales))
    _depth, width, *_ = scales[scale]
    return width


def _usual_heads(block: str, channels: int) -> int:
    if block == "mqa":
        return DEFAULT_HEADS["MobileMQA"]
    for heads in (8, 4, 2):
        if channels % (16 * heads) == 0:  # TensorRT fuses heads of 16 channels, but not of 8
            return heads
    return 1


def _new_block(row: Row, stage: Stage) -> Block:
    try:
        block = build_block(row, stage.channels, stage.channels)
    except ValueError as error:
        raise DeployError(f"{error}. Choose other --heads.") from error
    return block.half().float()  # rounded as it will be stored


def _replace_layer(layers: list[Any], index: int, block: Block) -> None:
    layers[index] = set_routing(block, index, layers[index].f, type(block).__name__)


def _insert_layer(layers: list[Any], after: int, block: Block) -> None:
    for index, layer in enumerate(layers):
        layer.f = source_after_insertion(layer.f, index, after)
    layers.insert(after + 1, set_routing(block, after + 1, -1, type(block).__name__))


def _set_layers(model: Any, layers: list[Any]) -> None:
    """Numbers the layers, and lists in `model.save` those whose output a later layer than the next one reads."""
    kept_outputs: set[int] = set()
    for index, layer in enumerate(layers):
        layer.i = index
        sources = [layer.f] if isinstance(layer.f, int) else layer.f
        kept_outputs.update(source % index for source in sources if source != -1)  # % resolves a negative source
    model.save = sorted(kept_outputs)
    model.model = nn.Sequential(*layers).eval()


def _describe(block: Block, stage: Stage, layers: list[Any]) -> Grafted:
    parameters = sum(weight.numel() for weight in block.parameters())
    return Grafted(layers.index(block), stage, block.window, parameters)
