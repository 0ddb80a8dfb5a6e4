"""What a user can choose about a TensorRT engine, and the optimisation profiles that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.manifest import Canvas, Manifest
from mqa_deploy.runtime.letterbox import plan_letterbox

ShapeRange = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]


@dataclass(frozen=True)
class TensorRTOptions:
    sm: int | None = None
    """Build ahead of time for this compute capability, with TensorRT-RTX."""
    profiles: Sequence[Canvas] = ()
    """Canvases that get a profile of their own. By default that of a 16:9 frame."""
    workspace_mib: int | None = None
    timing_cache: Path | None = None
    dla: int | None = None


def shape_ranges(manifest: Manifest, options: TensorRTOptions) -> list[ShapeRange]:
    """(min, opt, max) for each profile. A fixed canvas runs fewer kernels; the last profile serves all the rest."""
    if options.dla is not None and (not manifest.fixed_canvas or manifest.max_batch > 1):
        raise DeployError("A DLA needs fixed shapes. Export with --imgsz HxW and a batch of 1.")
    tuned = list(dict.fromkeys(options.profiles or [plan_letterbox((9, 16), manifest).canvas]))
    for canvas in tuned:
        manifest.check_canvas(canvas)
    bounds = [(canvas, canvas) for canvas in tuned]
    if not manifest.fixed_canvas:
        bounds.append((manifest.valid_shapes.smallest, manifest.valid_shapes.largest))
    shape, most = manifest.input_shape, manifest.max_batch
    return [(shape(low), shape(high, most), shape(high, most)) for low, high in bounds]
