"""The arithmetic of batch norm and group norm, and of their gradients.

A row's statistics come from one pass, which adds up the *deviations* of each plane's elements from a
*centre*, and their squares, in f64. If the working type is f32, the centre is one of the elements. The
squares then exceed those about the mean by a factor of at most the count, which the spare bits of f64 absorb,
and nothing can overflow. If the working type is f64, an earlier pass finds the mean, to be the centre, and a
*prescale*: a power of two by which the row is multiplied first. In f32, every function gets None for that.

The statistics then give a few coefficients in the working type, and an element is normalised as

    (x * scale - mean - mean_error) * ratio

`scale` is a power of two near the reciprocal of the standard deviation, and `ratio` is the rest of that
reciprocal, between 1/2 and 1. So no step leaves the range of the working type, even with a weight in the
ratio. A constant row has a scale of 1, as its mean could overflow with any other.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from .expression import Value, at_least, clamp, fma, select
from .reductions import Row, float_sum

# Merges a value of each of a row's planes, with the combiner that is named.
MergePlanes = Callable[[str, Value], Value]

_GREATEST_SCALE = {"f32": 2.0**126, "f64": 2.0**1022}
_EXPONENT_MASK = 0x7FF << 52
# The squares of an f64 row's deviations need no prescale if its greatest magnitude lies between these.
_LEAST_SAFE, _GREATEST_SAFE = 2.0**-400, 2.0**400
_PRESCALE = 2.0**600


def _times(x: Value, factor: Value | None) -> Value:
    return x if factor is None else x * factor


def _over(x: Value, divisor: Value | None) -> Value:
    return x if divisor is None else x / divisor


def _finite_or_zero(x: Value) -> Value:
    return select(abs(x) < math.inf, x, 0.0)


def second(_: Value, value: Value) -> Value:
    """Return the second value. The first only lends its shape to a node."""
    return value


# The pass over the elements


def prescale_for(magnitude: Value, eps: Value) -> Value:
    """Return a row's prescale, from its greatest magnitude. A tiny row needs none if eps hides its spread."""
    is_tiny = (magnitude < _LEAST_SAFE) & (eps < _LEAST_SAFE**2)
    return select(magnitude > _GREATEST_SAFE, 1 / _PRESCALE, select(is_tiny, _PRESCALE, eps.like(1.0)))


def centre_at(x: Value, prescale: Value | None) -> Value:
    """Return a centre. It is finite, so that a row with infinities of one sign has an infinite mean."""
    return _times(_finite_or_zero(x), prescale)


def _deviation(x: Value, centre: Value, prescale: Value | None) -> Value:
    return x - centre if prescale is None else fma(x, prescale, -centre)


class PlaneSums(NamedTuple):
    """The sums over a plane, in f64. Only a backward pass has the last two."""

    length: Value
    total: Value  # of the deviations
    squares: Value
    diff_total: Value | None = None  # of diff_dst
    products: Value | None = None  # of diff_dst and the deviations


def plane_sums(
    plane: Row, x: Value, centre: Value, prescale: Value | None, diff_dst: Value | None
) -> PlaneSums:
    deviation = _deviation(x, centre, prescale)
    terms = [deviation, deviation * deviation]
    if diff_dst is not None:
        terms += [diff_dst, diff_dst * deviation]
    return PlaneSums(plane.length(), *(float_sum(term, plane) for term in terms))


# The statistics of a row


class RowStatistics(NamedTuple):
    """What follows from the sums of a row's planes, in f64."""

    scale: Value
    mean: Value  # of the scaled row, rounded to the working type
    mean_error: Value  # the true mean less the rounded one
    ratio: Value
    factor: Value  # the ratio, but 0 for a constant row, in which that multiplies zeros and might overflow
    src_mean: Value  # of the source itself
    src_variance: Value


def _average(total: Value, count: Value) -> Value:
    """Return a total over a count. It is 0 for an empty row, so that the gradients of its weights are."""
    return total / at_least(count, 1.0)


def _variance(count: Value, total: Value, squares: Value) -> Value:
    """Return the variance of some deviations. The two products that cancel are not rounded."""
    product = total * total
    difference = fma(count, squares, -product) - fma(total, total, -product)
    return at_least(_average(difference, count * count), 0.0)


def _scale_and_ratio(
    variance: Value, eps: Value, prescale: Value | None, register: str
) -> tuple[Value, Value]:
    """Return the two factors of `1 / sqrt(variance + eps)`. The scale is a normal number in `register`."""
    is_constant = variance.eq(0.0)
    if prescale is not None:
        eps = select(is_constant, eps, eps * prescale * prescale)
    reciprocal = 1.0 / (variance + eps).op("sqrt")
    power_above = (reciprocal.bitcast() & _EXPONENT_MASK).bitcast() * 2.0
    greatest = _GREATEST_SCALE[register]
    scale = clamp(_times(power_above, prescale), 1 / greatest, greatest)
    ratio = reciprocal / _over(scale, prescale)
    return select(is_constant, 1.0, scale), select(is_constant, reciprocal, ratio)


def row_statistics(
    merge: MergePlanes,
    plane_centre: Value,
    count: Value,
    total: Value,
    squares: Value,
    prescale: Value | None,
    eps: Value,
    register: str,
) -> RowStatistics:
    """Return a row's statistics, given each plane's sums. `register` is that of the working type."""
    # The sums of every plane move to one centre, and can then be added.
    centre = merge("peak", plane_centre)
    gap = plane_centre - centre
    moved_total = fma(count, gap, total)
    moved_squares = fma(total + moved_total, gap, squares)
    count, total, squares = (merge("sum", sums) for sums in (count, moved_total, moved_squares))
    offset, variance = _average(total, count), _variance(count, total, squares)

    scale, ratio = _scale_and_ratio(variance, eps, prescale, register)
    step = _over(scale, prescale)  # from the units of the deviations to those of the scaled row
    mean = ((centre + offset) * step).resized(register).resized("f64")
    return RowStatistics(
        scale,
        mean,
        mean_error=fma(offset, step, fma(centre, step, -mean)),
        ratio=ratio,
        factor=select(variance.eq(0.0), ratio * 0.0, ratio),
        src_mean=select(count > 0.0, _over(centre + offset, prescale), math.nan),
        src_variance=select(count > 0.0, _over(_over(variance, prescale), prescale), math.nan),
    )


def gain_of(_: Value, ratio: Value, weight: Value | None) -> Value:
    """Return a ratio with the weight in it. The first argument only lends its shape to a node."""
    return _times(ratio, weight)


def shift_of(_: Value, gain: Value, mean_error: Value, bias: Value | None) -> Value:
    """Return the bias with the mean's error in it. That error is at most one standard deviation."""
    correction = mean_error * _finite_or_zero(gain)
    return -correction if bias is None else bias - correction


def normalized(x: Value, scale: Value, mean: Value, gain: Value, shift: Value) -> Value:
    return fma(fma(x, scale, -mean), gain, shift)


# The gradients. With z for a normalised element, g for `diff_dst * weight`, and means over the row,
#
#     diff_src = scale * ratio * (g - mean(g) - z * mean(g * z))


class RowGradients(NamedTuple):
    """The `RowStatistics` that a backward pass needs, and what follows from its own sums."""

    scale: Value
    mean: Value
    mean_error: Value
    ratio: Value
    factor: Value
    slope: Value  # see `diff_src_of`
    shift: Value
    diff_eps: Value  # the row's share of the gradient of eps


def correlation_of(
    centre: Value,
    diff_total: Value,
    products: Value,
    prescale: Value | None,
    scale: Value,
    mean: Value,
    mean_error: Value,
    factor: Value,
) -> Value:
    """Return a plane's sum of `diff_dst * z`, from its sums of `diff_dst` and of `diff_dst * deviation`."""
    step = _over(scale, prescale)
    return fma(fma(centre, step, -mean) - mean_error, diff_total, products * step) * factor


def row_gradients(
    merge: MergePlanes,
    centre: Value,
    count: Value,
    total: Value,
    squares: Value,
    prescale: Value | None,
    eps: Value,
    diff_total: Value,
    products: Value,
    weight: Value | None,
    register: str,
) -> RowGradients:
    """Do as `row_statistics` does, given also the sums that `correlation_of` takes."""
    statistics = row_statistics(merge, centre, count, total, squares, prescale, eps, register)
    scale, mean, mean_error, ratio, factor, *_ = statistics
    correlation = correlation_of(centre, diff_total, products, prescale, scale, mean, mean_error, factor)
    count, total_of_g, total_of_gz = (
        merge("sum", sums) for sums in (count, _times(diff_total, weight), _times(correlation, weight))
    )
    slope = -(_average(total_of_gz, count) * ratio * ratio)
    shift = -fma(slope, mean_error, _average(total_of_g, count) * ratio)
    diff_eps = total_of_gz * (scale * ratio) * (scale * ratio) * -0.5
    return RowGradients(scale, mean, mean_error, ratio, factor, slope, shift, diff_eps)


def diff_src_of(
    x: Value, diff_dst: Value, scale: Value, mean: Value, gain: Value, slope: Value, shift: Value
) -> Value:
    return fma(diff_dst, gain, fma(fma(x, scale, -mean), slope, shift)) * scale


def diff_src_of_statistics(
    x: Value,
    centre: Value,
    count: Value,
    total: Value,
    prescale: Value | None,
    diff_mean: Value | None,
    diff_var: Value | None,
) -> Value:
    """Return what an element's gradient gains from those of the mean and the variance of a batch norm."""
    gradient = x.like(0.0) if diff_mean is None else diff_mean
    if diff_var is not None:
        from_mean = _over(_deviation(x, centre, prescale) - total / count, prescale)
        gradient = fma(from_mean, diff_var * 2.0, gradient)
    return gradient / count


# A batch norm whose statistics are given


def given_factor(variance: Value, eps: Value) -> Value:
    return 1.0 / (variance + eps).op("sqrt")


def given_normalized(x: Value, mean: Value, factor: Value) -> Value:
    """Return `(x - mean) * factor`. The difference is halved, as it might overflow."""
    return fma(x, 0.5, mean * -0.5) * (factor * 2.0)


def affine(z: Value, weight: Value | None, bias: Value | None) -> Value:
    if bias is None:
        return _times(z, weight)
    return z + bias if weight is None else fma(z, weight, bias)


def given_diff_src(_: Value, diff_dst: Value, factor: Value, weight: Value | None) -> Value:
    return _times(diff_dst, weight) * factor


def given_diff_mean(diff_total: Value, factor: Value, weight: Value | None) -> Value:
    return -(_times(diff_total, weight) * factor)


def given_diff_var(correlation: Value, factor: Value, weight: Value | None) -> Value:
    return _times(correlation, weight) * factor * factor * -0.5
