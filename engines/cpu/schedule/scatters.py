"""Schedules the rows of a scatter. No two rows have the same target, so tiles of them run in parallel."""

from __future__ import annotations

from collections.abc import Sequence

from ....primitives.planning.boxes import Loop
from ....primitives.planning.rows import Rows, round_up_to_power_of_two
from ....primitives.scalar.program import Program, Role
from ..kernels.code import CACHE_LINE
from ..kernels.compute import lane_count
from ..kernels.lanes import constant_lane_stride
from ..kernels.scatters import ScatterStep
from ..runtime import job_format
from ..target import Target
from .jobs import TileStep, TileSteps, Tiling, addressing_of
from .tables import JobWords
from .tiling import element_work

_TILE_ELEMENTS = 1 << 13
_LANES_ALONG = 16
_MIN_STRIP_BYTES, _STRIPS = 1024, 16  # across; a narrower strip would read too little of each page


def _tile_rows(program: Program, rows: Rows, row_loop: Loop) -> int:
    """Return the rows of a tile. Those whose targets share cache lines stay with one thread."""
    if rows.across:
        least = _MIN_STRIP_BYTES // program.operands[0].dtype.width
        return round_up_to_power_of_two(row_loop.extent // _STRIPS, least, 1 << 16)
    least = CACHE_LINE if row_loop.strides[0] < CACHE_LINE else 1
    return max(_TILE_ELEMENTS // round_up_to_power_of_two(rows.length, 1, _TILE_ELEMENTS), least)


def _streamed_operands(program: Program, lane_strides: Sequence[int | None]) -> tuple[int, ...]:
    """Return the operands that are read at a short stride, as are the columns of an array of points."""
    return tuple(
        n for n, operand in enumerate(program.operands) if operand.role is Role.ELEMENT and lane_strides[n]
    )


def scatter_tiling(
    program: Program, rows: Rows, merge: str, large: bool, shuffles: bool, target: Target
) -> Tiling:
    """Return the tiling of some rows. A tile is a number of them along the innermost loop over rows."""
    operand_count = len(program.operands)
    lane_strides = tuple(
        constant_lane_stride(operand, stride, shuffles)
        for operand, stride in zip(program.operands, rows.lane_loop.strides, strict=True)
    )
    lanes = lane_count(program, target) if rows.across else _LANES_ALONG
    prefetched = _streamed_operands(program, lane_strides) if large and not rows.across else ()
    key = ScatterStep(program, merge, lane_strides, rows.across, lanes, len(rows.along), prefetched)

    row_loop, *outer_loops = rows.box.loops or [Loop(1, (0,) * operand_count)]
    tile_rows = _tile_rows(program, rows, row_loop)
    # The layout of these words is in `kernels/scatters.py`.
    words: JobWords = [row_loop.extent, tile_rows, rows.length, *(loop.extent for loop in rows.along)]
    for n, row_stride in enumerate(row_loop.strides):
        words += row_stride, *(loop.strides[n] for loop in rows.along)

    tile_count = -(-row_loop.extent // tile_rows)
    outer = [Loop(tile_count, (*(stride * tile_rows for stride in row_loop.strides), tile_rows))]
    outer += [Loop(extent, (*strides, 0)) for extent, strides in outer_loops]
    tile_work = rows.length * row_loop.extent // tile_count * element_work(program) + CACHE_LINE
    addressing = [*map(addressing_of, program.operands), job_format.COUNTER]
    return Tiling((0,) * operand_count, addressing, outer, tile_work, TileSteps([TileStep(key, words)], []))
