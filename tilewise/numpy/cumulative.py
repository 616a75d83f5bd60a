"""The rules for NumPy's cumulative functions, such as `np.cumsum` and `np.maximum.accumulate`."""

from __future__ import annotations

import math
import operator
from functools import partial
from typing import Any

import numpy as np

from ..functions.calling import refuse_out, result_options
from ..memory.dtypes import BOOL, data_type
from ..memory.errors import InvalidArguments, Unimplemented
from ..primitives import ops
from ..primitives.graph.axes import checked_axis
from .arraylike import NumPyFunction, Rule, Traced
from .nan_reductions import replace_nan

_UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
_IDENTITIES = {"sum": 0, "prod": 1}


def _scan(name: str, a: Traced, axis: int, dtype: Any) -> Traced:
    """Scan along an axis. With NumPy's types, the elements are first cast to the result's, which wraps."""
    axis = operator.index(axis)
    if not a.has_numpy_types:
        return ops.scan(name, a, axis, wanted=result_options(dtype, None))
    result = data_type(_UFUNCS[name].accumulate(np.ones(1, a.dtype), dtype=dtype).dtype)
    if name not in _IDENTITIES:
        return ops.scan(name, ops.cast(a, result), axis)
    if result is BOOL:
        return ops.scan("max" if name == "sum" else "min", ops.cast(a, result), axis)
    if not result.is_float:
        return ops.cast(ops.running(f"wrapping_{name}", ops.cast(a, result), axis), result)
    if result.bits < 32:
        raise Unimplemented("NumPy rounds each step of this scan to 16 bits")
    prefixes = ops.scan(name, ops.cast(a, result), axis)
    if name == "prod":
        require_finite_product(prefixes)
    return prefixes


def require_finite_product(product: Traced) -> None:
    """Leave a product of floats to NumPy if it is not finite.

    A kernel multiplies in a tree, in which what follows a zero may overflow. NumPy goes in turn, and gets 0.
    """
    ops.require(ops.unary("isfinite", product), "a product is not finite", on_gpus=False)


def _flattened(a: Traced) -> Traced:
    return a if a.ndim == 1 else ops.reshape(a, (-1,))


def _cumsum_or_cumprod(
    name: str, a: Traced, axis: int | None = None, dtype: Any = None, out: object = None
) -> Traced:
    refuse_out(out)
    return _scan(name, _flattened(a) if axis is None or not a.ndim else a, axis or 0, dtype)


def _skipping_nan(
    name: str, a: Traced, axis: int | None = None, dtype: Any = None, out: object = None
) -> Traced:
    return _cumsum_or_cumprod(name, replace_nan(a, _IDENTITIES[name]), axis, dtype, out)


def _cumulative(
    name: str, x: Traced, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Traced:
    if axis is None and x.ndim > 1:
        raise InvalidArguments(f"an axis must be given for an array of rank {x.ndim}")
    result = _cumsum_or_cumprod(name, x, axis, dtype)
    if not include_initial:
        return result
    axis = checked_axis(axis or 0, result.ndim)
    widths = [(int(dim == axis), 0) for dim in range(result.ndim)]
    return ops.pad(result, widths, result.assignable(_IDENTITIES[name]))


def _accumulate(name: str, array: Traced, axis: int = 0, dtype: Any = None) -> Traced:
    return _scan(name, array, axis, dtype)


def _accumulate_without_nan(name: str, array: Traced, axis: int = 0) -> Traced:
    """Return `np.fmin.accumulate` or `np.fmax.accumulate`, which is NaN only until it meets a number."""
    extremes = _scan(name, replace_nan(array, math.inf if name == "min" else -math.inf), axis, None)
    return (
        np.where(_scan("max", array == array, axis, None), extremes, math.nan) if array.is_float else extremes
    )


def _accumulate_truth(name: str, array: Traced, axis: int = 0) -> Traced:
    return _scan(name, array != 0, axis, None)


SCANS: dict[NumPyFunction, Rule] = {
    np.cumsum: partial(_cumsum_or_cumprod, "sum"),
    np.cumprod: partial(_cumsum_or_cumprod, "prod"),
    np.nancumsum: partial(_skipping_nan, "sum"),
    np.nancumprod: partial(_skipping_nan, "prod"),
    np.cumulative_sum: partial(_cumulative, "sum"),
    np.cumulative_prod: partial(_cumulative, "prod"),
    **{ufunc.accumulate: partial(_accumulate, name) for name, ufunc in _UFUNCS.items()},
    np.fmin.accumulate: partial(_accumulate_without_nan, "min"),
    np.fmax.accumulate: partial(_accumulate_without_nan, "max"),
    np.logical_and.accumulate: partial(_accumulate_truth, "min"),
    np.logical_or.accumulate: partial(_accumulate_truth, "max"),
}
