"""Chooses the kernel and the launch geometry for each box. It needs no device."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...primitives.planning.boxes import Box, Loop, chain
from ...primitives.planning.plan import Stage
from ...primitives.scalar.expression import Program, Role
from ..codegen.patterns import Pattern, box_pattern, operand_pattern, share_loops
from .code import THREADS, VECTOR_BYTES, Access, piece_bytes
from .kernels import KernelKey, Lines, Tiles

MAX_BOX = 1 << 30  # elements; indices are then 32-bit, with room for a last partial block
BYTES_IN_FLIGHT = 32  # that each thread loads before it computes
TILE_BYTES = 16 << 10
_INSTRUCTIONS = 1200  # a thread, past which unrolling only slows the compile
_SPLIT_TAIL = 1 << 18  # elements, from which a second launch for an odd tail pays


class Work(NamedTuple):
    box: Box
    blocks: int
    words: list[int]
    threads: int = THREADS


class Placed(NamedTuple):
    """A box, and where each operand starts modulo 16 bytes, in its address units."""

    program: Program
    box: Box
    starts: tuple[int, ...]
    grains: tuple[int, ...]  # the most that can be assumed of each one's alignment, in bytes

    @property
    def wide(self) -> bool:
        reach = ([extent * abs(stride) for stride in strides] for extent, strides in self.box.loops)
        return any(sum(column) >= 1 << 31 for column in zip(*reach, strict=True))

    def width(self, n: int) -> int:
        return self.program.operands[n].dtype.width

    def aligned(self, n: int, count: int, others: Sequence[Loop], shift: int = 0) -> bool:
        """Whether runs of `count` elements, repeated by some loops, can be read in whole pieces."""
        operand = self.program.operands[n]
        bits = operand.dtype.bits
        unit = piece_bytes(bits, count) * (2 if bits == 4 else 1) if count > 1 else self.width(n)
        places = self.starts[n] + shift, self.grains[n] * (2 if bits == 4 else 1)
        strides = [loop.strides[n] for loop in others] + [operand.grain] * (operand.role is Role.TABLE)
        return not operand.in_memory or not any(at % unit for at in (*places, *strides))

    def single(self, n: int) -> Access:
        """The access to one element at a time."""
        if self.program.operands[n].is_scalar:
            return Access.SCALAR
        return Access.STRIDED if self.aligned(n, 1, self.box.loops) else Access.UNALIGNED

    def access(self, n: int, lanes: int, along: Sequence[Loop], others: Sequence[Loop]) -> Access | None:
        """The access to `lanes` elements at a time along some loops, or None if there is none."""
        single = self.single(n)
        if lanes == 1 or single is Access.SCALAR:
            return single
        whole = along[0].extent % lanes == 0
        if single is Access.UNALIGNED:
            return None
        if not any(loop.strides[n] for loop in along[: 1 if whole else None]):
            return Access.CONSTANT
        if self.program.operands[n].role is Role.COUNTER:
            return Access.STRIDED if whole else None
        if _contiguous(along, n, self.width(n)) == len(along):
            return Access.CONTIGUOUS if self.aligned(n, lanes, others) else None
        if whole and along[0].strides[n] == self.width(n):
            return Access.CONTIGUOUS if self.aligned(n, lanes, [*along[1:], *others]) else None
        packed_output = n < self.program.outputs and self.program.operands[n].dtype.is_packed
        return Access.STRIDED if whole and n and not packed_output else None

    def lane_choices(self, operands: Sequence[int], count: int) -> list[int]:
        """Vector lengths that divide `count`, the longest first and ending in 1."""
        varying = [n for n in operands if not self.program.operands[n].is_scalar]
        most = VECTOR_BYTES // max(map(self.width, varying), default=1)
        while most > 4 and most * len(self.program.code) > _INSTRUCTIONS:
            most //= 2
        return [lanes for lanes in (16, 8, 4, 2) if min(most, 4) <= lanes <= most and count % lanes == 0] + [
            1
        ]


def _contiguous(loops: Sequence[Loop], n: int, width: int) -> int:
    """How many of the loops, from the first, an operand is contiguous along."""
    for count, (extent, strides) in enumerate(loops):
        if strides[n] != width:
            return count
        width *= extent
    return len(loops)


def bucket(rank: int) -> int:
    """Ranks are rounded up, so that few kernels serve all shapes."""
    return 1 << max(rank - 1, 0).bit_length()


def _unroll(program: Program, access: Sequence[Access], elements: int) -> int:
    pairs = list(zip(program.operands, access, strict=True))[program.outputs :]
    loaded = elements * sum(
        op.dtype.width for op, how in pairs if how not in (Access.SCALAR, Access.CONSTANT)
    )
    most = min(4 if elements > 1 else 8, _INSTRUCTIONS // (elements * len(program.code)))
    return 1 << max(min(BYTES_IN_FLIGHT // max(loaded, 1), most), 1).bit_length() - 1


def _lines(placed: Placed, most_lanes: int = 16, least_rank: int = 1) -> tuple[KernelKey, int, list[int]]:
    program, box, *_ = placed
    operands = range(len(program.operands))
    along, *others = box.loops or [Loop(1, tuple(map(placed.width, operands)))]
    moving = [n for n in operands if along.strides[n]]
    for lanes in placed.lane_choices(moving, along.extent):
        access: Any = tuple(placed.access(n, lanes, [along], others) for n in operands)
        if lanes <= most_lanes and None not in access:
            break
    rank = bucket(max(1 + len(others), least_rank))
    kernel = Lines(program, access, lanes, 1, _unroll(program, access, lanes), rank, placed.wide)
    return kernel, *kernel.geometry(along, Loop(1, (0,) * len(operands)), others)


def _leader(placed: Placed, pattern: Pattern) -> list[int]:
    """The loops along which the first operand with this pattern is contiguous."""
    program, box, *_ = placed
    n = next(n for n in range(len(program.operands)) if operand_pattern(program, box, n) is pattern)
    return [n, *chain(box.loops, n, placed.width(n))]


def _woven(placed: Placed) -> tuple[KernelKey, int, list[int]] | None:
    program, box, *_ = placed
    _, second, *_ = _leader(placed, Pattern.INTERLEAVED)
    across, along = sorted((box.loops[0], box.loops[second]), key=lambda loop: loop.extent)
    others = [loop for dim, loop in enumerate(box.loops) if dim not in (0, second)]
    operands, ways = range(len(program.operands)), operator.index(across.extent)

    def access_of(n: int, lanes: int) -> Access | None:
        width, step = placed.width(n), across.strides[n]
        woven = along.strides[n] == ways * width and abs(step) == width
        if not woven or (step < 0 and n < program.outputs) or program.operands[n].role is not Role.ELEMENT:
            return placed.access(n, lanes, [along], [across, *others])
        if not placed.aligned(n, lanes * ways, others, min(step, 0) * (ways - 1)):
            return None
        return Access.WOVEN if step > 0 else Access.WOVEN_BACKWARDS

    for lanes in placed.lane_choices([n for n in operands if along.strides[n]], along.extent)[:-1]:
        access: Any = tuple(access_of(n, lanes) for n in operands)
        if None not in access:
            unroll = _unroll(program, access, lanes * ways)
            kernel = Lines(program, access, lanes, ways, unroll, bucket(1 + len(others)), placed.wide)
            return kernel, *kernel.geometry(along, across, others)
    return None


def _tiles(placed: Placed, pattern: Pattern) -> tuple[KernelKey, int, list[int]] | None:
    program, box, *_ = placed
    operands = range(len(program.operands))
    leader, *along_y = _leader(placed, pattern)
    along_y = along_y[: _contiguous([box.loops[dim] for dim in along_y], leader, placed.width(leader))]
    if not along_y:
        return None
    groups = share_loops(box.loops, chain(box.loops, 0, placed.width(0))[:4], along_y[:4])
    xs, ys = ([box.loops[dim] for dim in dims] for dims in groups)
    others = [loop for dim, loop in enumerate(box.loops) if dim not in (*groups[0], *groups[1])]
    count_x, count_y = (math.prod(loop.extent for loop in loops) for loops in (xs, ys))
    staged = [
        n
        for n in operands[program.outputs :]
        if operand_pattern(program, box, n) in (Pattern.TRANSPOSED, Pattern.INTERLEAVED)
        and _contiguous(ys, n, placed.width(n)) == len(ys)
        and placed.single(n) is Access.STRIDED
        and not program.operands[n].dtype.is_packed
    ][:4]
    if not staged or count_x * count_y < THREADS // 2:
        return None
    lanes_y = next(
        lanes
        for lanes in placed.lane_choices(staged, count_y)
        if all(placed.aligned(n, lanes, [*xs, *others]) for n in staged)
    )
    direct = [n for n in operands if n not in staged and any(loop.strides[n] for loop in xs)]
    for lanes_x in placed.lane_choices(direct, count_x):
        access: Any = tuple(
            Access.STAGED if n in staged else placed.access(n, lanes_x, xs, [*ys, *others]) for n in operands
        )
        if None not in access and THREADS * lanes_x * sum(map(placed.width, staged)) <= TILE_BYTES:
            break
    if lanes_x == 1 and any(operand.dtype.is_packed for operand in program.operands[: program.outputs]):
        return None
    lanes = (lanes_x, lanes_y)
    size_x, size_y = _tile_size(placed, staged, (count_x, count_y), lanes)
    ranks = (bucket(len(xs)), bucket(len(ys)), bucket(max(len(others), 2)))
    kernel = Tiles(program, access, size_x, size_y, *lanes, ranks, placed.wide)
    return kernel, *kernel.geometry(xs, ys, others)


def _tile_size(
    placed: Placed, staged: Sequence[int], counts: tuple[int, int], lanes: tuple[int, int]
) -> tuple[int, int]:
    """Double whichever side's rows have fewer bytes, unless it is already covered."""
    widths = placed.width(0), min(map(placed.width, staged))
    each = sum(map(placed.width, staged))
    area = min(TILE_BYTES // each, 32 * THREADS if min(lanes) > 1 else 16 * THREADS)
    area = min(area, THREADS * _INSTRUCTIONS // len(placed.program.code))
    sizes = [max(lanes[0], 4), max(lanes[1], 4)]
    while 2 * sizes[0] * sizes[1] <= max(area, THREADS * max(lanes)):
        side = min((0, 1), key=lambda s: (sizes[s] >= counts[s], sizes[s] * widths[s]))
        sizes[side] *= 2
    return sizes[0], sizes[1]


def pieces(box: Box) -> Iterator[Box]:
    """The box, cut where it is too large for 32-bit indices."""
    if box.size > MAX_BOX:
        dim = max(range(len(box.loops)), key=lambda dim: box.loops[dim].extent)
        extent = box.loops[dim].extent
        cut = 1 << (extent - 1).bit_length() - 1
        yield from pieces(box.part(dim, 0, cut))
        yield from pieces(box.part(dim, cut, extent - cut))
    else:
        yield box


def _without_tail(box: Box) -> list[Box]:
    """A long flat box, cut so that an odd tail does not cost all of it its vectors."""
    tail = box.size % VECTOR_BYTES
    if len(box.loops) != 1 or box.size < _SPLIT_TAIL or not tail:
        return [box]
    return [box.part(0, 0, box.size - tail), box.part(0, box.size - tail, tail)]


def _choose(placed: Placed, general: bool) -> tuple[KernelKey, int, list[int]]:
    if general:
        return _lines(placed, 1)
    pattern = box_pattern(placed.program, placed.box)
    found = _woven(placed) if pattern is Pattern.INTERLEAVED else None
    if found is None and pattern in (Pattern.INTERLEAVED, Pattern.TRANSPOSED):
        found = _tiles(placed, pattern)
    return found or _lines(placed)


def position_scales(program: Program) -> list[int]:
    """Each operand's address units in a byte. A counter is only its offset."""
    return [
        0 if operand.role is Role.COUNTER else 2 if operand.dtype.is_packed else 1
        for operand in program.operands
    ]


def starts_of(box: Box, residues: Sequence[int], scales: Sequence[int]) -> tuple[int, ...]:
    places = zip(box.args, box.offsets, scales, strict=True)
    return tuple(
        scale and (residues[arg] * scale + offset) % (VECTOR_BYTES * scale) for arg, offset, scale in places
    )


def launches(
    stage: Stage, residues: Sequence[int], general: bool = False, grains: Sequence[int] | None = None
) -> dict[KernelKey, list[Work]]:
    """The boxes that each kernel runs. `residues` are the arguments' addresses modulo 16."""
    grains = grains or [VECTOR_BYTES] * len(residues)
    groups: dict[KernelKey, list[Work]] = {}
    for program, boxes in stage.sweeps:
        several = len({box.args for box in boxes}) > 1
        parts = [part for box in boxes for part in pieces(box)]
        parts = parts if several else [part for box in parts for part in _without_tail(box)]
        scales = position_scales(program)
        keys = [
            (box.loops, starts_of(box, residues, scales), tuple(grains[arg] for arg in box.args))
            for box in parts
        ]
        distinct = {key: Placed(program, box, *key[1:]) for key, box in zip(keys, parts, strict=True)}
        chosen = {key: _choose(placed, general) for key, placed in distinct.items()}
        lines = {
            key: found[0]
            for key, found in chosen.items()
            if isinstance(found[0], Lines) and found[0].ways == 1
        }
        if several and len(set(lines.values())) > 1:  # one launch for all, with what they have in common
            lanes, rank = min(k.lanes for k in lines.values()), max(k.rank for k in lines.values())
            chosen.update({key: _lines(distinct[key], lanes, rank) for key in lines})
        for key, box in zip(keys, parts, strict=True):
            kernel, blocks, words = chosen[key]
            groups.setdefault(kernel, []).append(Work(box, blocks, words))
    return groups
