"""Powers and roots: x**y, the cube root, and the root of a sum of two squares."""

from __future__ import annotations

import math

from ..expression import Value, at_least, bits_of, branch, fma, select
from .exponentials import exp
from .logarithms import log, log_as_pair
from .maths import FLOAT_FIELDS, copy_sign, polynomial

# (1 - e) ** (-1/3) = 1 + e * P(e), by the binomial series.
_INVERSE_CBRT_SERIES = (1 / 3, 2 / 9, 14 / 81)


def power(x: Value, y: Value) -> Value:
    """Return x**y as C's pow does, except that a NaN always propagates.

    The exponents 1/2, 1, 2 and 3, of either sign, take a cheap path that needs no logarithm.
    """
    size = abs(y)
    # Unlike sqrt, pow gives inf for -inf, and 0.0 for -0.0.
    base = branch(size.eq(0.5), select(x.eq(-math.inf), math.inf, (x + 0.0).op("sqrt")), x)
    base = branch(y < 0.0, 1.0 / base, base)
    cheap = branch(size > 1.0, base * select(size.eq(3.0), base * base, base), base)
    is_cheap = size.eq(0.5) | size.eq(1.0) | size.eq(2.0) | size.eq(3.0)
    return branch(~is_cheap, _general_power(x, y), cheap)


def _general_power(x: Value, y: Value) -> Value:
    """Return exp(y * log|x|), with the sign and the special cases of `power`."""
    magnitude = abs(x)
    # The logarithm is a pair of floats, as y multiplies its error up to 2,000 times.
    log_high, log_low = log_as_pair(magnitude, extra_bits=x.type == "f64")
    log_high = select(magnitude.eq(0.0), -math.inf, select(magnitude < math.inf, log_high, magnitude))
    product = y * log_high
    # A product so large that exp is 0 or infinite may have an error that is huge too, or NaN.
    product_error = select(abs(product) < 1000.0, fma(y, log_low, fma(y, log_high, -product)), 0.0)
    result = exp(product, product_error)
    result = select(magnitude.eq(1.0) | y.eq(0.0), 1.0, result)
    y_is_integer = y.op("rint").eq(y)
    half = y * 0.5
    y_is_odd = y_is_integer & ~half.op("rint").eq(half)
    result = select(y_is_odd, copy_sign(result, x), result)
    result = select((x < 0.0) & (x > -math.inf) & ~y_is_integer, math.nan, result)
    return select(x.is_nan() | y.is_nan(), math.nan, result)


def _estimate_inverse_cbrt(a: Value) -> Value:
    """Return a ** (-1/3) to within 4%, for a positive normal `a`.

    A float's bits are nearly its logarithm plus the bias. So this takes -1/3 of the top 32, and rebiases.
    """
    mantissa_bits, bias = FLOAT_FIELDS[a.type]
    lower_bits = bits_of(a.type) - 32
    top = (a.bitcast() >> lower_bits).resized("i32").op("sitofp", "f32")
    offset = (4 / 3 * bias - 0.066) * 2.0 ** (mantissa_bits - lower_bits)  # 0.066 centres the error
    top = fma(top, -1 / 3, offset)
    return (top.op("fptosi", "i32").resized(a.bitcast().type) << lower_bits).bitcast()


def cbrt(x: Value) -> Value:
    """Return the cube root. For a = |x| it is a * y**2, where y = a ** (-1/3), which takes no division."""
    is_small = abs(x) < 1.0
    a = select(is_small, abs(x) * 2.0**96, abs(x))  # clear of the subnormals
    y = _estimate_inverse_cbrt(a)
    terms_of_each_step = (3,) if x.type == "f32" else (3, 1)
    for terms in terms_of_each_step:  # multiply y by the first terms of (1 - error) ** (-1/3)
        error = fma(-(a * y), y * y, 1.0)
        y = fma(y * error, polynomial(error, _INVERSE_CBRT_SERIES[:terms]), y)
    root = a * (y * y)
    root = fma(fma(root * root, -root, a), y * y * (1 / 3), root)  # a step of Newton's method
    is_zero_or_infinite = (x + x).eq(x)
    return select(is_zero_or_infinite, x, copy_sign(select(is_small, root * 2.0**-32, root), x))


def cbrt_slope(x: Value) -> Value:
    root = cbrt(x)
    return 1 / 3 / (root * root)


def hypot(a: Value, b: Value) -> Value:
    """Return sqrt(a**2 + b**2). Both are first divided by a power of two near the larger one."""
    mantissa_bits, bias = FLOAT_FIELDS[a.type]
    x, y = abs(a), abs(b)
    # The larger one's exponent, with its two low bits made 01: both that power and its reciprocal are normal.
    exponent_one = 1 << mantissa_bits
    scale_bits = (at_least(x, y).bitcast() & ((2 * bias - 2) * exponent_one)) | exponent_one
    reciprocal = (2 * bias * exponent_one - scale_bits).bitcast()
    u, v = x * reciprocal, y * reciprocal
    is_infinite = x.eq(math.inf) | y.eq(math.inf)  # then the result is too, even if the other is NaN
    return select(is_infinite, math.inf, fma(u, u, v * v).op("sqrt") * scale_bits.bitcast())


def base_slope(base: Value, exponent: Value) -> Value:
    """Return the derivative of a power by its base. That of `x ** 0` is 0 at x = 0 too."""
    lower = exponent - 1.0
    return select(exponent.eq(0.0), 0.0, exponent * select(lower.eq(0.0), 1.0, power(base, lower)))


def exponent_slope(base: Value, exponent: Value) -> Value:
    """Return the derivative of a power by its exponent. As in PyTorch, that of `0 ** y` is 0 for y >= 0."""
    return select(base.eq(0.0) & (exponent >= 0.0), 0.0, power(base, exponent) * log(base))
