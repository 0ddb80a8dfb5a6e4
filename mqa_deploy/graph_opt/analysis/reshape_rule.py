"""The output shape of a Reshape. In its target, 0 copies an axis and -1 takes what is left, even when computed."""

from itertools import combinations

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


def reshaped(source: Shape, target: list[Dim], zero_copies: bool) -> Shape:
    if zero_copies and not _needs_whole_windows(source, target):
        target = [_copy_if_zero(source, axis, dim) for axis, dim in enumerate(target)]
    target = _fill_in_the_rest(product(source), target)
    require_equal(product(source), product(target))
    return tuple(target)


def _copy_if_zero(source: Shape, axis: int, dim: Dim) -> Dim:
    if axis < len(source):
        return compute("Where", compute("Equal", dim, 0), source[axis], dim)
    if at_most(0, dim):
        require_at_most(1, dim)  # there is no axis to copy
    return dim


def _fill_in_the_rest(total: Dim, target: list[Dim]) -> list[Dim]:
    filled = []
    for axis, dim in enumerate(target):
        if at_most(0, dim) or (dim != -1 and -1 in target):
            require_at_most(0, dim)
            filled.append(dim)
            continue
        others = product(target[:axis] + target[axis + 1 :])
        if dim == -1:
            require_at_most(1, others)
        filled.append(compute("Where", compute("Less", dim, 0), total // compute("Max", others, 1), dim))
    return filled


def _needs_whole_windows(source: Shape, target: list[Dim]) -> bool:
    """Whether this cuts sides into `side // window` windows, and fails unless they fit. If so, that is stated.

    No side grows by being rounded down to whole windows, so the totals agree only if none shrinks either.
    """
    windows = [dim for dim in target if isinstance(dim, int) and dim > 1]
    counts = [dim for dim in target if isinstance(dim, Sym) and not at_most(1, dim)]
    if not counts or not all(at_most(1, side) for side in source) or not all(at_most(0, dim) for dim in target):
        return False
    cuts = {
        axis: (side // window, window)
        for axis, side in enumerate(source)
        for window in windows
        if side // window in counts
    }
    rounded = [product(cuts[axis]) if axis in cuts else side for axis, side in enumerate(source)]
    if product(rounded) != product(target) or len({count for count, _ in cuts.values()}) != len(counts):
        return False
    some_counts = (set(some) for size in range(len(counts)) for some in combinations(counts, size + 1))
    if not all(_fails_with_no_window(source, target, cuts, zeros) for zeros in some_counts):
        return False
    for axis, cut in cuts.items():
        require_equal(source[axis], product(cut))
    return True


def _fails_with_no_window(source: Shape, target: list[Dim], cuts: dict[int, tuple[Dim, int]], zeros: set[Sym]) -> bool:
    """Whether the target is too large wherever just these counts are 0, and so copy an axis of the source."""
    copied = [axis for axis, dim in enumerate(target) if dim in zeros]
    if max(copied) >= len(source):
        return True
    asked = product(source[axis] if axis in copied else compute("Max", dim, 1) for axis, dim in enumerate(target))
    largest = list(source)
    for axis, (count, window) in cuts.items():
        if axis not in copied:
            largest[axis] = window - 1 if count in zeros else (2 * window - 1) * compute("Max", count, 1)
    return at_most(product(largest) + 1, asked)
