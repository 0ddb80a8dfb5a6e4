"""Running the layers that have no generated kernel in OpenVINO, straight on the kernels' memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.runtime.backends.pools import RecentCache
from mqa_deploy.targets.cpu.compiler.checks import require
from mqa_deploy.targets.cpu.compiler.program import Foreign
from mqa_deploy.targets.cpu.openvino_backend import OPENVINO_RELEASE, open_core, ov

CACHED_MODELS = 512


class ForeignSteps:
    def __init__(self, data: bytes) -> None:
        self._compiled: RecentCache[Any] = RecentCache(CACHED_MODELS)
        self._data, self._core = data, open_core()

    def bind(
        self, step: Foreign, inputs: list[np.ndarray], outputs: list[np.ndarray], threads: int
    ) -> Callable[[], None]:
        shapes = tuple(array.shape for array in inputs)
        compiled = self._compiled.get((step.xml, shapes, threads), partial(self._compile, step, shapes, threads))
        request = compiled.create_infer_request()
        for port, array in zip((*compiled.inputs, *compiled.outputs), (*inputs, *outputs), strict=True):
            tensor = ov.Tensor(array, shared_memory=True)
            fits = port.partial_shape.compatible(ov.PartialShape(tensor.shape))
            require(fits and port.element_type == tensor.element_type, f"{step.name} does not fit its buffers")
            request.set_tensor(port, tensor)
        return partial(request.infer, share_outputs=True)

    def _compile(self, step: Foreign, shapes: tuple[tuple[int, ...], ...], threads: int) -> Any:
        settings = {
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": 1,
            "ENABLE_CPU_PINNING": False,
        }
        try:
            weights = ov.Tensor(step.weights.read(self._data).copy())
            model = self._core.read_model(step.xml.read(self._data).tobytes(), weights)
            model.reshape({index: list(shape) for index, shape in enumerate(shapes)})
            return self._core.compile_model(model, "CPU", settings)
        except RuntimeError as error:
            raise DeployError(
                f"OpenVINO {OPENVINO_RELEASE} cannot run this engine's layers up to {step.name} ({brief(error)}). "
                "Run here: mqa-deploy build-engine --target cpu"
            ) from error
