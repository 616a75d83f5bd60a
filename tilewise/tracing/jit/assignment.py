"""Writes to traced arrays. Each gives a storage a new value, which every view of it then reads."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from ...memory.errors import InvalidArguments, Unimplemented
from ...primitives.graph import views
from ...primitives.graph.casts import Reinterpret
from ...primitives.graph.joins import Overlay
from ..arraylike import OUTSIDE, ArrayLike
from ..subscripts import is_mask, parsed
from . import selections
from .values import Array, Chain, Selection, real_view


def _assigned(array: Any, steps: Chain, key: Any, value: Any) -> Any:
    copy = array.copy("K")
    real_view(copy, steps)[key] = value
    return copy


def _check(target: Array) -> None:
    storage, tracer = target.storage, target.tracer
    if target.scalar:
        raise TypeError(f"'{target.__class__.__name__}' object does not support item assignment")
    frozen = (
        storage.source
        and isinstance(storage.source.value, np.ndarray)
        and not storage.source.value.flags.writeable
    )
    if frozen or any(isinstance(step, views.Broadcast | views.Windows) for step in target.steps):
        raise InvalidArguments("assignment destination is read-only")
    if storage.unsure and not (all(storage.unsure.values()) and tracer.is_row_major(storage)):
        raise Unimplemented(
            "this array may share memory with another or with a buffer, depending on its strides, so a write "
            "to it is not traced; write to a .copy(), or take the reshape or the view after the last write"
        )


def _overwrite(target: Array, key: views.Key, value: Any) -> None:
    """Put the value into the view, and then each view into what it is a view of."""
    *bases, view = target.symbols
    found = view.made(Overlay(key), view, target.tracer.symbol(target.assignable(value)))
    for node, base in list(zip(target.steps, bases, strict=True))[::-1]:
        if isinstance(node, views.Slice):
            found = base.made(Overlay(node.key), base, found)
        elif isinstance(node, views.Transpose):
            found = found.transpose(np.argsort(node.order))
        elif isinstance(node, views.Reshape):
            found = found.reshape(base.shape)
        else:
            found = base.made(Reinterpret(dtype=base.info.dtype), found)
    target.storage.symbol = found


def assign(target: Array, key: Any, value: Any) -> None:
    _check(target)
    storage, tracer = target.storage, target.tracer
    registers = [tracer.register(each) for each in (target, key, value)]
    known = (
        None
        if None in registers
        else tracer.host.derive(_assigned, storage.known, target.steps, *registers[1:])
    )
    if (
        known
        and storage.source is None
        and not (tracer.is_large([target]) and selections.is_plain(target, key))
    ):
        _, storage.symbol = known.value, None
    else:
        _trace(target, parsed(target, key), value)
    storage.known, storage.version = known, storage.version + 1


def _trace(target: Array, items: list[Any], value: Any) -> None:
    if any(map(is_mask, items)):
        view, chosen = selections.through(target, items)
        merged = np.where(chosen.where, view.assignable(selections.spread(value, chosen)), view)
        _overwrite(view, (), merged)
    elif any(isinstance(item, ArrayLike) for item in items):
        raise Unimplemented(
            f"assigning through an array of indices is a scatter; use a mask or a slice, or {OUTSIDE}"
        )
    elif not (
        type(value) is Array
        and value.storage is target.storage
        and value.steps == (*target.steps, views.Slice(tuple(items)))
    ):
        _overwrite(target, tuple(items), value)  # unless it is the last step of `x[1:] += y`


def into(out: Any, value: Any, casting: Any, where: Any = True) -> Any:
    """What `out=` does."""
    if type(out) not in (Array, Selection):
        raise Unimplemented(
            f"this out= array was made by code that is not traced; make it with np.empty, or {OUTSIDE}"
        )
    if not np.can_cast(value.dtype, out.dtype, casting):
        raise TypeError(
            f"Cannot cast ufunc output from {value.dtype!r} to {out.dtype!r} with casting rule {casting!r}"
        )
    value = value if where is True else np.where(where, value.astype(out.dtype), out)
    if type(out) is Selection:
        out.values = selections.spread(value, out).astype(out.dtype)
    else:
        out[...] = value
    return out


def _copy_to(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    into(
        dst,
        dst.as_array(src, np.result_type(dst, src) if dst.tracer.is_number(src) else None),
        casting,
        where,
    )


def _put_mask(a: Any, mask: Any, values: Any) -> None:
    if np.ndim(values) and np.shape(values) != a.shape:
        raise Unimplemented("np.putmask is traced with one value, or one for each element; use np.where")
    a[...] = np.where(mask, a.assignable(values), a)


WRITES: dict[Any, Any] = {operator.setitem: assign, np.copyto: _copy_to, np.putmask: _put_mask}
