"""The input shapes over which a graph is analysed: every valid one where they are known, and otherwise a sample."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mqa_deploy.core.manifest import INPUT
from mqa_deploy.core.manifest_json import METADATA_KEY, manifest_from_json

SAMPLES = 8192
# Each varying size holds one number for each shape. Beyond this, algebra is cheaper than listing them.
MAX_LISTED = 1 << 15


class InputSizes(NamedTuple):
    by_axis: dict[str, np.ndarray]
    """For each varying axis, by `axis_name`: its length in each input shape."""
    is_complete: bool
    """Whether these are all the valid input shapes, and not just a sample."""

    def keep(self, wanted: np.ndarray) -> "InputSizes":
        return self._replace(by_axis={name: sizes[wanted] for name, sizes in self.by_axis.items()})


def axis_name(value: ir.Value, axis: int) -> str:
    """Axes with one name are equally long, as ONNX defines."""
    assert value.shape is not None
    name = getattr(value.shape[axis], "value", None)
    return name if name and name.isidentifier() else f"{value.name}:{axis}"


def input_sizes(model: ir.Model) -> InputSizes:
    """The shapes that the model's manifest allows. Any other graph may be given inputs of any size."""
    text = model.metadata_props.get(METADATA_KEY)
    inputs = model.graph.inputs
    if text is None or len(inputs) != 1 or not _is_our_input(inputs[0]):
        return _sampled(model.graph)
    valid = manifest_from_json(text, "the model").valid_shapes
    if len(valid.batches) * len(valid.heights) * len(valid.widths) <= MAX_LISTED:
        return listed(inputs[0], np.array(list(valid)))
    rng = np.random.default_rng(0)
    some = [rng.choice(sizes, SAMPLES) for sizes in (valid.batches, valid.heights, valid.widths)]
    return listed(inputs[0], np.stack(some, axis=1))._replace(is_complete=False)


def listed(images: ir.Value, shapes: np.ndarray) -> InputSizes:
    """`shapes` has one row of (batch, height, width) for each valid shape."""
    by_axis = {axis_name(images, axis): shapes[:, axis].astype(np.int64) for axis in range(3)}
    return InputSizes(by_axis, is_complete=True)


def _is_our_input(value: ir.Value) -> bool:
    """Another tool may have changed the input and left our manifest in the file."""
    if (value.name, value.dtype) != (INPUT, ir.DataType.UINT8) or value.shape is None:
        return False
    return len(value.shape) == 4 and isinstance(value.shape[3], int)


def _sampled(graph: ir.Graph) -> InputSizes:
    """Batch sizes for a first axis; elsewhere sizes up to 2048, many of them multiples of common strides."""
    rng = np.random.default_rng(0)
    step = rng.choice([1, 1, 8, 32, 32, 32, 64, 224], SAMPLES)
    samples: dict[str, np.ndarray] = {}
    for value in graph.inputs:
        for axis, dim in enumerate(value.shape or ()):
            if isinstance(dim, int):
                continue
            # Squaring favours small sizes, which are where clamps and paddings differ.
            spread = rng.uniform(0, 1, SAMPLES) ** 2
            is_batch_axis = axis == 0
            sizes = 1 + 16 * spread if is_batch_axis else step * (1 + 2048 * spread // step)
            samples.setdefault(axis_name(value, axis), sizes.astype(np.int64))
    return InputSizes(samples, is_complete=False)
