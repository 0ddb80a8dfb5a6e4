"""Run a 1x1 convolution before nearest-neighbour upsampling, on a quarter of the pixels.

Before: Conv(Concat(Upsample(a), b), W)
After:  Upsample(Conv(a, W[:, :n])) + Conv(b, W[:, n:])

Preconditions:
- The convolution is 1x1, with no stride or padding.
- The upsampling is nearest-neighbour, by a constant factor, and leaves the batch and the channels alone.
- Only such convolutions need the upsampled map.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.layers.projection import InputPart, Projection
from mqa_deploy.graph_opt.nodes import Declined, attribute, constant, made_by, only_reader, operand, optional, producer


class UpsampledInput(NamedTuple):
    conv: Projection
    resize: ir.Node
    weight: np.ndarray
    """The columns of the convolution's weight that apply to the upsampled map."""
    other_parts: list[InputPart]


def match(editor: Editor, node: ir.Node) -> UpsampledInput | None:
    conv = Projection.at(node)
    if conv is None:
        return None
    parts = conv.input_parts(editor)
    upsampled = next((part for part in parts if made_by(part.value, "Resize")), None)
    if upsampled is None:
        return None
    resize = producer(upsampled.value)
    if not conv.is_per_token:
        raise Declined("only a 1x1 convolution commutes with upsampling")
    if not _only_repeats_pixels(resize):
        raise Declined("it is not nearest-neighbour upsampling by a fixed factor")
    if _is_needed_elsewhere(upsampled.value, conv):
        raise Declined("the upsampled map is needed elsewhere anyway")
    return UpsampledInput(conv, resize, upsampled.weight, [part for part in parts if part is not upsampled])


def _only_repeats_pixels(resize: ir.Node) -> bool:
    scales = constant(optional(resize, 2))
    if scales is None or len(scales) != 4 or list(scales[:2]) != [1, 1] or min(scales) < 1:
        return False
    crops = attribute(resize, "coordinate_transformation_mode") == "tf_crop_and_resize"
    return attribute(resize, "mode", "nearest") == "nearest" and not crops


def _is_needed_elsewhere(upsampled: ir.Value, conv: Projection) -> bool:
    is_concatenated = upsampled is not conv.input
    if conv.input.is_graph_output() or (is_concatenated and only_reader(upsampled) is None):
        return True
    # Other 1x1 convolutions on the same input do not count, since this pass will rewrite them too.
    siblings = [Projection.at(reader) for reader in conv.input.consumers()]
    return not all(sibling and sibling.is_per_token for sibling in siblings)


def rewrite(editor: Editor, found: UpsampledInput) -> None:
    conv, resize, weight, other_parts = found
    small_conv = replace(conv, weight=weight)
    if other_parts:  # Their convolution keeps the bias, which must be added only once.
        small_conv = replace(small_conv, bias=np.zeros_like(conv.bias))
    result = editor.copy(resize, small_conv.apply(editor, operand(resize)), *resize.inputs[1:])
    if other_parts:
        result = editor.op("Add", conv.apply_to_parts(editor, other_parts), result)
    editor.replace(conv.output, result)


PASS = Pass("conv before upsample", {"Conv"}, match, rewrite)
