"""Exact reductions of integers over every run of neighbours, which are much quicker than reading each run.

`rolling` computes in floats, which cannot hold every integer of 64 bits. Each result here has one element for
each whole window, as a reduction of `sliding_windows` has.
"""

from __future__ import annotations

from ...memory.dtypes import S64, U64
from ..graph.views import SliceItem
from .conversions import cast
from .elementwise import binary
from .results import ResultOptions
from .scans import running
from .tensor import T
from .views import slice_axis


def wrapping_window_sums(src: T, axis: int, window: int) -> T:
    """Return the sum of each window, as s64 or u64. It is a difference of prefixes, which may wrap freely."""
    dtype = U64 if src.info.compute_type is U64 else S64
    wanted = ResultOptions(dtype)
    through = cast(running("wrapping_sum", src, axis), dtype)
    firsts, lasts = SliceItem(None, 1 - window or None), SliceItem(window - 1)
    after_first = binary(
        "sub",
        slice_axis(through, axis, lasts),
        slice_axis(through, axis, firsts),
        overflow="wrap",
        wanted=wanted,
    )
    return binary(
        "add", after_first, slice_axis(cast(src, dtype), axis, firsts), overflow="wrap", wanted=wanted
    )


def window_extremes(name: str, src: T, axis: int, window: int) -> T:
    """Return the "min" or the "max" of each window, in a number of steps that is the logarithm of its length.

    Each step merges two windows that may overlap. For a window of 11, the lengths are 1, 2, 4, 8 and 11.
    """
    length = 1
    while length < window:
        shift = min(length, window - length)
        earlier, later = (
            slice_axis(src, axis, SliceItem(None, -shift)),
            slice_axis(src, axis, SliceItem(shift)),
        )
        src = binary(name, earlier, later)
        length += shift
    return src
