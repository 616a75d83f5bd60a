"""Holds the rules of pandas' operators and methods on Series.

Where pandas picks a result's type by the values, as `where` does for integers, the rules decline. For a long
Series it hands operators to numexpr, whose types differ from NumPy's: float32 times 0.1 is float64.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pandas.core.computation import expressions

from ..python.attributes import UserObject
from ..regions.values import NumPyType, Traced, TracedArray, class_of, decline, is_number
from . import rules
from .operations import Axes
from .rules import FieldTarget
from .stand_ins import (
    ComputedNumber,
    Field,
)

ROWS = "rows"  # the name of a Series' dimension
ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow)
_DIVISIONS = (operator.floordiv, operator.mod)
COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
_LOGICAL = (operator.and_, operator.or_, operator.xor)


def _data(target: FieldTarget, operand: Traced) -> Traced:
    """Return an operand as a number, a computed scalar, or an array of the target's length."""
    data = operand.scalar if type(operand) is ComputedNumber else target.aligned(operand)
    if data is None or (type(data) is TracedArray and data.ndim != 1 and not data.is_scalar):
        decline("an operand is neither a number nor a vector")
    return data


def _is_scalar(operand: Traced) -> bool:
    return is_number(operand) or type(operand) is ComputedNumber or getattr(operand, "is_scalar", False)


def _as_python_number(target: FieldTarget, operand: Traced, other: NumPyType) -> Traced:
    """Return an operand as pandas passes it to NumPy, where a scalar takes its type from the `other`."""
    data = _data(target, operand)
    if is_number(data):
        is_numpy_number = issubclass(class_of(data), np.number)
        return target.tracer.call_on_numbers(np.generic.item, data) if is_numpy_number else data
    if not data.is_scalar or data.dtype == bool:
        return data
    if data.dtype.kind == "f" or other.kind == "f":
        return target.converted(data, other if other.kind == "f" else np.dtype(float))
    if data.dtype != other:
        decline("an integer that a kernel computes may not fit the Series' type")
    return data


def is_large_for_numexpr(axes: Axes) -> bool:
    return expressions.USE_NUMEXPR and axes[ROWS][0] > expressions._MIN_ELEMENTS


def numexpr_types(
    python: Callable[..., Any], operands: Sequence[Traced]
) -> tuple[NumPyType, NumPyType] | None:
    """Return the types in which numexpr computes an operator and gives its result, if pandas uses it."""
    examples = []
    for operand in operands:
        data = operand.data if type(operand) is Field else operand
        if type(data) is TracedArray and not data.is_scalar:
            examples.append(np.ones(2, data.dtype))
        else:
            scalar = class_of(operand)(1)
            is_converted = python in ARITHMETIC and isinstance(scalar, np.number)
            examples.append(scalar.item() if is_converted else scalar)
    if not {x.dtype.name for x in examples if hasattr(x, "dtype")} <= expressions._ALLOWED_DTYPES["evaluate"]:
        return None
    if all(np.asarray(x).dtype == bool for x in examples):
        decline("numexpr has rules of its own for bools")
    names = dict(zip("ab", examples, strict=True))
    symbol = expressions._op_str_mapping[python]
    common, result = (np.dtype(expressions.ne.evaluate(f"a {s} b", names).dtype.str) for s in ("+", symbol))
    return (common if python in COMPARISONS else result), result


def operator_in_numexpr(
    python: Callable[..., Any], dtype: NumPyType, target: FieldTarget, a: Traced, b: Traced
) -> Traced:
    a, b = (target.converted(_data(target, operand), dtype) for operand in (a, b))
    if python is operator.pow and dtype.kind != "f":
        decline("numexpr has rules of its own for powers of integers")
    result = target.call(python, a, b)
    if python is operator.pow and is_number(b) and target.holds(operator.eq, b, 0.5):
        return np.where(a == -math.inf, math.inf, np.abs(result))  # NumPy takes a square root.
    return result


def operator_in_numpy(python: Callable[..., Any], target: FieldTarget, *operands: Traced) -> Traced:
    if len(operands) == 1:
        return target.call(python, _data(target, *operands))
    series = next(operand for operand in operands if type(operand) is Field).data
    if python in COMPARISONS:  # which pass a NumPy scalar as it is
        a, b = (
            _as_python_number(target, x, series.dtype) if type(x) is ComputedNumber else _data(target, x)
            for x in operands
        )
        return target.call(python, a, b)
    a, b = (_as_python_number(target, operand, series.dtype) for operand in operands)
    if python in _DIVISIONS and not (is_number(b) and target.holds(bool, b)):
        decline("pandas has rules of its own for a division by zero")
    if python in _LOGICAL and any(x.dtype != bool if type(x) is TracedArray else True for x in (a, b)):
        decline("pandas has rules of its own for this operator, unless on bools")
    if python not in (*ARITHMETIC, *_DIVISIONS, *_LOGICAL):
        decline("this operator has no rule for a Series")
    return target.call(python, a, b)


def ufunc_in_numpy(ufunc: np.ufunc, target: FieldTarget, *operands: Traced) -> Traced:
    if any(type(operand) is ComputedNumber for operand in operands):
        decline("Python needs a value that a kernel computes")
    return target.call(ufunc, *(_data(target, operand) for operand in operands))


def _is_held_by(dtype: NumPyType, number: UserObject) -> bool:
    """Return whether pandas surely puts a number into an array of a type without changing the type."""
    if isinstance(number, bool | np.bool_) or dtype.kind == "b":
        return isinstance(number, bool | np.bool_) and dtype.kind == "b"
    if dtype.kind != "f":
        return type(number) is int and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max
    if type(number) not in (int, float, np.float32, np.float64):
        return False
    return bool(number != number or float(dtype.type(number)) == np.asarray(number).item())


def _replacement(target: FieldTarget, field: Field, other: Traced) -> Traced:
    """Return what is to replace some elements of a field, if that keeps its type whatever the values are."""
    dtype, data = field.data.dtype, _data(target, other)
    if is_number(data):
        is_held = target.holds(_is_held_by, dtype, data)
    else:
        is_held = data.dtype == dtype and (type(other) is Field or (_is_scalar(other) and dtype.kind == "f"))
    if not is_held or target.dtype != dtype:
        decline("pandas picks the type of the result by its values")
    return data


def _condition(cond: Traced) -> Traced:
    if type(cond) is not Field and (type(cond) is not TracedArray or cond.ndim != 1):
        decline("the condition is not a vector")
    return cond.data if type(cond) is Field else cond


def _where(target: FieldTarget, field: Field, cond: Traced, other: Traced = math.nan) -> Traced:
    return rules.select(target, _condition(cond), field.data, _replacement(target, field, other))


def _mask(target: FieldTarget, field: Field, cond: Traced, other: Traced = math.nan) -> Traced:
    return rules.select(target, _condition(cond), _replacement(target, field, other), field.data)


def _fillna(target: FieldTarget, field: Field, value: Traced) -> Traced:
    return _where(target, field, rules.is_not_null(target, field), value)


def _clip(target: FieldTarget, field: Field, lower: Traced = None, upper: Traced = None) -> Traced:
    """Return a clip, in which a bound that is NaN does nothing. pandas swaps two numbers that are crossed."""
    low, high = (None if bound is None else _replacement(target, field, bound) for bound in (lower, upper))
    are_scalars = _is_scalar(lower) and _is_scalar(upper)
    if are_scalars and not (is_number(low) and is_number(high) and target.holds(operator.le, low, high)):
        decline("pandas may swap the bounds")
    data = field.data
    if low is not None:
        data = rules.select(target, data < low, low, data)
    if high is not None:  # pandas compares a Series with the values before the lower bound has raised them.
        data = rules.select(target, (data if _is_scalar(upper) else field.data) > high, high, data)
    return data


def _clip_function(target: FieldTarget, field: Traced, low: Traced, high: Traced, /) -> Traced:
    if type(field) is not Field:
        decline("np.clip drops the labels of its bounds")
    return _clip(target, field, low, high)


def _astype(target: FieldTarget, field: Field, dtype: Traced) -> Traced:
    data = field.data
    if data.dtype == target.dtype:
        decline("pandas gives a view")
    if data.dtype.kind == "f" and target.dtype.kind in "iu":
        is_signed = target.dtype.kind == "i"
        is_convertible = np.isfinite(data) if is_signed else np.isfinite(data) & (data >= 0)
        rules.require(is_convertible.detached(), "pandas refuses to convert some values to integers")
    return rules.astype(target, field, dtype)


def _shift(target: FieldTarget, field: Field, periods: Traced = 1) -> Traced:
    return rules.shift(target, field, ROWS, periods)


def _diff(target: FieldTarget, field: Field, periods: Traced = 1) -> Traced:
    if field.data.dtype.kind != "f":
        decline("pandas subtracts integers in a way of its own")
    return field.data - _shift(target, field, periods)


def _pct_change(target: FieldTarget, field: Field, periods: Traced = 1) -> Traced:
    if field.data.dtype != np.float64:
        decline("numexpr may pick the type of the result")
    return field.data / _shift(target, field, periods) - 1


def _cumsum(target: FieldTarget, field: Field, *, skipna: Traced = True) -> Traced:
    data = rules.in_memory(field)
    if data.dtype.kind == "f" and target.tracer.pinned(skipna):
        return np.where(np.isnan(data), math.nan, np.nancumsum(data))
    return np.cumsum(data)


def _reduction(name: str, target: FieldTarget, field: Field, *, skipna: Traced = True) -> Traced:
    if name in ("any", "all") and field.data.dtype != bool:
        decline(f".{name}() has a rule only for bools")
    return rules.reduce(target, name, field, bool(target.tracer.pinned(skipna)))


def _spread(
    name: str, target: FieldTarget, field: Field, *, skipna: Traced = True, ddof: Traced = 1
) -> Traced:
    return rules.reduce(target, name, field, bool(target.tracer.pinned(skipna)), ddof=ddof)


METHODS: dict[str, rules.FieldRule] = {
    **{name: functools.partial(_reduction, name) for name in "sum mean min max count any all".split()},
    **{name: functools.partial(_spread, name) for name in ("var", "std")},
    **dict.fromkeys(("isna", "isnull"), rules.is_null),
    **dict.fromkeys(("notna", "notnull"), rules.is_not_null),
    "abs": rules.elementwise(np.abs),
    "astype": _astype,
    "clip": _clip,
    "cumsum": _cumsum,
    "diff": _diff,
    "fillna": _fillna,
    "mask": _mask,
    "pct_change": _pct_change,
    "shift": _shift,
    "where": _where,
}
FUNCTIONS: dict[int, rules.FieldRule] = {id(np.clip): _clip_function}
