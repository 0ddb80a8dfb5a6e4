"""Fold the input's scaling and channel order into the first convolution.

Before: Conv(x[:, ::-1] / 255, W)
After:  Conv(x, W[:, ::-1] / 255)

An offset is not folded: it would change what the convolution's zero padding means.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.layers.projection import Projection
from mqa_deploy.graph_opt.nodes import Declined, attribute, constant, made_by, op_of, operand, scaling


def _rewrite(editor: Editor, node: ir.Node) -> bool:
    conv = Projection.at(node)
    if conv is None:
        return False
    source, weight = conv.input, conv.weight
    while True:
        if (scaled := scaling(source.producer())) and len(editor.shape(scaled[0])) == 4:
            earlier, weight = scaled[0], weight * np.float32(scaled[1])
        elif (gather := made_by(source, "Gather")) and (order := _channel_order(editor, gather)) is not None:
            earlier, weight = operand(gather), weight[:, np.argsort(order)]
        else:
            break
        if source.is_graph_output() or (source is conv.input and any(op_of(n) != "Conv" for n in source.consumers())):
            raise Declined("the scaled input is needed elsewhere anyway")
        source = earlier
    if source is conv.input:
        return False
    editor.replace(conv.output, replace(conv, weight=weight).apply(editor, source))
    return True


def _channel_order(editor: Editor, gather: ir.Node) -> np.ndarray | None:
    order, shape = constant(gather.inputs[1]), editor.shape(operand(gather))
    if order is None or order.shape != shape[1:2] or attribute(gather, "axis", 0) != 1:
        return None
    return order if sorted(order) == list(range(len(order))) else None


PASS = Pass("input scaling", {"Conv"}, _rewrite)
