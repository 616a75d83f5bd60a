"""Schedules the rows of a reduction: the fold step's key, its batches and tiles, and when to split rows.

`kernels/folds/` explains batches, strips, groups, and lanes that lie along a row or across the rows.
"""

from __future__ import annotations

import operator

from ....primitives.planning.boxes import Loop
from ....primitives.planning.rows import (
    GUARDED_STRETCH,
    MAX_LANE_DISTANCE,
    Rows,
    lanes_on_whole_bytes,
    large_operands,
    round_up_to_power_of_two,
)
from ....primitives.scalar.phases import phases_of
from ....primitives.scalar.program import Program, Role
from ..kernels.code import CACHE_LINE, STREAMING_STORE_BYTES
from ..kernels.folds.across import Across
from ..kernels.folds.along import Along
from ..kernels.folds.key import FoldKey
from ..kernels.folds.writer import LONG_RUN
from ..kernels.lanes import constant_lane_stride
from ..runtime import job_format
from ..target import CACHES, Target
from .jobs import TileStep, TileSteps, Tiling, addressing_of
from .steps import PREFETCH_DISTANCE
from .tables import JobWords
from .tiling import element_work

# These were tuned on two cores and on sixteen, with AVX-512.
_MAX_UNSPLIT_LENGTH = 1 << 19  # the elements of a row that one thread takes
_PIECE_LENGTH = 1 << 15  # along
_MIN_PIECE_LENGTH = 256  # across
_FEW_TILES = 64  # Under this, long rows are split, to give every thread a share.
_TILE_WORK = 512 << 10
# These stay in the first-level cache from one pass to the next, and in the second. Both are powers of two.
_BATCH_ELEMENTS = round_up_to_power_of_two(CACHES.first // 24, 1 << 10, 1 << 13)
_STRIP_ELEMENTS = round_up_to_power_of_two(CACHES.second // 8, 1 << 15, 1 << 17)
_NARROW_STRIP, _MEDIUM_STRIP, _WIDE_STRIP = 64, 256, 512  # rows
_ACROSS_LANES = 16
_MAX_GROUP_ACROSS, _MAX_GROUP_ALONG = 8, 16  # vectors
_MAX_LEAF_ELEMENTS = 4
# With AVX2, a fold of so few operations spends most of its time on putting each leaf's lanes in order. So its
# leaves are twice as long.
_BARE_WORK = 4
_LIGHT_WORK = 40  # operations for an element, up to which a strip takes a whole leaf in one sweep
_READ_AHEAD_BYTES = 2 * PREFETCH_DISTANCE  # A pass that stores nothing reads twice as fast as a copy does.
_MAX_SHORT_RUN = 1 << 13  # elements; a longer run is prefetched from within itself
_UNCACHED_LENGTH = 1 << 16  # from which a row that was prefetched whole would crowd the second-level cache
_LONG_RUN_ACROSS = 1024  # rows, from which it matters little that strips do not start on cache lines
_STORE_BITS = 8 * STREAMING_STORE_BYTES
_NEVER_ALIGNED = -1  # a mask that no address passes

_LaneStrides = tuple[int | None, ...]


def _has_several_passes(program: Program) -> bool:
    return len(phases_of(program).usual_passes) > 1


def _max_strip_rows(program: Program, rows: Rows) -> int:
    """Return the most rows that a batch may have, across."""
    if (
        len(phases_of(program).usual_passes) == 1 and rows.length > MAX_LANE_DISTANCE
    ):  # No pass reads the strip again.
        return _WIDE_STRIP
    return _MEDIUM_STRIP if rows.length <= _STRIP_ELEMENTS // _MEDIUM_STRIP else _NARROW_STRIP


def piece_length(program: Program, rows: Rows) -> int | None:
    """Return the length of the pieces that these rows should be split into, or None to leave them whole.

    Rows are split if they are too few for the threads, too long for one, or, across, too long for the cache.
    """
    several_passes = _has_several_passes(program)
    stretch = GUARDED_STRETCH if phases_of(program).all_guarded else 1
    if not rows.across:
        piece = _PIECE_LENGTH * stretch
        # Several passes over a split row read it from memory each time, so they are split less readily.
        min_pieces, few_rows = (8, _FEW_TILES // 8) if several_passes else (4, _FEW_TILES)
        starves_threads = rows.length > piece * min_pieces and rows.box.size < few_rows
        return piece if starves_threads or rows.length > _MAX_UNSPLIT_LENGTH else None
    row_count = rows.box.loops[0].extent
    strip_rows = round_up_to_power_of_two(row_count, _ACROSS_LANES, _max_strip_rows(program, rows))
    widest_strip = round_up_to_power_of_two(row_count, _ACROSS_LANES, _WIDE_STRIP)
    piece = max(_STRIP_ELEMENTS // widest_strip, _MIN_PIECE_LENGTH) * stretch
    if rows.length <= 2 * piece:
        return None
    if several_passes:
        return piece if rows.length * strip_rows > _STRIP_ELEMENTS else None
    return piece if rows.length > _MAX_UNSPLIT_LENGTH or rows.box.size < _FEW_TILES * strip_rows else None


def _lane_stride(program: Program, rows: Rows, n: int, shuffles: bool) -> int | None:
    """Return operand `n`'s stride from lane to lane, in elements, or None if it is left to run time."""
    operand = program.operands[n]
    lanes_lie_along = operand.varies and not rows.across
    if not lanes_lie_along and not rows.box.loops:  # There is only one row.
        return None if operand.dtype.is_packed else 1
    lane_loop = rows.along[0] if lanes_lie_along else rows.box.loops[0]
    stride = lane_loop.strides[n]
    if stride == 0 and n < program.outputs:
        return None
    if stride and shuffles and operand.dtype.is_packed and operand.role is Role.ELEMENT:
        return 1 if lanes_on_whole_bytes(rows, n, not lanes_lie_along) and operand.varies else None
    return constant_lane_stride(operand, stride, shuffles)


def _choose_key(program: Program, rows: Rows, large: bool, shuffles: bool, target: Target) -> Along | Across:
    operands = program.operands
    lane_strides = tuple(_lane_stride(program, rows, n, shuffles) for n in range(len(operands)))
    varying = [n for n, operand in enumerate(operands) if operand.varies and operand.in_memory]
    strided = [n for n in varying if lane_strides[n] not in (0, 1)]
    equal_pieces = rows.length == rows.last_length
    key: Along | Across
    if rows.across:
        key = _across_key(program, rows, lane_strides, bool(strided), equal_pieces)
    else:
        key = _along_key(program, rows, lane_strides, bool(strided), equal_pieces, target)
    can_stream = large and _alignment_mask(program, rows) != _NEVER_ALIGNED
    streaming_stores = can_stream and target.has_fast_streaming_stores
    streamed = (n for n in large_operands(program, rows) if operands[n].role is Role.ELEMENT)
    prefetched = [n for n in streamed if large and (n >= program.outputs or not streaming_stores)]
    return key._replace(
        kept=tuple(phases_of(program).worth_keeping(strided).items()),
        prefetched=tuple(prefetched),
        streaming_stores=streaming_stores,
    )


def _across_key(
    program: Program, rows: Rows, lane_strides: _LaneStrides, any_strided: bool, equal_pieces: bool
) -> Across:
    phases = phases_of(program)
    runs_hold_whole_leaves = len(rows.along) == 1 or rows.along[0].extent % _MAX_LEAF_ELEMENTS == 0
    only_folds = not any(phase.outputs for phase in phases.passes)
    is_light = not any_strided and only_folds and phases.usual_work <= _LIGHT_WORK
    merges_leaves = (
        is_light and rows.length > _MAX_GROUP_ACROSS * _MAX_LEAF_ELEMENTS and runs_hold_whole_leaves
    )
    group_vectors = round_up_to_power_of_two(rows.length, 2, _MAX_GROUP_ACROSS)
    one_vector = rows.box.loops[0].extent <= _ACROSS_LANES
    many_groups = rows.length > group_vectors
    return Across(
        program,
        lane_strides,
        row_loops=len(rows.along),
        lanes=_ACROSS_LANES,
        tree_lanes=_ACROSS_LANES,
        leaf_elements=_MAX_LEAF_ELEMENTS if merges_leaves else 1,
        group_vectors=group_vectors,
        many_groups=many_groups,
        fixed_length=operator.index(rows.length) if equal_pieces and not many_groups else 0,
        one_vector=one_vector,
    )


def _along_key(
    program: Program,
    rows: Rows,
    lane_strides: _LaneStrides,
    any_strided: bool,
    equal_pieces: bool,
    target: Target,
) -> Along:
    run_length = rows.along[0].extent
    lanes = tree_lanes = max(target.vector_bytes // 4, 4)  # one register of f32
    if not any_strided:  # Take several registers at once, as far as a run fills them.
        is_bare_fold = phases_of(program).usual_work <= _BARE_WORK and not _has_several_passes(program)
        registers = _MAX_LEAF_ELEMENTS * (2 if is_bare_fold and target.vector_bytes == 32 else 1)
        lanes = round_up_to_power_of_two(run_length // 2 + 1, tree_lanes, registers * tree_lanes)
    while lanes > tree_lanes and len(rows.along) > 1 and run_length % lanes:
        lanes //= 2  # A vector would straddle two subtrees.
    widths = [operand.dtype.width for operand in program.operands if operand.varies]
    mostly_narrow = 2 * sum(width <= 2 for width in widths) >= max(len(widths), 1)
    only_elements = all(operand.role is Role.ELEMENT for operand in program.operands)
    group_size = round_up_to_power_of_two(rows.length, lanes, _MAX_GROUP_ALONG * lanes)
    many_groups = rows.length > group_size
    is_one_full_group = equal_pieces and not many_groups and rows.length == group_size
    return Along(
        program,
        lane_strides,
        row_loops=len(rows.along),
        lanes=lanes,
        tree_lanes=tree_lanes,
        leaf_elements=lanes // tree_lanes,
        group_vectors=group_size // lanes,
        many_groups=many_groups,
        fixed_length=group_size if is_one_full_group else 0,
        evens_first=lanes > tree_lanes and mostly_narrow and only_elements,
    )


def _alignment_mask(program: Program, rows: Rows) -> int:
    """Return the bits that must be 0 in the address of an output's run for it to take streaming stores.

    Such stores must fill their lines. So a short run must be whole lines, and must start on a line unless
    the next run follows it directly.
    """
    outputs = [n for n in range(program.outputs) if program.operands[n].varies]
    run, *outer = (*rows.box.loops[:1], *rows.along) if rows.across else (*rows.along, *rows.box.loops)
    if rows.across:  # No head brings such a run to an aligned address, so its length must.
        run_bits = [run.extent * program.operands[n].dtype.bits for n in outputs]
        is_long = run.extent >= _LONG_RUN_ACROSS and not any(bits % _STORE_BITS for bits in run_bits)
    else:
        is_long = run.extent >= LONG_RUN
    if not outputs or is_long:
        return STREAMING_STORE_BYTES - 1
    if run.extent % CACHE_LINE:
        return _NEVER_ALIGNED
    if outer and all(outer[0].strides[n] == run.strides[n] * run.extent for n in outputs):
        return STREAMING_STORE_BYTES - 1
    return CACHE_LINE - 1


def _prefetch_distance(key: FoldKey, rows: Rows, n: int, row_stride: int, batch: int, length: int) -> int:
    """Return how far ahead operand `n` is prefetched, for batches of so many rows of about this length."""
    program = key.program
    if n < program.outputs:
        return 0
    several_runs = len(rows.along) > 1 and not rows.across
    if _has_several_passes(program) or (several_runs and length < _UNCACHED_LENGTH):  # into a later batch
        return row_stride * max(batch, _BATCH_ELEMENTS // length)
    width = program.operands[n].dtype.width
    if rows.across:
        if rows.length <= MAX_LANE_DISTANCE:
            return PREFETCH_DISTANCE
        sweeps = max(PREFETCH_DISTANCE // (batch * width), key.leaf_elements)
        return rows.along[0].strides[n] * sweeps  # further along the same strip
    if several_runs and rows.along[0].extent <= _MAX_SHORT_RUN:
        run_length = round_up_to_power_of_two(rows.along[0].extent, CACHE_LINE, _MAX_SHORT_RUN)
        runs = max(_READ_AHEAD_BYTES // (run_length * width), 1)
        return rows.along[1].strides[n] * runs  # into a later run of the same row
    return _READ_AHEAD_BYTES


def fold_tiling(program: Program, rows: Rows, large: bool, shuffles: bool, target: Target) -> Tiling:
    """Return the tiling of some rows. A tile is a number of batches along the innermost loop over rows."""
    key, operand_count = _choose_key(program, rows, large, shuffles, target), len(program.operands)
    row_loop, *outer_loops = rows.box.loops or [Loop(1, (0,) * operand_count)]
    # A rounded length lets one recipe serve many lengths.
    rounded_length = round_up_to_power_of_two(rows.length, 1 << 4, 1 << 16)
    work = element_work(program) - phases_of(program).skipped_work
    wanted_rows = max(_TILE_WORK // (rounded_length * work), 1)
    if key.one_vector:
        batch = key.lanes
    elif rows.across:
        batch = round_up_to_power_of_two(row_loop.extent, _NARROW_STRIP, _max_strip_rows(program, rows))
    elif _has_several_passes(program):
        batch = min(max(_BATCH_ELEMENTS // rounded_length, 1), key.tree_lanes)
    else:
        batch = min(wanted_rows, key.tree_lanes)
    tile_rows = max(wanted_rows // batch, 1) * batch

    # The layout of these words is in `kernels/folds/key.py`.
    words: JobWords = [row_loop.extent, tile_rows, batch, rows.length, rows.last_length, rows.pieces.extent]
    words += rows.elements, rows.span, _alignment_mask(program, rows) if large else _NEVER_ALIGNED
    words += [loop.extent for loop in rows.along]
    for n, row_stride in enumerate(row_loop.strides):
        distance = _prefetch_distance(key, rows, n, row_stride, batch, rounded_length)
        words += row_stride, distance, *(loop.strides[n] for loop in rows.along)

    outer, tile_count = _loops_over_tiles(rows, row_loop, outer_loops, tile_rows)
    # A tile also costs about a cache line's work to start.
    tile_work = rows.length * row_loop.extent // tile_count * work + CACHE_LINE
    buffer_bytes = sum(key.area_sizes(batch, rows.length).values()) + CACHE_LINE
    addressing = [*map(addressing_of, program.operands), job_format.COUNTER, job_format.COUNTER]
    steps = TileSteps([TileStep(key, words)], [buffer_bytes])
    return Tiling((0,) * operand_count, addressing, outer, tile_work, steps)


def _loops_over_tiles(
    rows: Rows, row_loop: Loop, outer_loops: list[Loop], tile_rows: int
) -> tuple[list[Loop], int]:
    """Return the loops over tiles, and the number of tiles that `row_loop` is cut into.

    After the operands, the loops move two counters: the number of a tile's first row, and that of its piece.
    """
    tile_count = -(-row_loop.extent // tile_rows)
    tiles = Loop(tile_count, (*(stride * tile_rows for stride in row_loop.strides), tile_rows, 0))
    pieces = Loop(rows.pieces.extent, (*rows.pieces.strides, 0, 1))
    others = [Loop(extent, (*strides, 0, 0)) for extent, strides in outer_loops]
    if row_loop.extent > tile_rows and not rows.across:
        return [pieces, tiles, *others], tile_count
    return [tiles, pieces, *others], tile_count
