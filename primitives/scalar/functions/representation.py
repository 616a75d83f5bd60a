"""Functions of how a float is stored: its sign, its exponent and its neighbours."""

from __future__ import annotations

import math

from ....memory.dtypes import F32, F64, S32, DataType
from ..elements import Element, Source, floating, largest_finite, stored
from ..expression import Value, at_least, at_most, rarely, select
from .maths import PRECISIONS, copy_sign, floor, power_of_two


def negative(x: Value) -> Value:
    """On the bits, as arithmetic need not keep the sign of a NaN."""
    return (x.recast() ^ x.like(-0.0).recast()).recast()


def sign(x: Value) -> Value:
    return select(x > 0.0, 1.0, select(x < 0.0, -1.0, abs(x)))


def heaviside(x: Value, at_zero: Value) -> Value:
    return select(x > 0.0, 1.0, select(x < 0.0, 0.0, select(x.eq(0.0), at_zero, x)))


def trunc(x: Value) -> Value:
    return copy_sign(floor(abs(x)), x)


def frexp(x: Value) -> tuple[Value, Value]:
    """(m, k) such that x = m * 2**k and 1/2 <= |m| < 1, with k in i32; or (x, 0) if there are none."""
    mantissa, bias, *_ = PRECISIONS[x.type]
    subnormal, field = abs(x) < 2.0 ** (1 - bias), 2 * bias + 1 << mantissa
    bits = select(subnormal, x * 2.0**64, x).recast()
    biased = ((bits & field) >> mantissa).resized("i32")
    ordinary = (abs(x) > 0.0) & (abs(x) < math.inf)
    return (
        select(ordinary, (bits & ~field | bias - 1 << mantissa).recast(), x),
        select(ordinary, biased - select(subnormal, biased.like(bias + 63), bias - 1), 0),
    )


def _far_ldexp(x: Value, count: Value) -> Value:
    """In three steps, the longest last: if an earlier one rounds, the last leaves only zero."""
    bias, steps = PRECISIONS[x.type].bias, []
    for _ in range(3):
        steps.append(at_most(at_least(count, 1 - bias), bias))
        count = count - steps[-1]
    for step in reversed(steps):
        x = x * power_of_two(step.resized(x.recast().type, signed=True))
    return x


def ldexp(dtype: DataType, real: str, a: Source, b: Source) -> Element:
    x, count, bias = a.real(real), b.exact().to(S32).value, PRECISIONS[real].bias
    usual = x * power_of_two(count.resized(x.recast().type, signed=True))
    return floating(rarely(~(count + (bias - 1)).ult(2 * bias), _far_ldexp, [x, count], usual))


def _stepping_type(dtype: DataType, real: str) -> DataType:
    return dtype.canonical if dtype.is_float else F64 if real == "f64" else F32


def nextafter(dtype: DataType, real: str, a: Source, b: Source) -> Element:
    own = _stepping_type(dtype, real)
    start, goal = a.to(own), b.to(own)
    x, y = start.value, goal.value
    onward = start.bits + select((x < y) ^ (x > 0.0), start.bits.like(-1), 1)
    onward = select(x.eq(0.0), goal.bits & 1 << own.bits - 1 | 1, onward)
    return stored(select((x < y) | (x > y), onward, select(x.is_nan(), start.bits, goal.bits)), own)


def spacing(dtype: DataType, real: str, a: Source) -> Element:
    """From x to its neighbour further from zero, which for either zero is the positive one."""
    own = _stepping_type(dtype, real)
    start = a.to(own)
    x = start.value
    beyond = stored(select(x.eq(0.0), 1, start.bits + 1), own).value
    if own.bits <= 8:  # the code after the largest may be NaN, or a zero
        beyond = select(abs(x).eq(largest_finite(own)), x * math.inf, beyond)
    return floating(beyond - x)
