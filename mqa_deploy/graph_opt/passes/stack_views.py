"""Read evenly spaced slices that are stacked together as one view. This is how `Tensor.unfold` is exported.

Before: Concat(Unsqueeze(x[0:7]), Unsqueeze(x[7:14]), ...)
After:  one view of x, which later passes fold with its neighbours

Preconditions:
- The parts are uncropped views of one tensor that differ only in their offsets.
- The offsets rise in equal steps, and the parts do not overlap.
"""

from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.dims import at_most
from mqa_deploy.graph_opt.analysis.runs import Run, coalesce
from mqa_deploy.graph_opt.analysis.view_chains import trace
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.movement import Movement
from mqa_deploy.graph_opt.nodes import Declined, attribute, operands
from mqa_deploy.graph_opt.realise import plan


class StackedSlices(NamedTuple):
    output: ir.Value
    movement: Movement


def match(editor: Editor, node: ir.Node) -> StackedSlices | None:
    output = node.outputs[0]
    holds_sizes = editor.shapes[output].content is not None
    if holds_sizes:
        return None
    views = [trace(editor, part).view for part in operands(node)]
    first = views[0]
    if len(views) < 2 or any(first.crops) or any(replace(view, offset=first.offset) != first for view in views):
        return None
    step = views[1].offset - first.offset
    if not at_most(1, step) or any(view.offset != first.offset + index * step for index, view in enumerate(views)):
        raise Declined("the slices are not evenly spaced")
    axes = list(first.axes)
    axis = attribute(node, "axis") % len(axes)
    axes[axis] = coalesce([Run(len(views), step), *axes[axis]])
    return StackedSlices(output, plan(editor, replace(first, axes=tuple(axes))))


def rewrite(editor: Editor, found: StackedSlices) -> None:
    editor.replace(found.output, found.movement.build(editor))


PASS = Pass("stack views", {"Concat"}, match, rewrite)
