"""The movers: steps that copy a tile's bits between tensors and buffers. They know widths, but not types.

A mover's code covers a few of the tile's loops, such as one row, or the two sides of a transpose. What those
loops cover is a "slice". The other loops are unrolled into a table of where each slice starts. For example,
to copy 3 rows of 40 bytes that lie 100 apart into a dense buffer, a `RowMover` gets three slices, with the
(source, destination) offsets (0, 0), (100, 40) and (200, 80).
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from ....primitives.scalar.expression import Value, at_most
from ..target import Target
from .code import WORD, CpuCode, address_units
from .lookahead import Lookahead
from .permutations import collect, deinterleave, interleave, transpose

# The parameters that every mover has, after its lookahead. The table has a source and a destination offset
# for each slice. After it come the "extra words", which each kind of mover defines for itself.
_SRC_SLOT, _DST_SLOT, _SLICE_COUNT, _SLICE_TABLE = range(4)
MIN_FILL_BYTES = 16  # of a row that a `RowMover` fills with one element
_ELEMENT_UNROLL = 4
_ADDRESS_LANES = 8  # the addresses that a `PlaceWriter` stores at once


class _MoverCode(CpuCode):
    """The builder of a mover's module, with the loops that all movers share."""

    @contextlib.contextmanager
    def step(self) -> Iterator[Value]:
        """Define the step's function, and yield the address of the mover's extra words."""
        with self.function("step", "parameters", "slots") as (parameters, slots):
            self.lookahead = Lookahead(self, parameters, slots)
            parameters = self.lookahead.end
            self._src = self.load_word(slots, self.load_word(parameters, _SRC_SLOT))
            self._dst = self.load_word(slots, self.load_word(parameters, _DST_SLOT))
            self._table = parameters + WORD * _SLICE_TABLE
            self._table_end: Value = self._table + self.load_word(parameters, _SLICE_COUNT) * (2 * WORD)
            yield self._table_end

    @contextlib.contextmanager
    def slices(self) -> Iterator[tuple[Value, Value]]:
        """Loop over the slices, and yield the source and destination addresses of each."""
        with self.loop(self._table, self._table_end, 2 * WORD) as entry:
            yield self._src + self.load_word(entry, 0), self._dst + self.load_word(entry, 1)

    @contextlib.contextmanager
    def blocks(self, count: Value, size: int) -> Iterator[Value]:
        """Loop over the starts of blocks of `size` that cover `count`, which must be at least `size`.

        The last block overlaps the one before it: blocks of 4 cover 10 from 0, 4 and 6.
        """
        with self.loop(0, count, size) as start:
            yield at_most(start, count - size)


class RowMover(NamedTuple):
    """Copies one contiguous row in each slice. Its extra words are the row's size in bytes and in elements.

    The code has a case for each power of two up to a vector. So a row of 11 bytes takes two moves of 8, which
    overlap.
    """

    fill_bits: int = 0  # If this is not 0, the source is one element of so many bits, which fills the row.

    def source(self, target: Target) -> str:
        code, widest = _MoverCode(target), target.vector_bytes
        narrowest = MIN_FILL_BYTES if self.fill_bits else 1
        sizes = [1 << shift for shift in range(widest.bit_length()) if 1 << shift >= narrowest]

        def read(src: Value, offset: Value | int, size: int) -> Value:
            if self.fill_bits:
                return code.vectors(8 * size // self.fill_bits).splat(code.load_element(src, self.fill_bits))
            return code.vectors(size).load(src + offset, "i8")

        with code.step() as extra:
            nbytes = code.load_word(extra, 0)
            for size in sizes:
                fits = nbytes >= size if size == widest else (nbytes >= size) & (nbytes < 2 * size)
                with code.when(fits), code.slices() as (src, dst):
                    code.lookahead.advance(code.load_word(extra, 1))
                    if size == widest:
                        with code.loop(0, nbytes - size, size) as offset:
                            code.store(dst + offset, read(src, offset, size))
                    else:
                        code.store(dst, read(src, 0, size))
                    code.store(dst + (nbytes - size), read(src, nbytes - size, size))
        return code.source()


class ElementMover(NamedTuple):
    """Copies one strided row in each slice, an element at a time.

    Its extra words are the number of elements, the source's stride and the destination's.
    """

    src_bits: int
    dst_bits: int

    def source(self, target: Target) -> str:
        code = _MoverCode(target)
        with code.step() as extra:
            count, src_stride, dst_stride = (code.load_word(extra, index) for index in range(3))

            def move(src: Value, dst: Value, index: Value) -> None:
                element = code.load_element(src + index * src_stride, self.src_bits)
                code.store_element(dst + index * dst_stride, self.dst_bits, element)

            with code.slices() as (src, dst):
                with code.loop(0, count & -_ELEMENT_UNROLL, _ELEMENT_UNROLL) as index:
                    code.lookahead.advance(_ELEMENT_UNROLL)
                    for offset in range(_ELEMENT_UNROLL):
                        move(src, dst, index + offset)
                with code.loop(count & -_ELEMENT_UNROLL, count) as index:
                    move(src, dst, index)
        return code.source()


class PlaceWriter(NamedTuple):
    """Writes the address of each element of a row, and reads none. It buffers a table or a counter.

    Its extra words are those of `ElementMover`.
    """

    def source(self, target: Target) -> str:
        code, lanes = _MoverCode(target), _ADDRESS_LANES
        with code.step() as extra:
            count, src_stride, dst_stride = (code.load_word(extra, index) for index in range(3))
            in_vectors = dst_stride.eq(WORD) & (count >= lanes)
            with code.when(in_vectors), code.slices() as (src, dst), code.blocks(count, lanes) as index:
                code.store(dst + index * WORD, code.vectors(lanes).ramp(src + index * src_stride, src_stride))
            with code.when(~in_vectors), code.slices() as (src, dst), code.loop(0, count) as index:
                code.store(dst + index * dst_stride, src + index * src_stride)
        return code.source()


class TransposeMover(NamedTuple):
    """Turns source rows, one for each x and contiguous along y, into destination rows, one for each y.

    Its extra words are the extents of x and y, the offset of each source row, and the offset of each
    destination row. Through those tables, x and y can each stand for several loops.
    """

    bits: int
    block_x: int  # the extents of the block that is transposed in registers
    block_y: int
    prefetches: bool  # The loop is short of registers, so on data in the cache it is quicker without.
    step: int = 1  # A source row may have only every so many elements.

    def source(self, target: Target) -> str:
        code, width = _MoverCode(target), address_units(self.bits)
        block_x, block_y = self.block_x, self.block_y
        positions = range(0, block_y * self.step, self.step)
        readable = range(positions[-1] + 1)
        with code.step() as extra:
            extent_x, extent_y = code.load_word(extra, 0), code.load_word(extra, 1)
            src_table = extra + 2 * WORD
            dst_table = src_table + extent_x * WORD
            with code.slices() as (src, dst), code.blocks(extent_x, block_x) as x:
                src_rows = [src + code.load_word(src_table, x + n) for n in range(block_x)]
                dst_column = dst + x * width
                with code.blocks(extent_y, block_y) as y:
                    if self.prefetches:
                        code.lookahead.advance(block_x * block_y)
                    starts = [row + y * (self.step * width) for row in src_rows]
                    block = [collect(code, self.bits, start, positions, readable) for start in starts]
                    offsets = [code.load_word(dst_table, y + n) for n in range(block_y)]
                    for offset, row in zip(offsets, transpose(code, block), strict=True):
                        code.store(dst_column + offset, row)
        return code.source()


class InterleaveMover(NamedTuple):
    """Interleaves `ways` planes into one row of pixels, or with `splits` does the reverse.

    Its extra words are the length of a plane, and the offset of each plane.
    """

    bits: int
    ways: int
    splits: bool
    lanes: int  # the pixels that it moves at once

    def source(self, target: Target) -> str:
        code = _MoverCode(target)
        ways, lanes, width = self.ways, self.lanes, self.bits // 8
        with code.step() as extra:
            count = code.load_word(extra, 0)
            offsets = [code.load_word(extra, 1 + way) for way in range(ways)]
            with code.slices() as (src, dst), code.blocks(count, lanes) as index:
                code.lookahead.advance(ways * lanes)
                if self.splits:
                    pixels = code.vectors(ways * lanes).load_elements(src + index * (ways * width), self.bits)
                    for offset, plane in zip(offsets, deinterleave(code, pixels, ways), strict=True):
                        code.store(dst + offset + index * width, plane)
                else:
                    starts = [src + offset + index * width for offset in offsets]
                    planes = [code.vectors(lanes).load_elements(start, self.bits) for start in starts]
                    code.store(dst + index * (ways * width), interleave(code, planes))
        return code.source()


class ShuffleMover(NamedTuple):
    """Fills a contiguous row with groups of a few elements, each picked from a short run of the source.

    A BGRA image gives RGB with picks (2, 1, 0) and a group stride of 4. Its extra word is the number of
    groups. Groups of half bytes start on a byte, and each element is given a whole byte.
    """

    bits: int
    picks: tuple[int, ...]  # where each element of a group lies in the source, in elements
    group_stride: int  # in elements of the source
    lanes: int  # of a vector, and so the groups that one turn of the loop moves

    def source(self, target: Target) -> str:
        code, lanes, width = _MoverCode(target), self.lanes, address_units(self.bits)
        positions = [group * self.group_stride + pick for group in range(lanes) for pick in self.picks]
        readable = range(min(positions), max(positions) + 1)
        with code.step() as extra:
            count = code.load_word(extra, 0)
            with code.slices() as (src, dst), code.blocks(count, lanes) as group:
                code.lookahead.advance(len(positions))
                base = src + group * (self.group_stride * width)
                for start in range(0, len(positions), lanes):
                    vector = collect(code, self.bits, base, positions[start : start + lanes], readable)
                    code.store(dst + (group * len(self.picks) + start) * width, vector)
        return code.source()


Mover = RowMover | ElementMover | PlaceWriter | TransposeMover | InterleaveMover | ShuffleMover
