"""A box at known alignments, and the accesses that those allow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ....primitives.planning.boxes import Box, Loop, chain
from ....primitives.scalar.expression import Program, Role
from ...codegen.patterns import Pattern, operand_pattern
from ..kernels.code import VECTOR_BYTES, Access, piece_bytes
from ..kernels.elementwise import Lines, Tiles

BYTES_IN_FLIGHT = 32  # that each thread loads before it computes
INSTRUCTIONS = 1200  # a thread, past which unrolling only slows the compile
LARGE = 1 << 18  # elements, from which it pays to compile for odd rows, and to launch again for an odd tail


class ChosenKernel(NamedTuple):
    kernel: Lines | Tiles
    blocks: int
    words: list[int]
    rest: Box | None = None  # what it leaves to another launch


class AlignedBox(NamedTuple):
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

    def units(self, n: int) -> int:
        """An operand's address units in a byte."""
        return 2 if self.program.operands[n].dtype.is_packed else 1

    def aligned(self, n: int, count: int, others: Sequence[Loop], shift: int = 0) -> bool:
        """Whether runs of `count` elements, repeated by some loops, can be read in whole pieces."""
        operand = self.program.operands[n]
        unit = piece_bytes(operand.dtype.bits, count) * self.units(n) if count > 1 else self.width(n)
        places = self.starts[n] + shift, self.grains[n] * self.units(n)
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
        if contiguous_loops(along, n, self.width(n)) == len(along):
            return Access.CONTIGUOUS if self.aligned(n, lanes, others) else None
        if whole and along[0].strides[n] == self.width(n):
            return Access.CONTIGUOUS if self.aligned(n, lanes, [*along[1:], *others]) else None
        packed_output = n < self.program.outputs and self.program.operands[n].dtype.is_packed
        return Access.STRIDED if whole and n and not packed_output else None

    def lane_choices(self, operands: Sequence[int], count: int) -> list[int]:
        """Vector lengths that divide `count`, the longest first and ending in 1."""
        varying = [n for n in operands if not self.program.operands[n].is_scalar]
        most = VECTOR_BYTES // max(map(self.width, varying), default=1)
        while most > 4 and most * len(self.program.code) > INSTRUCTIONS:
            most //= 2
        return [lanes for lanes in (16, 8, 4, 2) if min(most, 4) <= lanes <= most and count % lanes == 0] + [
            1
        ]


def contiguous_loops(loops: Sequence[Loop], n: int, width: int) -> int:
    """How many of the loops, from the first, an operand is contiguous along."""
    for count, (extent, strides) in enumerate(loops):
        if strides[n] != width:
            return count
        width *= extent
    return len(loops)


def bucket(rank: int) -> int:
    """Ranks are rounded up, so that few kernels serve all shapes."""
    return 1 << max(rank - 1, 0).bit_length()


def unrolling(program: Program, access: Sequence[Access], elements: int) -> int:
    pairs = list(zip(program.operands, access, strict=True))[program.outputs :]
    loaded = elements * sum(
        op.dtype.width for op, how in pairs if how not in (Access.SCALAR, Access.CONSTANT)
    )
    most = min(4 if elements > 1 else 8, INSTRUCTIONS // (elements * len(program.code)))
    return 1 << max(min(BYTES_IN_FLIGHT // max(loaded, 1), most), 1).bit_length() - 1


def leader(placed: AlignedBox, pattern: Pattern) -> list[int]:
    """The first operand with this pattern, and the loops along which it is contiguous."""
    program, box, *_ = placed
    n = next(n for n in range(len(program.operands)) if operand_pattern(program, box, n) is pattern)
    return [n, *chain(box.loops, n, placed.width(n))]
