"""Chooses the rule of a function, other than a ufunc, that is given complex numbers, dates or durations.

A function has no kernel for those unless it is listed here, since its rule may rest on what holds only for
real numbers, as that `x * x` is not negative, or that the least integer is less than all others.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np

from ...numpy.arraylike import function_name
from ...primitives.ops import require, times
from . import functions
from .encodings import EncodedValue, times_need_units, times_wrap
from .values import (
    NO_UNIT,
    NumPyFunction,
    NumPyType,
    RegionRule,
    Storage,
    Traced,
    TracedArray,
    decline,
    encoded_type_of,
)

# The usual rules of these only move elements, or call other functions that decide for themselves.
_FOR_ANY_TYPE = {
    *(np.array, np.asarray, np.asanyarray, np.astype, np.ndarray.astype, np.copy),
    *(np.zeros_like, np.ones_like, np.empty_like, np.full_like),
    *(np.concatenate, np.stack, np.vstack, np.hstack, np.dstack, np.column_stack, np.append),
    *(np.roll, np.repeat, np.tile, np.meshgrid, operator.getitem, np.take, np.take_along_axis),
    *(np.where, np.diff, np.ptp, np.outer, np.add.outer, np.subtract.outer, np.multiply.outer),
}
_FOR_COMPLEX = {np.angle, np.polyval, np.trapezoid, np.add.reduce}
_SAFE_TOTAL = 9e18  # which is less than 2**63 by more than any error of a sum in float64


def _components(a: TracedArray) -> list[Traced]:
    """Return the components of an array, each as an array of a real type."""
    return [TracedArray(a.tracer, Storage(component)) for component in a.value.components]


def _assembled(dtype: NumPyType, *components: TracedArray) -> TracedArray:
    """Return the array, or the scalar, that has these components."""
    value = EncodedValue(dtype, *(component.symbol for component in components))
    return TracedArray(components[0].tracer, Storage(value), is_scalar=components[0].is_scalar)


def _complex_total(
    function: NumPyFunction,
    a: TracedArray,
    axis: Traced = None,
    dtype: Traced = None,
    *,
    keepdims: Traced = False,
) -> Traced:
    """Return the sum or the mean of complex numbers."""
    result_type = a.dtype if dtype is None else np.dtype(dtype)
    if result_type.kind != "c":
        decline(f"no kernel converts {a.dtype} to {result_type}")
    parts = _components(a.astype(result_type, copy=False))
    total = _assembled(result_type, *(function(part, axis, keepdims=keepdims) for part in parts))
    # NumPy divides by the count as by a complex number, so an infinity in one part makes the other NaN.
    return np.true_divide(total, 1) if function is np.mean else total


def _complex_variance(
    a: TracedArray, axis: Traced = None, *, ddof: Traced = 0, keepdims: Traced = False
) -> Traced:
    real, imag = (np.var(part, axis, ddof=ddof, keepdims=keepdims) for part in _components(a))
    return real + imag


def _complex_deviation(
    a: TracedArray, axis: Traced = None, *, ddof: Traced = 0, keepdims: Traced = False
) -> Traced:
    return np.sqrt(_complex_variance(a, axis, ddof=ddof, keepdims=keepdims))


def _complex_cumsum(a: TracedArray, axis: Traced = None) -> Traced:
    return _assembled(a.dtype, *(part.cumsum(axis) for part in _components(a)))


def _complex_accumulate(array: TracedArray, axis: Traced = 0) -> Traced:
    return _assembled(array.dtype, *(part.call(np.add.accumulate, part, axis) for part in _components(array)))


def _earliest(
    function: NumPyFunction, a: TracedArray, axis: Traced = None, *, keepdims: Traced = False
) -> Traced:
    """Return `np.min` or `np.argmin` of times. NaT propagates, since it is the least integer."""
    (ticks,) = _components(a)
    result = function(ticks, axis, keepdims=keepdims)
    return result if function is np.argmin else _assembled(a.dtype, result)


def _latest(
    function: NumPyFunction, a: TracedArray, axis: Traced = None, *, keepdims: Traced = False
) -> Traced:
    """Return `np.max` or `np.argmax` of times."""
    (ticks,) = _components(a)
    result = function(times.with_nat_greatest(ticks), axis, keepdims=keepdims)
    if function is np.argmax:
        return result
    return _assembled(a.dtype, times.from_nat_greatest(result).detached(result.is_scalar))


def _total_duration(a: TracedArray, axis: Traced = None, *, keepdims: Traced = False) -> Traced:
    if np.datetime_data(a.dtype)[0] == "generic" and times_need_units():
        decline(NO_UNIT)
    (ticks,) = _components(a)
    if not times_wrap():  # No running total, in any order, is greater than the total of the magnitudes.
        magnitudes = np.maximum(np.abs(ticks), 0)  # That of NaT is negative.
        require(a.as_array(np.sum(magnitudes, axis, np.float64) < _SAFE_TOTAL), times.MAY_OVERFLOW)
    has_nat = np.any(times.is_nat(ticks), axis, keepdims=keepdims)
    total = np.sum(ticks, axis, keepdims=keepdims)
    result: Traced = np.where(has_nat, times.NOT_A_TIME, total)
    return _assembled(a.dtype, result.detached(total.is_scalar))


def _mean_duration(a: TracedArray, axis: Traced = None, *, keepdims: Traced = False) -> Traced:
    (ticks,) = _components(a)
    count = np.sum(ticks == ticks, axis, keepdims=keepdims)  # which does not tie the region to a shape
    return np.true_divide(_total_duration(a, axis, keepdims=keepdims), count)


_TIME_RULES: dict[NumPyFunction, RegionRule] = {
    **{function: functools.partial(_earliest, function) for function in (np.min, np.amin, np.argmin)},
    **{function: functools.partial(_latest, function) for function in (np.max, np.amax, np.argmax)},
}
# These are by the kind of the first argument's type: complex, a date or a duration.
_RULES: dict[str, dict[NumPyFunction, RegionRule]] = {
    "c": {
        **{function: functools.partial(_complex_total, function) for function in (np.sum, np.mean)},
        np.cumsum: _complex_cumsum,
        np.add.accumulate: _complex_accumulate,
        np.var: _complex_variance,
        np.std: _complex_deviation,
    },
    "M": _TIME_RULES,
    "m": {**_TIME_RULES, np.sum: _total_duration, np.mean: _mean_duration},
}


def rule_for(
    function: NumPyFunction, args: Sequence[Traced], operands: Sequence[Traced]
) -> RegionRule | None:
    """Return the rule for a call, or None if the function has none. `operands` are its arguments' leaves."""
    usual_rule = functions.FUNCTIONS.get(function)
    dtypes = [dtype for dtype in map(encoded_type_of, operands) if dtype is not None]
    if not dtypes or usual_rule is None or function in _FOR_ANY_TYPE:
        return usual_rule
    if function in _FOR_COMPLEX and all(dtype.kind == "c" for dtype in dtypes):
        return usual_rule
    first_type = encoded_type_of(args[0])
    if first_type is None or function not in _RULES[first_type.kind]:
        decline(f"{function_name(function)} has no kernel for {dtypes[0]}")
    return _RULES[first_type.kind][function]
