"""A box whose operands have known alignments, and the accesses that those allow.

A GPU loads a vector only from an address that is aligned to its size, so the choice of a kernel depends on
two facts about each argument. Its *residue* is its address modulo 16. Its *base alignment* is the power of
two, at most 16 bytes, up to which that residue can be trusted. That is less than 16 only for an OpenCL buffer
over the host's memory, whose real address is not known.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ....primitives.planning.boxes import Box, Loop
from ....primitives.scalar.program import Program, Role
from ..kernels.code import VECTOR_BYTES, Access
from ..kernels.tensors import WORD_BYTES, chunk_bytes
from .choices import MAX_INSTRUCTIONS

_SHORTEST_VECTOR = 4  # lanes; a shorter vector is used only where the elements are too wide for this many


class AlignedBox(NamedTuple):
    """An aligned box is a box, its program, and how each operand is aligned. `n` is an operand's number."""

    program: Program
    box: Box
    start_residues: tuple[int, ...]  # modulo 16 bytes, in address units; of a counter, modulo its group
    base_alignments: tuple[int, ...]  # of each operand's argument, in bytes

    @property
    def wide(self) -> bool:
        """Whether the offsets of some operand may not fit in 32 bits."""
        reaches_by_loop = ([extent * abs(stride) for stride in strides] for extent, strides in self.box.loops)
        return any(sum(reaches) >= 1 << 31 for reaches in zip(*reaches_by_loop, strict=True))

    def width(self, n: int) -> int:
        """Return the size of an operand's elements, in its address units."""
        return self.program.operands[n].dtype.width

    def units_per_byte(self, n: int) -> int:
        return 2 if self.program.operands[n].dtype.is_packed else 1

    def is_aligned(self, n: int, count: int, outer_loops: Sequence[Loop]) -> bool:
        """Return whether runs of `count` elements, repeated by `outer_loops`, can move in whole chunks."""
        operand = self.program.operands[n]
        if not operand.in_memory:
            return True
        units = self.units_per_byte(n)
        alignment = chunk_bytes(operand.dtype.bits, count) * units if count > 1 else self.width(n)
        # An address is a sum of multiples of these.
        terms = [self.start_residues[n], self.base_alignments[n] * units]
        terms += [loop.strides[n] for loop in outer_loops]
        if operand.role is Role.TABLE:
            terms.append(operand.grain)
        return not any(term % alignment for term in terms)

    def element_access(self, n: int) -> Access:
        """Return the access to one element of an operand at a time."""
        if self.program.operands[n].is_scalar:
            return Access.SCALAR
        return Access.STRIDED if self.is_aligned(n, 1, self.box.loops) else Access.UNALIGNED

    def vector_access(
        self, n: int, lanes: int, lane_loops: Sequence[Loop], outer_loops: Sequence[Loop]
    ) -> Access | None:
        """Return the access to `lanes` elements of an operand at a time, or None if there is none.

        The lanes count through `lane_loops`, innermost first, and `outer_loops` are the box's other loops.
        """
        operand, width = self.program.operands[n], self.width(n)
        element_access = self.element_access(n)
        if lanes == 1 or element_access is Access.SCALAR:
            return element_access
        within_one_loop = lane_loops[0].extent % lanes == 0  # so no vector carries into the second loop
        if element_access is Access.UNALIGNED:
            return None
        spanned_loops = lane_loops[:1] if within_one_loop else lane_loops
        if not any(loop.strides[n] for loop in spanned_loops):
            return Access.CONSTANT
        if operand.role is Role.COUNTER:
            other_loops = [*lane_loops[1:], *outer_loops]
            return self.counter_access(n, lanes, lane_loops[0], other_loops) if within_one_loop else None
        if count_contiguous_loops(lane_loops, n, width) == len(lane_loops):
            return Access.CONTIGUOUS if self.is_aligned(n, lanes, outer_loops) else None
        if within_one_loop and lane_loops[0].strides[n] == width:
            return Access.CONTIGUOUS if self.is_aligned(n, lanes, [*lane_loops[1:], *outer_loops]) else None
        # Vectors are never scattered to the first output, nor to one whose elements share their bytes.
        must_be_contiguous = n == 0 or (n < self.program.outputs and operand.dtype.is_packed)
        return Access.STRIDED if within_one_loop and not must_be_contiguous else None

    def shifted_access(self, n: int, lanes: int, lane_loop: Loop) -> Access | None:
        """Return the access to an operand in vectors that start at any element, if it has one."""
        operand, width = self.program.operands[n], self.width(n)
        is_plain = operand.role is Role.ELEMENT and self.element_access(n) is Access.STRIDED
        if not is_plain or operand.dtype.is_packed or lane_loop.strides[n] != width:
            return None
        return Access.SHIFTED if WORD_BYTES <= lanes * width <= self.base_alignments[n] else None

    def counter_access(self, n: int, lanes: int, lane_loop: Loop, outer_loops: Sequence[Loop]) -> Access:
        """Return the access to a counter, which is contiguous if the lanes run through whole groups of it."""
        group = min(self.program.operands[n].group, lanes)
        if group == 1 or lane_loop.strides[n] != 1:
            return Access.STRIDED
        terms = [self.start_residues[n], *(loop.strides[n] for loop in outer_loops)]
        return Access.STRIDED if any(term % group for term in terms) else Access.CONTIGUOUS

    def lane_choices(self, operands: Sequence[int], extent: int = 0) -> list[int]:
        """Return the numbers of lanes to try for vectors of these operands, from the most down to 1.

        Each divides `extent`, if one is given. A long program gets fewer lanes, to keep its kernel small.
        """
        widths = [self.width(n) for n in operands if self.program.operands[n].in_memory]
        longest = VECTOR_BYTES // max(widths, default=1)
        while longest > _SHORTEST_VECTOR and longest * len(self.program.code) > MAX_INSTRUCTIONS:
            longest //= 2
        shortest = min(longest, _SHORTEST_VECTOR)
        choices = [lanes for lanes in (16, 8, 4, 2) if shortest <= lanes <= longest and extent % lanes == 0]
        return [*choices, 1]


def count_contiguous_loops(loops: Sequence[Loop], operand: int, width: int) -> int:
    """Return how many of the loops, from the first on, an operand with this width is contiguous along."""
    dense_stride = width
    for count, (extent, strides) in enumerate(loops):
        if strides[operand] != dense_stride:
            return count
        dense_stride *= extent
    return len(loops)


def position_scales(program: Program) -> list[int]:
    """Return each operand's `scale` in `position = argument * scale + offset`.

    It is the operand's address units in a byte, or 0 for a counter, which is only its offset.
    """
    scales = []
    for operand in program.operands:
        if operand.role is Role.COUNTER:
            scales.append(0)
        else:
            scales.append(2 if operand.dtype.is_packed else 1)
    return scales


def start_residues(box: Box, residues: Sequence[int], scales: Sequence[int]) -> tuple[int, ...]:
    """Return where each operand of a box starts modulo 16 bytes, from the residue of each argument.

    >>> start_residues(Box((), args=(1, 0), offsets=(20, 3)), residues=[8, 0], scales=[1, 2])
    (4, 19)
    """
    return tuple(
        (residues[arg] * scale + offset) % (VECTOR_BYTES * scale) if scale else 0
        for arg, offset, scale in zip(box.args, box.offsets, scales, strict=True)
    )


def aligned_box(
    program: Program, box: Box, residues: Sequence[int], base_alignments: Sequence[int] | None
) -> AlignedBox:
    """Return a box with the alignment of its operands, given that of each argument of its stage."""
    alignments = tuple(base_alignments[arg] if base_alignments else VECTOR_BYTES for arg in box.args)
    starts = list(start_residues(box, residues, position_scales(program)))
    for n, operand in enumerate(program.operands):
        if operand.group > 1:
            starts[n] = box.offsets[n] % operand.group
    return AlignedBox(program, box, tuple(starts), alignments)
