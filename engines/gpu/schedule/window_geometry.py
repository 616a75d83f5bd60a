"""Chooses windows, for short axes, small strides, and rows that are odd or out of line."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence

from ....primitives.planning.boxes import MAX_WAYS, Box, Loop
from ....primitives.scalar.expression import Program, Role
from ..kernels.code import SHARED_BYTES, THREADS, VECTOR_BYTES, Access, piece_bytes
from ..kernels.elementwise import Lines
from ..kernels.windows import Strand, Window
from .placed import INSTRUCTIONS, LARGE, AlignedBox, ChosenKernel, bucket, unrolling

_LONG_ROW = 8  # items, from which few of them cross a seam
_LONG_ITEM = 64  # bytes, that a thread takes of pixels which are whole vectors


class _Walk:
    """A box as items of `lanes` along one loop, for each way across another, if there is one."""

    def __init__(self, placed: AlignedBox, along: int, across: int | None, lanes: int) -> None:
        self.placed, self.lanes, self._dims = placed, lanes, (along, across)
        loops, self.operands = placed.box.loops, placed.program.operands
        self.along = loops[along]
        self.across = Loop(1, (0,) * len(self.operands)) if across is None else loops[across]
        self.others = [loop for dim, loop in enumerate(loops) if dim not in (along, across)]
        self.ways, ragged = operator.index(self.across.extent), self.along.extent % lanes != 0
        self.torn = tuple(n for n in range(len(self.operands)) if ragged and not self._runs_on(n))
        self.rest = (
            self.along.extent * math.prod(loop.extent for loop in self.others) % lanes if ragged else 0
        )

    def _runs_on(self, n: int) -> bool:
        """Whether each row of an operand starts one step after the last."""
        inner = [self.along, *self.others]
        return all(b.strides[n] == a.extent * a.strides[n] for a, b in zip(inner, self.others, strict=False))

    def _is_close(self, n: int) -> bool:
        width, step = self.placed.width(n), self.along.strides[n]
        if n in self.torn and (
            self.lanes < 4
            or self.operands[n].dtype.bits not in (8, 16)
            or self.along.extent < _LONG_ROW * self.lanes
        ):
            return False
        whole = self.operands[n].role is Role.ELEMENT and self.placed.single(n) is Access.STRIDED
        return whole and 0 < abs(step) <= max(MAX_WAYS, self.operands[n].ways) * width and not step % width

    def _distance(self, first: Strand, other: Strand) -> int | None:
        """In elements, if two strands may share a window."""
        box, outputs, (m, n) = self.placed.box, self.placed.program.outputs, (first[0], other[0])
        kinds = [(box.args[k], self.operands[k].dtype, k < outputs) for k in (m, n)]
        if kinds[0] != kinds[1] or any(
            loop.strides[m] != loop.strides[n] for loop in (self.along, *self.others)
        ):
            return None
        start, own = (box.offsets[k] + way * self.across.strides[k] for k, way in (first, other))
        width = self.placed.width(n)
        most = self.along.strides[n] - width if n < outputs else MAX_WAYS * width
        return (
            operator.index((own - start) // width)
            if abs(own - start) <= most and not (own - start) % width
            else None
        )

    def groups(self) -> Iterator[dict[Strand, int]]:
        """Strands that lie close together, with their distances from the first."""
        pending = [
            (n, way) for n in range(len(self.operands)) if self._is_close(n) for way in range(self.ways)
        ]
        while pending:
            distances = {strand: self._distance(pending[0], strand) for strand in pending[1:]}
            yield {pending[0]: 0} | {strand: at for strand, at in distances.items() if at is not None}
            pending = [strand for strand, at in distances.items() if at is None]

    def window(self, group: dict[Strand, int]) -> Window | None:
        placed, (n, way) = self.placed, next(iter(group))
        bits, step = self.operands[n].dtype.bits, operator.index(self.along.strides[n] // placed.width(n))
        if self.lanes * step * bits % 8:  # every other item would start in the middle of a byte
            return None
        units, full = placed.units(n), piece_bytes(bits, self.lanes * abs(step))
        rows = (
            [loop.strides[n] for loop in self.others]
            if n in self.torn or not self.along.extent % self.lanes
            else []
        )
        jumps, piece = [*rows, *[self.along.strides[n]] * (n in self.torn)], min(full, placed.grains[n])
        while piece and any(jump % (piece * units) for jump in jumps):
            piece //= 2
        start = placed.starts[n] + way * self.across.strides[n]
        if n < placed.program.outputs or placed.box.size < LARGE:
            fills = sorted(group.values()) == list(range(step)) or n >= placed.program.outputs
            if piece < full or not fills or (start + min(group.values()) * placed.width(n)) % (piece * units):
                return None
        if piece >= min(full, 4):
            return Window(
                tuple(group), tuple(group.values()), step, piece, operator.index(start % (piece * units))
            )
        shifts = bits != 4 and placed.grains[n] >= 4
        return Window(tuple(group), tuple(group.values()), step, 4, None) if shifts else None

    def access(self, n: int) -> Access | None:
        """Of an operand that is in no window."""
        single = self.placed.single(n)
        if n < self.placed.program.outputs or single is Access.UNALIGNED:
            return None
        return Access.CONSTANT if single is Access.STRIDED and not self.along.strides[n] else single

    def left(self) -> Box | None:
        """The end of the last row, which is less than an item."""
        box = self.placed.box
        for dim, (extent, _) in enumerate(box.loops):
            count = self.rest if dim == self._dims[0] else extent if dim == self._dims[1] else 1
            box = box.part(dim, extent - count, count)
        return box._replace(loops=tuple(loop for loop in box.loops if loop.extent > 1)) if self.rest else None


def _is_heavy(program: Program, elements: int) -> bool:
    """Whether an item takes so many registers that few blocks run at once."""
    return elements * len(program.code) > INSTRUCTIONS


def _relayed(kernel: Lines) -> Lines:
    """With a relay, if one window has all that an item writes, and that is several vectors."""
    outputs, first = kernel.program.outputs, kernel.windows[:1]
    if [len(window.strands) for window in first] != [outputs * kernel.ways] or first[0].strands[0][0]:
        return kernel
    pieces, odd = divmod(
        kernel.lanes * first[0].step * kernel.program.operands[0].dtype.bits, 8 * VECTOR_BYTES
    )
    most = SHARED_BYTES // (THREADS * VECTOR_BYTES * max(pieces, 1))
    if odd or pieces < 2 or not most or _is_heavy(kernel.program, kernel.lanes * kernel.ways):
        return kernel
    return kernel._replace(relayed=pieces, unroll=min(kernel.unroll, 1 << most.bit_length() - 1))


def windowed(placed: AlignedBox, along: int, across: int | None = None) -> ChosenKernel | None:
    program, (extent, strides) = placed.program, placed.box.loops[along]
    operands = range(len(program.operands))
    moving = [n for n in operands if strides[n]]
    choices = placed.lane_choices(moving, extent if placed.box.size < LARGE else 0)[:-1]
    if (pixel := program.operands[0].ways * placed.width(0)) % VECTOR_BYTES == 0:
        choices = [max(_LONG_ITEM // pixel, 1)]
    ways = 1 if across is None else placed.box.loops[across].extent
    while (
        choices[1:] and _is_heavy(program, choices[0] * ways) and not choices[1] * ways * pixel % VECTOR_BYTES
    ):
        del choices[0]
    for lanes in choices:
        walk = _Walk(placed, along, across, lanes)
        if extent < lanes or any(n < program.outputs for n in walk.torn):
            continue
        windows: Sequence[Window | None] = [walk.window(group) for group in walk.groups()]
        found = tuple(filter(None, windows))
        inside = {n for window in found for n, _ in window.strands}
        access = tuple(filter(None, (Access.WINDOW if n in inside else walk.access(n) for n in operands)))
        if len(found) == len(windows) and len(access) == len(operands):
            unroll, rank = unrolling(program, access, lanes * walk.ways), bucket(1 + len(walk.others))
            kernel = Lines(program, access, lanes, walk.ways, unroll, rank, placed.wide, found, walk.torn)
            kernel = _relayed(kernel) if placed.box.size >= LARGE else kernel
            return ChosenKernel(kernel, *kernel.geometry(walk.along, walk.across, walk.others), walk.left())
    return None
