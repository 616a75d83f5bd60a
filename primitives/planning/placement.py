"""Follows index maps from a stage's outputs to what is in memory, and says where each operand then lies."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ...memory.desc import MemoryDesc, factors, has_spare_half, origin
from ..graph.dataflow import Dataflow
from ..graph.indexing import Frame, Index, IndexMap, compose, identity
from ..graph.node import Shape
from ..graph.reductions import Reduce
from ..scalar.expression import Operand
from .boxes import FLAT, Track, View, position
from .lowering import Apply, Term


class _StraddleError(Exception):
    """The part spans several inputs of a node, and must be cut along a loop."""

    def __init__(self, node: int, loop: int, cuts: list[int]) -> None:
        self.node, self.loop, self.cuts = node, loop, cuts


class SeamError(Exception):
    """A row would span several inputs of a node."""

    def __init__(self, node: int) -> None:
        self.node = node


class Part:
    """A range of a stage's indices in which each concat reads one input, and the expression there."""

    def __init__(
        self, flow: Dataflow, stored: Mapping[int, Operand], frame: Frame, starts: Shape, shape: Shape
    ) -> None:
        self._flow, self._stored, self.frame = flow, stored, frame
        self.shape, self.here = shape, identity(starts)
        self.terms: list[Term] = []
        self.numbers: dict[tuple[int, IndexMap], int] = {}  # the term of each (node, index map), in order

    def placed(self, at: IndexMap, shape: Shape) -> IndexMap:
        """How a tensor is indexed here, if the whole stage indexes it by `at`."""
        return compose(at, self.here, shape)

    def term(self, node: int, at: IndexMap) -> int:
        if (node, at) not in self.numbers:
            operand = self._stored.get(node)
            term = operand._replace(varies=self.frame.varies(at)) if operand else self._applied(node, at)
            self._add(node, at, term)
        return self.numbers[node, at]

    def _add(self, node: int, at: IndexMap, term: Term) -> int:
        self.numbers[node, at] = len(self.terms)
        self.terms.append(term)
        return self.numbers[node, at]

    def _applied(self, number: int, at: IndexMap) -> Apply:
        infos, sources, node = self._flow.infos, self._flow.sources[number], self._flow.nodes[number]
        info = infos[number]
        if isinstance(node, Reduce) and info.frame and info.frame.is_empty:
            unread = self._add(number, (Index(start=-1), *at), Operand(infos[sources[0]].held))
            return Apply(replace(node, empty=True), info.mode, (unread,))
        if info.frame:  # the partition has seen to it that this is the stage's own frame and row
            at = self.here
        read = [self._chosen(number, at[info.axis])] if info.seams else range(len(sources))
        inputs = (self.term(sources[n], compose(info.maps[n], at, infos[sources[n]].shape)) for n in read)
        return Apply(node, info.mode, tuple(inputs))

    def _chosen(self, node: int, index: Index) -> int:
        seams = self._flow.infos[node].seams
        ends = index.at(0), index.at(0 if index.loop is None else self.shape[index.loop] - 1)
        first, last = sorted(bisect.bisect_right(seams, end) for end in ends)
        if index.loop is None or first == last:
            return first - 1
        inside = sorted(map(index.crossing, seams[first:last]))
        raise _StraddleError(node, index.loop, [0, *inside, self.shape[index.loop]])

    def reader(self, term: int) -> int:
        """The first node that takes a term."""
        pairs = zip(self.numbers, self.terms, strict=True)
        return next(node for (node, _), each in pairs if isinstance(each, Apply) and term in each.inputs)


def parts(
    flow: Dataflow, stored: Mapping[int, Operand], frame: Frame, nodes: Sequence[tuple[int, IndexMap]]
) -> Iterator[tuple[Part, list[int]]]:
    """The parts of a frame's indices, each with the terms of some nodes that it indexes."""
    pending = [] if 0 in frame.shape else [((0,) * len(frame.shape), frame.shape)]
    while pending:
        starts, shape = pending.pop()
        part = Part(flow, stored, frame, starts, shape)
        try:
            terms = [part.term(node, part.placed(at, flow.infos[node].shape)) for node, at in nodes]
        except _StraddleError as straddle:
            d = straddle.loop
            if frame.block[d] != 1:
                raise SeamError(straddle.node) from None
            for low, high in reversed(list(itertools.pairwise(straddle.cuts))):
                moved = (*starts[:d], starts[d] + low, *starts[d + 1 :])
                pending += [(moved, (*shape[:d], high - low, *shape[d + 1 :]))] * (low < high)
        else:
            yield part, terms


def view(desc: MemoryDesc | None, at: IndexMap, rank: int) -> View:
    """Where a tensor lies along `rank` loops. A number lies nowhere."""
    tracks, offset = [Track(FLAT)] * rank, 0 if desc is None else origin(desc)
    for dim, (loop, start, step, divisor) in enumerate(at):
        assert desc is not None
        digits = ((divisor, 0),) * (divisor > 1) + factors(desc, dim)
        if loop is None:
            offset += position(digits, start)
        else:
            tracks[loop] = Track(digits, start, step)
    return View(offset, tuple(tracks))


def padding(desc: MemoryDesc) -> Iterator[tuple[Shape, View]]:
    """The ranges of a tensor's buffer that must be zero."""
    shape, padded, rank = desc.shape, desc.padded_shape, len(desc.shape)
    for dim in range(rank):
        if padded[dim] > shape[dim]:
            starts = [shape[dim] * (d == dim) for d in range(rank)]
            yield (
                (*shape[:dim], padded[dim] - shape[dim], *padded[dim + 1 :]),
                view(desc, identity(starts), rank),
            )
    if has_spare_half(desc):
        yield (), View(math.prod(padded), ())


def same_places(a: MemoryDesc, b: MemoryDesc) -> bool:
    """Whether each index has one offset in both."""
    if (a.shape, a.padded_shape, a.dtype.bits) != (b.shape, b.padded_shape, b.dtype.bits):
        return False
    dims = (dim for dim, extent in enumerate(a.padded_shape) if extent > 1)
    return origin(a) == origin(b) and all(factors(a, dim) == factors(b, dim) for dim in dims)
