"""Chooses the mover for one copy within a tile, and lays out its parameters.

A copy is a box with two operands, the destination and the source. `kernels/movers.py` describes the movers,
their slices and their extra words.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from ....primitives.planning.boxes import MAX_WAYS, Box, Loop, contiguous_loops, simplified
from ...codegen.patterns import share_loops
from ..kernels.code import CACHE_LINE, WORD
from ..kernels.lookahead import CacheLines, lookahead_words
from ..kernels.movers import (
    MIN_FILL_BYTES,
    ElementMover,
    InterleaveMover,
    Mover,
    PlaceWriter,
    RowMover,
    ShuffleMover,
    TransposeMover,
)
from ..kernels.permutations import SEGMENT_BYTES, segment_lanes
from ..target import Target
from .jobs import TileStep
from .tables import JobWords, OffsetTable, offset_table
from .tile import CACHE_WAY_BYTES, Tile

_DST, _SRC = 0, 1  # the operands of a copy
WIDENED_ROW_BYTES = (2, 4, 8)  # A contiguous row of such a size is moved as one element.
_SHORT_LOOP = 16  # An `ElementMover` prefers the longest loop to an innermost one that is shorter than this.
_MIN_SHUFFLED_LANES = 8
_MAX_GROUP = 16  # elements; from so many on, a shuffle takes them as a row
_MAX_STEP = 4  # between the elements of the rows that a transpose reads
_MAX_BLOCK_ROWS = 16  # of a transpose, as their addresses then stay in registers


class _MoverChoice(NamedTuple):
    """A mover, and how it walks a copy."""

    mover: Mover
    box: Box  # the copy, in which some loops may have been reversed
    covered: Sequence[int]  # the loops that the mover's code covers; the others make its slices
    extra_words: JobWords


def choose_mover(
    tile: Tile, loops: Sequence[Loop], src_slot: int, dst_slot: int, prefetched: CacheLines
) -> TileStep:
    """Return the step that copies between two slots. Each loop's strides are (destination, source)."""
    mover, box, covered, extra_words = _choose(tile, loops, src_slot, dst_slot)
    for dim, loop in enumerate(box.loops):  # The processor's own prefetcher follows reads that go forwards.
        if dim not in covered and loop.strides[_SRC] < 0:
            box = _reverse_loop(box, dim)
    slices = [(loop.extent, loop.strides[::-1]) for dim, loop in enumerate(box.loops) if dim not in covered]
    slice_count = math.prod(extent for extent, _ in slices)
    slice_table = offset_table(slices, box.offsets[::-1])
    lookahead = lookahead_words(prefetched, box.size)
    return TileStep(mover, [*lookahead, src_slot, dst_slot, slice_count, slice_table, *extra_words])


def _choose(tile: Tile, loops: Sequence[Loop], src_slot: int, dst_slot: int) -> _MoverChoice:
    """Return the first mover that accepts a copy, from the fastest to the most general."""
    operand_count = len(tile.program.operands)  # Any later slot is a buffer, which has no half bytes.
    width = tile.program.operands[min(src_slot, dst_slot)].dtype.width
    src_bits = tile.bits(src_slot) if src_slot < operand_count else 8 * width
    dst_bits = tile.bits(dst_slot) if dst_slot < operand_count else 8 * width
    box = simplified(Box(tuple(loops), (0, 0), (0, 0)))
    if src_slot < operand_count and tile.is_address_only(src_slot):
        return _copy_elements(box, src_bits, dst_bits, WORD)._replace(mover=PlaceWriter())
    if (
        len(box.loops) > 1
        and _try_rows(box, src_bits, dst_bits, width)
        and box.loops[0].extent * width in WIDENED_ROW_BYTES
    ):
        width *= operator.index(box.loops[0].extent)  # As one element, the row can be shuffled.
        box = box._replace(loops=box.loops[1:])
        src_bits = dst_bits = 8 * width

    src_is_packed, in_registers = src_bits == 4, tile.shuffles and dst_bits != 4
    dims = range(len(tile.box.loops))
    has_whole_bytes = not src_is_packed or any(tile.has_whole_bytes(src_slot, dim) for dim in dims)
    may_shuffle = in_registers and (not src_is_packed or _rows_start_on_bytes(tile, src_slot))
    choice = None
    if may_shuffle:
        choice = _try_shuffle(box, src_bits, width, tile.target, in_groups=True)
    if choice is None:
        choice = _try_rows(box, src_bits, dst_bits, width)
    if choice is None and in_registers and has_whole_bytes:
        choice = _try_transpose(box, src_bits, width, tile)
    if choice is None and may_shuffle and not src_is_packed:
        choice = _try_shuffle(box, src_bits, width, tile.target, in_groups=False)
    return choice or _copy_elements(box, src_bits, dst_bits, width)


def _rows_start_on_bytes(tile: Tile, operand: int) -> bool:
    """Return whether the lowest half byte of each innermost run starts a byte, in either direction."""
    if not tile.box.loops:
        return False
    (extent, strides), *others = *tile.box.loops, *tile.outer
    lowest = tile.box.offsets[operand] + min(strides[operand], 0) * (extent - 1)
    return not any(halves % 2 for halves in (lowest, *(loop.strides[operand] for loop in others)))


def _try_rows(box: Box, src_bits: int, dst_bits: int, width: int) -> _MoverChoice | None:
    """Choose a `RowMover` if the innermost loop copies a contiguous row, or fills one with one element."""
    if 4 in (src_bits, dst_bits) or not box.loops:
        return None
    extent, strides = box.loops[0]
    fills = strides == (width, 0) and extent * width >= MIN_FILL_BYTES
    if not (fills or strides == (width, width)):
        return None
    return _MoverChoice(RowMover(8 * width if fills else 0), box, [0], [extent * width, extent])


def _copy_elements(box: Box, src_bits: int, dst_bits: int, width: int) -> _MoverChoice:
    """Choose an `ElementMover`, which accepts any copy."""
    mover = ElementMover(src_bits, dst_bits)
    if not box.loops:
        return _MoverChoice(mover, box, [], [1, 0, 0])
    dim = 0
    if box.loops[0].extent < _SHORT_LOOP:
        dim = max(range(len(box.loops)), key=lambda dim: box.loops[dim].extent)
    extent, (dst_stride, src_stride) = box.loops[dim]
    return _MoverChoice(mover, box, [dim], [extent, src_stride, dst_stride])


def _extends_group(loop: Loop, size: int, width: int) -> bool:
    """Return whether a loop repeats a group of so many elements in the destination, and leaves it short."""
    return loop.strides[_DST] == size * width and size * loop.extent < _MAX_GROUP


def _try_shuffle(box: Box, bits: int, width: int, target: Target, in_groups: bool) -> _MoverChoice | None:
    """Choose a `ShuffleMover` for a long loop with a small stride, around any short loops that make a group.

    With `in_groups` a group must have several elements, and without it just one. Reversing the channels of
    byte pixels has the loops 3:(1, -1) and n:(3, 3), and gives the picks (0, -1, -2) with a stride of 3.
    """
    picks, loops = [0], list(box.loops)
    while in_groups and loops and _extends_group(loops[0], len(picks), width):
        extent, (_, stride) = loops.pop(0)
        if abs(stride) * (extent - 1) >= _MAX_GROUP * width or stride % width:
            return None
        picks = [pick + n * operator.index(stride // width) for n in range(extent) for pick in picks]
    if not loops or in_groups != (len(picks) > 1):
        return None
    group_count, (dst_stride, src_stride) = loops[0]
    if dst_stride != len(picks) * width or not 0 < abs(src_stride) <= max(MAX_WAYS, len(picks)) * width:
        return None
    if src_stride % (2 if bits == 4 else width):
        return None
    whole_lanes = target.vector_bytes // width
    if group_count < (whole_lanes if bits == 4 else min(whole_lanes, _MIN_SHUFFLED_LANES)):
        return None
    lanes = _power_of_two_under(group_count, whole_lanes)
    mover = ShuffleMover(bits, tuple(picks), operator.index(src_stride // width), lanes)
    if 2 * abs(mover.group_stride) > segment_lanes(target, width, lanes) * len(picks):
        return None  # A load would give under two elements.
    return _MoverChoice(mover, box, range(len(box.loops) - len(loops) + 1), [group_count])


def element_step(loops: Sequence[Loop], operand: int, width: int) -> int:
    """Return the least small step, in elements, with which an operand runs along some loop; or else 1."""
    strides = [abs(loop.strides[operand]) for loop in loops]
    return next((step for step in range(1, _MAX_STEP + 1) if step * width in strides), 1)


def _try_transpose(box: Box, bits: int, width: int, tile: Tile) -> _MoverChoice | None:
    """Choose a mover for a copy whose destination is contiguous along some loops x, and its source along y.

    That is an `InterleaveMover` if one of the two is short enough, and otherwise a `TransposeMover`.
    """
    step = 1 if bits == 4 else element_step(box.loops, _SRC, width)
    dst_chain = contiguous_loops(box.loops, _DST, width)
    src_chain = contiguous_loops(box.loops, _SRC, step * width)
    if not dst_chain or not src_chain or dst_chain[0] == src_chain[0]:
        return None
    x_dims, y_dims = share_loops(box.loops, dst_chain, src_chain)
    for dim in y_dims:  # The source is read forwards, and the destination's table takes up any reversal.
        if box.loops[dim].strides[_SRC] < 0:
            box = _reverse_loop(box, dim)
    for channels, pixels, splits in ((x_dims, y_dims, False), (y_dims, x_dims, True)) if step == 1 else ():
        if choice := _try_interleave(box, channels, pixels, bits, width, tile.target, splits):
            return choice

    extent_x, extent_y = _extent(box, x_dims), _extent(box, y_dims)
    segment = SEGMENT_BYTES // width
    block_y = min(_power_of_two_under(extent_x, segment), _power_of_two_under(extent_y, segment))
    # A block stores whole lines, as the rest of a line may have left the cache by the time of the next block.
    # From memory, bytes take one vector, and so fewer rows. Source rows that would evict one another are few.
    is_spread = tile.large and bits != 4 and box.loops[x_dims[0]].strides[_SRC] % CACHE_WAY_BYTES != 0
    stored_bytes = tile.target.vector_bytes if tile.large and width == 1 else CACHE_LINE
    dst_lanes = max(stored_bytes // width, block_y)
    block_x = _power_of_two_under(extent_x, dst_lanes if is_spread else min(dst_lanes, _MAX_BLOCK_ROWS))
    if bits == 4 and block_y < 4:
        return None
    words: JobWords = [extent_x, extent_y, _row_offsets(box, x_dims, _SRC), _row_offsets(box, y_dims, _DST)]
    mover = TransposeMover(bits, block_x, block_y, tile.large, step)
    return _MoverChoice(mover, box, [*x_dims, *y_dims], words)


def _try_interleave(
    box: Box,
    channel_dims: Sequence[int],
    pixel_dims: Sequence[int],
    bits: int,
    width: int,
    target: Target,
    splits: bool,
) -> _MoverChoice | None:
    """Choose an `InterleaveMover` if a few channels are whole pixels on one side, and planes on the other."""
    pixel_side, plane_side = (_SRC, _DST) if splits else (_DST, _SRC)
    ways, pixels = _extent(box, channel_dims), box.loops[pixel_dims[0]]
    if not (
        bits != 4
        and ways < MAX_WAYS
        and pixels.strides[pixel_side] == ways * width
        and pixels.strides[plane_side] == width
        and pixels.extent * width >= SEGMENT_BYTES
    ):
        return None
    lanes = _power_of_two_under(pixels.extent, target.vector_bytes // width)
    mover = InterleaveMover(bits, operator.index(ways), splits, lanes)
    words: JobWords = [pixels.extent, _row_offsets(box, channel_dims, plane_side)]
    return _MoverChoice(mover, box, [*channel_dims, pixel_dims[0]], words)


def _reverse_loop(box: Box, dim: int) -> Box:
    """Return the same copy with one loop running the other way."""
    extent, strides = box.loops[dim]
    backwards = Loop(extent, (-strides[_DST], -strides[_SRC]))
    from_last = box.sliced(dim, extent - 1, extent)
    return from_last._replace(loops=(*box.loops[:dim], backwards, *box.loops[dim + 1 :]))


def _extent(box: Box, dims: Sequence[int]) -> int:
    return math.prod(box.loops[dim].extent for dim in dims)


def _row_offsets(box: Box, dims: Sequence[int], operand: int) -> OffsetTable:
    """Return a table of one operand's offset at each point of some loops."""
    return offset_table([(box.loops[dim].extent, (box.loops[dim].strides[operand],)) for dim in dims], (0,))


def _power_of_two_under(count: int, limit: int) -> int:
    """Return the largest power of two that is at most `count`, and at most `limit`, which must be one."""
    while count < limit:
        limit //= 2
    return limit
