"""Activations and the exponential, as short polynomials that need no division and no table."""

from collections.abc import Sequence
from typing import NamedTuple

from mqa_deploy.targets.cpu.compiler.codegen.values import FLOAT, I32, Value, vector


class Tail(NamedTuple):
    """SiLU and GELU are each max(x, 0) - a * tail(a), with a = |x|. The tail is close to a quartic's fourth power."""

    quartic: Sequence[float]
    """Highest power first."""
    root: float
    """Where the quartic reaches zero. From there on, the tail is zero."""


# Fitted for the least largest error in the activation, which is 0.0012 for SiLU and 0.0003 for GELU.
TAILS = {
    "silu": Tail((-0.0002487066, 0.004042363, -0.01303248, -0.1167772, 0.8454343), 9.499673),
    "gelu": Tail((-0.001546409, 0.02211833, -0.07259223, -0.1560678, 0.8390416), 7.668635),
}
# 2 ** x for x from -0.5 to 0.5, within 6e-6.
POWER_OF_TWO = (0.0095535305, 0.055873943, 0.24024736, 0.69312766, 0.99999942)
# Smaller weights count for nothing in a softmax, and their products could be subnormal, which is slow.
LOWEST_EXPONENT = -60
MANTISSA_BITS = 23


def activate(function: str, x: Value) -> Value:
    positive_part = _on_bits(x).max(0).bits_as(x.type)
    if function == "relu":
        return positive_part
    tail = TAILS[function]
    size = _on_bits(x.overloaded("llvm.fabs")).min(_on_bits(x.like(tail.root))).bits_as(x.type)
    quartic = _polynomial(tail.quartic, size)
    square = quartic * quartic
    return (-(size * square)).times_plus(square, positive_part)


def power_of_two(x: Value) -> Value:
    """For x of 0 or less."""
    x = x.max(LOWEST_EXPONENT)
    whole = x.rounded()
    of_fraction = _polynomial(POWER_OF_TWO, x - whole.convert("sitofp", FLOAT))
    return (_on_bits(of_fraction) + (whole << MANTISSA_BITS)).bits_as(x.type)


def _polynomial(coefficients: Sequence[float], x: Value) -> Value:
    result = x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        result = result.times_plus(x, coefficient)
    return result


def _on_bits(x: Value) -> Value:
    """Floats compare with positive ones as their bits do, and that leaves the multipliers free."""
    return x.bits_as(vector(I32, x.lanes))
