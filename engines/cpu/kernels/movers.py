"""The steps that move a tile's bits between a tensor and a buffer. They know widths, not types."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from ....primitives.scalar.expression import Value, at_most
from ..target import Target
from .code import CpuCode
from .lookahead import Lookahead
from .permutations import turned, unwoven, woven

# A mover's parameters, after its lookahead. A (source, target) offset for each plane follows, and then the
# words of its own kind.
SOURCE, TARGET, PLANES, TABLE = range(4)


class _Mover(CpuCode):
    @contextlib.contextmanager
    def step(self) -> Iterator[Value]:
        """The function; yields the address of the mover's own words."""
        with self.function("step", "parameters", "slots") as (parameters, slots):
            self.lookahead = Lookahead(self, parameters, slots)
            parameters = self.lookahead.end
            self._bases = [self.word(slots, self.word(parameters, side)) for side in (SOURCE, TARGET)]
            self._table = parameters + 8 * TABLE
            self._own: Value = self._table + self.word(parameters, PLANES) * 16
            yield self._own

    @contextlib.contextmanager
    def planes(self) -> Iterator[list[Value]]:
        with self.loop(self._table, self._own, 16) as entry:
            yield [base + self.word(entry, side) for side, base in enumerate(self._bases)]

    @contextlib.contextmanager
    def blocks(self, count: Value, size: int) -> Iterator[Value]:
        """Blocks that cover `count`, which is at least `size`. The last overlaps the one before it."""
        with self.loop(0, count, size) as start:
            yield at_most(start, count - size)


class RowMover(NamedTuple):
    """Copies one contiguous row a plane. Its own words are the row's size in bytes and in elements."""

    repeated: int = 0  # the bits of a single element that fills the row

    def source(self, target: Target) -> str:
        code = _Mover(target)
        with code.step() as own:
            nbytes, widest = code.word(own, 0), target.vector_bytes

            def piece(src: Value, at: Value | int, size: int) -> Value:
                if bits := self.repeated:
                    return code.vectors(8 * size // bits).splat(code.load_element(src, bits))
                return code.vectors(size).load(src + at, "i8")

            for size in (1 << shift for shift in range(4 * bool(self.repeated), widest.bit_length())):
                fits = nbytes >= size if size == widest else (nbytes >= size) & (nbytes < 2 * size)
                with code.when(fits), code.planes() as (src, dst):
                    code.lookahead.advance(code.word(own, 1))
                    if size == widest:
                        with code.loop(0, nbytes - size, size) as at:
                            code.store(dst + at, piece(src, at, size))
                    else:
                        code.store(dst, piece(src, 0, size))
                    code.store(dst + (nbytes - size), piece(src, nbytes - size, size))
        return code.source()


class ElementMover(NamedTuple):
    """Copies one strided row a plane. Its own words are the count and the two strides."""

    source_bits: int
    target_bits: int

    def source(self, target: Target) -> str:
        code = _Mover(target)
        with code.step() as own:
            count, src_stride, dst_stride = (code.word(own, index) for index in range(3))
            general = count > 0
            if self.source_bits == self.target_bits != 4:
                width = self.source_bits // 8
                vectors = code.vectors(lanes := 16 // width)
                backwards = dst_stride.eq(width) & (count >= lanes) & src_stride.eq(-width)
                with code.when(backwards), code.planes() as (src, dst), code.blocks(count, lanes) as at:
                    code.lookahead.advance(lanes)
                    value = vectors.load_elements(src - (at + (lanes - 1)) * width, self.source_bits)
                    code.store(dst + at * width, code.shuffle(value, value, range(lanes)[::-1]))
                general = ~backwards

            def move(src: Value, dst: Value, at: Value) -> None:
                value = code.load_element(src + at * src_stride, self.source_bits)
                code.store_element(dst + at * dst_stride, self.target_bits, value)

            with code.when(general), code.planes() as (src, dst):
                with code.loop(0, count & -4, 4) as at:
                    code.lookahead.advance(4)
                    for offset in range(4):
                        move(src, dst, at + offset)
                with code.loop(count & -4, count) as at:
                    move(src, dst, at)
        return code.source()


class PlaceWriter(NamedTuple):
    """Writes where a row's elements lie, and reads none. Its own words are those of `ElementMover`."""

    def source(self, target: Target) -> str:
        code = _Mover(target)
        with code.step() as own:
            count, src_stride, dst_stride = (code.word(own, index) for index in range(3))
            vectors, dense = code.vectors(8), dst_stride.eq(8) & (count >= 8)
            with code.when(dense), code.planes() as (src, dst), code.blocks(count, 8) as at:
                code.store(dst + at * 8, vectors.ramp(src + at * src_stride, src_stride))
            with code.when(~dense), code.planes() as (src, dst), code.loop(0, count) as at:
                code.store(dst + at * dst_stride, src + at * src_stride)
        return code.source()


class TransposeMover(NamedTuple):
    """Turns source rows, one for each x and contiguous along y, into target rows, one for each y.

    Its own words are the two counts, the offset of each source row, and the offset of each target row.
    Through those tables, x and y can each stand for several loops.
    """

    bits: int
    block_x: int
    block_y: int
    prefetches: bool  # its loop is short of registers, so from the cache it runs better without

    def source(self, target: Target) -> str:
        code = _Mover(target)
        width, block_x, block_y = max(self.bits // 8, 1), self.block_x, self.block_y
        with code.step() as own:
            count_x, count_y = code.word(own, 0), code.word(own, 1)
            src_rows = own + 16
            dst_rows = src_rows + count_x * 8
            with code.planes() as (src, dst), code.blocks(count_x, block_x) as x:
                rows = [src + code.word(src_rows, x + n) for n in range(block_x)]
                column = dst + x * width
                with code.blocks(count_y, block_y) as y:
                    if self.prefetches:
                        code.lookahead.advance(block_x * block_y)
                    loaded = [code.vectors(block_y).load_elements(row + y * width, self.bits) for row in rows]
                    offsets = [code.word(dst_rows, y + n) for n in range(block_y)]
                    for offset, row in zip(offsets, turned(code, loaded), strict=True):
                        code.store(column + offset, row)
        return code.source()


class InterleaveMover(NamedTuple):
    """Weaves `ways` rows into one, as from planes to pixels, or with `splits` does the reverse.

    Its own words are the length of the separate rows, and the offset of each.
    """

    bits: int
    ways: int
    splits: bool
    lanes: int

    def source(self, target: Target) -> str:
        code, ways, lanes, width = _Mover(target), self.ways, self.lanes, self.bits // 8
        with code.step() as own:
            count, offsets = code.word(own, 0), [code.word(own, 1 + way) for way in range(ways)]
            with code.planes() as (src, dst), code.blocks(count, lanes) as at:
                code.lookahead.advance(ways * lanes)
                if self.splits:
                    start = src + at * (ways * width)
                    pixels = code.vectors(ways * lanes).load_elements(start, self.bits)
                    for offset, row in zip(offsets, unwoven(code, pixels, ways), strict=True):
                        code.store(dst + offset + at * width, row)
                else:
                    starts = [src + offset + at * width for offset in offsets]
                    rows = [code.vectors(lanes).load_elements(start, self.bits) for start in starts]
                    code.store(dst + at * (ways * width), woven(code, rows))
        return code.source()


class ShuffleMover(NamedTuple):
    """Fills a contiguous row with groups of a few elements, which lie `step` apart in the source.

    A BGRA image gives RGB with picks (2, 1, 0) and a step of 4. Its own word is the number of groups.
    Groups of half bytes start on a byte, and each element is given a whole one.
    """

    bits: int
    picks: tuple[int, ...]
    step: int

    @property
    def width(self) -> int:
        return max(self.bits // 8, 1)

    def lanes(self, target: Target) -> int:
        return target.vector_bytes // self.width

    def reach(self, target: Target) -> int:
        """The lanes among which one instruction moves an element."""
        return (target.vector_bytes if 8 * self.width >= target.permutes_from else 16) // self.width

    def source(self, target: Target) -> str:
        code, lanes, width = _Mover(target), self.lanes(target), self.width
        places = [group * self.step + pick for group in range(lanes) for pick in self.picks]
        with code.step() as own:
            count = code.word(own, 0)
            with code.planes() as (src, dst), code.blocks(count, lanes) as at:
                code.lookahead.advance(len(places))
                first, span = src + at * (self.step * width), range(min(places), max(places) + 1)
                for start in range(0, len(places), lanes):
                    vector = self._gathered(code, first, places[start : start + lanes], span)
                    code.store(dst + (at * len(self.picks) + start) * width, vector)
        return code.source()

    def _gathered(self, code: CpuCode, first: Value, places: list[int], span: range) -> Value:
        """Each round loads a window of `span` for each part of the vector, and takes what it has."""
        size, lanes = self.reach(code.target), len(places)
        pending, vector = dict(enumerate(places)), None
        while pending:
            parts = (range(start, start + size) for start in range(0, lanes, size))
            lows = [min((pending[n] for n in part if n in pending), default=span.start) for part in parts]
            if self.bits == 4:
                lows = [low - (low - span.start) % 2 for low in lows]
            lows = [min(low, span.stop + len(span) % 2 * (self.bits == 4) - size) for low in lows]
            windows = [code.vectors(size).load_elements(first + low * self.width, self.bits) for low in lows]
            picks = [lanes] * lanes  # a zero
            for lane, place in list(pending.items()):
                if place < lows[lane // size] + size:
                    picks[lane] = lane - lane % size + pending.pop(lane) - lows[lane // size]
            loaded = code.join(windows)
            taken = code.shuffle(loaded, loaded.like(0), picks)
            vector = taken if vector is None else vector | taken
        assert vector is not None
        return vector
