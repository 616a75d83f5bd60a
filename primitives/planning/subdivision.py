"""The loops of a part, and how to subdivide them when an index crosses a seam or keeps a quotient.

There are three ways to subdivide a loop `i` of extent 10:

    cut at 4      two parts: `i` for i < 4, and `4 + i` for i < 6
    split by 3    a part with one more loop, `i + 3 * j` for i, j < 3, and a part `9 + i` for the rest
    unroll        one part in which the loop has extent 1, and each point stands for all ten indices

Unrolling weaves, that is, interleaves: one program computes the parts that would alternate along a short
innermost axis. Each of the indices that a point then stands for is a *way*.

A loop that is cut into two equal halves may instead be *paired*: a point stands for `i` and `5 + i`, as two
ways that are stored apart. A rotary embedding then reads each element once, though both halves need it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, cast

from ..graph.indexing import Domain, Index, IndexMap, LinearTerms, Quotient, broadcast_map, loop_index
from ..graph.node import Shape
from .constraints import CannotFuseError


class PartLoops(NamedTuple):
    """The loops over a part of a domain: one for each of its dimensions, and then any that were split off."""

    shape: Shape
    block: tuple[int, ...]  # as in `Domain`: other than 1 for a loop that runs along the rows
    ways: tuple[IndexMap, ...]  # each maps these loops to the domain's indices; several if the part is woven
    is_paired: bool = False  # whether the ways are two halves, rather than neighbours

    @staticmethod
    def over(domain: Domain) -> PartLoops:
        """Return the loops over the whole of a domain."""
        rank = len(domain.shape)
        return PartLoops(domain.shape, domain.block, (broadcast_map(rank, rank),))

    def cut(self, loop: int, cuts: Sequence[int]) -> list[PartLoops]:
        """Return a part for each range of a loop between the sorted `cuts`, other than empty ones."""
        ranges = itertools.pairwise([0, *cuts, self.shape[loop]])
        return [
            self._substitute(loop, high - low, loop_index(loop) + low) for low, high in ranges if low < high
        ]

    def split(self, loop: int, period: int) -> list[PartLoops]:
        """Return a part that takes a loop in whole periods, under a new last loop, and one for any rest."""
        count, rest = divmod(self.shape[loop], period)
        new_counter = loop_index(len(self.shape))
        parts = [self._substitute(loop, period, loop_index(loop) + new_counter * period, (count,))]
        if rest > 0:
            parts.append(self._substitute(loop, rest, loop_index(loop) + count * period))
        return parts

    def unroll(self, loop: int) -> PartLoops:
        """Return the woven part that has a way for each index of a loop."""
        slices = self.cut(loop, range(1, self.shape[loop]))
        return slices[0]._replace(ways=tuple(way for part in slices for way in part.ways))

    def single_ways(self) -> list[PartLoops]:
        """Return a part for each way, which undoes a weave or a pair."""
        return [PartLoops(self.shape, self.block, (way,)) for way in self.ways]

    def _substitute(self, loop: int, extent: int, index: Index, new_extents: Shape = ()) -> PartLoops:
        """Return these loops with `index` for a loop's counter, a new extent for it, and any new loops."""
        rank = len(self.shape)
        counters = broadcast_map(rank, rank)
        substitution = (*counters[:loop], index, *counters[loop + 1 :])
        shape = (*self.shape[:loop], extent, *self.shape[loop + 1 :], *new_extents)
        ways = [tuple(old.substituted(substitution) for old in way) for way in self.ways]
        return PartLoops(shape, self.block + (1,) * len(new_extents), tuple(ways))


class MustSubdivideError(Exception):
    """A part must be replaced by `parts`. If that makes too many, one of the nodes `culprits` is stored."""

    def __init__(
        self, parts: Sequence[PartLoops], culprits: Sequence[int], cut_loop: int | None = None
    ) -> None:
        self.parts = parts
        self.culprits = culprits
        self.cut_loop = cut_loop  # if a loop was cut rather than split; it may be unrolled instead


def subdivide_at_seams(
    loops: PartLoops, index: Index, seams: Sequence[int], culprits: Sequence[int]
) -> MustSubdivideError:
    """Return the error that cuts a part in which an index, which has no quotient, crosses some seams.

    The loop that moves the index most is cut where the least and the greatest value that the other loops give
    the index cross each seam. For 4 * i + j with j < 4 and a seam at 10, those are i = 3 and i = 2. Only the
    part with i = 2 still crosses the seam, and it is cut along j in its turn.
    """
    loop, weight = _steepest_loop(loops, index, culprits)
    least, greatest = (index + loop_index(loop) * -weight).span(loops.shape)
    extremes = (least, greatest) if least != greatest else (least,)
    cuts = []
    for seam, extreme in itertools.product(seams, extremes):
        gap = seam - extreme
        crossing = -(-gap // weight) if weight > 0 else gap // weight + 1
        if 0 < crossing < loops.shape[loop]:
            cuts.append(crossing)
    return MustSubdivideError(loops.cut(loop, sorted(cuts) or [1]), culprits, loop)


def subdivide_for_quotient(
    loops: PartLoops, quotient: Quotient, culprits: Sequence[int]
) -> MustSubdivideError:
    """Return the error that subdivides a part so as to remove a quotient, or the innermost one inside it.

    A loop that holds at least two periods of the quotient is split: (2 * i) // 6 has a period of 3, and with
    i = a + 3 * b it is just b. A shorter loop is cut where the quotient first changes.
    """
    while inner := quotient.dividend.quotients:
        quotient = inner[0]
    index, divisor = quotient
    loop, weight = _steepest_loop(loops, index, culprits)
    period = divisor // math.gcd(divisor, weight)
    if loops.shape[loop] >= 2 * period:
        return MustSubdivideError(loops.split(loop, period), culprits)
    least, _ = index.span(loops.shape)
    next_multiple = (least // divisor + 1) * divisor
    return subdivide_at_seams(loops, index, [next_multiple], culprits)


def _steepest_loop(loops: PartLoops, index: Index, culprits: Sequence[int]) -> tuple[int, int]:
    """Return the loop that moves an index the most, and its weight.

    Raise `CannotFuseError` if that loop runs along the rows of a reduction, since a row is never cut.
    """
    moving = [(loop, weight) for loop, weight in cast(LinearTerms, index.terms) if loops.shape[loop] > 1]
    loop, weight = max(moving, key=lambda term: abs(term[1]))
    if loops.block[loop] != 1:
        raise CannotFuseError(store=culprits)
    return loop, weight
