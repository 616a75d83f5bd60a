"""Follows index maps from a stage's outputs to what is in memory, and cuts the stage up to suit them."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, NoReturn, cast

from ...memory.desc import MemoryDesc
from ...memory.dtypes import S64
from ...memory.symbolic import is_symbolic
from ..graph.dataflow import Dataflow
from ..graph.indexing import Domain, Index, IndexMap, Linear, Quotient, aligned, along, compose
from ..graph.joins import Padding
from ..graph.lookups import STRIDE_BIAS, Iota, Lookup
from ..graph.node import Seams, Shape, Spec
from ..graph.pointwise import Convert
from ..graph.reductions import Reduce
from ..scalar.expression import Operand, Role
from .boxes import MAX_WAYS, OperandView
from .lowering import Apply, Lowered
from .places import offset_in, view_of

SPARE_PARTS = 32  # that a kernel may have beyond one for each input of its concats
WOVEN_SIZE = 4096  # elements, from which a kernel that weaves is worth compiling
MOST_WOVEN, _WOVEN_TERMS, _WOVEN_OPERANDS = 16, 256, 48  # the most that it may write, compute and read


def _entries(extent: int) -> int:
    """A table's extent, if it is worth a kernel of its own: that of a code book, or of its midpoints."""
    if is_symbolic(extent) or not 1 < extent <= 256:
        return 0
    return extent if extent.bit_count() == 1 or (extent + 1).bit_count() == 1 else 0


class CannotFuseError(Exception):
    """A kernel cannot be placed until the graph is cut further.

    The first of `plain` that is not yet stored must be, and all of `loose` kept apart from reductions.
    """

    def __init__(self, plain: Sequence[int] = (), loose: Sequence[int] = ()) -> None:
        self.plain, self.loose = plain, loose


class PlacedValue(NamedTuple):
    """A value that a stage writes, how the stage's frame indexes it, and where it goes."""

    node: int
    at: IndexMap
    desc: MemoryDesc
    updates: int | None = None  # the input node whose memory that is


class Store(NamedTuple):
    """A term of a part, and where it goes in one of the stage's outputs."""

    output: int
    term: int
    view: OperandView


class _FramePart(NamedTuple):
    """Some of a frame's indices. Its loops are the frame's dimensions, and then any that were split off.

    If a short one is unrolled, each point stands for several indices.
    """

    shape: Shape
    heres: tuple[IndexMap, ...]

    def _with(self, loop: int, extent: int, index: Index, outer: Shape = ()) -> _FramePart:
        moved = [*aligned(len(self.shape), len(self.shape))]
        moved[loop] = index
        shape = (*self.shape[:loop], extent, *self.shape[loop + 1 :], *outer)
        return _FramePart(
            shape, tuple(tuple(each.through(tuple(moved)) for each in here) for here in self.heres)
        )

    def unrolled(self, loop: int) -> _FramePart:
        ways = self.cut(loop, range(1, self.shape[loop]))
        return _FramePart(ways[0].shape, tuple(here for way in ways for here in way.heres))

    def cut(self, loop: int, cuts: Sequence[int]) -> list[_FramePart]:
        ends = itertools.pairwise([0, *cuts, self.shape[loop]])
        return [self._with(loop, high - low, along(loop) + low) for low, high in ends if low < high]

    def split(self, loop: int, period: int) -> list[_FramePart]:
        count, rest = divmod(self.shape[loop], period)
        whole = self._with(loop, period, along(loop) + along(len(self.shape)) * period, (count,))
        return [whole, *[self._with(loop, rest, along(loop) + count * period)] * (rest > 0)]


class _UnevenError(Exception):
    """A part must become several. If it cannot, one of `culprits` is stored."""

    def __init__(self, pieces: Sequence[_FramePart], culprits: Sequence[int], cut: int | None = None) -> None:
        self.pieces, self.culprits, self.cut = pieces, culprits, cut


class Part:
    """Loops on which each concat reads one input and each operand has tracks, and the expression there."""

    def __init__(
        self, flow: Dataflow, stored: Mapping[int, Spec], domain: Domain, loops: _FramePart, folds: bool
    ) -> None:
        self._flow, self._stored, self._loops, (self.shape, self.heres) = flow, stored, loops, loops
        self.block = (*domain.block, *[1] * (len(self.shape) - len(domain.block)))
        self._folds = folds
        self.terms: list[Lowered] = []
        # Each term's node, and where that is read if known.
        self.visits: list[tuple[int, IndexMap | None]] = []
        self.views: dict[int, OperandView] = {}  # of the terms that are read
        self._numbers: dict[tuple[int, IndexMap], int] = {}
        self._path: list[int] = []

    def placed(self, at: IndexMap, shape: Shape) -> list[IndexMap]:
        """How a tensor is indexed in each way here, if the whole stage indexes it by `at`."""
        return [compose(at, here, shape) for here in self.heres]

    def weaves(self, loop: int, outputs: Sequence[PlacedValue]) -> bool:
        """Whether to unroll a loop that would be cut, so that each of many short runs is written whole."""
        most = MOST_WOVEN if isinstance(self._flow.nodes[outputs[0].node], Padding) else MAX_WAYS
        if self._folds or self.heres[1:] or self.shape[loop] > min(most, MOST_WOVEN // len(outputs)):
            return False
        for _, at, desc, _ in outputs:
            offset = offset_in(desc, self.placed(at, desc.shape)[0]).within(self.shape)
            if offset.quotients or desc.dtype.is_packed or (loop, desc.dtype.width) not in offset.terms:
                return False
        return math.prod(self.shape) >= WOVEN_SIZE

    @property
    def is_heavy(self) -> bool:
        return len(self.terms) > _WOVEN_TERMS or len(self.views) > _WOVEN_OPERANDS

    def term(self, node: int, at: IndexMap) -> int:
        if (node, at) not in self._numbers:
            self._path.append(node)
            spec = self._stored.get(node)
            if spec is None:
                number = self._add(node, at, self._applied(node, at))
            elif isinstance(spec, MemoryDesc):
                operand = Operand(
                    spec.dtype, varies=self._folds and Domain(self.shape, self.block).varies(at)
                )
                number = self._add(node, at, operand, offset_in(spec, at))
            else:
                number = self._add(node, at, Operand(spec, True), Index())
            self._numbers[self._path.pop(), at] = number
        return self._numbers[node, at]

    def _add(self, node: int, at: IndexMap | None, term: Lowered, offset: Index | None = None) -> int:
        if offset is not None:
            self.views[len(self.terms)] = self._view(offset)
        self.visits.append((node, at))
        self.terms.append(term)
        return len(self.terms) - 1

    def stores(self, outputs: Sequence[PlacedValue]) -> list[Store]:
        """Return the term and the view of every output in every way."""
        ways = [(n, way) for n, each in enumerate(outputs) for way in self.placed(each.at, each.desc.shape)]
        terms = [self.term(outputs[n].node, way) for n, way in ways]
        found = []
        for (n, way), term in zip(ways, terms, strict=True):
            self._path = [outputs[n].node]
            found.append(Store(n, term, self._view(offset_in(outputs[n].desc, way))))
        return found

    def _view(self, offset: Index) -> OperandView:
        found = view_of(offset, self.shape)
        return found if isinstance(found, OperandView) else self._without(found, self._culprits())

    def _culprits(self) -> list[int]:
        """A view that divides its indices does best on a row-major input, or else is stored itself."""
        path, infos = self._path[::-1], self._flow.infos
        pairs = itertools.pairwise(path)
        return [
            *(n for n, reader in pairs if any(i.quotients for at in infos[reader].maps for i in at)),
            *path,
        ]

    def _counter(self, node: int, index: Index) -> int:
        return self._add(node, None, Operand(S64, role=Role.COUNTER), index)

    def _applied(self, number: int, at: IndexMap) -> Apply:
        infos, sources, node = self._flow.infos, self._flow.sources[number], self._flow.nodes[number]
        info = infos[number]
        if isinstance(node, Reduce) and info.domain and info.domain.is_empty:
            unread = self._add(number, None, Operand(infos[sources[0]].compute_type))
            return Apply(replace(node, empty=True), info.mode, (unread,))
        if info.domain:  # the partition has seen to it that this is the stage's own frame and row
            (at,) = self.heres
        if self._folds and not node.folds_along:
            raise CannotFuseError([number], [number])
        if isinstance(node, Iota):
            return Apply(node.lowered, info.mode, (self._counter(number, at[0]),))

        def source(n: int) -> tuple[int, IndexMap]:
            return sources[n], compose(info.maps[n], at, infos[sources[n]].shape)

        if isinstance(node, Lookup):
            table, sizes = self._table(*source(0), node.axes)
            inputs = table, *(self.term(*source(n)) for n in range(1, len(sources))), *sizes
            return Apply(
                node.fitted([infos[sources[0]].shape[axis] for axis in node.axes]), info.mode, inputs
            )
        intervals = (self._interval(Seams(index.through(at), seams)) for index, seams in info.seams)
        read = [node.pick(intervals)] if info.seams else range(len(sources))
        return Apply(node.lowered, info.mode, tuple(self.term(*source(n)) for n in read))

    def _table(self, number: int, at: IndexMap, axes: Sequence[int]) -> tuple[int, list[int]]:
        """Its term, and those of each axis's extent and stride. It may be a view of what is stored."""
        infos, rank, node = self._flow.infos, len(self.shape), number
        extents = [infos[number].shape[axis] for axis in axes]
        at = tuple(along(rank + axes.index(dim)) if dim in axes else index for dim, index in enumerate(at))
        while node not in self._stored:
            (source,), (inner,) = self._flow.sources[node], infos[node].maps
            node, at = source, compose(inner, at, infos[source].shape)
        desc, grain = self._stored[node], 16
        assert isinstance(desc, MemoryDesc)
        offset = Index() if 0 in extents else offset_in(desc, at).within((*self.shape, *extents))
        if any(loop >= rank for quotient in offset.quotients for loop in quotient.dividend.loops):
            raise CannotFuseError([node, number])
        strides = [dict(offset.terms).get(rank + n, 0) for n in range(len(axes))]
        while any(stride % grain for stride in strides):
            grain //= 2
        own = offset.through((*aligned(rank, rank), *[Index()] * len(axes)))
        entries = _entries(extents[0]) if strides == [desc.dtype.width] else 0
        table = self._add(node, None, Operand(desc.dtype, role=Role.TABLE, grain=grain, entries=entries), own)
        sizes = (
            size for n, stride in zip(extents, strides, strict=True) for size in (n, stride + STRIDE_BIAS)
        )
        return table, [self._counter(node, Index(size)) for size in sizes]

    def _interval(self, seams: Seams) -> int:
        index = seams.of.within(self.shape) if seams.of.quotients else seams.of
        for quotient in index.quotients:
            self._without(quotient, self._path[::-1])
        first, last = (bisect.bisect_right(seams.at, end) for end in index.span(self.shape))
        return first if first == last else self._cut(index, seams.at[first:last], self._path[::-1])

    def _steepest(self, index: Index, culprits: Sequence[int]) -> tuple[int, int]:
        """The loop that moves an index the most, and its weight. A row is never cut."""
        moving = [term for term in cast(Linear, index.terms) if self.shape[term[0]] > 1]
        loop, weight = max(moving, key=lambda term: abs(term[1]))
        if self.block[loop] != 1:
            raise CannotFuseError(culprits)
        return loop, weight

    def _cut(self, index: Index, seams: Sequence[int], culprits: Sequence[int]) -> NoReturn:
        """Cut where the least and the greatest value that the other loops give the index cross each seam."""
        loop, weight = self._steepest(index, culprits)
        ends, extent = (index + along(loop) * -weight).span(self.shape), self.shape[loop]
        gaps = [seam - end for seam in seams for end in ends[: 1 + (ends[0] != ends[1])]]
        crossings = (-(-gap // weight) if weight > 0 else gap // weight + 1 for gap in gaps)
        cuts = sorted(cut for cut in crossings if 0 < cut < extent)
        raise _UnevenError(self._loops.cut(loop, cuts or [1]), culprits, loop)

    def _without(self, quotient: Quotient, culprits: Sequence[int]) -> NoReturn:
        """Split a loop where the quotient repeats, or else cut it where that first changes."""
        while inner := quotient.dividend.quotients:
            quotient = inner[0]
        index, divisor = quotient
        loop, weight = self._steepest(index, culprits)
        period = divisor // math.gcd(divisor, weight)
        if self.shape[loop] >= 2 * period:
            raise _UnevenError(self._loops.split(loop, period), culprits)
        self._cut(index, [(index.span(self.shape)[0] // divisor + 1) * divisor], culprits)

    def keeps(self, store: Store, output: PlacedValue) -> bool:
        """Return whether a store would only copy each element of an updated input onto itself."""
        if output.updates is None or self._folds:
            return False
        term, held = store.term, self._flow.infos[output.updates].compute_type
        while isinstance(step := self.terms[term], Apply):
            if type(step.node) is not Convert or step.mode.result is not held:
                return False
            (term,) = step.inputs
        return self.visits[term][0] == output.updates and self.views[term] == store.view

    def reader(self, term: int) -> int:
        """The first node that takes a term."""
        pairs = zip(self.visits, self.terms, strict=True)
        return next(node for (node, _), each in pairs if isinstance(each, Apply) and term in each.inputs)


def parts(
    flow: Dataflow, stored: Mapping[int, Spec], domain: Domain, outputs: Sequence[PlacedValue], folds: bool
) -> Iterator[tuple[Part, list[Store]]]:
    """Yield the parts of a frame's indices, each with what it stores to every output in every way.

    An output that updates an input is left out of the parts in which it keeps its value.
    """
    rank, count, most = len(domain.shape), 1, 0
    pending = [] if 0 in domain.shape else [_FramePart(domain.shape, (aligned(rank, rank),))]
    while pending:
        loops = pending.pop()
        part = Part(flow, stored, domain, loops, folds)
        try:
            stores = part.stores(outputs)
            changed = [store for store in stores if not part.keeps(store, outputs[store.output])]
            if loops.heres[1:] and (part.is_heavy or len(changed) < len(stores)):
                pending += [loops._replace(heres=(here,)) for here in loops.heres]
                continue
        except _UnevenError as uneven:
            woven = uneven.cut is not None and part.weaves(uneven.cut, outputs)
            pieces = [loops.unrolled(cast(int, uneven.cut))] if woven else uneven.pieces
            pending += reversed(pieces)
            count += len(pieces) - 1
            most = most or 4 * SPARE_PARTS + sum(len(s.at) + 1 for info in flow.infos for s in info.seams)
            if count > most:
                raise CannotFuseError(uneven.culprits) from None
        else:
            if changed:
                yield part, changed
