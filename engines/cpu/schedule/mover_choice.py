"""Chooses the mover for one copy within a tile, and lays out its parameters."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from ....primitives.planning.boxes import MAX_WAYS, Box, Loop, chain, simplified
from ...codegen.patterns import share_loops
from ..kernels.code import LINE
from ..kernels.lookahead import CacheLines, lookahead_words
from ..kernels.movers import (
    ElementMover,
    InterleaveMover,
    PlaceWriter,
    RowMover,
    ShuffleMover,
    TransposeMover,
)
from ..target import Target
from .jobs import TileStep
from .tables import JobWords, table
from .tiling import Tile

# A mover's kernel, the box as it walks it, the loops that it covers itself, and its own words.
_ChosenMover = tuple[Any, Box, Sequence[int], JobWords]


def choose_mover(tile: Tile, loops: Sequence[Loop], source: int, target: int, fetch: CacheLines) -> TileStep:
    """The step that copies between two slots. Each loop's strides are (target, source)."""
    count = len(tile.program.operands)
    width = tile.program.operands[min(source, target)].dtype.width
    bits = [tile.bits(slot) if slot < count else 8 * width for slot in (source, target)]
    box = simplified(Box(tuple(loops), (0, 0), (0, 0)))
    if source < count and tile.is_placed(source):
        return _step((PlaceWriter(), *_copy_elements(box, bits, 8)[1:]), source, target, fetch)
    if len(box.loops) > 1 and _copy_rows(box, bits, width) and box.loops[0].extent * width in (2, 4, 8):
        width *= operator.index(box.loops[0].extent)  # a row this short is one element, which can be shuffled
        box, bits = box._replace(loops=box.loops[1:]), [8 * width] * 2
    on_bytes = bits[0] != 4 or any(tile.on_bytes(source, dim) for dim in range(len(tile.box.loops)))
    picks = tile.shuffles and bits[1] != 4 and (bits[0] != 4 or _in_whole_groups(tile, source))
    chosen = _pick(box, bits[0], width, tile.target, True) if picks else None
    chosen = chosen or _copy_rows(box, bits, width)
    if chosen is None and tile.shuffles and bits[1] != 4 and on_bytes:
        chosen = _turn(box, bits[0], width, tile)
    if chosen is None and picks and bits[0] != 4:
        chosen = _pick(box, bits[0], width, tile.target, False)
    return _step(chosen or _copy_elements(box, bits, width), source, target, fetch)


def _in_whole_groups(tile: Tile, operand: int) -> bool:
    """Whether the half bytes along the innermost loop always start on a byte, in either direction."""
    if not tile.box.loops:
        return False
    (extent, strides), *others = *tile.box.loops, *tile.outer
    lowest = tile.box.offsets[operand] + min(strides[operand], 0) * (extent - 1)
    return not any(count % 2 for count in (lowest, *(loop.strides[operand] for loop in others)))


def _step(choice: _ChosenMover, source: int, target: int, fetch: CacheLines) -> TileStep:
    kernel, box, used, own = choice
    rest = [(extent, strides[::-1]) for dim, (extent, strides) in enumerate(box.loops) if dim not in used]
    planes: JobWords = [math.prod(extent for extent, _ in rest), table(rest, box.offsets[::-1])]
    return TileStep(kernel, [*lookahead_words(fetch, box.size), source, target, *planes, *own])


def _copy_rows(box: Box, bits: Sequence[int], width: int) -> _ChosenMover | None:
    if 4 in bits or not box.loops:
        return None
    extent, strides = box.loops[0]
    fills = strides == (width, 0) and extent * width >= 16
    if not (fills or strides == (width, width)):
        return None
    return RowMover(8 * width if fills else 0), box, [0], [extent * width, extent]


def _copy_elements(box: Box, bits: Sequence[int], width: int) -> _ChosenMover:
    if not box.loops:
        return ElementMover(*bits), box, [], [1, 0, 0]
    inner, dim = box.loops[0], 0
    if inner.extent < 16 and not (inner.extent * width >= 16 and inner.strides[1] == -width):
        dim = max(range(len(box.loops)), key=lambda dim: box.loops[dim].extent)
    extent, (target_stride, source_stride) = box.loops[dim]
    return ElementMover(*bits), box, [dim], [extent, source_stride, target_stride]


def _pick(box: Box, bits: int, width: int, target: Target, grouped: bool) -> _ChosenMover | None:
    """The choice for a long loop with a small stride, around any short ones that make a group."""
    picks, loops = [0], list(box.loops)
    while loops and loops[0].strides[0] == len(picks) * width and len(picks) * loops[0].extent <= MAX_WAYS:
        extent, (_, stride) = loops.pop(0)
        if abs(stride) * (extent - 1) >= MAX_WAYS * width or stride % width:
            return None
        picks = [pick + n * operator.index(stride // width) for n in range(extent) for pick in picks]
    if not loops or grouped != (len(picks) > 1):
        return None
    count, (pitch, step) = loops[0]
    if (
        pitch != len(picks) * width
        or not 0 < abs(step) <= MAX_WAYS * width
        or step % (2 if bits == 4 else width)
    ):
        return None
    shuffle = ShuffleMover(bits, tuple(picks), operator.index(step // width))
    if count < shuffle.lanes(target) or 2 * abs(shuffle.step) > shuffle.reach(target) * len(picks):
        return None
    return shuffle, box, range(len(box.loops) - len(loops) + 1), [count]


def _turn(box: Box, bits: int, width: int, tile: Tile) -> _ChosenMover | None:
    along_x, along_y = chain(box.loops, 0, width), chain(box.loops, 1, width)
    if not along_x or not along_y or along_x[0] == along_y[0]:
        return None
    xs, ys = share_loops(box.loops, along_x, along_y)

    def length(dims: Sequence[int]) -> int:
        return math.prod(box.loops[dim].extent for dim in dims)

    for dim in ys:  # walk the source forwards; the target's table takes up the reversal
        extent, strides = box.loops[dim]
        if strides[1] < 0:
            last = box.part(dim, extent - 1, extent)
            backwards = Loop(extent, (-strides[0], -strides[1]))
            box = last._replace(loops=(*box.loops[:dim], backwards, *box.loops[dim + 1 :]))
    rows_x, rows_y = ([box.loops[dim] for dim in dims] for dims in (xs, ys))

    for splits, (short, long) in enumerate(((xs, ys), (ys, xs))):
        ways, run = length(short), box.loops[long[0]]
        if (
            bits != 4
            and ways < MAX_WAYS
            and run.strides[splits] == ways * width
            and run.strides[1 - splits] == width
            and run.extent * width >= min(tile.target.vector_bytes, 32)
        ):
            lanes = _power_of_two_in(run.extent, tile.target.vector_bytes // width)
            weave = InterleaveMover(bits, operator.index(ways), bool(splits), lanes)
            rows = _column(rows_y, 0) if splits else _column(rows_x, 1)
            return weave, box, [*short, long[0]], [run.extent, *rows]
    block_y = min(_power_of_two_in(length(xs), 16 // width), _power_of_two_in(length(ys), 16 // width))
    # From memory, more rows at once than the first-level cache has ways evict one another.
    row_bytes = tile.target.vector_bytes if tile.large else LINE
    block_x = _power_of_two_in(length(xs), min(max(row_bytes // width, block_y), 16))
    if bits == 4 and block_y < 4:
        return None
    own: JobWords = [length(xs), length(ys), *_column(rows_x, 1), *_column(rows_y, 0)]
    return TransposeMover(bits, block_x, block_y, tile.large), box, [*xs, *ys], own


def _column(loops: Sequence[Loop], operand: int) -> JobWords:
    return [table([(extent, (strides[operand],)) for extent, strides in loops], (0,))]


def _power_of_two_in(count: int, most: int) -> int:
    """The largest that `count` holds, up to `most`, which is one."""
    return most if count >= most else _power_of_two_in(count, most // 2)
