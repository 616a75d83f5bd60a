"""How a stage's operands lie relative to its destination, which is what implementations accept or decline."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence

from ...primitives.planning.boxes import MAX_WAYS, Box, Loop, chain
from ...primitives.planning.plan import Stage
from ...primitives.scalar.expression import Program, Role


class Pattern(enum.Enum):
    """From the easiest to the one that most decides a kernel's shape."""

    CONTIGUOUS = "every operand is contiguous or constant along the innermost loop"
    STRIDED = "an operand has gaps or runs backwards along the innermost loop"
    INTERLEAVED = "a short axis is woven into a long one, or out of it"
    TRANSPOSED = "an operand is contiguous along another axis than the destination"
    ROWS = "the elements of a row are the closest together"
    COLUMNS = "neighbouring rows are closer than the elements of one, or the rows are very short"


_ORDER = list(Pattern)


def operand_pattern(program: Program, box: Box, operand: int) -> Pattern:
    loops, width = box.loops, program.operands[operand].dtype.width
    if not loops or loops[0].strides[operand] in (0, width):
        return Pattern.CONTIGUOUS
    own = chain(loops, operand, width) if program.operands[operand].role is Role.ELEMENT else []
    if not own or own[0] == 0 or loops[0].strides[0] != program.operands[0].dtype.width:
        return Pattern.STRIDED
    inner, other = loops[0], loops[own[0]]
    splits = other.extent < MAX_WAYS and inner.strides[operand] == other.extent * width
    weaves = inner.extent < MAX_WAYS and other.strides[0] == inner.extent * inner.strides[0]
    long = inner.extent if splits else other.extent
    return Pattern.INTERLEAVED if (splits or weaves) and long >= 32 else Pattern.TRANSPOSED


def box_pattern(program: Program, box: Box) -> Pattern:
    return max((operand_pattern(program, box, n) for n in range(len(program.operands))), key=_ORDER.index)


def decline_unless(pattern: Pattern | None, stage: Stage) -> str | None:
    """Why an implementation for `pattern` is not the one for this stage. None accepts any."""
    if pattern is None:
        return None
    if stage.reduce_tasks:
        rows = max(
            (each for _, every in stage.reduce_tasks for each in every),
            key=lambda each: each.box.size * each.length,
        )
        found = Pattern.COLUMNS if rows.across else Pattern.ROWS
        return None if found is pattern else found.value
    geometries = {(program, box.loops): box for program, boxes in stage.map_tasks for box in boxes}
    patterns = (box_pattern(program, box) for (program, _), box in geometries.items())
    found = max(patterns, key=_ORDER.index, default=Pattern.CONTIGUOUS)
    return None if found is pattern else found.value


def share_loops(
    loops: Sequence[Loop], first: Sequence[int], second: Sequence[int]
) -> tuple[list[int], list[int]]:
    """Deal out two operands' contiguous chains, which may meet, as the two sides of a transpose.

    The side that is shorter so far takes its next loop, unless the other side has it.
    """
    sides = [first[0]], [second[0]]
    while growing := [
        (math.prod(loops[dim].extent for dim in taken), whole[len(taken)], taken)
        for taken, whole in zip(sides, (first, second), strict=True)
        if len(taken) < len(whole) and whole[len(taken)] not in (*sides[0], *sides[1])
    ]:
        _, dim, taken = min(growing)
        taken.append(dim)
    return sides
