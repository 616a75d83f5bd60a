"""What a layer norm or an RMS norm takes from a whole row, and how it applies that to an element."""

from __future__ import annotations

from typing import NamedTuple

from ...memory.dtypes import F32, F64
from .elements import Element
from .expression import Value, at_least, branch, fma, select
from .functions.formulas import least_positive
from .reductions import Row, total_of
from .rescaling import may_leave_range, rescaling_for

_LEAST_RMS_SCALE = 2.0**-16


class Statistics(NamedTuple):
    """A normalised element is (x * scale - mean - rest) * factor."""

    scale: Value  # 1, unless the row's squares leave the range of the arithmetic
    mean: Value
    rest: Value  # what the rounded mean leaves of the true one
    factor: Value


class _Moments(NamedTuple):
    mean: Value
    rest: Value
    squares: Value  # the sum of those of the distances from `mean`


def _layer_moments(x: Value, scale: Value | None, row: Row, short: bool) -> _Moments:
    count = row.length()
    total = total_of(x if scale is None else x * scale, row)
    mean = total / count
    centred = x - mean if scale is None else fma(x, scale, -mean)
    # Short floats that are close enough to cancel have an exact sum, so they need no second one.
    lost = fma(mean, -count, total) if short else total_of(centred, row)
    return _Moments(mean, lost / count, total_of(centred * centred, row))


def _layer_factor(moments: _Moments, eps: Value, row: Row) -> Value:
    variance = at_least(fma(-moments.rest, moments.rest, moments.squares / row.length()), 0.0)
    return 1.0 / (variance + eps).op("sqrt")


def _scaled_eps(eps: Value, scale: Value) -> Value:
    """Return eps * scale ** 2. A positive eps stays positive, so that a constant row still gives zeros."""
    least = least_positive(F64 if eps.type == "f64" else F32)
    scaled = eps * scale * scale
    return select(eps > 0.0, at_least(scaled, least), scaled)


def layer_statistics(x: Element, eps: Value, row: Row, short: bool) -> Statistics:
    """Return those of a layer norm. It is `short` if it is from and to floats of 16 bits or fewer."""
    value = x.real(row.real)
    plain = _layer_moments(value, None, row, short)
    factor = _layer_factor(plain, eps, row)
    if not may_leave_range(x, row.real):
        return Statistics(value.like(1.0), plain.mean, plain.rest, factor)
    needed, scale = rescaling_for(fma(row.length(), eps, plain.squares), row.length(), plain.mean)
    again = _layer_moments(value, scale, row.guarded(needed), short)
    return Statistics(
        scale,
        branch(needed, again.mean, plain.mean),
        branch(needed, again.rest, plain.rest),
        branch(needed, _layer_factor(again, _scaled_eps(eps, scale), row), factor),
    )


def rms_statistics(x: Element, eps: Value, row: Row) -> Statistics:
    """Return those of an RMS norm, whose mean and rest are 0."""
    value, count = x.real(row.real), row.length()
    zero, squares = value.like(0.0), total_of(value * value, row)
    factor = 1.0 / (squares / count + eps).op("sqrt")
    if not may_leave_range(x, row.real):
        return Statistics(value.like(1.0), zero, zero, factor)
    needed, scale = rescaling_for(fma(count, eps, squares), count)
    scaled = value * scale
    mean_square = total_of(scaled * scaled, row.guarded(needed)) / count
    scaled_factor = 1.0 / (mean_square + _scaled_eps(eps, scale)).op("sqrt")
    # The whole of a small scale would take bits from the small elements of a row of huge ones. They get just
    # enough of it to keep the factor normal.
    mild = at_least(scale, _LEAST_RMS_SCALE)
    return Statistics(mild, zero, zero, branch(needed, scaled_factor * (scale / mild), factor))


def layer_normalized(x: Value, scale: Value, mean: Value, rest: Value, factor: Value) -> Value:
    return (fma(x, scale, -mean) - rest) * factor


def short_layer_normalized(x: Value, scale: Value, mean: Value, rest: Value, factor: Value) -> Value:
    """Return the same in one step less, which needs a `rest` that is 0 where the row is constant."""
    return fma(fma(x, scale, -mean), factor, -(rest * factor))


def rms_normalized(x: Value, scale: Value, factor: Value) -> Value:
    return x * scale * factor
