"""Chooses the planes, the lanes and the depth of a `SweepKernel`."""

from __future__ import annotations

from ..kernels.code import Access
from ..kernels.indexing import floor_power_of_two
from ..kernels.sweeps import SweepKernel, fetches_of
from .alignment import AlignedBox
from .choices import ChosenKernel, rounded_rank

_MAX_DEPTH, _MAX_UNROLL = 32, 4
_TAPS_IN_FLIGHT = 16  # elements, each of which takes a register
_MIN_THREADS = 1 << 19  # A stack is shallower if the device would have fewer threads to run.


def choose_sweep(aligned: AlignedBox) -> ChosenKernel | None:
    """Choose a sweep kernel for a box whose program reads taps, unless it has no loop of planes."""
    program, loops = aligned.program, aligned.box.loops
    dims = [dim for dim in range(1, len(loops)) if program.keeps_taps(loops[dim].strides)]
    if not dims or any(operand.dtype.is_packed for operand in program.operands[: program.outputs]):
        return None
    plane_dim = max(dims, key=lambda dim: loops[dim].extent)
    lane_loop, plane_loop = loops[0], loops[plane_dim]
    steady = tuple(not stride for stride in plane_loop.strides)

    operands = range(len(program.operands))
    moving = [n for n in operands if lane_loop.strides[n]]
    # Where each lane has its own taps, single elements are the quickest, as a warp then reads neighbours.
    for lanes in (
        aligned.lane_choices(moving, lane_loop.extent) if program.keeps_taps(lane_loop.strides) else [1]
    ):
        access: list[Access | None] = [
            aligned.vector_access(n, lanes, [lane_loop], loops[1:]) for n in operands
        ]
        if None not in access:
            break
    taps = [n for n in fetches_of(program) if not program.invariant_instructions(steady)[n]]
    unroll = (
        floor_power_of_two(min(max(_TAPS_IN_FLIGHT // (len(taps) * lanes), 1), _MAX_UNROLL)) if taps else 1
    )
    depth = _MAX_DEPTH
    while depth > unroll and aligned.box.size < _MIN_THREADS * lanes * depth:
        depth //= 2
    others = [*loops[1:plane_dim], *loops[plane_dim + 1 :]]
    rank = rounded_rank(1 + len(others))
    kernel = SweepKernel(program, tuple(filter(None, access)), lanes, unroll, steady, rank, aligned.wide)
    return ChosenKernel(kernel, *kernel.launch_geometry(lane_loop, plane_loop, others, depth))
