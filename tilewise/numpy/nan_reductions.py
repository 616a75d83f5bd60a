"""The rules for NumPy's reductions that skip NaN, such as `np.nansum`. In them, `a != a` finds the NaNs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..primitives import ops
from .arraylike import NumPyFunction, Rule, Traced


def replace_nan(a: Traced, value: float) -> Traced:
    return np.where(a != a, value, a) if a.is_float else a


def _sum_or_product(reduce: NumPyFunction, identity: int) -> Rule:
    def rule(a: Traced, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Traced:
        return reduce(replace_nan(a, identity), axis, dtype, keepdims=keepdims)

    return rule


def _nanmean(a: Traced, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Traced:
    if not a.is_float:
        return np.mean(a, axis, dtype, keepdims=keepdims)
    total = np.sum(replace_nan(a, 0), axis, dtype, keepdims=keepdims)
    count = np.sum(a == a, axis, keepdims=keepdims)
    return total.assignable(total / count)


def _nanvar(
    a: Traced, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Traced:
    if not a.is_float:
        return np.var(a, axis, dtype, ddof=ddof, keepdims=keepdims)
    centred = np.where(a != a, 0, a - _nanmean(a, axis, dtype, keepdims=True))
    total = np.sum(centred * centred, axis, dtype, keepdims=keepdims)
    divisor = np.sum(a == a, axis, keepdims=keepdims) - ddof
    return total.assignable(np.where(divisor > 0, total / divisor, math.nan))


def _nanstd(
    a: Traced, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Traced:
    return np.sqrt(_nanvar(a, axis, dtype, ddof=ddof, keepdims=keepdims))


def _extreme(reduce: NumPyFunction, identity: float) -> Rule:
    """Return the rule for a minimum, a maximum or the index of one. A row of NaNs gives NaN, or an error."""

    def rule(a: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
        result = reduce(replace_nan(a, identity), axis, keepdims=keepdims)
        has_a_number = np.any(a == a, axis, keepdims=keepdims)
        if not a.is_float:
            return result
        if reduce in (np.argmin, np.argmax):
            ops.require(a.as_array(has_a_number), "a slice is all NaN")
            return result
        return np.where(has_a_number, result, math.nan)

    return rule


NAN_REDUCTIONS: dict[NumPyFunction, Rule] = {
    np.nansum: _sum_or_product(np.sum, 0),
    np.nanprod: _sum_or_product(np.prod, 1),
    np.nanmean: _nanmean,
    np.nanvar: _nanvar,
    np.nanstd: _nanstd,
    np.nanmin: _extreme(np.min, math.inf),
    np.nanmax: _extreme(np.max, -math.inf),
    np.nanargmin: _extreme(np.argmin, math.inf),
    np.nanargmax: _extreme(np.argmax, -math.inf),
}
