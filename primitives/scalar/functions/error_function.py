"""The error function, its complement, and the functions of the normal distribution that GELU is made of.

Q(a), the normal tail, is the probability that a standard normal variable exceeds a.
"""

from __future__ import annotations

import math

from ..expression import Value, at_least, at_most, fma, select
from . import coefficients
from .exponentials import exp, split_exp, split_exp2
from .maths import copy_sign, polynomial, power_of_two, times_power_of_two

# The arguments from which erf rounds to 1, and from which erfc and Q underflow.
_ERF_LIMIT = {"f32": 4.0, "f64": 6.0}
_ERFC_LIMIT = {"f32": 10.1, "f64": 27.3}
_TAIL_LIMIT = {"f32": 14.0, "f64": 40.0}
_ERFCX_SHIFT = {"f32": 2.0, "f64": 4.0}  # the k of `coefficients.ERFCX`

# fmt: off
# The minimax polynomial for log2(Q(a)) on [0, 14], weighted so that a * Q(a) is within 1.5e-7.
_LOG2_TAIL_F32 = (
    -1.0, -1.15111829, -0.459036772, -0.0530587394, 0.00785793295, -0.000703574134, 2.58611808e-05,
)
# A Chebyshev fit of Q(a) * exp(a**2 / 2) / t in powers of 2t - 1, where t = 4 / (4 + a) and a <= 40.
_SCALED_TAIL = (
    0.18882128260393788, 0.15197416049297294, 0.09678435018555484, 0.04663046448992335,
    0.015099143722669163, 0.0018850472414062543, -0.0008699230904510149, -0.00040770461062014716,
    3.333606244589607e-05, 5.777370603749276e-05, -4.769608514812176e-07, -8.78605374206445e-06,
    1.7873270813696003e-07, 1.479753296538511e-06, -1.5624767488424463e-07, -2.5501783481421163e-07,
    6.588577640171114e-08, 3.86549204780548e-08, -1.9086782108602714e-08, -3.710597518187836e-09,
    3.4941320389877053e-09, 2.538239294124045e-12, -2.497656040005819e-10,
)
# fmt: on


def erf(x: Value) -> Value:
    """Return erf(x), which is a polynomial up to |x| = 1, and 1 - 2**polynomial beyond."""
    a = abs(x)
    log2_erfc = polynomial(at_most(a, _ERF_LIMIT[x.type]) - 1.0, coefficients.LOG2_ERFC[x.type])
    if x.type == "f32":
        if_large = 1.0 - log2_erfc.op("exp2")
    else:
        fraction, exponent = split_exp2(log2_erfc)
        if_large = fma(-fraction, power_of_two(exponent), 1.0)
    if_small = fma(polynomial(a * a, coefficients.ERF[x.type]), a, a)
    return copy_sign(select(a > 1.0, if_large, if_small), x)


def erfc(x: Value) -> Value:
    """Return 1 - erf(x). For a = |x| that is exp(-a**2) times a factor that varies slowly."""
    a = at_most(abs(x), _ERFC_LIMIT[x.type])
    inverse = 1.0 / (a + _ERFCX_SHIFT[x.type])
    square = a * a
    factor = polynomial(fma(a, inverse, -0.5), coefficients.ERFCX[x.type]) * inverse
    fraction, exponent = split_exp(-square, correction=fma(-a, a, square))
    tail = times_power_of_two(fma(factor, fraction, factor), exponent)
    return select(x < 0.0, 2.0 - tail, tail)


def erf_slope(x: Value) -> Value:
    return exp(-(x * x)) * (2 / math.sqrt(math.pi))


def _gaussian(a: Value) -> Value:
    """Return exp(-a**2 / 2), for a in [0, 40]."""
    square = a * a
    return exp(-0.5 * square, correction=-0.5 * fma(a, a, -square))


def _normal_tail(a: Value) -> Value:
    """Return Q(a), for a in [0, 40]."""
    t = 4.0 / (a + 4.0)
    return polynomial(fma(t, 2.0, -1.0), _SCALED_TAIL) * t * _gaussian(a)


def gelu(x: Value) -> Value:
    """Return x * Q(-x), as relu(x) - |x| * Q(|x|)."""
    a = at_most(abs(x), _TAIL_LIMIT[x.type])
    if x.type == "f32":
        return fma(-a, polynomial(a, _LOG2_TAIL_F32).op("exp2"), at_least(x, 0.0))
    return fma(-a, _normal_tail(a), at_least(x, 0.0))


def gelu_slope(x: Value) -> Value:
    a = at_most(abs(x), _TAIL_LIMIT["f64"])  # both types take the longer polynomial
    slope_at_minus_a = fma(a * -(1 / math.sqrt(2 * math.pi)), _gaussian(a), _normal_tail(a))
    return select(x < 0.0, slope_at_minus_a, 1.0 - slope_at_minus_a)
