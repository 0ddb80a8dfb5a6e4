"""Teaching the installed Ultralytics our rows, in this process only."""

import copy
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

from mqa_deploy.models.architecture import (
    BLOCK_NAMES,
    SHIPPED_NAME,
    adopt,
    build_block,
    rows_of,
    split_arguments,
    with_mqa,
)


@cache
def register() -> None:
    """After this, `YOLO("my.yaml")` builds MobileMQA and WindowAttention rows, and `YOLO("yolo26s-mqa-p5.yaml")` and
    `YOLO("yolo26s-mqa-p4p5.yaml")` work for every scale."""
    from ultralytics.engine import model as engine
    from ultralytics.nn import tasks
    from ultralytics.utils import LOGGER
    from ultralytics.utils.callbacks import default_callbacks

    parse_model, load_yaml = tasks.parse_model, tasks.yaml_model_load

    def parse_with_blocks(config: dict[str, Any], ch: int, verbose: bool = True) -> Any:
        """Our rows go through the parser as 1x1 convolutions, which it scales and connects, and are then swapped."""
        stand_ins, ours = copy.deepcopy(config), {}
        for index, row in enumerate(rows_of(stand_ins)):
            if len(row) == 3 and row[1] in BLOCK_NAMES:
                raise ValueError(f"The row {row} lacks its repeat count; expected {[row[0], 1, *row[1:]]}")
            # A fork's own class of that name may be another function, and stays in charge.
            if row[2] in BLOCK_NAMES and not hasattr(tasks, row[2]):
                ours[index] = copy.deepcopy(row)
                row[2:] = "Conv", [split_arguments(row)[0][0], 1, 1]
        layers, save = parse_model(stand_ins, ch, verbose)
        for index, row in ours.items():
            convs = [module for module in layers[index].modules() if isinstance(module, nn.Conv2d)]
            inputs = [convs[0].in_channels] + [conv.out_channels for conv in convs]
            blocks = [build_block(row, before, conv.out_channels) for before, conv in zip(inputs, convs, strict=False)]
            layers[index] = adopt(nn.Sequential(*blocks) if blocks[1:] else blocks[0], index, row[0], row[2])
            if verbose:
                LOGGER.info(f"Layer {index} is {row[2]} {row[3]}, with {layers[index].np} parameters")
        return layers, save

    def load_yaml_with_ours(path: Any) -> dict[str, Any]:
        """Ours are derived from the installed yolo26.yaml, so they follow it."""
        shipped = SHIPPED_NAME.fullmatch(Path(path).name)
        if shipped is None or Path(path).exists():
            return load_yaml(path)
        return {**with_mqa(load_yaml(f"yolo26{shipped[1] or 'n'}.yaml"), shipped[2]), "yaml_file": str(path)}

    vars(tasks).update(parse_model=parse_with_blocks, yaml_model_load=load_yaml_with_ours)
    vars(engine).update(yaml_model_load=load_yaml_with_ours)
    default_callbacks["on_pretrain_routine_start"].append(RegisterInWorkers())


class RegisterInWorkers:
    """Ultralytics pickles its callbacks for multi-GPU workers. Unpickling this one registers our rows there."""

    def __call__(self, trainer: object) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, ()


def _arrive() -> RegisterInWorkers:
    register()
    return RegisterInWorkers()
