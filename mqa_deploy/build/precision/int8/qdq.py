"""Where a site's Q/DQ pairs go, so that backends fuse them into the layers that make its tensors."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mqa_deploy.build.precision.int8.structure import Site
from mqa_deploy.graph_opt.editor import Editor
from mqa_deploy.graph_opt.nodes import VIEW_OPS, made_by, only_reader, op_of, operand


class Grid(NamedTuple):
    """`shift` is taken off before rounding, and left for the readers to put back."""

    scale: np.ndarray
    zero: np.ndarray
    shift: float = 0.0


def place_pairs(editor: Editor, site: Site, grid: Grid, carries_integers: bool) -> None:
    """Round each of the site's tensors where it is made.

    Residual additions read the rounded tensor too, so that no layer has to write its result twice. OpenVINO carries
    integers through Concat and pooling by itself and would round again at a second pair; TensorRT wants one there.
    """
    by_name = ir.convenience.create_value_mapping(editor.graph)
    scale, zero, shift = editor.const(grid.scale), editor.const(grid.zero), editor.const(grid.shift, np.float32)
    for value in [by_name[name] for name in site.tensors]:
        producer = value.producer()
        is_moved = producer is not None and producer.name in site.movers
        if is_moved and carries_integers:
            continue
        readers = [use for use in value.uses() if _reads_integers(use.node, site)]
        others = [use for use in value.uses() if use not in readers]
        while carries_integers and (view := made_by(value, *VIEW_OPS - {"Pad"})) and only_reader(operand(view)):
            if others:
                break
            value = operand(view)
            readers = list(value.uses())
        cast = made_by(value, "Cast") if site.is_image else None
        centred = editor.op("Sub", value, shift) if grid.shift and not is_moved else value
        integers = operand(cast) if cast else editor.op("QuantizeLinear", centred, scale, zero)
        rounded = editor.op("DequantizeLinear", integers, scale, zero)
        for reader, index in readers:
            restores = grid.shift and op_of(reader) == "Add"  # a convolution does so in its bias
            reader.replace_input_with(index, editor.op("Add", rounded, shift) if restores else rounded)
        for reader, index in others if is_moved and grid.shift else ():
            reader.replace_input_with(index, editor.op("Add", rounded, shift))


def _reads_integers(node: ir.Node, site: Site) -> bool:
    return node.name in site.movers or node.name in site.convs or op_of(node) == "Add"
