"""Nodes that compute nothing, and only say which element of their input each of theirs is.

None holds an extent that it can find from its input, so a graph of them serves any shape.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import NamedTuple

from ...memory.errors import InvalidArguments, OutOfRange
from ...memory.tags import Layout, parse_layout
from .axes import broadcast
from .indexing import Index, IndexMap, aligned, along
from .node import Shape, ValueInfo
from .pointwise import Convert, ShapeAndMaps


class SliceItem(NamedTuple):
    """A `slice` that can be hashed."""

    start: int | None = None
    stop: int | None = None
    step: int = 1

    def of(self, extent: int) -> tuple[int, int]:
        """The first index and the count. It is `slice.indices`, for an extent that may be a size."""
        low, high = (0, extent) if self.step > 0 else (-1, extent - 1)
        first, stop = (
            default if end is None else max(end + extent, low) if end < 0 else min(end, high)
            for end, default in zip(self[:2], (low, high) if self.step > 0 else (high, low), strict=True)
        )
        return first, max(-((first - stop) // self.step), 0)


Key = tuple[int | SliceItem | EllipsisType | None, ...]


def spelled_key(key: Key, shape: Shape) -> Iterator[tuple[int | None, int, int | None, int]]:
    """For each item: the dimension that it takes, its first index, the extent that it gives, and its step."""
    spare = len(shape) - sum(item is not None and item is not ... for item in key)
    if spare < 0:
        raise OutOfRange(f"there are {len(shape) - spare} indices for the shape {shape}")
    place, dims = key.index(...) if ... in key else len(key), iter(range(len(shape)))
    for item in (*key[:place], *[SliceItem()] * spare, *key[place + 1 :]):
        if item is None:
            yield None, 0, 1, 1
            continue
        extent = shape[dim := next(dims)]
        if isinstance(item, SliceItem):
            yield dim, *item.of(extent), item.step
        elif item is not ... and -extent <= item < extent:
            yield dim, item + extent * (item < 0), None, 1
        else:
            raise OutOfRange(f"index {item} is out of range for axis {dim} of {shape}")


class ViewNode(Convert):
    def _map(self, shape: Shape) -> tuple[Shape, IndexMap]:
        """Its own shape, and the map into its input's."""
        raise NotImplementedError

    def _geometry(self, inputs: Sequence[ValueInfo]) -> ShapeAndMaps:
        shape, at = self._map(inputs[0].shape)
        return shape, [at]

    def _layout(self, shape: Shape, sources: Sequence[ValueInfo]) -> str | None:
        """Its dimensions lie in the order of those that they come from, and a new one after its neighbour."""
        source, depths = sources[0], [-1] * len(shape)
        at = self._map(source.shape)[1]
        for depth, dim in enumerate(parse_layout(source.layout or "", len(at)).order):
            for loop in at[dim].loops:
                depths[loop] = depth
        for dim in range(1, len(shape)):
            depths[dim] = depths[dim - 1] if depths[dim] < 0 else depths[dim]
        return Layout(tuple(sorted(range(len(shape)), key=depths.__getitem__))).tag

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        return 1


class Slice(ViewNode):
    kind = "slice"
    key: Key

    def _map(self, shape: Shape) -> tuple[Shape, IndexMap]:
        own, at = list[int](), []
        for dim, first, extent, step in spelled_key(self.key, shape):
            if dim is not None:
                at.append(Index(first) if extent is None else along(len(own)) * step + first)
            if extent is not None:
                own.append(extent)
        return tuple(own), tuple(at)


class Transpose(ViewNode):
    kind = "transpose"
    order: tuple[int, ...]

    def _map(self, shape: Shape) -> tuple[Shape, IndexMap]:
        if len(shape) != len(self.order):
            raise InvalidArguments(f"the axes {self.order} are not those of the shape {shape}")
        places = map(self.order.index, range(len(shape)))
        return tuple(shape[dim] for dim in self.order), tuple(map(along, places))


class Reshape(ViewNode):
    """Row-major. It leaves `before` dimensions at the front as they are, and `after` at the back."""

    kind = "reshape"
    shape: Shape
    before: int = 0
    after: int = 0

    def _map(self, shape: Shape) -> tuple[Shape, IndexMap]:
        stop = len(shape) - self.after
        size, known = math.prod(shape[self.before : stop]), math.prod(n for n in self.shape if n >= 0)
        missing = sum(n < 0 for n in self.shape)
        middle = tuple(n if n >= 0 else size // (known or 1) for n in self.shape)
        if missing > bool(known) or math.prod(middle) != size:
            raise InvalidArguments(f"cannot reshape {shape[self.before : stop]} to {self.shape}")
        own = (*shape[: self.before], *middle, *shape[stop:])
        at = [Index()] * len(shape)
        for old, new in _runs(shape, own) if 0 not in shape else ():
            flat = Index()
            for dim in new:
                flat = flat * own[dim] + along(dim)
            for dim in reversed(old[1:]):
                at[dim], flat = flat % shape[dim], flat // shape[dim]
            at[old[0]] = flat
        return own, tuple(at)

    def _layout(self, shape: Shape, sources: Sequence[ValueInfo]) -> str | None:
        return None


def _runs(a: Shape, b: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of dimensions that hold as many elements in both shapes, without extents of 1."""
    left = [[dim for dim, extent in enumerate(shape) if extent != 1] for shape in (a, b)]
    while left[0]:
        runs, sizes = ([left[0].pop(0)], list[int]()), [1, 1]
        sizes[0] = a[runs[0][0]]
        while sizes[0] != sizes[1]:
            side = int(sizes[1] < sizes[0])
            runs[side].append(left[side].pop(0))
            sizes[side] *= (a, b)[side][runs[side][-1]]
        yield runs


class Broadcast(ViewNode):
    kind = "broadcast"
    shape: Shape

    def _map(self, shape: Shape) -> tuple[Shape, IndexMap]:
        if broadcast([shape, self.shape]) != self.shape:
            raise InvalidArguments(f"the shape {shape} does not broadcast to {self.shape}")
        return self.shape, aligned(len(shape), len(self.shape))


class _OfAnAxis(ViewNode):
    axis: int
    count: int

    def _axis(self, extent: int, index: Index) -> tuple[int, Index]:
        raise NotImplementedError

    def _map(self, shape: Shape) -> tuple[Shape, IndexMap]:
        own, at = list(shape), list(aligned(len(shape), len(shape)))
        own[self.axis], at[self.axis] = self._axis(shape[self.axis], along(self.axis))
        return tuple(own), tuple(at)


class Repeat(_OfAnAxis):
    kind = "repeat"

    def _axis(self, extent: int, index: Index) -> tuple[int, Index]:
        return extent * self.count, index // (self.count or 1)


class TileView(_OfAnAxis):
    kind = "tile"

    def _axis(self, extent: int, index: Index) -> tuple[int, Index]:
        return extent * self.count, index % (extent or 1)


class Roll(_OfAnAxis):
    kind = "roll"

    def _axis(self, extent: int, index: Index) -> tuple[int, Index]:
        return extent, (index + -self.count) % (extent or 1)


class SlidingWindows(ViewNode):
    """Every run of `count` along an axis, in a new last one."""

    kind = "windows"
    axis: int
    count: int

    def _map(self, shape: Shape) -> tuple[Shape, IndexMap]:
        if not 0 <= self.count <= shape[self.axis]:
            raise InvalidArguments(f"a window of {self.count} does not fit axis {self.axis} of {shape}")
        own, at = [*shape, self.count], list(aligned(len(shape), len(shape)))
        own[self.axis] -= self.count - 1
        at[self.axis] += along(len(shape))
        return tuple(own), tuple(at)
