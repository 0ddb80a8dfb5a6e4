"""What a tensor was computed from, read off the trace that PyTorch is recording."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

READS_SIZE = {"size", "numel"}
# These take only a shape or a type from their first operand.
READS_SHAPE = {"zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty"}
RANDOM = ("rand", "bernoulli", "multinomial", "normal", "uniform", "poisson", "exponential")
SHAPED_BY_DATA = ("nonzero", "argwhere", "masked_select", "unique", "_unique", "bincount")
VIEWS = {"select", "slice", "narrow", "view", "reshape", "flatten", "permute", "transpose", "squeeze", "unsqueeze"}
# Only what ONNX can express for integers, since these are exported to be analysed.
SIZE_ARITHMETIC = (
    {"Constant", "NumToTensor", "Int", "ScalarImplicit", "to", "clone", "detach"}
    | {"neg", "add", "sub", "rsub", "mul", "div", "floor_divide", "remainder"}
    | {"eq", "ne", "lt", "le", "gt", "ge"}
)


class Origin(Enum):
    CONSTANTS = auto()
    """Weights and plain numbers."""
    SIZES = auto()
    """Plain arithmetic on sizes."""
    SHAPES = auto()
    """Anything else that varies with the input's shape but not with its content, such as a mask."""
    DATA = auto()
    """The image's content, or random numbers."""


class Origins:
    def __init__(self, images: Tensor) -> None:
        self._images = _traced(images).unique()
        self._has_regular_shape: set[int] = set()

    def of(self, tensor: Tensor) -> Origin:
        if not isinstance(tensor, Tensor):  # the tracer hands some sizes out as plain numbers
            return Origin.SHAPES
        values = list(_ancestors(_traced(tensor), set(), through_shapes=False))
        ops = {_op(value.node()) for value in values}
        if any(value.unique() == self._images for value in values) or any(op.startswith(RANDOM) for op in ops):
            return Origin.DATA
        if not ops & (READS_SIZE | READS_SHAPE):
            return Origin.CONSTANTS
        if self._reads_irregular_shape(tensor):
            return Origin.DATA
        return Origin.SIZES if ops <= READS_SIZE | SIZE_ARITHMETIC else Origin.SHAPES

    def _reads_irregular_shape(self, tensor: Tensor) -> bool:
        """Whether a size comes from something like `x[x > 0]`, whose length depends on the image."""
        seen = set(self._has_regular_shape)
        for value in _ancestors(_traced(tensor), seen, through_shapes=True):
            if _is_shaped_by_data(value.node()):
                sources = _ancestors(value, set(), through_shapes=False)
                if any(source.unique() == self._images for source in sources):
                    return True
        self._has_regular_shape = seen
        return False


def _traced(tensor: Tensor) -> Any:
    return torch._C._get_value_trace(tensor)  # type: ignore[attr-defined]


def _op(node: Any) -> str:
    return node.kind().partition("::")[2]


def _is_shaped_by_data(node: Any) -> bool:
    if _op(node) == "index":
        indices = node.inputsAt(1).node().inputs()
        return any(index.isCompleteTensor() and index.type().scalarType() == "Bool" for index in indices)
    return _op(node).startswith(SHAPED_BY_DATA) or (_op(node) == "where" and node.inputsSize() == 1)


def _ancestors(start: Any, seen: set[int], through_shapes: bool) -> Iterator[Any]:
    """A traced value and all that it was computed from, but for those in `seen`, to which they are added."""
    pending = [start]
    while pending:
        value = pending.pop()
        if value.unique() in seen:
            continue
        seen.add(value.unique())
        yield value
        sources = list(value.node().inputs())
        if not through_shapes and _op(value.node()) in READS_SIZE | READS_SHAPE:
            sources = sources[1:]
        pending += [*sources, *_writes_into(value)]


def _writes_into(value: Any) -> Iterator[Any]:
    """The results of in-place operations on a view of the value, such as `value[0] = other`."""
    for use in value.uses():
        if use.offset == 0 and _op(use.user) in VIEWS:
            yield from _writes_into(use.user.output())
        elif use.offset == 0 and _op(use.user).endswith("_") and not _op(use.user).endswith("__"):
            yield from use.user.outputs()
