"""The pointwise steps of softmax, of dynamic quantisation and of some operations' own gradients.

Softmax is `softmax_weight(x, peak) * reciprocal_of_total(total)`. The peak is the greatest element of the
row, and the total is the sum of the row's weights.
"""

from __future__ import annotations

import math
from typing import Any

from ....memory.dtypes import BF16, E8M0, F32, F64, DataType
from ..elements import Element, floating, largest_finite, least_positive, stored
from ..expression import Value, at_most, clamp, fma, select
from .exponentials import LOG2_E, boosted_exp

_LEAST_NORMAL_F32 = 2.0**-126


def _minus_peak(x: Value, peak: Value) -> Value:
    return select(x.eq(peak), 0.0, x - peak)  # an infinite peak is no distance from itself


def softmax_weight(x: Value, peak: Value) -> Value:
    """Return exp(x - peak) times a power of two, which cancels when softmax divides by the total."""
    return boosted_exp(_minus_peak(x, peak))


def quick_softmax_weight(x: Value, peak: Value) -> Value:
    """Return a softmax weight for a result of 16 bits or fewer, where an f32's last bits do not matter."""
    if x.type != "f32":
        return softmax_weight(x, peak)
    return fma(_minus_peak(x, peak), LOG2_E, 16.0).op("exp2")


def reciprocal_of_total(total: Value) -> Value:
    """Return 1 / total, or 0 if the row has no weight."""
    return select(total.eq(0.0), 0.0, 1.0 / total)


def log_softmax(x: Value, peak: Value, log_mass: Value) -> Value:
    """Return an element of log-softmax, where `log_mass` is log(sum(exp(x - peak))) over the row."""
    return _minus_peak(x, peak) - select(log_mass.eq(-math.inf), 0.0, log_mass)


def times_call(factor: Value, *operands_and_function: Any) -> Value:
    """Return `factor * function(*operands)`."""
    *operands, function = operands_and_function
    return factor * function(*operands)


def norm_gradient(centred: Value, normalized: Value, projection: Value, scale: Value, factor: Value) -> Value:
    """Return an element of the gradient of a norm's source. `scale * factor` is 1 over the deviation."""
    return fma(normalized, -projection, centred) * factor * scale


def norm_eps_gradient(product: Value, scale: Value, factor: Value) -> Value:
    """Return a term of the gradient of a norm's eps, from a normalised element times its own gradient."""
    reciprocal = scale * factor
    return product * reciprocal * reciprocal * -0.5


def clip_choice(x: Value, low: Value, high: Value) -> Value:
    """Return 0 where a clip gives x, 1 where it gives `low` and 2 where it gives `high`, or else NaN."""
    bound = select((x > high) | (low > high), x.like(2.0), select(x < low, x.like(1.0), math.nan))
    return select((x >= low) & (x <= high), 0.0, bound)


def dynamic_scale(distances: list[Value], steps: float, dtype: DataType, rounding: str) -> Element:
    """Return a dynamic scale: the sum of `distances` over `steps`, as a positive finite number of `dtype`.

    `distances` say how far a row's values lie from zero: one for both directions, or one for each. `steps` is
    the range of the codes that must cover them. `rounding` is "nearest", "up" or "down".
    """
    if dtype is E8M0 and rounding == "down":  # the OCP's rule looks only at the exponents
        steps = 2.0 ** math.floor(math.log2(steps))
    span = sum(distances[1:], distances[0])
    quotient = span / steps
    if len(distances) > 1:  # their sum may have overflowed
        quotient = select(span < math.inf, quotient, distances[0] / steps + distances[1] / steps)
    if dtype in (F32, F64, BF16):  # what reads the scale of zeros may flush subnormals, or be slow on them
        quotient = select(span.eq(0.0), _LEAST_NORMAL_F32, quotient)
    least, largest = least_positive(dtype), largest_finite(dtype)
    nearest = floating(clamp(quotient, least, largest)).to(dtype)
    if rounding == "nearest":
        return nearest
    # If that was rounded the wrong way, take its neighbour, whose bits are one more or one less.
    value = nearest.as_float(span.type)
    excess = fma(value, steps, -span)
    if rounding == "up":
        too_small = (excess < 0.0) & (value < largest)
        return stored(nearest.bits + too_small.resized(nearest.bits.type), dtype)
    too_large = (excess > 0.0) & (value > least) & (span > 0.0)
    return stored(nearest.bits - too_large.resized(nearest.bits.type), dtype)


def zero_point(below: Value, scale: Value, low: int, high: int) -> Value:
    """Return the code in [low, high] that stands for 0, if a row's least value lies `below` under zero."""
    return at_most((below / scale).op("rint") + float(low), float(high))
