"""Placing Q/DQ pairs so that backends fuse them into the layers around them.

A Q/DQ pair is a QuantizeLinear followed by a DequantizeLinear. It is how ONNX says that a tensor is held in INT8.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mqa_deploy.build.precision.int8.structure import Site
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.nodes import VIEW_OPS, made_by, only_reader, op_of, operand

Reader = tuple[ir.Node, int]
"""A node, and which of its inputs the tensor is."""


class Grid(NamedTuple):
    """The 256 values that a tensor is rounded to."""

    scale: np.ndarray
    zero: np.ndarray
    shift: float = 0.0
    """Taken off before rounding, to centre the tensor, and left for its readers to put back."""


def place_pairs(editor: Editor, site: Site, grid: Grid, carries_integers: bool) -> None:
    """Round each of the site's tensors where it is made.

    A backend that `carries_integers` through Concat and pooling would round again at a second pair after them, while
    any other needs one there.
    """
    by_name = ir.convenience.create_value_mapping(editor.graph)
    placer = _PairPlacer(editor, site, grid)
    for value in [by_name[name] for name in site.tensors]:
        producer = value.producer()
        if producer is None or producer.name not in site.movers:
            placer.round_computed(value, before_views=carries_integers)
        elif not carries_integers:
            placer.round_moved(value)


class _PairPlacer:
    def __init__(self, editor: Editor, site: Site, grid: Grid) -> None:
        self._editor, self._site = editor, site
        self._scale_and_zero = editor.const(grid.scale), editor.const(grid.zero)
        self._shift = editor.const(grid.shift, np.float32) if grid.shift else None

    def round_computed(self, value: ir.Value, before_views: bool) -> None:
        """A tensor that enters the site. Readers that do not take integers keep the unrounded one."""
        readers, others = self._readers_of(value)
        if before_views and not others:
            value = _before_views(value)
            readers = list(value.uses())
        if self._site.is_image and (cast := made_by(value, "Cast")):
            integers = operand(cast)  # pixels are integers already
        else:
            centred = value if self._shift is None else self._editor.op("Sub", value, self._shift)
            integers = self._editor.op("QuantizeLinear", centred, *self._scale_and_zero)
        self._connect(readers, self._editor.op("DequantizeLinear", integers, *self._scale_and_zero))

    def round_moved(self, value: ir.Value) -> None:
        """The result of a Concat or pooling inside the site. Its inputs were centred already."""
        readers, others = self._readers_of(value)
        integers = self._editor.op("QuantizeLinear", value, *self._scale_and_zero)
        rounded = self._editor.op("DequantizeLinear", integers, *self._scale_and_zero)
        self._connect(readers, rounded)
        if self._shift is not None:
            for reader, index in others:
                reader.replace_input_with(index, self._unshifted(rounded))

    def _readers_of(self, value: ir.Value) -> tuple[list[Reader], list[Reader]]:
        """Those that get the rounded tensor, and the others.

        Residual additions get it too, so that no layer has to write its result twice.
        """
        in_site = {*self._site.movers, *self._site.convs}
        readers: list[Reader] = [use for use in value.uses() if use.node.name in in_site or op_of(use.node) == "Add"]
        return readers, [use for use in value.uses() if use not in readers]

    def _connect(self, readers: list[Reader], rounded: ir.Value) -> None:
        """An addition needs the shift put back. A convolution has that in its bias, and a Concat passes it on."""
        for reader, index in readers:
            reader.replace_input_with(index, self._unshifted(rounded) if op_of(reader) == "Add" else rounded)

    def _unshifted(self, rounded: ir.Value) -> ir.Value:
        return rounded if self._shift is None else self._editor.op("Add", rounded, self._shift)


def _before_views(value: ir.Value) -> ir.Value:
    """The tensor that `value` merely rearranges. Rounding that one lets the rearranging move a quarter of the bytes."""
    while (view := made_by(value, *VIEW_OPS - {"Pad"})) and only_reader(operand(view)):
        value = operand(view)
    return value
