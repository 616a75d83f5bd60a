"""Finds the layout that NumPy would give the result of a call, by making the call on miniatures.

A *miniature* is a tiny array with the layout and the type of an operand (`layouts.miniature`).
"""

from __future__ import annotations

import operator
from collections.abc import Sequence

import numpy as np

from ..python.attributes import UserObject
from . import layouts
from .trees import leaves, map_leaves
from .values import Number, NumPyFunction, Traced, TracedArray, is_number

_OTHER_ORDERS = ("F", "f", "A", "a")  # values of `order=` that may give a column-major result


def _in_miniature(value: Traced) -> UserObject:
    if type(value) is TracedArray:
        layout = value.layout
        assert layout is not None
        return layouts.miniature(layout, value.dtype)
    return value.term.value if type(value) is Number else value


def _key_item_in_miniature(item: Traced) -> UserObject:
    """Return an item of the same kind for a key, which is within the bounds of any miniature."""
    if type(item) is slice:
        return slice(None)
    if type(item) is list:
        return np.zeros_like(map_leaves(_in_miniature, item))
    return 0 if is_number(item) else _in_miniature(item)


def _call_in_miniature(function: NumPyFunction, args: Sequence[Traced], kwargs: dict[str, Traced]) -> object:
    if function is not operator.getitem:
        return function(*map_leaves(_in_miniature, args), **map_leaves(_in_miniature, kwargs))
    array, key = args
    items = key if type(key) is tuple and key else (key,)
    return _in_miniature(array)[tuple(map(_key_item_in_miniature, items))]


def _indexes_later_axis(function: NumPyFunction, args: Sequence[Traced]) -> bool:
    """Return whether a call is such as `x[:, indices]`, for which NumPy puts the indices outermost."""
    if function is not operator.getitem or type(args[1]) is not tuple or not args[1]:
        return False
    return type(args[1][0]) is not TracedArray


def result_layouts(
    function: NumPyFunction, args: Sequence[Traced], kwargs: dict[str, Traced], results: Sequence[TracedArray]
) -> Sequence[layouts.DimOrder | None]:
    """Return the layout that NumPy would give each result of a call, or None where that is not known."""
    operands = list(leaves((args, kwargs)))
    operand_layouts = [operand.layout for operand in operands if type(operand) is TracedArray]
    stays_row_major = (
        all(map(layouts.is_row_major, operand_layouts))
        and not any(type(operand) is str and operand in _OTHER_ORDERS for operand in operands)
        and function is not np.einsum  # which follows its operands, whatever the order of its subscripts
        and not _indexes_later_axis(function, args)
    )
    is_on_gpu = results[0].tracer.is_on_gpu
    is_ufunc = hasattr(function, "nin")
    if stays_row_major or (is_on_gpu and is_ufunc):
        return [layouts.row_major(result.ndim) for result in results]
    unknown = [None] * len(results)
    if None in operand_layouts or is_on_gpu:
        return unknown
    try:
        miniatures = _call_in_miniature(function, args, kwargs)
    except (ValueError, IndexError, ZeroDivisionError):
        return unknown
    return [layouts.layout_of(np.asarray(miniature)) for miniature in leaves(miniatures)]
