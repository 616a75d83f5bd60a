"""The joins: nodes that copy each element from one of several inputs, chosen by the element's position.

A join has an index map to every input, which holds only where that input is chosen. Its `Seams` say where
the choice changes. Placement cuts a kernel's loops at those seams, and asks `pick_input` which input each
part reads, so no kernel tests a position at run time.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from ...memory.dtypes import DataType
from ...memory.errors import InvalidArguments
from ..scalar.elements import Element, Source, stored
from .axes import broadcast, checked_axis
from .indexing import Index, broadcast_map, loop_index
from .node import ComputeMode, Node, Seams, Shape, ValueInfo
from .pointwise import Convert, ShapeAndMaps
from .views import Key, resolve_key

_INSIDE = 1  # the number of the interval that lies between two seams
# Every element lies inside these. A node adds them so that it has seams even if it has no dimensions.
_ALWAYS_INSIDE = Seams(Index(), (0, 1))


class Join(Convert):
    """Concatenates any number of inputs along `axis`.

    Vectors of 3, 4 and 2 elements are read at `i`, `i - 3` and `i - 7`, and the seams of i are at 3 and 7.
    """

    kind = "concat"
    axis: int

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        info = super().infer(inputs)
        axis = self.axis % len(info.shape)
        starts = tuple(-index_map[axis].start for index_map in info.maps[1:])
        return info._replace(seams=(Seams(loop_index(axis), starts),))

    def _shape_and_maps(self, inputs: Sequence[ValueInfo]) -> ShapeAndMaps:
        first = inputs[0].shape
        rank = len(first)
        axis = checked_axis(self.axis, rank)
        other_extents = first[:axis] + first[axis + 1 :]
        for position, info in enumerate(inputs):
            if len(info.shape) != rank or info.shape[:axis] + info.shape[axis + 1 :] != other_extents:
                raise InvalidArguments(
                    f"srcs[{position}] has shape {info.shape} and srcs[0] has {first}; "
                    f"they may differ only on axis {axis}"
                )
        *starts, extent = itertools.accumulate((info.shape[axis] for info in inputs), initial=0)
        indices = broadcast_map(rank, rank)
        maps = [(*indices[:axis], indices[axis] + -start, *indices[axis + 1 :]) for start in starts]
        return (*first[:axis], extent, *first[axis + 1 :]), maps

    def _default_layout(self, shape: Shape, data: Sequence[ValueInfo]) -> str | None:
        return data[0].layout

    def pick_input(self, intervals: Iterator[int]) -> int:
        return next(intervals)

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        return 4


class _Inset(Convert):
    """The base of the joins that set one of two inputs inside the other, in the first's type and layout.

    An element comes from the inner input if it lies inside every pair of seams, and else from the outer one.
    """

    def _seams(self, first_shape: Shape) -> Iterator[Seams]:
        """Yield the pairs of seams that enclose the inner input, given the shape of the first input."""
        raise NotImplementedError

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        info = super().infer(inputs)
        return info._replace(seams=(*self._seams(inputs[0].shape), _ALWAYS_INSIDE))

    def _default_type(self, data: Sequence[ValueInfo]) -> DataType:
        return data[0].dtype

    def _default_layout(self, shape: Shape, data: Sequence[ValueInfo]) -> str | None:
        return data[0].layout

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        return 1


def _is_inside(intervals: Iterator[int]) -> bool:
    return all(interval == _INSIDE for interval in intervals)


class Pad(_Inset):
    """Surrounds a tensor with a constant. The inputs are the tensor, and a fill value of rank 0.

    With the widths `((2, 1),)`, a vector of 5 becomes one of 8. It is read at `i - 2`, between seams at 2
    and 7.
    """

    kind = "pad"
    widths: tuple[tuple[int, int], ...]  # for each dimension, how many elements go before it and after it

    def _shape_and_maps(self, inputs: Sequence[ValueInfo]) -> ShapeAndMaps:
        source_shape, fill_shape = inputs[0].shape, inputs[1].shape
        if fill_shape or len(source_shape) != len(self.widths):
            raise InvalidArguments(f"cannot pad {source_shape} by {self.widths} with {fill_shape}")
        extents_and_widths = zip(source_shape, self.widths, strict=True)
        shape = tuple(before + extent + after for extent, (before, after) in extents_and_widths)
        source_map = tuple(loop_index(dim) + -before for dim, (before, _) in enumerate(self.widths))
        return shape, [source_map, ()]

    def _seams(self, first_shape: Shape) -> Iterator[Seams]:
        for dim, (before, _) in enumerate(self.widths):
            yield Seams(loop_index(dim), (before, before + first_shape[dim]))

    def pick_input(self, intervals: Iterator[int]) -> int:
        return 0 if _is_inside(intervals) else 1


class Overlay(_Inset):
    """Gives the value of a tensor after `tensor[key] = patch`. The inputs are (tensor, patch).

    The map to the patch is the inverse of the slice's. `x[2:9:3] = patch` writes the elements 2, 5 and 8, and
    reads the patch at `(i - 2) // 3`. It does so where `0 <= i - 2 < 7` and `0 <= (i - 2) % 3 < 1`, which are
    its two pairs of seams.
    """

    kind = "assign"
    key: Key

    def _shape_and_maps(self, inputs: Sequence[ValueInfo]) -> ShapeAndMaps:
        shape, patch_shape = inputs[0].shape, inputs[1].shape
        slice_shape, slice_map = [], []  # those of `tensor[key]`
        for dim, first, extent, step in resolve_key(self.key, shape):
            if extent is not None:
                slice_shape.append(extent)
                slice_map.append(Index() if dim is None else _distance_from(first, dim, step) // abs(step))

        # As in NumPy, the patch broadcasts to the slice, and may also have extra leading extents of 1.
        extra_rank = max(len(patch_shape) - len(slice_shape), 0)
        if broadcast([patch_shape, tuple(slice_shape)]) != (1,) * extra_rank + tuple(slice_shape):
            raise InvalidArguments(
                f"a value of shape {patch_shape} cannot be assigned to {tuple(slice_shape)}"
            )
        extended_map = (Index(),) * extra_rank + tuple(slice_map)
        patch_map = extended_map[len(extended_map) - len(patch_shape) :]
        return shape, [broadcast_map(len(shape), len(shape)), patch_map]

    def _seams(self, first_shape: Shape) -> Iterator[Seams]:
        for dim, first, extent, step in resolve_key(self.key, first_shape):
            if dim is None:
                continue
            distance = _distance_from(first, dim, step)
            count = 1 if extent is None else extent
            last_distance = (count - 1) * abs(step)
            yield Seams(distance, (0, max(last_distance + 1, 0)))
            if abs(step) > 1:
                yield Seams(distance % abs(step), (0, 1))

    def pick_input(self, intervals: Iterator[int]) -> int:
        return 1 if _is_inside(intervals) else 0


def _distance_from(first: int, dim: int, step: int) -> Index:
    """Return how far the index of `dim` lies past `first`, in the direction of a slice's step."""
    direction = step // abs(step)
    return (loop_index(dim) + -first) * direction


class BlockPadding(Pad):
    """A `Pad` that the planner adds, to write the zeros of a blocked layout along with the elements."""

    kind = Convert.kind  # The user asked for no pad, so the kernel's name shows none.


class Zero(Convert):
    """Gives a zero of rank 0 in the type of its one input, to fill a `BlockPadding` with."""

    def _shape_and_maps(self, inputs: Sequence[ValueInfo]) -> ShapeAndMaps:
        return (), [(Index(),) * len(inputs[0].shape)]

    @property
    def without_extents(self) -> Node:
        return self

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        return stored(inputs[0].as_element().bits.like(0), mode.result)
