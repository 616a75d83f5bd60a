"""The hyperbolic functions and their inverses."""

from __future__ import annotations

import math

from ..expression import Value, at_most, fma, select
from . import coefficients
from .exponentials import bounded_expm1, logistic_slope, reduce_by_ln2, unless_tiny
from .logarithms import finite_log1p
from .maths import FLOAT_FIELDS, copy_sign, odd_series, polynomial, power_of_two
from .powers import hypot


def _sinh_and_cosh(x: Value) -> tuple[Value, Value]:
    """Return sinh and cosh of |x| = k * ln(2) + r, by the addition formulas, which need no division."""
    past_overflow = (FLOAT_FIELDS[x.type].bias + 2.25) * math.log(2)
    r, k = reduce_by_ln2(at_most(abs(x), past_overflow))
    square = r * r
    sinh_r = odd_series(r, square, coefficients.SINH)
    cosh_r_less_1 = polynomial(square, coefficients.COSH[x.type]) * square
    # sinh and cosh of k * ln(2) are held halved, as they may overflow where the result does not.
    rising, falling = power_of_two(k - 2), power_of_two(-2 - at_most(k, 60))
    sinh_k, cosh_k = rising - falling, rising + falling
    sinh_x = (fma(cosh_k, sinh_r, sinh_k * cosh_r_less_1) + sinh_k) * 2.0
    cosh_x = (fma(sinh_k, sinh_r, cosh_k * cosh_r_less_1) + cosh_k) * 2.0
    return sinh_x, cosh_x


def sinh(x: Value) -> Value:
    return unless_tiny(x, copy_sign(_sinh_and_cosh(x)[0], x))


def cosh(x: Value) -> Value:
    return _sinh_and_cosh(x)[1]


def tanh(x: Value) -> Value:
    expm1 = bounded_expm1(2.0 * at_most(abs(x), 20.0))  # tanh(20) rounds to 1
    return copy_sign(expm1 / (expm1 + 2.0), x)


def tanh_slope(x: Value) -> Value:
    return 4.0 * logistic_slope(x + x)


def _is_huge(a: Value) -> Value:
    """Return whether 1 is negligible beside `a`, so that asinh and acosh are log(a) + ln(2).

    The square of any smaller number is finite.
    """
    return a > 2.0 ** (FLOAT_FIELDS[a.type].mantissa_bits + 5)


def asinh(x: Value) -> Value:
    """Return asinh(x). For a = |x| that is log1p(a + w), where w = sqrt(1 + a**2) - 1."""
    a = abs(x)
    root = fma(a, a, 1.0).op("sqrt")
    w = root - 1.0
    # A step of Newton's method restores what w lost. The step is so small that its factor, 0.5 / root, may be
    # estimated by subtracting the floats' bits, which are nearly their logarithms.
    factor = (x.like(0.5).bitcast() + x.like(1.0).bitcast() - root.bitcast()).bitcast()
    residual = fma(-w, w, fma(a, a, -2.0 * w))
    w = fma(residual, factor, w)
    is_huge = _is_huge(a)
    result = finite_log1p(select(is_huge, a, a + w), add_ln2=is_huge)
    return select(a < math.inf, copy_sign(result, x), x)


def asinh_slope(x: Value) -> Value:
    return 1.0 / hypot(x, x.like(1.0))


def acosh(x: Value) -> Value:
    """Return acosh(x). For t = x - 1 that is log1p(t + sqrt(t**2 + 2t))."""
    t = x - 1.0
    is_huge = _is_huge(x)
    result = finite_log1p(select(is_huge, x, t + fma(t, t, t + t).op("sqrt")), add_ln2=is_huge)
    return select(x >= 1.0, select(x < math.inf, result, x), math.nan)


def acosh_slope(x: Value) -> Value:
    return 1.0 / ((x - 1.0).op("sqrt") * (x + 1.0).op("sqrt"))


def atanh(x: Value) -> Value:
    """Return atanh(x). For a = |x| that is log1p(2a / (1 - a)) / 2."""
    a = abs(x)
    in_domain = a < 1.0
    inside = 0.5 * finite_log1p((a + a) / (1.0 - a))
    outside = select(a.eq(1.0), x.like(math.inf), math.nan)
    return copy_sign(select(in_domain, inside, outside), x)


def atanh_slope(x: Value) -> Value:
    return 1.0 / fma(-x, x, 1.0)
