"""Writes to arrays. Each gives a storage a new value, which every view of it then reads."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...numpy.subscripts import is_mask, parsed
from ...primitives import ops
from ...primitives.graph import views
from . import selections, sharing, sizes
from .sources import MaskedWrite
from .tracer import Tracer
from .values import Selection, TracedArray, decline, is_number, takes_all


def _check(target: Any) -> None:
    if type(target) is not TracedArray or target.is_scalar:
        decline("it writes to something that is not an array")
    if any(isinstance(step, views.Broadcast | views.SlidingWindows) for step in target.steps):
        decline("the array is read-only")
    if target.storage.partners:
        decline("it writes to an array that may share memory with another")


def _overwrite(target: TracedArray, value: Any) -> None:
    """Put a value into a view, and then each view into what it is a view of."""
    tracer, storage = target.tracer, target.storage
    patch = tracer.symbol(target.assignable(value))
    if storage.source:
        tracer.sources.add_write(storage)
    *bases, view = target.symbols
    steps = list(zip(target.steps, bases, strict=True))
    if steps and isinstance(last := steps[-1][0], views.Slice):
        _, base = steps.pop()
        found = ops.overlay(base, last.key, patch)
    else:
        found = ops.overlay(view, (), patch)
    for count, (node, base) in reversed(list(enumerate(steps))):
        if isinstance(node, views.Slice):
            found = ops.overlay(base, node.key, found)
        elif isinstance(node, views.Transpose):
            found = found.transpose(np.argsort(node.order))
        elif isinstance(node, views.Reshape):
            found = found.reshape(TracedArray(tracer, storage, target.steps[:count]).shape)
        else:
            found = ops.reinterpret(found, base.info.dtype)
    storage.symbol, storage.is_written, storage.blank, storage.recipe = found, True, (), ()
    storage.is_partly_written = storage.source is not None and not all(map(takes_all, target.steps))


def _write(target: TracedArray, value: Any) -> None:
    tracer = target.tracer
    if type(value) is TracedArray and value.storage is target.storage and value.steps == target.steps:
        return  # as at the end of `x[1:] += y`
    is_scalar = type(value) is TracedArray and value.is_scalar
    if is_scalar and target.dtype.kind in "iu" and not np.can_cast(value.dtype, target.dtype):
        decline("NumPy checks that a scalar fits an integer element")
    if not tracer.is_on_gpu:
        if sizes.is_border(target):
            decline("it writes a thin part of an array")
        if target.is_real and not tracer.is_large([target]):
            decline("it writes a small array")
    _overwrite(target, value)


def _write_selected(target: TracedArray, items: list[Any], value: Any) -> None:
    tracer = target.tracer
    view, chosen = selections.through(target, items)
    values = view.assignable(selections.spread(value, chosen))
    if not target.storage.source or target.storage.is_written or tracer.is_on_gpu:
        _overwrite(view, np.where(chosen.where, values, view))
    elif type(value) is Selection:
        tracer.sources.add_write(target.storage)
        tracer.sources.masked_writes.append(MaskedWrite(view, values.symbol, chosen.where.symbol))
        target.storage.is_closed = True
    else:
        decline("it fills through a mask")


def assign(target: Any, key: Any, value: Any) -> None:
    """Do `target[key] = value`."""
    _check(target)
    if sharing.is_plain(key):
        count, view = len(key) if type(key) is tuple else 1, sharing.view(target, key)
        if count == target.ndim and not view.ndim and np.ndim(value):
            decline("it assigns an array to an element")
        return _write(view, value)
    items = parsed(target, key)
    if not any(map(is_mask, items)):
        decline("it assigns through an array of indices")
    return _write_selected(target, items, value)


def into(out: Any, value: Any, casting: Any = "same_kind", where: Any = True) -> Any:
    """Do what `out=` does."""
    if type(out) not in (TracedArray, Selection) or not np.can_cast(value.dtype, out.dtype, casting):
        decline("the result cannot be cast to the type of out=")
    if value.ndim > out.ndim:
        decline("the result has more dimensions than out=")
    if type(out) is Selection:
        if where is not True or type(value) is not Selection:
            decline("it writes a selection in a way that has no rule")
        out.values, out.work = selections.spread(value, out).astype(out.dtype), value.work
        return out
    _check(out)
    if where is not True:
        where = out.as_array(where)
        if (out.storage.source and not out.tracer.is_on_gpu) or where.dtype != bool or where.ndim > out.ndim:
            decline("it writes through where=")
        value = np.where(where, value.astype(out.dtype), out)
    _write(out, value)
    return out


def call_into(tracer: Tracer, out: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return the result of an elementwise call with `out=`."""
    (out,) = out if type(out) is tuple else (out,)
    if not ((getattr(function, "nout", 0) == 1 and function is not np.matmul) or function is np.clip):
        decline("out= has a rule only for elementwise functions")
    if not tracer.is_large([out]) and type(out) is TracedArray:
        decline("it writes a small array")
    where = kwargs.pop("where", True)
    found = tracer.call(function, *args, **kwargs)
    return into(
        out,
        found if type(found) is Selection else tracer.array(found),
        kwargs.get("casting", "same_kind"),
        where,
    )


def _copy_to(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    _check(dst)
    into(dst, dst.as_array(src, np.result_type(dst, src) if is_number(src) else None), casting, where)


WRITES: dict[Any, Any] = {operator.setitem: assign, np.copyto: _copy_to}
