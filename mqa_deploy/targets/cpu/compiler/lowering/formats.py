"""Taking the Q/DQ nodes out of a graph, and keeping what they say about each tensor."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.nodes import constant, made_by, op_of, operand
from mqa_deploy.targets.cpu.compiler.program import LARGEST_WIDE, Format

# A wide tensor has room for values this many times larger than any that calibration saw.
WIDE_HEADROOM = 4


class IntegerWeights(NamedTuple):
    integers: np.ndarray
    scale: np.ndarray
    """One for each output channel."""


class Formats(NamedTuple):
    tensors: dict[ir.Value, Format]
    weights: dict[ir.Value, IntegerWeights]


def take_formats(editor: Editor, float_peaks: dict[str, float]) -> Formats:
    """Leaves a float graph. `float_peaks` names tensors that are not INT8, with the largest magnitude seen in each."""
    formats = Formats({}, {})
    for name, value in ir.convenience.create_value_mapping(editor.graph).items():
        if name in float_peaks:
            formats.tensors[value] = Format("int16", max(float_peaks[name], 1e-6) * WIDE_HEADROOM / LARGEST_WIDE)
    for node in [node for node in editor.graph if op_of(node) == "DequantizeLinear"]:
        integers, scale, zero = (constant(value) for value in node.inputs)
        assert scale is not None and zero is not None
        if integers is not None:
            plain = editor.const(integers * scale.reshape(-1, 1, 1, 1), np.float32)
            formats.weights[plain] = IntegerWeights(integers, scale)
        elif quantise := made_by(operand(node), "QuantizeLinear"):
            plain = editor.op("Identity", operand(quantise))
            formats.tensors[plain] = Format("uint8", float(scale), int(zero))
        else:  # the image's own bytes
            plain = editor.op("Cast", operand(node), to=int(ir.DataType.FLOAT))
        editor.replace(node.outputs[0], plain)
    editor.graph.sort()
    return formats
