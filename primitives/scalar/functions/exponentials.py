"""The exponential function and its relatives.

Each writes x as k * ln(2) + r, for an integer k and |r| <= ln(2) / 2. Then exp(x) = 2**k * exp(r), where
exp(r) is a polynomial and 2**k is made from the bits of k. For x = 5, k is 7 and r is 0.148.
"""

from __future__ import annotations

import math

from ..expression import Value, at_least, at_most, clamp, fma, select
from . import coefficients
from .maths import FLOAT_FIELDS, polynomial, power_of_two, round_to_integer, times_power_of_two

LOG2_E = 1 / math.log(2)
# ln(2) as the sum of two floats. The first has so few bits that its product with an exponent is exact.
LN2_PARTS = {
    "f32": (0.693359375, math.log(2) - 0.693359375),
    "f64": (0.6931471803691238, 1.9082149292705877e-10),
}
# The arguments just past those at which exp underflows to zero, and at which it overflows.
_EXP_LIMITS = {"f32": (-104.0, 89.0), "f64": (-746.0, 710.0)}
# exp(r) - 1 = r + r**2 * P(r), for |r| <= ln(2) / 2. P is minimax in f32, and Taylor's series in f64.
_EXPM1: coefficients.Fit = {
    "f32": (0.499999981, 0.166665432, 0.0416672018, 0.00836658033, 0.00138825098),
    "f64": tuple(1 / math.factorial(n) for n in range(2, 14)),
}
_BOOST_EXPONENTS = {"f32": 32, "f64": 61}  # the bits of the mantissa, and nine more
EXPM1_LIMIT = 80.0  # of the argument of `bounded_expm1`; below minus this, expm1 has long been -1


def reduce_by_ln2(x: Value) -> tuple[Value, Value]:
    """Return (r, k) such that x = k * ln(2) + r, with k as an integer."""
    ln2_high, ln2_low = LN2_PARTS[x.type]
    float_k, k = round_to_integer(x, LOG2_E)
    return fma(float_k, -ln2_low, fma(float_k, -ln2_high, x)), k


def split_exp(x: Value, correction: Value | None = None) -> tuple[Value, Value]:
    """Return (exp(r) - 1, k) such that x + correction = k * ln(2) + r."""
    r, exponent = reduce_by_ln2(x)
    if correction is not None:
        r = r + correction
    return fma(polynomial(r, _EXPM1[x.type]), r * r, r), exponent


def exp(x: Value, correction: Value | None = None) -> Value:
    """Return exp(x + correction), where the correction is what x has lost to rounding."""
    fraction, exponent = split_exp(clamp(x, *_EXP_LIMITS[x.type]), correction)
    return times_power_of_two(fraction + 1.0, exponent)


def exp_boost(type: str) -> float:
    """Return the power of two by which `boosted_exp` multiplies its result."""
    return 2.0 ** _BOOST_EXPONENTS[type]


def boosted_exp(x: Value) -> Value:
    """Return exp(x) * exp_boost(x.type), for x <= 0.

    That is a normal float wherever exp(x) is not 0, so it takes one scaling by a power of two, and not two.
    """
    boost = _BOOST_EXPONENTS[x.type]
    lowest = -(FLOAT_FIELDS[x.type].bias + boost) * math.log(2)  # here the scale has the bits of 0.0
    fraction, exponent = split_exp(at_least(x, lowest))
    scale = power_of_two(exponent + boost)
    return fma(fraction, scale, scale)


def bounded_expm1(x: Value) -> Value:
    """Return exp(x) - 1 for |x| <= EXPM1_LIMIT, in fewer steps than `expm1`."""
    fraction, exponent = split_exp(x)
    scale = power_of_two(exponent)
    return fma(fraction, scale, scale - 1.0)


def unless_tiny(x: Value, result: Value) -> Value:
    """Return `result`, or x if that is tiny. A function that starts as x thus keeps -0 and subnormals."""
    return select(abs(x) < 2.0**-60, x, result)


def expm1(x: Value) -> Value:
    fraction, exponent = split_exp(clamp(x, -EXPM1_LIMIT, _EXP_LIMITS[x.type][1]))
    half_scale = power_of_two(exponent - 1)  # 2**exponent may overflow where the result does not
    return unless_tiny(x, fma(fraction, half_scale, half_scale - 0.5) * 2.0)


def split_exp2(x: Value) -> tuple[Value, Value]:
    """Return (2**r, k) such that x = k + r, with k as an integer and |r| <= 1/2."""
    float_k, k = round_to_integer(x)
    r = x - float_k
    return fma(polynomial(r, coefficients.EXP2[x.type]), r, 1.0), k


def exp2(x: Value) -> Value:
    mantissa_bits, bias = FLOAT_FIELDS[x.type]
    underflow, overflow = -2.0 - bias - mantissa_bits, bias + 1.0
    return times_power_of_two(*split_exp2(clamp(x, underflow, overflow)))


def logistic(x: Value) -> Value:
    """Return 1 / (1 + exp(-x)), by way of an exponential that cannot overflow."""
    small = exp(-abs(x))
    return select(x < 0.0, small, 1.0) / (small + 1.0)


def logistic_slope(x: Value) -> Value:
    small = exp(-abs(x))
    return small / ((small + 1.0) * (small + 1.0))


def times_logistic(x: Value, z: Value) -> Value:
    """Return x / (1 + exp(-z)), or 0 where exp overflows. In f32 it is quick, and loses |z| ULP for z < 0."""
    exponential = at_most(z * -LOG2_E, 128.0).op("exp2") if z.type == "f32" else exp(-z)
    return select(exponential.eq(math.inf), 0.0, x / (exponential + 1.0))
