"""Cuts a box into tiles that use whole cache lines of every operand and stay close to the core."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....memory.symbolic import is_symbolic
from ....primitives.planning.boxes import Box, Loop, simplified, whole_bytes
from ....primitives.scalar.expression import Operand, Program, Role
from ..kernels.code import LINE
from ..runtime.driver import THREAD_BYTES
from ..target import Target


class _Aim(NamedTuple):
    """Bytes to aim for in one tile: contiguous in the first output, contiguous in each input, in buffers."""

    write_run: int
    read_run: int
    staged: int
    most_staged: int  # the runs are shortened to stay under this


IN_CACHE = _Aim(256, 512, 16 << 10, 24 << 10)
FROM_MEMORY = _Aim(512, 256, 16 << 10, 96 << 10)
# Rows that lie a large power of two apart share their cache sets, so few of them can be prefetched at once.
ALIASED = _Aim(128, 1024, 16 << 10, 96 << 10)
ALIASING_STRIDE = 32 << 10
DIRECT_BYTES = 64 << 10  # moved by a tile that needs no buffer
MAX_ROWS = 128
# Narrow boxes side by side fill a band of rows together. It stays in the cache while the next is fetched.
_BAND, _BAND_ROWS = 128 << 10, 8
_UNTILED_ROWS = 1024
_SHORT_ROW = 64
_WHOLE_ROW = 16  # tiles' worth of a row that is left uncut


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

    def is_invariant(self, operand: int) -> bool:
        """Whether every tile has the same part of it."""
        return not any(loop.strides[operand] for loop in self.outer)

    def lines(self, operand: int) -> list[int]:
        """An offset in each cache line that the tile may have of an operand, if it is worth prefetching."""
        if not self.large or self.bits(operand) == 4 or self.is_placed(operand) or self.is_invariant(operand):
            return []
        own = tuple(
            Loop(extent, (strides[operand],)) for extent, strides in self.box.loops if strides[operand]
        )
        box = simplified(Box(own, (0,), (0,)))
        loops, span = list(box.loops), 0
        narrow = _is_narrow(box.loops, LINE)
        while loops and loops[0].strides[0] <= span + LINE:
            extent, (stride,) = loops.pop(0)
            span += (extent - 1) * stride
        run = list(range(0, span + 1, LINE))
        if operand < self.program.outputs and narrow:
            # Other boxes write the rest of these lines, and ask for them too. Close rows need no help.
            run = run if box.loops[1].strides[0] >= 4 * LINE else []
        elif span % LINE >= self.bits(operand) // 8:
            run.append(span)
        return [box.offsets[0] + start + offset for start in _offsets(loops) for offset in run]

    def on_bytes(self, operand: int, dim: int = 0) -> bool:
        """Whether a packed operand's runs along a loop are whole bytes in every tile."""
        loops = self.box.loops
        turned = (*loops[dim : dim + 1], *loops[:dim], *loops[dim + 1 :], *self.outer)
        return whole_bytes(self.box._replace(loops=turned), operand)


def _is_narrow(loops: Sequence[Loop], nbytes: int) -> bool:
    """Whether the first operand has rows of under so many bytes, with gaps between them."""
    return len(loops) > 1 and loops[0].strides[0] * loops[0].extent < min(nbytes, loops[1].strides[0])


def _offsets(loops: Sequence[Loop]) -> list[int]:
    found = [0]
    for extent, (stride,) in loops:
        found = [offset + index * stride for index in range(extent) for offset in found]
    return found


def pitch(operand: Operand) -> int:
    """From one element to the next where there are no gaps, but for those that are woven with it."""
    return operand.dtype.width * operand.ways


def _plain(program: Program, box: Box, operand: int) -> bool:
    """Whether an operand is contiguous or constant along the innermost loop."""
    return not box.loops or box.loops[0].strides[operand] in (0, pitch(program.operands[operand]))


def element_work(program: Program) -> int:
    """In bytes: in the cache, an operation on an element takes about as long as moving one."""
    return sum(operand.dtype.width for operand in program.operands if operand.in_memory) + len(program.code)


def _is_small(program: Program, box: Box) -> bool:
    """Whether tiles would gain nothing: neither threads, nor the reuse of a buffer that short rows need."""
    if not (program.is_move or len(box.loops) < 2 or box.loops[0].extent >= _SHORT_ROW):
        return False
    rows = math.prod(loop.extent for loop in box.loops[1:])
    return box.size * element_work(program) < 2 * THREAD_BYTES and rows <= _UNTILED_ROWS


def tile_shape(program: Program, box: Box, large: bool) -> list[int]:
    """The tile's extent along each loop."""
    loops, widths = (
        box.loops,
        [
            op.dtype.width if op.role is Role.ELEMENT or _plain(program, box, n) else 8
            for n, op in enumerate(program.operands)
        ],
    )
    tensors = [
        n
        for n, operand in enumerate(program.operands)
        if not operand.is_scalar and (operand.role is Role.ELEMENT or any(loop.strides[n] for loop in loops))
    ]
    short = not loops or loops[0].extent < _SHORT_ROW
    packed = [n for n in tensors if program.operands[n].dtype.is_packed]
    staged = sum(widths[n] for n in tensors if short or n in packed or not _plain(program, box, n))
    steps = [loop.strides[n] for loop in loops[:1] for n in tensors if loop.strides[n]]
    aliased = large and any(step % ALIASING_STRIDE == 0 for step in steps)
    aim = ALIASED if aliased else FROM_MEMORY if large else IN_CACHE
    wanted = aim.staged // staged if staged else DIRECT_BYTES // sum(widths[n] for n in tensors)
    if large and not staged and loops[1:] and loops[0].extent <= _WHOLE_ROW * wanted:
        wanted = max(wanted, loops[0].extent)  # what a cut leaves of each row would be a second pass
    # An operand that is repeated many times over stays in the cache, whatever the order.
    reach = {n: math.prod(loop.extent for loop in loops if loop.strides[n]) for n in tensors}
    streamed = [n for n in tensors if 8 * reach[n] > box.size]
    shrink = 1
    while True:
        shape = [1] * len(loops)
        for n in streamed:
            count = max((aim.read_run if n else aim.write_run) // widths[n] // shrink, 1)
            _grow_run(shape, loops, n, count, large)
        if math.prod(shape) <= max(aim.most_staged // staged if staged else 4 * wanted, 1):
            break
        shrink *= 2
    for dim, loop in enumerate(loops):
        spare = wanted // math.prod(shape)
        if dim and loops[0].strides[0] * loops[0].extent != loops[1].strides[0]:
            narrow = large and _is_narrow(loops, aim.write_run)
            rows = max(_BAND // loops[1].strides[0], _BAND_ROWS) if narrow else MAX_ROWS
            spare = min(spare, min(rows, MAX_ROWS) // math.prod(shape[1:]))
        if spare >= 2:
            shape[dim] = _round_extent(loop.extent, shape[dim] * spare, large)
        if shape[dim] < loop.extent:
            break
    return shape


def _grow_run(shape: list[int], loops: Sequence[Loop], operand: int, count: int, large: bool) -> None:
    """Grow the tile until it holds `count` elements that are neighbours in one operand."""
    span = 0
    for dim in sorted(range(len(loops)), key=lambda dim: abs(loops[dim].strides[operand])):
        extent, stride = loops[dim].extent, abs(loops[dim].strides[operand])
        if not stride:
            continue
        if count <= 1 or stride > max(2 * span, LINE):
            return
        shape[dim] = max(shape[dim], _round_extent(extent, count, large))
        count, span = -(-count // shape[dim]), stride * extent


def _fitted(extent: int, large: bool) -> bool:
    """Whether to fit tiles to this very extent. In the cache, not if it keeps changing."""
    return large or not is_symbolic(extent)


def _round_extent(extent: int, wanted: int, large: bool) -> int:
    """An extent near `wanted`: whole vectors if it is long enough, and leaving no remainder if one does."""
    if extent <= wanted * 3 // 2:
        return extent
    grain = 64 if wanted >= 256 else 16 if wanted >= 16 else 2 if wanted >= 2 else 1
    nearest = max(wanted // grain, 1) * grain
    choices = (nearest + step * grain for step in (0, -1, 1, -2, 2, -3, 3) if _fitted(extent, large))
    return next(
        (
            size
            for size in choices
            if wanted * 3 // 4 <= size <= wanted * 3 // 2 and size and extent % size == 0
        ),
        nearest,
    )


def tiles(
    program: Program, box: Box, large: bool = False, misalignment: int | None = None
) -> Iterator[tuple[Box, list[Loop]]]:
    """Pairs of a tile and the loops that repeat it, which together cover the box.

    `misalignment` is how far the first output's buffer starts past a cache line. Where it can, the first
    tile is cut short so that the others start on a line.
    """
    if not large and _is_small(program, box):
        yield box, []
        return
    shape, width = tile_shape(program, box, large), program.operands[0].dtype.width
    if (
        misalignment is not None
        and box.loops
        and shape[0] < box.loops[0].extent
        and not program.operands[0].dtype.is_packed
    ):
        inner, *outer = box.loops
        head, odd = divmod(-(misalignment + box.offsets[0]) % LINE, width)
        in_step = inner.strides[0] == width and not any(loop.strides[0] % LINE for loop in outer)
        if head and not odd and in_step and inner.extent > 2 * head:
            yield from tiles(program, box.part(0, 0, head), large)
            box = box.part(0, head, inner.extent - head)
    outside = []
    for dim, size in enumerate(shape):
        extent, strides = box.loops[dim]
        # One that is not fitted always has an edge, of at least half a tile, so one recipe serves them all.
        fitted = _fitted(extent, large)
        count = 0 if size >= extent else (extent if fitted else extent - max(size // 2, 1)) // size
        if count < 1:
            shape[dim] = extent
            continue
        if not fitted or count * size < extent:
            yield from tiles(program, box.part(dim, count * size, extent - count * size), large)
            box = box.part(dim, 0, count * size)
        if not fitted or count > 1:
            outside.append(Loop(count, tuple(stride * size for stride in strides)))
    inside = tuple(Loop(size, loop.strides) for size, loop in zip(shape, box.loops, strict=True) if size > 1)
    turned = [n for n in range(program.outputs, len(program.operands)) if not _plain(program, box, n)]
    if large and turned:  # reads wait for memory and streaming stores do not, so follow the source
        outside.sort(key=lambda loop: abs(loop.strides[turned[0]]) or loop.strides[0])
    yield box._replace(loops=inside), outside
