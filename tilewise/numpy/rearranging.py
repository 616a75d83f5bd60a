"""NumPy's functions that only move elements about, under either set of rules."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..memory.dtypes import data_type
from ..memory.errors import InvalidArguments, Unimplemented
from ..memory.tags import row_major
from ..primitives import ops
from ..primitives.graph.axes import broadcast, checked_axes, checked_axis
from .arraylike import arrays, indices, leader

_ALL = slice(None)


def along(a: Any, axis: int, item: Any) -> Any:
    """The view that an integer or a slice gives on one axis."""
    return a[(*[_ALL] * checked_axis(axis, a.ndim), item, ...)]


def _axes(axis: Any, rank: int) -> list[int]:
    checked_axes(indices(axis), rank)
    return [each % rank for each in indices(axis)]


def _transpose(a: Any, axes: Any = None) -> Any:
    return ops.transpose(a, range(a.ndim)[::-1] if axes is None else _axes(axes, a.ndim))


def _swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    return ops.swap_axes(a, axis1, axis2)


def _moveaxis(a: Any, source: Any, destination: Any) -> Any:
    moved = dict(zip(_axes(destination, a.ndim), _axes(source, a.ndim), strict=True))
    others = (dim for dim in range(a.ndim) if dim not in moved.values())
    return _transpose(a, [moved[dim] if dim in moved else next(others) for dim in range(a.ndim)])


def _rollaxis(a: Any, axis: int, start: int = 0) -> Any:
    axis, start = checked_axis(axis, a.ndim), start + a.ndim * (start < 0)
    return _moveaxis(a, axis, start - (axis < start))


def _reshape(a: Any, shape: Any, order: str = "C") -> Any:
    if order not in ("C", "F"):
        raise Unimplemented(f"the order {order!r} depends on strides, and is not traced; pass 'C' or 'F'")
    return ops.reshape(a, indices(shape)) if order == "C" else _reshape(a.T, indices(shape)[::-1]).T


def _expand_dims(a: Any, axis: Any) -> Any:
    rank = a.ndim + len(indices(axis))
    return a[(*(None if dim in _axes(axis, rank) else _ALL for dim in range(rank)), ...)]


def _squeeze(a: Any, axis: Any = None) -> Any:
    axes = [dim for dim, extent in enumerate(a.shape) if extent == 1] if axis is None else _axes(axis, a.ndim)
    for dim in sorted(axes, reverse=True):
        a = ops.reshape(a, (), before=dim, after=a.ndim - dim - 1)
    return a


def _at_least(*keys: Any) -> Callable[..., Any]:
    """Each key raises the rank that is its place."""

    def rule(*values: Any) -> Any:
        found = [a[keys[a.ndim]] if a.ndim < len(keys) else a for a in arrays(*values)]
        return found[0] if len(found) == 1 else tuple(found)

    return rule


_RAISED = {
    np.atleast_1d: _at_least(None),
    np.atleast_2d: _at_least((None, None), None),
    np.atleast_3d: _at_least((None, None, None), (None, _ALL, None), (..., None)),
}


def _flip(m: Any, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else _axes(axis, m.ndim)
    return ops.flip(m, axes) if m.ndim else m[()]


def _rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    (first, second), turns = _axes(axes, m.ndim), operator.index(k) % 4
    flipped = _flip(m, [(), second, (first, second), first][turns])
    return _swapaxes(flipped, first, second) if turns % 2 else flipped


def _broadcast_to(array: Any, shape: Any, subok: bool = False) -> Any:
    return ops.broadcast_to(array, indices(shape))


def _broadcast_arrays(*values: Any) -> tuple[Any, ...]:
    given = arrays(*values)
    shape = broadcast([a.shape for a in given])
    return tuple(a if a.shape == shape else _broadcast_to(a, shape) for a in given)


def _meshgrid(
    *vectors: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> tuple[Any, ...]:
    places = list(range(len(vectors)))
    if indexing not in ("xy", "ij"):
        raise InvalidArguments(f"indexing is 'xy' or 'ij', not {indexing!r}")
    if indexing == "xy":
        places[:2] = places[:2][::-1]
    shapes = ([-1 if dim == place else 1 for dim in range(len(places))] for place in places)
    spread = tuple(map(_reshape, arrays(*vectors), shapes))
    return tuple(a.copy() if copy else a for a in (spread if sparse else _broadcast_arrays(*spread)))


def _windows(x: Any, window_shape: Any, axis: Any = None) -> Any:
    axes = range(x.ndim) if axis is None else [checked_axis(each, x.ndim) for each in indices(axis)]
    for dim, count in zip(axes, indices(window_shape), strict=True):
        x = ops.sliding_windows(x, dim, count)
    return x


def _stack(values: Any, axis: int = 0, **options: Any) -> Any:
    return np.concatenate([_expand_dims(a, axis) for a in arrays(*values)], axis, **options)


def _stacking(raising: Any, axis: int) -> Callable[..., Any]:
    def rule(tup: Any, *, dtype: Any = None) -> Any:
        parts = list(map(_RAISED[raising], arrays(*tup)))
        return np.concatenate(parts, min(axis, parts[0].ndim - 1), dtype=dtype)

    return rule


def _column_stack(tup: Any) -> Any:
    return np.concatenate([a if a.ndim > 1 else _reshape(a, (-1, 1)) for a in arrays(*tup)], 1)


def _append(arr: Any, values: Any, axis: Any = None) -> Any:
    return np.concatenate(arrays(arr, values), axis)


def _array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    ends: Sequence[int] = indices(indices_or_sections)
    if not np.ndim(indices_or_sections):
        if ends[0] < 1:
            raise InvalidArguments(f"an array cannot be split into {ends[0]} sections")
        each, extra = divmod(ary.shape[checked_axis(axis, ary.ndim)], ends[0])
        ends = [n * each + min(n, extra) for n in range(1, ends[0])]
    return [along(ary, axis, slice(*pair)) for pair in itertools.pairwise([None, *ends, None])]


def _split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    parts = _array_split(ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and parts[0].shape != parts[-1].shape:
        raise InvalidArguments(f"axis {axis} of {ary.shape} does not split into {len(parts)} equal sections")
    return parts


def _splitting(axis: int, least: int) -> Callable[..., Any]:
    return lambda ary, indices_or_sections: _split(
        ary, indices_or_sections, max(min(axis, ary.ndim - 1), least)
    )


def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return ops.roll(a, indices(shift)).copy("K")
    shifts, axes = np.broadcast_arrays(indices(shift), indices(axis))
    return ops.roll(a, shifts.tolist(), axes.tolist()).copy("K")


def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    if len(counts := indices(repeats)) != 1:
        raise Unimplemented("np.repeat is traced with one count; index with np.repeat(np.arange(n), counts)")
    a = _reshape(a, -1) if axis is None or not a.ndim else a
    return ops.repeat(a, counts[0], axis or 0)


def _tile(A: Any, reps: Any) -> Any:
    return ops.tile(A, indices(reps)).copy("K")


def _pairs(values: Any, rank: int) -> list[Sequence[Any]]:
    """A (before, after) for each axis, from whatever broadcasts to that."""

    def spread(items: Any, count: int) -> list[Any]:
        found = list(items) if depth(items) else [items]
        if len(found) not in (1, count):
            raise InvalidArguments(f"{values!r} does not give a pair for each of {rank} axes")
        return found * (count // len(found))

    def depth(items: Any) -> int:
        return 1 + depth(items[0]) if isinstance(items, list | tuple) else getattr(items, "ndim", 0)

    return [spread(pair, 2) for pair in spread(values if depth(values) > 1 else [values], rank)]


def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    widths = list(map(indices, _pairs(pad_width, array.ndim)))
    if any(width < 0 for pair in widths for width in pair):
        raise InvalidArguments(f"the widths {widths} must not be negative")
    for dim, ((low, high), values) in enumerate(
        zip(widths, _pairs(constant_values, array.ndim), strict=True)
    ):
        if mode != "constant":
            array = ops.extend(array, dim, low, high, mode) if low or high else array
            continue
        sides = (
            [((low, high), values[0])]
            if values[0] is values[1]
            else zip(((low, 0), (0, high)), values, strict=True)
        )
        for pair, value in sides:
            own = tuple(pair if each == dim else (0, 0) for each in range(array.ndim))
            array = ops.pad(array, own, array.assignable(value)) if any(pair) else array
    return array.copy("K")


def _copy(a: Any, order: str = "K", subok: bool = False) -> Any:
    tag = row_major(a.ndim).tag
    return ops.copy(a, wanted=ops.ResultOptions(layout={"C": tag, "F": tag[::-1]}.get(order)))


def _full_like(
    a: Any, fill_value: Any, dtype: Any = None, order: str = "K", subok: bool = True, shape: Any = None
) -> Any:
    a, _ = arrays(a, leader(a, fill_value))
    if shape is not None:
        return _broadcast_to(a.as_array(fill_value).astype(dtype or a.dtype), shape).copy()
    a = _copy(a if dtype is None else a.astype(dtype), order)
    return ops.overlay(a, (), a.assignable(fill_value))


def _filled(value: int) -> Callable[..., Any]:
    return lambda a, dtype=None, order="K", subok=True, shape=None: _full_like(
        a, value, dtype, order, True, shape
    )


def arange(like: Any, start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    """As NumPy computes it: the start, plus a count of the difference between the first two values."""
    start, stop = (0, start) if stop is None else (start, stop)
    step = 1 if step is None else step
    first, second = np.array(
        [start, start + step], dtype or np.result_type(np.intp, *map(np.asarray, (start, stop, step)))
    )
    counts = ops.iota(like, max(math.ceil((stop - start) / step), 0))
    if first.dtype.kind in "iu":
        return (
            counts if (first, second) == (0, 1) else counts * (int(second) - int(first)) + int(first)
        ).astype(first.dtype)
    return counts.astype(first.dtype) * (second - first) + first


def _view(a: Any, dtype: Any) -> Any:
    """Little-endian, as every machine is that an engine runs on. Half bytes come two to a byte, low first."""
    old, new = a.info.dtype, data_type(dtype).canonical
    if not (a.ndim or old.bits == new.bits):
        raise InvalidArguments(f"a {old} value of rank 0 cannot be viewed as {new}")

    def as_bits_of(x: Any, own: str, other: str) -> Any:
        return ops.reinterpret(ops.convert(x, data_type(own)), data_type(other))

    if old.bits == new.bits:
        return as_bits_of(a, old, new)
    words, part = as_bits_of(a, old, f"u{old.bits}"), np.dtype(f"u{new.width}")
    if old.bits > new.bits:
        shifts = range(0, old.bits, new.bits)
        parts = [(words >> shift & (1 << new.bits) - 1).astype(part) for shift in shifts]
        found = ops.reshape(_stack(parts, -1), (-1,), before=a.ndim - 1)
    else:
        groups = ops.reshape(words, (-1, new.bits // old.bits), before=a.ndim - 1)
        parts = [groups[..., n].astype(part) for n in range(new.bits // old.bits)]
        found = sum((part << n * old.bits for n, part in enumerate(parts) if n), parts[0])
    return ops.alias(as_bits_of(found, f"u{new.bits}", new), a)


# What NumPy gives as views, which see later writes to what they are views of.
VIEWS: dict[Any, Callable[..., Any]] = {
    **_RAISED,
    np.transpose: _transpose,
    np.matrix_transpose: lambda x: x.mT,
    np.swapaxes: _swapaxes,
    np.moveaxis: _moveaxis,
    np.rollaxis: _rollaxis,
    np.reshape: _reshape,
    np.ravel: lambda a, order="C": _reshape(a, -1, order),
    np.expand_dims: _expand_dims,
    np.squeeze: _squeeze,
    np.flip: _flip,
    np.flipud: lambda m: _flip(m, 0),
    np.fliplr: lambda m: _flip(m, 1),
    np.rot90: _rot90,
    np.broadcast_to: _broadcast_to,
    np.broadcast_arrays: _broadcast_arrays,
    np.lib.stride_tricks.sliding_window_view: _windows,
    np.array_split: _array_split,
    np.split: _split,
    np.vsplit: _splitting(0, 0),
    np.hsplit: _splitting(1, 0),
    np.dsplit: _splitting(2, 2),
    np.unstack: lambda x, *, axis=0: tuple(_moveaxis(x, axis, 0)),
    np.real: lambda val: val,
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: a.size if axis is None else math.prod(a.shape[n] for n in indices(axis)),
}
COPIES: dict[Any, Callable[..., Any]] = {
    np.stack: _stack,
    np.vstack: _stacking(np.atleast_2d, 0),
    np.hstack: _stacking(np.atleast_1d, 1),
    np.dstack: _stacking(np.atleast_3d, 2),
    np.column_stack: _column_stack,
    np.append: _append,
    np.meshgrid: _meshgrid,
    np.roll: _roll,
    np.repeat: _repeat,
    np.tile: _tile,
    np.pad: _pad,
    np.copy: _copy,
    np.full_like: _full_like,
    np.zeros_like: _filled(0),
    np.empty_like: _filled(0),
    np.ones_like: _filled(1),
    np.ndarray.view: _view,
}
