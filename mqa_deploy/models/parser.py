"""Teaching the installed Ultralytics our rows, in this process only.

Ultralytics is imported inside the functions, so that the blocks can be imported with PyTorch alone.
"""

import copy
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

from mqa_deploy.models.architecture import (
    BLOCK_NAMES,
    SHIPPED_NAME,
    Row,
    build_block,
    rows_of,
    split_arguments,
    with_mqa,
)


@cache
def register() -> None:
    """Let Ultralytics build MobileMQA and WindowAttention rows, as in `YOLO("my.yaml")`.

    `YOLO("yolo26s-mqa-p5.yaml")` and `YOLO("yolo26s-mqa-p4p5.yaml")` then work too, for every scale.
    """
    from mqa_deploy.export.ultralytics_internals import add_default_callback, wrap_model_parser, wrap_yaml_loader

    wrap_model_parser(_parse_with_blocks)
    wrap_yaml_loader(_load_shipped_or_other_yaml)
    add_default_callback("on_pretrain_routine_start", RegisterInWorkers())


def _parse_with_blocks(parse: Callable[..., Any], config: dict[str, Any], channels: int, verbose: bool) -> Any:
    """Our rows go through Ultralytics' parser as 1x1 convolutions, which it scales and connects. We swap them after."""
    from ultralytics.utils import LOGGER

    from mqa_deploy.export.ultralytics_internals import set_routing

    with_stand_ins = copy.deepcopy(config)
    our_rows = {}
    for index, row in enumerate(rows_of(with_stand_ins)):
        if _is_ours(row):
            our_rows[index] = copy.deepcopy(row)
            (out_channels, *_), _ = split_arguments(row)
            row[2:] = ["Conv", [out_channels, 1, 1]]
    layers, kept_outputs = parse(with_stand_ins, channels, verbose)
    for index, row in our_rows.items():
        source, _, name, arguments = row
        layers[index] = set_routing(_blocks_in_place_of(layers[index], row), index, source, name)
        if verbose:
            LOGGER.info(f"Layer {index} is {name} {arguments}, with {layers[index].np} parameters")
    return layers, kept_outputs


def _is_ours(row: Row) -> bool:
    from mqa_deploy.export.ultralytics_internals import parser_namespace

    if len(row) == 3 and row[1] in BLOCK_NAMES:
        raise ValueError(f"The row {row} lacks its repeat count; expected {[row[0], 1, *row[1:]]}")
    name = row[2]
    # A fork's own class of that name may compute something else, so it stays in charge.
    return name in BLOCK_NAMES and name not in parser_namespace()


def _blocks_in_place_of(stand_in: nn.Module, row: Row) -> nn.Module:
    """One block for each of the stand-in's convolutions, of which a repeated row has several."""
    convs = [module for module in stand_in.modules() if isinstance(module, nn.Conv2d)]
    blocks = []
    inputs = convs[0].in_channels
    for conv in convs:
        blocks.append(build_block(row, inputs, conv.out_channels))
        inputs = conv.out_channels
    return blocks[0] if len(blocks) == 1 else nn.Sequential(*blocks)


def _load_shipped_or_other_yaml(load: Callable[..., dict[str, Any]], path: Any) -> dict[str, Any]:
    """The YAMLs that we ship are derived from the installed yolo26.yaml, so they follow it."""
    shipped = SHIPPED_NAME.fullmatch(Path(path).name)
    if shipped is None or Path(path).exists():
        return load(path)
    stock = load(f"yolo26{shipped['scale'] or 'n'}.yaml")
    return {**with_mqa(stock, shipped["levels"]), "yaml_file": str(path)}


class RegisterInWorkers:
    """Ultralytics pickles its callbacks for multi-GPU workers. Unpickling this one registers our rows there."""

    def __call__(self, trainer: object) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        return _register_in_this_worker, ()


def _register_in_this_worker() -> RegisterInWorkers:
    register()
    return RegisterInWorkers()
