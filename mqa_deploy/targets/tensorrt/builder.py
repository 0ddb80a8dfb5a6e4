"""Driving TensorRT's builder through Polygraphy: 8.6, 10, 11 or TensorRT-RTX, told apart by their features."""

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import onnx
from polygraphy.backend.tensorrt_rtx import CreateConfigRTX
from polygraphy.backend.trt import CreateConfig, Profile, engine_bytes_from_network, network_from_onnx_bytes
from polygraphy.exception import PolygraphyException

from mqa_deploy.build.options import TensorRTOptions
from mqa_deploy.core.errors import DeployError
from mqa_deploy.core.extras import install_command
from mqa_deploy.core.files import write_files
from mqa_deploy.core.manifest import INPUT
from mqa_deploy.core.onnx_files import opset_of
from mqa_deploy.core.progress import Progress
from mqa_deploy.runtime.backends.cuda.driver import Gpu, find_gpu
from mqa_deploy.targets.tensorrt.builder_failures import Refusal, explain_refusal
from mqa_deploy.targets.tensorrt.engine_file import ShapeRange
from mqa_deploy.targets.tensorrt.kernels import Kernel, from_build_log, from_inspector
from mqa_deploy.targets.tensorrt.library import NATIVE, RTX, Library, find_library, import_problem
from mqa_deploy.targets.tensorrt.polygraphy_setup import polygraphy_for
from mqa_deploy.targets.tensorrt.run import LoadedPlan

TURING = 75


class BuiltPlan(NamedTuple):
    data: bytes
    kernels: list[list[Kernel]]
    """For each profile."""
    notes: list[str]


@dataclass(frozen=True)
class _Job:
    model: onnx.ModelProto
    ranges: Sequence[ShapeRange]
    precision: str
    fp32_nodes: Collection[str]
    is_weakly_typed: bool
    """Whether the builder takes the graph's types as hints only."""
    for_cuda_graphs: bool = True


class Builder:
    """Chooses the library and the GPU, and refuses at once what they cannot do."""

    def __init__(self, options: TensorRTOptions) -> None:
        self.options = options
        self.gpu, why_no_gpu = find_gpu()
        self.library = _choose_library(options.sm, why_no_gpu)
        self._trt = self.library.trt
        self.sm = options.sm
        """The one compute capability that TensorRT-RTX builds for, or None for its default."""
        if self.library.name == RTX:
            if self.sm is None and self.gpu and self.gpu.sm <= TURING:
                self.sm = self.gpu.sm  # the default engine runs from SM 80 on
            self._check_rtx_options()
        elif not hasattr(self._trt.IBuilderConfig, "builder_optimization_level"):
            raise DeployError(f"Found {self.library.title}; 8.6 or later is needed, which on a Jetson means JetPack 6.")

    @property
    def can_run(self) -> bool:
        return self.gpu is not None and self.sm in (None, self.gpu.sm)

    @property
    def gpu_description(self) -> str:
        if self.options.sm is not None:
            return f"SM {self.options.sm}"
        return f"{self.gpu.name} (SM {self.gpu.sm})" if self.gpu else "any RTX GPU from SM 80 on"

    def check_precision_is_offered(self, precision: str) -> None:
        if self.sm == TURING and precision == "fp32":
            raise DeployError(f"{self.library.title} has no fp32 MatMul for SM 75. Build with --fp16.")
        if self.options.dla is not None and precision != "fp16":
            raise DeployError(
                f"Got --dla with {precision}; expected --fp16. A DLA computes nothing in fp32, and takes no INT8 graph "
                "of this kind (Q/DQ). Use --fp16, or leave out --dla."
            )

    def build(
        self,
        model: onnx.ModelProto,
        ranges: Sequence[ShapeRange],
        precision: str,
        fp32_nodes: Collection[str],
        progress: Progress,
    ) -> BuiltPlan:
        has_strong_typing = hasattr(self._trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED")
        if not has_strong_typing and opset_of(model) > 17:
            raise DeployError(f"The graph has opset {opset_of(model)}; {self.library.title} reads up to 17.")
        # With a DLA, only weak typing is supported wherever it still exists.
        is_weakly_typed = not has_strong_typing or (self.options.dla is not None and self._has_weak_typing)
        job = _Job(model, ranges, precision, fp32_nodes, is_weakly_typed)
        with self.gpu.current() if self.gpu else nullcontext(), polygraphy_for(self.library):
            outcome, notes = self._attempt(job, progress), []
            if isinstance(outcome, Refusal) and (second_try := self._second_try(job)):
                job, note = second_try
                progress("Building the engine another way")
                outcome, notes = self._attempt(job, progress), [note]
            if isinstance(outcome, Refusal):

                def builds(part: onnx.ModelProto) -> bool:
                    return not isinstance(self._attempt(replace(job, model=part), progress), Refusal)

                raise explain_refusal(self.library.title, outcome, model, precision, builds, progress)
            return BuiltPlan(outcome, self._kernels(outcome), notes)

    @property
    def _has_weak_typing(self) -> bool:
        return hasattr(self._trt.BuilderFlag, "FP16")

    def _check_rtx_options(self) -> None:
        title = self.library.title
        offered = sorted(int(name[2:]) for name in dir(self._trt.ComputeCapability) if name.startswith("SM"))
        if self.sm is not None and self.sm not in offered:
            supported = f"{title} builds for {', '.join(map(str, offered))}"
            if self.options.sm is None:
                raise DeployError(f"This GPU is SM {self.sm}; {supported}. Use --target cpu, or an older TensorRT.")
            raise DeployError(
                f"Got --sm {self.sm}; {supported}. "
                "For a Jetson (SM 87) or any other GPU, run build-engine on that device, without --sm."
            )
        if self.options.timing_cache or self.options.dla is not None:
            raise DeployError(f"{title} has no timing cache and no DLA. Leave those options out.")

    def _second_try(self, job: _Job) -> tuple[_Job, str] | None:
        """A less demanding way to build the same graph at the same precision, and what to tell the user."""
        if self.library.name == RTX:
            note = "This graph cannot be replayed as a CUDA graph, so its kernels are launched one by one."
            return replace(job, for_cuda_graphs=False), note
        if self._has_weak_typing and not job.is_weakly_typed:
            note = "The strongly typed build failed, so TensorRT was allowed to choose each kernel's type."
            return replace(job, is_weakly_typed=True), note
        return None

    def _attempt(self, job: _Job, progress: Progress) -> bytes | Refusal:
        self.library.errors.clear()
        self.library.layer_listings.clear()
        try:
            # The parser holds the weights, and so must live until the build is done.
            parsed = network_from_onnx_bytes(job.model.SerializeToString(), strongly_typed=not job.is_weakly_typed)
            builder, network, _ = parsed
            monitor = _monitor(self._trt, progress) if hasattr(self._trt, "IProgressMonitor") else None
            config = self._configure(builder, network, job, monitor)
            timing_cache = self._load_timing_cache(config)
            plan = bytes(engine_bytes_from_network(parsed, config))
        except PolygraphyException as error:
            return Refusal(self.library.take_errors() or [str(error)])
        if self.options.timing_cache and timing_cache is not None:
            write_files({self.options.timing_cache: bytes(config.get_timing_cache().serialize())})
        return plan

    def _configure(self, builder: Any, network: Any, job: _Job, monitor: Any) -> Any:
        trt, options = self._trt, self.options
        common = {
            "profiles": [Profile().add(INPUT, *shapes) for shapes in job.ranges] or None,
            "profiling_verbosity": trt.ProfilingVerbosity.DETAILED,
            "progress_monitor": monitor,
        }
        if options.workspace_mib is not None:
            common["memory_pool_limits"] = {trt.MemoryPoolType.WORKSPACE: options.workspace_mib << 20}
        if self.library.name == RTX:
            config = CreateConfigRTX(compute_capabilities=self.sm and [divmod(self.sm, 10)], **common)(builder, network)
            if job.for_cuda_graphs:
                config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
            return config
        uses_dla = options.dla is not None
        if options.dla is not None and not 0 <= options.dla < builder.num_DLA_cores:
            raise DeployError(f"Got --dla {options.dla}; this device has {builder.num_DLA_cores} DLA cores.")
        asks_for_precision = job.is_weakly_typed and job.precision != "fp32"
        has_pins = asks_for_precision and self._pin_to_fp32(network, job.fp32_nodes)
        config = CreateConfig(
            fp16=asks_for_precision,
            int8=asks_for_precision and job.precision == "int8",
            tf32=job.precision != "fp32",
            precision_constraints="obey" if has_pins and not uses_dla else None,  # a DLA build gets "prefer"
            use_dla=uses_dla,
            allow_gpu_fallback=uses_dla,
            **common,
        )(builder, network)
        if uses_dla:
            config.DLA_core = options.dla
        if not hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED"):
            # 8.6 otherwise allows one context for each profile. Polygraphy's option would switch other features off.
            config.set_preview_feature(trt.PreviewFeature.PROFILE_SHARING_0806, True)
        return config

    def _pin_to_fp32(self, network: Any, node_names: Collection[str]) -> bool:
        """Results are pinned too, since they may be what overflows. Returns whether any layer was found."""
        float32, has_pins = self._trt.float32, False
        for layer in (layer for layer in network if layer.name in node_names):
            for index in range(layer.num_outputs):
                if layer.get_output(index).dtype == float32:
                    layer.precision, has_pins = float32, True
                    layer.set_output_type(index, float32)
        return has_pins

    def _load_timing_cache(self, config: Any) -> Any:
        """Not left to Polygraphy, which would take any unreadable file for an empty cache and overwrite it."""
        path = self.options.timing_cache
        if path is None:
            return None
        cache = config.create_timing_cache(path.read_bytes() if path.is_file() else b"")
        if cache is None or not config.set_timing_cache(cache, False):
            raise DeployError(
                f"{path} is not a timing cache of {self.library.title} on this GPU. Give --timing-cache a new name."
            )
        return cache

    def _kernels(self, plan: bytes) -> list[list[Kernel]]:
        if self.library.name == RTX:  # it cannot open a plan without a GPU, but lists the kernels as it builds
            return from_build_log("".join(self.library.layer_listings))
        assert isinstance(self.gpu, Gpu)
        loaded = LoadedPlan(self.library, self.gpu, plan, self.options.dla)
        as_json = self._trt.LayerInformationFormat.JSON
        return from_inspector(loaded.engine.create_engine_inspector().get_engine_information(as_json))


def _choose_library(sm: int | None, why_no_gpu: str | None) -> Library:
    wants_native = sm is None and why_no_gpu is None
    if library := (find_library(NATIVE) if wants_native else None) or find_library(RTX):
        return library
    for name in (NATIVE, RTX) if wants_native else (RTX,):
        if problem := import_problem(name):
            raise DeployError(f"Found {problem}. Install it again; on a Jetson, run: sudo apt install nvidia-jetpack")
    if sm is not None:
        need = "--sm needs TensorRT-RTX"
    else:
        need = "Found no TensorRT" if wants_native else f"Found no usable NVIDIA GPU ({why_no_gpu})"
    raise DeployError(
        f"{need}. On a Jetson, use JetPack's TensorRT (python3 -m venv --system-site-packages); on a PC with a GPU, "
        f"run {install_command('tensorrt')}; to build with no GPU, run {install_command('tensorrt-rtx')}. "
        "For an engine that runs anywhere, use --target cpu, without --fp16."
    )


def _monitor(trt: Any, progress: Progress) -> Any:
    class Monitor(trt.IProgressMonitor):
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.steps: dict[str, int] = {}

        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            self.steps[phase] = steps

        def step_complete(self, phase: str, step: int) -> bool:
            progress(f"Building the engine: {phase}, {step + 1} of {self.steps.get(phase, '?')}")
            return True

        def phase_finish(self, phase: str) -> None:
            self.steps.pop(phase, None)

    return Monitor()
