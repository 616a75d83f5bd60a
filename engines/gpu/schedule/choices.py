"""What the choosers of kernels share: the form of their answer, and the limits that they keep to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ....primitives.planning.boxes import Box
from ....primitives.scalar.program import Program
from ..kernels.code import THREADS, Access
from ..kernels.indexing import floor_power_of_two
from ..kernels.sweeps import SweepKernel
from ..kernels.transposes import TransposeKernel
from ..kernels.vectors import VectorKernel

MAX_INSTRUCTIONS = 1200  # in a thread of an elementwise kernel; unrolling past that only slows the compile
# From this many elements on, it pays to compile a kernel for odd lines, and to launch again for an odd tail.
LARGE_BOX = 1 << 18
_BYTES_IN_FLIGHT = 32  # what each thread should load before it computes


class Hardware(NamedTuple):
    """`Hardware` has the limits of a device that shape its teams. The defaults suit any OpenCL device."""

    warp_size: int = 1  # the threads that can exchange values in registers
    max_threads: int = THREADS  # in a block
    held_elements: int = 8  # of a row, that fit in one thread's registers
    shared_bytes: int = 0  # that a block may have, on a device where stashing rows pays
    cluster_blocks: int = 1  # the most that can share their shared memory


class ChosenKernel(NamedTuple):
    """A chosen kernel is the kernel for an elementwise box, with its launch geometry."""

    kernel: VectorKernel | TransposeKernel | SweepKernel
    blocks: int
    parameters: list[int]
    tail: Box | None = None  # the end of the box, if the kernel leaves that to another launch


def rounded_rank(rank: int) -> int:
    """Round a number of loops up to a power of two, so that few kernels serve all shapes.

    >>> [rounded_rank(rank) for rank in range(6)]
    [1, 1, 2, 4, 4, 8]
    """
    return 1 << max(rank - 1, 0).bit_length()


def unroll_factor(program: Program, access: Sequence[Access], item_size: int) -> int:
    """Return how many items of `item_size` elements a thread should take, to keep enough loads in flight."""
    item_bytes = 0
    for n in range(program.outputs, len(access)):
        if program.operands[n].in_memory and access[n] is not Access.CONSTANT:
            item_bytes += item_size * program.operands[n].dtype.width
    wanted = _BYTES_IN_FLIGHT // max(item_bytes, 1)
    limit = min(4 if item_size > 1 else 8, MAX_INSTRUCTIONS // (item_size * len(program.code)))
    return floor_power_of_two(max(min(wanted, limit), 1))
