"""Tracing the network into an ONNX graph."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import onnx
import torch
from torch import Tensor, nn

from mqa_deploy.checking.probes import probe_images
from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.core.manifest import INPUT, Canvas, Manifest
from mqa_deploy.core.onnx_files import copy_of
from mqa_deploy.export.frozen_values import FrozenValues, SourceLine
from mqa_deploy.export.network import RawOutputModel
from mqa_deploy.runtime.tasks.anchors import anchor_grid

# 17 is the highest that TensorRT 8.6 reads. Later ones are tried only for operators that need them.
OPSETS = (17, 18, 20)
# No check draws its images with this seed, so whatever a trace keeps of its own image shows as an error.
TRACE_SEED = 1000


class Trace(NamedTuple):
    model: onnx.ModelProto
    with_frozen_sizes: onnx.ModelProto
    """The same graph, with one more output for each size that the code turned into a Python value."""
    frozen_sizes: dict[str, float]
    """Those outputs' names, and the values that the trace froze."""
    froze_others: bool
    """Whether it also froze something that we cannot follow, and that may vary with the input's shape."""
    froze_data: list[SourceLine]
    """Where the code turned the image's content into a Python value."""


class WithTaps(nn.Module):
    """Returns every layer's output after the network's own."""

    def __init__(self, network: RawOutputModel) -> None:
        super().__init__()
        self.network = network
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        with self.network.tapped() as taps:
            return (*self.network(images), *taps.values())


def trace(network: nn.Module, manifest: Manifest, canvas: Canvas) -> Trace:
    images = torch.from_numpy(probe_images(manifest.input_shape(canvas, min(manifest.max_batch, 2)), TRACE_SEED))
    shapes = _declared_shapes(manifest)
    with _watching(network) as watchers, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        whole = _export(network, images, shapes)
    for output in whole.graph.output[: len(manifest.outputs)]:
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, onnx.TensorProto.FLOAT, shapes[output.name]))
    _strip_sources(whole.graph)
    frozen, model = watchers[-1], copy_of(whole)
    own_outputs = len(whole.graph.output) - len(frozen.sizes)
    del model.graph.output[own_outputs:]
    sizes = {
        output.name: size.item() for output, size in zip(whole.graph.output[own_outputs:], frozen.sizes, strict=True)
    }
    is_unexplained = any(issubclass(warning.category, torch.jit.TracerWarning) for warning in caught)
    return Trace(model, whole, sizes, frozen.has_others or is_unexplained, frozen.from_data)


def _declared_shapes(manifest: Manifest) -> dict[str, list[Any]]:
    batch = "batch" if manifest.max_batch > 1 else 1
    height, width = manifest.imgsz if manifest.fixed_canvas else ("height", "width")
    anchors = len(anchor_grid(manifest.imgsz, manifest.strides)) if manifest.fixed_canvas else "anchors"
    return {
        INPUT: [batch, height, width, manifest.channels],
        **{output.name: [batch, anchors, output.width] for output in manifest.outputs},
    }


@contextmanager
def _watching(network: nn.Module) -> Iterator[list[FrozenValues]]:
    """Records what each forward pass freezes, and has it return the frozen sizes after its own outputs."""
    watchers, forward = [], network.forward

    def watched(images: Tensor) -> tuple[Tensor, ...]:
        with FrozenValues(images) as frozen:
            watchers.append(frozen)
            return (*forward(images), *frozen.sizes)

    with patch.object(network, "forward", watched):
        yield watchers


def _export(network: nn.Module, images: Tensor, shapes: dict[str, list[Any]]) -> onnx.ModelProto:
    varying = {name: {i: dim for i, dim in enumerate(shape) if isinstance(dim, str)} for name, shape in shapes.items()}
    for opset in OPSETS:
        buffer = io.BytesIO()
        try:
            with patch.object(Tensor, "unfold", _unfold):
                torch.onnx.export(
                    network,
                    (images,),
                    buffer,  # type: ignore[arg-type]
                    dynamo=False,
                    opset_version=opset,
                    input_names=[INPUT],
                    output_names=[name for name in shapes if name != INPUT],
                    dynamic_axes=varying,
                )
            break
        except DeployError:
            raise
        except Exception as error:  # the user's code can raise anything
            if opset == OPSETS[-1] or not isinstance(error, torch.onnx.errors.UnsupportedOperatorError):
                raise DeployError(
                    f"PyTorch could not trace the model. {type(error).__name__}: {brief(error)}"
                ) from error
    return onnx.load_from_string(buffer.getvalue())


def _unfold(tensor: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """The exporter needs fixed sizes for `Tensor.unfold`, so it is traced as the plain operations that it equals."""
    axis, count = dimension % tensor.ndim, (tensor.shape[dimension] - size) // step + 1
    if size == step:
        picked = tensor[(slice(None),) * axis + (slice(count * size),)]
    else:
        picked = tensor.index_select(axis, (torch.arange(count)[:, None] * step + torch.arange(size)).flatten())
    tiles = picked.reshape(*tensor.shape[:axis], count, size, *tensor.shape[axis + 1 :])
    return tiles.permute(*range(axis + 1), *range(axis + 2, tiles.ndim), axis + 1)


def _strip_sources(graph: onnx.GraphProto) -> None:
    """Exporters note each node's source file and call stack, which would leak local paths."""
    for node in graph.node:
        node.doc_string = ""
        del node.metadata_props[:]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _strip_sources(attribute.g)
