"""The rules for NumPy's functions that only move elements about. `fuse` and `jit` share them.

A rule avoids reading `shape` where it can, since that ties a trace to the shapes at hand.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..memory.dtypes import DataType, TypeName, data_type
from ..memory.errors import InvalidArguments, Unimplemented
from ..primitives import ops
from ..primitives.graph.axes import broadcast, checked_axes, checked_axis
from .arraylike import (
    ArrayLike,
    Integers,
    NumPyFunction,
    Operand,
    Rule,
    Traced,
    as_integers,
    as_traced_arrays,
)
from .creation import NEW_ARRAYS
from .padding import pad

_ALL = slice(None)


def index_axis(a: ArrayLike, axis: int, item: int | slice) -> Traced:
    """Return the view that an integer or a slice gives on one axis, such as `a[:, :, item, ...]`."""
    earlier_axes = [_ALL] * checked_axis(axis, a.ndim)
    return a[(*earlier_axes, item, ...)]


def _normalised_axes(axis: Integers, rank: int) -> list[int]:
    """Validate one axis or several, and return them in their order, with none negative."""
    checked_axes(as_integers(axis), rank)
    return [dim % rank for dim in as_integers(axis)]


def _transpose(a: ArrayLike, axes: Integers | None = None) -> ArrayLike:
    return ops.transpose(a, range(a.ndim)[::-1] if axes is None else _normalised_axes(axes, a.ndim))


def _swapaxes(a: ArrayLike, axis1: int, axis2: int) -> ArrayLike:
    return ops.swap_axes(a, axis1, axis2)


def _moveaxis(a: ArrayLike, source: Integers, destination: Integers) -> ArrayLike:
    destinations = _normalised_axes(destination, a.ndim)
    sources = _normalised_axes(source, a.ndim)
    source_of = dict(zip(destinations, sources, strict=True))
    unmoved = (dim for dim in range(a.ndim) if dim not in sources)
    return _transpose(a, [source_of[dim] if dim in source_of else next(unmoved) for dim in range(a.ndim)])


def _rollaxis(a: ArrayLike, axis: int, start: int = 0) -> ArrayLike:
    axis = checked_axis(axis, a.ndim)
    start = operator.index(start)
    if start < 0:
        start += a.ndim
    # The axis goes in front of the one at `start`, which moves down if the axis came before it.
    return _moveaxis(a, axis, start - 1 if axis < start else start)


def _reshape(a: ArrayLike, shape: Integers, order: str = "C") -> ArrayLike:
    if order == "C":
        return ops.reshape(a, as_integers(shape))
    if order == "F":
        return _reshape(a.T, as_integers(shape)[::-1]).T
    raise Unimplemented(f"the order {order!r} depends on strides, and is not traced; pass 'C' or 'F'")


def _expand_dims(a: ArrayLike, axis: Integers) -> ArrayLike:
    rank = a.ndim + len(as_integers(axis))
    new_axes = _normalised_axes(axis, rank)
    key = [None if dim in new_axes else _ALL for dim in range(rank)]
    return a[(*key, ...)]


def _squeeze(a: ArrayLike, axis: Integers | None = None) -> ArrayLike:
    if axis is None:
        axes = [dim for dim, extent in enumerate(a.shape) if extent == 1]
    else:
        axes = _normalised_axes(axis, a.ndim)
    for dim in sorted(axes, reverse=True):
        a = ops.reshape(a, (), before=dim, after=a.ndim - dim - 1)
    return a


def _at_least(*keys: object) -> Rule:
    """Return a rule that raises arrays to the rank `len(keys)`. One of rank `n` is indexed with `keys[n]`."""

    def rule(*values: Operand) -> Any:
        raised = [a[keys[a.ndim]] if a.ndim < len(keys) else a for a in as_traced_arrays(*values)]
        return raised[0] if len(raised) == 1 else tuple(raised)

    return rule


_atleast_1d = _at_least(None)
_atleast_2d = _at_least((None, None), None)
_atleast_3d = _at_least((None, None, None), (None, _ALL, None), (..., None))


def _flip(m: ArrayLike, axis: Integers | None = None) -> ArrayLike:
    axes = range(m.ndim) if axis is None else _normalised_axes(axis, m.ndim)
    return ops.flip(m, axes) if m.ndim else m[()]


def _rot90(m: ArrayLike, k: int = 1, axes: Integers = (0, 1)) -> ArrayLike:
    first, second = _normalised_axes(axes, m.ndim)
    turns = operator.index(k) % 4
    flipped_axes = {0: (), 1: (second,), 2: (first, second), 3: (first,)}
    flipped = _flip(m, flipped_axes[turns])
    return _swapaxes(flipped, first, second) if turns % 2 else flipped


def _broadcast_to(array: ArrayLike, shape: Integers, subok: bool = False) -> ArrayLike:
    return ops.broadcast_to(array, as_integers(shape))


def _broadcast_arrays(*values: Operand) -> tuple[ArrayLike, ...]:
    given = as_traced_arrays(*values)
    shape = broadcast([a.shape for a in given])
    return tuple(a if a.shape == shape else _broadcast_to(a, shape) for a in given)


def _meshgrid(
    *vectors: Operand, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> tuple[ArrayLike, ...]:
    if indexing not in ("xy", "ij"):
        raise InvalidArguments(f"indexing is 'xy' or 'ij', not {indexing!r}")
    rank = len(vectors)
    axes = list(range(rank))  # along which each vector lies
    if indexing == "xy" and rank > 1:
        axes[:2] = 1, 0
    grids: Sequence[ArrayLike] = [
        _reshape(vector, [-1 if dim == axis else 1 for dim in range(rank)])
        for vector, axis in zip(as_traced_arrays(*vectors), axes, strict=True)
    ]
    if not sparse:
        grids = _broadcast_arrays(*grids)
    return tuple(grid.copy() if copy else grid for grid in grids)


def _sliding_window_view(x: ArrayLike, window_shape: Integers, axis: Integers | None = None) -> ArrayLike:
    axes = range(x.ndim) if axis is None else [checked_axis(dim, x.ndim) for dim in as_integers(axis)]
    for dim, length in zip(axes, as_integers(window_shape), strict=True):
        x = ops.sliding_windows(x, dim, length)
    return x


def _stack(values: Sequence[Operand], axis: int = 0, **options: Any) -> Traced:
    expanded: list[Traced] = [_expand_dims(a, axis) for a in as_traced_arrays(*values)]
    return np.concatenate(expanded, axis, **options)


def _stack_along(axis: int, raise_rank: Rule) -> Rule:
    """Return the rule for `vstack`, `hstack` or `dstack`. Vectors are joined along their only axis."""

    def rule(tup: Sequence[Operand], *, dtype: Any = None) -> Traced:
        pieces = list(map(raise_rank, as_traced_arrays(*tup)))
        return np.concatenate(pieces, min(axis, pieces[0].ndim - 1), dtype=dtype)

    return rule


def _column_stack(tup: Sequence[Operand]) -> Traced:
    columns: list[Traced] = [a if a.ndim > 1 else _reshape(a, (-1, 1)) for a in as_traced_arrays(*tup)]
    return np.concatenate(columns, 1)


def _append(arr: Operand, values: Operand, axis: int | None = None) -> Traced:
    return np.concatenate(as_traced_arrays(arr, values), axis)


def _array_split(ary: ArrayLike, indices_or_sections: Integers, axis: int = 0) -> list[ArrayLike]:
    cuts: Sequence[int] = as_integers(indices_or_sections)
    if not np.ndim(indices_or_sections):
        (sections,) = cuts
        if sections < 1:
            raise InvalidArguments(f"an array cannot be split into {sections} sections")
        # The first few sections have one element more: 8 in 3 sections is cut at 3 and 6.
        length, longer = divmod(ary.shape[checked_axis(axis, ary.ndim)], sections)
        cuts = [n * length + min(n, longer) for n in range(1, sections)]
    bounds = itertools.pairwise([None, *cuts, None])
    return [index_axis(ary, axis, slice(start, stop)) for start, stop in bounds]


def _split(ary: ArrayLike, indices_or_sections: Integers, axis: int = 0) -> list[ArrayLike]:
    pieces = _array_split(ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and pieces[0].shape != pieces[-1].shape:
        raise InvalidArguments(f"axis {axis} of {ary.shape} does not split into {len(pieces)} equal sections")
    return pieces


def _hsplit(ary: ArrayLike, indices_or_sections: Integers) -> list[ArrayLike]:
    return _split(ary, indices_or_sections, 1 if ary.ndim > 1 else 0)


def _roll(a: ArrayLike, shift: Integers, axis: Integers | None = None) -> ArrayLike:
    if axis is None:
        return ops.roll(a, as_integers(shift)).copy("K")
    shifts, axes = np.broadcast_arrays(as_integers(shift), as_integers(axis))
    return ops.roll(a, shifts.tolist(), axes.tolist()).copy("K")


def _repeat(a: ArrayLike, repeats: Integers, axis: int | None = None) -> ArrayLike:
    counts = as_integers(repeats)
    if len(counts) != 1:
        raise Unimplemented("np.repeat is traced with one count; index with np.repeat(np.arange(n), counts)")
    if axis is None or not a.ndim:
        a = _reshape(a, -1)
    return ops.repeat(a, counts[0], axis or 0)


def _tile(A: ArrayLike, reps: Integers) -> ArrayLike:
    return ops.tile(A, as_integers(reps)).copy("K")


def _size(a: ArrayLike, axis: Integers | None = None) -> int:
    return a.size if axis is None else math.prod(a.shape[dim] for dim in as_integers(axis))


def _unsigned(dtype: DataType) -> DataType:
    return data_type(f"u{dtype.bits}")


def _bit_cast(a: ArrayLike, old: DataType, new: DataType) -> ArrayLike:
    """Narrow a value to the type `old`, and read its bits as `new`, which has as many."""
    return ops.reinterpret(ops.convert(a, old), new)


def _split_words(words: Traced, old: DataType, new: DataType) -> ArrayLike:
    """Split unsigned words into narrower ones, low bits first: `[0x0201]` gives the bytes `[1, 2]`."""
    mask = (1 << new.bits) - 1
    narrow = np.dtype(f"u{new.width}")
    pieces = [((words >> shift) & mask).astype(narrow) for shift in range(0, old.bits, new.bits)]
    return ops.reshape(_stack(pieces, -1), (-1,), before=words.ndim - 1)


def _merge_words(words: ArrayLike, old: DataType, new: DataType) -> ArrayLike:
    """Merge unsigned words into wider ones, low bits first: the bytes `[1, 2]` give `[0x0201]`."""
    count = new.bits // old.bits
    wide = np.dtype(f"u{new.width}")
    groups = ops.reshape(words, (-1, count), before=words.ndim - 1)
    pieces = [groups[..., n].astype(wide) for n in range(count)]
    merged = pieces[0]
    for n in range(1, count):
        merged = merged + (pieces[n] << (n * old.bits))
    return merged


def _view(a: ArrayLike, dtype: TypeName) -> ArrayLike:
    """Read an array's bits as another type. If that has another width, the last axis changes its extent.

    This is little-endian, as is every machine that an engine runs on. Of two half bytes, the low is first.
    """
    old, new = a.info.dtype, data_type(dtype).canonical
    if old.bits == new.bits:
        return _bit_cast(a, old, new)
    if not a.ndim:
        raise InvalidArguments(f"a {old} value of rank 0 cannot be viewed as {new}")
    words = _bit_cast(a, old, _unsigned(old))
    resized = _split_words(words, old, new) if old.bits > new.bits else _merge_words(words, old, new)
    return ops.alias(_bit_cast(resized, _unsigned(new), new), a)


# NumPy gives the results of these as views, which see later writes to the array that they are views of.
VIEWS: dict[NumPyFunction, Rule] = {
    np.atleast_1d: _atleast_1d,
    np.atleast_2d: _atleast_2d,
    np.atleast_3d: _atleast_3d,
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
    np.lib.stride_tricks.sliding_window_view: _sliding_window_view,
    np.array_split: _array_split,
    np.split: _split,
    np.vsplit: lambda ary, indices_or_sections: _split(ary, indices_or_sections, 0),
    np.hsplit: _hsplit,
    np.dsplit: lambda ary, indices_or_sections: _split(ary, indices_or_sections, 2),
    np.unstack: lambda x, *, axis=0: tuple(_moveaxis(x, axis, 0)),
    np.real: lambda val: val,
    # These give no array, but like the views they need none of its elements.
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: _size,
}
# The rules of these read their operands' elements, and give a new value.
COPIES: dict[NumPyFunction, Rule] = {
    np.stack: _stack,
    np.vstack: _stack_along(0, _atleast_2d),
    np.hstack: _stack_along(1, _atleast_1d),
    np.dstack: _stack_along(2, _atleast_3d),
    np.column_stack: _column_stack,
    np.append: _append,
    np.meshgrid: _meshgrid,
    np.roll: _roll,
    np.repeat: _repeat,
    np.tile: _tile,
    np.pad: pad,
    **NEW_ARRAYS,
    np.ndarray.view: _view,
}
