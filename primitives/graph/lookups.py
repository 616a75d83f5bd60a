"""Nodes that use an index as a value, or a value as an index."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...memory.desc import checked_shape
from ...memory.dtypes import BOOL, S64, DataType
from ...memory.errors import InvalidArguments, OutOfRange
from ..scalar import arithmetic
from ..scalar.elements import Element, Source, choose, floating, integer, stored
from ..scalar.expression import Value, at_least, at_most, constant, select
from .axes import broadcast, checked_axis
from .indexing import Index, IndexMap, aligned, along
from .node import ComputeMode, Node, RangeLimit, Shape, ValueInfo
from .pointwise import Pointwise, ShapeAndMaps

STRIDE_BIAS = 1 << 62  # added to a table's strides, as counters are not negative


class LookupTable(NamedTuple):
    """What `lower` gets for a tensor that is looked up in."""

    dtype: DataType
    place: Value
    entries: int = 0  # see `Operand`

    def axis(self, extent: Element, stride: Element, register: str) -> tuple[Value, Value]:
        """An axis's extent and stride. Those of a short table are literals, in the register asked for."""
        if not self.entries:
            return extent.value, stride.value - STRIDE_BIAS
        count = constant(self.place.builder, register, self.entries)
        return count, count.like(self.dtype.width)

    def fetch(self, distance: Value) -> Element:
        args = self.place, distance.resized("i64", signed=True)
        return stored(self.place.builder.apply("fetch", self.place.type, args), self.dtype)


class Iota(Node):
    """0, 1, 2 and so on. `lower` gets the index."""

    kind, folds_along = "arange", False
    count: int

    @property
    def lowered(self) -> Node:
        return Iota(0)

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        return ValueInfo(checked_shape((self.count,)), S64, ComputeMode(S64), "a")

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        return inputs[0].exact()

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        return 2


class Lookup(Pointwise):
    """Its first input is a table in memory, which its index map leaves at 0 along some axes.

    `lower` gets that as a `LookupTable`, then the other inputs,
    and then an extent and a stride for each such axis.
    """

    folds_along = False
    axes: tuple[int, ...]

    def fitted(self, extents: Sequence[int]) -> Lookup:
        """The node to lower, for a table with these extents."""
        raise NotImplementedError


@dataclass(frozen=True)
class _BadIndex:
    """The error of an index along one axis."""

    axis: int

    def __call__(self, index: int, high: int) -> Exception:
        return OutOfRange(f"index {index} is out of range for axis {self.axis}, whose extent is {high + 1}")


class Take(Lookup):
    """The other inputs broadcast together, and index one axis each. Their dimensions go at `place`."""

    kind, moves = "take", True
    place: int
    clips: bool = False  # an index goes to the nearer end, and a negative one does not count from the last
    from_end: bool = True  # or else a negative index is out of range
    empty: bool = False

    def fitted(self, extents: Sequence[int]) -> Lookup:
        return replace(self, empty=0 in extents)

    def _sources(self, inputs: Sequence[ValueInfo]) -> Sequence[ValueInfo]:
        return inputs[:1]

    def _geometry(self, inputs: Sequence[ValueInfo]) -> ShapeAndMaps:
        (table, *_), *indices = inputs
        for info in indices:
            if info.dtype.is_float or info.compute_type.is_float or info.dtype is BOOL:
                kind = info.compute_type if info.compute_type.is_float else info.dtype
                raise InvalidArguments(f"indices must be integers, not {kind}")
        checked_axis(max(self.axes), len(table))
        looked = broadcast([info.shape for info in indices])
        kept, end = [dim for dim in range(len(table)) if dim not in self.axes], self.place + len(looked)
        shape = (*(table[d] for d in kept[: self.place]), *looked, *(table[d] for d in kept[self.place :]))
        loops = {dim: along(n + len(looked) * (n >= self.place)) for n, dim in enumerate(kept)}
        at = tuple(loops.get(dim, Index()) for dim in range(len(table)))
        return shape, [at, *(aligned(len(info.shape), end) for info in indices)]

    def _layout(self, shape: Shape, sources: Sequence[ValueInfo]) -> str | None:
        return None

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        info = super().infer(inputs)
        like = next((each for each in inputs[1:] if each.shape == info.shape and each.shape), None)
        return info._replace(layout=like.layout) if like and not self.layout else info

    def limits(self, inputs: Sequence[ValueInfo]) -> Sequence[RangeLimit]:
        extents = [(axis, inputs[0].shape[axis]) for axis in self.axes]
        return [
            RangeLimit(source, -extent * self.from_end, extent - 1, _BadIndex(axis))
            for source, (axis, extent) in enumerate(extents, 1)
            if not (self.clips and extent)
        ]

    def lower(self, mode: ComputeMode, *inputs: Any) -> Element:
        table, count = inputs[0], len(inputs) // 3
        distances, valid = [], []
        for n, source in enumerate(inputs[1 : 1 + count]):
            index = source.exact().to(S64)
            extent, stride = table.axis(*inputs[1 + count + 2 * n :][:2], index.value.type)
            at = index.value.resized(extent.type, signed=True)
            if self.clips:
                at = at_most(at_least(at, 0), extent - 1)
            elif index.low < 0 and self.from_end:
                at = select(at < 0, at + extent, at)
            valid.append(at.ult(extent))
            distances.append(at * stride)
        distance, inside = sum(distances[1:], distances[0]), functools.reduce(operator.and_, valid)
        nothing = floating(distance.op("sitofp", "f32").like(math.nan)).to(
            table.dtype if table.dtype.is_float else S64
        )
        if self.empty:
            return nothing
        if self.clips:
            return table.fetch(distance)
        return choose(inside, table.fetch(select(inside, distance, 0)), nothing, table.dtype)

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        return 5 * (len(inputs) - 1)


class SearchSorted(Lookup):
    """How many entries of a sorted vector come before each element of the second input. NaN comes last."""

    kind = "search"
    after_equals: bool
    steps: int = 0

    @property
    def narrows(self) -> bool:
        return True

    def fitted(self, extents: Sequence[int]) -> Lookup:
        return replace(self, steps=next(n for n in range(64) if extents[0] < 1 << n))

    def _type(self, sources: Sequence[ValueInfo]) -> DataType:
        return S64

    def _geometry(self, inputs: Sequence[ValueInfo]) -> ShapeAndMaps:
        if len(inputs[0].shape) != 1:
            raise InvalidArguments(f"a sorted table is a vector, not of shape {inputs[0].shape}")
        rank = len(inputs[1].shape)
        maps: list[IndexMap] = [(Index(),), aligned(rank, rank)]
        return inputs[1].shape, maps

    def _layout(self, shape: Shape, sources: Sequence[ValueInfo]) -> str | None:
        return sources[1].layout

    def lower(self, mode: ComputeMode, *inputs: Any) -> Element:
        table, x, *sizes = inputs
        extent, stride = table.axis(*sizes, "i32")

        def precedes(a: Source, b: Source) -> Value:
            if mode.exact:
                return arithmetic.compare(operator.lt, a.exact(), b.exact(), BOOL).truth()
            first, second = (each.real(mode.real) for each in (a, b))
            return ~(second <= first) & ~first.is_nan()

        count = extent.like(0)
        for step in reversed(range(self.steps)):
            further = at_most(count + (1 << step), extent)
            entry = table.fetch((further - 1) * stride)
            count = select(~precedes(x, entry) if self.after_equals else precedes(entry, x), further, count)
        return integer(count, 0, table.entries or S64.bounds[1], S64)

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        return 24
