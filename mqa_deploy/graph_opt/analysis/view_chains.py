"""Reading chains of data-movement nodes as views."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.dims import at_most, slice_bounds
from mqa_deploy.graph_opt.analysis.shape_rules import Unknown
from mqa_deploy.graph_opt.analysis.views import View
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.nodes import (
    RESHAPES,
    VIEW_OPS,
    Declined,
    attribute,
    constant,
    made_by,
    only_reader,
    op_of,
    operand,
    scaling,
)


class ViewChain(NamedTuple):
    """A value equals `factor` times `view`, by way of `nodes`, first to last."""

    view: View
    nodes: list[ir.Node]
    factor: float = 1.0


def whole(editor: Editor, value: ir.Value) -> View:
    return View.of(value, editor.shape(value))


def apply(editor: Editor, view: View, output: ir.Value) -> View:
    """`view` after the node that makes `output`."""
    node = output.producer()
    assert node is not None
    op, call, shape, rank = op_of(node), editor.shapes.call(node), editor.shape(output), len(view.axes)
    if op in RESHAPES:
        return view.reshape(shape)
    if op == "Transpose":
        return view.transpose(attribute(node, "perm") or range(rank)[::-1])
    if op == "Expand" or (op == "Tile" and all(a in (1, b) for a, b in zip(view.shape, shape, strict=True))):
        return view.broadcast(shape)
    if op == "Split":
        axis = attribute(node, "axis", 0) % rank
        start = sum(editor.shape(part)[axis] for part in node.outputs[: output.index()])
        return view.slice(axis, start, shape[axis])
    if op == "Gather" and (indices := constant(node.inputs[1])) is not None and indices.size:
        axis, first = attribute(node, "axis", 0) % rank, int(indices.flat[0])
        if (indices.ravel() == first + np.arange(indices.size)).all() and (first >= 0 or indices.size == 1):
            return view.slice(axis, slice_bounds(first, first, view.shape[axis])[0], indices.size).reshape(shape)
    if op == "Slice" and all(isinstance(step, int) and step > 0 for *_, step in call.slices()):
        for axis, start, end, step in call.slices():
            view = view.slice(axis, slice_bounds(start, end, view.shape[axis])[0], shape[axis], step)
        return view
    if op == "Pad" and attribute(node, "mode", "constant") == "constant" and call.numbers(2, [0]) == [0]:
        for axis, before, after in call.pads():
            if not (at_most(0, before) and at_most(0, after)):
                raise Declined("a padding is negative")
            view = view.pad(axis, before, after)
        return view
    raise Declined(f"this {op} is not a strided view")


def trace(editor: Editor, value: ir.Value, *, shared: bool = True, scaled: bool = False) -> ViewChain:
    """The longest chain ending at `value` that is one view.

    With `shared` off, the chain stops at tensors that others read too. `scaled` looks through constant factors.
    """
    steps: list[tuple[ir.Value, ir.Value, float | None]] = []
    while True:
        node = made_by(value, *VIEW_OPS)
        by_factor = scaling(value.producer()) if scaled else None
        source, factor = by_factor or (operand(node) if node else None, None)
        if source is None or (not shared and node and len(node.outputs) > 1):
            break
        steps.insert(0, (source, value, factor))
        value = source
        if not shared and only_reader(value) is None:
            break
    while steps:
        try:
            view, total = whole(editor, steps[0][0]), 1.0
            for _, output, factor in steps:
                view = view.reshape(editor.shape(output)) if factor else apply(editor, view, output)
                total *= factor or 1
            return ViewChain(view, [node for _, output, _ in steps if (node := output.producer())], total)
        except (Declined, Unknown):
            value = steps.pop(0)[1]
    return ViewChain(whole(editor, value), [])


def is_view_of(node: ir.Node, value: ir.Value) -> bool:
    return op_of(node) in VIEW_OPS and node.inputs[0] is value


def leaves(value: ir.Value) -> Iterator[ir.Value]:
    """The tensors at which `value`, or any view of it, is used by something other than a view."""
    readers = value.consumers()
    if value.is_graph_output() or not all(is_view_of(node, value) for node in readers):
        yield value
    for node in readers:
        if is_view_of(node, value):
            for output in node.outputs:
                yield from leaves(output)
