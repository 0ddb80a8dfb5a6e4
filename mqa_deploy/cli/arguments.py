"""Options that several commands share, and the text forms of sizes."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.targets import Target

if TYPE_CHECKING:
    from mqa_deploy.core.manifest import Head

Code = Annotated[
    list[str] | None,
    Option(
        "--code", metavar="FILE_OR_MODULE", help="Python code that defines a checkpoint's custom classes. Repeatable."
    ),
]
Output = Annotated[
    Path | None, Option("--output", "-o", metavar="FILE", help="The file to write. Default: beside the input.")
]
HeadName = Annotated[
    str | None,
    Option("--head", metavar="nms|nms-free", help="The detection head to use. Default: nms, as Ultralytics predicts."),
]
Device = Annotated[
    str | None,
    Option(metavar="cpu|cuda|cuda:N", help="Where to run the model. Default: cpu, or cuda:0 for a TensorRT engine."),
]
Threads = Annotated[int | None, Option(metavar="N", help="The number of CPU threads. Default: one for each core.")]
JsonFile = Annotated[Path | None, Option("--json", metavar="FILE", help="Also write the result as JSON.")]
Optimize = Annotated[
    bool, Option(help="Rewrite the graph to run faster. Turn it off to compare, or to get past a fault.")
]
AllowUnusedWeights = Annotated[
    bool, Option("--allow-unused-weights", help="Accept a checkpoint with weights that the installed code never uses.")
]
Bits = Annotated[
    int | None, Option(metavar="N", help="How many bits of a 16-bit image are used, such as 12 for a 12-bit camera.")
]
Conf = Annotated[float, Option(metavar="FRACTION", help="A detection counts if its score is above this.")]
MaxDrop = Annotated[float, Option(metavar="POINTS", help="How many points of mAP, out of 100, INT8 may lose.")]


def choices(targets: list[Target]) -> str:
    return "|".join(target.name for target in targets)


def parse_size(text: str) -> int | tuple[int, int]:
    """One number, as in "640", is a longest side. Two, as in "384x640", are a canvas."""
    found = re.fullmatch(r"\s*(\d+)(?:\s*[xX\u00d7,* ]\s*(\d+))?\s*", text)
    if not found:
        raise DeployError(f"Got the size {text!r}; expected a number such as 640, or HEIGHTxWIDTH such as 384x640.")
    first, second = found.groups()
    return (int(first), int(second)) if second else int(first)


def parse_canvas(text: str) -> tuple[int, int]:
    """One number stands for a square."""
    size = parse_size(text)
    return (size, size) if isinstance(size, int) else size


def parse_head(text: str | None) -> "Head | None":
    if text is None:
        return None
    if word(text) == "nms":
        return "nms"
    if word(text) == "nms-free":
        return "nms-free"
    raise DeployError(f"Got the head {text!r}; expected 'nms' or 'nms-free'.")


def parse_list(text: str) -> list[str]:
    return [item.strip() for item in re.split("[,;]", text) if item.strip()]


def word(text: str) -> str:
    """A choice, which may be typed in any letter case and with either kind of dash."""
    return text.strip().lower().replace("_", "-")


def optional_word(text: str | None) -> str | None:
    return None if text is None else word(text)
