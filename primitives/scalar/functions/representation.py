"""The functions of how a float is stored: its sign, its exponent and its neighbours.

`ldexp`, `nextafter` and `spacing` work on elements; `catalogue.Function` describes their arguments.
"""

from __future__ import annotations

import math

from ....memory.dtypes import F32, F64, S32, DataType
from ..elements import Element, Source, floating, largest_finite, stored
from ..expression import Value, clamp, select
from ..program import rarely
from .maths import FLOAT_FIELDS, copy_sign, floor, power_of_two, sign_mask


def negative(x: Value) -> Value:
    """Return -x by flipping the sign bit, as arithmetic need not keep the sign of a NaN."""
    return (x.bitcast() ^ sign_mask(x)).bitcast()


def sign(x: Value) -> Value:
    return select(x > 0.0, 1.0, select(x < 0.0, -1.0, abs(x)))


def heaviside(x: Value, at_zero: Value) -> Value:
    return select(x > 0.0, 1.0, select(x < 0.0, 0.0, select(x.eq(0.0), at_zero, x)))


def trunc(x: Value) -> Value:
    return copy_sign(floor(abs(x)), x)


def frexp(x: Value) -> tuple[Value, Value]:
    """Return (m, k) such that x = m * 2**k and 1/2 <= |m| < 1, with k in an i32.

    A zero, an infinity or a NaN gives (x, 0).
    """
    mantissa_bits, bias = FLOAT_FIELDS[x.type]
    exponent_mask = (2 * bias + 1) << mantissa_bits
    exponent_of_half = bias - 1  # as it is stored
    is_subnormal = abs(x) < 2.0 ** (1 - bias)
    bits = select(is_subnormal, x * 2.0**64, x).bitcast()
    exponent = ((bits & exponent_mask) >> mantissa_bits).resized("i32")
    is_ordinary = (abs(x) > 0.0) & (abs(x) < math.inf)
    m = select(is_ordinary, ((bits & ~exponent_mask) | (exponent_of_half << mantissa_bits)).bitcast(), x)
    k = exponent - select(is_subnormal, exponent.like(exponent_of_half + 64), exponent_of_half)
    return m, select(is_ordinary, k, 0)


def _times_normal_power_of_two(x: Value, exponent: Value) -> Value:
    return x * power_of_two(exponent.resized(x.bitcast().type, signed=True))


def _far_ldexp(x: Value, exponent: Value) -> Value:
    """Return x * 2**exponent for any exponent, in three steps that each multiply by a normal float.

    The longest step comes last, so that nothing is rounded twice: if an earlier one rounds, the last gives 0.
    """
    bias = FLOAT_FIELDS[x.type].bias
    steps = []
    for _ in range(3):
        steps.append(clamp(exponent, 1 - bias, bias))
        exponent = exponent - steps[-1]
    for step in reversed(steps):
        x = _times_normal_power_of_two(x, step)
    return x


def ldexp(dtype: DataType, float_type: str, a: Source, b: Source) -> Element:
    """Return a * 2**b, for an integer b."""
    x = a.as_float(float_type)
    exponent = b.as_element().to(S32).value
    usual = _times_normal_power_of_two(x, exponent)
    bias = FLOAT_FIELDS[float_type].bias
    power_is_normal = (exponent + (bias - 1)).ult(2 * bias)  # 1 - bias <= exponent <= bias
    return floating(rarely(~power_is_normal, _far_ldexp, [x, exponent], usual))


def _type_of_neighbours(dtype: DataType, float_type: str) -> DataType:
    """Return the floating type in which neighbours are found: the result's, unless that is an integer."""
    if dtype.is_float:
        return dtype.canonical
    return F64 if float_type == "f64" else F32


def nextafter(dtype: DataType, float_type: str, a: Source, b: Source) -> Element:
    """Return the neighbour of `a` in the direction of `b`."""
    dtype = _type_of_neighbours(dtype, float_type)
    start, goal = a.to(dtype), b.to(dtype)
    x, y = start.value, goal.value
    towards_zero = (x < y) ^ (x > 0.0)
    neighbour = start.bits + select(towards_zero, start.bits.like(-1), 1)
    sign_bit = 1 << (dtype.bits - 1)
    neighbour = select(x.eq(0.0), (goal.bits & sign_bit) | 1, neighbour)
    return stored(select((x < y) | (x > y), neighbour, select(x.is_nan(), start.bits, goal.bits)), dtype)


def spacing(dtype: DataType, float_type: str, a: Source) -> Element:
    """Return the step from `a` to its neighbour further from zero. For either zero, the step is positive."""
    dtype = _type_of_neighbours(dtype, float_type)
    start = a.to(dtype)
    x = start.value
    neighbour = stored(select(x.eq(0.0), 1, start.bits + 1), dtype).value
    if dtype.bits <= 8:  # the code after the largest may be NaN, or a zero
        neighbour = select(abs(x).eq(largest_finite(dtype)), x * math.inf, neighbour)
    return floating(neighbour - x)
