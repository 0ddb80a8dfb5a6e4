"""NNCF's accuracy-aware quantisation of our graph, as a cpu engine."""

import tempfile
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import nncf
import numpy as np
import onnx
import onnx_ir as ir
import openvino as ov

from mqa_deploy import Detector
from mqa_deploy.build.precision.int8.structure import conv_shares
from mqa_deploy.checking.on_dataset import VAL_OPTIONS, detect_all, truths_for
from mqa_deploy.core.manifest import Canvas, Manifest
from mqa_deploy.datasets import Dataset
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.runtime.backends.base import Backend, Runner
from mqa_deploy.runtime.letterbox import letterboxed
from mqa_deploy.runtime.tasks.base import Tensors
from mqa_deploy.targets.cpu.build import to_cpu_engine
from mqa_deploy.targets.cpu.engine_file import CpuEngine, CpuRecord
from mqa_deploy.targets.cpu.openvino_backend import int8_saturates, read_engine

# One mAP point, as our gate allows.
MAX_DROP = 0.01
# NNCF ranks layers on the images that it chooses from these. Its default would be all of them.
RANKING_IMAGES = 16


def quantise_with_nncf(
    graph: onnx.ModelProto, manifest: Manifest, images: Dataset, held_out: Dataset
) -> tuple[CpuEngine, float]:
    """The engine, and the share of the convolutions' arithmetic that is INT8. `held_out` must have labels."""
    in_float = to_cpu_engine(graph, manifest, CpuRecord("f32"))
    overflow_fix = nncf.OverflowFix.ENABLE if int8_saturates() else nncf.OverflowFix.DISABLE

    def as_input(path: Path) -> Any:
        return letterboxed(images.read(path), manifest)

    def mean_ap(compiled: Any, paths: Any) -> float:
        chosen = held_out.subset(paths)
        detector = Detector(_CompiledBackend(compiled, manifest))
        found = detect_all(detector, chosen, **VAL_OPTIONS)
        truths = truths_for(chosen, found)
        return detector.task.score(found, truths).map if any(len(truth.xyxy) for truth in truths) else 0.0

    quantised = nncf.quantize_with_accuracy_control(
        read_engine(ov.Core(), in_float),
        nncf.Dataset(images.images, as_input),
        nncf.Dataset(held_out.images, as_input),
        mean_ap,
        max_drop=MAX_DROP,
        preset=nncf.QuantizationPreset.MIXED,
        advanced_quantization_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=overflow_fix),
        advanced_accuracy_restorer_parameters=nncf.AdvancedAccuracyRestorerParameters(
            ranking_subset_size=RANKING_IMAGES
        ),
    )
    with tempfile.TemporaryDirectory() as folder:
        xml = Path(folder, "model.xml")
        ov.save_model(quantised, xml, compress_to_fp16=False)
        engine = CpuEngine(
            replace(in_float.manifest, precision="int8"), xml.read_bytes(), xml.with_suffix(".bin").read_bytes()
        )
    return engine, _int8_share(quantised, graph)


class _CompiledBackend(Backend):
    """NNCF gives its validation function a model that it has compiled itself."""

    description = "a candidate of NNCF's"

    def __init__(self, compiled: Any, manifest: Manifest) -> None:
        self._compiled, self.manifest = compiled, manifest

    def runner(self, batch: int, canvas: Canvas, overlapped: bool = False) -> AbstractContextManager[Runner]:
        return nullcontext(_CompiledRunner(self._compiled, self.manifest, self.manifest.input_shape(canvas, batch)))

    def close(self) -> None:
        pass


class _CompiledRunner(Runner):
    def __init__(self, compiled: Any, manifest: Manifest, shape: tuple[int, ...]) -> None:
        super().__init__(manifest)
        self._request, self.images = compiled.create_infer_request(), np.empty(shape, np.uint8)

    def infer(self) -> Tensors:
        results = self._request.infer(self.images)
        return {output.name: results[output.name] for output in self.manifest.outputs}


def _int8_share(quantised: Any, graph: onnx.ModelProto) -> float:
    """A convolution that NNCF left in float reads its weights straight from a constant."""
    shares = conv_shares(Editor(ir.from_proto(graph)))
    in_float = {
        layer.get_friendly_name().removesuffix("/WithoutBiases")
        for layer in quantised.get_ops()
        if "Convolution" in layer.get_type_name() and _weight_type(layer) == ov.Type.f32
    }
    return sum(share for name, share in shares.items() if name not in in_float)


def _weight_type(convolution: Any) -> Any:
    source = convolution.input_value(1).get_node()
    while source.inputs():
        source = source.input_value(0).get_node()
    return source.get_element_type()
