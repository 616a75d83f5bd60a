"""`a[key]` and NumPy's other lookups, under either set of rules."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..memory.dtypes import BOOL
from ..memory.errors import InvalidArguments, OutOfRange, Unimplemented
from ..primitives import ops
from ..primitives.graph.axes import checked_axis
from ..primitives.graph.views import SliceItem
from ..primitives.planning.boxes import MAX_WAYS
from .arraylike import OUTSIDE, ArrayLike, arrays


def _item(a: Any, item: Any) -> Any:
    if item is None or item is ...:
        return item
    if isinstance(item, slice):
        start, stop, step = (
            end if end is None else operator.index(end) for end in (item.start, item.stop, item.step)
        )
        if step == 0:
            raise InvalidArguments("a slice's step cannot be zero")
        return SliceItem(start, stop, step or 1)
    if not isinstance(item, ArrayLike) and isinstance(item, int | np.integer) and not isinstance(item, bool):
        return operator.index(item)
    if isinstance(item, str | float):
        raise OutOfRange(f"{item!r} is not an index")
    return a.as_array(item, np.intp if isinstance(item, list | tuple) and not item else None)


def is_mask(item: Any) -> bool:
    return isinstance(item, ArrayLike) and item.info.dtype is BOOL


def parsed(a: Any, key: Any) -> list[Any]:
    """Integers, `SliceItem`, None, at most one `...`, and traced arrays."""
    items = [_item(a, item) for item in (key if isinstance(key, tuple) else [key])]
    if sum(item is ... for item in items) > 1:
        raise OutOfRange("an index can have only one ellipsis")
    return items


def dimensions(items: Sequence[Any], rank: int) -> list[int]:
    """How many of an array's each item takes."""
    counts = [item.ndim if is_mask(item) else int(item is not None and item is not ...) for item in items]
    if sum(counts) > rank:
        raise OutOfRange(f"there are {sum(counts)} indices for a value of rank {rank}")
    return [rank - sum(counts) if item is ... else count for item, count in zip(items, counts, strict=True)]


def channels(a: Any, key: Any) -> Any:
    """A short list after slices, as views side by side, which need no lookup. None for any other key."""
    *slices, last = key if isinstance(key, tuple) and key else [key]
    if not (type(last) is list and 0 < len(last) <= MAX_WAYS and all(type(n) is int for n in last)):
        return None
    if not slices or not all(item is ... or isinstance(item, slice) for item in slices):
        return None
    ways = [ops.strided_slice(a, tuple(parsed(a, (*slices, n, None)))) for n in last]
    return ops.concat(ways, -1 if ... in slices else len(slices))


def subscript(a: Any, key: Any) -> Any:
    """Index arrays go first, so that the rest is a view of what they give, and the table is never copied."""
    if (joined := channels(a, key)) is not None:
        return joined
    items = parsed(a, key)
    looked = [n for n, item in enumerate(items) if isinstance(item, ArrayLike)]
    if not looked:
        return ops.strided_slice(a, tuple(items))
    if any(map(is_mask, items)):
        raise Unimplemented("a mask gives a shape that depends on values; write np.where(mask, a, b)")
    taken = dimensions(items, a.ndim)
    by_axis = {sum(taken[:n]): items[n] for n in looked}
    rest = [item for n, item in enumerate(items) if n not in looked]
    # NumPy leaves the indices' dimensions in place if no slice comes between them and any integers.
    advanced = [n for n, item in enumerate(items) if n in looked or type(item) is int]
    is_in_place = advanced[-1] - advanced[0] < len(advanced)
    found = ops.gather(a, by_axis, min(by_axis) if is_in_place else 0)
    at, new_axes = looked[0] if is_in_place else 0, found.ndim - a.ndim + len(by_axis)
    return ops.strided_slice(found, (*rest[:at], *[SliceItem()] * new_axes, *rest[at:]))


def _take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Any:
    if out is not None or mode not in ("raise", "wrap", "clip"):
        raise Unimplemented("np.take is traced without out=, in the modes 'raise', 'wrap' and 'clip'")
    a, indices = arrays(a, indices)
    a = a.reshape(-1) if axis is None or not a.ndim else a
    axis = checked_axis(axis or 0, a.ndim)
    if mode == "wrap":
        indices = indices.astype(np.int64) % a.shape[axis]
    return ops.take(a, indices, axis, clips=mode == "clip")


def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    arr, indices = arrays(arr, indices)
    arr = arr.reshape(-1) if axis is None else arr
    axis, rank = checked_axis(axis or 0, arr.ndim), arr.ndim
    if indices.ndim != rank:
        raise InvalidArguments(f"the indices have rank {indices.ndim}, and the array has {rank}")
    return ops.take_along_axis(arr, indices, axis, arr.shape)


def _searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    if sorter is not None or side not in ("left", "right"):
        raise Unimplemented(f"np.searchsorted is traced without a sorter, to the left or right; {OUTSIDE}")
    a, v = arrays(a, v)
    return ops.search_sorted(a, v, after_equals=side == "right")


def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    x, bins = arrays(x, bins)
    falling, side = bins[0] > bins[-1], "left" if right else "right"
    rising = np.where(falling, bins[::-1], bins)
    ops.require(x.as_array(rising[1:] >= rising[:-1]), "the bins must rise or fall throughout")
    found = np.searchsorted(rising, x, side)  # type: ignore[call-overload]
    return np.where(falling, len(bins) - found, found)


def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = (a if a.is_float else a * 1.0 for a in arrays(x, xp, fp))
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise InvalidArguments(f"xp and fp must be vectors of one length, not {xp.shape} and {fp.shape}")
    # A row for each interval, and one beyond each end. Where the line gives NaN, as it does there or from an
    # infinite value, the answer does not depend on x. So an element takes four lookups and no division.
    slopes, nothing = (fp[1:] - fp[:-1]) / (xp[1:] - xp[:-1]), fp[:1] * math.nan
    backwards = np.where(fp[1:] == fp[:-1], fp[1:], slopes * (xp[:-1] - xp[1:]) + fp[1:])
    before, beyond = (
        end if given is None else np.full_like(end, given)
        for end, given in ((fp[:1], left), (fp[-1:], right))
    )
    columns = (nothing, slopes, nothing), (xp[:1], xp), (fp[:1], fp), (before, backwards, beyond)
    table, row = np.stack(list(map(np.concatenate, columns))), _searchsorted(xp, x, "right")
    slope, x0, y0, otherwise = (_take(column, row, mode="clip") for column in table)
    line = slope * (x - x0) + y0
    found = np.where(x == x0, y0, np.where(line == line, line, otherwise))
    return np.where(x == x, found, x if xp.size > 1 else fp[0])


LOOKUPS: dict[Any, Callable[..., Any]] = {
    operator.getitem: subscript,
    np.take: _take,
    np.take_along_axis: _take_along_axis,
    np.searchsorted: _searchsorted,
    np.digitize: _digitize,
    np.interp: interp,
}
