"""What a build did and what it proved."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mqa_deploy.core.manifest import Manifest


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass
class Built:
    path: Path
    manifest: Manifest
    was_run: bool = False
    """Whether the engine itself ran here, rather than only the graph that it was built from."""
    error: float | None = None
    """Root-mean-square difference from the ONNX, over the outputs' spread. None for INT8, which the gate judges."""
    latency_ms: dict[str, float] = field(default_factory=dict)
    """Frame to boxes, by precision."""
    details: list[str | Table] = field(default_factory=list)
    """What the target has to say about the engine, for people."""

    def summary(self) -> str:
        return f"{self.manifest.precision} with {self.manifest.build.library}"
