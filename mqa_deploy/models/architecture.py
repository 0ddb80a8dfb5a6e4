"""Our blocks as rows of an Ultralytics model YAML."""

import copy
import re
from typing import Any

from mqa_deploy.models.mobile_mqa import MobileMQA
from mqa_deploy.models.window_attention import WindowAttention

Block = MobileMQA | WindowAttention
Row = list[Any]
"""One layer of a model YAML: [source, repeats, class name, arguments]."""
Source = int | list[int]
"""The row or rows that a row reads. A negative number counts back from the row itself."""
BLOCK_NAMES = ("MobileMQA", "WindowAttention")
DEFAULT_HEADS = {"MobileMQA": 4, "WindowAttention": 8}
SHIPPED_NAME = re.compile(r"yolo26(?P<scale>[nsmlx]?)-mqa-(?P<levels>p5|p4p5)\.ya?ml")


def rows_of(config: dict[str, Any]) -> list[Row]:
    return [*config["backbone"], *config["head"]]


def split_arguments(row: Row) -> tuple[list[Any], dict[str, Any]]:
    """A row's [channels, heads, window], and the options that may follow them in a mapping."""
    _, _, name, arguments = row
    numbers = list(arguments)
    has_options = bool(numbers) and isinstance(numbers[-1], dict)
    options = numbers.pop() if has_options else {}
    if not 1 <= len(numbers) <= 3 or not all(type(number) is int for number in numbers):
        raise ValueError(f"Got the row {row}; expected [from, repeats, {name}, [channels, heads, window]]")
    return numbers, options


def block_arguments(channels: int, heads: int, window: int, options: dict[str, Any]) -> list[Any]:
    """The reverse of `split_arguments`."""
    numbers = [channels, heads, window]
    return [*numbers, options] if options else numbers


def build_block(row: Row, inputs: int, outputs: int) -> Block:
    """Both kinds of row are [channels, heads, window], which is not the order of WindowAttention's constructor."""
    _, _, name, _ = row
    numbers, options = split_arguments(row)
    heads_and_window = numbers[1:]
    if name == "MobileMQA":
        return MobileMQA(inputs, outputs, *heads_and_window, **options)
    if inputs != outputs:
        raise ValueError(f"The row {row} scales to {outputs} channels, but its input has {inputs}; they must be equal")
    keywords = dict(zip(("num_heads", "window_size"), heads_and_window, strict=False))
    return WindowAttention(inputs, **keywords, **options)


def source_after_insertion(source: Source, reader: int, after: int) -> Source:
    """The source of row `reader`, once a block follows row `after` and takes over that row's readers."""
    if isinstance(source, int):
        return _index_after_insertion(source, reader, after)
    return [_index_after_insertion(index, reader, after) for index in source]


def _index_after_insertion(index: int, reader: int, after: int) -> int:
    if index >= 0:
        return index + 1 if index >= after else index
    reaches_past_the_block = reader + index < after < reader
    return index - 1 if reaches_past_the_block else index


def with_row(config: dict[str, Any], after: int, new_row: Row) -> dict[str, Any]:
    """A copy of the YAML in which `new_row` follows row number `after`."""
    result = copy.deepcopy(config)
    for index, row in enumerate(rows_of(result)):
        row[0] = source_after_insertion(row[0], index, after)
    backbone_length = len(result["backbone"])
    if after < backbone_length:
        result["backbone"].insert(after + 1, new_row)
    else:
        result["head"].insert(after + 1 - backbone_length, new_row)
    return result


def with_mqa(yolo26: dict[str, Any], levels: str) -> dict[str, Any]:
    """Stock YOLO26 with a block after the backbone's P5 and, for "p4p5", one after the neck's first P4 stage."""
    p5 = len(yolo26["backbone"]) - 1
    if levels == "p4p5":  # the later row comes first, so that the index of P5 stays valid
        p4 = next(index for index, (_, _, name, _) in enumerate(rows_of(yolo26)) if index > p5 and name == "C3k2")
        yolo26 = _with_mqa_after(yolo26, p4)
    return _with_mqa_after(yolo26, p5)


def _with_mqa_after(config: dict[str, Any], index: int) -> dict[str, Any]:
    _, _, _, (channels, *_) = rows_of(config)[index]
    arguments = block_arguments(channels, DEFAULT_HEADS["MobileMQA"], window=7, options={})
    return with_row(config, index, [-1, 1, "MobileMQA", arguments])


def set_row_window(row: Row, window: int) -> None:
    _, _, name, _ = row
    numbers, options = split_arguments(row)
    heads = numbers[1] if len(numbers) > 1 else DEFAULT_HEADS.get(name, DEFAULT_HEADS["WindowAttention"])
    row[3] = block_arguments(numbers[0], heads, window, options)
