"""Tells large arrays from small ones. NumPy works out what has only small operands, as the region starts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ...primitives.graph import views
from ...primitives.graph.pointwise import Pointwise
from .host import NARROW, Host
from .values import TracedArray

LARGE = 1 << 10  # elements


def _has_at_least(count: int, array: Any) -> bool:
    return array.size >= count


def _broadcast_to_at_least(count: int, *arrays: Any) -> bool:
    extents = itertools.zip_longest(*(array.shape[::-1] for array in arrays), fillvalue=1)
    return math.prod(map(max, extents)) >= count


def _is_narrow(item: Any) -> bool:
    """Return whether an item of a key takes just a few indices, however many there are."""
    if not isinstance(item, views.SliceItem):
        return type(item) is int
    start, stop = item.start or 0, item.stop
    if item.step < 0:
        return False
    return -NARROW <= start < 0 if stop is None else (start < 0) == (stop < 0) and stop - start <= NARROW


def _keeps_most(node: Pointwise) -> bool:
    if not isinstance(node, views.Slice):
        return isinstance(node, views.Transpose)
    ends = ((item.start or 0, item.stop or -1) for item in node.key if isinstance(item, views.SliceItem))
    return not any(map(_is_narrow, node.key)) and all(0 <= a <= NARROW and -NARROW <= b < 0 for a, b in ends)


def is_large(host: Host, arrays: Sequence[TracedArray], least: int) -> bool:
    """Return whether an operation on some real arrays has at least so many elements."""
    for array in arrays:
        register = array.storage.source if all(map(_keeps_most, array.steps)) else array.register
        if array.ndim and host.check(_has_at_least, least, register):
            return True
    spread = [array.register for array in arrays if array.ndim]
    return len(spread) > 1 and host.check(_broadcast_to_at_least, least, *spread)


def is_border(view: TracedArray) -> bool:
    """Return whether a view takes just a few indices of a wide dimension, as a grid's boundary does."""
    for count, node in enumerate(view.steps):
        if isinstance(node, views.Slice) and any(map(_is_narrow, node.key)):
            extents = TracedArray(view.tracer, view.storage, view.steps[:count]).outline
            items = [item for item in node.key if item is not None]
            if ... in items:
                place = items.index(...)
                items[place : place + 1] = [views.SliceItem()] * (len(extents) - len(items) + 1)
            if any(
                _is_narrow(item) and extent > NARROW for item, extent in zip(items, extents, strict=False)
            ):
                return True
    return False
