"""NumPy's functions whose result may share memory with their operand, which later writes then show."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...memory.dtypes import data_type
from ...numpy import rearranging, subscripts
from ...numpy.arraylike import called
from ...primitives import ops
from ...primitives.graph import views
from . import layouts
from .tracer import Tracer
from .trees import leaves, mapped
from .values import Number, TracedArray, class_of, decline, takes_all


def _is_plain(item: Any) -> bool:
    if type(item) is slice:
        return all(end is None or _is_integer(end) for end in leaves(item))
    return item is None or item is ... or _is_integer(item)


def _is_integer(item: Any) -> bool:
    kind = class_of(item)
    return type(item) is not TracedArray and (kind is int or issubclass(kind, np.integer))


def is_plain(key: Any) -> bool:
    """Return whether a key gives a view or an element, as it has only slices and integers."""
    return all(map(_is_plain, key if type(key) is tuple else [key]))


def _cut_by_numpy(a: TracedArray, function: Any, *args: Any) -> Any:
    """Return a view of a real array that is a source of its own, so that its bounds can change freely."""
    return a.tracer.unpacked(a.tracer.host.derive(function, a.register, *map(a.tracer.argument, args)))


def _constant(item: Any) -> Any:
    if type(item) is Number and not item.register.is_from_shapes:
        decline("an index that may change is taken of an array that is not yet stored")
    return operator.index(item) if _is_integer(item) else item


def view(a: TracedArray, key: Any) -> TracedArray:
    """Return the view that a plain key gives, even of one element."""
    items = key if type(key) is tuple else (key,)
    items += (...,) * all(item is not ... for item in items)
    if a.storage.source and any(type(leaf) is Number for leaf in leaves(items)):
        return _cut_by_numpy(a, operator.getitem, items)
    return subscripts.subscript(a, mapped(_constant, items))


def _getitem(a: TracedArray, key: Any) -> Any:
    items = key if type(key) is tuple else (key,)
    is_element = len(items) == a.ndim and all(map(_is_integer, items))
    if is_element and a.is_real and not a.tracer.is_on_gpu:
        a.tracer.sources.check_read(a.storage)
        return _cut_by_numpy(a, operator.getitem, key)
    found = view(a, key)
    return found.detached(is_scalar=True) if is_element and not a.tracer.is_on_gpu else found


def _perhaps_shared(a: TracedArray, found: TracedArray) -> TracedArray:
    """Return a copy of a result that NumPy might have given as a view. Only one of the two may live on."""
    found = found.detached()
    if a.storage.source:
        decline("it may give a view of an array that has just been written")
    a.storage.partners.append(found.storage)
    found.storage.partners.append(a.storage)
    return found


def _is_dense(a: TracedArray) -> bool:
    """Return whether a computed array surely has its elements side by side, in row-major order."""
    keeps_order = all(takes_all(node) and not isinstance(node, views.Transpose) for node in a.steps)
    return keeps_order and not a.storage.source and layouts.is_row_major(a.storage.layout)


def _is_contiguous(array: Any) -> bool:
    return array.flags.c_contiguous


def _reshapes_to_a_view(array: Any, shape: Any) -> bool:
    try:
        return array.flags.c_contiguous or np.reshape(array, shape, copy=False) is not None
    except ValueError:
        return False


def _reshape(a: TracedArray, shape: Any, *, is_ravel: bool = False) -> Any:
    tracer = a.tracer
    if a.is_real:
        if is_ravel or tracer.is_on_gpu:
            is_view = tracer.host.check(_is_contiguous, a.register)
        else:
            is_view = tracer.host.check(_reshapes_to_a_view, a.register, tracer.argument(shape))
        if is_view:
            return _cut_by_numpy(a, _reshaped, shape)
        if tracer.is_on_gpu and not is_ravel:
            decline("CuPy may give a view or a copy")
    found = rearranging.VIEWS[np.reshape](a, shape)
    if a.is_real or a.is_scalar:
        return found.detached(found.is_scalar)
    return found if _is_dense(a) else _perhaps_shared(a, found)


def _reshaped(array: Any, shape: Any) -> Any:
    return array.reshape(shape)


def _as_array(a: TracedArray, dtype: Any = None) -> Any:
    if a.is_scalar:
        return a.astype(dtype or a.dtype).detached()
    return a if dtype is None or np.dtype(dtype) == a.dtype else _on_top(a, np.ndarray.astype, dtype)


def _on_top(a: TracedArray, function: Any, *args: Any) -> Any:
    """Return the result of another function as that of this one, rather than as a step of its rule."""
    a.tracer.depth -= 1
    try:
        return a.tracer.call(function, a, *args)
    finally:
        a.tracer.depth += 1


def _as_contiguous(a: TracedArray, dtype: Any = None) -> Any:
    if not a.ndim:
        decline("it raises the rank of a scalar")
    if dtype is not None and np.dtype(dtype) != a.dtype:
        return a.astype(dtype).copy().detached()
    if a.is_real:
        return a if a.tracer.host.check(_is_contiguous, a.register) else a.copy().detached()
    return a if _is_dense(a) else _perhaps_shared(a, a.copy())


def _view(a: TracedArray, dtype: Any) -> Any:
    dtype = np.dtype(dtype)
    if a.is_real:
        return _cut_by_numpy(a, _viewed_as, dtype)
    if dtype.itemsize != a.itemsize or dtype.kind not in "iuf" or not dtype.isnative or a.is_scalar:
        decline("it views the bytes of an array that is not yet stored")
    return ops.reinterpret(a, data_type(dtype))


def _viewed_as(array: Any, dtype: np.dtype[Any]) -> Any:
    return array.view(dtype)


def _ravel(a: TracedArray) -> Any:
    return _reshape(a, -1, is_ravel=True)


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **rearranging.VIEWS,
    operator.getitem: _getitem,
    np.reshape: _reshape,
    np.ravel: _ravel,
    np.asarray: _as_array,
    np.asanyarray: _as_array,
    np.ascontiguousarray: _as_contiguous,
    np.ndarray.view: _view,
}


def may_share(function: Any, args: Sequence[Any]) -> bool:
    return is_plain(args[1]) if function is operator.getitem else function in FUNCTIONS


def call(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return the result of a function that may give a view. No values are read for it."""
    a, *rest = args
    rule = FUNCTIONS[function]
    changes = any(type(leaf) is Number for leaf in leaves(rest))
    if a.is_real and changes and not kwargs and rule is rearranging.VIEWS.get(function):
        return _cut_by_numpy(a, function, *rest)
    if function is np.real and a.dtype.kind == "c":
        return _cut_by_numpy(a, function)
    return called(function, rule, args, kwargs)
