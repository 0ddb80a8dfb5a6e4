"""Fold a residual addition into the convolution that reads both its input and its result.

Before: Conv(Concat(skip, skip + branch), [Wskip, Wsum])
After:  Conv(Concat(skip, branch), [Wskip + Wsum, Wsum])

Preconditions:
- A Concat along the channels holds both the sum and one of its terms.
- Only that Concat reads the sum, and only the convolution reads the Concat.
- The addition does not broadcast.
"""

from typing import NamedTuple

import onnx_ir as ir

from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.layers.projection import InputPart, Projection
from mqa_deploy.graph_opt.nodes import Declined, made_by, only_reader, operands, other_operand


class Residual(NamedTuple):
    conv: Projection
    parts: list[InputPart]
    skip_index: int
    sum_index: int
    """The positions of the two among `parts`."""
    branch: ir.Value


def match(editor: Editor, node: ir.Node) -> Residual | None:
    conv = Projection.at(node)
    if conv is None:
        return None
    parts = conv.input_parts(editor)
    values = [part.value for part in parts]
    for sum_index, total in enumerate(values):
        add = made_by(total, "Add")
        if add is None:
            continue
        skip = next((term for term in operands(add) if term in values), None)
        if skip is None:
            continue
        if only_reader(total) is None or only_reader(conv.input) is None:
            raise Declined("the sum is needed elsewhere anyway")
        branch = other_operand(add, skip)
        if not editor.shape(branch) == editor.shape(skip) == editor.shape(total):
            raise Declined("the addition broadcasts")
        return Residual(conv, parts, values.index(skip), sum_index, branch)
    return None


def rewrite(editor: Editor, found: Residual) -> None:
    parts = list(found.parts)
    skip = parts[found.skip_index]
    total = parts[found.sum_index]
    parts[found.skip_index] = InputPart(skip.value, skip.weight + total.weight)
    parts[found.sum_index] = InputPart(found.branch, total.weight)
    editor.replace(found.conv.output, found.conv.apply_to_parts(editor, parts))


PASS = Pass("residual into conv", {"Conv"}, match, rewrite)
