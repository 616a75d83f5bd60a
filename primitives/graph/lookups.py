"""Nodes that use an index as a value (`Iota`), or a value as an index (the lookups).

A lookup reads a *table*, which is a tensor in memory, at positions that are known only at run time. Its index
map to the table covers the axes that are read as usual, and is 0 along those that are looked up. The program
then fetches the element at a computed *distance* from there, which is the sum of each index times its axis's
stride. Extents and strides reach the program as run-time counters, so one program serves every shape.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from ...memory.checks import checked_shape
from ...memory.dtypes import BOOL, S64, DataType
from ...memory.errors import InvalidArguments, OutOfRange
from ..scalar import arithmetic
from ..scalar.elements import Element, Source, choose, floating, integer, stored
from ..scalar.expression import Value, at_least, at_most, constant, select
from ..scalar.program import TapOffset, record_fetch
from .axes import broadcast, checked_axis
from .indexing import Index, IndexMap, broadcast_map, loop_index
from .node import ComputeMode, Node, RangeLimit, Shape, ValueInfo
from .pointwise import Pointwise, ShapeAndMaps

STRIDE_BIAS = 1 << 62  # is added to each stride of a table, since a counter cannot be negative


class LookupTable(NamedTuple):
    """What a lookup's `lower` gets for its table, in place of an element."""

    dtype: DataType
    base: Value  # the table's operand in the program, from which distances are measured
    entries: int = 0  # the extent of a short, contiguous table that is compiled into the kernel, or else 0

    def extent_and_stride(self, extent: Element, stride: Element, register: str) -> tuple[Value, Value]:
        """Return an axis's extent and stride, from their counters.

        Those of a short table are constants instead, of the type `register`.
        """
        if not self.entries:
            return extent.value, stride.value - STRIDE_BIAS
        entries = constant(self.base.builder, register, self.entries)
        return entries, entries.like(self.dtype.width)

    def fetch(self, distance: Value, tap: TapOffset | None = None) -> Element:
        """Load the element at a distance from the base, in the units of the strides."""
        return stored(record_fetch(self.base, distance.resized("i64", signed=True), tap), self.dtype)


class Generated(Node):
    """The base of the nodes that have no inputs. `lower` is given the index along the first axis."""

    may_fuse_with_reduction = False

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        return 2


class Iota(Generated):
    """Gives the s64 vector `0, 1, ..., count - 1`."""

    kind = "arange"
    count: int

    @property
    def without_extents(self) -> Node:
        return Iota(0)

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        return ValueInfo(checked_shape((self.count,)), S64, ComputeMode(S64), "a")

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        return inputs[0].as_element()


class Lookup(Pointwise):
    """The base of the nodes whose first inputs are tables.

    `lower` gets a `LookupTable` for each, then an element of each other input, and then two counters for each
    axis of `table_axes`: its extent and its stride.
    """

    may_fuse_with_reduction = False
    reads_anywhere: ClassVar[bool] = True  # whether neighbouring results may read entries that lie far apart
    axes: tuple[int, ...]  # the first table's axes that are looked up, of which none is negative

    @property
    def table_axes(self) -> list[tuple[int, ...]]:
        """For each table, the axes that are looked up."""
        return [self.axes]

    @property
    def has_loop(self) -> bool:
        """Whether the node fetches in a loop, where no engine needs to know how vectors are aligned."""
        return False

    def for_extents(self, extents: Sequence[int]) -> Lookup:
        """Return the node to lower, for a table that has these extents along `axes`."""
        return self


@dataclass(frozen=True)
class _BadIndex:
    """The `RangeLimit.error` of an index. It is a record, so two for one axis are equal."""

    axis: int

    def __call__(self, index: int, high: int) -> Exception:
        return OutOfRange(f"index {index} is out of range for axis {self.axis}, whose extent is {high + 1}")


def index_limits(
    first_position: int, axes: Sequence[int], extents: Sequence[int], from_end: bool
) -> list[RangeLimit]:
    """Return the limits of the indices into some axes, which are a node's inputs from one position on."""
    return [
        RangeLimit(position, -extent if from_end else 0, extent - 1, _BadIndex(axis))
        for position, (axis, extent) in enumerate(zip(axes, extents, strict=True), first_position)
    ]


def index_on_axis(given: Element, extent: Value, from_end: bool) -> Value:
    """Return an index in the register of its axis's extent. With `from_end`, -1 becomes the last."""
    index = given.value.resized(extent.type, signed=True)
    return select(index < 0, index + extent, index) if from_end and given.low < 0 else index


class Take(Lookup):
    """Gathers from a table, as NumPy's advanced indexing does.

    The inputs are the table, and then an integer tensor of indices for each of `axes`. The indices broadcast
    together, and their dimensions go at `place` among the table's remaining ones. For example, with
    `axes=(1,)` and `place=1`, a table of shape (4, 9, 6) and 5 indices give the shape (4, 5, 6). The map to
    the table is `(i, 0, k)`, and the map to the indices is `(j,)`.

    An index that is out of range fails the node's `limits`. A GPU raises that error only later, so the kernel
    must be safe all the same: for such an index it gives NaN, or 0 for integers.
    """

    kind = "take"
    only_moves = True
    place: int
    clips: bool = False  # whether an index is clamped to the axis instead, so that a negative one means 0
    from_end: bool = True  # whether a negative index counts from the end, rather than being out of range
    checks: bool = True  # if false, an index that is out of range is no error
    empty: bool = False  # whether the table has nothing to fetch; `for_extents` sets this

    def for_extents(self, extents: Sequence[int]) -> Lookup:
        return replace(self, empty=0 in extents)

    def _data_inputs(self, inputs: Sequence[ValueInfo]) -> Sequence[ValueInfo]:
        return inputs[:1]

    def _shape_and_maps(self, inputs: Sequence[ValueInfo]) -> ShapeAndMaps:
        table_shape, indices = inputs[0].shape, inputs[1:]
        for info in indices:
            if info.dtype.is_float or info.compute_type.is_float or info.dtype is BOOL:
                actual = info.compute_type if info.compute_type.is_float else info.dtype
                raise InvalidArguments(f"indices must be integers, not {actual}")
        checked_axis(max(self.axes), len(table_shape))
        index_shape = broadcast([info.shape for info in indices])
        kept_dims = [dim for dim in range(len(table_shape)) if dim not in self.axes]
        kept_shape = tuple(table_shape[dim] for dim in kept_dims)
        shape = kept_shape[: self.place] + index_shape + kept_shape[self.place :]

        table_map = [Index()] * len(table_shape)
        for position, dim in enumerate(kept_dims):
            table_map[dim] = loop_index(position if position < self.place else position + len(index_shape))
        index_maps = [broadcast_map(len(info.shape), self.place + len(index_shape)) for info in indices]
        return shape, [tuple(table_map), *index_maps]

    def _default_layout(self, shape: Shape, data: Sequence[ValueInfo]) -> str | None:
        return None

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        info = super().infer(inputs)
        # By default, the result takes the layout of the first tensor of indices that has its shape.
        for indices in inputs[1:]:
            if indices.shape == info.shape and indices.shape:
                return info if self.layout else info._replace(layout=indices.layout)
        return info

    def limits(self, inputs: Sequence[ValueInfo]) -> Sequence[RangeLimit]:
        if not self.checks:
            return ()
        extents = [inputs[0].shape[axis] for axis in self.axes]
        limits = index_limits(1, self.axes, extents, self.from_end)
        # Any index can be clamped, unless the axis is empty.
        return [limit for limit, extent in zip(limits, extents, strict=True) if not (self.clips and extent)]

    def lower(self, mode: ComputeMode, *inputs: Any) -> Element:
        table: LookupTable = inputs[0]
        indices, counters = inputs[1 : 1 + len(self.axes)], inputs[1 + len(self.axes) :]
        distances, range_tests = [], []
        for source, extent_counter, stride_counter in zip(
            indices, counters[::2], counters[1::2], strict=True
        ):
            given = source.as_element().to(S64)
            extent, stride = table.extent_and_stride(extent_counter, stride_counter, given.value.type)
            index = index_on_axis(given, extent, self.from_end and not self.clips)
            if self.clips:
                index = at_most(at_least(index, 0), extent - 1)
            range_tests.append(index.ult(extent))  # As an unsigned number, a negative index is too large.
            distances.append(index * stride)
        distance = sum(distances[1:], distances[0])
        in_range = functools.reduce(operator.and_, range_tests)

        nan = floating(distance.op("sitofp", "f32").like(math.nan))
        filler = nan.to(table.dtype if table.dtype.is_float else S64)  # As an integer, NaN is 0.
        if self.empty:
            return filler
        if self.clips:
            return table.fetch(distance)
        return choose(in_range, table.fetch(select(in_range, distance, 0)), filler, table.dtype)

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        return 5 * len(self.axes)


class SearchSorted(Lookup):
    """Counts the entries of a sorted vector that come before each element of x, as `np.searchsorted` does.

    The inputs are the vector and x. NaN is sorted last.

    The search is binary, with a fixed number of steps and no branch. Each step tries to add a power of two to
    the count, from the greatest down, and keeps it if the last entry so counted comes before x. To find 35 in
    [10, 20, 30, 40, 50], it tries the counts 4 (no: 40), 2 (yes: 20) and 3 (yes: 30), and gives 3.
    """

    kind = "search"
    after_equals: bool  # whether entries that equal x come before it, as with NumPy's `side="right"`
    steps: int = 0  # the number of bits in the vector's length; `for_extents` sets this

    @property
    def always_narrows(self) -> bool:
        return True

    def for_extents(self, extents: Sequence[int]) -> Lookup:
        # Unlike `bit_length`, comparisons do not pin a symbolic extent to one value.
        return replace(self, steps=next(bits for bits in range(64) if extents[0] < 1 << bits))

    def _default_type(self, data: Sequence[ValueInfo]) -> DataType:
        return S64

    def _shape_and_maps(self, inputs: Sequence[ValueInfo]) -> ShapeAndMaps:
        if len(inputs[0].shape) != 1:
            raise InvalidArguments(f"a sorted table is a vector, not of shape {inputs[0].shape}")
        rank = len(inputs[1].shape)
        maps: list[IndexMap] = [(Index(),), broadcast_map(rank, rank)]
        return inputs[1].shape, maps

    def _default_layout(self, shape: Shape, data: Sequence[ValueInfo]) -> str | None:
        return data[1].layout

    def lower(self, mode: ComputeMode, *inputs: Any) -> Element:
        table: LookupTable = inputs[0]
        x, extent_counter, stride_counter = inputs[1:]
        extent, stride = table.extent_and_stride(extent_counter, stride_counter, "i32")

        def is_less(a: Source, b: Source) -> Value:
            if mode.in_integers:
                return arithmetic.compare(operator.lt, a.as_element(), b.as_element(), BOOL).truth()
            first, second = a.as_float(mode.float_register), b.as_float(mode.float_register)
            return ~(second <= first) & ~first.is_nan()

        count = extent.like(0)
        for bit in reversed(range(self.steps)):
            candidate = at_most(count + (1 << bit), extent)
            entry = table.fetch((candidate - 1) * stride)
            comes_before = ~is_less(x, entry) if self.after_equals else is_less(entry, x)
            count = select(comes_before, candidate, count)
        return integer(count, 0, table.entries or S64.bounds[1], S64)

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        return 24
