"""Collapse each chain of Reshape, Transpose, Slice, Pad and the like to the least movement that gives its result.

Before: Reshape -> Transpose -> Reshape -> Reshape -> Transpose -> Slice
After:  at most one reordering and one cut; often nothing, as when a partition meets its own reverse

Preconditions:
- The chain is one view, and nothing else reads the tensors inside it.
- It moves data, not sizes, and its last node has one output.
- The new chain is estimated to cost less than the old one.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.feature_maps import (
    TO_NCHW,
    TO_NHWC,
    feeds_convolutions,
    feeds_matmul,
    is_feature_map,
)
from mqa_deploy.graph_opt.analysis.view_chains import extend, is_view_of, trace
from mqa_deploy.graph_opt.analysis.views import View
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.movement import Movement, Step
from mqa_deploy.graph_opt.nodes import (
    RESHAPES,
    VIEW_OPS,
    Declined,
    made_by,
    only_reader,
    op_of,
    operand,
    permutation,
    swap_last_axes,
)
from mqa_deploy.graph_opt.realise import plan

# Rough costs, in passes over the data.
COPY = 1.0
ABSORBED_TRANSPOSE = 0.25  # The backend can merge it into the convolution or MatMul next to it.
SCATTERED_COPY = 2.0  # Moving single numbers is much slower than moving whole rows.


class CheaperChain(NamedTuple):
    output: ir.Value
    movement: Movement


class _Cost(NamedTuple):
    """The number of nodes only breaks ties."""

    data_passes: float
    nodes: int


def match(editor: Editor, node: ir.Node) -> CheaperChain | None:
    output = node.outputs[0]
    holds_sizes = editor.shapes[output].content is not None
    if len(node.outputs) > 1 or holds_sizes or _chain_goes_on(editor, node):
        return None
    chain = trace(editor, output, shared=False)
    source = chain.view.source
    if len(chain.nodes) < 2 and made_by(source, *VIEW_OPS) and only_reader(source):
        # This node did not join the chain before it. Trying again raises the reason, for the report.
        extend(editor, trace(editor, operand(node), shared=False).view, output)
    if not chain.nodes:
        return None
    movement = plan(editor, chain.view, replacing=output)
    old_steps = [_as_step(editor, old) for old in chain.nodes]
    if _cost(editor, source, movement.steps, output) >= _cost(editor, source, old_steps, output):
        return None
    return CheaperChain(output, movement)


def _chain_goes_on(editor: Editor, node: ir.Node) -> bool:
    """Whether a later node will fold this one along with itself."""
    value = node.outputs[0]
    readers = value.consumers()
    if len(readers) != 1 or not is_view_of(readers[0], value) or len(readers[0].outputs) > 1:
        return False
    return node in trace(editor, readers[0].outputs[0], shared=False).nodes


def _as_step(editor: Editor, node: ir.Node) -> Step:
    """A node of the graph, in as much detail as `_cost` needs."""
    shape = editor.shape(operand(node))
    perm = permutation(node, len(shape)) if op_of(node) == "Transpose" else None
    return Step(op_of(node), shape, perm)


def _cost(editor: Editor, source: ir.Value, steps: Sequence[Step], output: ir.Value) -> _Cost:
    """Estimate a chain that starts at `source`, and whose result goes to the readers of `output`."""
    total = 0.0
    # The backend keeps a feature map channels-last, so ONNX's order of axes is not the order in memory.
    is_as_in_memory = not is_feature_map(editor, source)
    for step in steps:
        if step.op in RESHAPES:
            continue
        if step.op != "Transpose":
            total += COPY
            continue
        perm = step.argument
        transposed = View.of(source, step.input_shape).transpose(perm)
        if not transposed.is_reordered:  # It moves only axes of size 1.
            continue
        if perm == TO_NHWC and not is_as_in_memory:
            total += ABSORBED_TRANSPOSE
            is_as_in_memory = True
        elif step is steps[-1] and _readers_absorb(editor, output, perm):
            total += ABSORBED_TRANSPOSE
        elif is_as_in_memory and transposed.runs[-1].stride == 1:
            total += COPY
        else:
            total += SCATTERED_COPY
    return _Cost(total, len(steps))


def _readers_absorb(editor: Editor, value: ir.Value, perm: tuple[int, ...]) -> bool:
    if perm == TO_NCHW:
        return feeds_convolutions(editor, value)
    return perm == swap_last_axes(len(perm)) and feeds_matmul(value)


def rewrite(editor: Editor, found: CheaperChain) -> None:
    result = found.movement.build(editor)
    editor.replace(found.output, result)
    # What is left of the chain may now join the one before it.
    if last := made_by(result, *VIEW_OPS):
        with suppress(Declined):
            if further := match(editor, last):
                rewrite(editor, further)


PASS = Pass("fold views", VIEW_OPS, match, rewrite)
