"""The node that combines runs of neighbours, which the planner puts in place of pools and resamplings.

`scalar/bands.py` says what a band is.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from ...memory.dtypes import DataType
from ..scalar.bands import BandAxis, BandTerms, TapNumber
from ..scalar.elements import Element
from ..scalar.expression import Value
from ..scalar.program import TapHint, TapOffset
from .indexing import Index, IndexMap, loop_index
from .lookups import Lookup, LookupTable
from .node import ComputeMode, Shape, ValueInfo
from .pointwise import ShapeAndMaps

_MAX_COST = 40  # leaves half of a kernel's budget to what follows


class BandRule(NamedTuple):
    """A rule says where the taps of a band lie along one axis, and what they weigh.

    Its functions take integers in `register`. The *read extent* is that of the tensor which is read, and the
    *own extent* that of the result.
    """

    # (options, result's index, read extent, own extent, count of taps) -> index of the first tap
    first: Callable[..., Value]
    # (options, tap's index, result's index, read extent, own extent) -> weight
    weight: Callable[..., Element]
    options: Hashable
    register: str
    step: int = 1  # from one tap's index to the next


class BandTaps(NamedTuple):
    """How a `Band` takes its taps along one axis."""

    unrolled: int  # their count, or 0 if a loop takes as many as an input says
    step: int
    advance: int  # about how far the first tap moves from one result to the next; only speed depends on it
    rule: BandRule | None  # computes each weight in the kernel; without it, they are read from a table


class Band(Lookup):
    """Computes `combine` of the taps that each result has along `axes`. The inputs are, in this order:

    - `sources` tensors of one shape, which are read at the taps;
    - for each axis without a rule, a matrix of weights with a row for each tap and a column for each result;
    - for each axis, the vector of each result's first tap, the vector of the results' indices, the number of
      taps, and the result's extent.

    No tap may lie outside its axis, as nothing tests that.
    """

    reads_anywhere = False
    name: str  # of the operation that it is a step of
    combine: Callable[[BandTerms, DataType], Element]
    taps: tuple[BandTaps, ...]
    sources: int = 1

    @property
    def label(self) -> str:
        return self.name

    @property
    def table_axes(self) -> list[tuple[int, ...]]:
        return [self.axes] * self.sources + [(0,) for taps in self.taps if taps.rule is None]

    @property
    def has_loop(self) -> bool:
        return not all(taps.unrolled for taps in self.taps)

    def _data_inputs(self, inputs: Sequence[ValueInfo]) -> Sequence[ValueInfo]:
        return inputs[:1]

    def _default_layout(self, shape: Shape, data: Sequence[ValueInfo]) -> str | None:
        return data[0].layout

    def _shape_and_maps(self, inputs: Sequence[ValueInfo]) -> ShapeAndMaps:
        shape = list(inputs[0].shape)
        for axis, first in zip(self.axes, inputs[len(self.table_axes) :: 4], strict=True):
            (shape[axis],) = first.shape
        source_map = tuple(Index() if dim in self.axes else loop_index(dim) for dim in range(len(shape)))
        maps: list[IndexMap] = [source_map] * self.sources
        for axis, taps in zip(self.axes, self.taps, strict=True):
            if taps.rule is None:
                maps.append((Index(), loop_index(axis)))
        for axis in self.axes:
            maps += (loop_index(axis),), (loop_index(axis),), (), ()
        return tuple(shape), maps

    def lower(self, mode: ComputeMode, *inputs: Any) -> Element:
        rank, table_count = len(self.axes), len(self.table_axes)
        tables, vectors = inputs[:table_count], inputs[table_count : table_count + 4 * rank]
        counters = iter(inputs[table_count + 4 * rank :])
        sizes = [  # for each table, the extent and the stride of each axis that is looked up
            [table.extent_and_stride(next(counters), next(counters), "i64") for _ in axes]
            for table, axes in zip(tables, self.table_axes, strict=True)
        ]
        firsts = [first.value for first in vectors[::4]]
        readers = [
            functools.partial(self._read, tables[n], firsts, [stride for _, stride in sizes[n]])
            for n in range(self.sources)
        ]
        weight_tables = zip(tables[self.sources :], sizes[self.sources :], strict=True)
        axes = []
        for n, taps in enumerate(self.taps):
            first, index, count, own_extent = (x.value for x in vectors[4 * n : 4 * n + 4])
            rule = taps.rule
            if rule is None:
                table, ((_, stride),) = next(weight_tables)
                weight = functools.partial(_stored_weight, table, stride)
            else:
                read_extent, _ = sizes[0][n]
                weight = functools.partial(_computed_weight, rule, first, (index, read_extent, own_extent))
            axes.append(BandAxis(taps.unrolled or count.resized("i32"), weight))
        zero = firsts[0].resized("i32").like(0)
        return self.combine(BandTerms(axes, readers, zero, mode.float_register), mode.result)

    def _read(
        self,
        table: LookupTable,
        firsts: Sequence[Value],
        strides: Sequence[Value],
        numbers: Sequence[TapNumber],
    ) -> Element:
        """Fetch the tap that has these numbers along the axes."""
        to_first, onwards, is_new = [], [], True
        for taps, first, stride, number in zip(self.taps, firsts, strides, numbers, strict=True):
            to_first.append(first.resized("i64") * stride)
            onwards.append(_as_i64(number, stride) * taps.step * stride)
            is_new &= isinstance(number, Value) or number >= taps.unrolled - taps.advance
        hint = TapHint(is_new, max(taps.advance for taps in self.taps))
        return table.fetch(
            functools.reduce(operator.add, to_first), TapOffset(functools.reduce(operator.add, onwards), hint)
        )

    def cost(self, info: ValueInfo, inputs: Sequence[ValueInfo]) -> int:
        return min(2 * math.prod(taps.unrolled or _MAX_COST for taps in self.taps), _MAX_COST)


def _as_i64(number: TapNumber, like: Value) -> Value:
    return like.like(number).resized("i64")


def _stored_weight(table: LookupTable, stride: Value, number: TapNumber) -> Element:
    offset = TapOffset(_as_i64(number, stride) * stride, TapHint(is_new=False, advance=1))
    return table.fetch(stride.like(0), offset)


def _computed_weight(rule: BandRule, first: Value, sizes: Sequence[Value], number: TapNumber) -> Element:
    first = first.resized(rule.register)
    tap = first + first.like(number).resized(rule.register) * rule.step
    return rule.weight(rule.options, tap, *(size.resized(rule.register) for size in sizes))
