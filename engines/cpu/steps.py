"""Chooses the steps that process one tile, and lays out their parameters.

The program only ever runs along rows that are contiguous or constant. Any other operand is staged: a mover
copies its part of the tile to a buffer in the first-level cache, in the order of the destination.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...primitives.planning.boxes import MAX_WAYS, Box, Loop, chain, simplified, whole_bytes
from ...primitives.scalar.expression import Program, Role
from ..codegen.patterns import share_loops
from .code import LINE
from .compiler import Target
from .compute import Compute, lane_count, long_lane_count
from .lookahead import lookahead_words
from .movers import Elements, Interleave, Places, Rows, Shuffle, Transpose
from .tables import Words, table
from .threads import get_num_threads

_MOVER_SHARE = 0.4  # of its operand's lines that a mover prefetches itself
_NEAR = 4096  # how far ahead to prefetch within a long contiguous run, in bytes
_FEW = 4  # threads


class Step(NamedTuple):
    kernel: Any
    parameters: Words
    once: bool = False  # it fills its buffer the same way for every tile


class Steps(NamedTuple):
    steps: list[Step]
    buffers: list[int]  # their sizes; their slots follow the operands'


class Tile(NamedTuple):
    """A tile, and its place among the others."""

    program: Program
    box: Box
    outer: Sequence[Loop]  # the loops over tiles
    large: bool  # the data comes from memory, not from a cache
    shuffles: bool  # whether to transpose and interleave in registers
    target: Target

    def bits(self, operand: int) -> int:
        return self.program.operands[operand].dtype.bits

    def is_placed(self, operand: int) -> bool:
        """Whether the program needs only where it lies."""
        return self.program.operands[operand].role is not Role.ELEMENT

    def lines(self, operand: int) -> list[int]:
        """An offset in each cache line that the tile may have of an operand, if it is worth prefetching."""
        if not self.large or self.bits(operand) == 4 or self.is_placed(operand) or _invariant(self, operand):
            return []
        own = tuple(
            Loop(extent, (strides[operand],)) for extent, strides in self.box.loops if strides[operand]
        )
        box = simplified(Box(own, (0,), (0,)))
        loops, span = list(box.loops), 0
        while loops and loops[0].strides[0] <= span + LINE:
            extent, (stride,) = loops.pop(0)
            span += (extent - 1) * stride
        run = (
            [*range(0, span, LINE), span]
            if span % LINE >= self.bits(operand) // 8
            else range(0, span + 1, LINE)
        )
        return [box.offsets[0] + start + offset for start in _offsets(loops) for offset in run]

    def on_bytes(self, operand: int, dim: int = 0) -> bool:
        """Whether a packed operand's runs along a loop are whole bytes in every tile."""
        loops = self.box.loops
        turned = (*loops[dim : dim + 1], *loops[:dim], *loops[dim + 1 :], *self.outer)
        return whole_bytes(self.box._replace(loops=turned), operand)


def _offsets(loops: Sequence[Loop]) -> list[int]:
    found = [0]
    for extent, (stride,) in loops:
        found = [offset + index * stride for index in range(extent) for offset in found]
    return found


def _column(loops: Sequence[Loop], operand: int) -> Words:
    return [table([(extent, (strides[operand],)) for extent, strides in loops], (0,))]


def _rows_of(tile: Tile, lanes: int) -> tuple[int, Tile, int, list[str]]:
    """The cheapest way to walk a tile: its cost, how many loops make a row, and each operand's access."""
    loops, count = tile.box.loops, len(tile.program.operands)
    options = []
    for depth in range(bool(loops), len(loops) + 1):
        access = [_access(tile, n, depth, lanes) for n in range(count)]
        options.append((_cost(tile, depth, access, lanes), tile, depth, access))
    return min(options, key=operator.itemgetter(0))


def choose_steps(tile: Tile) -> Steps:
    program, loops = tile.program, tile.box.loops
    count, lanes = len(program.operands), lane_count(program, tile.target)
    ways = [tile]
    if (
        tile.shuffles
        and loops[1:]
        and loops[0].extent < MAX_WAYS
        and (not program.is_move or _by_rows(tile, 1))
    ):
        # A short inner axis may be computed a plane at a time, and woven together afterwards.
        ways.append(tile._replace(box=tile.box._replace(loops=(loops[1], loops[0], *loops[2:]))))
    _, tile, depth, access = min((_rows_of(way, lanes) for way in ways), key=operator.itemgetter(0))
    loops = tile.box.loops
    streams = tile.large and access[0] == "direct" and _streams(tile)
    if program.is_move and "staged" in access and not streams and tile is ways[0]:
        return Steps([_mover(tile, loops, 1, 0, (1, tile.lines(1)))], [])

    before: list[Step] = []
    after: list[Step] = []
    buffers: list[int] = []
    places, columns, bits, starts = [], [], [], [0] * count
    fetches = _fetches(tile, [n for n, how in enumerate(access) if how == "staged"])
    for n, how in enumerate(access):
        width, slot = program.operands[n].dtype.width, count + len(buffers)
        if how != "staged":
            long = tile.large and not (streams and n == 0) and tile.box.size * width > 2 * _NEAR
            places += [n, _NEAR if long and len(chain(loops, n, width)) == len(loops) else 0]
            columns.append([loop.strides[n] for loop in loops[depth:]])
            bits.append(tile.bits(n))
            continue
        width, side_by_side = 8 if tile.is_placed(n) else width, program.operands[n].ways
        dense = [width * math.prod(loop.extent for loop in loops[:dim]) for dim in range(len(loops))]
        pairs = [Loop(loop.extent, (step, loop.strides[n])) for loop, step in zip(loops, dense, strict=True)]
        plane = -(-max(tile.box.size, lanes) * width // LINE) * LINE
        if n % side_by_side:  # the first of them has a buffer with a plane for each
            slot, starts[n] = slot - 1, n % side_by_side * plane
        elif n < program.outputs:
            woven = [
                Loop(side_by_side, (width, plane)),
                *(Loop(extent, steps[::-1]) for extent, steps in pairs),
            ]
            after.append(_mover(tile, woven, slot, n, fetches[n]))
        else:
            movers = [_mover(tile, pairs, n, slot, fetches[n])]
            if (program.has("fetch") or program.has("call")) and tile.box.size < lanes:
                # What spare lanes happened to hold could be a bad address, or keep a loop from ending.
                movers.insert(0, _mover(tile, [Loop(lanes, (width, 0))], n, slot, (n, [])))
            before += [mover._replace(once=_invariant(tile, n)) for mover in movers]
        buffers += [] if n % side_by_side else [side_by_side * plane]
        places += [slot, 0]
        columns.append(dense[depth:])
        bits.append(8 * width)
    located = tuple(n for n, how in enumerate(access) if how == "staged" and tile.is_placed(n))
    fetched = tuple(n for n in range(streams, count) if access[n] == "direct" and not tile.is_placed(n))
    constant = tuple(how == "constant" for how in access)
    length = max(math.prod(loop.extent for loop in loops[:depth]), lanes)
    if tile.large and (
        length % (longer := long_lane_count(program, tile.target)) == 0 or length > 16 * longer
    ):
        lanes = longer
    kernel = Compute(program, lanes, tuple(bits), constant, streams, fetched if tile.large else None, located)
    rows = [
        (loop.extent, strides)
        for loop, strides in zip(loops[depth:], zip(*columns, strict=True), strict=True)
    ]
    parameters: Words = [length, math.prod(extent for extent, _ in rows), *places, table(rows, tuple(starts))]
    lookahead = lookahead_words(*fetches[None], tile.box.size)
    return Steps([*before, Step(kernel, [*lookahead, *parameters]), *after], buffers)


def _fetches(tile: Tile, staged: Sequence[int]) -> dict[int | None, tuple[int, list[int]]]:
    """Whose lines each staged operand's mover prefetches, and which. Under None, the compute step's.

    The movers of operands that have the same lines, such as an image's channels, share them out.
    """
    box, groups = tile.box, dict[int, list[int]]()
    for n in (n for n in staged if not n % tile.program.operands[n].ways):
        alike = (m for m in groups if tile.large and box.args[m] == box.args[n])
        near = (m for m in alike if abs(box.offsets[m] - box.offsets[n]) < LINE)
        groups.setdefault(next(near, n), []).append(n)
    found: dict[int | None, tuple[int, list[int]]] = {None: (0, [])}
    every = {first: tile.lines(first) for first in groups}
    for first, lines in sorted(every.items(), key=lambda pair: -len(pair[1])):
        if not found[None][1]:
            cut = int(len(lines) * _MOVER_SHARE)
            lines, found[None] = lines[:cut], (first, lines[cut:])
        count = len(groups[first])
        for place, n in enumerate(groups[first]):
            found[n] = first, lines[len(lines) * place // count : len(lines) * (place + 1) // count]
    return found


def _streams(tile: Tile) -> bool:
    """Streaming stores pay only where they fill whole lines, or nearly so.

    Where they are slow, a plain run is quicker through the cache, until enough threads saturate the memory.
    """
    loops, bits = tile.box.loops, tile.bits(0)
    contiguous = math.prod(loops[dim].extent for dim in chain(loops, 0, max(bits // 8, 1))) * bits // 8
    if (
        contiguous == tile.box.size * bits // 8
        and not tile.target.streams_quickly
        and get_num_threads() <= _FEW
    ):
        return False
    return contiguous >= 4 * LINE or contiguous % LINE == 0


def _invariant(tile: Tile, operand: int) -> bool:
    return not any(loop.strides[operand] for loop in tile.outer)


def _by_rows(tile: Tile, operand: int) -> bool:
    """Whether a mover would have to copy it a few bytes at a time, as the pixels of a transposed image."""
    loops, width = tile.box.loops, tile.bits(operand) // 8
    if len(loops) < 3 or loops[0].extent >= MAX_WAYS or loops[0].extent * width in (2, 4, 8):
        return False
    return abs(loops[1].strides[operand]) > MAX_WAYS * width and chain(loops, operand, width)[:1] == [0]


def _access(tile: Tile, n: int, depth: int, lanes: int) -> str:
    """How operand `n` is reached if the innermost `depth` loops make a row."""
    operand, row = tile.program.operands[n], tile.box.loops[:depth]
    if operand.is_scalar or (row and n >= tile.program.outputs and not any(loop.strides[n] for loop in row)):
        return "constant"
    if math.prod(loop.extent for loop in row) < lanes or chain(row, n, operand.dtype.width) != list(
        range(depth)
    ):
        return "staged"
    if operand.role is Role.COUNTER or operand.ways > 1 or any(loop.strides[n] < 0 for loop in row):
        return "staged"
    if operand.dtype.is_packed:
        merged = Loop(math.prod(loop.extent for loop in row), row[0].strides)
        if not tile._replace(box=tile.box._replace(loops=(merged, *tile.box.loops[depth:]))).on_bytes(n):
            return "staged"
    return "direct"


def _staging_cost(tile: Tile, operand: int) -> int:
    if operand < tile.program.outputs and tile.bits(operand) == 4:  # half a byte at a time
        return 10_000
    return 200 if _invariant(tile, operand) else 4000 if _by_rows(tile, operand) else 1000


def _cost(tile: Tile, depth: int, access: Sequence[str], lanes: int) -> int:
    """About how many passes over the tile this choice takes, in thousandths."""
    loops = tile.box.loops
    length = math.prod(loop.extent for loop in loops[:depth])
    if length < lanes and depth < len(loops):
        return 1 << 40
    staging = sum(_staging_cost(tile, n) for n, how in enumerate(access) if how == "staged")
    ragged = -(-length // lanes) - length // lanes  # 0 or 1, without a branch for a recipe to guard
    return staging + 1000 * lanes * (2 + ragged * (12 if tile.large else 2)) // max(length, lanes)


def _mover(tile: Tile, loops: Sequence[Loop], source: int, target: int, fetch: tuple[int, list[int]]) -> Step:
    """The step that copies between two slots. Each loop's strides are (target, source)."""
    count = len(tile.program.operands)
    width = tile.program.operands[min(source, target)].dtype.width
    bits = [tile.bits(slot) if slot < count else 8 * width for slot in (source, target)]
    box = simplified(Box(tuple(loops), (0, 0), (0, 0)))
    if source < count and tile.is_placed(source):
        return _step((Places(), *_copy_elements(box, bits, 8)[1:]), source, target, fetch)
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


def _step(choice: _Choice, source: int, target: int, fetch: tuple[int, list[int]]) -> Step:
    kernel, box, used, own = choice
    rest = [(extent, strides[::-1]) for dim, (extent, strides) in enumerate(box.loops) if dim not in used]
    planes: Words = [math.prod(extent for extent, _ in rest), table(rest, box.offsets[::-1])]
    return Step(kernel, [*lookahead_words(*fetch, box.size), source, target, *planes, *own])


# A mover's kernel, the box as it walks it, the loops that it covers itself, and its own words.
_Choice = tuple[Any, Box, Sequence[int], Words]


def _copy_rows(box: Box, bits: Sequence[int], width: int) -> _Choice | None:
    if 4 in bits or not box.loops or box.loops[0].strides != (width, width):
        return None
    return Rows(), box, [0], [box.loops[0].extent * width, box.loops[0].extent]


def _copy_elements(box: Box, bits: Sequence[int], width: int) -> _Choice:
    if not box.loops:
        return Elements(*bits), box, [], [1, 0, 0]
    inner, dim = box.loops[0], 0
    if inner.extent < 16 and not (inner.extent * width >= 16 and inner.strides[1] in (0, -width)):
        dim = max(range(len(box.loops)), key=lambda dim: box.loops[dim].extent)
    extent, (target_stride, source_stride) = box.loops[dim]
    return Elements(*bits), box, [dim], [extent, source_stride, target_stride]


def _pick(box: Box, bits: int, width: int, target: Target, grouped: bool) -> _Choice | None:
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
    shuffle = Shuffle(bits, tuple(picks), operator.index(step // width))
    if count < shuffle.lanes(target) or 2 * abs(shuffle.step) > shuffle.reach(target) * len(picks):
        return None
    return shuffle, box, range(len(box.loops) - len(loops) + 1), [count]


def _turn(box: Box, bits: int, width: int, tile: Tile) -> _Choice | None:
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
        ):
            weave = Interleave(bits, operator.index(ways), bool(splits))
            if run.extent >= weave.lanes(tile.target):
                rows = _column(rows_y, 0) if splits else _column(rows_x, 1)
                return weave, box, [*short, long[0]], [run.extent, *rows]
    block_y = min(_power_of_two_in(length(xs), 16 // width), _power_of_two_in(length(ys), 16 // width))
    # From memory, more rows at once than the first-level cache has ways evict one another.
    row_bytes = tile.target.vector_bytes if tile.large else LINE
    block_x = _power_of_two_in(length(xs), min(max(row_bytes // width, block_y), 16))
    if bits == 4 and block_y < 4:
        return None
    own: Words = [length(xs), length(ys), *_column(rows_x, 1), *_column(rows_y, 0)]
    return Transpose(bits, block_x, block_y, tile.large), box, [*xs, *ys], own


def _power_of_two_in(count: int, most: int) -> int:
    """The largest that `count` holds, up to `most`, which is one."""
    return most if count >= most else _power_of_two_in(count, most // 2)
