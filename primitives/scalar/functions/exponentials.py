"""The relatives of exp and log over their whole range, the hyperbolic functions among them."""

from __future__ import annotations

import math

from ..expression import Value, at_least, at_most, fma, select
from . import coefficients, maths
from .maths import LOG2_E, PRECISIONS, copy_sign, odd_series, polynomial, power_of_two


def split_exp2(x: Value) -> tuple[Value, Value]:
    """(2**r, k) such that x = k + r."""
    whole, exponent = maths.split_integer(x)
    r = x - whole
    return fma(polynomial(r, coefficients.EXP2[x.type]), r, 1.0), exponent


def exp2(x: Value) -> Value:
    mantissa, bias, *_ = PRECISIONS[x.type]
    return maths.scaled(*split_exp2(at_most(at_least(x, -2.0 - bias - mantissa), bias + 1.0)))


def _unless_tiny(x: Value, result: Value) -> Value:
    """x itself where a function that starts as x cannot be told from it, which keeps -0 and subnormals."""
    return select(abs(x) < 2.0**-60, x, result)


def expm1(x: Value) -> Value:
    fraction, exponent = maths.split_exp(at_most(at_least(x, -80.0), PRECISIONS[x.type].exp_range[1]))
    half = power_of_two(exponent - 1)  # the whole may overflow where the result does not
    return _unless_tiny(x, fma(fraction, half, half - 0.5) * 2.0)


def _log1p(x: Value, doubled: Value | None = None) -> Value:
    """log(1 + x) for finite x over -1, plus log(2) where `doubled`.

    1 + x = (1 + f) * 2**k. The rounded sum gives only k; f is x / 2**k + (1 / 2**k - 1), which loses nothing.
    """
    precision = PRECISIONS[x.type]
    exponent = ((x + 1.0).recast() - precision.sqrt_half).ashr(precision.mantissa)
    shrunk, four = ((each.recast() - (exponent << precision.mantissa)).recast() for each in (x, x.like(4.0)))
    f, k = shrunk + fma(four, 0.25, -1.0), exponent.resized("i32").op("sitofp", x.type)
    if doubled is not None:
        k = select(doubled, k + 1.0, k)
    if x.type == "f32":
        small = polynomial(f, maths.LOG1P_F32) * (f * f)
    else:  # log(1 + f) = 2 * atanh(s), and 2s = f - sf
        s = f / (f + 2.0)
        small = s * fma(polynomial(s * s, [2 * c for c in coefficients.ATANH["f64"]]), s * s, -f)
    return fma(k, precision.ln2_high, fma(k, precision.ln2_low, small) + f)


def log1p(x: Value) -> Value:
    return select(x.eq(0.0), x, maths.within_domain(x + 1.0, _log1p(x)))


def _gap(a: Value, b: Value) -> Value:
    return select(a.eq(b), 0.0, -abs(a - b))  # an infinity is no distance from itself


def logaddexp(a: Value, b: Value) -> Value:
    return at_least(a, b) + maths.log1p(maths.exp(_gap(a, b)))


def logaddexp2(a: Value, b: Value) -> Value:
    return at_least(a, b) + maths.log1p(exp2(_gap(a, b))) * LOG2_E


def _hyperbolic(x: Value) -> tuple[Value, Value]:
    """sinh and cosh of |x| = k * ln(2) + r, by the formulas for a sum of angles, which need no division."""
    r, k = maths.split_octaves(at_most(abs(x), (PRECISIONS[x.type].bias + 2.25) * math.log(2)))
    z = r * r
    odd, even = odd_series(r, z, coefficients.SINH), polynomial(z, coefficients.COSH[x.type]) * z
    # Halves of sinh and cosh of k * ln(2), as the wholes may overflow where the result does not.
    up, down = power_of_two(k - 2), power_of_two(-2 - at_most(k, 60))
    sine, cosine = up - down, up + down
    return (fma(cosine, odd, sine * even) + sine) * 2.0, (fma(sine, odd, cosine * even) + cosine) * 2.0


def sinh(x: Value) -> Value:
    return _unless_tiny(x, copy_sign(_hyperbolic(x)[0], x))


def cosh(x: Value) -> Value:
    return _hyperbolic(x)[1]


def _is_huge(a: Value) -> Value:
    """Whether 1 is lost beside it. Its square is finite until then."""
    return a > 2.0 ** (PRECISIONS[a.type].mantissa + 5)


def asinh(x: Value) -> Value:
    """log1p(a + w), where w = sqrt(1 + a**2) - 1."""
    a = abs(x)
    root = fma(a, a, 1.0).op("sqrt")
    w = root - 1.0
    # A step of Newton's restores what w lost. It is so small that a negated exponent will do for 0.5 / root.
    slope = (x.like(0.5).recast() + x.like(1.0).recast() - root.recast()).recast()
    w = fma(fma(-w, w, fma(a, a, -2.0 * w)), slope, w)
    result = _log1p(select(_is_huge(a), a, a + w), _is_huge(a))
    return select(a < math.inf, copy_sign(result, x), x)


def acosh(x: Value) -> Value:
    t = x - 1.0
    result = _log1p(select(_is_huge(x), x, t + fma(t, t, t + t).op("sqrt")), _is_huge(x))
    return select(x >= 1.0, select(x < math.inf, result, x), math.nan)


def atanh(x: Value) -> Value:
    a = abs(x)
    result = select(a < 1.0, 0.5 * _log1p((a + a) / (1.0 - a)), select(a.eq(1.0), x.like(math.inf), math.nan))
    return copy_sign(result, x)
