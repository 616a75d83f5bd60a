"""The statistics that a layer norm or an RMS norm takes from a row, and how it applies them to an element.

A norm is short if its source and its result are floats of 16 bits or fewer, which allows cheaper steps. A row
whose squares overflow or underflow is folded a second time; see `rescaling`.
"""

from __future__ import annotations

from typing import NamedTuple

from ...memory.dtypes import F32, F64
from .elements import Element, least_positive
from .expression import Value, at_least, branch, fma, select
from .reductions import Row, float_sum
from .rescaling import may_leave_range, rescaling_for

_LEAST_RMS_SCALE = 2.0**-16


class Statistics(NamedTuple):
    """The statistics of a row. A normalised element is (x * scale - mean - mean_error) * factor."""

    scale: Value  # 1, unless the row's squares leave the range of the arithmetic
    mean: Value  # of the scaled row, rounded
    mean_error: Value  # the true mean less the rounded one
    factor: Value  # the reciprocal of the scaled row's standard deviation or root mean square, with eps


class _Moments(NamedTuple):
    mean: Value  # rounded
    mean_error: Value  # the true mean less the rounded one
    squares: Value  # the sum of the squares of the distances from `mean`


def _layer_moments(x: Value, scale: Value | None, row: Row, is_short: bool) -> _Moments:
    """Return the moments of a row, times `scale` if one is given. They take two passes."""
    count = row.length()
    total = float_sum(x if scale is None else x * scale, row)
    mean = total / count
    centred = x - mean if scale is None else fma(x, scale, -mean)
    # Short floats that are close enough to cancel have an exact sum, so they need no second one.
    residual = fma(mean, -count, total) if is_short else float_sum(centred, row)
    return _Moments(mean, residual / count, float_sum(centred * centred, row))


def _layer_factor(moments: _Moments, eps: Value, row: Row) -> Value:
    variance = at_least(fma(-moments.mean_error, moments.mean_error, moments.squares / row.length()), 0.0)
    return 1.0 / (variance + eps).op("sqrt")


def _scaled_eps(eps: Value, scale: Value) -> Value:
    """Return eps * scale ** 2. A positive eps stays positive, so that a constant row still gives zeros."""
    least = least_positive(F64 if eps.type == "f64" else F32)
    scaled = eps * scale * scale
    return select(eps > 0.0, at_least(scaled, least), scaled)


def layer_statistics(x: Element, eps: Value, row: Row, is_short: bool) -> Statistics:
    """Return the statistics of a layer norm."""
    value = x.as_float(row.float_type)
    unscaled = _layer_moments(value, None, row, is_short)
    factor = _layer_factor(unscaled, eps, row)
    if not may_leave_range(x, row.float_type):
        return Statistics(value.like(1.0), unscaled.mean, unscaled.mean_error, factor)
    needed, scale = rescaling_for(fma(row.length(), eps, unscaled.squares), row.length(), unscaled.mean)
    scaled = _layer_moments(value, scale, row.guarded(needed), is_short)
    return Statistics(
        scale,
        branch(needed, scaled.mean, unscaled.mean),
        branch(needed, scaled.mean_error, unscaled.mean_error),
        branch(needed, _layer_factor(scaled, _scaled_eps(eps, scale), row), factor),
    )


def rms_statistics(x: Element, eps: Value, row: Row) -> Statistics:
    """Return the statistics of an RMS norm, in which the mean and its error are 0."""
    value = x.as_float(row.float_type)
    count = row.length()
    zero = value.like(0.0)
    squares = float_sum(value * value, row)
    factor = 1.0 / (squares / count + eps).op("sqrt")
    if not may_leave_range(x, row.float_type):
        return Statistics(value.like(1.0), zero, zero, factor)
    needed, scale = rescaling_for(fma(count, eps, squares), count)
    scaled = value * scale
    mean_square = float_sum(scaled * scaled, row.guarded(needed)) / count
    scaled_factor = 1.0 / (mean_square + _scaled_eps(eps, scale)).op("sqrt")
    # In a row of huge elements, the full scale would make the small ones subnormal. So the elements are
    # scaled just enough to keep the factor normal, and the factor takes the remainder of the scale.
    element_scale = at_least(scale, _LEAST_RMS_SCALE)
    factor = branch(needed, scaled_factor * (scale / element_scale), factor)
    return Statistics(element_scale, zero, zero, factor)


def layer_normalized(x: Value, scale: Value, mean: Value, mean_error: Value, factor: Value) -> Value:
    """Return an element of a layer norm, from the row's `Statistics`."""
    return (fma(x, scale, -mean) - mean_error) * factor


def short_layer_normalized(x: Value, scale: Value, mean: Value, mean_error: Value, factor: Value) -> Value:
    """Return `layer_normalized` in one step less, which needs a `mean_error` of 0 for a constant row."""
    return fma(fma(x, scale, -mean), factor, -(mean_error * factor))


def rms_normalized(x: Value, scale: Value, factor: Value) -> Value:
    """Return an element of an RMS norm, from the row's `Statistics`."""
    return x * scale * factor
