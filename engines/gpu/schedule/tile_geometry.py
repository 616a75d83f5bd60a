"""Chooses the axes, the vectors and the tile of a transpose kernel. `kernels.transposes` has the terms."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from ....primitives.planning.boxes import Loop, contiguous_loops
from ....primitives.scalar.program import Role
from ...codegen.patterns import share_loops
from ..kernels.code import SECTOR_BYTES, SHARED_BYTES, THREADS, VECTOR_BYTES, Access
from ..kernels.indexing import floor_power_of_two, power_of_two_factor
from ..kernels.tensors import WORD_BYTES
from ..kernels.transposes import TransposeKernel
from .alignment import AlignedBox, count_contiguous_loops
from .choices import LARGE_BOX, MAX_INSTRUCTIONS, ChosenKernel, rounded_rank

_TILE_BYTES = 16 << 10  # the shared memory that a block should take
_MIN_TILE_SIDE = 4
_MIN_PLANE = THREADS // 2  # pixels; a smaller plane would leave most of a block idle
_MIN_SHIFTED_RUN = 4 * VECTOR_BYTES  # elements along y, from which shifted loads pay
_MIN_STAGGERED_LINE = 512  # elements; in a shorter line, too many tiles are at its ends
_STAGGERED_SECTORS = 8  # in a line of a staggered tile, of which one is its overlap with the next
_MIN_STAGGERED_SHARE = 4  # the elements of a staggered tile for each thread
_MAX_AXIS_RANK = 4  # the loops that are flattened into x, or into y
_MAX_TRANSPOSED_INPUTS = 4  # any others are read directly


class _TransposePlane:
    """A transpose plane divides a box's loops between the ways of a pixel, x, y, and the outside."""

    def __init__(
        self, loops: Sequence[Loop], pixel_rank: int, ways: int, x_dims: Sequence[int], y_dims: Sequence[int]
    ) -> None:
        self.ways = ways
        self.pixel_loops = loops[:pixel_rank]
        self.x_loops = [loops[dim] for dim in x_dims]
        self.y_loops = [loops[dim] for dim in y_dims]
        inner_dims = {*range(pixel_rank), *x_dims, *y_dims}
        self.outer_loops = [loop for dim, loop in enumerate(loops) if dim not in inner_dims]
        self.pixels_x = math.prod(loop.extent for loop in self.x_loops)
        self.pixels_y = math.prod(loop.extent for loop in self.y_loops)

    def least_tile_bytes(self, lanes: int, widths: Sequence[int]) -> int:
        """Return the shared memory of the smallest tile that gives every thread a vector of `lanes`."""
        odd_ways = self.ways // power_of_two_factor(self.ways)
        return THREADS * lanes * odd_ways * sum(widths)


def _contiguous_dims(aligned: AlignedBox, operand: int, pixel_rank: int) -> list[int]:
    """Return the loops, after those of a pixel, along which an operand is contiguous and runs forwards."""
    loops, width = aligned.box.loops, aligned.width(operand)
    dims = contiguous_loops(loops, operand, width)
    forwards = count_contiguous_loops([loops[dim] for dim in dims], operand, width)
    return dims[pixel_rank:forwards][:_MAX_AXIS_RANK]


def _find_plane(aligned: AlignedBox, leader: int, pixel_rank: int) -> _TransposePlane | None:
    """Return the plane between the destination and the input `leader`, or None if they span none."""
    loops = aligned.box.loops
    ways = math.prod(operator.index(loop.extent) for loop in loops[:pixel_rank])
    destination_dims = _contiguous_dims(aligned, 0, pixel_rank)
    if not destination_dims:
        return None
    leader_dims = _contiguous_dims(aligned, leader, pixel_rank)
    if not leader_dims or destination_dims[0] == leader_dims[0]:
        return None
    return _TransposePlane(loops, pixel_rank, ways, *share_loops(loops, destination_dims, leader_dims))


def _transposed_inputs(aligned: AlignedBox, plane: _TransposePlane) -> list[int]:
    """Return the inputs that go through shared memory: aligned ones that are contiguous along all of y."""
    operands = aligned.program.operands
    loops = [*plane.pixel_loops, *plane.y_loops]
    inputs = [
        n
        for n in range(aligned.program.outputs, len(operands))
        if operands[n].role is Role.ELEMENT
        and plane.x_loops[0].strides[n]
        and count_contiguous_loops(loops, n, aligned.width(n)) == len(loops)
        and aligned.element_access(n) is Access.STRIDED
        and not operands[n].dtype.is_packed
    ]
    return inputs[:_MAX_TRANSPOSED_INPUTS]


def _choose_lanes_y(aligned: AlignedBox, plane: _TransposePlane, transposed: list[int]) -> tuple[int, bool]:
    """Return the lanes of the loads along y, and whether they are shifted.

    Where aligned loads would be narrower than a word, a large box takes full vectors by shifting.
    """
    run_length = plane.pixels_y * plane.ways
    other_loops = [*plane.x_loops, *plane.outer_loops]
    for lanes in aligned.lane_choices(transposed, run_length):  # the last is 1, which always serves
        if all(aligned.is_aligned(n, lanes, other_loops) for n in transposed):
            break
    shifted = (
        lanes * max(map(aligned.width, transposed)) < WORD_BYTES
        and aligned.box.size >= LARGE_BOX
        and run_length >= _MIN_SHIFTED_RUN
        and min(aligned.base_alignments[n] for n in transposed) >= WORD_BYTES
    )
    return (aligned.lane_choices(transposed)[0] if shifted else lanes), shifted


def _choose_lanes_x(
    aligned: AlignedBox, plane: _TransposePlane, transposed: list[int]
) -> tuple[int, tuple[Access, ...]]:
    """Return the most lanes along x that the other operands and the tile allow, and each operand's access."""
    operands = range(len(aligned.program.operands))
    widths = [aligned.width(n) for n in transposed]
    lane_loops, other_loops = [*plane.pixel_loops, *plane.x_loops], [*plane.y_loops, *plane.outer_loops]
    moving = [n for n in operands if n not in transposed and any(loop.strides[n] for loop in lane_loops)]
    for lanes in aligned.lane_choices(moving, plane.pixels_x * plane.ways):  # if none fits, 1 is left
        access = [
            Access.TRANSPOSED if n in transposed else aligned.vector_access(n, lanes, lane_loops, other_loops)
            for n in operands
        ]
        if None not in access and plane.least_tile_bytes(lanes, widths) <= _TILE_BYTES:
            break
    return lanes, tuple(filter(None, access))


def _can_stagger(aligned: AlignedBox, plane: _TransposePlane, access: Sequence[Access]) -> bool:
    """Return whether a large plane is a matrix with long lines, and has one output of aligned elements."""
    return (
        aligned.program.outputs == 1
        and access[0] is Access.STRIDED
        and aligned.base_alignments[0] >= WORD_BYTES
        and plane.ways == len(plane.x_loops) == len(plane.y_loops) == 1
        and aligned.box.size >= LARGE_BOX
        and plane.pixels_x >= _MIN_STAGGERED_LINE
        and plane.pixels_y >= _MIN_SHIFTED_RUN
    )


def _staggered_tile_size(aligned: AlignedBox, widths: Sequence[int], lanes_y: int) -> tuple[int, int]:
    """Return the size of a staggered tile along x and y."""
    size_x = _STAGGERED_SECTORS * SECTOR_BYTES // aligned.width(0)
    pixels = min(_TILE_BYTES // sum(widths), THREADS * MAX_INSTRUCTIONS // len(aligned.program.code))
    return size_x, max(floor_power_of_two(pixels), THREADS * max(lanes_y, _MIN_STAGGERED_SHARE)) // size_x


def _choose_tile_size(
    aligned: AlignedBox, plane: _TransposePlane, widths: Sequence[int], lanes: tuple[int, int], shifted: bool
) -> tuple[int, int]:
    """Return the size of a tile along x and y. `widths` are those of the transposed inputs.

    The tile grows from one vector each way. Each time, the side that has fewer bytes is doubled, unless it
    already covers the plane. An f32 transpose goes through 4 x 4, 8 x 4, 8 x 8 and so on to 64 x 64.
    """
    elements_per_thread = 32 if shifted or min(lanes) > 1 else 16
    max_elements = min(
        _TILE_BYTES // sum(widths),
        THREADS * elements_per_thread,
        THREADS * MAX_INSTRUCTIONS // len(aligned.program.code),
    )
    min_pixels = THREADS * max(lanes) // power_of_two_factor(plane.ways)  # so that every thread has a vector
    pixels = max(max_elements // plane.ways, min_pixels)
    extents = plane.pixels_x, plane.pixels_y
    side_widths = aligned.width(0), min(widths)
    sizes = [max(lanes[0], _MIN_TILE_SIDE), max(lanes[1], _MIN_TILE_SIDE)]
    while 2 * sizes[0] * sizes[1] <= pixels:
        side = min((0, 1), key=lambda side: (sizes[side] >= extents[side], sizes[side] * side_widths[side]))
        sizes[side] *= 2
    return sizes[0], sizes[1]


def choose_tiles(aligned: AlignedBox, leader: int, pixel_rank: int = 0) -> ChosenKernel | None:
    """Choose a transpose kernel for a box, or return None if none suits it.

    The input `leader` decides the y axis. It and the destination are both contiguous along the `pixel_rank`
    innermost loops, and after those along different ones.
    """
    program = aligned.program
    plane = _find_plane(aligned, leader, pixel_rank)
    if plane is None:
        return None
    transposed = _transposed_inputs(aligned, plane)
    if not transposed or plane.pixels_x * plane.pixels_y < _MIN_PLANE:
        return None
    lanes_y, shifted = _choose_lanes_y(aligned, plane, transposed)
    lanes_x, access = _choose_lanes_x(aligned, plane, transposed)
    if lanes_x == 1 and any(operand.dtype.is_packed for operand in program.operands[: program.outputs]):
        return None  # two threads would write one byte
    widths = [aligned.width(n) for n in transposed]
    if plane.least_tile_bytes(max(lanes_x, lanes_y), widths) > SHARED_BYTES:
        return None
    stagger = 0
    if lanes_x == 1 and _can_stagger(aligned, plane, access) and sum(widths) <= VECTOR_BYTES:
        lanes_x, stagger = max(WORD_BYTES // aligned.width(0), 1), SECTOR_BYTES // aligned.width(0)
        size_x, size_y = _staggered_tile_size(aligned, widths, lanes_y)
    else:
        size_x, size_y = _choose_tile_size(aligned, plane, widths, (lanes_x, lanes_y), shifted)
    x_loops = [*plane.pixel_loops, *plane.x_loops]
    outer_rank = max(len(plane.outer_loops), 2)  # one kernel then serves up to two outer loops
    ranks = rounded_rank(len(x_loops)), rounded_rank(len(plane.y_loops)), rounded_rank(outer_rank)
    kernel = TransposeKernel(
        program, access, size_x, size_y, lanes_x, lanes_y, ranks, aligned.wide, plane.ways, shifted, stagger
    )
    return ChosenKernel(kernel, *kernel.launch_geometry(x_loops, plane.y_loops, plane.outer_loops))
