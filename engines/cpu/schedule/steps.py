"""Chooses the steps that process one tile, and lays out their parameters.

The program only ever runs along rows that are contiguous or constant. Any other operand is staged: a mover
copies its part of the tile to a buffer in the first-level cache, in the order of the destination.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from ....primitives.planning.boxes import MAX_WAYS, Loop, chain
from ....primitives.scalar.expression import Role
from ..kernels.code import LINE
from ..kernels.compute import Compute, lane_count, long_lane_count
from ..kernels.lookahead import lookahead_words
from ..runtime.threads import get_num_threads
from .jobs import TileStep, TileSteps
from .mover_choice import choose_mover
from .staging import Staging, dense
from .tables import JobWords, table
from .tiling import Tile, pitch

_NEAR = 4096  # how far ahead to prefetch within a long contiguous run, in bytes
_FEW = 4  # threads
_PAGE = 4096


def _rows_of(tile: Tile, lanes: int) -> tuple[int, Tile, int, list[str]]:
    """The cheapest way to walk a tile: its cost, how many loops make a row, and each operand's access."""
    loops, count = tile.box.loops, len(tile.program.operands)
    options = []
    for depth in range(bool(loops), len(loops) + 1):
        access = [_access(tile, n, depth, lanes) for n in range(count)]
        options.append((_cost(tile, depth, access, lanes), tile, depth, access))
    return min(options, key=operator.itemgetter(0))


def choose_steps(tile: Tile) -> TileSteps:
    program, loops = tile.program, tile.box.loops
    lanes, ways = lane_count(program, tile.target), [tile]
    if (
        tile.shuffles
        and loops[1:]
        and loops[0].extent < MAX_WAYS
        and (not program.is_move or _by_rows(tile, 1))
    ):
        # A short inner axis may be computed a plane at a time, and woven together afterwards.
        ways.append(tile._replace(box=tile.box._replace(loops=(loops[1], loops[0], *loops[2:]))))
    _, tile, depth, access = min((_rows_of(way, lanes) for way in ways), key=operator.itemgetter(0))
    streams = tile.large and access[0] == "direct" and _streams(tile)
    if program.is_move and "staged" in access and not streams and tile is ways[0]:
        return TileSteps([choose_mover(tile, loops, 1, 0, {n: tile.lines(n) for n in (0, 1)})], [])
    staged = [n for n, how in enumerate(access) if how == "staged"]
    computes = not (program.is_move and len(staged) == 2)  # or it would only copy one buffer to another
    staging = Staging(tile, staged, lanes, computes)
    middle = [_compute(tile, depth, access, staging, lanes, streams)] if computes else []
    return TileSteps([*staging.before, *middle, *staging.after], staging.buffers)


def _compute(
    tile: Tile, depth: int, access: Sequence[str], staging: Staging, lanes: int, streams: bool
) -> TileStep:
    program, loops = tile.program, tile.box.loops
    places, columns, bits, starts = [], [], [], []
    for n, operand in enumerate(program.operands):
        if n in staging.homes:
            slot, start, width = staging.homes[n]
            places += [slot, 0]
            columns.append(dense(loops, width)[depth:])
            bits.append(8 * width)
        else:
            start, width = 0, pitch(operand)
            long = tile.large and not (streams and n == 0) and tile.box.size * width > 2 * _NEAR
            places += [n, _NEAR if long and len(chain(loops, n, width)) == len(loops) else 0]
            columns.append([loop.strides[n] for loop in loops[depth:]])
            bits.append(0 if n % operand.ways else tile.bits(n) * operand.ways)
        starts.append(start)
    located = tuple(filter(tile.is_placed, sorted(staging.homes)))
    direct = (n for n in range(streams, len(access)) if access[n] == "direct")
    fetched = tuple(n for n in direct if bits[n] and not tile.is_placed(n))
    constant = tuple(how == "constant" for how in access)
    length = max(math.prod(loop.extent for loop in loops[:depth]), lanes)
    if tile.large and (
        length % (longer := long_lane_count(program, tile.target)) == 0 or length > 16 * longer
    ):
        lanes = longer
    kernel = Compute(program, lanes, tuple(bits), constant, streams, fetched if tile.large else None, located)
    rows = [
        (loop.extent, strides)
        for loop, strides in zip(loops[depth:], zip(*columns, strict=True), strict=True)
    ]
    parameters: JobWords = [
        length,
        math.prod(extent for extent, _ in rows),
        *places,
        table(rows, tuple(starts)),
    ]
    return TileStep(kernel, [*lookahead_words(staging.fetches[None], tile.box.size), *parameters])


def _streams(tile: Tile) -> bool:
    """Streaming stores pay only where they fill whole lines, or nearly so.

    Where they are slow, the cache is quicker until enough threads saturate the memory, unless the rows lie
    whole pages apart and so evict one another.
    """
    loops, bits = tile.box.loops, tile.bits(0) * tile.program.operands[0].ways
    run = chain(loops, 0, max(bits // 8, 1))
    pitches = [loop.strides[0] for dim, loop in enumerate(loops) if dim not in run]
    if (
        not tile.target.streams_quickly
        and get_num_threads() <= _FEW
        and all(step % _PAGE for step in pitches)
    ):
        return False
    contiguous = math.prod(loops[dim].extent for dim in run) * bits // 8
    if any(step % 16 for step in pitches):  # each row has two lines that it shares
        return contiguous >= 8 * LINE
    return contiguous >= 4 * LINE or contiguous % LINE == 0


def _by_rows(tile: Tile, operand: int) -> bool:
    """Whether a mover would have to copy it a few bytes at a time, as the pixels of a transposed image."""
    loops, width = tile.box.loops, tile.bits(operand) // 8
    if not width or len(loops) < 3 or loops[0].extent >= MAX_WAYS or loops[0].extent * width in (2, 4, 8):
        return False
    return abs(loops[1].strides[operand]) > MAX_WAYS * width and chain(loops, operand, width)[:1] == [0]


def _access(tile: Tile, n: int, depth: int, lanes: int) -> str:
    """How operand `n` is reached if the innermost `depth` loops make a row."""
    operand, row = tile.program.operands[n], tile.box.loops[:depth]
    if operand.is_scalar or (row and n >= tile.program.outputs and not any(loop.strides[n] for loop in row)):
        return "constant"
    if math.prod(loop.extent for loop in row) < lanes or chain(row, n, pitch(operand)) != list(range(depth)):
        return "staged"
    if operand.role is Role.COUNTER or any(loop.strides[n] < 0 for loop in row):
        return "staged"
    if operand.dtype.is_packed:
        merged = Loop(math.prod(loop.extent for loop in row), row[0].strides)
        if not tile._replace(box=tile.box._replace(loops=(merged, *tile.box.loops[depth:]))).on_bytes(n):
            return "staged"
    return "direct"


def _staging_cost(tile: Tile, operand: int) -> int:
    if operand < tile.program.outputs and tile.bits(operand) == 4:  # half a byte at a time
        return 10_000
    return 200 if tile.is_invariant(operand) else 4000 if _by_rows(tile, operand) else 1000


def _cost(tile: Tile, depth: int, access: Sequence[str], lanes: int) -> int:
    """About how many passes over the tile this choice takes, in thousandths."""
    loops = tile.box.loops
    length = math.prod(loop.extent for loop in loops[:depth])
    if length < lanes and depth < len(loops):
        return 1 << 40
    staging = sum(_staging_cost(tile, n) for n, how in enumerate(access) if how == "staged")
    ragged = -(-length // lanes) - length // lanes  # 0 or 1, without a branch for a recipe to guard
    return staging + 1000 * lanes * (2 + ragged * (12 if tile.large else 2)) // max(length, lanes)
