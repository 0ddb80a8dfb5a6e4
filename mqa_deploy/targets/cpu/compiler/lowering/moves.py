"""Nodes that only move data. None of them becomes a step: each just changes how later steps find their inputs."""

from dataclasses import replace

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.dims import Dim, slice_bounds
from mqa_deploy.graph_opt.analysis.view_chains import extend
from mqa_deploy.graph_opt.nodes import Declined, attribute, constant, op_of, operand, operands, optional
from mqa_deploy.targets.cpu.compiler.lowering.maps import Map, Role, Tensor
from mqa_deploy.targets.cpu.compiler.lowering.state import Lowering
from mqa_deploy.targets.cpu.compiler.program import MAX_WINDOW, Pick

# The pairs of Resize's coordinate and rounding modes under which a whole factor just repeats each pixel.
REPEATING_MODES = {
    ("asymmetric", "floor"),
    ("half_pixel", "round_prefer_floor"),
    ("half_pixel", "round_prefer_ceil"),
    ("pytorch_half_pixel", "round_prefer_floor"),
}


def lower_view(lowering: Lowering, node: ir.Node) -> None:
    """A cut or padding along the map's own axes gives a new map. Anything else gives a new view of the same map."""
    tensor = lowering.tensor(operand(node), [node])
    for output in node.outputs:
        cuts = _cuts(lowering, node, output)
        if cuts and all(_can_cut(tensor, axis, start, size) for axis, (start, size) in cuts.items()):
            map = tensor.map
            for axis, (start, size) in cuts.items():
                map = _cut(lowering, map, tensor.roles[axis], start, size)
            lowering.record(output, tensor.with_map(map, lowering.editor.shape(output)))
        else:
            view = extend(lowering.editor, tensor.view, output)
            lowering.record(output, Tensor(tensor.map, view, tensor.is_private and len(node.outputs) == 1))


def _cuts(lowering: Lowering, node: ir.Node, output: ir.Value) -> dict[int, tuple[Dim, Dim]]:
    """The (start, size) that the node takes of each axis that it changes, if it is a cut or a zero padding."""
    editor, op = lowering.editor, op_of(node)
    call, before, after = editor.shapes.call(node), editor.shape(operand(node)), editor.shape(output)
    starts: dict[int, Dim] = {}
    if op == "Split":
        axis = attribute(node, "axis", 0) % len(before)
        starts = {axis: sum(editor.shape(part)[axis] for part in node.outputs[: output.index()])}
    elif op == "Slice" and all(cut.step == 1 for cut in call.slices()):
        starts = {cut.axis: slice_bounds(cut.start, cut.end, before[cut.axis])[0] for cut in call.slices()}
    elif op == "Pad" and attribute(node, "mode", "constant") == "constant" and call.numbers(2, [0]) == [0]:
        starts = {axis: 0 - ahead for axis, ahead, _ in call.pads()}
    return {axis: (start, after[axis]) for axis, start in starts.items() if (start, after[axis]) != (0, before[axis])}


def _can_cut(tensor: Tensor, axis: int, start: Dim, size: Dim) -> bool:
    if tensor.roles[axis] == "channels":
        return isinstance(start, int) and isinstance(size, int) and 0 <= start < start + size <= tensor.map.channels
    return tensor.roles[axis] is not None


def _cut(lowering: Lowering, map: Map, role: Role | None, start: Dim, size: Dim) -> Map:
    assert role is not None
    if role == "channels":
        return map.cut(slice(start, start + size))
    piece = lowering.assembler.size(start), lowering.assembler.size(size)
    return map.picked(role, Pick((piece,)), size)


def lower_cast(lowering: Lowering, node: ir.Node) -> None:
    if attribute(node, "to") != ir.DataType.FLOAT:
        raise Declined("kernels compute in floats")
    lowering.record(node.outputs[0], lowering.tensor(operand(node), [node]))


def lower_concat(lowering: Lowering, node: ir.Node) -> None:
    shape = lowering.editor.shape(node.outputs[0])
    axis = attribute(node, "axis") % len(shape)
    known = [lowering.tensors[value] for value in operands(node) if value in lowering.tensors]
    if not known:
        raise Declined("its inputs are computed by OpenVINO")
    first, role = known[0], known[0].roles[axis]
    if first.is_channels_first and role == "channels":
        maps = [lowering.feature_map(value) for value in operands(node)]
    elif role and len(known) == len(node.inputs) and all(one.roles == first.roles for one in known):
        maps = [one.map for one in known]
    else:
        raise Declined("its inputs are not maps of one layout")
    if role != "channels":
        joined = _pieces_joined(maps, role, shape[axis])
    elif len({(one.height, one.width) for one in maps}) == 1:
        joined = Map.joined(maps)
    else:
        raise Declined("its inputs' pixels are grouped in different ways")
    lowering.record(node.outputs[0], first.with_map(joined, shape))


def _pieces_joined(maps: list[Map], role: Role, length: Dim) -> Map:
    """Cuts of one map in a new order, which is how a roll is exported."""
    sources, picks = zip(*(one.without_last_pick(role) for one in maps), strict=True)
    if len(set(sources)) != 1 or any(pick.repeat != 1 for pick in picks):
        raise Declined("it joins the pixels of different maps")
    pieces = tuple(piece for pick in picks for piece in pick.pieces)
    return replace(maps[0], parts=sources[0]).picked(role, Pick(pieces), length)


def lower_resize(lowering: Lowering, node: ir.Node) -> None:
    scales = constant(optional(node, 2))
    coordinates = attribute(node, "coordinate_transformation_mode", "half_pixel")
    rounding = attribute(node, "nearest_mode", "round_prefer_floor")
    if attribute(node, "mode", "nearest") != "nearest" or (coordinates, rounding) not in REPEATING_MODES:
        raise Declined("it interpolates")
    if scales is None or list(scales[:-2]) != [1, 1] or not set(scales) <= set(range(1, MAX_WINDOW + 1)):
        raise Declined("it does not enlarge a map by a fixed whole factor")
    map, size = lowering.feature_map(operand(node)), lowering.assembler.size
    down, across = int(scales[2]), int(scales[3])
    map = map.picked("rows", Pick(((0, size(map.height)),), down), map.height * down)
    map = map.picked("columns", Pick(((0, size(map.width)),), across), map.width * across)
    lowering.record(node.outputs[0], Tensor.channels_first(map))
