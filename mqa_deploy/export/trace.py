"""Tracing the network into an ONNX graph."""

import io
import warnings
from typing import Any, NamedTuple

import onnx
import torch
from torch import Tensor, nn

from mqa_deploy.checking.probes import probe_images
from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.core.manifest import INPUT, Canvas, Manifest
from mqa_deploy.core.onnx_files import copy_of
from mqa_deploy.core.patching import replaced
from mqa_deploy.export.frozen_values import FrozenValues
from mqa_deploy.export.lost_writes import LostWrites
from mqa_deploy.export.network import RawOutputModel
from mqa_deploy.export.origins import Origins
from mqa_deploy.export.source_lines import SourceLine, Steps, recording_steps, took_the_same_path
from mqa_deploy.export.torch_internals import replacing_unfold, reporting_hashes
from mqa_deploy.runtime.tasks.anchors import anchor_grid

# 17 is the highest that TensorRT 8.6 reads. Later ones are tried only for operators that need them.
OPSETS = (17, 18, 20)
# No check draws its images with this seed, so whatever a trace keeps of its own image shows as an error.
TRACE_SEED = 1000
DeclaredShapes = dict[str, list[Any]]
"""The shape of the input and of each output. An axis that varies has a name in place of a number."""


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
    lost_writes: list[SourceLine]
    """Where the code made an in-place write that the graph lacks."""


class WithTaps(nn.Module):
    """Returns every layer's output after the network's own."""

    def __init__(self, network: RawOutputModel) -> None:
        super().__init__()
        self.network = network
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        with self.network.tapped() as taps:
            return (*self.network(images), *taps.values())


class WatchedForward:
    """Stands in for a network's `forward` during a trace, and keeps what it saw in the latest pass."""

    frozen: FrozenValues
    writes: LostWrites
    steps: Steps

    def __init__(self, network: nn.Module) -> None:
        self._forward = network.forward

    def __call__(self, images: Tensor) -> tuple[Tensor, ...]:
        """The network's outputs, followed by the sizes that it froze."""
        origins = Origins(images)
        self.frozen = FrozenValues(origins)
        self.writes = LostWrites(origins)
        with self.writes, self.frozen, reporting_hashes(self.frozen.note_hashed), recording_steps() as steps:
            outputs = self._forward(images)
        self.steps = steps
        return (*outputs, *self.frozen.sizes)

    def runs_differently_untraced(self, images: Tensor) -> bool:
        """Code can tell that it is traced, as `isinstance(size, int)` does, and then hide a branch from the trace."""
        try:
            with torch.no_grad(), recording_steps() as untraced_steps:
                self._forward(images)
        except Exception:  # the user's code can raise anything, and the check will report it
            return True
        return not took_the_same_path(self.steps, untraced_steps)


def traced_batch(manifest: Manifest) -> int:
    """Two images where the batch may vary, since a size of 1 broadcasts and would hide mistakes."""
    return min(manifest.max_batch, 2)


def trace(network: nn.Module, manifest: Manifest, canvas: Canvas) -> Trace:
    images = torch.from_numpy(probe_images(manifest.input_shape(canvas, traced_batch(manifest)), TRACE_SEED))
    shapes = _declared_shapes(manifest)
    watched = WatchedForward(network)
    with replaced(network, "forward", watched), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with_frozen_sizes = _export_at_lowest_opset(network, images, shapes)
    for output in with_frozen_sizes.graph.output[: len(manifest.outputs)]:
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, onnx.TensorProto.FLOAT, shapes[output.name]))
    _strip_sources(with_frozen_sizes.graph)
    model, frozen_sizes = _split_off_sizes(with_frozen_sizes, watched.frozen.sizes)

    tracer_warned = any(issubclass(warning.category, torch.jit.TracerWarning) for warning in caught)
    froze_others = watched.frozen.has_others or tracer_warned
    has_other_shapes = not manifest.fixed_canvas or manifest.max_batch > 1
    if has_other_shapes and not froze_others:
        froze_others = watched.runs_differently_untraced(images)
    return Trace(model, with_frozen_sizes, frozen_sizes, froze_others, watched.frozen.from_data, watched.writes.lines)


def _declared_shapes(manifest: Manifest) -> DeclaredShapes:
    batch = "batch" if manifest.max_batch > 1 else 1
    height, width = manifest.imgsz if manifest.fixed_canvas else ("height", "width")
    anchors = len(anchor_grid(manifest.imgsz, manifest.strides)) if manifest.fixed_canvas else "anchors"
    return {
        INPUT: [batch, height, width, manifest.channels],
        **{output.name: [batch, anchors, output.width] for output in manifest.outputs},
    }


def _split_off_sizes(whole: onnx.ModelProto, sizes: list[Tensor]) -> tuple[onnx.ModelProto, dict[str, float]]:
    """A copy of the graph without its last outputs, which are the frozen sizes; and their values by name."""
    own_outputs = len(whole.graph.output) - len(sizes)
    model = copy_of(whole)
    del model.graph.output[own_outputs:]
    size_outputs = whole.graph.output[own_outputs:]
    return model, {output.name: size.item() for output, size in zip(size_outputs, sizes, strict=True)}


def _export_at_lowest_opset(network: nn.Module, images: Tensor, shapes: DeclaredShapes) -> onnx.ModelProto:
    try:
        for opset in OPSETS[:-1]:
            try:
                return _export(network, images, shapes, opset)
            except torch.onnx.errors.UnsupportedOperatorError:
                continue
        return _export(network, images, shapes, OPSETS[-1])
    except DeployError:
        raise
    except Exception as error:  # the user's code can raise anything
        raise DeployError(f"PyTorch could not trace the model. {type(error).__name__}: {brief(error)}") from error


def _export(network: nn.Module, images: Tensor, shapes: DeclaredShapes, opset: int) -> onnx.ModelProto:
    varying_axes = {
        name: {axis: size for axis, size in enumerate(shape) if isinstance(size, str)} for name, shape in shapes.items()
    }
    buffer = io.BytesIO()
    with replacing_unfold(_unfold):
        torch.onnx.export(
            network,
            (images,),
            buffer,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=opset,
            input_names=[INPUT],
            output_names=[name for name in shapes if name != INPUT],
            dynamic_axes=varying_axes,
        )
    return onnx.load_from_string(buffer.getvalue())


def _unfold(tensor: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """The exporter needs fixed sizes for `Tensor.unfold`, so it is traced as the plain operations that it equals."""
    axis = dimension % tensor.ndim
    count = (tensor.shape[dimension] - size) // step + 1
    if size == step:
        earlier_axes = (slice(None),) * axis
        picked = tensor[(*earlier_axes, slice(count * size))]
    else:
        starts = torch.arange(count)[:, None] * step
        picked = tensor.index_select(axis, (starts + torch.arange(size)).flatten())
    tiles = picked.reshape(*tensor.shape[:axis], count, size, *tensor.shape[axis + 1 :])
    # `unfold` puts the axis that runs through each tile last.
    return tiles.permute(*range(axis + 1), *range(axis + 2, tiles.ndim), axis + 1)


def _strip_sources(graph: onnx.GraphProto) -> None:
    """Exporters note each node's source file and call stack, which would leak local paths."""
    for node in graph.node:
        node.doc_string = ""
        del node.metadata_props[:]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _strip_sources(attribute.g)
