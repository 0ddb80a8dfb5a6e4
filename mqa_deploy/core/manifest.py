"""What every model file says about itself. `manifest_json` holds the stored form."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from mqa_deploy.core.build_record import BuildRecord
from mqa_deploy.core.errors import DeployError

INPUT = "images"
MAX_SIDE = 8192
MAX_BATCH = 256

Head = Literal["nms", "nms-free"]
Canvas = tuple[int, int]
"""The (height, width) of the network's input, onto which an image is resized and padded."""


Shape = tuple[int, int, int, int]
"""The (batch, height, width, channels) of the network's input."""


@dataclass(frozen=True)
class Output:
    """One of the network's outputs: float32 [batch, anchors, width]. An anchor is one cell of one level of the head."""

    name: str
    width: int


@dataclass(frozen=True)
class ValidShapes:
    """The inputs that a model serves: any of these batch sizes, with any of these heights and widths.

    The export checks these, the optimiser proves its rewrites for these, and the runtime accepts no others.
    """

    batches: Sequence[int]
    heights: Sequence[int]
    widths: Sequence[int]

    def __iter__(self) -> Iterator[tuple[int, int, int]]:
        """Each (batch, height, width)."""
        return itertools.product(self.batches, self.heights, self.widths)

    @property
    def canvases(self) -> list[Canvas]:
        return list(itertools.product(self.heights, self.widths))

    @property
    def smallest(self) -> Canvas:
        return self.heights[0], self.widths[0]

    @property
    def largest(self) -> Canvas:
        return self.heights[-1], self.widths[-1]


@dataclass(frozen=True)
class Manifest:
    names: tuple[str, ...]
    strides: tuple[int, ...]
    imgsz: Canvas
    fixed_canvas: bool
    head: Head
    task: str
    outputs: tuple[Output, ...]
    channels: int = 3
    max_batch: int = 1
    precision: str = "fp32"
    source: dict[str, Any] = field(default_factory=dict)
    """Where the model came from, for people. No behaviour depends on it."""
    build: BuildRecord = field(default_factory=BuildRecord)

    def __post_init__(self) -> None:
        expectations = {
            "names": bool(self.names) and all(isinstance(name, str) for name in self.names),
            "strides": bool(self.strides) and _all_within(self.strides, MAX_SIDE),
            "imgsz": len(self.imgsz) == 2 and _all_within(self.imgsz, MAX_SIDE),
            "head": self.head in get_args(Head),
            "channels": self.channels in (1, 3),
            "max_batch": _all_within([self.max_batch], MAX_BATCH),
            "outputs": bool(self.outputs) and all(output.width > 0 for output in self.outputs),
        }
        for key, holds in expectations.items():
            if not holds:
                raise ValueError(f"{key} is {getattr(self, key)!r}")

    @property
    def step(self) -> int:
        """Canvas sides are multiples of this."""
        return max(32, *self.strides)

    @property
    def valid_shapes(self) -> ValidShapes:
        batches = range(1, self.max_batch + 1)
        if self.fixed_canvas:
            return ValidShapes(batches, self.imgsz[:1], self.imgsz[1:])
        heights, widths = (range(self.step, side + self.step, self.step) for side in self.imgsz)
        return ValidShapes(batches, heights, widths)

    def automatic_canvases(self) -> list[Canvas]:
        """The valid canvases that the letterbox chooses by itself, largest first."""
        height, width = self.imgsz
        if self.fixed_canvas:
            return [self.imgsz]
        wide = [(side, width) for side in range(height, 0, -self.step)]
        return wide + [(height, side) for side in range(width - self.step, 0, -self.step)]

    def check_canvas(self, canvas: Canvas) -> None:
        valid = self.valid_shapes
        if canvas[0] not in valid.heights or canvas[1] not in valid.widths:
            rule = "only" if self.fixed_canvas else f"multiples of {self.step} up to"
            raise DeployError(
                f"Got the canvas {canvas_text(canvas)}; this model serves {rule} {canvas_text(self.imgsz)}. "
                "Export it again with --imgsz for another size."
            )

    def input_shape(self, canvas: Canvas, batch: int = 1) -> Shape:
        return (batch, *canvas, self.channels)

    def with_build(self, **changes: Any) -> "Manifest":
        """A copy with these fields of its build record changed."""
        return replace(self, build=replace(self.build, **changes))


def canvas_text(canvas: Canvas) -> str:
    return f"{canvas[0]}x{canvas[1]}"


def _all_within(numbers: Any, most: int) -> bool:
    return all(isinstance(number, int) and 0 < number <= most for number in numbers)
