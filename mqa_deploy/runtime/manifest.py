"""What every artefact says about itself. docs/artefacts.md describes the stored form."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, get_args

from mqa_deploy.errors import DeployError, brief

FORMAT_VERSION = 1
METADATA_KEY = "mqa_deploy"
INPUT, BOXES, LOGITS = "images", "boxes", "logits"
MAX_SIDE = 8192
MAX_BATCH = 256

Head = Literal["nms", "nms-free"]
Canvas = tuple[int, int]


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

    def canvases(self) -> list[Canvas]:
        """Every canvas that the letterbox can choose, largest first."""
        height, width = self.imgsz
        if self.fixed_canvas:
            return [self.imgsz]
        wide = [(side, width) for side in range(height, 0, -self.step)]
        return wide + [(height, side) for side in range(width - self.step, 0, -self.step)]

    def check_canvas(self, canvas: Canvas) -> None:
        if self.fixed_canvas:
            serves, rule = canvas == self.imgsz, "only"
        else:
            serves = all(0 < s <= most and s % self.step == 0 for s, most in zip(canvas, self.imgsz, strict=True))
            rule = f"multiples of {self.step} up to"
        if not serves:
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
