"""Chooses the vectors in which the threads of a reduction read and write their rows."""

from __future__ import annotations

from typing import NamedTuple

from ....primitives.planning.rows import Rows, large_operands
from ....primitives.scalar.program import Program
from ..kernels.code import VECTOR_BYTES, Access
from ..kernels.tensors import WORD_BYTES
from .alignment import AlignedBox

_MIN_RAGGED_ROW = 64  # elements; in a shorter row, too many are at its ends


class TeamVectors(NamedTuple):
    lanes: int
    access: tuple[Access, ...]  # to each operand
    ragged: bool = False  # whether a row may end within a vector


def operands_in_vectors(program: Program, rows: Rows) -> list[int]:
    """Return the operands that change along a row, from row to row, and from lane to lane."""
    return [n for n in large_operands(program, rows) if rows.lane_loop.strides[n]]


def _widest(aligned: AlignedBox, rows: Rows) -> int:
    return max(map(aligned.width, operands_in_vectors(aligned.program, rows)), default=4)


def _aligned_vectors(aligned: AlignedBox, rows: Rows, max_lanes: int) -> TeamVectors:
    """Return the most lanes that divide the rows, and that the large operands are aligned for.

    Any other operand is read singly if it must be. A packed output takes two lanes at least, a whole byte.
    """
    program = aligned.program
    lane_loop, *other_loops = aligned.box.loops
    packed_outputs = [n for n in range(program.outputs) if program.operands[n].dtype.is_packed]
    min_lanes = 2 if packed_outputs else 1
    extents = [lane_loop.extent] if rows.across else [lane_loop.extent, rows.length, rows.last_length]
    for lanes in (16, 8, 4, 2, 1):
        if lanes > max(max_lanes, min_lanes) or any(extent % lanes for extent in extents):
            continue
        accesses = [
            aligned.vector_access(n, lanes, [lane_loop], other_loops)
            if operand.varies or rows.across
            else None
            for n, operand in enumerate(program.operands)
        ]
        if lanes == min_lanes or all(
            accesses[n] for n in (*packed_outputs, *operands_in_vectors(program, rows))
        ):
            break
    return TeamVectors(lanes, tuple(access or aligned.element_access(n) for n, access in enumerate(accesses)))


def _whole_vectors(aligned: AlignedBox, rows: Rows, lanes: int, may_shift: bool) -> TeamVectors | None:
    """Return vectors that need not divide a row, or None if a large operand has none."""
    program = aligned.program
    lane_loop, *other_loops = aligned.box.loops
    whole_loop = lane_loop._replace(extent=lanes)
    accesses = [
        aligned.vector_access(n, lanes, [whole_loop], other_loops)
        or aligned.shifted_access(n, lanes, lane_loop)
        if operand.varies
        else None
        for n, operand in enumerate(program.operands)
    ]
    allowed = (Access.CONTIGUOUS, Access.SHIFTED) if may_shift else (Access.CONTIGUOUS,)
    if any(accesses[n] not in allowed for n in operands_in_vectors(program, rows)):
        return None
    return TeamVectors(
        lanes,
        tuple(access or aligned.element_access(n) for n, access in enumerate(accesses)),
        ragged=any(length % lanes for length in (rows.length, rows.last_length)),
    )


def choose_vectors(aligned: AlignedBox, rows: Rows, max_lanes: int) -> TeamVectors:
    """Return aligned vectors of at most so many lanes. If those are short, give whole ones where possible."""
    widest = _widest(aligned, rows)
    max_lanes = min(max_lanes, VECTOR_BYTES // widest)
    vectors = _aligned_vectors(aligned, rows, max_lanes)
    if vectors.lanes >= max_lanes:
        return vectors
    is_packed = any(operand.dtype.is_packed for operand in aligned.program.operands)
    if rows.across or len(rows.along) > 1 or is_packed or rows.length < _MIN_RAGGED_ROW:
        return vectors
    may_shift = vectors.lanes * widest < WORD_BYTES  # Whole words are as quick without.
    return _whole_vectors(aligned, rows, max_lanes, may_shift) or vectors
