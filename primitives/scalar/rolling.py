"""The catalogue of rolling reductions, each of which skips the NaN in its window.

An entry takes `x`, which stands for any one element, and gives the result for the window that ends there.
`scans.py` says how a window is made of a suffix and a prefix.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ...memory.errors import InvalidArguments
from .combiners import COMBINERS, Partial, least_signed
from .elements import floating
from .expression import Value, at_least, select
from .reductions import folded, from_sort_key, sort_key

MAX_WINDOW = (1 << 31) - 1  # the elements of a window are counted in an i32


def _over_window(combiner: str, *leaves: Value) -> Partial:
    """Return the partial of the window that ends at an element, given the leaves of one element."""
    return COMBINERS[combiner].merge(
        folded(combiner, leaves, op="suffix"), folded(combiner, leaves, op="prefix")
    )


class WindowResult(NamedTuple):
    """The result for one window, and how many of its elements are not NaN, as an i32 or an f64."""

    value: Value
    numbers: Value


def _count(x: Value) -> Value:
    (count,) = _over_window("integer_sum", (~x.is_nan()).resized("i32"))
    return count


def _sum(x: Value, ddof: Value) -> WindowResult:
    (total,) = _over_window("sum", select(x.is_nan(), 0.0, x))
    return WindowResult(total + 0.0, _count(x))


def _mean(x: Value, ddof: Value) -> WindowResult:
    total, count = _sum(x, ddof)
    return WindowResult(total / count.op("sitofp", x.type), count)


def _var(x: Value, ddof: Value) -> WindowResult:
    """Return the variance. An infinity makes the count NaN, so any other overflow is the result's own."""
    present = select(x.is_nan(), 0.0, x)
    weight = select(x.is_nan(), 0.0, (x - x) + 1.0)
    nothing = x.like(-0.0)  # A compiler drops an addition of this zero, but not one of the other.
    count, _, offsets, squares = _over_window("shifted_moments", weight, present, nothing, nothing)
    # This is count**2 times the variance. It takes one division, where the mean would take another.
    spread = squares * count - offsets * offsets
    spread = select(abs(spread) < math.inf, at_least(spread, 0.0), math.inf)
    return WindowResult(select(count > ddof, spread / (count * (count - ddof)), math.nan), count)


def _std(x: Value, ddof: Value) -> WindowResult:
    variance, count = _var(x, ddof)
    return WindowResult(variance.op("sqrt"), count)


def _extreme(x: Value, ddof: Value, *, least: bool) -> WindowResult:
    element = floating(x)
    key = sort_key(element, least)
    # The least key stands for no number, and comes back as NaN.
    (greatest,) = _over_window("greatest", select(x.is_nan(), least_signed(key.type), key))
    return WindowResult(from_sort_key(greatest, element, least).value, _count(x))


class RollingEntry(NamedTuple):
    """An entry of the catalogue of rolling reductions."""

    compute: Callable[[Value, Value], WindowResult]  # from an element and ddof
    is_moment: bool = False  # it takes ddof, and is computed in f64


ROLLING = {
    "sum": RollingEntry(_sum),
    "mean": RollingEntry(_mean),
    "var": RollingEntry(_var, is_moment=True),
    "std": RollingEntry(_std, is_moment=True),
    "min": RollingEntry(partial(_extreme, least=True)),
    "max": RollingEntry(partial(_extreme, least=False)),
}


def rolling_result(name: str, x: Value, min_count: Value, ddof: Value) -> Value:
    """Return a rolling reduction, or NaN where its window has fewer numbers than the i32 `min_count`."""
    value, count = ROLLING[name].compute(x, ddof)
    if count.type == "f64":
        min_count = min_count.op("sitofp", "f64")
    return select((count >= min_count) & ~value.is_nan(), value, math.nan)


def rolling_name(name: object) -> str:
    """Return a user's name for a rolling reduction, or raise if there is none of that name."""
    if not isinstance(name, str) or name not in ROLLING:
        raise InvalidArguments(f"unknown rolling reduction {name!r}; the names are {' '.join(ROLLING)}")
    return name
