"""Our blocks as rows of an Ultralytics model YAML."""

import copy
import re
from typing import Any

from torch import nn

from mqa_deploy.models.mobile_mqa import MobileMQA
from mqa_deploy.models.window_attention import WindowAttention

Block = MobileMQA | WindowAttention
Row = list[Any]
BLOCK_NAMES = ("MobileMQA", "WindowAttention")
SHIPPED_NAME = re.compile(r"yolo26([nsmlx]?)-mqa-(p5|p4p5)\.ya?ml")


def rows_of(config: dict[str, Any]) -> list[Row]:
    return [*config["backbone"], *config["head"]]


def split_arguments(row: Row) -> tuple[list[Any], dict[str, Any]]:
    """A row's [channels, heads, window], and the options that may follow them in a mapping."""
    *numbers, options = row[3] if row[3] and isinstance(row[3][-1], dict) else [*row[3], {}]
    if not 1 <= len(numbers) <= 3 or not all(type(number) is int for number in numbers):
        raise ValueError(f"Got the row {row}; expected [from, repeats, {row[2]}, [channels, heads, window]]")
    return numbers, options


def build_block(row: Row, inputs: int, outputs: int) -> Block:
    """Both kinds of row are [channels, heads, window], which is not the order of WindowAttention's constructor."""
    (_, *rest), options = split_arguments(row)
    if row[2] == "MobileMQA":
        return MobileMQA(inputs, outputs, *rest, **options)
    if inputs != outputs:
        raise ValueError(f"The row {row} scales to {outputs} channels, but its input has {inputs}; they must be equal")
    return WindowAttention(inputs, **dict(zip(("num_heads", "window_size"), rest, strict=False)), **options)


def adopt(layer: nn.Module, index: int, source: Any, name: str) -> nn.Module:
    """Give a layer the attributes by which Ultralytics' forward loop routes it."""
    vars(layer).update(i=index, f=source, type=name, np=sum(weight.numel() for weight in layer.parameters()))
    return layer


def shifted(source: Any, row: int, after: int) -> Any:
    """The `from` of row number `row`, once a block follows row `after` and takes over that row's readers."""
    if not isinstance(source, int):
        return [shifted(one, row, after) for one in source]
    if source >= 0:
        return source + (source >= after)
    return source - (row + source < after < row)


def with_row(config: dict[str, Any], after: int, row: Row) -> dict[str, Any]:
    result = copy.deepcopy(config)
    for index, one in enumerate(rows_of(result)):
        one[0] = shifted(one[0], index, after)
    backbone = len(result["backbone"])
    section, position = ("backbone", after) if after < backbone else ("head", after - backbone)
    result[section].insert(position + 1, row)
    return result


def with_mqa(yolo26: dict[str, Any], levels: str) -> dict[str, Any]:
    """Stock YOLO26 with a block after the backbone's P5 and, for "p4p5", one after the neck's first P4 stage."""
    p5 = len(yolo26["backbone"]) - 1
    p4 = next(index for index, row in enumerate(rows_of(yolo26)) if index > p5 and row[2] == "C3k2")
    for stage in (p4, p5) if levels == "p4p5" else (p5,):
        yolo26 = with_row(yolo26, stage, [-1, 1, "MobileMQA", [rows_of(yolo26)[stage][3][0], 4, 7]])
    return yolo26


def set_row_window(row: Row, window: int) -> None:
    numbers, options = split_arguments(row)
    heads = numbers[1] if len(numbers) > 1 else 4 if row[2] == "MobileMQA" else 8
    row[3] = [numbers[0], heads, window, *([options] if options else [])]
