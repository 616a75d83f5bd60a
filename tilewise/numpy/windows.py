"""Reductions of `sliding_window_view` over long windows, at a cost that does not grow with the window.

A short window is left to the reduction's own rule, which reads each element once for each window that has it.
"""

from __future__ import annotations

import functools
import inspect
import math
from typing import Any, NamedTuple

import numpy as np

from ..memory.dtypes import F64, data_type
from ..primitives import ops
from ..primitives.graph.axes import checked_axes
from ..primitives.graph.views import SlidingWindows
from .arraylike import NumPyFunction, Rule, Traced, as_integers, narrowed
from .rearranging import index_axis

MAX_DIRECT_ELEMENTS = 16  # in a window that is reduced directly


class WindowReduction(NamedTuple):
    """One of NumPy's reductions, in the terms of `ops.rolling`."""

    name: str
    min_count: int | None = None  # None asks for the whole window, so that a NaN gives NaN
    is_separable: bool = True  # whether a window of several axes can be reduced along each in turn


WINDOW_REDUCTIONS: dict[NumPyFunction, WindowReduction] = {
    np.sum: WindowReduction("sum"),
    np.mean: WindowReduction("mean"),
    np.min: WindowReduction("min"),
    np.max: WindowReduction("max"),
    np.amin: WindowReduction("min"),
    np.amax: WindowReduction("max"),
    np.var: WindowReduction("var", is_separable=False),
    np.std: WindowReduction("std", is_separable=False),
    np.nansum: WindowReduction("sum", 0),
    np.nanmin: WindowReduction("min", 1),
    np.nanmax: WindowReduction("max", 1),
    np.nanmean: WindowReduction("mean", 1, is_separable=False),
    np.nanvar: WindowReduction("var", 1, is_separable=False),
    np.nanstd: WindowReduction("std", 1, is_separable=False),
}


def _windows_along(a: Traced, axis: Any) -> tuple[Traced, list[SlidingWindows]]:
    """Return the array under `a` and its windows, if `axis` is just their axes, and else no windows."""
    if axis is None or not a.ndim:
        return a, []
    axes = sorted(checked_axes(as_integers(axis), a.ndim))
    base, windows = a, []
    for dim in reversed(axes):
        view = base.last_view()
        if dim != base.ndim - 1 or view is None or not isinstance(view[1], SlidingWindows):
            return a, []
        base = view[0]
        windows.append(view[1])
    is_usable = all(window.count and window.axis < base.ndim for window in windows)
    return (base, windows) if is_usable else (a, [])


def _integer_sums(x: Traced, windows: list[SlidingWindows]) -> Traced:
    """Return the sums of integer windows, which wrap or saturate as the front end's other sums do."""
    sums = x
    for window in windows:
        sums = ops.wrapping_window_sums(sums, window.axis, window.count)
    count = math.prod(window.count for window in windows)
    if x.has_numpy_types or count << x.info.compute_type.bits < 1 << 63:
        return sums
    # A sum in floats is far from the true one by much less than 2**63, so it shows which have wrapped.
    estimates = ops.convert(x, F64)
    for window in windows:
        estimates = _rolled(WINDOW_REDUCTIONS[np.sum], estimates, window, 0, F64)
    has_wrapped = abs(estimates - ops.convert(sums, F64)) > 2.0**63
    return ops.select(has_wrapped, ops.convert(estimates * 2.0, sums.info.dtype), sums)


def _rolled(reduction: WindowReduction, x: Traced, window: SlidingWindows, ddof: float, dtype: Any) -> Traced:
    """Reduce each whole window along one axis. A float result is computed in `dtype`, if one is given."""
    name, axis, count = reduction.name, window.axis, window.count
    if name in ("min", "max") and not x.is_float and x.info.compute_type.bits > 32:
        return ops.window_extremes(name, x, axis, count)
    wanted = ops.ResultOptions(dtype)
    rolled = ops.rolling(name, x, count, axis, min_count=reduction.min_count, ddof=ddof, wanted=wanted)
    return index_axis(rolled, axis, slice(count - 1, None))


def with_long_windows(function: NumPyFunction, direct_rule: Rule) -> Rule:
    """Return the rule of a reduction that is in `WINDOW_REDUCTIONS`, given its rule for any other operand."""
    reduction = WINDOW_REDUCTIONS[function]

    @functools.wraps(direct_rule)
    def rule(*args: Any, **kwargs: Any) -> Traced:
        direct = direct_rule(*args, **kwargs)  # This validates the arguments, and gives the result's type.
        options = inspect.signature(direct_rule).bind(*args, **kwargs).arguments
        x, windows = _windows_along(options["a"], options.get("axis"))
        count = math.prod(window.count for window in windows)
        ddof = options.get("ddof", 0) if options.get("correction") is None else options["correction"]
        asked = None if options.get("dtype") is None else data_type(options["dtype"])
        is_long = count > MAX_DIRECT_ELEMENTS and (reduction.is_separable or len(windows) == 1)
        if (
            not is_long
            or not isinstance(ddof, int | float)
            or ddof >= count
            or (asked and not asked.is_float)
        ):
            return direct
        dtype = direct.info.dtype
        if reduction.name == "sum" and not dtype.is_float:
            x = _integer_sums(x, windows)
        else:
            working_type = ops.ResultOptions(asked).working_type(x) if x.is_float else None
            for window in windows:
                x = _rolled(reduction, x, window, ddof, working_type)
        x = ops.relabel(x, dtype) if dtype.is_float and not asked else narrowed(x, dtype)
        return x[(..., *[None] * len(windows))] if options.get("keepdims") else x

    return rule
