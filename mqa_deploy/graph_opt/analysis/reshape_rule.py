"""The output shape of a Reshape. In its target, 0 copies an axis and -1 takes what is left, even when computed."""

from itertools import combinations
from typing import NamedTuple

from mqa_deploy.graph_opt.analysis.dims import (
    Dim,
    Shape,
    Sym,
    at_most,
    compute,
    product,
    require_at_most,
    require_equal,
)


class _Windows(NamedTuple):
    """A side that is cut into windows."""

    number: Dim
    size: int


def reshaped(source: Shape, target: list[Dim], zero_copies: bool) -> Shape:
    if zero_copies:
        if cuts := _windows_that_must_fit(source, target):
            for axis, windows in cuts.items():
                require_equal(source[axis], windows.number * windows.size)
        else:
            target = [_copy_if_zero(source, axis, dim) for axis, dim in enumerate(target)]
    target = _fill_in_the_rest(product(source), target)
    require_equal(product(source), product(target))
    return tuple(target)


def _copy_if_zero(source: Shape, axis: int, dim: Dim) -> Dim:
    if axis < len(source):
        return compute("Where", compute("Equal", dim, 0), source[axis], dim)
    if at_most(0, dim):
        require_at_most(1, dim)  # There is no axis to copy.
    return dim


def _fill_in_the_rest(total: Dim, target: list[Dim]) -> list[Dim]:
    """Replace a -1, and any computed size that may turn out to be -1."""
    filled = []
    for axis, dim in enumerate(target):
        another_takes_the_rest = dim != -1 and -1 in target
        if at_most(0, dim) or another_takes_the_rest:
            require_at_most(0, dim)
            filled.append(dim)
            continue
        others = product(target[:axis] + target[axis + 1 :])
        if dim == -1:
            require_at_most(1, others)
        filled.append(compute("Where", compute("Less", dim, 0), total // compute("Max", others, 1), dim))
    return filled


def _windows_that_must_fit(source: Shape, target: list[Dim]) -> dict[int, _Windows]:
    """The source's axes that are cut into `side // window` windows, if the Reshape fails unless they fit exactly.

    Such a count is 0 on a small map, and Reshape would read that as "copy this axis". To rule that out, we show that
    the Reshape fails there too. Elsewhere no side grows by being rounded down to whole windows, so the totals agree
    only if none shrinks either.
    """
    counts = [dim for dim in target if isinstance(dim, Sym) and not at_most(1, dim)]
    if not counts or not all(at_most(1, side) for side in source) or not all(at_most(0, dim) for dim in target):
        return {}
    window_sizes = [dim for dim in target if isinstance(dim, int) and dim > 1]
    cuts = {}
    for axis, side in enumerate(source):
        for size in window_sizes:
            if side // size in counts:
                cuts[axis] = _Windows(side // size, size)

    rounded_down = [product(cuts[axis]) if axis in cuts else side for axis, side in enumerate(source)]
    explains_every_count = len({windows.number for windows in cuts.values()}) == len(counts)
    if product(rounded_down) != product(target) or not explains_every_count:
        return {}
    for how_many in range(1, len(counts) + 1):
        for zeros in combinations(counts, how_many):
            if not _fails_with_no_window(source, target, cuts, set(zeros)):
                return {}
    return cuts


def _fails_with_no_window(source: Shape, target: list[Dim], cuts: dict[int, _Windows], zeros: set[Sym]) -> bool:
    """Whether the target is too large wherever just these counts are 0, and so copy an axis of the source."""
    copied = [axis for axis, dim in enumerate(target) if dim in zeros]
    if max(copied) >= len(source):
        return True
    asked = product(source[axis] if axis in copied else compute("Max", dim, 1) for axis, dim in enumerate(target))
    largest_source = list(source)
    for axis, windows in cuts.items():
        if axis in copied:
            continue
        if windows.number in zeros:
            largest_source[axis] = windows.size - 1
        else:  # The side is at most `number * size + size - 1`, and this bounds that by a multiple of `number`.
            largest_source[axis] = (2 * windows.size - 1) * compute("Max", windows.number, 1)
    return at_most(product(largest_source) + 1, asked)
