"""Tells large arrays from small ones. NumPy computes, in the prologue, whatever has only small operands."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from ...primitives.graph import views
from ...primitives.graph.pointwise import Pointwise
from ...primitives.ops.complexes import ComplexPart
from .cupy import RealArray
from .prologue import NARROW, Prologue, PythonTerm
from .spellings import Inline, get_shape
from .values import TracedArray

LARGE = 1 << 10  # elements
LARGE_GRID = 1 << 17  # the elements of an array that may be worth stepping in waves
_has_at_least = Inline("{1}.size >= {0}")


@functools.lru_cache(maxsize=256)
def _broadcast_to_at_least(count: int, *shapes: tuple[int, ...]) -> bool:
    extents = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return math.prod(map(max, extents)) >= count


def _takes_few_indices(item: object) -> bool:
    """Return whether an item of a key takes few indices whatever the extent, as 0, `:2` and `-3:` do."""
    if not isinstance(item, views.SliceItem):
        return type(item) is int
    start, stop = item.start or 0, item.stop
    if item.step < 0:
        return False
    if stop is None:
        return -NARROW <= start < 0
    count_from_same_end = (start < 0) == (stop < 0)
    return count_from_same_end and stop - start <= NARROW


def _keeps_most_elements(node: Pointwise) -> bool:
    """Return whether a view is a transpose, a complex part, or a slice to near the ends, as `[1:-1]` is."""
    if not isinstance(node, views.Slice):
        return isinstance(node, views.Transpose | ComplexPart)
    if any(map(_takes_few_indices, node.key)):
        return False
    bounds = ((item.start or 0, item.stop or -1) for item in node.key if isinstance(item, views.SliceItem))
    return all(0 <= start <= NARROW and -NARROW <= stop < 0 for start, stop in bounds)


def is_large(prologue: Prologue, arrays: Sequence[TracedArray], threshold: int) -> bool:
    """Return whether an operation on some real arrays has at least `threshold` elements, and guard that."""
    for array in arrays:
        # Judging a view by its base spares the prologue from taking the view.
        term = array.storage.source if all(map(_keeps_most_elements, array.view_chain)) else array.term
        if array.ndim and prologue.guard(_has_at_least, threshold, term):
            return True
    terms = [array.term for array in arrays if array.ndim]
    if len(terms) < 2:
        return False
    return prologue.guard(_broadcast_to_at_least, threshold, *(prologue.derive(get_shape, x) for x in terms))


def is_within_large_grid(array: RealArray) -> bool:
    """Return whether a real array is a `LARGE_GRID`, or a view of one."""
    return array.size >= LARGE_GRID or (type(array.base) is np.ndarray and array.base.size >= LARGE_GRID)


def _largest_size(*arrays: RealArray) -> int:
    return max(array.size for array in arrays)


def estimated_size(*arrays: TracedArray) -> PythonTerm:
    """Return the term of the size of the largest array. A computed one counts as its largest source."""
    tracer = arrays[0].tracer
    terms = [term for x in arrays for term in ([x.term] if x.storage.source else tracer.shape_sources(x))]
    return tracer.prologue.derive(_largest_size, *terms)


def _item_for_each_dimension(key: views.Key, ndim: int) -> list[object]:
    """Return a key's items without its new axes, and with any `...` spelled out."""
    items: list[object] = [item for item in key if item is not None]
    if ... in items:
        index = items.index(...)
        items[index : index + 1] = [views.SliceItem()] * (ndim - len(items) + 1)
    return items


def is_border(view: TracedArray) -> bool:
    """Return whether a view takes just a few indices of a wide dimension, as a grid's boundary does."""
    for count, node in enumerate(view.view_chain):
        if isinstance(node, views.Slice) and any(map(_takes_few_indices, node.key)):
            shape = view.after_views(count).coarse_shape
            for item, extent in zip(_item_for_each_dimension(node.key, len(shape)), shape, strict=False):
                if _takes_few_indices(item) and extent > NARROW:
                    return True
    return False
