"""Transcendental functions, written once for f32 and f64. Their bounds are in the numerics manual."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from ..expression import Value, at_least, at_most, branch, fma, select
from .coefficients import Fit


class _Precision(NamedTuple):
    mantissa: int
    bias: int
    ln2_high: float  # has few enough bits that its product with an exponent is exact
    ln2_low: float
    exp_range: tuple[float, float]  # just past underflow to zero and overflow
    expm1: Sequence[float]  # of (exp(r) - 1 - r) / r**2, for |r| <= ln(2) / 2
    sqrt_half: int


PRECISIONS = {
    "f32": _Precision(
        23,
        127,
        0.693359375,
        math.log(2) - 0.693359375,
        (-104.0, 89.0),
        (0.499999981, 0.166665432, 0.0416672018, 0.00836658033, 0.00138825098),  # minimax
        struct.unpack("i", struct.pack("f", math.sqrt(0.5)))[0],
    ),
    "f64": _Precision(
        52,
        1023,
        0.6931471803691238,
        1.9082149292705877e-10,
        (-746.0, 710.0),
        [1 / math.factorial(n) for n in range(2, 14)],
        struct.unpack("q", struct.pack("d", math.sqrt(0.5)))[0],
    ),
}
LOG2_E = 1 / math.log(2)
# 1 / log(base), as the sum of two floats.
_RECIPROCAL_LOGS = {
    2: (1.4426950408889634, 2.0355273740931033e-17),
    10: (0.4342944819032518, 1.098319650216765e-17),
}

# fmt: off
# Minimax for (log(1 + f) - f) / f**2 on [sqrt(1/2) - 1, sqrt(2) - 1].
LOG1P_F32 = (
    -0.5, 0.333333317, -0.25000821, 0.200012269, -0.166233575, 0.142017582, -0.131601807, 0.127615761,
    -0.0763450038,
)
# Minimax for log2(Q(a)) on [0, 14], weighted so that a * Q(a) is within 1.5e-7. Q is the normal tail.
_LOG2_TAIL_F32 = (
    -1.0, -1.15111829, -0.459036772, -0.0530587394, 0.00785793295, -0.000703574134, 2.58611808e-05,
)
# Chebyshev fit of Q(a) * exp(a**2 / 2) / t in powers of 2t - 1, where t = 4 / (4 + a) and a <= 40.
_SCALED_TAIL = (
    0.18882128260393788, 0.15197416049297294, 0.09678435018555484, 0.04663046448992335,
    0.015099143722669163, 0.0018850472414062543, -0.0008699230904510149, -0.00040770461062014716,
    3.333606244589607e-05, 5.777370603749276e-05, -4.769608514812176e-07, -8.78605374206445e-06,
    1.7873270813696003e-07, 1.479753296538511e-06, -1.5624767488424463e-07, -2.5501783481421163e-07,
    6.588577640171114e-08, 3.86549204780548e-08, -1.9086782108602714e-08, -3.710597518187836e-09,
    3.4941320389877053e-09, 2.538239294124045e-12, -2.497656040005819e-10,
)
# fmt: on


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule; the constant term comes first."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def split_integer(x: Value, factor: float = 1.0) -> tuple[Value, Value]:
    """x * factor rounded to nearest even, as a float and as an integer. It must be under 2**22."""
    magic = x.like(1.5 * 2 ** PRECISIONS[x.type].mantissa)
    shifted = x + magic if factor == 1 else fma(x, factor, magic)
    return shifted - magic, shifted.recast() - magic.recast()


def power_of_two(exponent: Value) -> Value:
    precision = PRECISIONS["f" + exponent.type[1:]]
    return (exponent + precision.bias << precision.mantissa).recast()


def copy_sign(magnitude: Value, source: Value) -> Value:
    """`magnitude`, whose sign bit is clear, with the sign of `source`."""
    return (magnitude.recast() | source.recast() & source.like(-0.0).recast()).recast()


def with_sign(magnitude: Value, bits: Value) -> Value:
    """`magnitude`, negated if the top bit of the integer `bits` is set."""
    return (magnitude.recast() ^ bits & magnitude.like(-0.0).recast()).recast()


def odd_series(r: Value, square: Value, fit: Fit) -> Value:
    """r + r**3 * P(r**2)."""
    return fma(polynomial(square, fit[r.type]), r * square, r)


def split_octaves(x: Value) -> tuple[Value, Value]:
    """(r, k) such that x = k * ln(2) + r."""
    precision = PRECISIONS[x.type]
    whole, exponent = split_integer(x, LOG2_E)
    return fma(whole, -precision.ln2_low, fma(whole, -precision.ln2_high, x)), exponent


def split_exp(x: Value, correction: Value | None = None) -> tuple[Value, Value]:
    """(exp(r) - 1, k) such that x + correction = k * ln(2) + r."""
    r, exponent = split_octaves(x)
    if correction is not None:
        r = r + correction
    return fma(polynomial(r, PRECISIONS[x.type].expm1), r * r, r), exponent


def scaled(x: Value, exponent: Value) -> Value:
    """x * 2**exponent, for x near 1. Two steps reach subnormals and the top binade."""
    half = exponent.ashr(1)
    return x * power_of_two(half) * power_of_two(exponent - half)


def exp(x: Value, correction: Value | None = None) -> Value:
    """exp(x + correction), where the correction is what rounding x lost."""
    low, high = PRECISIONS[x.type].exp_range
    fraction, exponent = split_exp(at_most(at_least(x, low), high), correction)
    return scaled(fraction + 1.0, exponent)


def raised(type: str) -> float:
    return 2.0 ** (PRECISIONS[type].mantissa + 9)


def raised_exp(x: Value) -> Value:
    """exp(x) * raised(type) for x <= 0. It is normal wherever exp(x) is not 0, and so takes one scaling."""
    precision = PRECISIONS[x.type]
    lift = precision.mantissa + 9
    fraction, exponent = split_exp(at_least(x, -(precision.bias + lift) * math.log(2)))
    scale = power_of_two(exponent + lift)
    return fma(fraction, scale, scale)


def expm1(x: Value) -> Value:
    """exp(x) - 1 for x in [-80, 80]."""
    fraction, exponent = split_exp(x)
    scale = power_of_two(exponent)
    return fma(fraction, scale, scale - 1.0)


def over_one_plus_exp(x: Value, z: Value) -> Value:
    """x / (1 + exp(-z)), and 0 where exp overflows. In f32 it is quick, and loses |z| ULP below z = 0."""
    grown = at_most(z * -LOG2_E, 128.0).op("exp2") if z.type == "f32" else exp(-z)
    return select(grown.eq(math.inf), 0.0, x / (grown + 1.0))


def _split_exponent(x: Value) -> tuple[Value, Value]:
    """(m, k) such that x = m * 2**k and sqrt(1/2) <= m < sqrt(2), for finite positive x."""
    precision = PRECISIONS[x.type]
    subnormal = x < 2.0 ** (1 - precision.bias)
    bits = select(subnormal, x * 2.0**64, x).recast()
    exponent = (bits - precision.sqrt_half).ashr(precision.mantissa)
    k = exponent.resized("i32").op("sitofp", x.type)
    return (bits - (exponent << precision.mantissa)).recast(), select(subnormal, k - 64.0, k)


def _atanh_tail(s: Value, largest: float) -> Value:
    """2 * atanh(s) - 2 * s, for |s| <= largest, with a few bits to spare."""
    terms = math.ceil(PRECISIONS[s.type].mantissa / -math.log2(largest**2))
    return s * (s * s) * polynomial(s * s, [2 / (2 * n + 3) for n in range(terms)])


def log(x: Value) -> Value:
    precision = PRECISIONS[x.type]
    m, k = _split_exponent(x)
    f = m - 1.0
    if x.type == "f32":
        small = polynomial(f, LOG1P_F32) * (f * f)
    else:
        s = f / (m + 1.0)
        small = _atanh_tail(s, 0.172) - s * f  # as 2s = f - sf
    return within_domain(x, fma(k, precision.ln2_high, fma(k, precision.ln2_low, small) + f))


def within_domain(x: Value, logarithm: Value) -> Value:
    result = select(x < math.inf, logarithm, x)
    return select(x <= 0.0, select(x < 0.0, x.like(math.nan), -math.inf), result)


def log1p(x: Value) -> Value:
    """log(1 + x) for x in [0, 1]."""
    s = x / (x + 2.0)
    return fma(s, 2.0, _atanh_tail(s, 1 / 3))


def _third_term(s: Value) -> tuple[Value, Value]:
    """`_atanh_tail` in f64, as its first term and the rest, which takes in what that lost to rounding."""
    square = s * s
    cube = square * s
    first, cube_low = cube * (2 / 3), fma(fma(s, s, -square), s, fma(square, s, -cube))
    further = square * polynomial(square, [2 / (2 * n + 5) for n in range(11)])
    return first, fma(cube, further + 2.0**-53 / 3, fma(cube_low, 2 / 3, fma(cube, 2 / 3, -first)))


def _log_pair(x: Value, longer: bool = False) -> tuple[Value, Value]:
    """log(x) as an unevaluated sum of two floats, for finite positive x. `longer` gains four bits in f64."""
    precision = PRECISIONS[x.type]
    m, k = _split_exponent(x)
    f, d = m - 1.0, m + 1.0
    s = f / d
    s_low = (fma(-s, d, f) - s * ((1.0 - d) + m)) / d
    whole = k * precision.ln2_high
    high = whole + 2.0 * s
    first, rest = _third_term(s) if longer else (None, _atanh_tail(s, 0.172))
    low = fma(k, precision.ln2_low, fma(2.0 * s_low, fma(s, s, 1.0), rest))
    low = ((whole - high) + 2.0 * s) + low
    if first is not None:
        high, low = high + first, ((high - (high + first)) + first) + low
    total = high + low
    return total, (high - total) + low


def logarithm(x: Value, base: int) -> Value:
    """To base 2 or 10. It is found in twice the precision, so that a power of the base gives its exponent."""
    factor, rest = _RECIPROCAL_LOGS[base]
    if x.type == "f32":
        (rounded,) = struct.unpack("f", struct.pack("f", factor))
        factor, rest = rounded, factor - rounded
    high, low = _log_pair(x)
    return within_domain(x, fma(high, factor, fma(high, rest, low * factor)))


def floor(x: Value) -> Value:
    nearest = x.op("rint")
    return select(nearest > x, nearest - 1.0, nearest)


def power(x: Value, y: Value) -> Value:
    """C's pow, except that a NaN always propagates. A half, 1, 2 and 3 of either sign need no logarithm."""
    size = abs(y)
    base = branch(size.eq(0.5), select(x.eq(-math.inf), math.inf, (x + 0.0).op("sqrt")), x)
    base = branch(y < 0.0, 1.0 / base, base)
    cheap = branch(size > 1.0, base * select(size.eq(3.0), base * base, base), base)
    return branch(~(size.eq(0.5) | size.eq(1.0) | size.eq(2.0) | size.eq(3.0)), _any_power(x, y), cheap)


def _any_power(x: Value, y: Value) -> Value:
    magnitude = abs(x)
    high, low = _log_pair(magnitude, x.type == "f64")  # whose error y multiplies, up to 2,000 times
    high = select(magnitude.eq(0.0), -math.inf, select(magnitude < math.inf, high, magnitude))
    product = y * high
    result = exp(product, select(abs(product) < 1000.0, fma(y, low, fma(y, high, -product)), 0.0))
    result = select(magnitude.eq(1.0) | y.eq(0.0), 1.0, result)
    whole, half = y.op("rint").eq(y), y * 0.5
    result = select(whole & ~half.op("rint").eq(half), copy_sign(result, x), result)
    result = select((x < 0.0) & (x > -math.inf) & ~whole, math.nan, result)
    return select(x.is_nan() | y.is_nan(), math.nan, result)


def tanh(x: Value) -> Value:
    grown = expm1(2.0 * at_most(abs(x), 20.0))
    return copy_sign(grown / (grown + 2.0), x)


def logistic(x: Value) -> Value:
    small = exp(-abs(x))
    return select(x < 0.0, small, 1.0) / (small + 1.0)


def logistic_slope(x: Value) -> Value:
    small = exp(-abs(x))
    return small / ((small + 1.0) * (small + 1.0))


def gaussian(a: Value) -> Value:
    """exp(-a**2 / 2) for a in [0, 40]."""
    square = a * a
    return exp(-0.5 * square, -0.5 * fma(a, a, -square))


def normal_tail(a: Value) -> Value:
    """Q(a), the chance that a standard normal variable exceeds a, for a in [0, 40]."""
    t = 4.0 / (a + 4.0)
    return polynomial(fma(t, 2.0, -1.0), _SCALED_TAIL) * t * gaussian(a)


def gelu(x: Value) -> Value:
    """x * Q(-x), as relu(x) - |x| * Q(|x|). The clamp is where Q has underflowed."""
    if x.type == "f32":
        a = at_most(abs(x), 14.0)
        return fma(-a, polynomial(a, _LOG2_TAIL_F32).op("exp2"), at_least(x, 0.0))
    a = at_most(abs(x), 40.0)
    return fma(-a, normal_tail(a), at_least(x, 0.0))
