"""Sizes that depend on the input's shape.

A varying size is kept as its values over thousands of sampled input shapes, with a recipe that computes it in the
graph. Equality and divisibility are read off the samples, so padding, rounding and strides need no algebra.
"""

import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, TypeAlias

import numpy as np


def _divide(a: Any, b: Any) -> Any:
    """ONNX's Div, which rounds integers towards zero."""
    if np.result_type(a, b).kind == "f":
        return a / b
    return np.abs(a) // np.maximum(np.abs(b), 1) * np.sign(a) * np.sign(b)


ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Min": np.minimum,
    "Max": np.maximum,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Sqrt": np.sqrt,
    "Equal": np.equal,
    "Less": np.less,
    "Greater": np.greater,
    "Not": np.logical_not,
    "Where": np.where,
    "Cast": lambda value, dtype: np.asarray(value).astype(dtype),
}


class Sym:
    """A varying number. Two with the same samples are one object, so `==` means equal at every input shape."""

    def __init__(self, table: "SymTable", samples: np.ndarray, op: str, args: tuple[Any, ...], cost: int) -> None:
        self.table, self.samples, self.op, self.args, self.cost = table, samples, op, args, cost

    def __add__(self, other: "Dim") -> "Dim":
        return compute("Add", self, other)

    def __mul__(self, other: "Dim") -> "Dim":
        return compute("Mul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: "Dim") -> "Dim":
        return compute("Sub", self, other)

    def __rsub__(self, other: "Dim") -> "Dim":
        return compute("Sub", other, self)

    def __floordiv__(self, other: "Dim") -> "Dim":
        """For sizes, which are never negative."""
        return compute("Div", self, other)

    def __rfloordiv__(self, other: "Dim") -> "Dim":
        return compute("Div", other, self)

    def __repr__(self) -> str:
        return "?"


Dim: TypeAlias = int | Sym
Shape: TypeAlias = tuple[Dim, ...]


class SymTable:
    """Gives each distinct run of samples one Sym, which keeps the cheapest recipe seen."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, bytes], Sym] = {}

    def intern(self, samples: np.ndarray, op: str, args: tuple[Any, ...]) -> Any:
        if (samples == samples[0]).all():
            return samples[0].item()
        cost = 1 + sum(arg.cost for arg in args if isinstance(arg, Sym))
        sym = self._known.setdefault((samples.dtype.char, samples.tobytes()), Sym(self, samples, op, args, cost))
        if cost < sym.cost:
            sym.op, sym.args, sym.cost = op, args, cost
        return sym


def samples_of(dim: Any) -> Any:
    return dim.samples if isinstance(dim, Sym) else dim


def compute(op: str, *args: Any) -> Any:
    """Apply an ONNX operator to plain numbers and Syms."""
    with np.errstate(all="ignore"):
        result = np.asarray(ARITHMETIC[op](*map(samples_of, args)))
    table = next((arg.table for arg in args if isinstance(arg, Sym)), None)
    return result.item() if table is None else table.intern(result, op, args)


def remainder(a: Dim, b: Dim) -> Dim:
    """C's remainder, with the sign of `a`. Written without Mod, which older TensorRT and DLA lack."""
    return a - compute("Div", a, b) * b


def modulo(a: Dim, b: Dim) -> Dim:
    """Python's remainder, with the sign of `b`.

    Where the signs are known, no negative number is divided. TensorRT's shape inference loses track of a padding
    that is computed that way, and fails on a window that covers the whole map.
    """
    if at_most(1, b) and at_most(0, a):
        return remainder(a, b)
    if at_most(1, b) and at_most(a, 0):  # `-size % window`, the usual way to write a padding
        size = 0 - a
        return (size + (b - 1)) // b * b - size
    return remainder(remainder(a, b) + b, b)


def product(dims: Iterable[Dim]) -> Dim:
    return reduce(operator.mul, dims, 1)


def divides(divisor: Dim, dim: Dim) -> bool:
    return at_most(1, divisor) and not np.any(samples_of(dim) % samples_of(divisor))


def at_most(a: Dim, b: Dim) -> bool:
    return bool(np.all(samples_of(a) <= samples_of(b)))


def magnitude(dim: Dim) -> float:
    """A sort key that agrees with `at_most`."""
    return float(np.mean(samples_of(dim)))


def slice_bounds(start: Dim, end: Dim, size: Dim) -> tuple[Dim, Dim]:
    """A forward slice's bounds, counted from the front and clamped to the axis."""

    def resolve(index: Dim) -> Dim:
        from_front = compute("Where", compute("Less", index, 0), compute("Min", index, 0) + size, index)
        return compute("Min", compute("Max", from_front, 0), size)

    first = resolve(start)
    return first, compute("Max", resolve(end), first)
