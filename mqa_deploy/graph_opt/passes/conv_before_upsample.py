"""Run a 1x1 convolution before nearest-neighbour upsampling, on a quarter of the pixels.

Before: Conv(Concat(Upsample(a), b), W)
After:  Upsample(Conv(a, W[:, :n])) + Conv(b, W[:, n:])
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.layers.projection import Projection
from mqa_deploy.graph_opt.nodes import Declined, attribute, constant, made_by, only_reader, operand, optional


def _rewrite(editor: Editor, node: ir.Node) -> bool:
    conv = Projection.at(node)
    parts = conv.input_parts(editor) if conv else []
    index = next((i for i, (value, _) in enumerate(parts) if made_by(value, "Resize")), None)
    if conv is None or index is None:
        return False
    large, weight = parts.pop(index)
    resize = large.producer()
    assert resize is not None
    scales = constant(optional(resize, 2))
    if not conv.is_per_token:
        raise Declined("only a 1x1 convolution commutes with upsampling")
    if attribute(resize, "mode", "nearest") != "nearest" or scales is None or list(scales[:2]) != [1, 1]:
        raise Declined("it is not nearest-neighbour upsampling by a fixed factor")
    if "tf_crop" in attribute(resize, "coordinate_transformation_mode", "") or min(scales) < 1 or len(scales) != 4:
        raise Declined("it is not nearest-neighbour upsampling by a fixed factor")
    siblings = [Projection.at(reader) for reader in conv.input.consumers()]
    is_shared = conv.input.is_graph_output() or not all(one and one.is_per_token for one in siblings)
    if is_shared or (large is not conv.input and only_reader(large) is None):
        raise Declined("the upsampled map is needed elsewhere anyway")
    small = replace(conv, weight=weight, bias=conv.bias * (not parts)).apply(editor, operand(resize))
    result = editor.copy(resize, small, *resize.inputs[1:])
    if parts:
        rest = replace(conv, weight=np.concatenate([weight for _, weight in parts], axis=1))
        result = editor.op("Add", rest.apply(editor, editor.concat([value for value, _ in parts], 1)), result)
    editor.replace(conv.output, result)
    return True


PASS = Pass("conv before upsample", {"Conv"}, _rewrite)
