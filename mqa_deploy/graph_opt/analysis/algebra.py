"""Exact reasoning about sizes that have no upper bound.

A size is a polynomial. Its unknowns are the input's sides and whatever is not itself a polynomial of them, such as
`(height + 6) // 7` or `min(width, 2500)`. Every answer holds at all input shapes at which the graph runs, and False
only ever means "not proven".
"""

from collections.abc import Hashable
from math import gcd, inf
from typing import Any, NamedTuple

from mqa_deploy.graph_opt.analysis.polynomial import Polynomial

# How many unknowns one proof may replace by their bounds. A padded window needs two.
MAX_PROOF_STEPS = 4
ZERO = Polynomial.of(0)
FALSE = Polynomial.of(0)
TRUE = Polynomial.of(1)


class Definition(NamedTuple):
    """What an unknown stands for: "Side", "Floor" (of a quotient), "Min", "Max", "Where", or else "Opaque"."""

    kind: str
    args: tuple[Any, ...]


class Algebra:
    """Makes the polynomials for one graph's sizes, and proves facts about them. Unknowns go by their numbers."""

    def __init__(self) -> None:
        self._definitions: list[Definition] = []
        self._numbers: dict[Definition, int] = {}
        self._learnt_minimum: dict[int, int] = {}
        self._learnt_value: dict[int, Polynomial] = {}
        self._proofs: dict[tuple[Polynomial, int], bool] = {}
        self.facts_learnt = 0

    def side(self, name: str) -> Polynomial:
        """The length of an input's axis, which is 1 or more."""
        return self._unknown("Side", name)

    def opaque(self, *identity: Hashable) -> Polynomial:
        """A number of which nothing is known, but that it equals any other with the same identity."""
        return self._unknown("Opaque", *identity)

    def apply(self, op: str, *args: Polynomial) -> Polynomial:
        """An ONNX operator on integers, or on truth values as 0 and 1."""
        match op, args:
            case "Add", (a, b):
                return a + b
            case "Sub", (a, b):
                return a - b
            case "Mul", (a, b):
                return a * b
            case "Div", (a, b):
                return self._truncated_quotient(a, b)
            case "Min" | "Max", (a, b):
                return self._extreme(op, a, b)
            case "Less", (a, b):
                return self._less(a, b)
            case "Greater", (a, b):
                return self._less(b, a)
            case "Equal", (a, b) if a == b:
                return TRUE
            case "Equal", (a, b) if self.at_most(a + 1, b) or self.at_most(b + 1, a):
                return FALSE
            case "And", _ if FALSE in args:
                return FALSE
            case "Or", _ if TRUE in args:
                return TRUE
            case "Where", (_, a, b):
                return a if a == b else self._unknown("Where", *args)
        return self.opaque(op, *args)

    def at_most(self, a: Polynomial, b: Polynomial) -> bool:
        return self._is_never_negative(b - a)

    def learn_at_most(self, a: Polynomial, b: Polynomial) -> None:
        """Use that the graph cannot run unless a <= b. Only a minimum for one unknown is kept."""
        slack = (b - a).substitute(self._learnt_value)
        if len(slack.unknowns) != 1:
            return
        (number,) = slack.unknowns
        factor, rest = slack.around(number)
        if factor.is_constant and factor.offset > 0:
            minimum = -(rest.offset // factor.offset)
            if minimum > self._minimum_of_unknown(number):
                self._learnt_minimum[number] = minimum
                self._count_fact()

    def learn_equal(self, a: Polynomial, b: Polynomial) -> None:
        """Use that the graph cannot run unless a == b, if that gives one unknown in terms of others."""
        difference = (a - b).substitute(self._learnt_value)
        for number in reversed(difference.unknowns):
            factor, rest = difference.around(number)
            value = -rest * factor  # This solves for the unknown if the factor is 1 or -1.
            if factor in (1, -1) and all(coefficient > 0 for coefficient in value.coefficients):
                self._replace(number, value)
                return

    def _replace(self, number: int, value: Polynomial) -> None:
        minimum = self._minimum_of_unknown(number)
        self._learnt_value = {key: old.substitute({number: value}) for key, old in self._learnt_value.items()}
        self._learnt_value[number] = value
        self._count_fact()
        if minimum > -inf:
            self.learn_at_most(Polynomial.of(int(minimum)), value)

    def _count_fact(self) -> None:
        self.facts_learnt += 1
        self._proofs.clear()  # what could not be proven before may be now

    def _unknown(self, kind: str, *args: Any) -> Polynomial:
        definition = Definition(kind, args)
        if definition not in self._numbers:
            self._numbers[definition] = len(self._definitions)
            self._definitions.append(definition)
        number = self._numbers[definition]
        return self._learnt_value.get(number, Polynomial.unknown(number))

    # Simplifying: the same size should get the same polynomial, however the graph spells it.

    def _less(self, a: Polynomial, b: Polynomial) -> Polynomial:
        if self.at_most(a + 1, b):
            return TRUE
        return FALSE if self.at_most(b, a) else self.opaque("Less", a, b)

    def _extreme(self, op: str, a: Polynomial, b: Polynomial) -> Polynomial:
        for smaller, larger in ((a, b), (b, a)):
            if self.at_most(smaller, larger):
                return smaller if op == "Min" else larger
        return self._unknown(op, *sorted((a, b), key=lambda one: sorted(one.terms.items())))

    def _truncated_quotient(self, a: Polynomial, b: Polynomial) -> Polynomial:
        """ONNX rounds towards zero, which is a floor only where the signs are known."""
        if self._is_never_negative(b - 1):
            quotient, rest = divmod(a, b)
            if rest == 0:
                return quotient
            if self._is_never_negative(a):
                return self._floor(a, b)
            if self._is_never_negative(-a):
                return -self._floor(-a, b)
        return self.opaque("Div", a, b)

    def _floor(self, a: Polynomial, b: Polynomial) -> Polynomial:
        """a // b, for b >= 1."""
        quotient, rest = divmod(a, b)
        # Each candidate has a == whole * b + part. It is the answer if 0 <= part < b.
        for whole, part in ((quotient, rest), (quotient - 1, rest + b), (ZERO, a)):
            if self._is_never_negative(part) and self.at_most(part + 1, b):
                return whole
        if b.is_constant:
            return quotient + self._floor_by_number(rest, b.offset)
        return self._unknown("Floor", a, b)

    def _floor_by_number(self, a: Polynomial, divisor: int) -> Polynomial:
        if a.is_constant:
            return Polynomial.of(a.offset // divisor)
        _, leading_coefficient = a.leading_term
        if leading_coefficient < 0:
            return -self._floor(-a + (divisor - 1), Polynomial.of(divisor))
        if (common := gcd(divisor, *a.coefficients)) > 1:
            reduced = Polynomial((monomial, coefficient // common) for monomial, coefficient in a.terms.items())
            return self._floor(reduced, Polynomial.of(divisor // common))
        for number in a.unknowns:
            kind, args = self._definitions[number]
            if kind != "Floor":
                continue
            inner_dividend, inner_divisor = args
            factor, rest = a.around(number)
            if inner_divisor.is_constant and factor == 1 and rest.is_constant:
                # (x // m + c) // n == (x + c m) // (m n): two strided layers act as one.
                return self._floor_by_number(inner_dividend + rest * inner_divisor, inner_divisor.offset * divisor)
        whole = a.offset // divisor
        return self._unknown("Floor", a - whole * divisor, Polynomial.of(divisor)) + whole

    # Proving: replace unknowns by their bounds, until what is left plainly cannot be negative.

    def _is_never_negative(self, value: Polynomial, steps: int = MAX_PROOF_STEPS) -> bool:
        if (value, steps) not in self._proofs:
            is_proven = self._minimum(value) >= 0
            if not is_proven and steps > 0:
                is_proven = any(self._proves_without(value, number, steps - 1) for number in value.unknowns)
            self._proofs[value, steps] = is_proven
        return self._proofs[value, steps]

    def _proves_without(self, value: Polynomial, number: int, steps: int) -> bool:
        """Whether `value >= 0` follows from the definition of one of its unknowns."""
        kind, args = self._definitions[number]
        if kind in ("Side", "Opaque"):
            return False
        factor, rest = value.around(number)
        if kind == "Floor":
            return self._proves_without_floor(factor, rest, *args, steps=steps)
        # A Min, a Max or a Where is always one of its last two arguments.
        cases = [self._is_never_negative(factor * choice + rest, steps) for choice in args[-2:]]
        if all(cases):
            return True
        # One case is enough if the other choice, where it is taken, only raises the value.
        direction = factor if kind == "Max" else -factor
        return kind != "Where" and any(cases) and self._is_never_negative(direction, steps)

    def _proves_without_floor(
        self, factor: Polynomial, rest: Polynomial, a: Polynomial, b: Polynomial, *, steps: int
    ) -> bool:
        """Whether `factor * (a // b) + rest >= 0`, from `a - b + 1 <= b * (a // b) <= a`."""
        for direction, bound in ((factor, a - b + 1), (-factor, a)):
            # An integer that is above -1 is not negative, hence the b - 1.
            if self._is_never_negative(direction, steps):
                return self._is_never_negative(factor * bound + rest * b + b - 1, steps)
        return False

    def _minimum(self, value: Polynomial) -> float:
        """The value with every unknown at its minimum, if it only grows from there; otherwise minus infinity."""
        minima = {number: self._minimum_of_unknown(number) for number in value.unknowns}
        if -inf in minima.values():
            return -inf
        shifted = value.substitute({number: Polynomial.unknown(number) + int(low) for number, low in minima.items()})
        return shifted.offset if all(coefficient > 0 for coefficient in shifted.coefficients) else -inf

    def _minimum_of_unknown(self, number: int) -> float:
        kind, args = self._definitions[number]
        minimum = -inf
        if kind == "Side":
            minimum = 1
        elif kind == "Max":
            minimum = max(map(self._minimum, args))
        elif kind in ("Min", "Where"):
            minimum = min(map(self._minimum, args[-2:]))
        elif kind == "Floor" and not args[1].is_constant:
            minimum = 0  # such an unknown is made only of a dividend that is never negative
        elif kind == "Floor" and (dividend := self._minimum(args[0])) > -inf:
            minimum = dividend // args[1].offset
        return max(minimum, self._learnt_minimum.get(number, -inf))
