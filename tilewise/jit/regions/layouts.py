"""Tracks the order in which NumPy would lay out each result. Later code can see it, as through a reshape.

A layout here has a number for each dimension: the rank of its stride, from 1 for the smallest; or UNIT for an
extent of one; or REPEATED for a stride of zero. None is a layout that is not known.

>>> x = np.zeros((4, 5, 6))
>>> layout_of(x), layout_of(x.transpose(2, 0, 1)), layout_of(x[0, :, :1]) == (2, UNIT)
((3, 2, 1), (1, 3, 2), True)
>>> tag_of((1, 3, 2))
'bca'
"""

from __future__ import annotations

import functools
import itertools
import string
from typing import Any

import numpy as np

from .cupy import RealArray

DimOrder = tuple[int, ...]
UNIT = 0
REPEATED = -1
_MINIATURE_EXTENT = 3  # which leaves more than one element after `np.diff`


@functools.cache
def row_major(ndim: int) -> DimOrder:
    return tuple(range(ndim, 0, -1))


def is_row_major(layout: DimOrder | None) -> bool:
    if layout is None or REPEATED in layout:
        return False
    return all(a > b for a, b in itertools.pairwise(rank for rank in layout if rank != UNIT))


def with_innermost_axis(layout: DimOrder) -> DimOrder:
    """Return a layout with one more dimension, the last, which has the smallest stride."""
    return *(rank + 1 if rank > 0 else UNIT for rank in layout), 1


def layout_of(array: RealArray) -> DimOrder:
    """Return the layout of a real array."""
    if array.flags.c_contiguous and 1 not in array.shape:
        return row_major(array.ndim)
    return _strided_layout(array.shape, array.strides)


@functools.lru_cache(maxsize=256)
def _strided_layout(shape: tuple[int, ...], strides: tuple[int, ...]) -> DimOrder:
    sorted_strides = sorted(map(abs, strides))
    layout = []
    for extent, stride in zip(shape, strides, strict=True):
        if extent == 1:
            layout.append(UNIT)
        elif stride == 0:
            layout.append(REPEATED)
        else:
            layout.append(1 + sorted_strides.index(abs(stride)))
    return tuple(layout)


def miniature(layout: DimOrder, dtype: np.dtype[Any]) -> RealArray:
    """Return a tiny array of zeros in a layout. A call on miniatures shows how NumPy lays out its result.

    >>> miniature((1, UNIT, 2), np.dtype("f4")).strides
    (4, 0, 12)
    """
    ranks = sorted({rank for rank in layout if rank > 0})
    shape = [1 if rank == UNIT else _MINIATURE_EXTENT for rank in layout]
    strides = [dtype.itemsize * _MINIATURE_EXTENT ** ranks.index(rank) if rank > 0 else 0 for rank in layout]
    return np.ndarray(shape, dtype, np.zeros(_MINIATURE_EXTENT ** len(layout), dtype), 0, strides)


def tag_of(layout: DimOrder) -> str:
    """Return the layout tag of a dense array with its dimensions in this order."""
    axes = range(len(layout))
    order = axes if is_row_major(layout) else sorted(axes, key=lambda axis: -layout[axis])
    return "".join(string.ascii_lowercase[axis] for axis in order)
