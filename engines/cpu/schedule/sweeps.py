"""Tiles a box whose program reads taps, for the step of `kernels/sweeps.py`.

A tile is some rows of a few planes. Its rows are whole unless they are very long.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence

from ....primitives.planning.boxes import Box, Loop
from ....primitives.scalar.program import Program, Role
from ..kernels.code import CACHE_LINE
from ..kernels.sweeps import Sweep
from ..target import Target
from .jobs import TileStep, TileSteps, Tiling, addressing_of
from .tile import contiguous_stride
from .tiling import element_work

_LANES, _MIN_LANES = 16, 8
_SHARED_VECTORS = 8  # that should share the work of finding their taps
_MAX_ALIASED_PLANES, _ALIASING_STRIDE = 4, 4096  # Planes that lie whole pages apart share their cache sets.
_TILE_ELEMENTS = 16 << 10
_LOOP_WORK = 8  # how many times over a loop's instructions are taken to run


def _lane_count(program: Program, length: int, target: Target) -> int:
    """Return the lanes that fit a row, or 0. A loop takes four registers, to spread the cost of each tap."""
    lanes = target.vector_bytes if program.has("loop") else _LANES
    while lanes > length and lanes >= _MIN_LANES:
        lanes //= 2
    return lanes if lanes >= _MIN_LANES else 0


def _depth(program: Program, along: Loop, lanes: int) -> int:
    """Return how many planes a tile should have. If a row's vectors have the same taps, it needs fewer."""
    depth = _SHARED_VECTORS
    while (
        depth > 1
        and program.keeps_taps(along.strides)
        and along.extent * depth >= 2 * _SHARED_VECTORS * lanes
    ):
        depth //= 2
    return depth


def _is_one_weight(program: Program, table: int, constant: Sequence[bool]) -> bool:
    """Return whether all lanes read the same entries of a table."""
    return constant[table] and program.has_invariant_fetches(table, constant)


def _cuts(extent: int, size: int) -> Iterator[tuple[int, int, int]]:
    """Yield the start, the size and the count of the tiles along a loop. The last takes what is left over."""
    if extent < 2 * size:
        yield 0, extent, 1
        return
    count = extent // size - 1
    yield 0, size, count
    yield count * size, extent - count * size, 1


def sweep_tilings(program: Program, box: Box, large: bool, target: Target) -> list[Tiling]:
    """Return the tilings of a box for a sweep step, or none if its operands or its rows do not suit that."""
    if not box.loops or any(operand.dtype.is_packed or operand.ways > 1 for operand in program.operands):
        return []
    along, *outer = box.loops
    lanes = _lane_count(program, along.extent, target)
    strides = zip(along.strides, map(contiguous_stride, program.operands), strict=True)
    if not lanes or any(stride not in (0, contiguous) for stride, contiguous in strides):
        return []
    once = Loop(1, (0,) * len(program.operands))
    depth = _depth(program, along, lanes)
    dims = [dim for dim, loop in enumerate(outer) if depth > 1 and program.keeps_taps(loop.strides)]
    planes = outer.pop(max(dims, key=lambda dim: outer[dim].extent)) if dims else once
    if dims and large and any(stride and not stride % _ALIASING_STRIDE for stride in planes.strides):
        depth = min(depth, _MAX_ALIASED_PLANES)
    rows = outer.pop(0) if outer else once

    width = program.operands[0].dtype.width
    byte_counts = [lanes * width, along.extent * width, *(loop.strides[0] for loop in box.loops[1:])]
    streaming_stores = (
        large and not any(count % CACHE_LINE for count in byte_counts) and along.extent % lanes == 0
    )
    constant, steady = (tuple(not stride for stride in loop.strides) for loop in (along, planes))
    if not dims:  # With one plane all is steady. But the step reads taps best where they may change.
        steady = tuple(
            x.role is not Role.TABLE or _is_one_weight(program, n, constant)
            for n, x in enumerate(program.operands)
        )
    kernel = Sweep(program, lanes, constant, steady, large, streaming_stores)
    return list(_tilings(kernel, [along, planes, rows], outer, depth if dims else 1))


def _tilings(kernel: Sweep, tiled: Sequence[Loop], outer: Sequence[Loop], depth: int) -> Iterator[Tiling]:
    """Yield a tiling for each combination of the cuts along a row, through the planes and down the rows."""
    program, (along, planes, rows) = kernel.program, tiled
    addressing = list(map(addressing_of, program.operands))
    work = element_work(program) * (_LOOP_WORK if program.has("loop") else 1)
    row_count = max(_TILE_ELEMENTS // (along.extent * depth), 1)
    for cuts in itertools.product(
        _cuts(along.extent, _TILE_ELEMENTS), _cuts(planes.extent, depth), _cuts(rows.extent, row_count)
    ):
        starts, sizes, counts = zip(*cuts, strict=True)
        by_operand = zip(*(loop.strides for loop in tiled), strict=True)
        offsets = tuple(sum(map(operator.mul, starts, strides)) for strides in by_operand)
        over_tiles = [
            Loop(count, tuple(size * stride for stride in loop.strides))
            for loop, size, count in zip(tiled, sizes, counts, strict=True)
        ]
        # The planes of a tile are finished before the next ones start, while their rows are in the cache.
        loops = [over_tiles[0], over_tiles[2], *outer, over_tiles[1]]
        step = TileStep(kernel, [*sizes, *planes.strides, *rows.strides])
        yield Tiling(offsets, addressing, loops, math.prod(sizes) * work, TileSteps([step], []))
