"""Holds the rules of NumPy's functions whose result may share memory with their operand.

A later write shows whether the result is a view or a copy, so each rule gives what NumPy would, or declines.
A *basic* key is one of only slices, integers, None and `...`, as in NumPy's basic indexing.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...memory.dtypes import data_type
from ...numpy import rearranging, subscripts
from ...numpy.arraylike import apply_rule
from ...primitives import ops
from ...primitives.graph import views
from ...primitives.ops import complexes
from . import layouts
from .cupy import RealArray
from .trees import leaves, map_leaves
from .values import (
    Number,
    NumPyFunction,
    NumPyType,
    RegionRule,
    Traced,
    TracedArray,
    class_of,
    decline,
)
from .view_kinds import keeps_every_element, kind_of

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


def _is_integer(item: Traced) -> bool:
    """Return whether a value is an integer that Python holds, rather than one that a kernel computes."""
    kind = class_of(item)
    return (
        type(item) is not TracedArray
        and kind is not np.timedelta64
        and (kind is int or issubclass(kind, np.integer))
    )


def _is_basic_item(item: Traced) -> bool:
    if type(item) is slice:
        return all(bound is None or _is_integer(bound) for bound in leaves(item))
    return item is None or item is ... or _is_integer(item)


def key_items(key: Traced) -> tuple[Traced, ...]:
    """Return a key as a tuple, even if it has one item."""
    return key if type(key) is tuple else (key,)


def is_basic_key(key: Traced) -> bool:
    """Return whether a key gives a view or an element."""
    return all(map(_is_basic_item, key_items(key)))


def check_writable(target: object) -> None:
    """Decline a write unless its target is an array that NumPy would write, and all its aliases are known."""
    if type(target) is not TracedArray or target.is_scalar:
        decline("it writes to something that is not an array")
    if not all(kind_of(node).is_writable for node in target.view_chain):
        decline("the array is read-only")
    if target.storage.possible_aliases:
        decline("it writes to an array that may share memory with another")


def _has_varying_number(tree: Traced) -> bool:
    return any(type(leaf) is Number for leaf in leaves(tree))


def _view_in_prologue(a: TracedArray, function: NumPyFunction, *args: Traced) -> Traced:
    """Return a view that NumPy takes at each entry. It is a separate real array, whose bounds may vary."""
    tracer = a.tracer
    term = tracer.prologue.derive(function, a.term, *map(tracer.term_argument, args))
    return tracer.stand_ins_for_result(term)


def _as_constant_item(item: Traced) -> Traced:
    if type(item) is Number and not item.term.is_from_shapes:
        decline("an index that may change is taken of an array that is not yet stored")
    return operator.index(item) if _is_integer(item) else item


def basic_view(a: TracedArray, key: Traced) -> TracedArray:
    """Return the view that a basic key gives. That of one element is an array of rank 0, not a scalar."""
    items = key_items(key)
    if all(item is not ... for item in items):
        items = (*items, ...)
    if a.storage.source and _has_varying_number(items):
        return _view_in_prologue(a, operator.getitem, items)
    return subscripts.subscript(a, map_leaves(_as_constant_item, items))


def _getitem(a: TracedArray, key: Traced) -> Traced:
    items = key_items(key)
    is_element = len(items) == a.ndim and all(map(_is_integer, items))
    if not is_element or a.tracer.is_on_gpu:  # CuPy gives a view even of one element.
        return basic_view(a, key)
    if a.is_real and not a.tracer.may_lag(a):
        a.tracer.operands.add_early_read(a.storage)
        return _view_in_prologue(a, operator.getitem, key)
    return basic_view(a, key).detached(is_scalar=True)


def _possible_alias(a: TracedArray, result: TracedArray) -> TracedArray:
    """Return a copy of a result that NumPy might have given as a view of `a`.

    So that the difference cannot be seen, neither may be written, and only one may outlive the region.
    """
    result = result.detached()
    if a.storage.source:
        decline("it may give a view of an array that has just been written")
    a.storage.possible_aliases.append(result.storage)
    result.storage.possible_aliases.append(a.storage)
    return result


def _is_surely_contiguous(a: TracedArray) -> bool:
    """Return whether a computed array surely has its elements side by side, in row-major order."""
    keeps_order = all(
        keeps_every_element(node) and not isinstance(node, views.Transpose) for node in a.view_chain
    )
    return keeps_order and not a.storage.source and layouts.is_row_major(a.storage.layout)


def _is_contiguous(array: RealArray) -> bool:
    return array.flags.c_contiguous


def _reshapes_to_a_view(array: RealArray, shape: int | Sequence[int]) -> bool:
    try:
        return array.flags.c_contiguous or np.reshape(array, shape, copy=False) is not None
    except ValueError:
        return False


def _reshape_real_array(array: RealArray, shape: int | Sequence[int]) -> RealArray:
    return array.reshape(shape)


def _reshape(a: TracedArray, shape: Traced, *, is_ravel: bool = False) -> Traced:
    tracer = a.tracer
    if a.is_real:
        if is_ravel or tracer.is_on_gpu:
            is_view = tracer.prologue.guard(_is_contiguous, a.term)
        else:
            is_view = tracer.prologue.guard(_reshapes_to_a_view, a.term, tracer.term_argument(shape))
        if is_view:
            return _view_in_prologue(a, _reshape_real_array, shape)
        if tracer.is_on_gpu and not is_ravel:
            decline("CuPy may give a view or a copy")
    result = rearranging.VIEWS[np.reshape](a, shape)
    if a.is_real or a.is_scalar:  # NumPy surely copies.
        return result.detached(result.is_scalar)
    return result if _is_surely_contiguous(a) else _possible_alias(a, result)


def _ravel(a: TracedArray) -> Traced:
    return _reshape(a, -1, is_ravel=True)


def flat_view(a: TracedArray) -> TracedArray:
    """Return an array as a vector that takes writes, or decline if that might be a copy."""
    if not (a.tracer.prologue.guard(_is_contiguous, a.term) if a.is_real else _is_surely_contiguous(a)):
        decline("the array may not be contiguous")
    return _ravel(a)


def _as_array(a: TracedArray, dtype: DTypeLike | None = None) -> Traced:
    if a.is_scalar:
        return a.astype(dtype or a.dtype).detached()
    if dtype is None or np.dtype(dtype) == a.dtype:
        return a
    # This counts as a call of the user's, not of a rule, so that the result gets NumPy's layout.
    a.tracer.call_depth -= 1
    try:
        return a.tracer.call(np.ndarray.astype, a, dtype)
    finally:
        a.tracer.call_depth += 1


def _as_contiguous(a: TracedArray, dtype: DTypeLike | None = None) -> Traced:
    if not a.ndim:
        decline("it raises the rank of a scalar")
    if dtype is not None and np.dtype(dtype) != a.dtype:
        return a.astype(dtype).copy().detached()
    if a.is_real:
        return a if a.tracer.prologue.guard(_is_contiguous, a.term) else a.copy().detached()
    return a if _is_surely_contiguous(a) else _possible_alias(a, a.copy())


def _view_real_array_as(array: RealArray, dtype: NumPyType) -> RealArray:
    return array.view(dtype)


def _view_as(a: TracedArray, dtype: DTypeLike) -> Traced:
    dtype = np.dtype(dtype)
    if a.is_real:
        return _view_in_prologue(a, _view_real_array_as, dtype)
    is_plain = dtype.kind in "iuf" and dtype.isnative and a.dtype.kind not in "cmM"
    if dtype.itemsize != a.itemsize or not is_plain or a.is_scalar:
        decline("it views the bytes of an array that is not yet stored")
    return ops.reinterpret(a, data_type(dtype))


def _complex_part(index: int, val: TracedArray) -> Traced:
    """Return `np.real` or `np.imag`, which for a complex array is a view."""
    if val.dtype.kind == "c":
        return complexes.part(val, index)
    if index:
        decline("the imaginary part of a real array is a new one that is read-only")
    return val


FUNCTIONS: dict[NumPyFunction, RegionRule] = {
    **rearranging.VIEWS,
    operator.getitem: _getitem,
    np.reshape: _reshape,
    np.ravel: _ravel,
    np.real: functools.partial(_complex_part, 0),
    np.imag: functools.partial(_complex_part, 1),
    np.asarray: _as_array,
    np.asanyarray: _as_array,
    np.ascontiguousarray: _as_contiguous,
    np.ndarray.view: _view_as,
}


def may_share(function: NumPyFunction, args: Sequence[Traced]) -> bool:
    """Return whether the result of a call may share memory with its first argument."""
    return is_basic_key(args[1]) if function is operator.getitem else function in FUNCTIONS


def _check_shares_storage(result: Traced, operand: TracedArray) -> None:
    """Decline a rule that has given a copy where NumPy gives a view, as one that reshapes may."""
    if type(result) is TracedArray and not result.is_scalar and result.storage is not operand.storage:
        decline("its rule gives a copy, where NumPy gives a view")


def call(function: NumPyFunction, args: Sequence[Traced], kwargs: dict[str, Traced]) -> Traced:
    """Return the result of a function that may give a view. No values are read for it."""
    a, *options = args
    rule = FUNCTIONS[function]
    always_gives_view = rule is rearranging.VIEWS.get(function)
    if always_gives_view and a.is_real and _has_varying_number(options) and not kwargs:
        return _view_in_prologue(a, function, *options)
    result = apply_rule(function, rule, args, kwargs)
    if always_gives_view and not a.is_scalar:  # NumPy makes a new array of a scalar.
        _check_shares_storage(result, a)
    return result
