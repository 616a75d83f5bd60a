"""The record of a tile whose steps are being chosen, with the questions that those choices ask of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ....primitives.planning.boxes import Box, Loop, runs_on_whole_bytes, simplified
from ....primitives.scalar.program import Operand, Program, Role
from ..kernels.code import CACHE_LINE, STREAMING_STORE_BYTES
from ..target import Target

CACHE_WAY_BYTES = 4096  # Lines that lie so far apart share a set of the first-level cache.
PAGE_BYTES = 4096
_DISTANT_ROWS = 4 * CACHE_LINE  # the stride from which the short rows of an output are worth prefetching


class Tile(NamedTuple):
    """A tile, and its place among the others."""

    program: Program
    box: Box  # the loops within the tile
    outer: Sequence[Loop]  # the loops over tiles
    large: bool  # whether the data comes from memory, and not from a cache
    shuffles: bool  # whether movers may transpose, interleave and shuffle in registers
    target: Target

    def with_loops(self, *loops: Loop) -> Tile:
        return self._replace(box=self.box._replace(loops=loops))

    def bits(self, operand: int) -> int:
        return self.program.operands[operand].dtype.bits

    def is_address_only(self, operand: int) -> bool:
        """Return whether the program takes only an operand's address, as it does of a table or a counter."""
        return self.program.operands[operand].role is not Role.ELEMENT

    def is_invariant(self, operand: int) -> bool:
        """Return whether tiles that follow each other mostly have the same elements of an operand."""
        return not self.outer or not self.outer[0].strides[operand]

    def has_whole_bytes(self, operand: int, dim: int = 0) -> bool:
        """Return whether a packed operand's runs along loop `dim` are whole bytes in every tile."""
        loops = self.box.loops
        dim_first = (*loops[dim : dim + 1], *loops[:dim], *loops[dim + 1 :], *self.outer)
        return runs_on_whole_bytes(self.box._replace(loops=dim_first), operand)

    def lines_to_prefetch(self, operand: int) -> list[int]:
        """Return an offset into each cache line that a tile may have of an operand, if prefetching pays.

        A tile need not start on a line. So two rows of 32 f32 that lie 1000 bytes apart give 0, 64 and 124,
        and then 1000, 1064 and 1124.
        """
        if not self.large or self.bits(operand) == 4:
            return []
        if self.is_address_only(operand) or self.is_invariant(operand):
            return []
        moving = [Loop(extent, (strides[operand],)) for extent, strides in self.box.loops if strides[operand]]
        box = simplified(Box(tuple(moving), (0,), (0,)))
        is_narrow = has_narrow_rows(box.loops, CACHE_LINE)
        # The innermost loops that skip no line make one run, whose last element is at `span`.
        outer_loops, span = list(box.loops), 0
        while outer_loops and outer_loops[0].strides[0] <= span + CACHE_LINE:
            extent, (stride,) = outer_loops.pop(0)
            span += (extent - 1) * stride
        run = list(range(0, span + 1, CACHE_LINE))
        if operand < self.program.outputs and is_narrow:
            # Other boxes write the rest of these lines, and ask for them too. Close rows need no help.
            if box.loops[1].strides[0] < _DISTANT_ROWS:
                return []
        elif span % CACHE_LINE >= self.bits(operand) // 8:
            run.append(span)
        return [box.offsets[0] + start + offset for start in _offsets(outer_loops) for offset in run]


def has_narrow_rows(loops: Sequence[Loop], nbytes: int) -> bool:
    """Return whether the first operand has rows of under `nbytes`, with gaps between them."""
    return len(loops) > 1 and loops[0].strides[0] * loops[0].extent < min(nbytes, loops[1].strides[0])


def is_close_in_rows(box: Box, operand: int) -> bool:
    """Return whether an operand has several elements in a cache line, along the innermost loop of a box."""
    return bool(box.loops) and abs(box.loops[0].strides[operand]) <= CACHE_LINE // 2


def is_worth_streaming(run_bytes: int, distances: Sequence[int]) -> bool:
    """Return whether the runs of an output, which lie these strides apart, fill nearly whole lines."""
    if any(distance % STREAMING_STORE_BYTES for distance in distances):  # Each run shares two of its lines.
        return run_bytes >= 8 * CACHE_LINE
    return run_bytes >= 4 * CACHE_LINE or run_bytes % CACHE_LINE == 0


def _offsets(loops: Sequence[Loop]) -> list[int]:
    """Return the offset at each point of some loops that have one operand."""
    offsets = [0]
    for extent, (stride,) in loops:
        offsets = [offset + index * stride for index in range(extent) for offset in offsets]
    return offsets


def contiguous_stride(operand: Operand) -> int:
    """Return an operand's stride when it has no gaps, other than for the outputs interleaved with it."""
    return 1 if operand.role is Role.COUNTER else operand.dtype.width * operand.ways
