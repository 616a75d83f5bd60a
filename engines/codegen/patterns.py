"""Access patterns: how a stage's operands lie in memory, relative to its destination.

Most implementations serve one pattern, and decline a stage that has another. A box's loops are listed
innermost first, and its operand 0 is the destination.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence

from ...primitives.planning.boxes import MAX_WAYS, Box, Loop, contiguous_loops
from ...primitives.planning.plan import Stage
from ...primitives.scalar.program import Program, Role

_LONG_AXIS = 32  # the least extent of the long axis of an interleave


class Pattern(enum.Enum):
    """An access pattern. Its value describes it, and is the reason given for declining it.

    The first four go from the easiest to the one that most decides a kernel's shape, and a stage has the
    last that any of its operands has. ROWS and COLUMNS are the patterns of the stages that have rows.
    """

    CONTIGUOUS = "every operand is contiguous or constant along the innermost loop"
    STRIDED = "an operand has gaps or runs backwards along the innermost loop"
    INTERLEAVED = "a short axis is woven into a long one, or out of it"
    TRANSPOSED = "an operand is contiguous along another axis than the destination"
    ROWS = "the elements of a row are the closest together"
    COLUMNS = "neighbouring rows are closer than the elements of one, or the rows are very short"


_difficulty = list(Pattern).index


def operand_pattern(program: Program, box: Box, operand: int) -> Pattern:
    """Return the pattern in which a box reads or writes one operand."""
    loops, width = box.loops, program.operands[operand].dtype.width
    if not loops or loops[0].strides[operand] in (0, width):
        return Pattern.CONTIGUOUS
    if program.operands[operand].role is not Role.ELEMENT:
        return Pattern.STRIDED
    contiguous_dims = contiguous_loops(loops, operand, width)
    if not contiguous_dims or contiguous_dims[0] == 0:  # it has gaps along every loop, or runs backwards
        return Pattern.STRIDED
    if loops[0].strides[0] != program.operands[0].dtype.width:  # the destination is not contiguous
        return Pattern.STRIDED
    # The destination is contiguous along one loop, and the operand along another. If one of the two is short,
    # as a pixel's channels are, the copy turns pixels into planes, or planes into pixels.
    dst_loop, src_loop = loops[0], loops[contiguous_dims[0]]
    to_planes = src_loop.extent < MAX_WAYS and dst_loop.strides[operand] == src_loop.extent * width
    to_pixels = dst_loop.extent < MAX_WAYS and src_loop.strides[0] == dst_loop.extent * dst_loop.strides[0]
    pixels = dst_loop.extent if to_planes else src_loop.extent
    return Pattern.INTERLEAVED if (to_planes or to_pixels) and pixels >= _LONG_AXIS else Pattern.TRANSPOSED


def box_pattern(program: Program, box: Box) -> Pattern:
    """Return the hardest of the patterns of a box's operands."""
    return max((operand_pattern(program, box, n) for n in range(len(program.operands))), key=_difficulty)


def _stage_pattern(stage: Stage) -> Pattern:
    """Return the pattern of the largest rows in a stage, or else the hardest pattern of its boxes."""
    if stage.row_tasks:
        all_rows = (rows for task in stage.row_tasks for rows in task.rows)
        largest = max(all_rows, key=lambda rows: rows.box.size * rows.length)
        return Pattern.COLUMNS if largest.across else Pattern.ROWS
    # Boxes that differ only in their offsets have the same pattern.
    distinct = {(program, box.loops): box for program, boxes in stage.map_tasks for box in boxes}
    patterns = (box_pattern(program, box) for (program, _), box in distinct.items())
    return max(patterns, key=_difficulty, default=Pattern.CONTIGUOUS)


def decline_unless(pattern: Pattern | None, stage: Stage) -> str | None:
    """Return why an implementation for `pattern` does not suit a stage, or None if it does.

    An implementation whose pattern is None suits every stage.
    """
    if pattern is None:
        return None
    actual = _stage_pattern(stage)
    return None if actual is pattern else actual.value


def share_loops(
    loops: Sequence[Loop], first: Sequence[int], second: Sequence[int]
) -> tuple[list[int], list[int]]:
    """Divide loops between the two sides of a transpose, and return the loops of each side.

    `first` and `second` are the loops along which each of two operands is contiguous, innermost first. Both
    may have the same loop, but only one side can take it. Each side starts with its innermost loop. Then the
    side that is shorter so far takes its next loop, unless the other side has it. Here the second side, of
    extent 2, takes loop 1 before the first, of extent 8, can:

    >>> share_loops([Loop(8, ()), Loop(3, ()), Loop(2, ())], [0, 1, 2], [2, 1, 0])
    ([0], [2, 1])
    """
    sides = [first[0]], [second[0]]
    while True:
        taken = *sides[0], *sides[1]
        candidates = []  # of (the side's extent so far, its next loop, the side)
        for side, dims in zip(sides, (first, second), strict=True):
            if len(side) < len(dims) and dims[len(side)] not in taken:
                candidates.append((math.prod(loops[dim].extent for dim in side), dims[len(side)], side))
        if not candidates:
            return sides
        _, next_dim, shorter_side = min(candidates)
        shorter_side.append(next_dim)
