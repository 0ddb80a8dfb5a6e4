"""Writing the network's outputs, and computing their other branches only around the anchors that score high enough."""

from typing import NamedTuple

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.dims import Dim
from mqa_deploy.graph_opt.nodes import attribute, made_by, operands
from mqa_deploy.targets.cpu.compiler.lowering.maps import Map
from mqa_deploy.targets.cpu.compiler.lowering.state import Lowering
from mqa_deploy.targets.cpu.compiler.program import (
    BYTES,
    FLOATS,
    MAX_WINDOW,
    Combine,
    Conv,
    Demand,
    Dense,
    MapView,
    Mark,
    PerChannel,
    Size,
    Step,
)


class Written(NamedTuple):
    """An output, and where each level of the head lies in it. There are no levels if OpenVINO computes it."""

    tensor: Dense
    levels: list[MapView]
    level_sides: list[tuple[Dim, Dim]]


def write_output(lowering: Lowering, output: ir.Value) -> Written:
    assembler = lowering.assembler
    maps = _levels_of(lowering, output)
    if not maps:
        return Written(lowering.dense(output), [], [])
    tensor = assembler.dense(FLOATS, lowering.editor.shape(output))
    sides = [(map.height, map.width) for map in maps]
    levels = _level_views(lowering, tensor, sides, maps[0].channels)
    for map, level in zip(maps, levels, strict=True):
        assembler.write(map if len(map.parts) == 1 else Map.of(assembler.gathered(map)), level)
    return Written(tensor, levels, sides)


def _levels_of(lowering: Lowering, output: ir.Value) -> list[Map]:
    concat = made_by(output, "Concat")
    values = operands(concat) if concat and attribute(concat, "axis") in (1, -2) else [output]
    tensors = [lowering.tensors.get(value) for value in values]
    maps = [tensor.map for tensor in tensors if tensor and tensor.is_channels_last]
    return maps if len(maps) == len(values) else []


def _level_views(lowering: Lowering, tensor: Dense, sides: list[tuple[Dim, Dim]], channels: int) -> list[MapView]:
    views = []
    start: Dim = 0
    for height, width in sides:
        views.append(lowering.assembler.view_of(tensor.buffer, height, width, channels, start))
        start = start + height * width * channels
    return views


def compute_on_demand(lowering: Lowering, scores: Written, others: list[Written]) -> Dense | None:
    """Adds the steps that mark anchors, and puts the steps that can use the marks behind them. Returns the marks."""
    if not scores.levels or any(one.level_sides != scores.level_sides for one in others):
        return None
    assembler = lowering.assembler
    tensor = assembler.dense(BYTES, (sum(height * width for height, width in scores.level_sides),))
    marks = _level_views(lowering, tensor, scores.level_sides, 1)
    wanted: dict[tuple[int, Size], Demand | None] = {}
    for output in others:
        for level, level_marks in zip(output.levels, marks, strict=True):
            wanted[level.buffer, level.start] = Demand(level_marks, 0)
    _pass_demands_back(assembler.steps, wanted)

    on_demand = [step for step in assembler.steps if getattr(step, "demand", None)]
    assembler.steps[:] = [step for step in assembler.steps if not getattr(step, "demand", None)]
    assembler.layer = "anchors above the threshold"
    for logits, level_marks, sides in zip(scores.levels, marks, scores.level_sides, strict=True):
        assembler.kernel(Mark, *sides, 1, source=logits, stores=[level_marks])
    assembler.steps += on_demand
    return tensor


def _pass_demands_back(steps: list[Step], of_outputs: dict[tuple[int, Size], Demand | None]) -> None:
    """From the last step to the first. None stands for a demand for every pixel."""
    of_buffers: dict[int, list[Demand | None]] = {}
    for step in reversed(steps):
        on_sources = None
        if isinstance(step, Conv | PerChannel):
            demands = [
                demand
                for store in step.stores
                for demand in of_buffers.get(store.buffer) or [of_outputs.get((store.buffer, store.start))]
            ]
            step.demand = _widest(demands)
            on_sources = _demand_on_sources(step)
        for buffer in step.buffers_read():
            of_buffers.setdefault(buffer, []).append(on_sources)


def _widest(demands: list[Demand | None]) -> Demand | None:
    known = [demand for demand in demands if demand]
    if len(known) != len(demands) or len({demand.marks for demand in known}) != 1:
        return None
    return max(known, key=lambda demand: demand.radius)


def _demand_on_sources(step: Conv | PerChannel) -> Demand | None:
    window = step.window
    views = [*step.inputs(), *(one.other for one in step.finish if isinstance(one, Combine))]
    is_aligned = all(
        (view.height, view.width) == (step.height, step.width) and not view.rows and not view.columns for view in views
    )
    if step.demand is None or window.stride != (1, 1) or not is_aligned:
        return None
    reach = max(max(window.padding[axis], window.extent(axis, 1) - 1 - window.padding[axis]) for axis in (0, 1))
    radius = step.demand.radius + reach
    return Demand(step.demand.marks, radius) if radius <= MAX_WINDOW else None
