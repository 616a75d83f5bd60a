"""The rules for NumPy's functions that make a new array: a copy, a filled array or a range."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..memory.tags import row_major
from ..primitives import ops
from .arraylike import (
    ArrayLike,
    Integers,
    NumPyFunction,
    Operand,
    Rule,
    Traced,
    as_integers,
    as_traced_arrays,
    first_traced,
)


def _copy(a: ArrayLike, order: str = "K", subok: bool = False) -> ArrayLike:
    tag = row_major(a.ndim).tag
    layout = {"C": tag, "F": tag[::-1]}.get(order)  # Any other order keeps the source's layout.
    return ops.copy(a, wanted=ops.ResultOptions(layout=layout))


def _full_like(
    a: Operand,
    fill_value: Operand,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Integers | None = None,
) -> Traced:
    a, _ = as_traced_arrays(a, first_traced(a, fill_value))  # It may be that only the value is traced.
    if shape is not None:
        value = a.as_array(fill_value).astype(dtype or a.dtype)
        return ops.broadcast_to(value, as_integers(shape)).copy()
    # Overwriting the whole of a copy gives the result `a`'s shape without reading that shape.
    a = _copy(a if dtype is None else a.astype(dtype), order)
    return ops.overlay(a, (), a.assignable(fill_value))


def _filled_with(value: int) -> Rule:
    def rule(
        a: Operand, dtype: Any = None, order: str = "K", subok: bool = True, shape: Integers | None = None
    ) -> Traced:
        return _full_like(a, value, dtype, order, subok, shape)

    return rule


def arange(like: Traced, start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Traced:
    """Return `np.arange` in the graph of `like`, from constant arguments.

    To round as NumPy does, element `n` is `first + n * (second - first)`, where the first two elements have
    been converted to the result's type.
    """
    if stop is None:
        start, stop = 0, start
    if step is None:
        step = 1
    dtype = dtype or np.result_type(np.intp, *map(np.asarray, (start, stop, step)))
    first, second = np.array([start, start + step], dtype)
    values = ops.iota(like, max(math.ceil((stop - start) / step), 0))
    if first.dtype.kind not in "iu":
        return values.astype(first.dtype) * (second - first) + first
    if (first, second) != (0, 1):
        values = values * (int(second) - int(first)) + int(first)
    return values.astype(first.dtype)


NEW_ARRAYS: dict[NumPyFunction, Rule] = {
    np.copy: _copy,
    np.full_like: _full_like,
    np.zeros_like: _filled_with(0),
    np.empty_like: _filled_with(0),
    np.ones_like: _filled_with(1),
}
