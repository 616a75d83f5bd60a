"""Adds the passes of a band to a graph: the nodes for its taps and weights, and the `Band`s that use them.

A **pass** takes one or several axes at once, and is one kernel. It unrolls its taps if they are few.
Otherwise it has one axis, and loops over the taps, so that the same kernel serves any number of them.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from ...memory.desc import MemoryDesc
from ...memory.dtypes import F64, S32, S64, DataType
from ...memory.tags import Layout, parse_layout
from ..graph.bands import Band, BandRule, BandTaps
from ..graph.dataflow import Dataflow
from ..graph.formulas import ElementFormula
from ..graph.indexing import broadcast_map, compose
from ..graph.lookups import Iota
from ..graph.pointwise import Stored
from ..graph.views import Slice, SliceItem, ViewNode
from ..scalar.bands import BandTerms
from ..scalar.elements import Element, stored
from .cost import Machine
from .offsets import offset_in

MAX_UNROLLED = 8  # taps along one axis
_MAX_PASS_TAPS = 27  # along all the axes of a pass
_INTEGER_TYPES = {"i32": S32, "i64": S64}


class AxisBand(NamedTuple):
    """The band along one axis. Its extents and its count may be symbolic."""

    axis: int
    rule: BandRule
    read_extent: int
    own_extent: int
    tap_count: int  # of each result
    is_unrolled: bool
    advance: int  # about how far the first tap moves from one result to the next
    weights: int | None = None  # the value that holds them, if the kernel is not to compute them
    results: tuple[int, int] | None = None  # the start and the stop of those to compute, if not all
    origin: int = 0  # the index that the first element of the tensor which is read stands for


def index_register(*extents: int) -> str:
    """Return the narrower register that is safe for sums of a few indices below these."""
    return "i32" if all(extent < 1 << 28 for extent in extents) else "i64"


def passes_of(bands: Sequence[AxisBand]) -> Iterator[list[AxisBand]]:
    """Gather bands into passes, in their order. The axes of a pass ascend."""
    current: list[AxisBand] = []
    for band in bands:
        together = [*current, band]
        is_unrolled = all(each.is_unrolled for each in together)
        if current and not (is_unrolled and math.prod(each.tap_count for each in together) <= _MAX_PASS_TAPS):
            yield sorted(current, key=lambda each: each.axis)
            current = []
        current.append(band)
    if current:
        yield sorted(current, key=lambda each: each.axis)


def _first_tap(origin: Element, *sizes: Element, rule: BandRule) -> Element:
    first = rule.first(rule.options, *(size.value.resized(rule.register) for size in sizes))
    return stored(first - origin.value.resized(rule.register), _INTEGER_TYPES[rule.register])


def _tap_index(number: Element, *sizes: Element, rule: BandRule) -> Element:
    first = rule.first(rule.options, *(size.value.resized(rule.register) for size in sizes))
    return stored(first.resized("i64") + number.value * rule.step, S64)


def _weight(*indices_and_extents: Element, rule: BandRule) -> Element:
    return rule.weight(rule.options, *(x.value.resized(rule.register) for x in indices_and_extents))


class PassBuilder:
    """A pass builder adds the nodes of one pool or resampling to a graph, and returns their numbers."""

    def __init__(self, flow: Dataflow, name: str, machine: Machine) -> None:
        self.flow, self._name, self._machine = flow, name, machine
        self._first_value = len(flow.nodes)
        self._iotas: dict[Hashable, int] = {}

    def size(self, band: AxisBand, field: str) -> int:
        """Add a field of a band as an s64 of rank 0. It is a counter, and so is not compiled in."""
        size = getattr(band, field)
        return self.flow.add(Slice((size,)), self._iota(band, field, size + 1))

    def _iota(self, band: AxisBand, purpose: str, count: int) -> int:
        """Add an `Iota` once for each purpose. Two that merged by chance would change the program."""
        key = band.axis, band.rule, purpose
        if key not in self._iotas:
            self._iotas[key] = self.flow.append(Iota(count))
        return self._iotas[key]

    def computes_band(self, value: int) -> bool:
        """Return whether a value follows from a band that is not stored."""
        node = self.flow.nodes[value]
        if isinstance(node, Band | Stored) or value < self._first_value:
            return isinstance(node, Band)
        return any(map(self.computes_band, self.flow.sources[value]))

    def formula(
        self, function: Callable[..., Element], dtype: DataType, *inputs: int, **options: Hashable
    ) -> int:
        return self.flow.add(
            ElementFormula(self._name, function, tuple(options.items()), dtype=dtype), *inputs
        )

    def stored(self, value: int, layout: str | None = None) -> int:
        """Add a value that is stored, unless it is so already."""
        is_there = isinstance(self.flow.nodes[value], Stored) and layout in (
            None,
            self.flow.infos[value].layout,
        )
        return value if is_there else self.flow.add(Stored(layout=layout), value)

    def indices(self, band: AxisBand) -> int:
        """Add the vector of the indices of the results that a band computes."""
        indices = self._iota(band, "indices", band.own_extent)
        return self.flow.add(Slice((SliceItem(*band.results),)), indices) if band.results else indices

    def _extents(self, band: AxisBand) -> list[int]:
        return [self.size(band, "read_extent"), self.size(band, "own_extent")]

    def first_taps(self, band: AxisBand) -> int:
        """Add the vector of each result's first tap, counted from the band's origin."""
        sizes = self.indices(band), *self._extents(band), self.size(band, "tap_count")
        dtype = _INTEGER_TYPES[band.rule.register]
        return self.formula(_first_tap, dtype, self.size(band, "origin"), *sizes, rule=band.rule)

    def tap_indices(self, band: AxisBand) -> int:
        """Add the matrix of the taps' indices, with a row for each tap and a column for each result."""
        numbers = self.flow.add(Slice((SliceItem(), None)), self._iota(band, "numbers", band.tap_count))
        sizes = self.indices(band), *self._extents(band), self.size(band, "tap_count")
        return self.formula(_tap_index, S64, numbers, *sizes, rule=band.rule)

    def weights(self, band: AxisBand, dtype: DataType = F64) -> int:
        """Add the matrix of the weights at those taps."""
        inputs = self.tap_indices(band), self.indices(band), *self._extents(band)
        return self.formula(_weight, dtype, *inputs, rule=band.rule)

    def add_pass(
        self,
        combine: Callable[[BandTerms, DataType], Element],
        dtype: DataType,
        sources: Sequence[int],
        bands: Sequence[AxisBand],
    ) -> int:
        """Add one pass over some tensors of one shape. Its result has the layout of the first."""
        layout = self._layout_with_long_rows(sources[0], bands)
        if layout is not None:
            # An earlier pass keeps its own layout, or its taps would no longer be runs.
            sources = [self.stored(source) if self.computes_band(source) else source for source in sources]
            sources = [self.stored(source, layout) for source in sources]
        taps: list[BandTaps] = []
        vectors: list[int] = []
        for band in bands:
            unrolled = operator.index(band.tap_count) if band.is_unrolled else 0
            advance = next(n for n in (1, 2, 4) if n == 4 or band.advance <= n) if unrolled else 2
            taps.append(
                BandTaps(unrolled, band.rule.step, advance, band.rule if band.weights is None else None)
            )
            indices, count = self.indices(band), self.size(band, "tap_count")
            first = self.first_taps(band)
            if band.weights is not None:
                first = self.stored(first)
            vectors += first, indices, count, self.size(band, "own_extent")
        weights = [self.stored(band.weights) for band in bands if band.weights is not None]
        axes = tuple(band.axis for band in bands)
        node = Band(axes, self._name, combine, tuple(taps), len(sources), dtype=dtype)
        result = self.flow.add(node, *sources, *weights, *vectors)
        return result if layout is None else self.stored(result)

    def add_passes(
        self,
        combine: Callable[[BandTerms, DataType], Element],
        dtype: DataType,
        source: int,
        bands: Sequence[AxisBand],
    ) -> int:
        """Add the passes that apply some bands in turn."""
        layout = self.flow.infos[source].layout
        for in_pass in passes_of(bands):
            source = self.add_pass(combine, dtype, [self.in_layout(source, layout)], in_pass)
        return source

    def in_layout(self, value: int, layout: str | None) -> int:
        return value if self.flow.infos[value].layout == layout else self.stored(value, layout)

    def _layout_with_long_rows(self, source: int, bands: Sequence[AxisBand]) -> str | None:
        """Return the layout to copy the source to for a loop over taps, or None if it will do as it is.

        A loop is quick if each tap is a run of whole vectors. If too little lies inside its axis for that,
        the nearest long axis outside it is moved inside. So an image (h, w, c) becomes (w, c, h).
        """
        info, min_run = self.flow.infos[source], self._machine.min_run
        if bands[0].is_unrolled or min_run == 1:
            return None
        order, blocks = parse_layout(info.layout or "", len(info.shape))
        depth = order.index(bands[0].axis)
        inner_dims = order[depth + 1 :]
        if (
            math.prod(info.shape[dim] for dim in inner_dims) * math.prod(size for _, size in blocks)
            >= min_run
        ):
            return None if blocks or self._has_run(source, inner_dims, min_run) else info.layout
        long_dims = [dim for dim in order[:depth] if info.shape[dim] >= min_run]
        if not long_dims:
            return None
        return Layout((*(dim for dim in order if dim != long_dims[-1]), long_dims[-1])).tag

    def _has_run(self, value: int, dims: Sequence[int], length: int) -> bool:
        """Return whether so many elements of a value lie side by side along some axes, the last first."""
        flow, shape = self.flow, self.flow.infos[value].shape
        at = broadcast_map(len(shape), len(shape))
        while isinstance(flow.nodes[value], ViewNode):
            (source,) = flow.sources[value]
            value, at = source, compose(flow.infos[value].maps[0], at, flow.infos[source].shape)
        spec = flow.inputs.get(value)
        desc = spec if isinstance(spec, MemoryDesc) else flow.infos[value].desc
        strides, run = dict(offset_in(desc, at).terms), 1
        for dim in reversed(dims):
            if run < length and shape[dim] > 1:
                if strides.get(dim) != run * desc.dtype.width:
                    return False
                run *= shape[dim]
        return True
