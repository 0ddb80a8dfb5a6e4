"""Finding the values that a trace freezes.

A trace records tensor operations only. Where the code turns a tensor into a Python value, as `if` and `int()` do, the
trace keeps whatever followed from that one value. During a trace, sizes are tensors too.
"""

import ast
import inspect
import linecache
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mqa_deploy.export.origins import Origin, Origins

TO_TRUTH = {"__bool__", "is_nonzero", "_assert"}
TO_PYTHON = (
    TO_TRUTH
    | {"__int__", "__float__", "__complex__", "__index__", "__len__", "item", "tolist", "numpy", "__array__"}
    | {"equal", "allclose", "__contains__", "tensor"}
)


class SourceLine(NamedTuple):
    file: str
    number: int
    function: str

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.number).strip()
        return f"{self.function}, line {self.number} of {Path(self.file).name}" + (f" ({code})" if code else "")

    @property
    def is_assertion(self) -> bool:
        """Whether the line can only stop the program: it is in an `assert`, or in the test of `if ...: raise`."""
        try:
            tree = ast.parse("".join(linecache.getlines(self.file)))
        except SyntaxError:  # the file was edited after it was imported
            return False
        tests = [node.test for node in ast.walk(tree) if isinstance(node, ast.Assert)]
        for node in ast.walk(tree):
            if isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise):
                tests.append(node.test)
        return any(test.lineno <= self.number <= (test.end_lineno or 0) for test in tests)


class FrozenValues(TorchFunctionMode):
    """While a model is traced inside this context, sorts what it freezes by what that was computed from."""

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self._origins = Origins(images)
        self.sizes: list[Tensor] = []
        """Single numbers or truth values that are computed from sizes alone."""
        self.from_data: list[SourceLine] = []
        self.has_others = False
        """Whether something else was frozen that may vary with the input's shape."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__get__" and function.__self__ is Tensor.data:
            return args[0].detach()  # the same thing, but `.data` would leave the trace unnoticed
        if name == "as_tensor" and args and not isinstance(args[0], Tensor):
            name = "tensor"  # it copies the numbers out of a list
        if name not in TO_PYTHON:
            return function(*args, **kwargs or {})
        with warnings.catch_warnings(record=True) as caught:  # what is accounted for here needs no warning
            warnings.simplefilter("always")
            result = function(*args, **kwargs or {})
            if name == "__index__":
                # PyTorch calls this itself to parse a size that it does trace, and mutes the tracer meanwhile.
                # The call never warns, so `int` tells the two cases apart.
                int(args[0])
                if not caught:
                    return result
            for tensor in [args[0].shape[0]] if name == "__len__" else tensors_in([args, kwargs]):
                self._record(tensor, name)
        return result

    def _record(self, tensor: Tensor, conversion: str) -> None:
        origin = self._origins.of(tensor)
        if origin is Origin.DATA:
            line = _calling_line()
            if conversion != "_assert" and not line.is_assertion:
                self.from_data.append(line)
        elif origin is Origin.SIZES and tensor.ndim == 0:
            self.sizes.append(tensor != 0 if conversion in TO_TRUTH and tensor.dtype != torch.bool else tensor.clone())
        elif origin is not Origin.CONSTANTS:
            self.has_others = True


def tensors_in(item: Any) -> Iterator[Tensor]:
    """Looks inside lists, tuples and dictionaries."""
    if isinstance(item, Tensor):
        yield item
    elif isinstance(item, list | tuple | dict):
        for part in item.values() if isinstance(item, dict) else item:
            yield from tensors_in(part)


def _calling_line() -> SourceLine:
    """The innermost line that is neither PyTorch's nor this file's."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module != __name__ and module.partition(".")[0] != "torch":
            owner = f"{type(frame.f_locals['self']).__name__}." if "self" in frame.f_locals else ""
            return SourceLine(frame.f_code.co_filename, frame.f_lineno, owner + frame.f_code.co_name)
        frame = frame.f_back
    raise AssertionError("a model is always called from somewhere")
