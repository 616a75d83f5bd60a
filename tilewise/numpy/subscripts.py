"""The rules for `a[key]` and NumPy's other lookups. `fuse` and `jit` share them.

A key is a tuple of **items**. In `a[1:, rows, 0]` those are a slice, an index array and an integer. An index
array of bools is a **mask**.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..memory.dtypes import BOOL
from ..memory.errors import InvalidArguments, OutOfRange, Unimplemented
from ..primitives import ops
from ..primitives.graph.axes import checked_axis
from ..primitives.graph.views import SliceItem
from ..primitives.ops.gradients import with_gradient
from ..primitives.planning.boxes import MAX_WAYS
from .arraylike import OUTSIDE, ArrayLike, NumPyFunction, Operand, Rule, Traced, as_traced_arrays

KeyItem = Any  # an integer, a `SliceItem`, None, `...` or a traced array


def _parse_slice(item: slice) -> SliceItem:
    start, stop, step = (None if n is None else operator.index(n) for n in (item.start, item.stop, item.step))
    if step == 0:
        raise InvalidArguments("a slice's step cannot be zero")
    return SliceItem(start, stop, step or 1)


def _parse_item(a: Traced, item: object) -> KeyItem:
    if item is None or item is ...:
        return item
    if isinstance(item, slice):
        return _parse_slice(item)
    if not isinstance(item, ArrayLike | bool) and isinstance(item, int | np.integer):
        return operator.index(item)
    if isinstance(item, str | float):
        raise OutOfRange(f"{item!r} is not an index")
    is_empty_list = isinstance(item, list | tuple) and not item  # NumPy would otherwise make it of floats.
    return a.as_array(item, np.intp if is_empty_list else None)


def is_mask(item: KeyItem) -> bool:
    return isinstance(item, ArrayLike) and item.info.dtype is BOOL


def parse_key(a: Traced, key: object) -> list[KeyItem]:
    """Return the items of the key in `a[key]`. Each list or array among them becomes a traced array."""
    items = [_parse_item(a, item) for item in (key if isinstance(key, tuple) else [key])]
    if sum(item is ... for item in items) > 1:
        raise OutOfRange("an index can have only one ellipsis")
    return items


def _explicit_axes(item: KeyItem) -> int:
    """Return how many axes an item indexes, not counting those that `...` stands for."""
    if is_mask(item):
        return item.ndim
    return 0 if item is None or item is ... else 1


def axes_per_item(items: Sequence[KeyItem], rank: int) -> list[int]:
    """Return how many axes of an array of this rank each item indexes.

    >>> axes_per_item([0, None, ..., SliceItem()], 5)
    [1, 0, 3, 1]
    """
    counts = [_explicit_axes(item) for item in items]
    if sum(counts) > rank:
        raise OutOfRange(f"there are {sum(counts)} indices for a value of rank {rank}")
    return [rank - sum(counts) if item is ... else count for item, count in zip(items, counts, strict=True)]


def pick_channels(a: Traced, key: object) -> Traced | None:
    """Return `a[key]` if the key is slices and then a short list of integers, or else None.

    Such a key needs no lookup: `image[..., [2, 1, 0]]` is a concat of three views.
    """
    *slices, last = key if isinstance(key, tuple) and key else [key]
    if not (type(last) is list and 0 < len(last) <= MAX_WAYS and all(type(n) is int for n in last)):
        return None
    if not slices or not all(item is ... or isinstance(item, slice) for item in slices):
        return None
    views = [ops.strided_slice(a, tuple(parse_key(a, (*slices, n, None)))) for n in last]
    return ops.concat(views, -1 if ... in slices else len(slices))


def subscript(a: Traced, key: object) -> Traced:
    """Return `a[key]`, for any key that has no mask."""
    joined = pick_channels(a, key)
    if joined is not None:
        return joined
    items = parse_key(a, key)
    if not any(isinstance(item, ArrayLike) for item in items):
        return ops.strided_slice(a, tuple(items))
    if any(map(is_mask, items)):
        raise Unimplemented("a mask gives a shape that depends on values; write np.where(mask, a, b)")
    return _gather_then_slice(a, items)


def _gather_then_slice(a: Traced, items: Sequence[KeyItem]) -> Traced:
    """Apply a key's index arrays, and then its other items as a view, so that `a` is never copied.

    With `a` of shape (4, 5, 6) and `i` of shape (7,), `a[1:, i, 0]` gathers (4, 7, 6), and takes `[1:, :, 0]`
    of that. In `a[0, 1:, i]` a slice comes between the integer and `i`, so NumPy puts the axis of `i` first:
    that gathers (7, 4, 5), and takes `[:, 0, 1:]`.
    """
    array_places = [place for place, item in enumerate(items) if isinstance(item, ArrayLike)]
    axis_counts = axes_per_item(items, a.ndim)
    index_by_axis = {sum(axis_counts[:place]): items[place] for place in array_places}
    other_items = [item for place, item in enumerate(items) if place not in array_places]
    advanced = [place for place, item in enumerate(items) if place in array_places or type(item) is int]
    are_adjacent = advanced[-1] - advanced[0] < len(advanced)

    gathered = ops.gather(a, index_by_axis, min(index_by_axis) if are_adjacent else 0)
    index_rank = gathered.ndim - a.ndim + len(index_by_axis)
    whole_axes = [SliceItem()] * index_rank
    place = array_places[0] if are_adjacent else 0
    return ops.strided_slice(gathered, (*other_items[:place], *whole_axes, *other_items[place:]))


def _take(
    a: Operand, indices: Operand, axis: int | None = None, out: object = None, mode: str = "raise"
) -> Traced:
    if out is not None or mode not in ("raise", "wrap", "clip"):
        raise Unimplemented("np.take is traced without out=, in the modes 'raise', 'wrap' and 'clip'")
    a, indices = as_traced_arrays(a, indices)
    if axis is None or not a.ndim:
        a = a.reshape(-1)
    axis = checked_axis(axis or 0, a.ndim)
    if mode == "wrap":
        indices = indices.astype(np.int64) % a.shape[axis]
    return ops.take(a, indices, axis, clips=mode == "clip")


def _take_along_axis(arr: Operand, indices: Operand, axis: int | None = -1) -> Traced:
    arr, indices = as_traced_arrays(arr, indices)
    if axis is None:
        arr = arr.reshape(-1)
    axis = checked_axis(axis or 0, arr.ndim)
    if indices.ndim != arr.ndim:
        raise InvalidArguments(f"the indices have rank {indices.ndim}, and the array has {arr.ndim}")
    return ops.take_along_axis(arr, indices, axis, arr.shape)


def _searchsorted(a: Operand, v: Operand, side: str = "left", sorter: object = None) -> Traced:
    if sorter is not None or side not in ("left", "right"):
        raise Unimplemented(f"np.searchsorted is traced without a sorter, to the left or right; {OUTSIDE}")
    a, v = as_traced_arrays(a, v)
    return ops.search_sorted(a, v, after_equals=side == "right")


def _digitize(x: Operand, bins: Operand, right: bool = False) -> Traced:
    """Search the bins in rising order. Which way they run is known only when the kernel runs."""
    x, bins = as_traced_arrays(x, bins)
    is_falling = bins[0] > bins[-1]
    rising = np.where(is_falling, bins[::-1], bins)
    ops.require(x.as_array(rising[1:] >= rising[:-1]), "the bins must rise or fall throughout")
    position = np.searchsorted(rising, x, "left" if right else "right")
    return np.where(is_falling, len(bins) - position, position)


def _interpolation_table(xp: Traced, fp: Traced, left: Operand, right: Operand) -> Traced:
    """Return four vectors, stacked, with an entry for each interval of `xp` and for the outside of each end.

    They are the slope, the start (x0, y0), and the answer if the line gives NaN. It does so outside the ends
    and from an infinite value, where the answer does not depend on x. For `xp = [0, 2]` and `fp = [1, 5]`:

                   x < 0    0 <= x < 2    2 <= x
        slope      NaN      2             NaN
        x0         0        0             2
        y0         1        1             5
        fallback   left     1             right
    """
    slopes = (fp[1:] - fp[:-1]) / (xp[1:] - xp[:-1])
    nan = np.full_like(fp[:1], math.nan)
    # Like NumPy, fall back on the line through the interval's other end, or on the value that both ends have.
    fallbacks = np.where(fp[1:] == fp[:-1], fp[1:], slopes * (xp[:-1] - xp[1:]) + fp[1:])
    before, beyond = fp[:1], fp[-1:]
    if left is not None:
        before = np.full_like(before, left)
    if right is not None:
        beyond = np.full_like(beyond, right)
    vectors = (nan, slopes, nan), (xp[:1], xp), (fp[:1], fp), (before, fallbacks, beyond)
    return np.stack([np.concatenate(pieces) for pieces in vectors])


def _on_line_gradient(
    diff_dst: Traced, dst: Traced, x: Traced, slope: Traced, x0: Traced, y0: Traced, fallback: Traced
) -> dict[str, Traced]:
    """A slope that is not used may be NaN, so it must not be multiplied, even by a gradient of 0."""
    is_on_line = ~np.isnan(slope * (x - x0) + y0)
    of_x = np.where(is_on_line, diff_dst * slope, 0.0)
    uses_y0 = is_on_line | (x == x0)
    return {
        "x": of_x,
        "slope": np.where(is_on_line, diff_dst * (x - x0), 0.0),
        "x0": -of_x,
        "y0": np.where(uses_y0, diff_dst, 0.0),
        "fallback": np.where(uses_y0, 0.0, diff_dst),
    }


@with_gradient(_on_line_gradient)
def _on_line(x: Traced, slope: Traced, x0: Traced, y0: Traced, fallback: Traced) -> Traced:
    """Return the value at x from the entries of `_interpolation_table` for its interval."""
    line = slope * (x - x0) + y0
    return np.where(x == x0, y0, np.where(line == line, line, fallback))


def interp(x: Operand, xp: Operand, fp: Operand, left: Operand = None, right: Operand = None) -> Traced:
    """Return `np.interp`. Each element takes a search and four lookups in a table, and no division."""
    x, xp, fp = (a if a.is_float else a * 1.0 for a in as_traced_arrays(x, xp, fp))
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise InvalidArguments(f"xp and fp must be vectors of one length, not {xp.shape} and {fp.shape}")
    table = _interpolation_table(xp, fp, left, right)
    interval = _searchsorted(xp, x, "right")
    slope, x0, y0, fallback = (_take(vector, interval, mode="clip") for vector in table)
    result = _on_line(x, slope, x0, y0, fallback)
    return np.where(x == x, result, x if xp.size > 1 else fp[0])  # NaN gives NaN, unless there is one point.


LOOKUPS: dict[NumPyFunction, Rule] = {
    operator.getitem: subscript,
    np.take: _take,
    np.take_along_axis: _take_along_axis,
    np.searchsorted: _searchsorted,
    np.digitize: _digitize,
    np.interp: interp,
}
