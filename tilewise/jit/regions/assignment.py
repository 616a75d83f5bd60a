"""Holds the rules of writes to arrays. A write gives a storage a new value, which all its views then read."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import numpy as np

from ...numpy.subscripts import is_mask, parse_key
from ...primitives import ops
from ...primitives.graph import views
from ...primitives.ops.complexes import interleaved_views
from . import scatters, selections, sharing, sizes
from .encodings import GraphArray
from .operands import MaskedWrite
from .prologue import PythonTerm
from .tracer import NodeOperand, Tracer
from .values import (
    ARRAY_STAND_INS,
    NumPyFunction,
    RegionRule,
    Selection,
    Storage,
    Traced,
    TracedArray,
    decline,
    is_number,
)
from .view_kinds import keeps_every_element, kind_of


def _storage_after_write(target: TracedArray, patch: NodeOperand) -> GraphArray:
    """Return the value that a view's storage has once a patch is written over the whole view.

    The views are undone from the last to the first. So `x[1:].T[0] = v` gives
    `overlay(x, [1:], overlay(x[1:].T, [0], v).T)`.
    """
    *bases, view = target.values_along_chain  # `bases[n]` is the operand of the nth view.
    chain = list(target.view_chain)
    last = chain[-1] if chain else None
    if isinstance(last, views.Slice):
        chain.pop()
        value = ops.overlay(bases[-1], last.key, patch)
    else:
        value = ops.overlay(view, (), patch)
    for n, node in reversed(list(enumerate(chain))):
        value = kind_of(node).write_back(node, target.after_views(n), bases[n], value)
    return value


def _interleaved_after_write(target: TracedArray, source: PythonTerm, patch: NodeOperand) -> NodeOperand:
    """Do as `_storage_after_write` does, for the interleaved parts of a real array of complex numbers."""
    tracer, before = target.tracer, target.storage.interleaved
    storage = Storage(tracer.operands.input_for(source) if before is None else before)
    view = TracedArray(tracer, storage, interleaved_views(target.view_chain))
    return _storage_after_write(view, tracer.as_plain(patch))


def _overwrite(target: TracedArray, value: Traced) -> None:
    """Write a value over all of a view, whether or not that pays."""
    tracer, storage = target.tracer, target.storage
    patch = tracer.node_operand(target.assignable(value))
    if storage.source:
        tracer.operands.add_write(storage)
    if storage.source and storage.source.value.dtype.kind == "c":
        storage.interleaved = _interleaved_after_write(target, storage.source, patch)
    storage.value = _storage_after_write(target, patch)
    storage.is_written = True
    storage.allocation = storage.producer = None
    covers_storage = all(map(keeps_every_element, target.view_chain))
    storage.is_partly_written = storage.source is not None and not covers_storage


def _check_scalar_converts(target: TracedArray, value: Traced) -> None:
    """Decline to assign a computed scalar that NumPy would not simply cast."""
    if type(value) is not TracedArray or not value.is_scalar:
        return
    if target.dtype.kind in "iu" and not np.can_cast(value.dtype, target.dtype):
        decline("NumPy checks that a scalar fits an integer element")
    if value.dtype != target.dtype and {value.dtype.kind, target.dtype.kind} & {"m", "M"}:
        decline("NumPy converts a scalar to or from a time in a way of its own")


def _write(target: TracedArray, value: Traced) -> None:
    """Write a value over all of a view, or decline if NumPy might raise or would be quicker."""
    tracer = target.tracer
    if (
        type(value) is TracedArray
        and value.storage is target.storage
        and value.view_chain == target.view_chain
    ):
        return  # as at the end of `x[1:] += y`
    _check_scalar_converts(target, value)
    if not (tracer.is_on_gpu or tracer.is_queued):
        if sizes.is_border(target):
            decline("it writes a thin part of an array")
        if target.is_real and not tracer.is_large([target]):
            decline("it writes a small array")
    _overwrite(target, value)


def _write_through_mask(target: TracedArray, items: Sequence[Traced], value: Traced) -> None:
    """Do `target[key] = value`, where the items of the parsed key include a mask."""
    tracer, storage = target.tracer, target.storage
    view, selection = selections.select(target, items)
    values = view.assignable(selections.for_every_element(value, selection))
    if not target.is_real or tracer.is_on_gpu:
        _overwrite(view, np.where(selection.aligned_mask, values, view))
    elif type(value) is Selection:
        tracer.operands.add_write(storage)
        tracer.operands.masked_writes.append(MaskedWrite(view, values.value, selection.aligned_mask.symbol))
        storage.has_masked_write = True
    else:
        decline("it fills through a mask")


def _setitem(target: TracedArray, key: Traced, value: Traced) -> None:
    sharing.check_writable(target)
    if sharing.is_basic_key(key):
        view = sharing.basic_view(target, key)
        is_element = len(sharing.key_items(key)) == target.ndim and not view.ndim
        if is_element and np.ndim(value):
            decline("it assigns an array to an element")
        _write(view, value)
        return
    items = parse_key(target, key)
    if any(map(is_mask, items)):
        _write_through_mask(target, items, value)
    else:
        _check_scalar_converts(target, value)
        scatters.assign(
            target, tuple(slice(*x) if isinstance(x, views.SliceItem) else x for x in items), value
        )


def _write_out(out: Traced, value: Traced, casting: Traced, where: Traced) -> None:
    """Write a result as `out=` does."""
    if type(out) not in ARRAY_STAND_INS or not np.can_cast(value.dtype, out.dtype, casting):
        decline("the result cannot be cast to the type of out=")
    if value.ndim > out.ndim:
        decline("the result has more dimensions than out=")
    if type(out) is Selection:  # as in the middle of `x[mask] += 1`
        if where is not True or type(value) is not Selection:
            decline("it writes a selection in a way that has no rule")
        out.values = selections.for_every_element(value, out).astype(out.dtype)
        out.time_per_element = value.time_per_element
        return
    sharing.check_writable(out)
    if where is not True:
        where = out.as_array(where)
        is_in_host_memory = out.storage.source and not out.tracer.is_on_gpu  # See `MaskedWrite`.
        if is_in_host_memory or where.dtype != bool or where.ndim > out.ndim:
            decline("it writes through where=")
        value = np.where(where, value.astype(out.dtype), out)
    _write(out, value)


def call_with_out(
    tracer: Tracer, out: Traced, function: NumPyFunction, args: Sequence[Traced], kwargs: dict[str, Traced]
) -> Traced:
    """Make an elementwise call that has `out=`, and return `out`."""
    if type(out) is tuple:
        (out,) = out
    is_ufunc_with_one_output = getattr(function, "nout", 0) == 1 and not getattr(function, "signature", None)
    if not (is_ufunc_with_one_output or function is np.clip):
        decline("out= has a rule only for elementwise functions")
    if type(out) is TracedArray and not (tracer.is_queued or tracer.is_large([out])):
        decline("it writes a small array")
    where = kwargs.pop("where", True)
    result = tracer.call(function, *args, **kwargs)
    if type(result) is not Selection:
        result = tracer.as_array(result)
    _write_out(out, result, kwargs.get("casting", "same_kind"), where)
    return out


def _copy_to(dst: TracedArray, src: Traced, casting: str = "same_kind", where: Traced = True) -> None:
    sharing.check_writable(dst)
    _write_out(dst, dst.as_array(src, np.result_type(dst, src) if is_number(src) else None), casting, where)


WRITES: dict[NumPyFunction, RegionRule] = {operator.setitem: _setitem, np.copyto: _copy_to, **scatters.WRITES}
