"""The operations that NumPy and PyTorch give as views. Each only maps indices, and computes nothing."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ..graph.axes import checked_axis
from ..graph.views import Broadcast, Key, Reshape, Slice, SliceItem, SlidingWindows, Transpose
from .tensor import T

WHOLE_AXIS = SliceItem()  # the `:` of a key


def strided_slice(src: T, key: Key) -> T:
    """Return `src[key]`, where the key has integers, slices, None for a new axis and at most one `...`."""
    return src.add_view(Slice(key))


def key_on_axis(axis: int, item: int | SliceItem | None) -> Key:
    """Return the key that applies one item to an axis. For axis 2, that is `[:, :, item]`."""
    return (*[WHOLE_AXIS] * axis, item)


def slice_axis(src: T, axis: int, item: int | SliceItem) -> T:
    """Take a slice of one axis, or a single index, which removes the axis."""
    return strided_slice(src, key_on_axis(checked_axis(axis, src.ndim), item))


def flip(src: T, axes: Collection[int]) -> T:
    """Reverse the order along some axes, none of which is negative."""
    return strided_slice(src, tuple(SliceItem(step=-1 if dim in axes else 1) for dim in range(src.ndim)))


def transpose(src: T, order: Sequence[int]) -> T:
    """Return the tensor whose axis `n` is the axis `order[n]` of `src`."""
    return src.add_view(Transpose(tuple(order)))


def swap_axes(src: T, first: int, second: int) -> T:
    """Exchange two axes, either of which may count from the end."""
    order = list(range(src.ndim))
    first, second = checked_axis(first, src.ndim), checked_axis(second, src.ndim)
    order[first], order[second] = second, first
    return transpose(src, order)


def reshape(src: T, shape: Sequence[int], *, before: int = 0, after: int = 0) -> T:
    """Give the elements, in row-major order, another shape. One extent may be -1.

    The first `before` and the last `after` axes are left as they are, so their extents need not be known.
    """
    return src.add_view(Reshape(tuple(shape), before, after))


def broadcast_to(src: T, shape: Sequence[int]) -> T:
    return src.add_view(Broadcast(tuple(shape)))


def sliding_windows(src: T, axis: int, count: int) -> T:
    """Return every run of `count` elements along an axis, in a new last axis."""
    return src.add_view(SlidingWindows(checked_axis(axis, src.ndim), count))
