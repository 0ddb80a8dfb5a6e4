"""What a user can choose about a TensorRT engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.manifest import Canvas


@dataclass(frozen=True)
class TensorRTOptions:
    sm: int | None = None
    """Build ahead of time for this compute capability, with TensorRT-RTX."""
    profiles: Sequence[Canvas] = ()
    """Canvases that get a profile of their own. By default that of a 16:9 frame."""
    workspace_mib: int | None = None
    timing_cache: Path | None = None
    dla: int | None = None


def refuse_tensorrt_options(options: TensorRTOptions) -> None:
    """The `check_options` of every other target."""
    if options != TensorRTOptions():
        raise DeployError("--sm, --profile, --workspace, --timing-cache and --dla are for TensorRT only.")
