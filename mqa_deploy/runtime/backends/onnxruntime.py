"""Runs an .onnx with ONNX Runtime, on the CPU or, with onnxruntime-gpu, on CUDA.

It is here, and not with its target, since every build's checks use it as their reference.
"""

import copy
import json
import math
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.core.extras import install_command, require
from mqa_deploy.core.manifest import INPUT, Canvas, Manifest
from mqa_deploy.core.manifest_json import METADATA_KEY, manifest_from_json
from mqa_deploy.core.offline_cores import check_onnxruntime_can_start
from mqa_deploy.runtime.backends.base import Backend, DeviceOptions, LayerTime, Runner
from mqa_deploy.runtime.backends.pools import Pool, RecentCache
from mqa_deploy.runtime.forks import Reopened, between_forks
from mqa_deploy.runtime.tasks.base import Tensors
from mqa_deploy.runtime.tasks.selection import Candidates
from mqa_deploy.runtime.ultralytics_layout import candidates_from_output, manifest_from_metadata, to_network_input

check_onnxruntime_can_start()
ort = require("onnxruntime")

CUDA_PROVIDER = "CUDAExecutionProvider"
CACHED_SHAPES = 16


def open_session(model: bytes | str, device_options: DeviceOptions, options: Any = None) -> Any:
    """A session on exactly the device asked for."""
    options = options or ort.SessionOptions()
    options.log_severity_level = 4
    # Its integer kernels would round and saturate in their own way; a Q/DQ graph must be run as written.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.intra_op_num_threads = device_options.library_threads or 0
    providers: list[Any] = ["CPUExecutionProvider"]
    if device_options.gpu is not None and CUDA_PROVIDER in ort.get_available_providers():
        providers.insert(0, (CUDA_PROVIDER, {"device_id": device_options.gpu, "use_tf32": 0}))
    session = ort.InferenceSession(model, options, providers=providers)
    session.disable_fallback()
    # ONNX Runtime lists CUDA even where it cannot start, and then moves to the CPU unasked.
    if device_options.gpu is not None and CUDA_PROVIDER not in session.get_providers():
        raise DeployError(
            f"Asked for {device_options.device}, but ONNX Runtime could start only "
            f"{', '.join(session.get_providers())}. "
            "Check the NVIDIA driver and cuDNN, uninstall onnxruntime and run "
            f"{install_command('onnxruntime-gpu')}, or ask for the device 'cpu'."
        )
    return session


class OnnxRuntimeRunner(Runner):
    def __init__(self, manifest: Manifest, session: Any, shape: tuple[int, ...]) -> None:
        super().__init__(manifest)
        self.images = np.empty(shape, np.uint8)
        self._session = session

    def infer(self) -> Tensors:
        names = [output.name for output in self.manifest.outputs]
        return dict(zip(names, self._session.run(names, {INPUT: self.images}), strict=True))


class UltralyticsRunner(OnnxRuntimeRunner):
    """For a file that Ultralytics exported, whose graph does its own decoding."""

    def run(self) -> None:
        (entry,) = self._session.get_inputs()
        maps = to_network_input(self.images).astype(np.float16 if "16" in entry.type else np.float32, copy=False)
        self._decoded = self._session.run(None, {entry.name: maps})[0]

    def candidates(self, index: int) -> Candidates:
        return candidates_from_output(self._decoded[index], self.manifest, 1 / (1 + math.exp(-self.logit_floor)))


class LoadedModel:
    """Everything that keeps ONNX Runtime's threads alive."""

    def __init__(self, model: bytes, device_options: DeviceOptions) -> None:
        self.session = open_session(model, device_options)
        self.pools: RecentCache[Pool[Runner]] = RecentCache(CACHED_SHAPES)


class OnnxRuntimeBackend(Backend):
    workers = 2

    def __init__(self, model: bytes, device_options: DeviceOptions, origin: str = "the model") -> None:
        self.on_gpu = device_options.gpu is not None
        self._loaded = Reopened(partial(LoadedModel, model, device_options), survives_forks=not self.on_gpu)
        try:
            with between_forks():
                metadata = self._loaded.get().session.get_modelmeta().custom_metadata_map
                self._input_name, input_shape = _first_input(self._loaded.get().session)
        except DeployError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise DeployError(
                f"{origin} is truncated, damaged or not an ONNX model ({brief(error)}). Copy or export it again."
            ) from error
        self._model, self._device_options, self._is_ours = model, device_options, METADATA_KEY in metadata
        if self._is_ours:
            self.manifest = manifest_from_json(metadata[METADATA_KEY], origin)
        else:
            self.manifest = manifest_from_metadata(metadata, input_shape, origin)
        self.description = (
            f"ONNX Runtime {ort.__version__} on {device_options.device or 'cpu'}, {self.manifest.precision}"
        )

    @contextmanager
    def runner(self, batch: int, canvas: Canvas, overlapped: bool = False) -> Iterator[Runner]:
        with between_forks(), self._pool(self.manifest.input_shape(canvas, batch)).borrow() as runner:
            yield runner

    def layer_times(self, images: np.ndarray, runs: int) -> list[LayerTime]:
        options, totals = ort.SessionOptions(), Counter[tuple[str, str]]()
        with tempfile.TemporaryDirectory() as folder:
            options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
            session = open_session(self._model, self._device_options, options)
            for _ in range(runs):
                session.run(None, self._feed(images))
            events = json.loads(Path(session.end_profiling()).read_bytes())
        for event in events:
            if event["name"].endswith("_kernel_time"):
                totals[event["name"].removesuffix("_kernel_time"), event["args"]["op_name"]] += event["dur"]
        return [LayerTime(name, kind, micros / runs / 1000) for (name, kind), micros in totals.items()]

    def inner_tensors(self, images: np.ndarray) -> dict[str, np.ndarray]:
        return run_exposed(require("onnx").load_from_string(self._model), self._feed(images))

    def close(self) -> None:
        self._loaded.close()

    def _pool(self, shape: tuple[int, ...]) -> Pool[Runner]:
        loaded = self._loaded.get()
        make = partial(OnnxRuntimeRunner if self._is_ours else UltralyticsRunner, self.manifest, loaded.session, shape)
        return loaded.pools.get(shape, lambda: Pool(make, self.workers))

    def _feed(self, images: np.ndarray) -> dict[str, np.ndarray]:
        return {self._input_name: images if self._is_ours else to_network_input(images)}


def _first_input(session: Any) -> tuple[str, list[Any]]:
    """Its name and shape, copied, since the library's own description keeps the session alive."""
    entry = session.get_inputs()[0]
    return entry.name, entry.shape


def run_exposed(model: Any, feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Every tensor of an ONNX ModelProto, in the order in which they are computed."""
    names, probe = [name for node in model.graph.node for name in node.output if name], copy.deepcopy(model)
    for name in set(names) - {output.name for output in model.graph.output}:
        probe.graph.output.add().name = name
    return dict(zip(names, open_session(probe.SerializeToString(), DeviceOptions()).run(names, feeds), strict=True))
