"""The order in which NumPy would lay out each result. Later code can see it, as through a reshape.

A layout has a number for each dimension: its place among the strides, from 1 for the smallest; or UNIT for an
extent of one; or REPEATED for a stride of zero. None is a layout that is not known.
"""

from __future__ import annotations

import functools
import itertools
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...primitives.graph import views
from ...primitives.graph.pointwise import Pointwise

DimOrder = tuple[int, ...] | None
UNIT, REPEATED = 0, -1
_EXTENT = 3  # of a miniature, which leaves more than one element after a difference


@functools.cache
def row_major(rank: int) -> tuple[int, ...]:
    return tuple(range(rank, 0, -1))


def is_row_major(layout: DimOrder) -> bool:
    if layout is None or REPEATED in layout:
        return False
    return all(a > b for a, b in itertools.pairwise(place for place in layout if place != UNIT))


def layout_of(array: Any) -> tuple[int, ...]:
    """Return the layout of a real array."""
    if array.flags.c_contiguous and 1 not in array.shape:
        return row_major(array.ndim)
    strides = sorted(map(abs, array.strides))
    return tuple(
        UNIT if extent == 1 else 1 + strides.index(abs(stride)) if stride else REPEATED
        for extent, stride in zip(array.shape, array.strides, strict=True)
    )


def _sliced(layout: Sequence[int], key: views.Key) -> tuple[int, ...]:
    found, remaining = [], iter(layout)
    named = sum(item is not None and item is not ... for item in key)
    for item in key:
        if item is None:
            found.append(UNIT)
        elif item is ...:
            found += itertools.islice(remaining, len(layout) - named)
        elif isinstance(item, views.SliceItem):
            found.append(next(remaining))
        else:
            next(remaining)
    return (*found, *remaining)


def viewed(layout: DimOrder, node: Pointwise, rank: int) -> DimOrder:
    """Return the layout of a view, which has this rank."""
    if layout is None:
        return None
    if isinstance(node, views.Slice):
        return _sliced(layout, node.key)
    if isinstance(node, views.Transpose):
        return tuple(layout[axis] for axis in node.order)
    if isinstance(node, views.Reshape):
        if not node.shape:
            return layout[: node.before] + layout[len(layout) - node.after :]
        return row_major(rank) if is_row_major(layout) else None
    if isinstance(node, views.Broadcast):
        return tuple(place or REPEATED for place in (*[UNIT] * (rank - len(layout)), *layout))
    if isinstance(node, views.SlidingWindows):
        return *layout, layout[node.axis]
    return layout


def miniature(layout: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """Return a few zeros in a layout, on which NumPy shows how it lays out a result."""
    places = sorted({place for place in layout if place > 0})
    shape = [1 if place == UNIT else _EXTENT for place in layout]
    strides = [dtype.itemsize * _EXTENT ** places.index(place) if place > 0 else 0 for place in layout]
    return np.ndarray(shape, dtype, np.zeros(_EXTENT ** len(layout), dtype), 0, strides)


def tag_of(layout: tuple[int, ...]) -> str:
    """Return the layout tag of a dense array with its dimensions in this order."""
    axes = range(len(layout))
    order = axes if is_row_major(layout) else sorted(axes, key=lambda axis: -layout[axis])
    return "".join(string.ascii_lowercase[axis] for axis in order)
