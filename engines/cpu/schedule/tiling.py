"""Cuts a box into tiles that use whole cache lines of every operand and stay close to the core.

A tile is first grown until each operand has contiguous runs of a useful length in it. It is then grown along
the destination's loops, until it has enough work. What whole tiles leave of a loop is an "edge", which is
tiled as a box of its own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....memory.symbolic import is_symbolic
from ....primitives.planning.boxes import Box, Loop
from ....primitives.scalar.program import Program, Role
from ..kernels.code import CACHE_LINE, WORD
from ..runtime.driver import MIN_THREAD_WORK
from ..target import CACHES
from .tile import contiguous_stride, has_narrow_rows, is_close_in_rows
from .tile_cost import tile_cost


class _TileGoals(NamedTuple):
    """The numbers of bytes to aim for in one tile."""

    write_run: int  # contiguous in the first output
    read_run: int  # contiguous in each other operand
    buffered: int  # in all the buffers
    max_buffered: int  # The runs are shortened to stay under this.


_IN_CACHE = _TileGoals(256, 512, buffered=CACHES.first // 2, max_buffered=CACHES.first * 3 // 4)
# From memory, the cost model chooses among the tiles that these give. Each run of the output is an odd number
# of lines, so that the rows of a buffer spread over all the sets of the cache.
_FROM_MEMORY = [
    _TileGoals(write_lines * CACHE_LINE, read_run, buffered=16 << 10, max_buffered=CACHES.second // 4)
    for write_lines in (9, 3, 33)
    for read_run in (512, 128, 2048)
]

_UNBUFFERED_TILE_BYTES = 64 << 10  # moved by a tile that needs no buffer
_MAX_TILE_ROWS = 128  # where the rows of the output have gaps between them
# Narrow boxes side by side fill a band of rows together. It stays in the cache while the next is prefetched.
_BAND_BYTES, _MIN_BAND_ROWS = CACHES.second // 4, 8
_MAX_UNTILED_ROWS = 1024
_SHORT_ROW = 64  # elements; shorter rows are expected to need buffers
_MIN_EDGE = 16  # In the cache a thinner edge joins the last tile, as it would need movers of its own.
_MAX_UNCUT_ROW = 16  # tiles' worth of a row that is left in one piece
_MUCH_REUSE = 8  # An operand that is read so many times over stays in the cache, whatever the order.


def element_work(program: Program) -> int:
    """Return the work of one element, in bytes. In the cache, an operation takes about as long as a byte."""
    return sum(operand.dtype.width for operand in program.operands if operand.in_memory) + len(program.code)


def prefetchable_operands(
    program: Program, lane_strides: Sequence[int | None], with_outputs: bool
) -> tuple[int, ...]:
    """Return the operands whose elements follow each other from lane to lane, forwards or backwards."""
    return tuple(
        n
        for n, operand in enumerate(program.operands)
        if operand.role is Role.ELEMENT
        and lane_strides[n] in (1, -1)
        and (with_outputs or n >= program.outputs)
    )


def _is_contiguous_or_constant(program: Program, box: Box, operand: int) -> bool:
    """Return whether an operand is contiguous or constant along the innermost loop."""
    return not box.loops or box.loops[0].strides[operand] in (0, contiguous_stride(program.operands[operand]))


def _needs_no_tiles(program: Program, box: Box) -> bool:
    """Return whether tiles would gain nothing: neither threads, nor the reuse of a buffer for short rows."""
    if not (program.is_move or len(box.loops) < 2 or box.loops[0].extent >= _SHORT_ROW):
        return False
    rows = math.prod(loop.extent for loop in box.loops[1:])
    return box.size * element_work(program) < 2 * MIN_THREAD_WORK and rows <= _MAX_UNTILED_ROWS


def _moved_widths(program: Program, box: Box) -> dict[int, int]:
    """Return, by operand, the bytes that each point of the box moves. Those that move none are left out."""
    widths = {}
    for n, operand in enumerate(program.operands):
        if operand.role is Role.ELEMENT:
            if not operand.is_scalar:
                widths[n] = operand.dtype.width
            continue
        # The buffer of a table or a counter holds addresses.
        width = operand.dtype.width if _is_contiguous_or_constant(program, box, n) else WORD
        if not operand.is_scalar and any(loop.strides[n] for loop in box.loops):
            widths[n] = width
    return widths


def _tile_shape(program: Program, box: Box, large: bool) -> list[int]:
    """Return the tile's extent along each loop of the box."""
    loops, widths = box.loops, _moved_widths(program, box)
    has_short_rows = not loops or loops[0].extent < _SHORT_ROW
    buffered_width = 0
    for n, width in widths.items():
        is_packed = program.operands[n].dtype.is_packed
        if has_short_rows or is_packed or not _is_contiguous_or_constant(program, box, n):
            buffered_width += width

    distinct = {n: math.prod(loop.extent for loop in loops if loop.strides[n]) for n in widths}
    seldom_reused = {n: width for n, width in widths.items() if _MUCH_REUSE * distinct[n] > box.size}

    # From memory, the gaps between close elements pass through the first-level cache too.
    inputs = (n for n in widths if n >= program.outputs and not _is_contiguous_or_constant(program, box, n))
    read_widths = [abs(loops[0].strides[n]) for n in inputs if large and is_close_in_rows(box, n)]

    def shape_for(goals: _TileGoals) -> list[int]:
        if buffered_width:
            wanted_size = goals.buffered // max([buffered_width, *read_widths])
            max_size = goals.max_buffered // buffered_width
        else:
            wanted_size = _UNBUFFERED_TILE_BYTES // sum(widths.values())
            if large and len(loops) > 1 and loops[0].extent <= _MAX_UNCUT_ROW * wanted_size:
                wanted_size = max(wanted_size, loops[0].extent)  # An edge would sweep the rows a second time.
            max_size = 4 * wanted_size
        shape = _shape_of_runs(box, seldom_reused, goals, max_size, large)
        _grow_to_size(shape, loops, wanted_size, goals, large)
        return shape

    if not large:
        return shape_for(_IN_CACHE)
    is_known = not any(is_symbolic(number) for extent, strides in loops for number in (extent, *strides))
    if not (buffered_width and is_known and box.size > _MUCH_REUSE):
        return shape_for(_FROM_MEMORY[0])
    shapes = dict.fromkeys(tuple(shape_for(goals)) for goals in _FROM_MEMORY)
    return list(min(shapes, key=lambda shape: tile_cost(box, shape, seldom_reused, buffered_width)))


def _shape_of_runs(
    box: Box, widths: dict[int, int], goals: _TileGoals, max_size: int, large: bool
) -> list[int]:
    """Return a shape that gives each operand its runs, halving those until it has at most `max_size`."""
    divisor = 1
    while True:
        shape = [1] * len(box.loops)
        for n in widths:
            run_bytes = goals.write_run if n == 0 else goals.read_run
            _grow_run(shape, box.loops, n, max(run_bytes // widths[n] // divisor, 1), large)
        if math.prod(shape) <= max(max_size, 1):
            return shape
        divisor *= 2


def _grow_run(shape: list[int], loops: Sequence[Loop], operand: int, count: int, large: bool) -> None:
    """Grow a shape until it holds `count` elements that are neighbours in one operand."""
    span = 0  # the bytes that the loops so far cover
    for dim in sorted(range(len(loops)), key=lambda dim: abs(loops[dim].strides[operand])):
        extent, stride = loops[dim].extent, abs(loops[dim].strides[operand])
        if not stride:
            continue
        if count <= 1 or stride > max(2 * span, CACHE_LINE):
            return
        shape[dim] = max(shape[dim], _round_extent(extent, count, large))
        count = -(-count // shape[dim])
        span = stride * extent


def _grow_to_size(
    shape: list[int], loops: Sequence[Loop], wanted_size: int, goals: _TileGoals, large: bool
) -> None:
    """Grow a shape towards `wanted_size` elements. Each loop is taken whole before the next one grows."""
    for dim, loop in enumerate(loops):
        factor = wanted_size // math.prod(shape)
        if dim and loops[0].strides[0] * loops[0].extent != loops[1].strides[0]:
            max_rows = _MAX_TILE_ROWS
            if large and has_narrow_rows(loops, goals.write_run):
                max_rows = min(max(_BAND_BYTES // loops[1].strides[0], _MIN_BAND_ROWS), _MAX_TILE_ROWS)
            factor = min(factor, max_rows // math.prod(shape[1:]))
        if factor >= 2:
            shape[dim] = _round_extent(loop.extent, shape[dim] * factor, large)
        if shape[dim] < loop.extent:
            break


def _fits_exactly(extent: int, large: bool) -> bool:
    """Return whether to fit tiles to this very extent. In the cache, that does not pay if it changes."""
    return large or not is_symbolic(extent)


def _round_extent(extent: int, wanted: int, large: bool) -> int:
    """Return a tile's extent near `wanted`: whole vectors if it is long enough, and a divisor if one is near.

    >>> _round_extent(140, 100, True), _round_extent(800, 100, True), _round_extent(1001, 100, True)
    (140, 80, 96)
    """
    if extent <= wanted * 3 // 2:
        return extent
    if wanted >= 256:
        unit = 32 if large and wanted % 64 == 32 else 64
    elif wanted >= 16:
        unit = 16
    else:
        unit = 2 if wanted >= 2 else 1
    nearest = max(wanted // unit, 1) * unit
    if _fits_exactly(extent, large):
        for units_away in (0, -1, 1, -2, 2, -3, 3):
            size = nearest + units_away * unit
            if wanted * 3 // 4 <= size <= wanted * 3 // 2 and size and extent % size == 0:
                return size
    return nearest


def _unaligned_head(program: Program, box: Box, shape: Sequence[int], misalignment: int) -> int:
    """Return how many elements to cut from each row so that the tiles of the rest start on a line, or 0."""
    dtype = program.operands[0].dtype
    if not box.loops or shape[0] >= box.loops[0].extent or dtype.is_packed:
        return 0
    inner, *outer = box.loops
    head, spare_bytes = divmod(-(misalignment + box.offsets[0]) % CACHE_LINE, dtype.width)
    is_contiguous = inner.strides[0] == dtype.width
    rows_align_alike = is_contiguous and not any(loop.strides[0] % CACHE_LINE for loop in outer)
    return head if head and not spare_bytes and rows_align_alike and inner.extent > 2 * head else 0


def tiles(
    program: Program, box: Box, large: bool = False, misalignment: int | None = None
) -> Iterator[tuple[Box, list[Loop]]]:
    """Yield pairs of a tile and the loops that repeat it, which together cover the box.

    `misalignment` is how far the first output's memory starts past a cache line. Where it can, the first
    tile is cut short so that the others start on a line.
    """
    if not large and _needs_no_tiles(program, box):
        yield box, []
        return
    shape = _tile_shape(program, box, large)
    head = 0 if misalignment is None else _unaligned_head(program, box, shape, misalignment)
    if head:
        yield from tiles(program, box.sliced(0, 0, head), large)
        box = box.sliced(0, head, box.loops[0].extent - head)
    outer = []
    for dim, size in enumerate(shape):
        extent, strides = box.loops[dim]
        is_exact = _fits_exactly(extent, large)
        if size >= extent:
            count = 0
        elif is_exact:
            count, edge = divmod(extent, size)
            if not large and 0 < edge < _MIN_EDGE <= size // 2:
                count -= 1
        else:  # Always leave an edge, of at least half a tile, so that one recipe serves every extent.
            count = (extent - max(size // 2, 1)) // size
        if count < 1:
            shape[dim] = extent
            continue
        if not is_exact or count * size < extent:
            yield from tiles(program, box.sliced(dim, count * size, extent - count * size), large)
            box = box.sliced(dim, 0, count * size)
        if not is_exact or count > 1:
            outer.append(Loop(count, tuple(stride * size for stride in strides)))
    inner = tuple(Loop(size, loop.strides) for size, loop in zip(shape, box.loops, strict=True) if size > 1)
    inputs = range(program.outputs, len(program.operands))
    strided = [n for n in inputs if not _is_contiguous_or_constant(program, box, n)]
    if large and strided:  # Reads wait for memory and streaming stores do not, so follow the source.
        outer.sort(key=lambda loop: abs(loop.strides[strided[0]]) or loop.strides[0])
    yield box._replace(loops=inner), outer
