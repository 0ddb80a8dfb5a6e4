"""Convert NHWC pixels to float as plain rows.

Before: Transpose(Cast(images))
After:  Transpose(Reshape(Cast(Reshape(images))))

OpenVINO would otherwise move the Transpose ahead of the Cast, really transpose the bytes, and transpose them back for
its channels-last convolution.

Preconditions:
- The Cast reads an input of the graph, and only a Transpose reads the Cast.
- That Transpose goes from NHWC to NCHW, for a convolution.
"""

from typing import NamedTuple

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.dims import Shape
from mqa_deploy.graph_opt.analysis.feature_maps import TO_NCHW, feeds_convolutions
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.nodes import Declined, attribute, only_reader, op_of, operand


class ImageCast(NamedTuple):
    cast: ir.Node
    shape: Shape


def match(editor: Editor, node: ir.Node) -> ImageCast | None:
    images = operand(node)
    reader = only_reader(node.outputs[0])
    if reader is None or op_of(reader) != "Transpose" or not images.is_graph_input():
        return None
    if tuple(attribute(reader, "perm", ())) != TO_NCHW or not feeds_convolutions(editor, reader.outputs[0]):
        raise Declined("the input is not a channels-last image for a convolution")
    return ImageCast(node, editor.shape(images))


def rewrite(editor: Editor, found: ImageCast) -> None:
    batch, height, width, channels = found.shape
    rows = editor.reshape(operand(found.cast), (batch, height, width * channels))
    editor.replace(found.cast.outputs[0], editor.reshape(editor.copy(found.cast, rows), found.shape))


PASS = Pass("flat cast", {"Cast"}, match, rewrite)
