"""Chooses the tiles of a transpose."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from ....primitives.planning.boxes import chain
from ....primitives.scalar.expression import Role
from ...codegen.patterns import share_loops
from ..kernels.code import SHARED_BYTES, THREADS, VECTOR_BYTES, Access, even_part
from ..kernels.elementwise import Tiles
from .placed import INSTRUCTIONS, LARGE, AlignedBox, ChosenKernel, bucket, contiguous_loops

TILE_BYTES = 16 << 10


def tiled(placed: AlignedBox, leader: int, shared: int = 0) -> ChosenKernel | None:
    """`leader` is contiguous along another loop than the destination, after the `shared` innermost."""
    program, box, *_ = placed
    operands, pixel = range(len(program.operands)), box.loops[:shared]
    ways = math.prod(operator.index(loop.extent) for loop in pixel)

    def run(n: int) -> list[int]:
        dims = chain(box.loops, n, placed.width(n))
        return dims[shared : contiguous_loops([box.loops[dim] for dim in dims], n, placed.width(n))][:4]

    if not (run(0) and run(leader)) or run(0)[0] == run(leader)[0]:
        return None
    groups = share_loops(box.loops, run(0), run(leader))
    xs, ys = ([box.loops[dim] for dim in dims] for dims in groups)
    others = [
        loop for dim, loop in enumerate(box.loops) if dim not in (*range(shared), *groups[0], *groups[1])
    ]
    count_x, count_y = (math.prod(loop.extent for loop in loops) for loops in (xs, ys))
    staged = [
        n
        for n in operands[program.outputs :]
        if program.operands[n].role is Role.ELEMENT
        and xs[0].strides[n]
        and contiguous_loops([*pixel, *ys], n, placed.width(n)) == shared + len(ys)
        and placed.single(n) is Access.STRIDED
        and not program.operands[n].dtype.is_packed
    ][:4]
    if not staged or count_x * count_y < THREADS // 2:
        return None
    lanes_y = next(
        lanes
        for lanes in placed.lane_choices(staged, count_y * ways)
        if all(placed.aligned(n, lanes, [*xs, *others]) for n in staged)
    )
    widths = list(map(placed.width, staged))
    shifted = lanes_y * max(widths) < 4 and box.size >= LARGE and count_y * ways >= 4 * VECTOR_BYTES
    if shifted := shifted and min(placed.grains[n] for n in staged) >= 4:
        lanes_y = placed.lane_choices(staged, 0)[0]
    xs, odd = [*pixel, *xs], ways // even_part(ways)
    direct = [n for n in operands if n not in staged and any(loop.strides[n] for loop in xs)]
    for lanes_x in placed.lane_choices(direct, count_x * ways):
        access: Any = tuple(
            Access.STAGED if n in staged else placed.access(n, lanes_x, xs, [*ys, *others]) for n in operands
        )
        if None not in access and THREADS * lanes_x * odd * sum(widths) <= TILE_BYTES:
            break
    if lanes_x == 1 and any(operand.dtype.is_packed for operand in program.operands[: program.outputs]):
        return None
    if THREADS * max(lanes_x, lanes_y) * odd * sum(widths) > SHARED_BYTES:
        return None
    sizes = _tile_size(placed, widths, ways, (count_x, count_y), (lanes_x, lanes_y), shifted)
    ranks = (bucket(len(xs)), bucket(len(ys)), bucket(max(len(others), 2)))
    kernel = Tiles(program, access, *sizes, lanes_x, lanes_y, ranks, placed.wide, ways, shifted)
    return ChosenKernel(kernel, *kernel.geometry(xs, ys, others))


def _tile_size(
    placed: AlignedBox,
    staged: Sequence[int],
    ways: int,
    counts: tuple[int, int],
    lanes: tuple[int, int],
    shifted: bool,
) -> tuple[int, int]:
    """Double whichever side's rows have fewer bytes, unless it is already covered."""
    widths = placed.width(0), min(staged)
    area = min(TILE_BYTES // sum(staged), 32 * THREADS if shifted or min(lanes) > 1 else 16 * THREADS)
    area = min(area, THREADS * INSTRUCTIONS // len(placed.program.code)) // ways
    sizes = [max(lanes[0], 4), max(lanes[1], 4)]
    while 2 * sizes[0] * sizes[1] <= max(area, THREADS * max(lanes) // even_part(ways)):
        side = min((0, 1), key=lambda s: (sizes[s] >= counts[s], sizes[s] * widths[s]))
        sizes[side] *= 2
    return sizes[0], sizes[1]
