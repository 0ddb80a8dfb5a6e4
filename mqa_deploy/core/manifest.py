"""What every artefact says about itself. docs/artefacts.md describes the stored form."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, get_args

from mqa_deploy.core.errors import DeployError, brief

FORMAT_VERSION = 1
METADATA_KEY = "mqa_deploy"
INPUT, BOXES, LOGITS = "images", "boxes", "logits"
MAX_SIDE = 8192
MAX_BATCH = 256

Head = Literal["nms", "nms-free"]
Canvas = tuple[int, int]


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
    channels: int = 3
    max_batch: int = 1
    precision: str = "fp32"
    source: dict[str, Any] = field(default_factory=dict)
    build: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        expectations = {
            "names": bool(self.names) and all(isinstance(name, str) for name in self.names),
            "strides": bool(self.strides) and _all_within(self.strides, MAX_SIDE),
            "imgsz": len(self.imgsz) == 2 and _all_within(self.imgsz, MAX_SIDE),
            "head": self.head in get_args(Head),
            "channels": self.channels in (1, 3),
            "max_batch": _all_within([self.max_batch], MAX_BATCH),
            "source": isinstance(self.source, dict),
            "build": isinstance(self.build, dict),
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

    def canvases(self) -> list[Canvas]:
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

    def input_shape(self, canvas: Canvas, batch: int = 1) -> tuple[int, int, int, int]:
        return (batch, *canvas, self.channels)

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, ensure_ascii=False, indent=1)

    @classmethod
    def from_json(cls, text: str | bytes, origin: object) -> "Manifest":
        try:
            fields = json.loads(text)
            version = fields["format_version"]
            if version != FORMAT_VERSION:
                raise DeployError(
                    f"{origin} has format version {version!r}; this release reads version {FORMAT_VERSION}. "
                    "Upgrade mqa-deploy."
                )
            del fields["format_version"]
            fields.update({key: tuple(value) for key, value in fields.items() if isinstance(value, list)})
            return cls(**fields)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise DeployError(
                f"The manifest in {origin} is damaged or not ours ({type(error).__name__}: {brief(error)}). "
                "Copy the file again, or make it again."
            ) from error


def canvas_text(canvas: Canvas) -> str:
    return f"{canvas[0]}x{canvas[1]}"


def _all_within(numbers: Any, most: int) -> bool:
    return all(isinstance(number, int) and 0 < number <= most for number in numbers)
