"""What a build did and what it proved."""

from dataclasses import dataclass, field
from pathlib import Path

from mqa_deploy.core.manifest import Manifest
from mqa_deploy.targets.tensorrt.kernels import Kernel


@dataclass
class Built:
    path: Path
    manifest: Manifest
    was_run: bool = False
    """Whether the engine itself ran here, rather than only the graph that it was built from."""
    error: float | None = None
    """Root-mean-square difference from the ONNX, over the outputs' spread. None for INT8, which the gate judges."""
    kernels: list[list[Kernel]] = field(default_factory=list)
    """For each TensorRT profile."""
    latency_ms: dict[str, float] = field(default_factory=dict)
    """Frame to boxes, by precision."""
    notes: list[str] = field(default_factory=list)
