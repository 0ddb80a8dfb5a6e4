"""Reading chains of data-movement nodes as views."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.dims import Shape, at_most, slice_bounds
from mqa_deploy.graph_opt.analysis.shape_rules import Call, Unknown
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
    permutation,
    producer,
    scaling,
)


class ViewChain(NamedTuple):
    """A value that equals `factor` times `view`. `nodes` compute it from the view's source, first to last."""

    view: View
    nodes: list[ir.Node]
    factor: float = 1.0


class _Link(NamedTuple):
    """One node of a chain. It either moves data or, if it has a `factor`, multiplies by that."""

    input: ir.Value
    output: ir.Value
    factor: float | None = None


def whole(editor: Editor, value: ir.Value) -> View:
    """The view that is `value` itself."""
    return View.of(value, editor.shape(value))


def trace(editor: Editor, value: ir.Value, *, shared: bool = True, scaled: bool = False) -> ViewChain:
    """The longest chain that ends at `value` and is one view.

    With `shared` off, the chain stops at tensors that others read too. With `scaled` on, it may include
    multiplications by a number.
    """
    links = _links_before(value, shared, scaled)
    for first in range(len(links)):
        try:
            return _compose(editor, links[first:])
        except (Declined, Unknown):
            continue  # A shorter chain may still be one view.
    return ViewChain(whole(editor, value), [])


def _links_before(value: ir.Value, shared: bool, scaled: bool) -> list[_Link]:
    links: list[_Link] = []
    while True:
        node = made_by(value, *VIEW_OPS)
        if scaled and (multiplied := scaling(value.producer())):
            source, factor = multiplied
            links.insert(0, _Link(source, value, factor))
        elif node is not None and (shared or len(node.outputs) == 1):
            links.insert(0, _Link(operand(node), value))
        else:
            return links
        value = links[0].input
        if not shared and only_reader(value) is None:
            return links


def _compose(editor: Editor, links: list[_Link]) -> ViewChain:
    view = whole(editor, links[0].input)
    factor = 1.0
    for link in links:
        if link.factor is None:
            view = extend(editor, view, link.output)
        else:
            view = view.reshape(editor.shape(link.output))  # A one-element factor can still add axes.
            factor *= link.factor
    return ViewChain(view, [producer(link.output) for link in links], factor)


def extend(editor: Editor, view: View, output: ir.Value) -> View:
    """Put `view` through the node that makes `output`. Raises Declined if the result is not a view."""
    node = producer(output)
    op = op_of(node)
    call = editor.shapes.call(node)
    shape = editor.shape(output)
    if op in RESHAPES:
        return view.reshape(shape)
    if op == "Transpose":
        return view.transpose(permutation(node, len(view.axes)))
    if op == "Expand" or (op == "Tile" and _only_grows_axes_of_one(view.shape, shape)):
        return view.broadcast(shape)
    if op == "Split":
        axis = attribute(node, "axis", 0) % len(view.axes)
        start = sum(editor.shape(part)[axis] for part in node.outputs[: output.index()])
        return view.slice(axis, start, shape[axis])
    if op == "Gather" and (indices := _consecutive_indices(node)):
        axis = attribute(node, "axis", 0) % len(view.axes)
        start, _ = slice_bounds(indices[0], indices[0], view.shape[axis])
        return view.slice(axis, start, len(indices)).reshape(shape)
    if op == "Slice" and all(isinstance(cut.step, int) and cut.step > 0 for cut in call.slices()):
        return _sliced(view, call, shape)
    if op == "Pad" and attribute(node, "mode", "constant") == "constant" and call.numbers(2, [0]) == [0]:
        return _padded(view, call)
    raise Declined(f"this {op} is not a strided view")


def _only_grows_axes_of_one(before: Shape, after: Shape) -> bool:
    return all(old in (1, new) for old, new in zip(before, after, strict=True))


def _consecutive_indices(gather: ir.Node) -> range | None:
    """The indices of a Gather that amounts to a slice."""
    indices = constant(gather.inputs[1])
    if indices is None or indices.size == 0:
        return None
    first = int(indices.flat[0])
    if first < 0 and indices.size > 1:  # They could wrap around the end of the axis.
        return None
    consecutive = range(first, first + indices.size)
    return consecutive if np.array_equal(indices.ravel(), consecutive) else None


def _sliced(view: View, call: Call, shape: Shape) -> View:
    for cut in call.slices():
        start, _ = slice_bounds(cut.start, cut.end, view.shape[cut.axis])
        view = view.slice(cut.axis, start, shape[cut.axis], cut.step)
    return view


def _padded(view: View, call: Call) -> View:
    for axis, before, after in call.pads():
        if not (at_most(0, before) and at_most(0, after)):
            raise Declined("a padding is negative")
        view = view.pad(axis, before, after)
    return view


def is_view_of(node: ir.Node, value: ir.Value) -> bool:
    return op_of(node) in VIEW_OPS and node.inputs[0] is value


def leaves(value: ir.Value) -> Iterator[ir.Value]:
    """Follow every chain that starts at `value`, and give the tensors that something other than a view reads."""
    readers = value.consumers()
    if value.is_graph_output() or not all(is_view_of(node, value) for node in readers):
        yield value
    for node in readers:
        if is_view_of(node, value):
            for output in node.outputs:
                yield from leaves(output)
