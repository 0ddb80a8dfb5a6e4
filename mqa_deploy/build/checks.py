"""Comparing an engine, or the graph that it is built from, with the FP32 ONNX."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx

from mqa_deploy.build.bias import BiasCheck
from mqa_deploy.checking.probes import extreme_images, probe_images
from mqa_deploy.checking.tensors import GraphRun, rms_error
from mqa_deploy.checking.timing import medians
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.manifest import INPUT, Manifest, canvas_text
from mqa_deploy.runtime import Detector
from mqa_deploy.runtime.backends import Backend
from mqa_deploy.runtime.letterbox import plan_letterbox
from mqa_deploy.runtime.tasks.base import Tensors

# Root-mean-square error over the outputs' spread. Sound engines measure a third of these or less.
# "int8" compares an engine with its own Q/DQ graph, where one flipped rounding spreads like quantisation noise.
ALLOWED_ERROR = {"fp32": 1e-3, "fp16": 0.03, "bf16": 0.15, "int8": 0.35}


def probe_feeds(manifest: Manifest) -> list[Tensors]:
    """Full, wide and tall canvases, and a full batch."""
    canvases = list(dict.fromkeys(plan_letterbox(size, manifest).canvas for size in (manifest.imgsz, (9, 16), (4, 3))))
    shapes = [manifest.input_shape(canvas) for canvas in canvases]
    if manifest.max_batch > 1:
        shapes.append(manifest.input_shape(plan_letterbox((1, 4), manifest).canvas, manifest.max_batch))
    return [{INPUT: probe_images(shape)} for shape in shapes]


def range_feeds(manifest: Manifest) -> list[Tensors]:
    """Other images than `probe_feeds`, so that the check does not see what the ranges were fitted to."""
    shape = manifest.input_shape(manifest.imgsz)
    return [{INPUT: images} for images in (probe_images(shape, 1), probe_images(shape, 2), *extreme_images(shape))]


def outputs_of(model: onnx.ModelProto) -> Callable[[np.ndarray], Tensors]:
    run = GraphRun(model)

    return lambda images: run({INPUT: images})


def require_match(
    infer: Callable[[np.ndarray], Tensors],
    reference: onnx.ModelProto,
    manifest: Manifest,
    precision: str,
    what: str,
    advice: str | None = None,
) -> float:
    """The largest root-mean-square error. Raises if it, or the bias of any one output, is past its limit."""
    if advice is None:
        advice = "Please report the model." if precision == "fp32" else "Build with --fp32 instead."
    worst, finding = mismatch(infer, reference, manifest, precision)
    if finding:
        raise DeployError(f"{what} does not match the ONNX: {finding}. No engine was written. {advice}".strip())
    return worst


def mismatch(
    infer: Callable[[np.ndarray], Tensors], reference: onnx.ModelProto, manifest: Manifest, precision: str
) -> tuple[float, str | None]:
    """The largest root-mean-square error on the probe images, and what is wrong, if anything is."""
    run_reference, biases, worst = outputs_of(reference), BiasCheck(manifest), 0.0
    for images in (feed[INPUT] for feed in probe_feeds(manifest)):
        found, expected = infer(images), run_reference(images)
        worst = max(worst, *(rms_error(found[name], expected[name]) for name in expected))
        if worst > ALLOWED_ERROR[precision]:
            finding = "are not finite" if np.isinf(worst) else f"are off by {worst:.1%}"
            limit = f"limit for {precision}: {ALLOWED_ERROR[precision]:.1%}"
            return worst, f"at {canvas_text(images.shape[1:3])} its outputs {finding} ({limit})"
        biases.add(found, expected, images.shape[1:3])
    bias = biases.worst(precision)
    if abs(bias.size) > bias.limit:
        return worst, f"{bias.what} is off by {bias.size:+.3f} on average (limit for {precision}: {bias.limit:.3f})"
    return worst, None


def latencies(backends: dict[str, Backend]) -> dict[str, float]:
    """Median milliseconds from a 1280x720 frame to boxes. Closes the backends."""
    frame = probe_images((1, 720, 1280, 3))[0]
    detectors = {name: Detector(backend) for name, backend in backends.items()}
    try:
        return medians({name: partial(detect, frame) for name, detect in detectors.items()}, rounds=3, calls=5)
    finally:
        for detector in detectors.values():
            detector.close()
