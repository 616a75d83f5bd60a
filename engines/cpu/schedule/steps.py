"""Chooses the steps that process one tile, and lays out their parameters.

The compute step runs along rows, each of which is some of the tile's innermost loops. An operand is "direct"
if it is contiguous along a row, and "constant" if it does not change there. Any other is "buffered": a mover
copies the tile's elements of it to or from a buffer in the first-level cache, in the destination's order.
Longer rows waste fewer lanes but leave fewer operands direct, so each choice of loops is priced.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ....primitives.planning.boxes import MAX_WAYS, Loop, contiguous_loops
from ..kernels.code import address_units
from ..kernels.compute import Compute, lane_count, long_lane_count
from ..kernels.lookahead import lookahead_words
from ..runtime.threads import get_num_threads
from .buffers import TileBuffers, dense_strides
from .jobs import TileStep, TileSteps
from .mover_choice import WIDENED_ROW_BYTES, choose_mover, element_step
from .tables import JobWords, offset_table
from .tile import PAGE_BYTES, Tile, contiguous_stride, is_worth_streaming

PREFETCH_DISTANCE = 4096  # how far ahead to prefetch within a long contiguous run, in bytes
_FEW_THREADS = 4  # which do not saturate the memory
_LONG_ROW = 16  # vectors, beside which a partial one hardly counts

# Costs are in thousandths of the time of one sweep over the tile.
_SWEEP = 1000
_INVARIANT_COPY = 200  # A buffer that is the same for every tile is seldom filled.
_SHORT_ROW_COPY = 4 * _SWEEP
_HALF_BYTE_COPY = 10 * _SWEEP  # An output is stored half a byte at a time.
_IMPOSSIBLE = 1 << 40

_OperandAccess = Literal["direct", "constant", "buffered"]


class _TileWalk(NamedTuple):
    """One way for the compute step to walk a tile."""

    cost: int
    tile: Tile  # with its loops in the order of the walk
    row_loops: int  # how many of the innermost loops make a row
    access: list[_OperandAccess]


def choose_steps(tile: Tile) -> TileSteps:
    """Return the steps that process a tile: movers that fill buffers, the program, and movers that drain."""
    program, loops = tile.program, tile.box.loops
    lanes = lane_count(program, tile.target)
    orders = [tile]
    has_short_inner_loop = tile.shuffles and len(loops) > 1 and loops[0].extent < MAX_WAYS
    if has_short_inner_loop and (not program.is_move or _is_copied_in_short_rows(tile, 1)):
        # A short inner axis may be computed a plane at a time, and be interleaved afterwards.
        orders.append(tile.with_loops(loops[1], loops[0], *loops[2:]))
    walk = min((_cheapest_walk(order, lanes) for order in orders), key=lambda walk: walk.cost)
    streaming_stores = tile.large and walk.access[0] == "direct" and _streaming_pays(walk.tile)
    buffered = [n for n, access in enumerate(walk.access) if access == "buffered"]

    if program.is_move and buffered and not streaming_stores and walk.tile is tile:
        # One mover goes straight from the input to the output.
        prefetched = {n: tile.lines_to_prefetch(n) for n in (0, 1)}
        return TileSteps([choose_mover(tile, loops, src_slot=1, dst_slot=0, prefetched=prefetched)], [])
    has_compute_step = not (program.is_move and len(buffered) == 2)  # It would only copy between buffers.
    buffers = TileBuffers(walk.tile, buffered, lanes, has_compute_step)
    compute = [_compute_step(walk, buffers, lanes, streaming_stores)] if has_compute_step else []
    return TileSteps([*buffers.fill_steps, *compute, *buffers.drain_steps], buffers.sizes)


def _cheapest_walk(tile: Tile, lanes: int) -> _TileWalk:
    """Return the cheapest choice of how many loops make a row."""
    loop_count, walks = len(tile.box.loops), []
    for row_loops in range(min(loop_count, 1), loop_count + 1):
        access = [_operand_access(tile, n, row_loops, lanes) for n in range(len(tile.program.operands))]
        walks.append(_TileWalk(_walk_cost(tile, row_loops, access, lanes), tile, row_loops, access))
    return min(walks, key=lambda walk: walk.cost)


def _operand_access(tile: Tile, n: int, row_loops: int, lanes: int) -> _OperandAccess:
    """Return how operand `n` is reached if so many of the innermost loops make a row."""
    operand, row = tile.program.operands[n], tile.box.loops[:row_loops]
    if operand.is_scalar or (row and n >= tile.program.outputs and not any(loop.strides[n] for loop in row)):
        return "constant"
    length = math.prod(loop.extent for loop in row)
    if length < lanes or contiguous_loops(row, n, contiguous_stride(operand)) != list(range(row_loops)):
        return "buffered"
    if any(loop.strides[n] < 0 for loop in row):
        return "buffered"
    if operand.dtype.is_packed:
        with_merged_row = tile.with_loops(Loop(length, row[0].strides), *tile.box.loops[row_loops:])
        if not with_merged_row.has_whole_bytes(n):
            return "buffered"
    return "direct"


def _walk_cost(tile: Tile, row_loops: int, access: Sequence[_OperandAccess], lanes: int) -> int:
    """Return the cost of a walk's movers, plus the overhead of its rows."""
    loops = tile.box.loops
    length = math.prod(loop.extent for loop in loops[:row_loops])
    if length < lanes and row_loops < len(loops):  # Only a whole tile can be padded to a vector.
        return _IMPOSSIBLE
    movers = sum(_mover_cost(tile, n) for n, how in enumerate(access) if how == "buffered")
    has_tail = -(-length // lanes) - length // lanes  # 0 or 1, without a branch for a recipe to guard
    # Starting a row takes as long as two vectors, and so does a tail. From memory, a tail is far slower.
    overhead_vectors = 2 + has_tail * (12 if tile.large else 2)
    return movers + _SWEEP * lanes * overhead_vectors // max(length, lanes)


def _mover_cost(tile: Tile, operand: int) -> int:
    if operand < tile.program.outputs and tile.bits(operand) == 4:
        return _HALF_BYTE_COPY
    if tile.is_invariant(operand):
        return _INVARIANT_COPY
    return _SHORT_ROW_COPY if _is_copied_in_short_rows(tile, operand) else _SWEEP


def _is_copied_in_short_rows(tile: Tile, operand: int) -> bool:
    """Return whether a mover would copy an operand a few bytes at a time, as a transposed image's pixels."""
    loops, width = tile.box.loops, tile.bits(operand) // 8
    if not width or len(loops) < 3:
        return False
    if loops[0].extent >= MAX_WAYS or loops[0].extent * width in WIDENED_ROW_BYTES:
        return False
    run_dims = contiguous_loops(loops, operand, width * element_step(loops, operand, width))
    return abs(loops[1].strides[operand]) > MAX_WAYS * width and run_dims[:1] == [0]


def _streaming_pays(tile: Tile) -> bool:
    """Return whether the first output should bypass the cache. Its stores must fill whole lines, or nearly.

    Where streaming stores are slow, the cache is quicker until enough threads saturate the memory, unless the
    rows lie whole pages apart and so evict one another.
    """
    loops, bits = tile.box.loops, tile.bits(0) * tile.program.operands[0].ways
    run_dims = contiguous_loops(loops, 0, address_units(bits))
    row_strides = [loop.strides[0] for dim, loop in enumerate(loops) if dim not in run_dims]
    if (
        not tile.target.has_fast_streaming_stores
        and get_num_threads() <= _FEW_THREADS
        and all(stride % PAGE_BYTES for stride in row_strides)
    ):
        return False
    run_bytes = math.prod(loops[dim].extent for dim in run_dims) * bits // 8
    return is_worth_streaming(run_bytes, row_strides)


def _compute_step(walk: _TileWalk, buffers: TileBuffers, lanes: int, streaming_stores: bool) -> TileStep:
    """Return the compute step of a walk, with the parameters that `kernels/compute.py` describes."""
    tile, row_loops = walk.tile, walk.row_loops
    program, loops = tile.program, tile.box.loops
    operand_words: list[int] = []
    strides, starts, bits = [], [], []  # of each operand, where the step finds it
    for n, operand in enumerate(program.operands):
        if n in buffers.planes:
            slot, offset, width = buffers.planes[n]
            operand_words += slot, 0
            strides.append(dense_strides(loops, width))
            starts.append(offset)
            bits.append(8 * width)
        else:
            is_prefetched = tile.large and not (streaming_stores and n == 0)
            operand_words += n, _prefetch_distance(tile, n) if is_prefetched else 0
            strides.append([loop.strides[n] for loop in loops])
            starts.append(0)
            bits.append(0 if n % operand.ways else tile.bits(n) * operand.ways)

    length = max(math.prod(loop.extent for loop in loops[:row_loops]), lanes)
    prefetched = None
    if tile.large:
        more_lanes = long_lane_count(program, tile.target)
        if length % more_lanes == 0 or length > _LONG_ROW * more_lanes:
            lanes = more_lanes
        cached = range(1 if streaming_stores else 0, len(program.operands))
        direct = (n for n in cached if walk.access[n] == "direct")
        prefetched = tuple(n for n in direct if bits[n] and not tile.is_address_only(n))
    constant = tuple(access == "constant" for access in walk.access)
    buffered_addresses = tuple(filter(tile.is_address_only, sorted(buffers.planes)))
    kernel = Compute(program, lanes, tuple(bits), constant, streaming_stores, prefetched, buffered_addresses)
    strides_by_loop = list(zip(*strides, strict=True))
    rows = [(loops[dim].extent, strides_by_loop[dim]) for dim in range(row_loops, len(loops))]
    row_count = math.prod(extent for extent, _ in rows)
    parameters: JobWords = [length, row_count, *operand_words, offset_table(rows, tuple(starts))]
    return TileStep(kernel, [*lookahead_words(buffers.compute_step_lines, tile.box.size), *parameters])


def _prefetch_distance(tile: Tile, n: int) -> int:
    """Return how far ahead to prefetch an operand that is one long run, or else 0, for the next tile."""
    loops, stride = tile.box.loops, contiguous_stride(tile.program.operands[n])
    is_long = tile.box.size * stride > 2 * PREFETCH_DISTANCE
    return PREFETCH_DISTANCE if is_long and len(contiguous_loops(loops, n, stride)) == len(loops) else 0
