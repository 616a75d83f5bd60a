"""Holds the rules of writes by index: `x[indices] = v`, `np.add.at` and their kin.

The graph tests every index before it writes anything. If one is out of range, NumPy then runs the steps, and
so it writes and raises just what it would have.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...numpy.at import indexed_view
from ...numpy.creation import arange
from ...primitives import ops
from ...primitives.graph import views
from ...primitives.graph.axes import checked_axis
from ...primitives.ops.complexes import interleaved_views
from . import layouts, sharing, sizes
from .cupy import RealArray
from .encodings import EncodedValue, from_plain
from .tracer import NodeOperand
from .values import NumPyFunction, RegionRule, Storage, Traced, TracedArray, decline, is_number
from .view_kinds import keeps_every_element

Indices = Mapping[int, Traced]  # an array or an integer for each axis that is indexed

# A kernel that combines terms keeps a table with an entry for each position that could be indexed. To beat
# NumPy's `at`, it needs at least so many indices for each entry.
_ELEMENT_DENSITY = 1 / 2
_ROW_DENSITY = 1 / 32
_AT_NAMES: dict[np.ufunc, str] = {np.add: "sum", np.subtract: "sum", np.minimum: "min", np.maximum: "max"}


def _allocate_in_prologue(target: TracedArray) -> None:
    """Make an untouched `np.zeros` real, so that the kernels write only the elements that are indexed."""
    tracer, storage = target.tracer, target.storage
    if storage.allocation and not storage.source:
        function, args = storage.allocation
        storage.source = tracer.prologue.derive_fresh(function, *map(tracer.term_argument, args))
        storage.value = storage.allocation = None


def _plain_target(target: TracedArray) -> TracedArray:
    """Return the same view of the storage's value as it lies in memory, where it has a real type."""
    tracer, storage = target.tracer, target.storage
    value = tracer.read(storage)
    if not (isinstance(value, EncodedValue) and value.dtype.kind == "c"):
        return TracedArray(tracer, Storage(tracer.as_plain(value)), target.view_chain)
    plain = storage.interleaved
    if plain is None:
        plain = tracer.operands.input_for(storage.source) if storage.source else tracer.as_plain(value)
    return TracedArray(tracer, Storage(plain), interleaved_views(target.view_chain))


def scatter(
    name: str,
    target: TracedArray,
    indices: Indices,
    place: int,
    src: NodeOperand,
    *,
    is_counting: bool = False,
) -> None:
    """Write a value of the graph into a view. The arguments are those of `ops.scatter_into`.

    If it `is_counting`, the target has no views and the caller has seen to it that the indices fit.
    """
    tracer, storage = target.tracer, target.storage
    index_values = {axis: tracer.trace.value_of(tracer.node_operand(x)) for axis, x in indices.items()}
    terms = tracer.trace.value_of(tracer.as_plain(src))
    _allocate_in_prologue(target)
    if storage.source:
        tracer.operands.add_write(storage, by_index=True)
    plain = _plain_target(target)
    tensors: list[Any] = plain.values_along_chain[::-1]
    if is_counting:
        written = ops.scatter_into(name, tensors[0], index_values, place, terms, from_end=False, checks=False)
    else:
        if plain.view_chain:  # The indices into the storage are computed from the extents of its views.
            _ = target.after_views(0).shape
        written = ops.scatter_through(name, tensors, plain.view_chain[::-1], index_values, place, terms)
    before = storage.value
    storage.value = from_plain(written, before.dtype) if isinstance(before, EncodedValue) else written
    if storage.source and storage.source.value.dtype.kind == "c":
        storage.interleaved = written
    storage.is_written = storage.is_scattered = True
    storage.producer = None


def _index_arrays(indices: Indices) -> list[TracedArray]:
    return [index for index in indices.values() if type(index) is TracedArray and index.ndim]


def _check_has_many_updates(target: TracedArray, indices: Indices, value: Traced) -> None:
    arrays = _index_arrays(indices)
    if not arrays:
        decline("an index is a value that a kernel computes")
    if not (target.tracer.is_large(arrays) or target.tracer.is_large([value])):
        decline("it writes few elements")


def _as_library_reads(target: TracedArray, indices: Indices) -> Indices:
    """Return the indices as the array's library takes them. CuPy wraps one that is out of range."""
    if not target.tracer.is_on_gpu:
        return indices
    arrays = _index_arrays(indices)
    if 0 in target.shape or len(arrays) < len(indices) or any(x.dtype.kind not in "iu" for x in arrays):
        decline("CuPy has rules of its own for these indices")
    return {axis: index.astype(np.int64) % target.shape[axis] for axis, index in indices.items()}


def _has_rising_strides(array: RealArray) -> bool:
    return all(stride > 0 or extent == 1 for extent, stride in zip(array.shape, array.strides, strict=True))


def _lies_in_index_order(array: TracedArray) -> bool:
    """Return whether an array's addresses rise with its indices, taken in row-major order."""
    if not layouts.is_row_major(array.layout):
        return False
    if array.storage.source:
        return array.tracer.prologue.guard(_has_rising_strides, array.term)
    keys = (node.key for node in array.view_chain if isinstance(node, views.Slice))
    return all(item.step > 0 for key in keys for item in key if isinstance(item, views.SliceItem))


def _check_order(indices: Indices, value: Traced) -> None:
    """Decline unless NumPy writes in row-major order, which decides the last of some equal indices.

    It does so for a single vector of indices. Otherwise it walks the indices and the values in memory order.
    """
    first, *others = arrays = _index_arrays(indices)
    if first.ndim == 1 and not others:
        return
    if type(value) is TracedArray and value.ndim > 1:
        arrays.append(value)
    if not all(map(_lies_in_index_order, arrays)):
        decline("NumPy may write equal indices in another order")


def _assign(view: TracedArray, indices: Indices, place: int, value: Traced) -> None:
    _check_has_many_updates(view, indices, value)
    has_partial_rows = len(indices) < view.ndim and not all(map(keeps_every_element, view.view_chain))
    if has_partial_rows and view.tracer.weighs_costs:
        decline("NumPy copies a part of each row at once, and a kernel would index each element")
    src = view.tracer.node_operand(view.assignable(value))
    scatter("set", view, _as_library_reads(view, indices), place, src)


def assign(target: TracedArray, key: Traced, value: Traced) -> None:
    """Do `target[key] = value`, for a key that has arrays of indices."""
    view, indices, place = indexed_view(target, target, key)
    value = value if is_number(value) else target.as_array(value, target.dtype)
    if _index_arrays(indices):
        _check_order(indices, value)
    _assign(view, indices, place, value)


def _put(a: TracedArray, ind: Traced, v: Traced) -> None:
    sharing.check_writable(a)
    flat, ind = a if a.ndim == 1 else sharing.flat_view(a), a.as_array(ind)
    if a.tracer.is_on_gpu or not np.can_cast(ind.dtype, np.intp) or ind.dtype == bool:
        decline("np.put has no rule for these indices")
    if not is_number(v):
        v = a.as_array(v, a.dtype)
        if v.ndim != ind.ndim or v.dtype.kind in "cmM":
            decline("np.put may repeat its values")
        ops.require_mask_fits(ind.symbol, v.symbol, 0)
    _assign(flat, {0: ind}, 0, v)


def _put_along_axis(arr: TracedArray, indices: TracedArray, values: Traced, axis: int) -> None:
    if type(arr) is not TracedArray or type(indices) is not TracedArray or axis is None:
        decline("np.put_along_axis has a rule only for arrays and an axis")
    if indices.ndim != arr.ndim or indices.dtype.kind not in "iu":
        decline("the indices do not suit the array")
    axis = checked_axis(operator.index(axis), arr.ndim)
    key = [
        indices if dim == axis else arange(arr, extent)[(..., *[None] * (arr.ndim - dim - 1))]
        for dim, extent in enumerate(arr.shape)
    ]
    arr[tuple(key)] = values


def _terms_of(ufunc: np.ufunc, a: TracedArray, b: TracedArray) -> tuple[str, Traced]:
    """Return the scatter that does `ufunc.at`, and its terms. NumPy casts each step's result to `a`."""
    name, kind = _AT_NAMES[ufunc], a.dtype.kind
    loop_type = np.result_type(a.dtype, b.dtype)
    is_integer_sum = name == "sum" and kind in "iu" and loop_type.kind in "iu"
    if is_integer_sum:
        name, b = "wrapping_sum", b.astype(a.dtype, copy=False)
    elif name == "sum" and kind in "fc" and loop_type.kind == kind and a.dtype != np.float16:
        if kind == "c" or ufunc is np.subtract:  # An integer's negative may wrap.
            b = b.astype(loop_type, copy=False)
        name = "ordered_sum"
    elif name != "sum" and (kind == loop_type.kind == "f" or (kind in "iub" and loop_type == a.dtype)):
        b = b.astype(loop_type, copy=False).astype(a.dtype, copy=False)
    else:
        decline(f"NumPy casts each step from {loop_type} to {a.dtype}")
    return name, np.negative(b) if ufunc is np.subtract else b


def has_density(density: float, count: int, table_size: int) -> bool:
    """Return whether there are at least `density` indices for each element of a table."""
    return count >= density * table_size


def _indexed_size(array: RealArray, axes: tuple[int, ...]) -> int:
    return math.prod(array.shape[axis] for axis in axes)


def _check_density(density: float, view: TracedArray, indices: Indices) -> None:
    prologue = view.tracer.prologue
    _allocate_in_prologue(view)
    if view.storage.source:
        table_size = prologue.derive(_indexed_size, view.term, tuple(indices))
    else:
        table_size = sizes.estimated_size(view)
    if not prologue.guard(has_density, density, sizes.estimated_size(*_index_arrays(indices)), table_size):
        decline("NumPy is quicker where the indices are few beside the array")


def _at(ufunc: np.ufunc, a: TracedArray, key: Traced, b: Traced, /) -> None:
    sharing.check_writable(a)
    tracer, b = a.tracer, a.as_array(b)
    if tracer.is_on_gpu and not (ufunc is np.add and a.dtype == b.dtype and a.dtype.char in "ifd"):
        decline("CuPy has rules of its own for this call")
    view, indices, place = indexed_view(a, a, key)
    _check_has_many_updates(view, indices, b)
    name, terms = _terms_of(ufunc, view, b)
    if name in ("min", "max") and tracer.weighs_costs:  # A sum needs no table.
        _check_density(_ROW_DENSITY if len(indices) < view.ndim else _ELEMENT_DENSITY, view, indices)
    scatter(name, view, _as_library_reads(view, indices), place, terms.value)


WRITES: dict[NumPyFunction, RegionRule] = {
    **{ufunc.at: functools.partial(_at, ufunc) for ufunc in _AT_NAMES},
    np.put: _put,
    np.put_along_axis: _put_along_axis,
}
