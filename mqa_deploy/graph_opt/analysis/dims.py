"""Sizes that depend on the input's shape, and proven facts about them.

A size (`Dim`) is a plain int or, if it varies, a `Sym`. A Sym holds its value at each of a list of input shapes, and a
recipe that computes it in the graph. If the list holds every valid input shape, a fact is proven by trying them all.
If the list is only a sample, it can refute a fact but never prove one, and the proof comes from `algebra`. Either way,
False and `!=` mean "not proven".
"""

import operator
from collections.abc import Callable, Hashable, Iterable
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from mqa_deploy.graph_opt.analysis.algebra import Algebra
from mqa_deploy.graph_opt.analysis.polynomial import Polynomial

# No axis is this long. Exporters write this number, or a larger one, for "to the end".
ENDLESS = 2**31 - 1


class Invalid(Exception):
    """The graph cannot run at some of the listed input shapes. `valid` marks the others."""

    def __init__(self, valid: Any) -> None:
        self.valid = valid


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
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
    "Where": np.where,
    "Cast": lambda value, dtype: np.asarray(value).astype(dtype),
}


class Sym:
    """A varying number. Two that are proven equal are one object, so `==` means equal at every input shape."""

    def __init__(self, table: "SymTable", samples: np.ndarray, form: Any, op: str, args: tuple[Any, ...]) -> None:
        self.table = table
        self.samples = samples
        """Its value at each of the listed input shapes."""
        self.form = form
        """Its polynomial, if the table has an algebra."""
        self.op = op
        self.args = args
        """The recipe is the ONNX operator `op` applied to these."""
        self.cost: int = 1 + sum(arg.cost for arg in args if isinstance(arg, Sym))
        """The number of operators in the recipe."""

    def __add__(self, other: "Dim") -> "Dim":
        return compute("Add", self, other)

    def __mul__(self, other: "Dim") -> "Dim":
        return compute("Mul", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: "Dim") -> "Dim":
        return compute("Sub", self, other)

    def __rsub__(self, other: "Dim") -> "Dim":
        return compute("Sub", other, self)

    def __floordiv__(self, other: "Dim") -> "Dim":
        """ONNX's Div rounds towards zero, which is a floor for sizes because they are never negative."""
        return compute("Div", self, other)

    def __rfloordiv__(self, other: "Dim") -> "Dim":
        return compute("Div", other, self)

    def __repr__(self) -> str:
        return "?"


Dim: TypeAlias = int | Sym
Shape: TypeAlias = tuple[Dim, ...]


class SymTable:
    """Gives each distinct size one Sym, which keeps the cheapest recipe seen.

    Without an algebra, the samples must cover every valid input shape.
    """

    def __init__(self, algebra: Algebra | None) -> None:
        self.algebra = algebra
        self.is_learning = True
        """Whether what a node requires may be taken as a fact. That holds for the given graph, not for our edits."""
        self._known: dict[Hashable, Sym] = {}

    def side(self, name: str, samples: np.ndarray, source: tuple[Any, int]) -> Dim:
        """The length of an input's axis. `source` is that input and axis."""
        form = self.algebra.side(name) if self.algebra else None
        return self._intern(Sym(self, samples, form, "Shape", source))

    def result(self, samples: np.ndarray, op: str, args: tuple[Any, ...]) -> Any:
        form = _form_of_result(self.algebra, op, args) if self.algebra else None
        return self._intern(Sym(self, samples, form, op, args))

    def _intern(self, new: Sym) -> Any:
        """A plain number if `new` never varies, and otherwise the one Sym that is proven equal to it."""
        if self.algebra:
            is_constant = new.form.is_constant
            identity = new.form
        else:
            is_constant = (new.samples == new.samples[0]).all()
            identity = new.samples.tobytes()
        if is_constant:
            return new.samples[0].item()
        known = self._known.setdefault((new.samples.dtype.char, identity), new)
        if new.cost < known.cost:
            known.op = new.op
            known.args = new.args
            known.cost = new.cost
        return known


def _form(dim: Any) -> Polynomial:
    return dim.form if isinstance(dim, Sym) else Polynomial.of(int(dim))


def _kind(arg: Any) -> str:
    """NumPy's letter for a Sym, a number, or the type that a Cast makes."""
    return arg.kind if isinstance(arg, np.dtype) else np.asarray(samples_of(arg)).dtype.kind


def _form_of_result(algebra: Algebra, op: str, args: tuple[Any, ...]) -> Polynomial:
    kinds = set(map(_kind, args))
    if op == "Cast" and len(kinds) == 1 and kinds != {"f"}:
        return _form(args[0])
    if op != "Cast" and kinds <= {"i", "b"}:
        return algebra.apply(op, *map(_form, args))
    # Floats round, so the rules of integers do not hold for them.
    return algebra.opaque(op, *(arg.form if isinstance(arg, Sym) else repr(arg) for arg in args))


def _table_of(*args: Any) -> SymTable | None:
    return next((arg.table for arg in args if isinstance(arg, Sym)), None)


def samples_of(dim: Any) -> Any:
    return dim.samples if isinstance(dim, Sym) else dim


def compute(op: str, *args: Any) -> Any:
    """Apply an ONNX operator to plain numbers and Syms."""
    if op == "Where" and not isinstance(args[0], Sym):
        return args[1] if args[0] else args[2]
    with np.errstate(all="ignore"):
        result = np.asarray(ARITHMETIC[op](*map(samples_of, args)))
    table = _table_of(*args)
    return result.item() if table is None else table.result(result, op, args)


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
    """Whether `dim` is proven to be a multiple of `divisor`."""
    if not at_most(1, divisor) or np.any(samples_of(dim) % samples_of(divisor)):
        return False
    table = _table_of(divisor, dim)
    if table is None or table.algebra is None:  # The samples cover every case.
        return True
    _, rest = divmod(_form(dim), _form(divisor))
    return rest == 0


def at_most(a: Dim, b: Dim) -> bool:
    """Whether a <= b is proven."""
    if not np.all(samples_of(a) <= samples_of(b)):
        return False
    table = _table_of(a, b)
    if table is None or table.algebra is None:  # The samples cover every case.
        return True
    return table.algebra.at_most(_form(a), _form(b))


def require(valid: Any) -> None:
    """State at which of the listed input shapes a node runs."""
    if not np.all(valid):
        raise Invalid(valid)


def require_equal(a: Dim, b: Dim) -> None:
    """State that a node runs only where two sizes are equal, which later proofs may then use."""
    require(samples_of(a) == samples_of(b))
    if (table := _table_of(a, b)) and table.algebra and table.is_learning:
        table.algebra.learn_equal(_form(a), _form(b))


def require_at_most(a: Dim, b: Dim) -> None:
    """State that a node runs only where a <= b, which later proofs may then use."""
    require(samples_of(a) <= samples_of(b))
    if (table := _table_of(a, b)) and table.algebra and table.is_learning:
        table.algebra.learn_at_most(_form(a), _form(b))


def magnitude(dim: Dim) -> float:
    """A typical value, for estimates. It proves nothing."""
    return float(np.mean(samples_of(dim)))


def slice_bounds(start: Dim, end: Dim, size: Dim) -> tuple[Dim, Dim]:
    """A forward slice's bounds, counted from the front and clamped to the axis."""

    def resolve(index: Dim) -> Dim:
        if isinstance(index, int) and abs(index) >= ENDLESS:
            return size if index > 0 else 0
        # The Min changes no value. It lets the algebra prove that this case never exceeds `size`.
        from_front = compute("Where", compute("Less", index, 0), compute("Min", index, 0) + size, index)
        return compute("Min", compute("Max", from_front, 0), size)

    first = resolve(start)
    return first, compute("Max", resolve(end), first)
