"""What can be done with `array[mask]` although its length is not known."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...numpy.arraylike import ArrayLike
from ...numpy.subscripts import dimensions, is_mask
from ...primitives import ops
from ...primitives.graph.views import SliceItem
from ...primitives.planning.cost import CPU, NANOSECOND
from .gains import computing_time
from .samples import may_be_rare
from .values import Selection, TracedArray, decline

_ELEMENTWISE = {np.where, np.clip, np.round, np.around, np.isclose, np.nan_to_num, np.sinc, np.copy}
_LOOKED_UP = {operator.getitem: 1, np.interp: 0, np.polyval: 1}  # the operand that the result follows
_SCAN = NANOSECOND  # about what NumPy takes for each element to find and use a mask that selects nothing
_UNKNOWN = "the number of elements that a mask selects is not known"


def through(array: TracedArray, items: Sequence[Any]) -> tuple[TracedArray, Selection]:
    """The view that a key's other items give, and what its one mask selects from that."""
    advanced = [n for n, item in enumerate(items) if isinstance(item, ArrayLike) or type(item) is int]
    (place, *others), taken = (
        [n for n in advanced if type(items[n]) is not int],
        dimensions(items, array.ndim),
    )
    mask = items[place]
    if not mask.ndim:
        decline("the mask has rank 0")
    if others or advanced[-1] - advanced[0] >= len(advanced):
        decline("the mask stands beside other arrays, or apart from integers")
    tracer = array.tracer
    view = ops.strided_slice(array, (*items[:place], *[SliceItem()] * mask.ndim, *items[place + 1 :]))
    axis = sum(
        1 if item is None else count
        for item, count in zip(items[:place], taken, strict=False)
        if type(item) is not int
    )
    if mask.is_real and not tracer.is_on_gpu:
        tracer.sources.check_read(mask.storage)
        if may_be_rare(mask, axis + mask.ndim < view.ndim):
            decline("the mask selects few elements")
    ops.require_mask_fits(view, mask, axis)
    kept = mask.detached()
    kept.storage.recipe = np.asarray, mask.frozen()
    return view, Selection(view.detached(), kept, axis)


def spread(value: Any, like: Selection) -> Any:
    """An operand that goes with a selection, for every element."""
    if type(value) is Selection:
        same = value.mask.symbol.node == like.mask.symbol.node and value.after == like.after
        return value.values if same else decline("two selections have different masks")
    # It must not reach the dimension whose length is unknown.
    return value if value is None or np.ndim(value) <= like.after else decline(_UNKNOWN)


def _reduced(function: Any, a: Selection, axis: Any = None, *, ddof: float = 0) -> Any:
    if axis is not None and axis not in (a.axis, a.axis - a.ndim):
        decline(_UNKNOWN)
    axes, x = None if axis is None else tuple(range(a.axis, a.axis + a.mask.ndim)), a.values
    chosen = np.zeros_like(x, bool) | a.where
    if function in _WITHOUT_NAN:
        if ddof:
            decline("NumPy gives NaN where too few values are left")
        function, chosen = _WITHOUT_NAN[function], chosen & (x == x)
    if function in (np.min, np.max, np.amin, np.amax):
        ends = (-math.inf, math.inf) if x.is_float else x.info.dtype.bounds
        ops.require(x.as_array(np.any(a.mask)), "a mask selects nothing, so there is no minimum or maximum")
        return function(np.where(chosen, x, x.assignable(ends[function in (np.min, np.amin)])), axes)
    if function in (np.sum, np.any, np.all, np.count_nonzero, np.nansum, np.prod):
        return function(np.where(chosen, x, x.assignable(function in (np.all, np.prod))), axes)
    dtype = np.mean(np.ones(1, x.dtype)).dtype
    x, count = x.astype(np.promote_types(dtype, np.float32)), np.sum(chosen, axes, keepdims=True)
    found = (np.sum(np.where(chosen, x, 0), axes, keepdims=True) / count).astype(x.dtype)
    if function is not np.mean:
        found = np.sum(np.where(chosen, x - found, 0) ** 2, axes, keepdims=True) / np.maximum(count - ddof, 0)
    return np.squeeze(np.sqrt(found) if function is np.std else found, axes or tuple(range(x.ndim))).astype(
        dtype
    )[()]


_WITHOUT_NAN: dict[Any, Any] = {np.nanmean: np.mean, np.nanvar: np.var, np.nanstd: np.std}
_REDUCTIONS = {
    *(np.sum, np.nansum, np.prod, np.mean, np.var, np.std, np.min, np.max, np.amin, np.amax),
    *(np.any, np.all, np.count_nonzero, *_WITHOUT_NAN),
}


def call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A call that has a selection among its arguments."""
    given = [x for x in (*args, *kwargs.values()) if type(x) is Selection]
    if not (given and args):
        decline(_UNKNOWN)
    like, (first, *rest) = given[0], args
    tracer = like.tracer
    if function in _REDUCTIONS and first is like and len(rest) < 2 and kwargs.keys() <= {"axis", "ddof"}:
        return _reduced(function, like, *rest, **kwargs)
    if function in _LOOKED_UP and args[place := _LOOKED_UP[function]] is like:
        if function is operator.getitem and (is_mask(like.values) or first.ndim != 1):
            decline(_UNKNOWN)
        operands = [*args[:place], np.where(like.where, like.values, 0), *args[place + 1 :]]
    elif function in _ELEMENTWISE or (isinstance(function, np.ufunc) and function.signature is None):
        operands, kwargs = [spread(x, like) for x in args], {k: spread(x, like) for k, x in kwargs.items()}
        if function is np.power and type(args[1]) is Selection:  # what is not selected must not be refused
            operands[1] = np.where(like.where, args[1].values, args[1].values.assignable(0))
    else:
        decline(_UNKNOWN)
    first_node = len(tracer.trace.flow.nodes)
    found = tracer.call(function, *operands, **kwargs)
    nodes = range(first_node, len(tracer.trace.flow.nodes))
    work = max(each.work for each in given) + sum(computing_time(CPU, tracer.trace.flow, n, 1) for n in nodes)
    if work > _SCAN and not (tracer.is_forced or tracer.is_on_gpu) and may_be_rare(like.mask, like.after > 0):
        decline("it would take long for every element, and the mask may select few")
    if isinstance(found, tuple):
        decline(_UNKNOWN)
    return Selection(found, like.mask, found.ndim - like.mask.ndim - like.after, work)
