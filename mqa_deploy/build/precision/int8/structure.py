"""What the graph's structure says about quantising it: which tensors must share a scale, and what each one costs."""

from collections.abc import Hashable
from dataclasses import dataclass

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.dims import magnitude, product
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.nodes import attribute, constant, op_of, operand, operands, optional


@dataclass(frozen=True, eq=False)
class Site:
    """Tensors that are INT8 or float together, and the convolutions that read them.

    A Concat, pool or upsampling only moves numbers, so with one scale on both sides it runs on the integers.
    """

    tensors: tuple[str, ...]
    movers: tuple[str, ...]
    """The nodes of that kind among its tensors."""
    convs: tuple[str, ...]
    share: float
    """Of all the convolutions' arithmetic."""
    is_image: bool
    is_zero_padded: bool
    """Whether a reader pads it, and so needs 0 to mean 0."""


class Partition:
    """Union-find."""

    def __init__(self) -> None:
        self._parent: dict[Hashable, Hashable] = {}

    def find(self, item: Hashable) -> Hashable:
        while (parent := self._parent.setdefault(item, item)) != item:
            item = parent
        return item

    def join(self, first: Hashable, second: Hashable) -> None:
        self._parent[self.find(first)] = self.find(second)


def is_plain_conv(node: ir.Node) -> bool:
    """2-D, with constant weights and bias."""
    weight = constant(optional(node, 1)) if op_of(node) == "Conv" else None
    return (
        weight is not None and weight.ndim == 4 and (optional(node, 2) is None or constant(node.inputs[2]) is not None)
    )


def moved_inputs(editor: Editor, node: ir.Node, padding: bool = True) -> list[ir.Value]:
    """The maps whose numbers a node only rearranges within their channels; none for any other node."""
    op, call = op_of(node), editor.shapes.call(node)
    shape = editor.shapes[node.outputs[0]].shape or ()
    if len(shape) != 4 or editor.shapes[node.outputs[0]].dtype != ir.DataType.FLOAT:
        return []
    if op == "Concat" and attribute(node, "axis") % 4 == 1:
        return operands(node) if all(constant(value) is None for value in operands(node)) else []
    if op not in ("MaxPool", "Pad", "Resize"):
        return []
    keeps_channels = call.shape()[:2] == shape[:2]
    if op == "Pad":
        pads_with_zero = attribute(node, "mode", "constant") == "constant" and call.numbers(2, [0]) == [0]
        return [operand(node)] if padding and pads_with_zero and keeps_channels else []
    picks_numbers = op == "MaxPool" or attribute(node, "mode", "nearest") == "nearest"
    return [operand(node)] if picks_numbers and keeps_channels else []


def conv_shares(editor: Editor) -> dict[str, float]:
    """Each convolution's share of their multiply-adds."""
    work = {}
    for node in (node for node in editor.graph if op_of(node) == "Conv"):
        dims = (*editor.shape(node.outputs[0])[2:], *editor.shape(operand(node, 1)))
        work[node.name or ""] = magnitude(product(dims))
    return {name: amount / sum(work.values()) for name, amount in work.items()}


def find_sites(editor: Editor, grouped_convs: bool = True) -> list[Site]:
    partition, shares = Partition(), conv_shares(editor)
    # Backends do not carry a zero point through padding, so a site starts after it.
    movers = [node for node in editor.graph if moved_inputs(editor, node, padding=False)]
    for node in movers:
        for value in moved_inputs(editor, node):
            partition.join(value, node.outputs[0])
    convs: dict[Hashable, list[ir.Node]] = {}
    for node in filter(is_plain_conv, editor.graph):
        if grouped_convs or attribute(node, "group", 1) == 1:
            convs.setdefault(partition.find(operand(node)), []).append(node)
    sites = []
    for root, readers in convs.items():
        inside = [node for node in movers if partition.find(node.outputs[0]) == root]
        values = [operand(node) for node in readers]
        values += [value for node in inside for value in (*moved_inputs(editor, node), node.outputs[0])]
        sites.append(
            Site(
                tensors=tuple(dict.fromkeys(value.name or "" for value in values)),
                movers=tuple(node.name or "" for node in inside),
                convs=tuple(node.name or "" for node in readers),
                share=sum(shares[node.name or ""] for node in readers),
                is_zero_padded=any(map(_pads_its_input, readers)),
                is_image=all(_holds_pixels(value) for value in values),
            )
        )
    return sites


def _pads_its_input(conv: ir.Node) -> bool:
    return any(attribute(conv, "pads", ())) or "SAME" in attribute(conv, "auto_pad", "")


def _holds_pixels(value: ir.Value) -> bool:
    node = value.producer()
    if node is None:
        return value.dtype == ir.DataType.UINT8
    return op_of(node) in ("Cast", "Reshape", "Transpose", "Pad") and _holds_pixels(operand(node))
