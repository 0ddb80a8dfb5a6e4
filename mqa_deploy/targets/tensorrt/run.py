"""Runs a TensorRT plan."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from mqa_deploy.core.errors import DeployError, DeviceError
from mqa_deploy.core.files import sha256
from mqa_deploy.core.manifest import INPUT, Shape
from mqa_deploy.runtime.backends import disk_cache
from mqa_deploy.runtime.backends.base import DeviceOptions
from mqa_deploy.runtime.backends.cuda.backend import CudaBackend, ShapeProfile
from mqa_deploy.runtime.backends.cuda.driver import DeviceMemory, Gpu, Stream
from mqa_deploy.targets.tensorrt.engine_file import TensorRTEngine
from mqa_deploy.targets.tensorrt.library import NATIVE, RTX, TITLES, Library, find_library, import_problem


class LoadedPlan:
    """A plan on a GPU. Make it, and use it, with that GPU's context current."""

    def __init__(self, library: Library, gpu: Gpu, plan: bytes, dla: int | None = None) -> None:
        runtime = library.trt.Runtime(library.logger)
        library.check(runtime is not None, "start")
        if dla is not None:
            runtime.DLA_core = dla
        # Attributes are released in this order, and the engine must go before the runtime.
        self.engine, self._runtime = runtime.deserialize_cuda_engine(plan), runtime
        library.check(self.engine is not None, "load the plan")
        self.library, self.gpu, self.uses_dla = library, gpu, dla is not None


class TensorRTNetwork:
    """One execution context, tied to one optimisation profile."""

    def __init__(self, plan: LoadedPlan, profile: int, context: Any = None) -> None:
        self._context = context or plan.engine.create_execution_context()
        self._plan, self._library = plan, plan.library  # the plan must outlive the context
        self._profile, self._has_profile = profile, False
        self._library.check(self._context is not None, "create an execution context")

    def bind(self, shape: Shape, addresses: Mapping[str, int], stream: Stream) -> None:
        context, check = self._context, self._library.check
        if not self._has_profile:  # even for profile 0: in TensorRT 8.6, only an engine's first context starts with it
            check(context.set_optimization_profile_async(self._profile, int(stream.handle)), "select a profile")
            stream.wait()
            self._has_profile = True
        check(context.set_input_shape(INPUT, shape), f"take the input shape {shape}")
        for name, address in addresses.items():
            check(context.set_tensor_address(name, address), f"bind {name}")

    def enqueue(self, stream: Stream) -> None:
        self._library.check(self._context.execute_async_v3(int(stream.handle)), "run the engine")

    def can_be_captured(self, stream: Stream) -> bool:
        return not self._plan.uses_dla

    def report_layers(self, report: Callable[[str, float], None]) -> None:
        trt = self._library.trt

        class Profiler(trt.IProfiler):  # type: ignore[name-defined]
            def report_layer_time(self, name: str, ms: float) -> None:
                report(name, ms)

        self._context.profiler = self._profiler = Profiler()


class RtxCompiler:
    """TensorRT-RTX compiles a plan's kernels on the user's machine. This sets how, and keeps them on disk."""

    def __init__(self, plan: LoadedPlan, identity: str) -> None:
        trt = plan.library.trt
        self.config = plan.engine.create_runtime_config()
        plan.library.check(self.config is not None, "create a runtime configuration")
        # By default it starts on slow kernels and swaps in better ones later, which a CUDA graph would never see.
        self.config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        # Our plans are built with REQUIRE_USER_ALLOCATION, and open with no other strategy.
        self.config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        self._cache, self._key = self.config.create_runtime_cache(), sha256(identity.encode())
        self._stored = disk_cache.fetch(self._key)
        if self._stored and not self._cache.deserialize(self._stored):
            plan.library.errors.clear()  # one from another driver, for example: it is compiled afresh
        self.config.set_runtime_cache(self._cache)
        self._plan = plan  # last, so that it outlives the configuration

    def store(self) -> None:
        serialized = self._cache.serialize()
        if serialized is not None and (compiled := bytes(serialized)) != self._stored:
            disk_cache.store(self._key, compiled)
            self._stored = compiled


class RtxNetwork(TensorRTNetwork):
    """A TensorRT-RTX context, which can be captured only if its working memory is ours."""

    def __init__(self, plan: LoadedPlan, profile: int, compiler: RtxCompiler) -> None:
        context = plan.engine.create_execution_context(compiler.config)
        plan.library.check(context is not None, "create an execution context")
        super().__init__(plan, profile, context)
        self._compiler = compiler
        self._memory_size = max(plan.engine.device_memory_size_v2, 1)
        self._memory = DeviceMemory(plan.gpu, self._memory_size)
        self._compiled_shapes: set[Shape] = set()

    def bind(self, shape: Shape, addresses: Mapping[str, int], stream: Stream) -> None:
        super().bind(shape, addresses, stream)
        self._context.set_device_memory(self._memory.address, self._memory_size)
        self._shape = shape

    def enqueue(self, stream: Stream) -> None:
        super().enqueue(stream)
        if self._shape not in self._compiled_shapes:
            self._compiled_shapes.add(self._shape)
            self._compiler.store()

    def can_be_captured(self, stream: Stream) -> bool:
        return bool(self._context.is_stream_capturable(int(stream.handle)))


def open_backend(path: Path, device_options: DeviceOptions, fast: bool = True) -> CudaBackend:
    return open_tensorrt(TensorRTEngine.load(path), device_options, path.name, fast)


def open_tensorrt(stored: TensorRTEngine, device_options: DeviceOptions, name: str, fast: bool = True) -> CudaBackend:
    if device_options.device == "cpu":
        raise DeployError(f"{name} cannot run on the CPU. Build one that can: mqa-deploy build-engine --target cpu")
    plan = load_plan(stored, device_options.gpu or 0, name)
    library, gpu = plan.library, plan.gpu
    open_network: Callable[[int], TensorRTNetwork] = partial(TensorRTNetwork, plan)
    if library.name == RTX:
        with gpu.current():
            compiler = RtxCompiler(plan, f"{sha256(stored.plan)} {library.title} {gpu.name}")
        open_network = partial(RtxNetwork, plan, compiler=compiler)
    profiles = [
        ShapeProfile(smallest, largest, partial(open_network, index))
        for index, (smallest, _, largest) in enumerate(stored.record.profiles)
    ]
    device = f"{gpu.name} and its DLA" if plan.uses_dla else gpu.name
    description = f"{library.title} on {device}, {stored.manifest.precision}"
    return CudaBackend(stored.manifest, gpu, profiles, description, fast)


def load_plan(stored: TensorRTEngine, gpu_index: int, name: str) -> LoadedPlan:
    """Or an error that says what the engine was built with, what is here, and how to build it again."""
    build, record = stored.manifest.build, stored.record
    module = RTX if record.module == RTX else NATIVE

    def unusable(here: str, options: str = f"--{stored.manifest.precision}") -> DeployError:
        return DeployError(
            f"{name} was built with {build.library} for {record.gpu}; this machine has {here}. "
            "An engine runs only on the library and GPU it was built for. "
            f"Build one here: mqa-deploy build-engine {build.onnx or 'MODEL.onnx'} {options}"
        )

    try:
        gpu = Gpu(gpu_index)
    except DeployError as error:
        raise unusable(f"no usable GPU ({error})", "--target cpu") from error
    library = find_library(module)
    if library is None:
        others = [found.title for other in TITLES if (found := find_library(other))]
        installed = import_problem(module) or (others[0] if others else "no TensorRT")
        raise unusable(f"{installed} and {gpu.name} (SM {gpu.sm})")
    try:
        with gpu.current():
            return LoadedPlan(library, gpu, stored.plan, record.dla)
    except DeviceError as error:
        raise unusable(f"{library.title} and {gpu.name} (SM {gpu.sm}), which refused it ({error})") from error
