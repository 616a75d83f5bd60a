"""Schedules the rows of a scan: the step's key, its tiles, and when to cut blocks into pieces.

`kernels/scans.py` explains groups and strips.
"""

from __future__ import annotations

import operator

from ....primitives.planning.boxes import Loop
from ....primitives.planning.rows import round_up_to_power_of_two
from ....primitives.planning.scan_rows import ScanRows
from ....primitives.scalar.expression import bits_of
from ....primitives.scalar.program import Program
from ....primitives.scalar.scans import scans_of
from ..kernels.code import CACHE_LINE
from ..kernels.lanes import constant_lane_stride
from ..kernels.scans import ScanStep
from ..runtime import job_format
from ..target import CACHES, Target
from .jobs import TileStep, TileSteps, Tiling, addressing_of
from .tables import JobWords
from .tiling import element_work, prefetchable_operands

_TILE_ELEMENTS = 1 << 14
_MIN_PIECE_ELEMENTS, _MAX_PIECES = 1 << 15, 256
_FEW_WORKERS = 8  # With work for fewer threads than this, long rows are cut into pieces.
_MAX_KEPT_ALONG, _MAX_KEPT_ACROSS = 1 << 14, 1024  # the longest piece whose suffixes stay in the cache
_KEPT_BYTES = min(CACHES.second, 1 << 20) * 3 // 8
_NARROW_STRIP, _WIDE_STRIP = 32, 1024  # rows
_MIN_LANES = 4
_GROUP_INSTRUCTIONS = 400  # A group has fewer vectors if it would be longer than this.
_LONG_RUN = 512  # the elements from which a run takes streaming stores
_PREFETCH_BYTES = 2048


def scan_piece_length(program: Program, rows: ScanRows) -> int | None:
    """Return the length of the pieces that the blocks should be cut into, or None to leave them whole."""
    if scans_of(program).suffixes:
        longest = _MAX_KEPT_ACROSS if rows.across else _MAX_KEPT_ALONG
        if rows.block_length > longest:
            return longest
        return None
    strip_rows = _NARROW_STRIP if rows.across else 1
    if rows.box.size >= _FEW_WORKERS * strip_rows or rows.length <= 8 * _MIN_PIECE_ELEMENTS // strip_rows:
        return None
    return round_up_to_power_of_two(
        rows.length // _MAX_PIECES + 1, _MIN_PIECE_ELEMENTS // strip_rows, 1 << 40
    )


def _choose_key(program: Program, rows: ScanRows, large: bool, shuffles: bool, target: Target) -> ScanStep:
    scans = scans_of(program)
    widest_bits = max((bits_of(type) for scan in scans.prefixes for type in scan.types), default=32)
    lanes = max(8 * target.vector_bytes // widest_bits, _MIN_LANES)
    most_vectors = 8
    if scans.suffixes and not rows.across:  # The counts are narrower, and a block's masks cost as much again.
        lanes, most_vectors = 2 * lanes, 4
    while most_vectors > 2 and most_vectors * len(program.code) > _GROUP_INSTRUCTIONS:
        most_vectors //= 2
    vector_length = 1 if rows.across else lanes
    group_length = round_up_to_power_of_two(rows.piece_length, vector_length, most_vectors * vector_length)
    has_short_blocks = not rows.across and rows.blocks.extent > 1 and 2 * rows.block_length <= lanes

    lane_strides = tuple(
        constant_lane_stride(operand, stride, shuffles)
        for operand, stride in zip(program.operands, rows.lane_loop.strides, strict=True)
    )
    run_length = rows.box.loops[0].extent if rows.across else rows.piece_length
    streaming_stores = large and target.has_fast_streaming_stores and run_length >= _LONG_RUN
    prefetched = (
        prefetchable_operands(program, lane_strides, with_outputs=not streaming_stores) if large else ()
    )
    return ScanStep(
        program,
        lane_strides,
        rows.across,
        lanes,
        group_vectors=group_length // vector_length,
        many_groups=rows.piece_length > group_length,
        short_block=operator.index(rows.block_length) if has_short_blocks else 0,
        prefetched=prefetched,
        streaming_stores=streaming_stores,
    )


def _strip_rows(key: ScanStep, rows: ScanRows) -> int:
    """Return the rows of a strip: many, for long runs in memory, while the threads all get some."""
    widest = _WIDE_STRIP
    kept_bytes = sum(bits_of(type) // 8 for scan in scans_of(key.program).suffixes for type in scan.types)
    while widest > _NARROW_STRIP and widest * kept_bytes * rows.piece_length > _KEPT_BYTES:
        widest //= 2
    row_count = rows.box.loops[0].extent
    other_work = rows.box.size // row_count * rows.blocks.extent * rows.pieces.extent
    wanted = row_count if other_work >= _FEW_WORKERS else row_count // (2 * _FEW_WORKERS)
    return round_up_to_power_of_two(wanted, _NARROW_STRIP, widest)


def scan_tiling(program: Program, rows: ScanRows, large: bool, shuffles: bool, target: Target) -> Tiling:
    """Return the tiling of some rows. A tile is one piece of each of a few blocks, in a few rows."""
    key, operand_count = _choose_key(program, rows, large, shuffles, target), len(program.operands)
    row_loop, *outer_loops = rows.box.loops or [Loop(1, (0,) * operand_count)]
    strip_rows = _strip_rows(key, rows) if rows.across else 1
    # Rounded lengths let one recipe serve many.
    piece_elements = strip_rows * round_up_to_power_of_two(rows.piece_length, 1, _TILE_ELEMENTS)
    wanted_blocks = max(_TILE_ELEMENTS // piece_elements, 4 if rows.across else 1)
    tile_blocks = round_up_to_power_of_two(rows.blocks.extent, 1, wanted_blocks)
    tile_rows = strip_rows * max(_TILE_ELEMENTS // (piece_elements * tile_blocks), 1)

    # The layout of these words is in `kernels/scans.py`.
    words: JobWords = [row_loop.extent, tile_rows, strip_rows, rows.length, rows.block_length]
    words += rows.blocks.extent, tile_blocks, rows.piece_length
    for row_stride, stride, block_stride in zip(
        row_loop.strides, rows.along.strides, rows.blocks.strides, strict=True
    ):
        distance = (
            stride * key.group_vectors
            if rows.across
            else (_PREFETCH_BYTES if stride >= 0 else -_PREFETCH_BYTES)
        )
        words += row_stride, stride, block_stride, distance

    # After the operands, the loops move three counters: a tile's first row, its first block and its piece.
    row_tiles, block_tiles = -(-row_loop.extent // tile_rows), -(-rows.blocks.extent // tile_blocks)
    over_rows = Loop(row_tiles, (*(stride * tile_rows for stride in row_loop.strides), tile_rows, 0, 0))
    over_blocks = Loop(
        block_tiles, (*(stride * tile_blocks for stride in rows.blocks.strides), 0, tile_blocks, 0)
    )
    over_pieces = Loop(rows.pieces.extent, (*rows.pieces.strides, 0, 0, 1))
    outer = [
        over_pieces,
        over_blocks,
        over_rows,
        *(Loop(extent, (*strides, 0, 0, 0)) for extent, strides in outer_loops),
    ]

    tile_elements = row_loop.extent * rows.length // (row_tiles * block_tiles * rows.pieces.extent)
    buffer_bytes = sum(key.area_sizes(strip_rows, rows.piece_length).values()) + CACHE_LINE
    addressing = [*map(addressing_of, program.operands), *[job_format.COUNTER] * 3]
    steps = TileSteps([TileStep(key, words)], [buffer_bytes])
    return Tiling(
        (0,) * operand_count, addressing, outer, tile_elements * element_work(program) + CACHE_LINE, steps
    )
