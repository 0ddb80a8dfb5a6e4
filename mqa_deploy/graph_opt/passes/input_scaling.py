"""Fold the input's scaling and channel order into the first convolution.

Before: Conv(x[:, ::-1] / 255, W)
After:  Conv(x, W[:, ::-1] / 255)

Preconditions:
- Each step multiplies a map by one number, or permutes its channels with a Gather. An offset is not folded, since it
  would change what the convolution's zero padding means.
- Only convolutions read the scaled map, and no step is an output of the graph.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.layers.projection import Projection
from mqa_deploy.graph_opt.nodes import Declined, attribute, constant, made_by, op_of, operand, scaling


class InputStep(NamedTuple):
    """One step is either a factor or a new order of the channels."""

    input: ir.Value
    factor: float = 1.0
    channel_order: np.ndarray | None = None


class ScaledInput(NamedTuple):
    conv: Projection
    steps: list[InputStep]
    """The steps before the convolution, from the nearest to the earliest."""


def match(editor: Editor, node: ir.Node) -> ScaledInput | None:
    conv = Projection.at(node)
    if conv is None:
        return None
    only_convs_read_it = all(op_of(reader) == "Conv" for reader in conv.input.consumers())
    steps = []
    value = conv.input
    while step := _step_before(editor, value):
        if value.is_graph_output() or not only_convs_read_it:
            raise Declined("the scaled input is needed elsewhere anyway")
        steps.append(step)
        value = step.input
    return ScaledInput(conv, steps) if steps else None


def _step_before(editor: Editor, value: ir.Value) -> InputStep | None:
    scaled = scaling(value.producer())
    if scaled and len(editor.shape(scaled.input)) == 4:
        return InputStep(scaled.input, factor=scaled.factor)
    gather = made_by(value, "Gather")
    if gather and _permutes_channels(editor, gather):
        return InputStep(operand(gather), channel_order=constant(gather.inputs[1]))
    return None


def _permutes_channels(editor: Editor, gather: ir.Node) -> bool:
    shape = editor.shape(operand(gather))
    order = constant(gather.inputs[1])
    if order is None or order.shape != shape[1:2] or attribute(gather, "axis", 0) != 1:
        return False
    return sorted(order) == list(range(len(order)))


def rewrite(editor: Editor, found: ScaledInput) -> None:
    weight = found.conv.weight
    for step in found.steps:
        weight = weight * np.float32(step.factor)
        if step.channel_order is not None:
            weight = weight[:, np.argsort(step.channel_order)]
    editor.replace(found.conv.output, replace(found.conv, weight=weight).apply(editor, found.steps[-1].input))


PASS = Pass("input scaling", {"Conv"}, match, rewrite)
