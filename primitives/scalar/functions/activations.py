"""The forms of the catalogue's functions that do not fit a row.

A parameter that was left out is a Python float, and any other a Value. In an integer form it is None or a
Source, and `real` is what the floating form gave.
"""

from __future__ import annotations

import math
import operator
from typing import Any

from ....memory.dtypes import BOOL, S64, DataType
from .. import arithmetic
from ..elements import Element, Source, boolean, choose
from ..expression import Value, at_least, at_most, fma, select
from . import maths


def times(factor: Value | float, x: Value) -> Value:
    """factor * x, where a zero factor gives zero for an infinite x too, as the limit does."""
    if isinstance(factor, float) and factor:
        return x if factor == 1 else x * factor
    factor = x.like(factor)
    return select(factor.eq(0.0) & ~x.is_nan(), 0.0, factor * x)


def step(condition: Value, x: Value, inside: Any = 1.0, outside: Any = 0.0) -> Value:
    return select(condition, x.like(inside), outside)


def relu(x: Value, alpha: Any) -> Value:
    return at_least(x, 0.0) if isinstance(alpha, float) else select(x > 0.0, x, times(alpha, x))


def clip(x: Value, alpha: Any, beta: Any) -> Value:
    low, high = x.like(alpha), x.like(beta)
    return select(low.is_nan() | high.is_nan(), math.nan, at_most(at_least(x, low), high))


def linear(x: Value, alpha: Any, beta: Any) -> Value:
    return fma(select(x.like(alpha).eq(0.0) & ~x.is_nan(), 0.0, x), alpha, beta)


def _corners(x: Value, alpha: Any, beta: Any) -> tuple[Value, Value]:
    """Whether `alpha * x + beta` is at most 0, and whether it is at least 1.

    The product is rounded first. In a fused multiply-add, -3 times an f64 1/6 falls just short of -1/2.
    """
    product, offset = times(alpha, x), x.like(beta)
    return product <= -offset, product >= 1.0 - offset


def hardsigmoid(x: Value, alpha: Any, beta: Any) -> Value:
    gate = at_most(at_least(linear(x, alpha, beta), 0.0), 1.0)
    return select(_corners(x, alpha, beta)[0], 0.0, gate) if x.type == "f64" else gate


def hardsigmoid_slope(x: Value, alpha: Any, beta: Any) -> Value:
    below, above = _corners(x, alpha, beta)
    return step(~(below | above), x, alpha)


def hardswish_slope(x: Value, alpha: Any, beta: Any) -> Value:
    below, above = _corners(x, alpha, beta)
    return select(below, 0.0, select(above, 1.0, linear(x, alpha, beta) + times(alpha, x)))


def elu(x: Value, alpha: Any) -> Value:
    return select(x >= 0.0, x, maths.expm1(at_most(at_least(x, -80.0), 0.0)) * alpha)


def _gated(gate: Value, x: Value) -> Value:
    """gate * x, for a gate that is NaN wherever x is."""
    return select(gate.eq(0.0), 0.0, gate * x)


def soft_relu(x: Value, alpha: Any) -> Value:
    z = times(alpha, x)
    excess = maths.log1p(maths.exp(-abs(z)))
    return select(z > 0.0, x, 0.0) + (excess if isinstance(alpha, float) else excess / alpha)


def swish_slope(x: Value, alpha: Any) -> Value:
    z = times(alpha, x)
    return maths.logistic(z) + _gated(maths.logistic_slope(z), z)


def _mish_gate(x: Value) -> tuple[Value, Value]:
    """tanh(softplus(x)) and its derivative, from one exponential."""
    grown = maths.exp(at_most(x, 21.0))
    n = grown * (grown + 2.0)
    return n / (n + 2.0), select(x > 21.0, 0.0, 4.0 * grown / (n + 2.0) * ((grown + 1.0) / (n + 2.0)))


def mish_slope(x: Value) -> Value:
    gate, slope = _mish_gate(x)
    return gate + _gated(slope, x)


_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _gelu_tanh_argument(x: Value) -> Value:
    """z such that (1 + tanh(z / 2)) / 2, which is logistic(z), is the gate."""
    return x * fma(x * x, _GELU_CUBIC, _GELU_LINEAR)


def gelu_tanh_slope(x: Value) -> Value:
    z = _gelu_tanh_argument(x)
    return maths.logistic(z) + _gated(maths.logistic_slope(z), x * fma(x * x, 3 * _GELU_CUBIC, _GELU_LINEAR))


def gelu_erf_slope(x: Value) -> Value:
    a = at_most(abs(x), 40.0)
    below = fma(a * -(1 / math.sqrt(2 * math.pi)), maths.gaussian(a), maths.normal_tail(a))
    return select(x < 0.0, below, 1.0 - below)


def relu_slope(x: Value, alpha: Any) -> Value:
    return step(x > 0.0, x, 1.0, alpha)


def clip_v2_slope(x: Value, alpha: Any, beta: Any) -> Value:
    return step((x > alpha) & (x < beta), x)


def swish(x: Value, alpha: Any) -> Value:
    return maths.over_one_plus_exp(x, times(alpha, x))


def hardswish(x: Value, alpha: Any, beta: Any) -> Value:
    return _gated(hardsigmoid(x, alpha, beta), x)


def mish(x: Value) -> Value:
    return _gated(_mish_gate(x)[0], x)


def gelu_tanh(x: Value) -> Value:
    return maths.over_one_plus_exp(x, _gelu_tanh_argument(x))


def pow_slope(x: Value, alpha: Any, beta: Any) -> Value:
    return select(x.like(beta).eq(0.0), 0.0, maths.power(x, x.like(beta) - 1.0) * alpha * beta)


def whole_abs(n: Element, dtype: DataType, real: Element) -> Element:
    return arithmetic.prelu(n, arithmetic.literal(n, -1), dtype)


def whole_neg(n: Element, dtype: DataType, real: Element) -> Element:
    return arithmetic.subtract(arithmetic.literal(n, 0), n, dtype)


def whole_sign(n: Element, dtype: DataType, real: Element) -> Element:
    if n.low >= 0:
        return boolean(n.truth()).to(dtype)
    return arithmetic.within(at_most(at_least(n.value, -1), 1), -1, 1).to(dtype)


def whole_relu(n: Element, dtype: DataType, real: Element, alpha: Source | None) -> Element:
    zero = arithmetic.literal(n, 0)
    return choose(arithmetic.compare(operator.gt, n, zero, S64).truth(), n, real if alpha else zero, dtype)


def whole_clip(n: Element, dtype: DataType, real: Element, *bounds: Source | None) -> Element:
    for limit, bound in zip((arithmetic.maximum, arithmetic.minimum), bounds, strict=True):
        if bound is not None:
            whole = bound.to(arithmetic.accumulator(dtype)) if bound.dtype.is_float else bound.exact()
            n = limit(n, whole, S64 if dtype is BOOL else dtype)
    return n
