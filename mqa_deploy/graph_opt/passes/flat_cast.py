"""Convert NHWC pixels to float as plain rows.

Before: Transpose(Cast(images))
After:  Transpose(Reshape(Cast(Reshape(images))))

OpenVINO would otherwise move the Transpose ahead of the Cast, really transpose the bytes, and transpose them back for
its channels-last convolution.
"""

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.feature_maps import TO_NCHW, feeds_convolutions
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.nodes import Declined, attribute, only_reader, op_of, operand


def _rewrite(editor: Editor, node: ir.Node) -> bool:
    images, reader = operand(node), only_reader(node.outputs[0])
    if reader is None or op_of(reader) != "Transpose" or not images.is_graph_input():
        return False
    if tuple(attribute(reader, "perm", ())) != TO_NCHW or not feeds_convolutions(editor, reader.outputs[0]):
        raise Declined("the input is not a channels-last image for a convolution")
    batch, height, width, channels = shape = editor.shape(images)
    rows = editor.copy(node, editor.reshape(images, (batch, height, width * channels)))
    editor.replace(node.outputs[0], editor.reshape(rows, shape))
    return True


PASS = Pass("flat cast", {"Cast"}, _rewrite)
