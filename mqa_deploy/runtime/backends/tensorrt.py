"""Runs a TensorRT plan."""

from collections.abc import Callable
from functools import partial
from typing import Any

from mqa_deploy.errors import DeployError
from mqa_deploy.runtime.artefacts import TensorRTEngine
from mqa_deploy.runtime.backends.base import Placing
from mqa_deploy.runtime.backends.cuda import CudaBackend, Profile
from mqa_deploy.runtime.cuda.driver import Gpu, Stream
from mqa_deploy.runtime.cuda.runner import Shape
from mqa_deploy.runtime.manifest import BOXES, INPUT, LOGITS
from mqa_deploy.runtime.tensorrt_library import NATIVE, TITLES, Library, find_library


class TensorRTNetwork:
    """One execution context, tied to one optimisation profile."""

    def __init__(self, library: Library, runtime: Any, engine: Any, profile: int) -> None:
        self._context = engine.create_execution_context()
        self._library, self._parents = library, (engine, runtime)  # which must outlive the context
        self._profile: int | None = profile
        self._check(self._context is not None, "create an execution context")

    def bind(self, shape: Shape, images: int, boxes: int, logits: int, stream: Stream) -> None:
        context = self._context
        if self._profile:
            self._check(context.set_optimization_profile_async(self._profile, int(stream.handle)), "select a profile")
            stream.wait()
            self._profile = None
        self._check(context.set_input_shape(INPUT, shape), f"take the input shape {shape}")
        for name, address in ((INPUT, images), (BOXES, boxes), (LOGITS, logits)):
            self._check(context.set_tensor_address(name, address), f"bind {name}")

    def enqueue(self, stream: Stream) -> None:
        self._check(self._context.execute_async_v3(int(stream.handle)), "run the engine")

    def report_layers(self, report: Callable[[str, float], None]) -> None:
        trt = self._library.trt

        class Profiler(trt.IProfiler):  # type: ignore[name-defined]
            def report_layer_time(self, name: str, ms: float) -> None:
                report(name, ms)

        self._context.profiler = self._profiler = Profiler()

    def _check(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise DeployError(f"{self._library.title} could not {action}: {self._library.last_errors()}")


def open_tensorrt(stored: TensorRTEngine, placing: Placing, name: str, fast: bool = True) -> CudaBackend:
    manifest, build = stored.manifest, stored.manifest.build
    if placing.device == "cpu":
        raise DeployError(f"{name} cannot run on the CPU. Build one that can: mqa-deploy build-engine --target cpu")
    module = build.get("module") if build.get("module") in TITLES else NATIVE
    library = find_library(str(module))

    def unusable(here: str, advice: str = "") -> DeployError:
        rebuild = f"mqa-deploy build-engine {build.get('onnx', 'MODEL.onnx')} {advice or '--' + manifest.precision}"
        return DeployError(
            f"{name} was built with {build.get('library')} for {build.get('gpu')}; this machine has {here}. "
            f"An engine runs only on the library and GPU it was built for. Build one here: {rebuild}"
        )

    try:
        gpu = Gpu(placing.gpu or 0)
    except DeployError as error:
        raise unusable(f"no usable GPU ({error})", "--target cpu") from error
    if library is None:
        others = [found.title for other in TITLES if (found := find_library(other))]
        raise unusable(f"{others[0] if others else 'no TensorRT'} and {gpu.name} (SM {gpu.sm})")
    with gpu.current():
        runtime = library.trt.Runtime(library.logger)
        if build.get("dla") is not None:
            runtime.DLA_core = build["dla"]
        engine = runtime.deserialize_cuda_engine(stored.plan)
    if engine is None:
        raise unusable(f"{library.title} and {gpu.name} (SM {gpu.sm}), which refused it ({library.last_errors()})")
    profiles = [
        Profile(tuple(smallest), tuple(largest), partial(TensorRTNetwork, library, runtime, engine, index))
        for index, (smallest, _, largest) in enumerate(build["profiles"])
    ]
    # Work on the DLA cannot be captured in a CUDA graph.
    fast &= build.get("dla") is None
    return CudaBackend(manifest, gpu, profiles, f"{library.title} on {gpu.name}, {manifest.precision}", fast)
