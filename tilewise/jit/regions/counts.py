"""Holds the rules of `np.bincount` and `np.histogram`. Both count by a scatter."""

from __future__ import annotations

import operator

import numpy as np

from ...numpy import counting
from ...numpy.arraylike import as_traced_arrays
from ...primitives import ops
from . import scatters, sizes
from .cupy import RealArray
from .values import (
    Number,
    NumPyFunction,
    NumPyType,
    RegionRule,
    Storage,
    Traced,
    TracedArray,
    class_of,
    decline,
)

_MIN_COUNTED = 1 << 16  # values, below which `np.bincount` is done before a kernel's passes have started
_MIN_DENSITY = 32  # values for each bin, from which threads count into copies of their own


def _bin_count(x: RealArray, minlength: int) -> int:
    """Return the length of `np.bincount`. Read as unsigned, a negative value is the greatest."""
    greatest = int(x.view(f"u{x.itemsize}").max())
    if x.dtype.kind == "i" and greatest > np.iinfo(x.dtype).max:
        raise ValueError("a value is negative")
    return max(greatest + 1, minlength)


def _zeros_beside(array: RealArray, dtype: NumPyType, length: int) -> RealArray:
    """Return a vector of zeros in the library of an array, and on its device."""
    return np.zeros_like(array, dtype, shape=length)


def _bincount(x: Traced, /, weights: Traced = None, minlength: Traced = 0) -> TracedArray:
    """Count into a vector that the prologue makes, once it has found the greatest value.

    Values that the region computes are taken to be below any `minlength`, and NumPy runs if one is not.
    """
    x, terms = as_traced_arrays(x, 1 if weights is None else weights)
    tracer, prologue = x.tracer, x.tracer.prologue
    if x.ndim != 1 or not np.can_cast(x.dtype, np.intp) or (weights is not None and terms.ndim != 1):
        decline("np.bincount takes a vector of integers")
    minlength = tracer.call_on_numbers(operator.index, minlength)
    if minlength < 0:
        decline("minlength is negative")
    size = sizes.estimated_size(x)
    if tracer.weighs_costs and prologue.guard(operator.lt, size, _MIN_COUNTED):
        decline("its operands are small")
    values = x.symbol
    if weights is not None:
        ops.require_mask_fits(values, terms.symbol, 0)

    length = tracer.term_argument(minlength)
    if x.is_real:
        tracer.operands.add_early_read(x.storage)
        length = prologue.derive(_bin_count, x.term, length)
    elif tracer.is_on_gpu or not minlength:
        tracer.operands.defer("the length of the result depends on values")
    if tracer.weighs_costs and not prologue.guard(scatters.has_density, _MIN_DENSITY, size, length):
        decline("NumPy is quicker where the values are few beside the bins")

    name, dtype = ("wrapping_sum", np.intp) if weights is None else ("ordered_sum", np.float64)
    allocation = prologue.derive_fresh(_zeros_beside, tracer.shape_sources(x)[0], np.dtype(dtype), length)
    table = tracer.stand_in_for(allocation)
    indices = x.astype(np.uint8) if x.dtype == bool else x
    if not x.is_real:
        ops.take(table.symbol, indices.symbol, from_end=False)  # This tests them, though nothing reads it.
    scatters.scatter(name, table, {0: indices}, 0, terms.symbol, is_counting=True)
    return table


def _end_of_range(a: TracedArray, end: Traced) -> Traced:
    """Return an end of a histogram's range, so that a Python number that may change still promotes weakly."""
    if type(end) is Number and class_of(end) in (int, float):
        return TracedArray(a.tracer, Storage(a.tracer.node_operand(end)))
    return end if type(end) in (int, float) else a.as_array(end)


def _histogram(
    a: Traced, bins: Traced = 10, range: Traced = None, density: Traced = None, weights: Traced = None
) -> tuple[TracedArray, TracedArray]:
    if type(a) is not TracedArray or not a.tracer.is_large([a]):
        decline("its operands are small")
    if a.tracer.is_on_gpu:
        decline("CuPy rounds the edges in a way of its own")
    has_edges = type(bins) in (list, tuple) or (type(bins) is TracedArray and bins.ndim > 0)
    bins = a.as_array(bins) if has_edges else a.tracer.pinned(bins)
    if weights is not None and (has_edges or a.as_array(weights).dtype.char not in "fd"):
        decline("NumPy sums these weights in a way of its own")
    if range is not None:
        range = [_end_of_range(a, end) for end in range]
    arrays = [x for x in (a, bins, *(range or ())) if type(x) is TracedArray]
    if any(not x.symbol.info.is_scalar and x.dtype.char in "?e" for x in arrays):
        decline("NumPy has a way of its own for bools and halves")
    counts, edges = counting.COUNTS[np.histogram](a, bins, range, bool(density), weights)
    return counts.detached(), bins if has_edges else edges.detached()  # NumPy returns the very edges it got.


FUNCTIONS: dict[NumPyFunction, RegionRule] = {np.bincount: _bincount, np.histogram: _histogram}
