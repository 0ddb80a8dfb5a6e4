"""The optimisation profiles of an engine: the ranges of input shapes that it is tuned for."""

from mqa_deploy.build.options import TensorRTOptions
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.manifest import Manifest
from mqa_deploy.runtime.letterbox import plan_letterbox
from mqa_deploy.targets.tensorrt.engine_file import ShapeRange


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
