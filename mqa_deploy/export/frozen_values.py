"""Finding the values that a trace freezes.

A trace records tensor operations only. Where the code turns a tensor into a Python value, as `if` and `int()` do, the
trace keeps whatever followed from that one value. During a trace, sizes are tensors too.
"""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mqa_deploy.export.origins import Origin, Origins
from mqa_deploy.export.source_lines import (
    SourceLine,
    calling_line,
    can_catch_errors,
    is_called_by_trusted_library,
    is_in_assertion,
)
from mqa_deploy.export.tensors import tensors_in

# The functions that take a tensor's values out of the trace, by what they make of them.
TO_TRUTH = {"__bool__", "is_nonzero", "_assert"}
TO_NUMBER = {"__int__", "__float__", "__complex__", "__index__", "__len__", "item"}
TO_COMPARISON = {"equal", "allclose", "__contains__"}
TO_TEXT = {"__format__", "__repr__"}
TO_COPY = {"tolist", "numpy", "__array__", "__dlpack__", "__deepcopy__", "__reduce_ex__", "tensor", "new_tensor"}
CONVERSIONS = TO_TRUTH | TO_NUMBER | TO_COMPARISON | TO_TEXT | TO_COPY
# These trace a tensor that they are given, but copy the numbers out of a list of tensors.
LIST_CONVERSIONS = {"as_tensor", "asarray"}


class FrozenValues(TorchFunctionMode):
    """While a model is traced inside this context, sorts what it freezes by what that was computed from."""

    def __init__(self, origins: Origins) -> None:
        super().__init__()
        self._origins = origins
        self.sizes: list[Tensor] = []
        """Single numbers or truth values that are computed from sizes alone."""
        self.from_data: list[SourceLine] = []
        """The lines that turn the image's content into a Python value."""
        self.has_others = False
        """Whether something else was frozen that may vary with the input's shape."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        kwargs = kwargs or {}
        if name == "__get__" and function.__self__ is Tensor.data:
            return args[0].detach()  # the same thing, but `.data` would leave the trace unnoticed
        if name in CONVERSIONS or (name in LIST_CONVERSIONS and not _is_given_a_tensor(args, kwargs)):
            return self._convert(name, function, args, kwargs)
        for tensor in _copied_from_lists(name, args):
            self._record(tensor, name)
        return function(*args, **kwargs)

    def note_hashed(self, tensor: Tensor) -> None:
        """A traced size hashes by identity, so `size in {3, 6}` is false in the trace whatever the size is."""
        if tensor.ndim > 0 or is_called_by_trusted_library():
            return
        if self._origins.of(tensor) in (Origin.SIZES, Origin.SHAPES):
            self._record(tensor, "__hash__")
            self.has_others = True

    def _convert(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with warnings.catch_warnings(record=True) as caught:  # what is accounted for here needs no warning
            warnings.simplefilter("always")
            result = function(*args, **kwargs)
            if name == "__index__":
                # PyTorch calls this itself to parse a size that it does trace, and mutes the tracer meanwhile.
                # The call never warns, so `int` tells the two cases apart.
                int(args[0])
                if not caught:
                    return result
            for tensor in _converted_tensors(name, args, kwargs):
                self._record(tensor, name)
        return result

    def _record(self, tensor: Tensor, conversion: str) -> None:
        origin = self._origins.of(tensor)
        if origin is Origin.CONSTANTS:
            return
        if origin is Origin.DATA:
            if not _only_stops_the_program(conversion):
                self.from_data.append(calling_line())
            return
        is_single_size = origin is Origin.SIZES and tensor.ndim == 0
        if is_single_size:
            self.sizes.append(_value_kept(tensor, conversion))
        # The text of a traced size, such as "tensor(3)", need not be the text of the number.
        if not is_single_size or conversion in TO_TEXT:
            self.has_others = True


def _is_given_a_tensor(args: Any, kwargs: dict[str, Any]) -> bool:
    return any(isinstance(argument, Tensor) for argument in [*args, *kwargs.values()])


def _converted_tensors(name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    if name == "__len__":
        return [args[0].shape[0]]
    if name == "new_tensor":  # the tensor that it is called on gives only its type
        return list(tensors_in([args[1:], kwargs]))
    return list(tensors_in([args, kwargs]))


def _copied_from_lists(name: str, args: Any) -> list[Tensor]:
    """The tensors whose numbers an otherwise traced call copies, as in `x[:, [i, j]]` and `x.new([i, j])`."""
    if name == "new":
        parts = args[1:]
    elif name in ("__getitem__", "__setitem__"):
        parts = args[1] if isinstance(args[1], tuple) else [args[1]]
    else:
        return []
    return list(tensors_in([part for part in parts if isinstance(part, list)]))


def _only_stops_the_program(conversion: str) -> bool:
    """An assertion decides nothing about the outputs, unless the model catches its error."""
    return (conversion == "_assert" or is_in_assertion()) and not can_catch_errors()


def _value_kept(size: Tensor, conversion: str) -> Tensor:
    """`if size:` takes the same path for every size but 0, so only its truth is kept."""
    if conversion in TO_TRUTH and size.dtype != torch.bool:
        return size != 0
    return size.clone()
