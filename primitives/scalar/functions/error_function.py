"""erf and its complement."""

from __future__ import annotations

import math

from ..expression import Value, at_most, fma, select
from . import coefficients, maths
from .exponentials import split_exp2
from .maths import polynomial


def erf(x: Value) -> Value:
    a = abs(x)
    logarithm = polynomial(at_most(a, 4.0 if x.type == "f32" else 6.0) - 1.0, coefficients.LOG2_ERFC[x.type])
    if x.type == "f32":
        outer = 1.0 - logarithm.op("exp2")
    else:
        fraction, exponent = split_exp2(logarithm)
        outer = fma(-fraction, maths.power_of_two(exponent), 1.0)
    inner = fma(polynomial(a * a, coefficients.ERF[x.type]), a, a)
    return maths.copy_sign(select(a > 1.0, outer, inner), x)


def erfc(x: Value) -> Value:
    """exp(-a**2) times a factor that varies slowly. The clamp is where that has underflowed."""
    knee, end = (2.0, 10.1) if x.type == "f32" else (4.0, 27.3)
    a = at_most(abs(x), end)
    inverse, square = 1.0 / (a + knee), a * a
    factor = polynomial(fma(a, inverse, -0.5), coefficients.ERFCX[x.type]) * inverse
    fraction, exponent = maths.split_exp(-square, fma(-a, a, square))
    tail = maths.scaled(fma(factor, fraction, factor), exponent)
    return select(x < 0.0, 2.0 - tail, tail)


def erf_slope(x: Value) -> Value:
    return maths.exp(-(x * x)) * (2 / math.sqrt(math.pi))
