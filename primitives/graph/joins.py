"""Nodes whose every element is one of some input, and which input depends only on where it lies."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from ...memory.dtypes import DataType
from ...memory.errors import InvalidArguments
from ..scalar.elements import Element, Source, stored
from .axes import broadcast, checked_axis
from .indexing import Index, aligned, along
from .node import ComputeMode, Node, Seams, Shape, ValueInfo
from .pointwise import Convert, ShapeAndMaps
from .views import Key, spelled_key


class Join(Convert):
    kind = "concat"
    axis: int

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        info, axis = super().infer(inputs), self.axis % len(inputs[0].shape)
        return info._replace(seams=(Seams(along(axis), tuple(-at[axis].start for at in info.maps[1:])),))

    def _geometry(self, inputs: Sequence[ValueInfo]) -> ShapeAndMaps:
        first = inputs[0].shape
        axis, same = checked_axis(self.axis, len(first)), aligned(len(first), len(first))
        for index, (shape, *_) in enumerate(inputs):
            if (
                len(shape) != len(first)
                or shape[:axis] + shape[axis + 1 :] != first[:axis] + first[axis + 1 :]
            ):
                raise InvalidArguments(
                    f"srcs[{index}] has shape {shape} and srcs[0] has {first}; "
                    f"they may differ only on axis {axis}"
                )
        *starts, end = itertools.accumulate((info.shape[axis] for info in inputs), initial=0)
        maps = [(*same[:axis], same[axis] + -start, *same[axis + 1 :]) for start in starts]
        return (*first[:axis], end, *first[axis + 1 :]), maps

    def _layout(self, shape: Shape, sources: Sequence[ValueInfo]) -> str | None:
        return sources[0].layout

    def pick(self, intervals: Iterator[int]) -> int:
        return next(intervals)

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        return 4


class _Framed(Convert):
    """One input where every index is between its two seams, and the other elsewhere, in the first's type."""

    def _seams(self, shape: Shape) -> Iterator[Seams]:
        raise NotImplementedError

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        return super().infer(inputs)._replace(seams=(*self._seams(inputs[0].shape), Seams(Index(), (0, 1))))

    def _type(self, sources: Sequence[ValueInfo]) -> DataType:
        return sources[0].dtype

    def _layout(self, shape: Shape, sources: Sequence[ValueInfo]) -> str | None:
        return sources[0].layout

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        return 1


class Pad(_Framed):
    """Its inputs are a tensor, and one value for all that lies around it."""

    kind = "pad"
    widths: tuple[tuple[int, int], ...]

    def _geometry(self, inputs: Sequence[ValueInfo]) -> ShapeAndMaps:
        if inputs[1].shape or len(inputs[0].shape) != len(self.widths):
            raise InvalidArguments(f"cannot pad {inputs[0].shape} by {self.widths} with {inputs[1].shape}")
        shape = tuple(low + n + high for n, (low, high) in zip(inputs[0].shape, self.widths, strict=True))
        return shape, [tuple(along(dim) + -low for dim, (low, _) in enumerate(self.widths)), ()]

    def _seams(self, shape: Shape) -> Iterator[Seams]:
        return (Seams(along(dim), (low, low + shape[dim])) for dim, (low, _) in enumerate(self.widths))

    def pick(self, intervals: Iterator[int]) -> int:
        return int(any(interval != 1 for interval in intervals))


class Overlay(_Framed):
    """The first input after `first[key] = second`."""

    kind = "assign"
    key: Key

    def _geometry(self, inputs: Sequence[ValueInfo]) -> ShapeAndMaps:
        shape, patch = inputs[0].shape, inputs[1].shape
        region, at = [], []
        for dim, first, extent, step in spelled_key(self.key, shape):
            if extent is not None:
                region.append(extent)
                at.append(
                    Index() if dim is None else (along(dim) + -first) * (step // abs(step)) // abs(step)
                )
        extra = max(len(patch) - len(region), 0)  # NumPy drops leading extents of 1
        if broadcast([patch, tuple(region)]) != (*[1] * extra, *region):
            raise InvalidArguments(f"a value of shape {patch} cannot be assigned to {tuple(region)}")
        return shape, [
            aligned(len(shape), len(shape)),
            (*[Index()] * extra, *at[len(at) + extra - len(patch) :]),
        ]

    def _seams(self, shape: Shape) -> Iterator[Seams]:
        for dim, first, extent, step in spelled_key(self.key, shape):
            if dim is not None:
                distance = (along(dim) + -first) * (step // abs(step))
                yield Seams(distance, (0, max(((1 if extent is None else extent) - 1) * abs(step) + 1, 0)))
                yield from [Seams(distance % abs(step), (0, 1))] * (abs(step) > 1)

    def pick(self, intervals: Iterator[int]) -> int:
        return int(all(interval == 1 for interval in intervals))


class Padding(Pad):
    """That of a blocked layout, which the planner adds."""

    kind = Convert.kind


class Zero(Convert):
    """One zero of its input's type."""

    def _geometry(self, inputs: Sequence[ValueInfo]) -> ShapeAndMaps:
        return (), [(Index(),) * len(inputs[0].shape)]

    @property
    def lowered(self) -> Node:
        return self

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        return stored(inputs[0].exact().bits.like(0), mode.result)
