"""Holds what the rules for labelled objects share.

A rule computes one field of a result. It takes a `FieldTarget`, and then the arguments of the user's call,
with a `Field` in place of each labelled object. Its parameters have the library's names, and it lacks those
for which it would be wrong.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from ...numpy.arraylike import narrowed
from ...primitives import ops
from ..regions.expressions import UFUNC_OF_OPERATOR
from ..regions.prologue import PythonTerm
from ..regions.tracer import Tracer
from ..regions.values import NumPyType, Storage, Traced, TracedArray, decline, is_number
from .chunks import LazyValue, lazy_call
from .stand_ins import Dims, Field, Window

FieldRule = Callable[..., Traced]
_WHOLE = slice(None)


def _has_extent(axes: dict[Hashable, tuple[int, object]], dim: Hashable, least: int) -> bool:
    extent, _ = axes[dim]
    return extent >= least


class FieldTarget(NamedTuple):
    """A target is a field of a result, as the library has given it in miniature."""

    tracer: Tracer
    axes: PythonTerm  # of the region's `Labelling`
    dims: Dims
    dtype: NumPyType
    shape: tuple[int, ...] = ()  # of the miniature

    def call(self, function: Callable[..., Any], *args: Traced) -> Traced:
        """Return the result of a NumPy function or an operator, on arrays in memory or on Dask's."""
        if any(type(arg) is LazyValue for arg in args):
            return lazy_call(self.tracer, function, args)
        if function in UFUNC_OF_OPERATOR:
            return self.tracer.operate(UFUNC_OF_OPERATOR[function], function, args)
        return self.tracer.call(function, *args)

    def aligned(self, operand: Traced) -> Traced:
        """Return a field's array as a view that broadcasts to the target, and any other operand as it is."""
        if type(operand) is not Field:
            if not (operand is None or is_number(operand) or type(operand) is TracedArray):
                decline("an operand is neither a number nor an array")
            return operand
        dims, data = operand
        order = tuple(dims.index(dim) for dim in self.dims if dim in dims)
        if order != tuple(range(len(dims))):
            data = self.call(np.transpose, data, order)
        key = tuple(_WHOLE if dim in dims else None for dim in self.dims)
        key = key[key.index(_WHOLE) :] if dims else ()
        return self.call(operator.getitem, data, key) if None in key else data

    def converted(self, operand: Traced, dtype: NumPyType) -> Traced:
        """Return an aligned operand in a type. A number becomes a NumPy scalar."""
        if is_number(operand):
            return self.tracer.call_on_numbers(_as_scalar, dtype, operand)
        return operand if operand.dtype == dtype else self.call(np.astype, operand, dtype)

    def holds(self, condition: Callable[..., bool], *args: Traced) -> bool:
        """Return a condition on some numbers, and let the region hold only for that outcome."""
        return bool(self.tracer.call_on_numbers(condition, *args))

    def check_extent(self, dim: Hashable, least: int) -> None:
        if not self.tracer.prologue.guard(_has_extent, self.axes, dim, least):
            decline("a dimension is too short")


def _as_scalar(dtype: NumPyType, number: float) -> object:
    return np.asarray(number, dtype)[()]


def in_memory(field: Field) -> TracedArray:
    """Return the array of a field, for a rule that takes more than one element at a time."""
    if type(field.data) is not TracedArray:
        decline("Dask does the work that spans chunks")
    if not field.data.tracer.is_large([field.data]):
        decline("its operands are small")
    return field.data


def elementwise(function: Callable[..., Any]) -> FieldRule:
    """Return the rule of an operator or a ufunc that the library hands to NumPy as it is."""
    return lambda target, *operands: target.call(function, *map(target.aligned, operands))


def is_null(target: FieldTarget, field: Field) -> Traced:
    return target.call(operator.ne, field.data, field.data)


def is_not_null(target: FieldTarget, field: Field) -> Traced:
    return target.call(operator.eq, field.data, field.data)


def astype(target: FieldTarget, field: Field, dtype: Traced) -> Traced:
    return target.call(np.astype, field.data, target.dtype)


def select(target: FieldTarget, condition: Traced, if_true: Traced, if_false: Traced) -> Traced:
    """Return `np.where` of aligned operands, whose choices are first converted to the target's type."""
    if is_number(condition) or condition.dtype != bool:
        decline("the condition is not an array of bools")
    choices = (target.converted(choice, target.dtype) for choice in (if_true, if_false))
    return target.call(np.where, condition, *choices)


def reduce(target: FieldTarget, name: str, field: Field, skips_nan: bool, **options: Traced) -> Traced:
    """Return a reduction by its name in NumPy, over the dimensions that the target lacks."""
    data = in_memory(field)
    axes = tuple(axis for axis, dim in enumerate(field.dims) if dim not in target.dims)
    if not axes or target.tracer.pinned(options).get("ddof", 0) not in (0, 1):
        decline("it has no rule with these options")
    if name == "count":
        name, data = "sum", is_not_null(target, field)
    function = getattr(np, f"nan{name}" if skips_nan and data.dtype.kind == "f" else name)
    if name == "sum":
        data = target.converted(data, target.dtype)
    return target.converted(target.tracer.call(function, data, axis=axes, **options), target.dtype)


def along(data: Traced, axis: int, start: int | None, stop: int | None) -> Traced:
    """Return a slice of one axis."""
    return data[(*[_WHOLE] * axis, slice(start, stop))]


def _padded(data: Traced, axis: int, before: int, after: int, value: Traced) -> Traced:
    widths = [(before, after) if n == axis else (0, 0) for n in range(data.ndim)]
    return np.pad(data, widths, constant_values=value)


def shift(target: FieldTarget, field: Field, dim: Hashable, count: Traced, fill: Traced = math.nan) -> Traced:
    """Return a field moved `count` places along a dimension, in the target's type."""
    count, axis = target.tracer.pinned(count), field.dims.index(dim)
    if type(count) is not int or not count or not is_number(fill):
        decline("it has no rule with these options")
    target.check_extent(dim, abs(count) + 2)
    data = target.converted(in_memory(field), target.dtype)
    if count > 0:
        return _padded(along(data, axis, None, -count), axis, count, 0, fill)
    return _padded(along(data, axis, -count, None), axis, 0, -count, fill)


def require(condition: TracedArray, reason: str) -> None:
    """Leave the region to the library unless a condition holds for every element."""
    ops.require(condition.symbol, reason)


def rolling(target: FieldTarget, field: Field, name: str, window: Window, ddof: int) -> Traced:
    """Return a reduction of each window. A centred one has `(length - 1) // 2` elements after its own."""
    target.check_extent(window.dim, window.length + 1)
    data, axis = target.converted(in_memory(field), target.dtype), field.dims.index(window.dim)
    if data.dtype.kind != "f" or (field.data.dtype.kind != "f" and data.dtype != np.float64):
        decline("the library takes these windows in a type of its own")
    if field.data.dtype.kind == "f":  # Each library does something else with one.
        require(np.abs(data) != math.inf, "a window holds an infinity")
    lead = (window.length - 1) // 2 if window.is_centred else 0
    source = (_padded(data, axis, 0, lead, math.nan) if lead else data).symbol
    ddof = ddof if name in ("var", "std") else 0
    result = ops.rolling(name, source, window.length, axis, min_count=window.min_count, ddof=ddof)
    windows = TracedArray(target.tracer, Storage(narrowed(result, source.info.dtype)))
    return along(windows, axis, lead, None) if lead else windows
