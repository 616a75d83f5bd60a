"""The activation functions and their slopes, and the integer forms of the unary functions.

Many of these take the parameters alpha and beta. A parameter is a `Value` if the caller gave it. Otherwise it
is the catalogue's default, as a Python float, so `isinstance(alpha, float)` selects a cheaper form for that.
"""

from __future__ import annotations

import math
import operator

from ....memory.dtypes import BOOL, S64, DataType
from .. import arithmetic
from ..elements import Element, Source, boolean, choose
from ..expression import Value, at_least, at_most, clamp, fma, select
from ..integers import from_bits
from .exponentials import EXPM1_LIMIT, bounded_expm1, exp, logistic, logistic_slope, times_logistic
from .logarithms import log1p_of_fraction
from .powers import power

Parameter = Value | float

_MISH_LIMIT = 21.0  # from here on, tanh(softplus(x)) rounds to 1
# The tanh form of GELU is x * logistic(GELU_LINEAR * x + GELU_CUBIC * x**3).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


def _times(factor: Parameter, x: Value) -> Value:
    """Return factor * x. A zero factor gives zero for an infinite x too, as the limit does."""
    if isinstance(factor, float) and factor != 0:
        return x if factor == 1 else x * factor
    factor = x.like(factor)
    return select(factor.eq(0.0) & ~x.is_nan(), 0.0, factor * x)


def _gated(gate: Value, x: Value) -> Value:
    """Return gate * x. A zero gate gives zero for an infinite x too. The gate must be NaN wherever x is."""
    return select(gate.eq(0.0), 0.0, gate * x)


def abs_slope(x: Value) -> Value:
    return select(x > 0.0, 1.0, select(x < 0.0, x.like(-1.0), 0.0))


def relu(x: Value, alpha: Parameter) -> Value:
    return at_least(x, 0.0) if isinstance(alpha, float) else select(x > 0.0, x, _times(alpha, x))


def relu_slope(x: Value, alpha: Parameter) -> Value:
    return select(x > 0.0, x.like(1.0), alpha)


def prelu(x: Value, alpha: Value) -> Value:
    """Return relu with a slope that is an operand. Where that is NaN, so is the result."""
    return select((x > 0.0) & ~alpha.is_nan(), x, _times(alpha, x))


def clip(x: Value, alpha: Parameter, beta: Parameter) -> Value:
    low, high = x.like(alpha), x.like(beta)
    return select(low.is_nan() | high.is_nan(), math.nan, clamp(x, low, high))


def clip_slope(x: Value, alpha: Parameter, beta: Parameter) -> Value:
    return select((x > alpha) & (x <= beta), x.like(1.0), 0.0)


def clip_v2_slope(x: Value, alpha: Parameter, beta: Parameter) -> Value:
    return select((x > alpha) & (x < beta), x.like(1.0), 0.0)


def linear(x: Value, alpha: Parameter, beta: Parameter) -> Value:
    """Return alpha * x + beta, rounded once. A zero alpha gives beta for an infinite x too."""
    return fma(select(x.like(alpha).eq(0.0) & ~x.is_nan(), 0.0, x), alpha, beta)


def saturated_ends(x: Value, alpha: Parameter, beta: Parameter) -> tuple[Value, Value]:
    """Return whether `alpha * x + beta` is at most 0, and whether it is at least 1.

    The product is rounded first. In a fused multiply-add, -3 times an f64 1/6 falls just short of -1/2.
    """
    product, offset = _times(alpha, x), x.like(beta)
    return product <= -offset, product >= 1.0 - offset


def hardsigmoid(x: Value, alpha: Parameter, beta: Parameter) -> Value:
    result = clamp(linear(x, alpha, beta), 0.0, 1.0)
    if x.type != "f64":
        return result
    below, _ = saturated_ends(x, alpha, beta)
    return select(below, 0.0, result)


def hardsigmoid_slope(x: Value, alpha: Parameter, beta: Parameter) -> Value:
    below, above = saturated_ends(x, alpha, beta)
    return select(~(below | above), x.like(alpha), 0.0)


def hardswish(x: Value, alpha: Parameter, beta: Parameter) -> Value:
    return _gated(hardsigmoid(x, alpha, beta), x)


def hardswish_slope(x: Value, alpha: Parameter, beta: Parameter) -> Value:
    below, above = saturated_ends(x, alpha, beta)
    return select(below, 0.0, select(above, 1.0, linear(x, alpha, beta) + _times(alpha, x)))


def elu(x: Value, alpha: Parameter) -> Value:
    return select(x >= 0.0, x, bounded_expm1(clamp(x, -EXPM1_LIMIT, 0.0)) * alpha)


def elu_slope(x: Value, alpha: Parameter) -> Value:
    return select(x > 0.0, 1.0, exp(x) * alpha)


def elu_slope_from_dst(y: Value, alpha: Parameter) -> Value:
    return select(y > 0.0, 1.0, y + alpha)


def soft_relu(x: Value, alpha: Parameter) -> Value:
    """Return log(1 + exp(alpha * x)) / alpha, as a relu plus a term whose exponential cannot overflow."""
    z = _times(alpha, x)
    excess = log1p_of_fraction(exp(-abs(z)))
    return select(z > 0.0, x, 0.0) + (excess if isinstance(alpha, float) else excess / alpha)


def soft_relu_slope(x: Value, alpha: Parameter) -> Value:
    return logistic(_times(alpha, x))


def swish(x: Value, alpha: Parameter) -> Value:
    return times_logistic(x, _times(alpha, x))


def swish_slope(x: Value, alpha: Parameter) -> Value:
    z = _times(alpha, x)
    return logistic(z) + _gated(logistic_slope(z), z)


def mish_gate(x: Value) -> tuple[Value, Value]:
    """Return tanh(softplus(x)) and its derivative, from one exponential."""
    e = exp(at_most(x, _MISH_LIMIT))
    n = e * (e + 2.0)
    divisor = n + 2.0
    return n / divisor, select(x > _MISH_LIMIT, 0.0, 4.0 * e / divisor * ((e + 1.0) / divisor))


def mish(x: Value) -> Value:
    gate, _ = mish_gate(x)
    return _gated(gate, x)


def mish_slope(x: Value) -> Value:
    gate, slope = mish_gate(x)
    return gate + _gated(slope, x)


def _gelu_tanh_argument(x: Value) -> Value:
    """Return the z for which GELU is x * (1 + tanh(z / 2)) / 2, which is x * logistic(z)."""
    return x * fma(x * x, GELU_CUBIC, GELU_LINEAR)


def gelu_tanh(x: Value) -> Value:
    return times_logistic(x, _gelu_tanh_argument(x))


def gelu_tanh_slope(x: Value) -> Value:
    z = _gelu_tanh_argument(x)
    return logistic(z) + _gated(logistic_slope(z), x * fma(x * x, 3 * GELU_CUBIC, GELU_LINEAR))


def scaled_power(x: Value, alpha: Parameter, beta: Parameter) -> Value:
    """Return alpha * x**beta."""
    return _times(alpha, power(x, x.like(beta)))


def scaled_power_slope(x: Value, alpha: Parameter, beta: Parameter) -> Value:
    return select(x.like(beta).eq(0.0), 0.0, power(x, x.like(beta) - 1.0) * alpha * beta)


# The integer forms. `catalogue.Function` describes their arguments.


def integer_identity(n: Element, dtype: DataType, float_result: Element) -> Element:
    """Return n, which is what every way of rounding gives."""
    return n


def integer_abs(n: Element, dtype: DataType, float_result: Element) -> Element:
    return arithmetic.prelu(n, arithmetic.literal(n, -1), dtype)


def integer_neg(n: Element, dtype: DataType, float_result: Element) -> Element:
    return arithmetic.subtract(arithmetic.literal(n, 0), n, dtype)


def integer_square(n: Element, dtype: DataType, float_result: Element) -> Element:
    return arithmetic.multiply(n, n, dtype)


def integer_sign(n: Element, dtype: DataType, float_result: Element) -> Element:
    if n.low >= 0:
        return boolean(n.truth()).to(dtype)
    return from_bits(clamp(n.value, -1, 1), -1, 1).to(dtype)


def integer_relu(n: Element, dtype: DataType, float_result: Element, alpha: Source | None) -> Element:
    """Return a positive n exactly. With an alpha, any other n is scaled as a float, and then rounded."""
    zero = arithmetic.literal(n, 0)
    is_positive = arithmetic.compare(operator.gt, n, zero, S64).truth()
    return choose(is_positive, n, zero if alpha is None else float_result, dtype)


def integer_clip(n: Element, dtype: DataType, float_result: Element, *bounds: Source | None) -> Element:
    """Clip n to the lower and the upper bound, where given. A bound that is a float is rounded first."""
    for limit, bound in zip((arithmetic.maximum, arithmetic.minimum), bounds, strict=True):
        if bound is not None:
            integer_bound = (
                bound.to(arithmetic.accumulator(dtype)) if bound.dtype.is_float else bound.as_element()
            )
            n = limit(n, integer_bound, S64 if dtype is BOOL else dtype)
    return n
