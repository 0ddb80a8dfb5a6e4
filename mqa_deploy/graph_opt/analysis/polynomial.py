"""Polynomials with integer coefficients, whose unknowns are numbered."""

from collections import defaultdict
from collections.abc import Iterable

Monomial = tuple[int, ...]
"""The unknowns that are multiplied, highest number first. The constant term has none."""


class Polynomial:
    """Immutable and in one normal form, so `==` means equal whatever the unknowns are."""

    def __init__(self, terms: Iterable[tuple[Monomial, int]] = ()) -> None:
        sums: dict[Monomial, int] = defaultdict(int)
        for monomial, coefficient in terms:
            sums[monomial] += coefficient
        self.terms = {monomial: coefficient for monomial, coefficient in sums.items() if coefficient}
        self._hash = hash(frozenset(self.terms.items()))

    @classmethod
    def of(cls, value: "Polynomial | int") -> "Polynomial":
        return value if isinstance(value, Polynomial) else cls([((), value)])

    @classmethod
    def unknown(cls, number: int) -> "Polynomial":
        return cls([((number,), 1)])

    @property
    def unknowns(self) -> list[int]:
        """Highest number first."""
        return sorted({number for monomial in self.terms for number in monomial}, reverse=True)

    @property
    def offset(self) -> int:
        """The constant term."""
        return self.terms.get((), 0)

    @property
    def is_constant(self) -> bool:
        return all(monomial == () for monomial in self.terms)

    @property
    def coefficients(self) -> list[int]:
        """The coefficients of every term but the constant one."""
        return [coefficient for monomial, coefficient in self.terms.items() if monomial]

    @property
    def leading_term(self) -> tuple[Monomial, int]:
        return max(self.terms.items())

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial | int) and self.terms == Polynomial.of(other).terms

    def __add__(self, other: "Polynomial | int") -> "Polynomial":
        return Polynomial([*self.terms.items(), *Polynomial.of(other).terms.items()])

    def __neg__(self) -> "Polynomial":
        return self * -1

    def __sub__(self, other: "Polynomial | int") -> "Polynomial":
        return self + -other

    def __mul__(self, other: "Polynomial | int") -> "Polynomial":
        return Polynomial(
            (tuple(sorted(left + right, reverse=True)), a * b)
            for left, a in self.terms.items()
            for right, b in Polynomial.of(other).terms.items()
        )

    def __divmod__(self, divisor: "Polynomial | int") -> tuple["Polynomial", "Polynomial"]:
        """Long division: (q, r) with self == q * divisor + r. Terms that are no whole multiple stay in r."""
        divisor = Polynomial.of(divisor)
        quotient = rest = Polynomial()
        pending = self
        while pending.terms:
            term = pending.leading_term
            if (factor := _divide_terms(term, divisor.leading_term)) is None:
                rest = rest + Polynomial([term])
                pending = pending - Polynomial([term])
            else:
                quotient = quotient + factor
                pending = pending - factor * divisor
        return quotient, rest

    def around(self, number: int) -> tuple["Polynomial", "Polynomial"]:
        """(factor, rest) with self == factor * unknown + rest, where `rest` is free of that unknown."""
        return divmod(self, Polynomial.unknown(number))

    def substitute(self, values: dict[int, "Polynomial"]) -> "Polynomial":
        total = Polynomial()
        for monomial, coefficient in self.terms.items():
            term = Polynomial.of(coefficient)
            for number in monomial:
                term = term * values.get(number, Polynomial.unknown(number))
            total = total + term
        return total


def _divide_terms(term: tuple[Monomial, int], divisor: tuple[Monomial, int]) -> Polynomial | None:
    """The quotient of two terms, or None if the first is not a whole multiple of the second."""
    monomial, coefficient = term
    divisor_monomial, divisor_coefficient = divisor
    if coefficient % divisor_coefficient != 0:
        return None
    unknowns = list(monomial)
    for number in divisor_monomial:
        if number not in unknowns:
            return None
        unknowns.remove(number)
    return Polynomial([(tuple(unknowns), coefficient // divisor_coefficient)])
