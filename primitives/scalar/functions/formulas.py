"""The pointwise steps of softmax and of dynamic quantisation."""

from __future__ import annotations

import math

from ....memory.dtypes import BF16, E8M0, F32, F64, DataType
from ..composites import FORMATS
from ..elements import Element, floating, largest_finite, stored
from ..expression import Value, at_least, at_most, fma, select
from . import maths


def below_peak(x: Value, peak: Value) -> Value:
    return select(x.eq(peak), 0.0, x - peak)  # an infinite peak is no distance from itself


def weight(x: Value, peak: Value) -> Value:
    """exp(x - peak), times a power of two that the share takes out again."""
    return maths.raised_exp(below_peak(x, peak))


def quick_weight(x: Value, peak: Value) -> Value:
    """The same for a result of 16 bits or fewer, to which a few bits of an f32 do not matter."""
    if x.type != "f32":
        return weight(x, peak)
    return fma(below_peak(x, peak), 1 / math.log(2), 16.0).op("exp2")


def share(total: Value) -> Value:
    return select(total.eq(0.0), 0.0, 1.0 / total)


def log_share(x: Value, peak: Value, log_mass: Value) -> Value:
    return below_peak(x, peak) - select(log_mass.eq(-math.inf), 0.0, log_mass)


def least_positive(dtype: DataType) -> float:
    if dtype in (F32, F64):
        return 2.0 ** (-149 if dtype is F32 else -1074)
    return 2.0**-127 if dtype is E8M0 else 2.0 ** (1 - FORMATS[dtype].bias - FORMATS[dtype].mantissa)


def scale(reaches: list[Value], steps: float, dtype: DataType, rounding: str) -> Element:
    """The sum of `reaches` over `steps`, as a positive and finite number of `dtype`."""
    if dtype is E8M0 and rounding == "down":  # the OCP's rule looks only at the exponents
        steps = 2.0 ** math.floor(math.log2(steps))
    span = sum(reaches[1:], reaches[0])
    quotient = span / steps
    if len(reaches) > 1:
        quotient = select(span < math.inf, quotient, reaches[0] / steps + reaches[1] / steps)
    least, largest = least_positive(dtype), largest_finite(dtype)
    if dtype in (F32, F64, BF16):  # what reads the scale of zeros may flush subnormals, or be slow on them
        quotient = select(span.eq(0.0), 2.0**-126, quotient)
    near = floating(at_most(at_least(quotient, least), largest)).to(dtype)
    if rounding == "nearest":
        return near
    value = near.real(span.type)
    excess = fma(value, steps, -span)
    if rounding == "up":
        return stored(near.bits + ((excess < 0.0) & (value < largest)).resized(near.bits.type), dtype)
    over = (excess > 0.0) & (value > least) & (span > 0.0)
    return stored(near.bits - over.resized(near.bits.type), dtype)


def zero_point(below: Value, step: Value, low: int, high: int) -> Value:
    return at_most((below / step).op("rint") + float(low), float(high))
