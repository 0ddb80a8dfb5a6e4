"""Read evenly spaced slices that are stacked together as one view. This is how `Tensor.unfold` is exported.

Before: Concat(Unsqueeze(x[0:7]), Unsqueeze(x[7:14]), ...)
After:  one view of x, which later passes fold with its neighbours
"""

from dataclasses import replace

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.dims import at_most
from mqa_deploy.graph_opt.analysis.runs import Run, coalesce
from mqa_deploy.graph_opt.analysis.view_chains import trace
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.nodes import Declined, attribute, operands
from mqa_deploy.graph_opt.realise import realise


def _rewrite(editor: Editor, node: ir.Node) -> bool:
    if editor.shapes[node.outputs[0]].content is not None:
        return False
    first, *rest = (trace(editor, part).view for part in operands(node))
    if not rest or any(first.crops) or any(replace(view, offset=first.offset) != first for view in rest):
        return False
    step = rest[0].offset - first.offset
    if not at_most(1, step) or any(view.offset != first.offset + i * step for i, view in enumerate(rest, 1)):
        raise Declined("the slices are not evenly spaced")
    axes, axis = list(first.axes), attribute(node, "axis") % len(first.axes)
    axes[axis] = coalesce([Run(1 + len(rest), step), *axes[axis]])
    editor.replace(node.outputs[0], realise(editor, replace(first, axes=tuple(axes))))
    return True


PASS = Pass("stack views", {"Concat"}, _rewrite)
