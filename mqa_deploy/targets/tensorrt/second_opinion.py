"""When an engine fails its check, NVIDIA's own runner tells whether the engine or our CUDA layer is at fault."""

import numpy as np
import onnx
from polygraphy.backend.trt import TrtRunner

from mqa_deploy.build.checks import mismatch, probe_feeds
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.isolated import call_isolated
from mqa_deploy.core.manifest import INPUT
from mqa_deploy.runtime.backends.cuda.backend import is_within
from mqa_deploy.runtime.tasks.base import Tensors
from mqa_deploy.targets.tensorrt.engine_file import TensorRTEngine
from mqa_deploy.targets.tensorrt.library import RTX
from mqa_deploy.targets.tensorrt.polygraphy_setup import polygraphy_for, show_polygraphy_the_cuda_runtime
from mqa_deploy.targets.tensorrt.run import load_plan

TIMEOUT_SECONDS = 600


def second_opinion(engine: TensorRTEngine, reference: onnx.ModelProto) -> str:
    """Who is at fault, and what to do."""
    precision = engine.manifest.precision
    batches = [feed[INPUT] for feed in probe_feeds(engine.manifest)]
    report = "report it with the output of: mqa-deploy doctor --test"
    try:
        # In a process of its own, since the failure may have left this one's CUDA context unusable.
        found = call_isolated(_run_with_polygraphy, engine, batches, timeout=TIMEOUT_SECONDS)
    except DeployError as error:
        return f"Polygraphy could not run the engine, so the cause is not known. Please {report}\n{error}"
    outputs = {images.shape: result for images, result in zip(batches, found, strict=True)}
    if mismatch(lambda images: outputs[images.shape], reference, engine.manifest, precision)[1] is None:
        return (
            "Run by Polygraphy, the same engine matches, so the fault is in mqa-deploy's CUDA layer. "
            f"Use the .onnx or --target cpu for now, and please {report}"
        )
    other = {"int8": "--fp16", "fp16": "--fp32", "fp32": "--no-optimize"}[precision]
    return (
        "Run by Polygraphy, it is wrong too, so the fault is in the engine that TensorRT built. "
        f"Build with {other}, or with another version of TensorRT."
    )


def _run_with_polygraphy(engine: TensorRTEngine, batches: list[np.ndarray]) -> list[Tensors]:
    show_polygraphy_the_cuda_runtime()
    plan, ranges, results = load_plan(engine, 0, "The engine"), engine.record.profiles, []
    memory = "profile" if plan.library.name == RTX else None  # our TensorRT-RTX plans take theirs from the caller
    with plan.gpu.current(), polygraphy_for(plan.library):
        for images in batches:
            profile = next(i for i, (low, _, high) in enumerate(ranges) if is_within(images.shape, low, high))
            with TrtRunner(plan.engine, optimization_profile=profile, allocation_strategy=memory) as runner:
                outputs = runner.infer({INPUT: images}, check_inputs=False)
                results.append({name: output.copy() for name, output in outputs.items()})
    return results
