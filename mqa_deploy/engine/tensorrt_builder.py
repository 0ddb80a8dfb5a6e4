"""Driving TensorRT's builder: 8.6, 10, 11 or TensorRT-RTX, told apart by their features."""

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from mqa_deploy.engine.kernels import Kernel, from_build_log, from_inspector
from mqa_deploy.errors import DeployError, brief
from mqa_deploy.extras import install_command
from mqa_deploy.files import write_files
from mqa_deploy.onnx_files import opset_of
from mqa_deploy.progress import Progress
from mqa_deploy.runtime.cuda.driver import Gpu, gpu_count
from mqa_deploy.runtime.letterbox import place
from mqa_deploy.runtime.manifest import INPUT, Canvas, Manifest
from mqa_deploy.runtime.tensorrt_library import NATIVE, RTX, Library, find_library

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


class Builder:
    """Chooses the library and the GPU, and refuses at once what they cannot do."""

    def __init__(self, options: TensorRTOptions) -> None:
        self.options = options
        self.gpu = Gpu() if gpu_count() else None
        self.library = _choose_library(options.sm, self.gpu is not None)
        trt = self.trt = self.library.trt
        # With a DLA, only weak typing is supported wherever it still exists.
        self.is_weakly_typed = not hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED") or (
            options.dla is not None and hasattr(trt.BuilderFlag, "FP16")
        )
        if self.library.name == RTX:
            offered = sorted(int(name[2:]) for name in dir(trt.ComputeCapability) if name.startswith("SM"))
            if options.sm is not None and options.sm not in offered:
                raise DeployError(
                    f"Got --sm {options.sm}; {self.library.title} builds for {', '.join(map(str, offered))}. "
                    "For a Jetson (SM 87) or any other GPU, run build-engine on that device, without --sm."
                )
            if options.timing_cache or options.dla is not None:
                raise DeployError(f"{self.library.title} has no timing cache and no DLA. Leave those options out.")
        elif not hasattr(trt.IBuilderConfig, "builder_optimization_level"):
            raise DeployError(f"Found {self.library.title}; 8.6 or later is needed, which on a Jetson means JetPack 6.")

    @property
    def can_run(self) -> bool:
        return self.gpu is not None and self.options.sm in (None, self.gpu.sm)

    @property
    def gpu_description(self) -> str:
        if self.options.sm is not None:
            return f"SM {self.options.sm}"
        return f"{self.gpu.name} (SM {self.gpu.sm})" if self.gpu else "any RTX GPU from SM 80 on"

    def shape_ranges(self, manifest: Manifest) -> list[ShapeRange]:
        """(min, opt, max) for each profile. A fixed canvas runs fewer kernels; the last profile serves all the rest."""
        if self.options.dla is not None and (not manifest.fixed_canvas or manifest.max_batch > 1):
            raise DeployError("A DLA needs fixed shapes. Export with --imgsz HxW and a batch of 1.")
        tuned = list(dict.fromkeys(self.options.profiles or [place((9, 16), manifest).canvas]))
        for canvas in tuned:
            manifest.check_canvas(canvas)
        bounds = [(canvas, canvas) for canvas in tuned]
        if not manifest.fixed_canvas:
            bounds.append(((manifest.step, manifest.step), manifest.imgsz))
        shape, most = manifest.input_shape, manifest.max_batch
        return [(shape(low), shape(high, most), shape(high, most)) for low, high in bounds]

    def build(
        self,
        model: onnx.ModelProto,
        ranges: list[ShapeRange],
        precision: str,
        fp32_nodes: Collection[str],
        progress: Progress,
    ) -> tuple[bytes, list[list[Kernel]]]:
        """The plan, and its kernels for each profile."""
        trt, library = self.trt, self.library
        library.errors.clear()
        library.layer_listings.clear()
        with self.gpu.current() if self.gpu else nullcontext():
            builder = trt.Builder(library.logger)
            network = self._parse(builder, model)
            config = self._configure(builder, ranges)
            if self.is_weakly_typed and precision != "fp32":
                self._ask_for_precision(config, network, precision, fp32_nodes)
            elif precision == "fp32" and library.name == NATIVE:
                config.clear_flag(trt.BuilderFlag.TF32)
            if hasattr(trt, "IProgressMonitor"):
                config.progress_monitor = monitor = _monitor(trt, progress)  # noqa: F841 (must outlive the build)
            built = builder.build_serialized_network(network, config)
            if built is None:
                raise DeployError(f"{library.title} could not build the engine: {library.last_errors()}")
            plan = bytes(built)
            if self.options.timing_cache:
                write_files({self.options.timing_cache: bytes(config.get_timing_cache().serialize())})
            return plan, self._kernels(plan)

    def _parse(self, builder: Any, model: onnx.ModelProto) -> Any:
        flags = self.trt.NetworkDefinitionCreationFlag
        if not hasattr(flags, "STRONGLY_TYPED") and opset_of(model) > 17:
            raise DeployError(f"The graph has opset {opset_of(model)}; {self.library.title} reads up to 17.")
        flag = getattr(flags, "EXPLICIT_BATCH", None) if self.is_weakly_typed else flags.STRONGLY_TYPED
        network = builder.create_network(0 if flag is None else 1 << int(flag))
        parser = self.trt.OnnxParser(network, self.library.logger)
        if not parser.parse(model.SerializeToString()):
            errors = "; ".join(brief(parser.get_error(index)) for index in range(min(parser.num_errors, 3)))
            raise DeployError(f"{self.library.title} could not read the graph: {errors}")
        self._parser = parser  # it holds the weights until the build is done
        return network

    def _configure(self, builder: Any, ranges: list[ShapeRange]) -> Any:
        trt, options = self.trt, self.options
        config = builder.create_builder_config()
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        for shapes in ranges:
            profile = builder.create_optimization_profile()
            profile.set_shape(INPUT, *shapes)
            self._check(config.add_optimization_profile(profile) >= 0, f"the profile {shapes}")
        if (sharing := getattr(trt.PreviewFeature, "PROFILE_SHARING_0806", None)) and self.is_weakly_typed:
            config.set_preview_feature(sharing, True)  # 8.6 otherwise allows one context for each profile
        if options.workspace_mib is not None:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace_mib << 20)
        if options.sm is not None:
            config.num_compute_capabilities = 1
            self._check(config.set_compute_capability(getattr(trt.ComputeCapability, f"SM{options.sm}"), 0), "--sm")
        if path := options.timing_cache:
            self._cache = config.create_timing_cache(path.read_bytes() if path.is_file() else b"")
            self._check(self._cache is not None and config.set_timing_cache(self._cache, False), f"the cache {path}")
        if options.dla is not None:
            if not 0 <= options.dla < builder.num_DLA_cores:
                raise DeployError(f"Got --dla {options.dla}; this device has {builder.num_DLA_cores} DLA cores.")
            config.default_device_type, config.DLA_core = trt.DeviceType.DLA, options.dla
            config.set_flag(trt.BuilderFlag.GPU_FALLBACK)
        return config

    def _ask_for_precision(self, config: Any, network: Any, precision: str, fp32_nodes: Collection[str]) -> None:
        """A weakly typed builder treats the graph's types as hints."""
        trt = self.trt
        config.set_flag(trt.BuilderFlag.FP16)
        if precision == "int8":
            config.set_flag(trt.BuilderFlag.INT8)
        layers = (network.get_layer(index) for index in range(network.num_layers))
        for layer in (layer for layer in layers if layer.name in fp32_nodes):
            outputs = [index for index in range(layer.num_outputs) if layer.get_output(index).dtype == trt.float32]
            for index in outputs:
                layer.precision = trt.float32
                layer.set_output_type(index, trt.float32)
                config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)

    def _kernels(self, plan: bytes) -> list[list[Kernel]]:
        if self.library.name == RTX:  # it cannot open a plan without a GPU, but lists the kernels as it builds
            return from_build_log("".join(self.library.layer_listings))
        runtime = self.trt.Runtime(self.library.logger)
        if self.options.dla is not None:
            runtime.DLA_core = self.options.dla
        engine = runtime.deserialize_cuda_engine(plan)
        self._check(engine is not None, "the plan that it had just built")
        return from_inspector(
            engine.create_engine_inspector().get_engine_information(self.trt.LayerInformationFormat.JSON)
        )

    def _check(self, accepted: bool, what: str) -> None:
        if not accepted:
            raise DeployError(f"{self.library.title} refused {what}: {self.library.last_errors()}")


def _choose_library(sm: int | None, has_gpu: bool) -> Library:
    native = find_library(NATIVE) if sm is None and has_gpu else None
    if library := native or find_library(RTX):
        return library
    need = "--sm needs TensorRT-RTX" if sm is not None else "Found no TensorRT" if has_gpu else "Found no NVIDIA GPU"
    raise DeployError(
        f"{need}. On a Jetson, use JetPack's TensorRT (python3 -m venv --system-site-packages); on a PC with a GPU, "
        f"run pip install tensorrt; to build with no GPU, run {install_command('tensorrt-rtx')}. "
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
