"""The logarithms.

Each writes its argument as m * 2**k with sqrt(1/2) <= m < sqrt(2), so that the logarithm is k * ln(2) +
log(m). For 10, m is 1.25 and k is 3. With f = m - 1 and s = f / (m + 1), log(m) is either a polynomial in f,
or 2 * atanh(s), whose series converges fast.
"""

from __future__ import annotations

import math
import struct

from ..expression import Value, at_least, fma, select
from . import coefficients
from .exponentials import LN2_PARTS, LOG2_E, exp, exp2
from .maths import FLOAT_FIELDS, polynomial

_SQRT_HALF_BITS = {"f32": 0x3F3504F3, "f64": 0x3FE6A09E667F3BCD}
_LARGEST_S = 0.172  # a little over (sqrt(2) - 1) / (sqrt(2) + 1)
# 1 / log(base), as the sum of two f64 numbers.
_RECIPROCAL_LOGS = {
    2: (1.4426950408889634, 2.0355273740931033e-17),
    10: (0.4342944819032518, 1.098319650216765e-17),
}
# fmt: off
# The minimax polynomial for (log(1 + f) - f) / f**2 on [sqrt(1/2) - 1, sqrt(2) - 1].
_LOG1P_F32 = (
    -0.5, 0.333333317, -0.25000821, 0.200012269, -0.166233575, 0.142017582, -0.131601807, 0.127615761,
    -0.0763450038,
)
# fmt: on


def _split_exponent(x: Value) -> tuple[Value, Value]:
    """Return the floats (m, k) such that x = m * 2**k and sqrt(1/2) <= m < sqrt(2), for finite positive x."""
    mantissa_bits, bias = FLOAT_FIELDS[x.type]
    is_subnormal = x < 2.0 ** (1 - bias)
    bits = select(is_subnormal, x * 2.0**64, x).bitcast()
    exponent = (bits - _SQRT_HALF_BITS[x.type]).ashr(mantissa_bits)
    k = exponent.resized("i32").op("sitofp", x.type)
    m = (bits - (exponent << mantissa_bits)).bitcast()
    return m, select(is_subnormal, k - 64.0, k)


def _atanh_tail(s: Value, largest: float) -> Value:
    """Return 2 * atanh(s) - 2 * s for |s| <= largest, from enough of its series to have bits to spare."""
    terms = math.ceil(FLOAT_FIELDS[s.type].mantissa_bits / -math.log2(largest**2))
    return s * (s * s) * polynomial(s * s, [2 / (2 * n + 3) for n in range(terms)])


def _add_up_log(k: Value, f: Value, tail: Value) -> Value:
    """Return k * ln(2) + f + tail, adding the smallest terms first."""
    ln2_high, ln2_low = LN2_PARTS[k.type]
    return fma(k, ln2_high, fma(k, ln2_low, tail) + f)


def _with_special_cases(x: Value, logarithm: Value) -> Value:
    """Return `logarithm` where x is finite and positive, and the logarithm of x wherever it is not."""
    result = select(x < math.inf, logarithm, x)
    return select(x <= 0.0, select(x < 0.0, x.like(math.nan), -math.inf), result)


def log(x: Value) -> Value:
    m, k = _split_exponent(x)
    f = m - 1.0
    if x.type == "f32":
        tail = polynomial(f, _LOG1P_F32) * (f * f)
    else:
        s = f / (m + 1.0)
        tail = _atanh_tail(s, _LARGEST_S) - s * f  # as 2s = f - sf
    return _with_special_cases(x, _add_up_log(k, f, tail))


def log1p_of_fraction(x: Value) -> Value:
    """Return log(1 + x) for x in [0, 1], in fewer steps than `log1p`."""
    s = x / (x + 2.0)
    return fma(s, 2.0, _atanh_tail(s, 1 / 3))


def finite_log1p(x: Value, add_ln2: Value | None = None) -> Value:
    """Return log(1 + x) for finite x > -1, plus ln(2) where the i1 `add_ln2` is true.

    1 + x = (1 + f) * 2**k. The rounded sum gives only k; f is x / 2**k + (1 / 2**k - 1), which loses nothing.
    """
    mantissa_bits = FLOAT_FIELDS[x.type].mantissa_bits
    exponent = ((x + 1.0).bitcast() - _SQRT_HALF_BITS[x.type]).ashr(mantissa_bits)
    four = x.like(4.0)  # 4 / 2**k is normal for every k, which 1 / 2**k is not
    scaled_x = (x.bitcast() - (exponent << mantissa_bits)).bitcast()
    scaled_four = (four.bitcast() - (exponent << mantissa_bits)).bitcast()
    f = scaled_x + fma(scaled_four, 0.25, -1.0)
    k = exponent.resized("i32").op("sitofp", x.type)
    if add_ln2 is not None:
        k = select(add_ln2, k + 1.0, k)
    if x.type == "f32":
        tail = polynomial(f, _LOG1P_F32) * (f * f)
    else:  # log(1 + f) = 2 * atanh(s), and 2s = f - sf
        s = f / (f + 2.0)
        tail = s * fma(polynomial(s * s, [2 * c for c in coefficients.ATANH["f64"]]), s * s, -f)
    return _add_up_log(k, f, tail)


def log1p(x: Value) -> Value:
    return select(x.eq(0.0), x, _with_special_cases(x + 1.0, finite_log1p(x)))


def _split_atanh_tail(s: Value) -> tuple[Value, Value]:
    """Return `_atanh_tail` in f64 as a sum: its first term, 2/3 * s**3, and the rest.

    The rest includes all that the first term has lost to rounding.
    """
    square = s * s
    cube = square * s
    first = cube * (2 / 3)
    cube_error = fma(fma(s, s, -square), s, fma(square, s, -cube))
    later_terms = square * polynomial(square, [2 / (2 * n + 5) for n in range(11)])
    factor = later_terms + 2.0**-53 / 3  # the constant is what an f64 lacks of 2/3
    first_error = fma(cube_error, 2 / 3, fma(cube, 2 / 3, -first))
    return first, fma(cube, factor, first_error)


def log_as_pair(x: Value, extra_bits: bool = False) -> tuple[Value, Value]:
    """Return log(x) for finite positive x as (high, low), two floats whose exact sum is more precise.

    `extra_bits` gains four more bits in f64.
    """
    ln2_high, ln2_low = LN2_PARTS[x.type]
    m, k = _split_exponent(x)
    f, divisor = m - 1.0, m + 1.0
    s = f / divisor
    s_error = (fma(-s, divisor, f) - s * ((1.0 - divisor) + m)) / divisor
    k_ln2 = k * ln2_high
    high = k_ln2 + 2.0 * s
    if extra_bits:
        cubic_term, tail = _split_atanh_tail(s)
    else:
        cubic_term, tail = None, _atanh_tail(s, _LARGEST_S)
    low = fma(k, ln2_low, fma(2.0 * s_error, fma(s, s, 1.0), tail))
    # For |a| >= |b|, (a - (a + b)) + b is exactly what a + b loses to rounding.
    low = ((k_ln2 - high) + 2.0 * s) + low
    if cubic_term is not None:
        high, low = high + cubic_term, ((high - (high + cubic_term)) + cubic_term) + low
    total = high + low
    return total, (high - total) + low


def _log_to_base(x: Value, base: int) -> Value:
    """Return the logarithm by way of a pair of floats, so that a power of the base gives its exponent."""
    factor_high, factor_low = _RECIPROCAL_LOGS[base]
    if x.type == "f32":
        (rounded,) = struct.unpack("f", struct.pack("f", factor_high))
        factor_high, factor_low = rounded, factor_high - rounded
    high, low = log_as_pair(x)
    return _with_special_cases(x, fma(high, factor_high, fma(high, factor_low, low * factor_high)))


def log2(x: Value) -> Value:
    return _log_to_base(x, 2)


def log10(x: Value) -> Value:
    return _log_to_base(x, 10)


def _negated_distance(a: Value, b: Value) -> Value:
    return select(a.eq(b), 0.0, -abs(a - b))  # an infinity is no distance from itself


def logaddexp(a: Value, b: Value) -> Value:
    """Return log(exp(a) + exp(b)), without overflow."""
    return at_least(a, b) + log1p_of_fraction(exp(_negated_distance(a, b)))


def logaddexp2(a: Value, b: Value) -> Value:
    """Return log2(2**a + 2**b), without overflow."""
    return at_least(a, b) + log1p_of_fraction(exp2(_negated_distance(a, b))) * LOG2_E
