"""Holds the rules for a `Selection`: what can be done with `array[mask]` although its length is not known.

`(x[mask] * 2).sum()` becomes `np.where(mask, x * 2, 0).sum()`. A selection can be used elementwise, reduced,
or written back through the same mask. It cannot outlive its region.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

import numpy as np

from ...numpy.arraylike import ArrayLike
from ...numpy.subscripts import axes_per_item, is_mask
from ...primitives import ops
from ...primitives.graph.views import SliceItem
from ...primitives.planning.cost import CPU, NANOSECOND
from .encodings import components_of, is_encoded
from .gains import computing_time
from .samples import may_be_rare
from .values import UNKNOWN_LENGTH, NumPyFunction, SavedCall, Selection, Traced, TracedArray, decline

_SCAN_TIME = NANOSECOND  # about what NumPy takes for each element to find and use a mask that selects nothing
_ELEMENTWISE = {np.where, np.clip, np.round, np.around, np.isclose, np.nan_to_num, np.sinc, np.copy, np.angle}
# These are elementwise in just one argument, whose position is given. The others are tables.
_LOOKUPS: dict[NumPyFunction, int] = {operator.getitem: 1, np.interp: 0, np.polyval: 1}
_EXTREMES = (np.min, np.max, np.amin, np.amax)
_SUMS_AND_PRODUCTS = (np.sum, np.any, np.all, np.count_nonzero, np.nansum, np.prod)
_SKIPPING_NAN: dict[NumPyFunction, NumPyFunction] = {
    np.nanmean: np.mean,
    np.nanvar: np.var,
    np.nanstd: np.std,
}
_REDUCTIONS = {*_EXTREMES, *_SUMS_AND_PRODUCTS, np.mean, np.var, np.std, *_SKIPPING_NAN}


def _position_of_mask(items: Sequence[Traced]) -> int:
    """Return where a parsed key has its mask, or decline if NumPy would not leave its dimension in place."""
    advanced = [n for n, item in enumerate(items) if isinstance(item, ArrayLike) or type(item) is int]
    position, *other_arrays = (n for n in advanced if type(items[n]) is not int)
    if not items[position].ndim:
        decline("the mask has rank 0")
    are_adjacent = advanced[-1] - advanced[0] < len(advanced)
    if other_arrays or not are_adjacent:
        decline("the mask stands beside other arrays, or apart from integers")
    return position


def select(array: TracedArray, items: Sequence[Traced]) -> tuple[TracedArray, Selection]:
    """Return the view that a parsed key's other items give, and what the key's one mask selects from that.

    For `x[1:, mask]` these are `x[1:, :]`, and its selection along axis 1.
    """
    tracer = array.tracer
    dimensions_taken = axes_per_item(items, array.ndim)
    position = _position_of_mask(items)
    before, mask, after = items[:position], items[position], items[position + 1 :]
    view = ops.strided_slice(array, (*before, *[SliceItem()] * mask.ndim, *after))
    axis = 0
    for item, count in zip(before, dimensions_taken, strict=False):
        if type(item) is not int:
            axis += 1 if item is None else count
    if mask.is_real and not tracer.is_on_gpu:
        tracer.operands.check_read(mask.storage)
        if may_be_rare(mask, selects_rows=axis + mask.ndim < view.ndim):
            decline("the mask selects few elements")
    ops.require_mask_fits(components_of(view.value)[0], mask.symbol, axis)
    mask_copy = mask.detached()
    mask_copy.storage.producer = SavedCall(np.asarray, (mask.snapshot(),))  # so that it can be sampled
    return view, Selection(view.detached(), mask_copy, axis)


def for_every_element(operand: Traced, selection: Selection) -> Traced:
    """Return an operand that goes with a selection, in the form that goes with all its `values`."""
    if type(operand) is Selection:
        is_same_mask = operand.mask.symbol.node == selection.mask.symbol.node
        if not is_same_mask or operand.trailing_rank != selection.trailing_rank:
            decline("two selections have different masks")
        return operand.values
    if operand is not None and np.ndim(operand) > selection.trailing_rank:
        decline(UNKNOWN_LENGTH)  # It reaches the dimension whose length is not known.
    return operand


def _reduce(function: NumPyFunction, a: Selection, axis: Traced = None, *, ddof: float = 0) -> Traced:
    """Return a reduction of all of a selection, or along its selected dimension."""
    if axis is not None and axis not in (a.axis, a.axis - a.ndim):
        decline(UNKNOWN_LENGTH)
    if is_encoded(a.dtype) and function is not np.sum and (function, a.dtype.kind) != (np.mean, "c"):
        decline(f"this reduction of a selection has no kernel for {a.dtype}")
    axes = None if axis is None else tuple(range(a.axis, a.axis + a.mask.ndim))
    x = a.values
    mask = np.zeros_like(x, bool) | a.aligned_mask  # in the shape of `x`
    if function in _SKIPPING_NAN:
        if ddof:
            decline("NumPy gives NaN where too few values are left")
        function = _SKIPPING_NAN[function]
        mask = mask & (x == x)
    if function in _EXTREMES:
        lowest, highest = (-math.inf, math.inf) if x.is_float else x.info.dtype.bounds
        ops.require(x.as_array(np.any(a.mask)), "a mask selects nothing, so there is no minimum or maximum")
        identity = highest if function in (np.min, np.amin) else lowest
    elif function in _SUMS_AND_PRODUCTS:
        identity = function in (np.all, np.prod)  # True is stored as 1, and False as 0.
    else:
        return _moment(function, x, mask, axes, ddof)
    return function(np.where(mask, x, x.assignable(identity)), axes)


def _moment(
    function: NumPyFunction, x: Traced, mask: Traced, axes: tuple[int, ...] | None, ddof: float
) -> Traced:
    """Return the mean, the variance or the standard deviation of the elements at which a mask is true."""
    result_type = np.mean(np.ones(1, x.dtype)).dtype
    x = x.astype(np.promote_types(result_type, np.float32))
    count = np.sum(mask, axes, keepdims=True)
    result = mean = (np.sum(np.where(mask, x, 0), axes, keepdims=True) / count).astype(x.dtype)
    if function is not np.mean:
        squares = np.sum(np.where(mask, x - mean, 0) ** 2, axes, keepdims=True)
        variance = squares / np.maximum(count - ddof, 0)
        result = np.sqrt(variance) if function is np.std else variance
    return np.squeeze(result, axes or tuple(range(x.ndim))).astype(result_type)[()]


def _arguments_for_every_element(
    function: NumPyFunction, args: Sequence[Traced], kwargs: dict[str, Traced], selection: Selection
) -> tuple[list[Traced], dict[str, Traced]]:
    """Return the arguments with which an elementwise call serves every element, or else decline it.

    An index or an exponent that is not selected becomes 0, so that it cannot raise an error.
    """
    if function in _LOOKUPS and args[_LOOKUPS[function]] is selection:
        if function is operator.getitem and (is_mask(selection.values) or args[0].ndim != 1):
            decline(UNKNOWN_LENGTH)
        operands = list(args)
        operands[_LOOKUPS[function]] = np.where(selection.aligned_mask, selection.values, 0)
        return operands, kwargs
    if not (function in _ELEMENTWISE or (isinstance(function, np.ufunc) and function.signature is None)):
        decline(UNKNOWN_LENGTH)
    operands = [for_every_element(arg, selection) for arg in args]
    kwargs = {name: for_every_element(value, selection) for name, value in kwargs.items()}
    if function is np.power and type(args[1]) is Selection:
        exponents = args[1].values
        operands[1] = np.where(selection.aligned_mask, exponents, exponents.assignable(0))
    return operands, kwargs


def call(function: NumPyFunction, args: Sequence[Traced], kwargs: dict[str, Traced]) -> Traced:
    """Return the result of a call that has a selection among its arguments."""
    selections = [value for value in (*args, *kwargs.values()) if type(value) is Selection]
    if not (selections and args):
        decline(UNKNOWN_LENGTH)
    first = selections[0]
    if function in _REDUCTIONS and args[0] is first and len(args) <= 2 and kwargs.keys() <= {"axis", "ddof"}:
        return _reduce(function, *args, **kwargs)

    tracer, flow = first.tracer, first.tracer.trace.flow
    operands, kwargs = _arguments_for_every_element(function, args, kwargs, first)
    first_new_node = len(flow.nodes)
    result = tracer.call(function, *operands, **kwargs)
    time = max(selection.time_per_element for selection in selections)
    time += sum(computing_time(CPU, flow, node, 1) for node in range(first_new_node, len(flow.nodes)))
    could_lose = time > _SCAN_TIME and tracer.weighs_costs
    if could_lose and may_be_rare(first.mask, selects_rows=first.trailing_rank > 0):
        decline("it would take long for every element, and the mask may select few")
    if isinstance(result, tuple):
        decline(UNKNOWN_LENGTH)
    return Selection(result, first.mask, result.ndim - first.mask.ndim - first.trailing_rank, time)
