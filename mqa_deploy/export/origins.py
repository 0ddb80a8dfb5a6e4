"""What a tensor was computed from, read off the trace that PyTorch is recording."""

from collections.abc import Iterator
from enum import Enum, auto

from torch import Tensor

from mqa_deploy.export.torch_internals import TracedValue

READS_SIZE = {"size", "numel"}
# For these operations, the position of the operand that gives at most a shape and a type, and none of its content.
SHAPE_OPERAND = {
    **dict.fromkeys(READS_SIZE, 0),
    **dict.fromkeys(["zeros_like", "ones_like", "full_like", "empty_like"], 0),
    **dict.fromkeys(["new_zeros", "new_ones", "new_full", "new_empty"], 0),
    **dict.fromkeys(["expand_as", "view_as", "reshape_as"], 1),
}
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
        self._images_id = TracedValue.of(images).id
        self._has_regular_shape: set[int] = set()

    def of(self, tensor: Tensor) -> Origin:
        if not isinstance(tensor, Tensor):  # the tracer hands some sizes out as plain numbers
            return Origin.SHAPES
        value = TracedValue.of(tensor)
        ancestors = list(_ancestors(value, set(), through_shapes=False))
        ops = {ancestor.op for ancestor in ancestors}
        if self._include_the_images(ancestors) or any(op.startswith(RANDOM) for op in ops):
            return Origin.DATA
        if ops.isdisjoint(SHAPE_OPERAND):
            return Origin.CONSTANTS
        if self._reads_irregular_shape(value):
            return Origin.DATA
        if ops <= READS_SIZE | SIZE_ARITHMETIC:
            return Origin.SIZES
        return Origin.SHAPES

    def _include_the_images(self, values: list[TracedValue]) -> bool:
        return any(value.id == self._images_id for value in values)

    def _reads_irregular_shape(self, value: TracedValue) -> bool:
        """Whether a size comes from something like `x[x > 0]`, whose length depends on the image."""
        seen = set(self._has_regular_shape)
        for ancestor in _ancestors(value, seen, through_shapes=True):
            if _is_shaped_by_data(ancestor):
                sources = list(_ancestors(ancestor, set(), through_shapes=False))
                if self._include_the_images(sources):
                    return True
        self._has_regular_shape = seen
        return False


def _is_shaped_by_data(value: TracedValue) -> bool:
    if value.op == "index":
        indices = value.operands[1].operands
        return any(index.is_boolean_tensor for index in indices)
    if value.op == "where":
        return len(value.operands) == 1  # this form lists the positions that are true
    return value.op.startswith(SHAPED_BY_DATA)


def _ancestors(start: TracedValue, seen: set[int], through_shapes: bool) -> Iterator[TracedValue]:
    """A value and all that it was computed from. Values in `seen` are skipped, and the others are added to it."""
    pending = [start]
    while pending:
        value = pending.pop()
        if value.id in seen:
            continue
        seen.add(value.id)
        yield value
        pending.extend(_sources(value, through_shapes))
        pending.extend(_writes_into(value))


def _sources(value: TracedValue, through_shapes: bool) -> list[TracedValue]:
    """The operands whose content goes into the value and, with `through_shapes`, those whose shape does."""
    operands = value.operands
    if value.op == "type_as":
        return operands[:1]
    if value.op in SHAPE_OPERAND and not through_shapes:
        del operands[SHAPE_OPERAND[value.op]]
    return operands


def _writes_into(value: TracedValue) -> Iterator[TracedValue]:
    """The results of in-place operations on a view of the value, such as `value[0] = other`."""
    for result in value.results_as_first_operand():
        if result.op in VIEWS:
            yield from _writes_into(result)
        elif result.op.endswith("_") and not result.op.endswith("__"):
            yield result
