"""Rows: a box of the loops that a reduction keeps, and at each of its points the loops that it folds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..graph.indexing import WHOLE
from ..scalar.expression import Program
from .boxes import (
    Box,
    Loop,
    OperandView,
    Track,
    carries,
    linear_parts,
    merged,
    periods,
    position,
    simplified,
    whole_bytes,
)

# These two fix the order of a sum, and so its bits. Over several axes and more than NESTED elements, the last
# axes that hold INNER elements are folded first, and then their results. Any layout then has long runs.
NESTED, INNER = 1 << 18, 256
MAX_STEP = 8  # elements between lanes that are still loaded together
# The pieces of a guarded pass are so many times longer than others, so that few workers have to skip them.
GUARDED_STRETCH = 16


class Rows(NamedTuple):
    """An element's place in its row counts through `along`, innermost first. The last loop may stop short.

    A row that is cut up is `pieces.extent` rows of `length`, but for the last. With one loop along it, each
    piece lies where the strides of `pieces` say. With more, it starts so many lengths into them.
    """

    box: Box
    along: tuple[Loop, ...]
    length: int
    last: int
    pieces: Loop
    elements: int  # in a row of the reduction itself
    span: int = 1  # how many of those each of these stands for
    across: bool = False  # lanes lie along the box's first loop, each in a row of its own
    outer: tuple[Loop, ...] = ()  # folded after `along`, by a stage of its own

    @property
    def lanewise(self) -> Loop:
        """The loop that the lanes of a vector lie along."""
        return (self.box.loops if self.across else self.along)[0]

    def __str__(self) -> str:
        along = " ".join(f"{loop.extent}:{list(loop.strides)}" for loop in reversed(self.along))
        cut = f" in each of {self.pieces.extent} pieces" * (self.pieces.extent > 1)
        return f"{self.box}, folding {self.length}{cut} along {along}"


class IrregularRowsError(Exception):
    """An operand does not lie along the rows as one nest of loops."""

    def __init__(self, operand: int) -> None:
        self.operand = operand


class _DimensionPart(NamedTuple):
    """A part of one dimension."""

    offsets: Sequence[int]
    kept: Sequence[Loop] = ()
    folded: Sequence[Loop] = ()
    extent: int = 1  # of what is folded
    ragged: int | None = None  # an operand in whose last block that ends early


def _folded(tracks: Sequence[Track], extent: int) -> _DimensionPart:
    here = [position(digits, start) for digits, start, _ in tracks]
    crossed: dict[int, int] = {}
    for operand, track in enumerate(tracks):
        for period in periods(track):
            if any(itertools.islice(carries(track, period, extent), 1)):
                if track.step != 1 or track.start % period:
                    raise IrregularRowsError(operand)
                crossed[period] = operand

    def loop(count: int, unit: int) -> Loop:
        ends = (position(digits, start + step * unit) for digits, start, step in tracks)
        return Loop(count, tuple(end - start for end, start in zip(ends, here, strict=True)))

    loops, unit = [], 1
    for period in sorted(crossed):
        if period % unit:
            raise IrregularRowsError(crossed[period])
        loops.append(loop(period // unit, unit))
        unit = period
    return _DimensionPart(
        here, (), [*loops, loop(-(-extent // unit), unit)], extent, crossed[unit] if extent % unit else None
    )


def _cuts(tracks: Sequence[Track], extent: int, size: int) -> Iterator[_DimensionPart]:
    if size == WHOLE:
        yield _folded(tracks, extent)
        return
    for operand, track in enumerate(tracks if size > 1 else ()):  # every block must lie as the first does
        for period in periods(track):
            if track.step * size % period and (period % size or track.step != 1 or track.start % size):
                raise IrregularRowsError(operand)
    count, rest = divmod(extent, size)
    block = _folded(tracks, size) if size > 1 else _DimensionPart(())
    for offsets, loops in linear_parts([track._replace(step=track.step * size) for track in tracks], count):
        yield block._replace(offsets=offsets, kept=loops)
    if rest:
        yield _folded(
            [Track(digits, start + step * count * size, step) for digits, start, step in tracks], rest
        )


def cover_rows(
    program: Program,
    shape: Sequence[int],
    block: Sequence[int],
    args: tuple[int, ...],
    views: Sequence[OperandView],
) -> Iterator[Rows]:
    """Rows that visit each block of `shape` once, and its elements in row-major order."""
    choices = [
        list(_cuts([view.tracks[dim] for view in views], extent, size))
        for dim, (extent, size) in enumerate(zip(shape, block, strict=True))
    ]
    for cuts in itertools.product(*choices):
        offsets = map(sum, zip((view.offset for view in views), *(cut.offsets for cut in cuts), strict=True))
        box = simplified(Box(tuple(loop for cut in cuts for loop in cut.kept), args, tuple(offsets)))
        folded = [cut for cut in reversed(cuts) if cut.folded and cut.extent > 1]
        lengths = [*itertools.accumulate((cut.extent for cut in folded), lambda a, b: a * b, initial=1)]
        inner = len(folded)
        if inner > 1 and lengths[-1] > NESTED:
            inner = next(count for count, length in enumerate(lengths) if length >= INNER)
        along, outer = (
            merged([loop for cut in part for loop in cut.folded]) for part in (folded[:inner], folded[inner:])
        )
        for place, cut in enumerate(folded):
            if cut.ragged is not None and place != inner - 1:
                raise IrregularRowsError(cut.ragged)
        rows = whole_rows(box, along, lengths[inner], lengths[-1])._replace(outer=outer)
        _check(program, rows)
        yield oriented(program, rows)


def whole_rows(box: Box, along: Sequence[Loop], length: int, elements: int) -> Rows:
    still = Loop(1, (0,) * len(box.args))
    along = along if len(along) > 1 else [(along or [still])[0]._replace(extent=length)]
    return Rows(box, tuple(along), length, length, still, elements)


def power_of_two_over(count: int, least: int, most: int) -> int:
    """The least that holds `count`, within two others. Only comparisons find it, so `count` may be a size."""
    if count >= most:
        return most
    while least < count:
        least *= 2
    return least


def on_bytes(rows: Rows, operand: int, across: bool) -> bool:
    """Whether a packed operand is contiguous along the lanes, in runs that start and end on a byte."""
    loops = (*rows.box.loops, *rows.along) if across else (*rows.along, *rows.box.loops)
    every = rows.box._replace(loops=(*loops, *rows.outer, rows.pieces))
    return whole_bytes(every, operand) and (across or rows.last % 2 == 0)


def _check(program: Program, rows: Rows) -> None:
    """No two threads may write one byte, and a place in a nest has 31 bits."""
    for n, operand in enumerate(program.operands[: program.outputs]):
        if operand.dtype.is_packed and not (operand.varies and on_bytes(rows, n, False)):
            raise IrregularRowsError(n)
    if len(rows.along) > 1 and rows.length >= 1 << 30:
        for inner, outer in itertools.pairwise(rows.along):
            pairs = enumerate(zip(inner.strides, outer.strides, strict=True))
            raise IrregularRowsError(next(n for n, (a, b) in pairs if a * inner.extent != b))


def unshared(program: Program, rows: Rows) -> list[int]:
    """The operands that change along a row and from row to row. Those are the large ones."""
    kept = rows.box.loops
    varying = (n for n, operand in enumerate(program.operands) if operand.varies)
    return [n for n in varying if not kept or any(loop.strides[n] for loop in kept)]


def oriented(program: Program, rows: Rows) -> Rows:
    """With its lanes along whichever loop is long enough, and keeps the large operands closest together."""
    loops = rows.box.loops
    large = [(n, program.operands[n].dtype.width) for n in unshared(program, rows)]

    def cost(loop: Loop) -> float:
        steps = [(abs(loop.strides[n]), width) for n, width in large] or [(0, 0)]
        gaps = sum(0 if step <= width else 2 if step <= MAX_STEP * width else 8 for step, width in steps)
        return gaps / len(steps) + (0 if loop.extent >= 12 else 3 if loop.extent >= 6 else 12)

    least = cost(rows.along[0])
    if not least or any(operand.dtype.is_packed for operand in program.operands[: program.outputs]):
        return rows._replace(across=False)
    best, dim = min(((cost(loop), dim) for dim, loop in enumerate(loops)), default=(math.inf, 0))
    if best >= least:
        return rows._replace(across=False)
    return rows._replace(
        box=rows.box._replace(loops=(loops[dim], *loops[:dim], *loops[dim + 1 :])), across=True
    )
