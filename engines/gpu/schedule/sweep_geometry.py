"""Chooses the planes, the lanes and the depth of a `SweepKernel`."""

from __future__ import annotations

from ....primitives.planning.boxes import Loop
from ....primitives.scalar.program import Program, Role
from ..kernels.code import Access
from ..kernels.sweeps import SweepKernel
from .alignment import AlignedBox
from .choices import ChosenKernel, rounded_rank

_MAX_DEPTH = 16
_MIN_THREADS = 1 << 19  # A stack is shallower if the device would have fewer threads to run.


def _keeps_taps(program: Program, loop: Loop) -> bool:
    """Return whether every table is read at the same distances in each iteration of a loop."""
    steady = [not stride for stride in loop.strides]
    tables = [n for n, operand in enumerate(program.operands) if operand.role is Role.TABLE]
    return all(program.has_invariant_fetches(n, steady) for n in tables)


def choose_sweep(aligned: AlignedBox) -> ChosenKernel | None:
    """Choose a sweep kernel for a box whose program reads taps, unless it has no loop of planes."""
    program, loops = aligned.program, aligned.box.loops
    dims = [dim for dim in range(1, len(loops)) if _keeps_taps(program, loops[dim])]
    if not dims or any(operand.dtype.is_packed for operand in program.operands[: program.outputs]):
        return None
    plane_dim = max(dims, key=lambda dim: loops[dim].extent)
    lane_loop, plane_loop = loops[0], loops[plane_dim]

    operands = range(len(program.operands))
    moving = [n for n in operands if lane_loop.strides[n]]
    # Where each lane has its own taps, single elements are the quickest, as a warp then reads neighbours.
    for lanes in aligned.lane_choices(moving, lane_loop.extent) if _keeps_taps(program, lane_loop) else [1]:
        access: list[Access | None] = [
            aligned.vector_access(n, lanes, [lane_loop], loops[1:]) for n in operands
        ]
        if None not in access:
            break
    depth = _MAX_DEPTH
    while depth > 1 and aligned.box.size < _MIN_THREADS * lanes * depth:
        depth //= 2
    others = [*loops[1:plane_dim], *loops[plane_dim + 1 :]]
    steady = tuple(not stride for stride in plane_loop.strides)
    rank = rounded_rank(1 + len(others))
    kernel = SweepKernel(program, tuple(filter(None, access)), lanes, steady, rank, aligned.wide)
    return ChosenKernel(kernel, *kernel.launch_geometry(lane_loop, plane_loop, others, depth))
