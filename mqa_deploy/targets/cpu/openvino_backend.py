"""Runs a cpu engine with OpenVINO, compiled for each input shape in use."""

import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import numpy as np

from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.core.extras import require
from mqa_deploy.core.files import sha256
from mqa_deploy.core.manifest import Canvas, Manifest
from mqa_deploy.runtime.backends import disk_cache
from mqa_deploy.runtime.backends.base import Backend, DeviceOptions, LayerTime, Runner
from mqa_deploy.runtime.backends.pools import Pool, RecentCache
from mqa_deploy.runtime.forks import Reopened, before_next_fork, between_forks
from mqa_deploy.runtime.tasks.base import Tensors
from mqa_deploy.targets.cpu.engine_file import MAX_WORKERS, CpuEngine

ov = require("openvino")
OPENVINO_RELEASE = ov.__version__.partition("-")[0]

CACHED_SHAPES = 24

# The first `Tensor.data` in a process gives up the GIL while it holds a C++ lock. A second thread would deadlock it.
_first_view_lock = threading.Lock()


def open_core() -> Any:
    before_next_fork(_end_worker_threads)
    return ov.Core()


def _end_worker_threads() -> None:
    """OpenVINO's workers outlive its models. On request they end with the last Core, if that has compiled something."""
    core, value = ov.Core(), ov.opset13.parameter([1], np.float32)
    core.set_property({"FORCE_TBB_TERMINATE": True})
    core.compile_model(ov.Model(ov.opset13.relu(value), [value]), "CPU")
    del core
    # If the app has a Core of its own, the request still stands, and the child would wait for threads that it lacks.
    ov.Core().set_property({"FORCE_TBB_TERMINATE": False})


def has_bf16(core: Any) -> bool:
    """Whether this CPU computes in bf16. OpenVINO's list of capabilities also has it for CPUs that only convert it."""
    return bool(core.get_property("CPU", "INFERENCE_PRECISION_HINT") == ov.Type.bf16)


@cache
def int8_saturates() -> bool:
    """Whether this CPU's 8-bit products clip at 16 bits, as on x86 without VNNI. Found by trying one."""
    ops, shape = ov.opset13, [1, 64, 4, 4]
    unsigned, signed = np.array([0, 255], np.float32), np.array([-127, 127], np.float32)
    pixels = ops.parameter(shape, np.float32)
    inputs = ops.fake_quantize(pixels, *unsigned, *unsigned, 256)
    weights = ops.fake_quantize(ops.constant(np.full((16, 64, 1, 1), 127, np.float32)), *signed, *signed, 255)
    model = ov.Model(ops.convolution(inputs, weights, [1, 1], [0, 0], [0, 0], [1, 1]), [pixels])
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    result = open_core().compile_model(model, "CPU", settings)(np.full(shape, 255, np.float32))
    return bool(result[0].min() < 0.99 * 64 * 255 * 127)


def read_engine(core: Any, engine: CpuEngine) -> Any:
    try:
        return core.read_model(engine.xml, ov.Tensor(np.frombuffer(engine.weights, np.uint8).copy()))
    except RuntimeError as error:
        raise DeployError(
            f"OpenVINO {ov.__version__} cannot read this engine, built with {engine.manifest.build.library} "
            f"({brief(error)}). Run here: mqa-deploy build-engine --target cpu"
        ) from error


class OpenVinoRunner(Runner):
    def __init__(self, manifest: Manifest, compiled: Any) -> None:
        super().__init__(manifest)
        self.request = compiled.create_infer_request()
        with _first_view_lock:
            self.images = self.request.get_input_tensor().data
            self._results = {output.name: self.request.get_tensor(output.name).data for output in manifest.outputs}

    def infer(self) -> Tensors:
        self.request.infer(share_outputs=True)
        return self._results


class CompiledModels:
    """Everything that keeps OpenVINO's threads alive."""

    def __init__(self, shapes: int) -> None:
        self.pools: RecentCache[Pool[Runner]] = RecentCache(shapes)
        self.core = open_core()


class OpenVinoBackend(Backend):
    @between_forks()
    def __init__(self, engine: CpuEngine, device_options: DeviceOptions, on_trial: bool = False) -> None:
        """An engine `on_trial` meets each shape once, in turn, so what it compiles is not kept."""
        self.manifest = engine.manifest
        self._engine, self._device_options, self._cache_on_disk = engine, device_options, not on_trial
        self._models = Reopened(partial(CompiledModels, 2 if on_trial else CACHED_SHAPES))
        self._float_type: str = engine.record.float_type
        if self._float_type == "bf16" and not has_bf16(self._core):
            warnings.warn("This engine was built for bf16, which this CPU lacks: it will use fp32.", stacklevel=4)
            self._float_type = "f32"
        precision = {"f32": "fp32"}.get(self._float_type, self._float_type)
        if self.manifest.precision == "int8":
            precision = f"int8 and {precision}"
        self.description = f"OpenVINO {OPENVINO_RELEASE} on cpu, {precision}"
        self.workers = min(device_options.cores, MAX_WORKERS)
        self._identity = sha256(engine.xml) + sha256(engine.weights)

    @property
    def _core(self) -> Any:
        return self._models.get().core

    @property
    def best_batch(self) -> int:
        return 1  # a batch outgrows the CPU's caches, and would leave the other streams idle

    @contextmanager
    def runner(self, batch: int, canvas: Canvas, overlapped: bool = False) -> Iterator[Runner]:
        shape, streams = self.manifest.input_shape(canvas, batch), self.workers if overlapped else 1

        def make_pool() -> Pool[Runner]:
            manifest, compiled = self.manifest, self._compiled(shape, streams)
            return Pool(lambda: OpenVinoRunner(manifest, compiled), streams)

        with between_forks(), self._models.get().pools.get((shape, streams), make_pool).borrow() as runner:
            yield runner

    def close(self) -> None:
        self._models.close()

    def layer_times(self, images: np.ndarray, runs: int) -> list[LayerTime]:
        compiled = self._core.compile_model(self._read(images.shape), "CPU", {**self._settings(), "PERF_COUNT": True})
        request = compiled.create_infer_request()
        for _ in range(runs):
            request.infer(images)
        times = (_layer_time(layer.get_rt_info()) for layer in compiled.get_runtime_model().get_ordered_ops())
        return [time for time in times if time]

    def inner_tensors(self, images: np.ndarray) -> dict[str, np.ndarray]:
        model = self._read(images.shape)
        ports = [port for layer in model.get_ordered_ops() for port in layer.outputs() if port.get_names()]
        ports = [port for port in ports if port.get_element_type().is_real() and port.get_node().inputs()]
        probe = ov.Model(ports, model.get_parameters())
        results = self._core.compile_model(probe, "CPU", self._settings())(images).to_tuple()
        return {name: result for port, result in zip(ports, results, strict=True) for name in port.get_names()}

    def _read(self, shape: tuple[int, ...]) -> Any:
        model = read_engine(self._core, self._engine)
        model.reshape(list(shape))
        return model

    def _settings(self, streams: int = 1) -> dict[str, Any]:
        settings = {"INFERENCE_PRECISION_HINT": self._float_type, "NUM_STREAMS": streams, "ENABLE_CPU_PINNING": False}
        if threads := self._device_options.library_threads:
            settings["INFERENCE_NUM_THREADS"] = threads
        return settings

    def _compiled(self, shape: tuple[int, ...], streams: int) -> Any:
        settings = self._settings(streams)
        cpu = [self._core.get_property("CPU", name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
        key = sha256(repr((self._identity, shape, settings, ov.__version__, cpu)).encode())
        if self._cache_on_disk and (blob := disk_cache.fetch(key)):
            with suppress(RuntimeError):  # an entry that this OpenVINO refuses is compiled afresh
                return self._core.import_model(io.BytesIO(blob), "CPU", settings)
        if self._engine.record.weight_bits == 8 and int8_saturates():
            raise DeployError(
                "This INT8 engine was built on a CPU with VNNI. On this one its products would overflow and the boxes "
                "would be wrong. Build one here: mqa-deploy build-engine MODEL.onnx --target cpu --int8 --data IMAGES"
            )
        compiled = self._core.compile_model(self._read(shape), "CPU", settings)
        if self._cache_on_disk:
            disk_cache.store(key, compiled.export_model().getvalue())
        return compiled


def _layer_time(facts: Any) -> LayerTime | None:
    """None for a layer that did not run."""
    keys = ("originalLayersNames", "layerType", "runtimePrecision", "execTimeMcs")
    fused_names, kind, dtype, microseconds = (str(facts[key].value) for key in keys)
    if not microseconds.isdecimal():
        return None
    name_in_the_onnx = next((name for name in fused_names.split(",") if "/" in name), kind)
    return LayerTime(name_in_the_onnx, f"{kind} {dtype}", int(microseconds) / 1000)
