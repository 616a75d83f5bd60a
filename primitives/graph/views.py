"""The views: nodes that compute nothing, and only say which element of their one input each element is.

Each class gives an example of its index map, in which i, j and k are the view's own indices. `indexing.py`
shows how such maps compose. No view stores an extent that it can find from its input, so a graph of views
serves any shape.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType
from typing import Any, NamedTuple

from ...memory.errors import InvalidArguments, OutOfRange
from ...memory.tags import Layout, parse_layout
from .axes import broadcast
from .indexing import Index, IndexMap, broadcast_map, loop_index
from .node import Shape, ValueInfo
from .pointwise import Convert, ShapeAndMaps


class SliceItem(NamedTuple):
    """A `slice` that can be hashed, and so can be a field of a node."""

    start: int | None = None
    stop: int | None = None
    step: int = 1

    def first_and_count(self, extent: int) -> tuple[int, int]:
        """Return the first index that the slice takes from an axis, and how many it takes.

        This follows `slice.indices`, which cannot be used as it would pin a symbolic extent to one value.

        >>> SliceItem(-7, None, 3).first_and_count(10), SliceItem(step=-1).first_and_count(10)
        ((3, 3), (9, 10))
        """
        is_forward = self.step > 0
        low, high = (0, extent) if is_forward else (-1, extent - 1)

        def clamped(end: int | None, default: int) -> int:
            if end is None:
                return default
            return max(end + extent, low) if end < 0 else min(end, high)

        first = clamped(self.start, low if is_forward else high)
        stop = clamped(self.stop, high if is_forward else low)
        count = -((first - stop) // self.step)  # (stop - first) / step, rounded up
        return first, max(count, 0)


# What is between the brackets of NumPy's basic indexing. None adds an axis, and there is at most one `...`.
Key = tuple[int | SliceItem | EllipsisType | None, ...]


class ResolvedItem(NamedTuple):
    """What one item of a key selects from a tensor of a known shape."""

    dim: int | None  # the tensor's dimension that the item indexes, or None for a new axis
    first: int  # the first index that it takes, which is not counted from the end
    extent: int | None  # of the dimension that it gives the result, or None for an integer, which gives none
    step: int = 1


def resolve_key(key: Key, shape: Shape) -> Iterator[ResolvedItem]:
    """Validate a key against a shape, and yield its items, with a full slice for each axis that it omits.

    >>> [tuple(item) for item in resolve_key((None, ..., -1), (4, 6))]
    [(None, 0, 1, 1), (0, 0, 4, 1), (1, 5, None, 1)]
    """
    indexed_count = sum(item is not None and item is not ... for item in key)
    if indexed_count > len(shape):
        raise OutOfRange(f"there are {indexed_count} indices for the shape {shape}")
    omitted = [SliceItem()] * (len(shape) - indexed_count)
    ellipsis_at = key.index(...) if ... in key else len(key)
    dim = 0
    for item in (*key[:ellipsis_at], *omitted, *key[ellipsis_at + 1 :]):
        if item is None:
            yield ResolvedItem(dim=None, first=0, extent=1)
            continue
        extent = shape[dim]
        if isinstance(item, SliceItem):
            first, count = item.first_and_count(extent)
            yield ResolvedItem(dim, first, count, item.step)
        elif item is not ... and -extent <= item < extent:
            yield ResolvedItem(dim, item + extent if item < 0 else item, extent=None)
        else:
            raise OutOfRange(f"index {item} is out of range for axis {dim} of {shape}")
        dim += 1


class ViewNode(Convert):
    """The base of the views. A subclass gives its shape and its index map in `_view_of`."""

    def _view_of(self, source_shape: Shape) -> tuple[Shape, IndexMap]:
        """Validate the input's shape, and return the view's shape and its index map to the input."""
        raise NotImplementedError

    def _shape_and_maps(self, inputs: Sequence[ValueInfo]) -> ShapeAndMaps:
        shape, index_map = self._view_of(inputs[0].shape)
        return shape, [index_map]

    def _default_layout(self, shape: Shape, data: Sequence[ValueInfo]) -> str | None:
        """Order the view's dimensions as the input orders those that they index.

        So the transpose of an "ab" matrix is "ba". A new dimension goes just inside the one before it.
        """
        source = data[0]
        _, index_map = self._view_of(source.shape)
        depths = [-1] * len(shape)  # of each dimension in the input's layout, where 0 is the outermost
        for depth, source_dim in enumerate(parse_layout(source.layout or "", len(index_map)).order):
            for dim in index_map[source_dim].loops:
                depths[dim] = depth
        for dim in range(1, len(shape)):
            if depths[dim] < 0:
                depths[dim] = depths[dim - 1]
        return Layout(tuple(sorted(range(len(shape)), key=depths.__getitem__))).tag

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        return 1


class Slice(ViewNode):
    """Gives `x[key]`, as NumPy's basic indexing does.

    For an x of shape (4, 10), `x[2, None, 1::3]` has the shape (1, 3), and reads x at `(2, 1 + 3j)`.
    """

    kind = "slice"
    key: Key

    def with_sizes(self, replace: Callable[[int], int]) -> Slice:
        key: list[Any] = []
        for item in self.key:
            if isinstance(item, SliceItem):
                start, stop = (None if end is None else replace(end) for end in (item.start, item.stop))
                key.append(SliceItem(start, stop, item.step))
            else:
                key.append(item if item is None or item is ... else replace(item))
        return dataclasses.replace(self, key=tuple(key))

    def _view_of(self, source_shape: Shape) -> tuple[Shape, IndexMap]:
        shape: list[int] = []
        index_map = []
        for source_dim, first, extent, step in resolve_key(self.key, source_shape):
            if source_dim is not None:
                index_map.append(Index(first) if extent is None else loop_index(len(shape)) * step + first)
            if extent is not None:
                shape.append(extent)
        return tuple(shape), tuple(index_map)


class Transpose(ViewNode):
    """Permutes the axes of x, so that the view's axis `n` is the axis `order[n]` of x.

    With the order (2, 0, 1), an x of shape (4, 5, 6) gives the shape (6, 4, 5), and is read at `(j, k, i)`.
    """

    kind = "transpose"
    order: tuple[int, ...]

    def _view_of(self, source_shape: Shape) -> tuple[Shape, IndexMap]:
        if len(source_shape) != len(self.order):
            raise InvalidArguments(f"the axes {self.order} are not those of the shape {source_shape}")
        shape = tuple(source_shape[dim] for dim in self.order)
        return shape, tuple(loop_index(self.order.index(dim)) for dim in range(len(source_shape)))


class Reshape(ViewNode):
    """Gives the elements of x, in row-major order, another shape.

    Only dimensions that really are regrouped get quotients. An x of shape (2, 3, 8) that becomes (2, 6, 4) is
    read at `(i, (4j + k) // 8, (4j + k) % 8)`.
    """

    kind = "reshape"
    shape: Shape  # the new extents of the dimensions that are not kept, of which one may be -1
    before: int = 0  # how many dimensions at the front are kept as they are
    after: int = 0  # and how many at the back

    def with_sizes(self, replace: Callable[[int], int]) -> Reshape:
        return dataclasses.replace(self, shape=tuple(map(replace, self.shape)))

    def _view_of(self, source_shape: Shape) -> tuple[Shape, IndexMap]:
        stop = len(source_shape) - self.after
        middle = self._new_extents(source_shape[self.before : stop])
        shape = (*source_shape[: self.before], *middle, *source_shape[stop:])
        index_map = [Index()] * len(source_shape)
        if 0 in source_shape:  # No element is ever read.
            return shape, tuple(index_map)
        for source_dims, dims in matching_runs(source_shape, shape):
            # Flatten the view's indices in this run, and then peel off the input's, innermost first.
            flat = Index()
            for dim in dims:
                flat = flat * shape[dim] + loop_index(dim)
            for source_dim in reversed(source_dims[1:]):
                index_map[source_dim] = flat % source_shape[source_dim]
                flat //= source_shape[source_dim]
            index_map[source_dims[0]] = flat
        return shape, tuple(index_map)

    def _new_extents(self, old_extents: Shape) -> Shape:
        """Return `self.shape` with any -1 filled in, having checked that it has the right size."""
        size = math.prod(old_extents)
        known_size = math.prod(extent for extent in self.shape if extent >= 0)
        unknown_count = sum(extent < 0 for extent in self.shape)
        extents = tuple(extent if extent >= 0 else size // (known_size or 1) for extent in self.shape)
        unknowns_allowed = 1 if known_size else 0  # Beside an extent of 0, a -1 could stand for anything.
        if unknown_count > unknowns_allowed or math.prod(extents) != size:
            raise InvalidArguments(f"cannot reshape {old_extents} to {self.shape}")
        return extents

    def _default_layout(self, shape: Shape, data: Sequence[ValueInfo]) -> str | None:
        return None


def matching_runs(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Pair up the shortest runs of dimensions that hold equally many elements in two shapes of one size.

    Dimensions of extent 1 are left out.

    >>> list(matching_runs((2, 3, 8), (2, 1, 6, 4)))
    [([0], [0]), ([1, 2], [2, 3])]
    """
    old_dims = [dim for dim, extent in enumerate(old) if extent != 1]
    new_dims = [dim for dim, extent in enumerate(new) if extent != 1]
    while old_dims:
        old_run, new_run = [old_dims.pop(0)], []
        old_size, new_size = old[old_run[0]], 1
        while old_size != new_size:
            if new_size < old_size:
                new_run.append(new_dims.pop(0))
                new_size *= new[new_run[-1]]
            else:
                old_run.append(old_dims.pop(0))
                old_size *= old[old_run[-1]]
        yield old_run, new_run


class Broadcast(ViewNode):
    """Broadcasts x to `shape`, as `np.broadcast_to` does.

    An x of shape (1, 5) that becomes (2, 3, 5) has the map `(j, k)`, which `compose` turns into `(0, k)`.
    """

    kind = "broadcast"
    shape: Shape

    def _view_of(self, source_shape: Shape) -> tuple[Shape, IndexMap]:
        if broadcast([source_shape, self.shape]) != self.shape:
            raise InvalidArguments(f"the shape {source_shape} does not broadcast to {self.shape}")
        return self.shape, broadcast_map(len(source_shape), len(self.shape))


class _SingleAxisView(ViewNode):
    """The base of the views that change the extent and the index of one axis, and leave the others alone."""

    axis: int  # not negative
    count: int

    def _view_of_axis(self, extent: int, index: Index) -> tuple[int, Index]:
        """Return the view's extent and the input's index, from the input's extent and the view's index.

        An empty view reads nothing, so where it would divide by 0 it may divide by 1.
        """
        raise NotImplementedError

    def _view_of(self, source_shape: Shape) -> tuple[Shape, IndexMap]:
        shape = list(source_shape)
        index_map = list(broadcast_map(len(shape), len(shape)))
        shape[self.axis], index_map[self.axis] = self._view_of_axis(shape[self.axis], loop_index(self.axis))
        return tuple(shape), tuple(index_map)


class Repeat(_SingleAxisView):
    """Repeats each element `count` times along an axis. With 3, `[a, b]` is read at `i // 3`: aaabbb."""

    kind = "repeat"

    def _view_of_axis(self, extent: int, index: Index) -> tuple[int, Index]:
        return extent * self.count, index // (self.count or 1)


class TileView(_SingleAxisView):
    """Repeats a whole axis `count` times, as `np.tile` does. With 3, `[a, b]` is read at `i % 2`: ababab."""

    kind = "tile"

    def _view_of_axis(self, extent: int, index: Index) -> tuple[int, Index]:
        return extent * self.count, index % (extent or 1)


class Roll(_SingleAxisView):
    """Rotates an axis forwards by `count`. With 1, `[a, b, c]` is read at `(i - 1) % 3`: cab."""

    kind = "roll"

    def _view_of_axis(self, extent: int, index: Index) -> tuple[int, Index]:
        return extent, (index + -self.count) % (extent or 1)


class SlidingWindows(ViewNode):
    """Gives every run of `count` neighbouring elements along an axis of x, in a new last axis.

    With a count of 3, a vector of 10 gives the shape (8, 3), and is read at `(i + j,)`.
    """

    kind = "windows"
    axis: int  # not negative
    count: int

    def _view_of(self, source_shape: Shape) -> tuple[Shape, IndexMap]:
        if not 0 <= self.count <= source_shape[self.axis]:
            raise InvalidArguments(
                f"a window of {self.count} does not fit axis {self.axis} of {source_shape}"
            )
        rank = len(source_shape)
        shape = [*source_shape, self.count]
        shape[self.axis] -= self.count - 1
        index_map = list(broadcast_map(rank, rank))
        index_map[self.axis] += loop_index(rank)
        return tuple(shape), tuple(index_map)
