"""The operations that make a new tensor by placing, joining or repeating the elements of others."""

from __future__ import annotations

from collections.abc import Sequence

from ...memory.errors import Unimplemented
from ..graph.axes import checked_axis
from ..graph.joins import Join, Overlay, Pad
from ..graph.views import Key, Repeat, Roll, SliceItem, TileView
from .results import DEFAULT_RESULT, ResultOptions
from .tensor import T
from .views import flip, key_on_axis, reshape, slice_axis, strided_slice


def concat(srcs: Sequence[T], axis: int = 0, *, wanted: ResultOptions = DEFAULT_RESULT) -> T:
    """Join tensors along an axis. All their other extents must be equal."""
    return wanted.add(Join(checked_axis(axis, srcs[0].ndim)), *srcs)


def overlay(src: T, key: Key, patch: T | float) -> T:
    """Return the value of `src` after `src[key] = patch`."""
    return DEFAULT_RESULT.add(Overlay(key), src, patch)


def roll(src: T, shifts: Sequence[int], axes: Sequence[int] | None = None) -> T:
    """Rotate each axis by its shift, as `np.roll` does. Without axes, rotate the flattened tensor."""
    if axes is None:
        if src.ndim == 1:
            return roll(src, shifts, [0] * len(shifts))
        return reshape(roll(reshape(src, (-1,)), shifts), src.shape)
    totals = [0] * src.ndim
    for shift, axis in zip(shifts, axes, strict=True):
        totals[checked_axis(axis, src.ndim)] += shift
    for axis, total in enumerate(totals):
        if total:
            src = DEFAULT_RESULT.add(Roll(axis, total), src)
    return src


def repeat(src: T, count: int, axis: int) -> T:
    """Repeat each element along an axis, so that `[a, b]` becomes `[a, a, b, b]`."""
    return DEFAULT_RESULT.add(Repeat(checked_axis(axis, src.ndim), count), src)


def tile(src: T, counts: Sequence[int]) -> T:
    """Repeat the whole of each of the last axes, so that `[a, b]` becomes `[a, b, a, b]`.

    If there are more counts than axes, new axes come first.
    """
    if len(counts) > src.ndim:
        src = strided_slice(src, (None,) * (len(counts) - src.ndim))
    for axis, count in enumerate(counts, src.ndim - len(counts)):
        if count != 1:
            src = DEFAULT_RESULT.add(TileView(axis, count), src)
    return src


def pad(src: T, widths: Sequence[tuple[int, int]], value: T | float) -> T:
    """Pad with one value. `widths` has a count before and after each axis, and a negative one crops."""
    added = tuple((max(before, 0), max(after, 0)) for before, after in widths)
    padded = DEFAULT_RESULT.add(Pad(added), src, value)
    if all(width >= 0 for pair in widths for width in pair):
        return padded
    kept = (SliceItem(max(-before, 0), after if after < 0 else None) for before, after in widths)
    return strided_slice(padded, tuple(kept))


def extend(src: T, axis: int, before: int, after: int, mode: str) -> T:
    """Pad one axis with the tensor's own elements. With two on each side, `[a, b, c]` becomes:

    edge       a a | a b c | c c
    reflect    c b | a b c | b a
    symmetric  b a | a b c | c b
    wrap       b c | a b c | a b
    """
    if mode == "edge":
        first, last = (strided_slice(src, (*key_on_axis(axis, end), None)) for end in (0, -1))
        return concat([repeat(first, before, axis), src, repeat(last, after, axis)], axis)
    extent = src.shape[axis]
    if mode not in ("reflect", "symmetric", "wrap") or not extent:
        raise Unimplemented(f"padding is not traced in the mode {mode!r}, nor on an empty axis")
    # The other modes are periodic. For [a, b, c], the periods are abcb (reflect), abccba and abc (wrap).
    period = src
    if mode != "wrap":
        backwards = flip(src, [axis])
        if mode == "reflect":
            backwards = slice_axis(backwards, axis, SliceItem(1, -1))
        period = concat([src, backwards], axis)
    length = period.shape[axis]
    # The three extra periods cover the tensor itself, and a partial period at each end.
    repeated = DEFAULT_RESULT.add(TileView(axis, (before + after) // length + 3), period)
    start = -before % length
    return slice_axis(repeated, axis, SliceItem(start, start + before + extent + after))
