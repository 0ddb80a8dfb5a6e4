"""What the lowering knows of a tensor: which steps made its numbers, and how they have been rearranged since."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.dims import Dim, Shape
from mqa_deploy.graph_opt.analysis.feature_maps import TO_NHWC
from mqa_deploy.graph_opt.analysis.views import View
from mqa_deploy.graph_opt.nodes import Declined
from mqa_deploy.targets.cpu.compiler.program import Format, Kernel, MapView, Pick

Role = Literal["channels", "rows", "columns"]
CHANNELS_FIRST: tuple[Role | None, ...] = (None, "channels", "rows", "columns")
CHANNELS_LAST: tuple[Role | None, ...] = (None, "rows", "columns", "channels")
# Views need a source. Ours are all of a Map, whose elements they number as [1, channels, height, width].
THE_MAP = ir.Value(name="map")


@dataclass(eq=False)
class Origin:
    """A map that a kernel computes, or that is in memory already. It is stored in each format that readers want."""

    height: Dim
    width: Dim
    channels: int
    kernel: Kernel | None
    stored: dict[Format, MapView] = field(default_factory=dict)


@dataclass(frozen=True)
class Part:
    """Some channels of an origin."""

    origin: Origin
    first_channel: int
    channels: int
    rows: tuple[Pick, ...] = ()
    columns: tuple[Pick, ...] = ()
    format: Format | None = None
    """What the quantised graph holds it in, if it says."""

    @property
    def is_whole(self) -> bool:
        return self.channels == self.origin.channels and not self.rows and not self.columns


@dataclass(frozen=True)
class Map:
    """A feature map, as parts side by side along the channels. Concat and Split only change that list."""

    height: Dim
    width: Dim
    parts: tuple[Part, ...]

    @classmethod
    def of(cls, origin: Origin, format: Format | None = None) -> "Map":
        return cls(origin.height, origin.width, (Part(origin, 0, origin.channels, format=format),))

    @classmethod
    def joined(cls, maps: list["Map"]) -> "Map":
        return replace(maps[0], parts=tuple(part for one in maps for part in one.parts))

    @property
    def channels(self) -> int:
        return sum(part.channels for part in self.parts)

    @property
    def view(self) -> View:
        return View.of(THE_MAP, (1, self.channels, self.height, self.width))

    def each_part(self) -> Iterator[tuple[slice, "Map"]]:
        """Each part as a map of its own, with the channels that it covers."""
        start = 0
        for part in self.parts:
            yield slice(start, start + part.channels), replace(self, parts=(part,))
            start += part.channels

    def cut(self, wanted: slice) -> "Map":
        parts = []
        for (covered, _), part in zip(self.each_part(), self.parts, strict=True):
            start, stop = max(covered.start, wanted.start), min(covered.stop, wanted.stop)
            if start < stop:
                first = part.first_channel + start - covered.start
                parts.append(replace(part, first_channel=first, channels=stop - start))
        return replace(self, parts=tuple(parts))

    def picked(self, role: Role, pick: Pick, new_length: Dim) -> "Map":
        if role == "rows":
            return Map(new_length, self.width, tuple(replace(one, rows=(*one.rows, pick)) for one in self.parts))
        return Map(self.height, new_length, tuple(replace(one, columns=(*one.columns, pick)) for one in self.parts))

    def without_last_pick(self, role: Role) -> tuple[tuple[Part, ...], Pick]:
        """The parts as they were before the latest choice of rows or columns, and that choice."""
        picks = [part.rows if role == "rows" else part.columns for part in self.parts]
        if not all(picks) or len({one[-1] for one in picks}) != 1:
            raise Declined("the map is not a cut of another")
        if role == "rows":
            return tuple(replace(part, rows=part.rows[:-1]) for part in self.parts), picks[0][-1]
        return tuple(replace(part, columns=part.columns[:-1]) for part in self.parts), picks[0][-1]

    def held_as(self, format: Format | None) -> "Map":
        return replace(self, parts=tuple(replace(part, format=format) for part in self.parts))


@dataclass(frozen=True)
class Tensor:
    """One of the graph's values, as a view of a map."""

    map: Map
    view: View
    is_private: bool = False
    """Whether nothing else can read its origin, so that the kernel which makes it may go on to change it."""

    @classmethod
    def channels_first(cls, map: Map, is_private: bool = False) -> "Tensor":
        return cls(map, map.view, is_private)

    @classmethod
    def channels_last(cls, map: Map, shape: Shape, is_private: bool = False) -> "Tensor":
        """`shape` may group the pixels in any way, such as [1, height * width, channels]."""
        return cls(map, map.view.transpose(TO_NHWC).reshape(shape), is_private)

    @property
    def is_channels_first(self) -> bool:
        return self.view == self.map.view

    @property
    def is_channels_last(self) -> bool:
        in_memory = self.map.view.transpose(TO_NHWC)
        is_in_order = self.view.is_whole and self.view.runs == in_memory.runs
        return is_in_order and self.view.shape[-1:] == (self.map.channels,)

    @property
    def roles(self) -> tuple[Role | None, ...]:
        """What each of the tensor's axes is to the map."""
        if self.is_channels_first:
            return CHANNELS_FIRST
        if self.view == self.map.view.transpose(TO_NHWC):
            return CHANNELS_LAST
        others = (None,) * (len(self.view.shape) - 1)
        return (*others, "channels" if self.is_channels_last else None)

    @property
    def channel_axis(self) -> int:
        if "channels" not in self.roles:
            raise Declined("the tensor's channels are mixed with its pixels")
        return self.roles.index("channels")

    def with_map(self, map: Map, shape: Shape) -> "Tensor":
        """Another map, with its channels where this tensor has them."""
        if self.is_channels_first:
            return Tensor.channels_first(map)
        return Tensor.channels_last(map, shape)
