"""Comparing two graphs tensor by tensor."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx

from mqa_deploy.core.onnx_files import copy_of
from mqa_deploy.runtime.backends import DeviceOptions
from mqa_deploy.runtime.backends.onnxruntime import open_session, ort
from mqa_deploy.runtime.tasks.base import Tensors

FP32_TOLERANCE = 1e-4


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference over the largest expected magnitude; infinite if shapes or finiteness differ."""
    if found.shape != expected.shape:
        return np.inf
    finite = np.isfinite(expected)
    if not np.array_equal(found[~finite], expected[~finite], equal_nan=True) or not np.isfinite(found[finite]).all():
        return np.inf
    found, expected = found[finite].astype(np.float64), expected[finite].astype(np.float64)
    return float(np.abs(found - expected).max(initial=0) / max(np.abs(expected).max(initial=0), 1e-30))


def rms_error(found: np.ndarray, expected: np.ndarray) -> float:
    """Root-mean-square difference over the expected values' spread: the measure for reduced precision."""
    if found.shape != expected.shape or not np.isfinite(found).all():
        return np.inf
    return float(np.sqrt(np.mean(np.square(found - expected, dtype=np.float64))) / max(expected.std(), 1e-30))


class GraphRun:
    """Runs a graph as written, on the CPU, returning its outputs and any inner tensors named."""

    def __init__(self, model: onnx.ModelProto, expose: Iterable[str] = ()) -> None:
        outputs = {output.name for output in model.graph.output}
        if extra := [name for name in expose if name not in outputs]:
            model = copy_of(model)
            model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in extra)
        options = ort.SessionOptions()
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if extra:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session: Any = open_session(model.SerializeToString(), DeviceOptions(), options)
        self._names = [output.name for output in model.graph.output]

    def __call__(self, feeds: Tensors) -> Tensors:
        return dict(zip(self._names, self._session.run(None, feeds), strict=True))


def layer_of(name: str) -> str:
    """The PyTorch layer that an ONNX node's or tensor's name points to, or else the name."""
    found = re.search(r"/(model\.\d+)/", name)
    return found[1] if found else name


def first_divergence(expected: Tensors, found: Tensors, tolerance: float, error: Any = relative_error) -> str | None:
    """The first float tensor, in `expected`'s order, that both have and that differs."""
    return next(
        (
            name
            for name, tensor in expected.items()
            if name in found and tensor.dtype.kind == "f" and tensor.size and error(found[name], tensor) > tolerance
        ),
        None,
    )
