"""The loop nests of a reduction: a box of the loops that it keeps, and at each point the loops that it folds.

A row is the elements that one result is made from. They are visited in row-major order, whatever the layout,
since that order fixes the bits of a sum. So unlike the loops of a box, those along a row are never reordered,
and a row is never cut into several boxes: every operand must lie along it as one nest of loops.

The sum over the last axis of a row-major 4 x 100 f32 matrix has a box with one loop, of extent 4 and strides
(4, 400) in the output and the input, and along each row one loop, of extent 100 and strides (0, 4).
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..graph.indexing import WHOLE, RowKind
from ..scalar.program import Program
from .boxes import (
    Box,
    Loop,
    OperandView,
    Track,
    advanced,
    block_sizes,
    carries,
    digit_offset,
    distances,
    linear_segments,
    merge_loops,
    runs_on_whole_bytes,
    simplified,
    start_offsets,
)

# These two fix the order of a sum, and so its bits. A row over several axes with more than NESTED elements is
# folded in two levels: first the fewest last axes that hold INNER elements, and then the results of those.
# Any layout then has long runs.
NESTING_THRESHOLD = 1 << 18
MIN_INNER_ELEMENTS = 256
MAX_LANE_DISTANCE = 8  # the greatest distance, in elements, between lanes that are still loaded together
# The pieces of a guarded pass are so many times longer than others, so that few workers have to skip them.
GUARDED_STRETCH = 16
_MAX_LOOP_NEST_LENGTH = 1 << 30  # a position in a row of several loops has 31 bits
# What `_lane_penalty` charges for an operand whose lanes are near each other, or must be gathered one by one.
_STRIDED_PENALTY, _GATHER_PENALTY = 2, 8
# What it charges for a loop so short that lanes are idle: (least extent, penalty), and then for any shorter.
_EXTENT_PENALTIES = ((12, 0), (6, 3))
_TINY_LOOP_PENALTY = 12
_MIN_SCATTER_LANES = 4


class Rows(NamedTuple):
    """The rows of a reduction: one starts at each point of `box`, and runs through the loops `along`.

    An element's position in its row counts through those loops, and the outermost of them may stop short.

    `splitting.py` may cut each row into `pieces.extent` pieces, which are folded as rows of their own. With
    one loop along the row, the strides of `pieces` lead from each piece to the next. With more, those strides
    are zero for the original operands, and piece k starts at position `k * length` of the loops.
    """

    box: Box
    along: tuple[Loop, ...]  # innermost first
    length: int  # the elements in a row, or in each of its pieces but the last
    last_length: int  # the elements in the last piece
    pieces: Loop  # of extent 1 if the rows are whole
    elements: int  # the elements in a row of the original reduction
    span: int = 1  # how many of those each element here stands for, which is more than 1 for partials
    across: bool = False  # lanes lie along the box's first loop, each in a row of its own
    outer: tuple[Loop, ...] = ()  # the second level of a nested row, which a stage of its own folds

    @property
    def lane_loop(self) -> Loop:
        """The loop that the lanes of a vector lie along."""
        return self.box.loops[0] if self.across else self.along[0]

    @property
    def first_unmerged_operand(self) -> int:
        """The first operand that keeps the two innermost loops along a row from merging."""
        inner, outer = self.along[:2]
        operands = range(len(inner.strides))
        return next(n for n in operands if inner.strides[n] * inner.extent != outer.strides[n])

    def __str__(self) -> str:
        along = " ".join(f"{loop.extent}:{list(loop.strides)}" for loop in reversed(self.along))
        pieces = f" in each of {self.pieces.extent} pieces" if self.pieces.extent > 1 else ""
        return f"{self.box}, folding {self.length}{pieces} along {along}"


class IrregularRowsError(Exception):
    """An operand does not lie along the rows as one nest of loops."""

    def __init__(self, operand: int) -> None:
        self.operand = operand


class _RowSegment(NamedTuple):
    """A segment of one dimension of a domain: loops from one row to the next, and loops along a row."""

    offsets: Sequence[int]  # of each operand, at its start
    kept: Sequence[Loop] = ()
    folded: Sequence[Loop] = ()
    folded_extent: int = 1  # how many indices of this dimension a row takes
    ragged_operand: int | None = None  # one in whose last block the folded loops stop short


def cover_rows(
    program: Program,
    shape: Sequence[int],
    block: Sequence[int],
    args: tuple[int, ...],
    views: Sequence[OperandView],
    kind: RowKind = RowKind.FOLD,
) -> Iterator[Rows]:
    """Yield rows that visit each block of `shape` once, and the elements of a block in row-major order."""
    segments_by_dim = []
    for dim, (extent, size) in enumerate(zip(shape, block, strict=True)):
        segments_by_dim.append(list(_row_segments([view.tracks[dim] for view in views], extent, size)))
    for segments in itertools.product(*segments_by_dim):
        offsets = start_offsets(views, [segment.offsets for segment in segments])
        kept = tuple(loop for segment in segments for loop in segment.kept)
        rows = _rows_through(simplified(Box(kept, args, offsets)), segments, kind)
        _check_rows(program, rows, kind)
        yield _choose_scatter_lanes(program, rows) if kind is RowKind.SCATTER else choose_lanes(program, rows)


def _row_segments(tracks: Sequence[Track], extent: int, size: int) -> Iterator[_RowSegment]:
    """Cut one dimension into segments, given that each row takes `size` consecutive indices of it."""
    if size == WHOLE:
        yield _folded_segment(tracks, extent)
        return
    if size > 1:
        _check_rows_lie_alike(tracks, size)
    count, rest = divmod(extent, size)
    first_row = _folded_segment(tracks, size) if size > 1 else _RowSegment(())
    row_to_row = [track._replace(step=track.step * size) for track in tracks]
    for offsets, loops in linear_segments(row_to_row, count):
        yield first_row._replace(offsets=offsets, kept=loops)
    if rest:
        yield _folded_segment(advanced(tracks, count * size), rest)


def _check_rows_lie_alike(tracks: Sequence[Track], size: int) -> None:
    """Raise `IrregularRowsError` unless every run of `size` indices lies in memory as the first one does.

    For each block size of a layout, a run must either step over whole blocks or lie inside one block.
    """
    for operand, track in enumerate(tracks):
        for block_size in block_sizes(track):
            if track.step * size % block_size and (
                block_size % size or track.step != 1 or track.start % size
            ):
                raise IrregularRowsError(operand)


def _folded_segment(tracks: Sequence[Track], extent: int) -> _RowSegment:
    """Return the segment that folds the first `extent` iterations of some tracks, in order.

    There is a loop for each size of block that an operand leaves, so each size must divide the next. Over 40
    channels in blocks of 16, the loops have extents 16 and 3, and the second stops short.
    """
    starts = [digit_offset(digits, start) for digits, start, _ in tracks]
    crossed: dict[int, int] = {}  # for each size of block that is left, an operand that has such blocks
    for operand, track in enumerate(tracks):
        for block_size in block_sizes(track):
            if next(carries(track, block_size, extent), 0):
                if track.step != 1 or track.start % block_size:
                    raise IrregularRowsError(operand)
                crossed[block_size] = operand
    loops = []
    inner_size = 1  # the iterations that the loops so far cover
    for block_size in sorted(crossed):
        if block_size % inner_size:
            raise IrregularRowsError(crossed[block_size])
        loops.append(Loop(block_size // inner_size, distances(tracks, starts, inner_size)))
        inner_size = block_size
    loops.append(Loop(-(-extent // inner_size), distances(tracks, starts, inner_size)))
    ragged_operand = crossed[inner_size] if extent % inner_size else None
    return _RowSegment(starts, (), loops, extent, ragged_operand)


def _rows_through(box: Box, segments: Sequence[_RowSegment], kind: RowKind) -> Rows:
    """Return the rows that start at the points of a box, and run through one segment of each dimension."""
    folded = [segment for segment in reversed(segments) if segment.folded and segment.folded_extent > 1]
    # `lengths[n]` is the number of elements in the innermost n of those dimensions.
    lengths = list(
        itertools.accumulate((segment.folded_extent for segment in folded), operator.mul, initial=1)
    )
    inner_dims = len(folded)
    if kind is RowKind.FOLD and inner_dims > 1 and lengths[-1] > NESTING_THRESHOLD:
        inner_dims = next(count for count, length in enumerate(lengths) if length >= MIN_INNER_ELEMENTS)
    along = merge_loops([loop for segment in folded[:inner_dims] for loop in segment.folded])
    outer = merge_loops([loop for segment in folded[inner_dims:] for loop in segment.folded])
    for position, segment in enumerate(folded):
        # Only the last loop of `along` may stop short, and none of a scatter, which a GPU takes as one box.
        may_stop_short = position == inner_dims - 1 and kind is not RowKind.SCATTER
        if segment.ragged_operand is not None and not may_stop_short:
            raise IrregularRowsError(segment.ragged_operand)
    return whole_rows(box, along, lengths[inner_dims], lengths[-1])._replace(outer=outer)


def _check_rows(program: Program, rows: Rows, kind: RowKind) -> None:
    """Raise `IrregularRowsError` if two threads could write one byte, or a row's loop nest is too long."""
    for n, operand in enumerate(program.operands[: program.outputs]):
        if not operand.dtype.is_packed:
            continue
        if kind is not RowKind.FOLD or not (operand.varies and lanes_on_whole_bytes(rows, n, across=False)):
            raise IrregularRowsError(n)
    if len(rows.along) > 1 and rows.length >= _MAX_LOOP_NEST_LENGTH:
        raise IrregularRowsError(rows.first_unmerged_operand)


def whole_rows(box: Box, along: Sequence[Loop], length: int, elements: int) -> Rows:
    """Return rows that are not cut into pieces. A single loop along them gets `length` as its extent."""
    unit_loop = Loop(1, (0,) * len(box.args))
    if len(along) <= 1:
        strides = along[0].strides if along else unit_loop.strides
        along = [Loop(length, strides)]
    return Rows(box, tuple(along), length, last_length=length, pieces=unit_loop, elements=elements)


def round_up_to_power_of_two(count: int, least: int, most: int) -> int:
    """Round `count` up to a power of two, from `least` to `most`, which are powers of two themselves.

    Only comparisons are used, so `count` may be a `Size`.

    >>> [round_up_to_power_of_two(count, 4, 64) for count in (1, 17, 1000)]
    [4, 32, 64]
    """
    if count >= most:
        return most
    power = least
    while power < count:
        power *= 2
    return power


def lanes_on_whole_bytes(rows: Rows, operand: int, across: bool) -> bool:
    """Return whether a packed operand is contiguous along the lanes, in runs that start and end on a byte.

    `across` says where the lanes would lie, as `Rows.across` does.
    """
    loops = (*rows.box.loops, *rows.along) if across else (*rows.along, *rows.box.loops)
    all_elements = rows.box._replace(loops=(*loops, *rows.outer, rows.pieces))
    return runs_on_whole_bytes(all_elements, operand) and (across or rows.last_length % 2 == 0)


def large_operands(program: Program, rows: Rows) -> list[int]:
    """Return the large operands: those that change both along a row and from row to row."""
    kept = rows.box.loops
    varying = (n for n, operand in enumerate(program.operands) if operand.varies and operand.in_memory)
    return [n for n in varying if not kept or any(loop.strides[n] for loop in kept)]


def choose_lanes(program: Program, rows: Rows) -> Rows:
    """Return the rows with their lanes on the loop that suits vectors best: along a row, or across rows."""
    large_widths = {n: program.operands[n].dtype.width for n in large_operands(program, rows)}
    along_penalty = _lane_penalty(rows.along[0], large_widths)
    if not along_penalty or any(operand.dtype.is_packed for operand in program.operands[: program.outputs]):
        return rows._replace(across=False)
    loops = rows.box.loops
    penalties = [_lane_penalty(loop, large_widths) for loop in loops]
    across_penalty = min(penalties, default=math.inf)
    if across_penalty >= along_penalty:
        return rows._replace(across=False)
    dim = penalties.index(across_penalty)
    box = rows.box._replace(loops=(loops[dim], *loops[:dim], *loops[dim + 1 :]))
    return rows._replace(box=box, across=True)


def _choose_scatter_lanes(program: Program, rows: Rows) -> Rows:
    """Return a scatter's rows, with lanes across them if those have one index and neighbouring targets."""
    if not rows.box.loops:
        return rows
    extent, strides = rows.box.loops[0]
    is_invariant = program.invariant_instructions([not stride for stride in strides])
    table = program.operands[0]
    are_neighbours = strides[0] == table.ways * table.dtype.width
    return rows._replace(
        across=extent >= _MIN_SCATTER_LANES and are_neighbours and is_invariant[program.results[-1]]
    )


def _lane_penalty(loop: Loop, large_widths: dict[int, int]) -> float:
    """Return how badly a loop suits lanes, which is 0 if it is long and the large operands are contiguous.

    `large_widths` has the width of each large operand's elements.
    """
    total = 0
    for n, width in large_widths.items():
        distance = abs(loop.strides[n])
        if distance > width:
            total += _STRIDED_PENALTY if distance <= MAX_LANE_DISTANCE * width else _GATHER_PENALTY
    mean = total / max(len(large_widths), 1)
    for least_extent, penalty in _EXTENT_PENALTIES:
        if loop.extent >= least_extent:
            return mean + penalty
    return mean + _TINY_LOOP_PENALTY
