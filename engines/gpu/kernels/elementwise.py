"""The GPU kernels that fold nothing. Each is a key that writes its own code, and the geometry it reads."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ....primitives.planning.boxes import Loop
from ....primitives.scalar.expression import Program, Role, Value, at_most
from .code import (
    THREADS,
    Access,
    Divisor,
    GlobalTensor,
    GpuCode,
    Nest,
    Seam,
    even_part,
    fields,
    load_pieces,
    load_shifted,
    piece_bytes,
    read_strides,
    stride_words,
    words_of,
)
from .teams import Teams
from .windows import Relay, Strand, Window


def _tensors(code: GpuCode, program: Program, access: Sequence[Access]) -> list[GlobalTensor]:
    constant = [how in (Access.SCALAR, Access.CONSTANT) for how in access]
    return [
        GlobalTensor(
            code, n, operand, access[n], operand.role is Role.TABLE and program.is_steady(n, constant)
        )
        for n, operand in enumerate(program.operands)
    ]


def _evaluate(
    code: GpuCode, program: Program, inputs: Sequence[Sequence[Value]], count: int
) -> list[list[Value]]:
    """From the lanes of each input to the lanes of each output."""
    lanes = [program.evaluate(code, [values[lane] for values in inputs]) for lane in range(count)]
    return [list(values) for values in zip(*lanes, strict=True)]


class Lines(NamedTuple):
    """Each thread takes `unroll` items. An item is `lanes` elements along one loop, for each of `ways`.

    With one lane and one way this is the general strided kernel. Ways are a short axis, such as the
    channels of a pixel, which is woven or unwoven in registers.

    If any operand is `torn`, the rows are not whole items. The items then run on from row to row, as the
    other operands do in memory, and so stay aligned there.
    """

    program: Program
    access: tuple[Access, ...]
    lanes: int
    ways: int
    unroll: int
    rank: int
    wide: bool  # offsets take 64 bits
    windows: tuple[Window, ...] = ()
    torn: tuple[int, ...] = ()
    relayed: int = 0  # the vectors of the first window, if they are stored through a relay
    threads: int = THREADS

    @property
    def passes(self) -> int:
        """Half bytes that are stored singly take two launches, so that no two threads write one byte."""
        outputs = zip(self.program.operands[: self.program.outputs], self.access, strict=False)
        return 1 + any(operand.dtype.is_packed and how is Access.STRIDED for operand, how in outputs)

    def geometry(self, along: Loop, across: Loop, others: Sequence[Loop]) -> tuple[int, list[int]]:
        """The number of blocks, and the words that `emit` reads. The first word is the pass."""
        steps = Loop(along.extent // self.lanes, tuple(stride * self.lanes for stride in along.strides))
        rows = math.prod(loop.extent for loop in others)
        steps, items = (
            (along, along.extent * rows // self.lanes) if self.torn else (steps, steps.extent * rows)
        )
        words = [0, items, *stride_words([*along.strides, *across.strides], self.wide)]
        words += Nest.words([steps, *others], self.rank, len(self.access), self.wide)
        return -(-items // (THREADS * self.unroll)), words

    def emit(self, code: GpuCode) -> None:
        count, turn, items = len(self.access), code.parameter(), code.parameter()
        along, across = read_strides(code, count, self.wide), read_strides(code, count, self.wide)
        nest, tensors = Nest(code, self.rank, count, self.wide), _tensors(code, self.program, self.access)
        # A thread past the end reads the last item again: with no branch, all loads fly at once.
        indices = code.items(self.unroll)
        loaded = [_Item(self, tensors, nest, along, across, at_most(index, items - 1)) for index in indices]
        relay = Relay(tensors[0], self.relayed, self.unroll) if self.relayed else None
        for sweep, (index, item) in enumerate(zip(indices, loaded, strict=True)):
            results = item.results()
            if relay:
                relay.put(sweep, self.windows[0].sorted(results, self.lanes))
            else:
                with code.when(index < items):
                    item.store(results, turn)
        if relay:
            relay.flush(indices, items, lambda index: self.offsets(nest, index)[0])

    def offsets(self, nest: Nest, index: Value) -> list[Value]:
        return nest.offsets(index * self.lanes if self.torn else index)


class _Item:
    """Making one starts its loads."""

    def __init__(
        self,
        key: Lines,
        tensors: list[GlobalTensor],
        nest: Nest,
        along: list[Value],
        across: list[Value],
        index: Value,
    ) -> None:
        self._key, self._tensors, self._along, self._across = key, tensors, along, across
        lanes, outputs = key.lanes, key.program.outputs
        self._offsets = key.offsets(nest, index)
        if key.torn:
            self._room, self._ends = nest.room(index * lanes), nest.offsets(index * lanes + (lanes - 1))
        self._strands = {
            (n, way): self._singly((n, way))
            for n in range(outputs, len(tensors))
            for way in range(key.ways * (key.access[n] is not Access.WINDOW))
        }
        self._windows = {each: self._whole(each) for each in key.windows if each.strands[0][0] >= outputs}

    def _offset(self, strand: Strand) -> Value:
        return self._offsets[strand[0]] + self._across[strand[0]] * strand[1]

    def _singly(self, strand: Strand) -> list[Any]:
        (n, way), lanes, seam = strand, self._key.lanes, None
        if n in self._key.torn:
            seam = Seam(self._room, self._ends[n] + self._across[n] * way - self._along[n] * (lanes - 1))
        return self._tensors[n].load(self._offset(strand), self._along[n], lanes, seam)

    def _whole(self, window: Window) -> list[Value]:
        """An item that crosses a seam reads the end of its row, and `_inputs` mends that."""
        n, offset, lanes = window.strands[0][0], self._offset(window.strands[0]), self._key.lanes
        if n in self._key.torn:
            offset += self._along[n] * at_most(self._room - lanes, 0).resized(offset.type, signed=True)
        return window.load(self._tensors[n], offset, lanes)

    def _inputs(self) -> list[list[Any]]:
        key = self._key
        for window, values in self._windows.items():
            tensor, count = self._tensors[window.strands[0][0]], len(window.strands)
            if tensor.number in key.torn:
                words = list(map(tensor.code.variable, words_of(values, tensor.bits)))
                with tensor.code.when(self._room < key.lanes):
                    mended = [
                        x for lane in zip(*map(self._singly, window.strands), strict=True) for x in lane
                    ]
                    for word, value in zip(words, words_of(mended, tensor.bits), strict=True):
                        word.set(value)
                values = fields([[word.get() for word in words]], tensor.bits)
            self._strands |= {strand: values[place::count] for place, strand in enumerate(window.strands)}
        operands = range(key.program.outputs, len(self._tensors))
        return [[x for way in range(key.ways) for x in self._strands[n, way]] for n in operands]

    def results(self) -> dict[Strand, list[Value]]:
        key, lanes = self._key, self._key.lanes
        results = _evaluate(self._tensors[0].code, key.program, self._inputs(), lanes * key.ways)
        return {
            (n, way): values[way * lanes : (way + 1) * lanes]
            for n, values in enumerate(results)
            for way in range(key.ways)
        }

    def store(self, strands: dict[Strand, list[Value]], turn: Value) -> None:
        key = self._key
        for window in key.windows:
            if (first := window.strands[0]) in strands:
                self._tensors[first[0]].store_pieces(self._offset(first), window.sorted(strands, key.lanes))
        for (n, way), values in strands.items():
            if key.access[n] is not Access.WINDOW:
                tensor, offset = self._tensors[n], self._offset((n, way))
                # Whole elements wait for the second pass, as they may overwrite an input.
                due = tensor.half(offset).resized("i32") if tensor.bits == 4 else 1
                with tensor.code.when(turn.eq(due)) if key.passes == 2 else contextlib.nullcontext():
                    tensor.store(offset, self._along[n], values)


class Tiles(NamedTuple):
    """Each block transposes a tile through shared memory.

    The destination is contiguous along x, and the staged operands along y. Either may be several loops.
    With `ways`, x begins with a short loop that lies innermost in both, such as the channels of a pixel.
    """

    program: Program
    access: tuple[Access, ...]
    size_x: int
    size_y: int
    lanes_x: int
    lanes_y: int
    ranks: tuple[int, int, int]  # of x, of y, and of the loops outside them
    wide: bool
    ways: int = 1
    shifted: bool = False  # the staged rows start anywhere, and need not be whole vectors
    threads: int = THREADS

    @property
    def passes(self) -> int:
        return 1

    def geometry(
        self, xs: Sequence[Loop], ys: Sequence[Loop], others: Sequence[Loop]
    ) -> tuple[int, list[int]]:
        count_x, count_y, outer = (math.prod(loop.extent for loop in loops) for loops in (xs, ys, others))
        tiles_x, tiles_y = -(-count_x // (self.size_x * self.ways)), -(-count_y // self.size_y)
        words = [0, count_x, count_y, *Divisor.words(tiles_x), *Divisor.words(tiles_y)]
        for loops, rank in zip((xs, ys, others), self.ranks, strict=True):
            words += Nest.words(loops, rank, len(self.access), self.wide)
        return tiles_x * tiles_y * outer, words

    def _place(self, width: int, x: Value | int, y: Value | int) -> Value:
        """An element's byte offset in its shared tile.

        Neighbouring threads read rows that are `lanes_x` apart. Skewing each such group of rows by one
        store's size spreads them over the banks.
        """
        skew = 4 if self.shifted else max(piece_bytes(8 * width, self.lanes_y), 4)
        return (x * self.size_y * self.ways + y) * width + (x >> self.lanes_x.bit_length() - 1) * skew  # type: ignore[return-value]

    def emit(self, code: GpuCode) -> None:
        _, count_x, count_y = code.parameter(), code.parameter(), code.parameter()
        tiles_x, tiles_y = Divisor.read(code), Divisor.read(code)
        along_x, along_y, outside = (Nest(code, rank, len(self.access), self.wide) for rank in self.ranks)
        tensors = _tensors(code, self.program, self.access)
        rest, tile_x = tiles_x.split(code.block())
        rest, tile_y = tiles_y.split(rest)
        left, top, bases = tile_x * self.size_x, tile_y * self.size_y, outside.offsets(rest)
        homes, nbytes = {}, 0
        for tensor in tensors:
            if tensor.access is Access.STAGED:
                homes[tensor.number] = nbytes
                nbytes += -(-int(self._place(tensor.bits // 8, self.size_x, 0)) // 16) * 16  # type: ignore[call-overload]
        code.reserve_shared(nbytes)

        def spread(size: int, lanes: int) -> list[tuple[Value, Value]]:
            """This thread's (column, row) in each sweep over the tile, whose rows are `size` times `ways`."""
            even = even_part(ways)  # a row is cut into an odd number of parts, each a power of two
            size, area = size * even, self.size_x * self.size_y * even
            indices = [code.thread() * lanes + n for n in range(0, area, THREADS * lanes)]
            shift = size.bit_length() - 1
            return [
                ((at & size - 1) + part * size, at >> shift) for part in range(ways // even) for at in indices
            ]

        pending, ways = [], self.ways
        for y, x in spread(self.size_y, self.lanes_y):
            rows = along_x.offsets(at_most((left + x) * ways, count_x - ways))
            column = at_most(top * ways + y, count_y * ways - (1 if self.shifted else self.lanes_y))
            for n, home in homes.items():
                width, place = tensors[n].bits // 8, self._place(tensors[n].bits // 8, x, y) + home
                address = tensors[n].address(bases[n] + rows[n] + column.resized(rows[n].type) * width)
                if self.shifted:
                    valid = at_most(count_y * ways - column, self.lanes_y) * width
                    words = load_shifted(code, n, address, self.lanes_y * width, valid)
                    pending += [(place + 4 * at, [word]) for at, word in enumerate(words)]
                else:
                    pending.append((place, load_pieces(code, n, address, 8 * width, self.lanes_y)[0]))
        for place, piece in pending:
            code.store(None, place, piece)
        code.barrier()

        run = 1 if self.shifted else math.gcd(ways, self.lanes_x, self.lanes_y)  # that is read at once

        def places(n: int, x: Value, y: Value) -> list[Value]:
            width, lanes = tensors[n].bits // 8, range(0, self.lanes_x, run)
            if ways == 1:
                return [self._place(width, x, y) + (lane * self.size_y * width + homes[n]) for lane in lanes]
            rows = {lane: (x + lane) // ways for lane in lanes}
            return [
                self._place(width, row, (y - row) * ways + x + lane) + homes[n] for lane, row in rows.items()
            ]

        outputs, strides = self.program.outputs, along_x.strides[0]
        for x, y in spread(self.size_x, self.lanes_x):
            # Sweeps share most of this, which the compiler sees only outside a branch.
            parts = zip(bases, along_x.offsets(left * ways + x), along_y.offsets(top + y), strict=True)
            offsets = [base + column + row for base, column, row in parts]
            staged = {
                n: [
                    each
                    for at in places(n, x, y)
                    for each in fields(load_pieces(code, None, at, bits, run), bits)
                ]
                for n, bits in ((n, tensors[n].bits) for n in homes)
            }
            with code.when((left * ways + x < count_x) & (top + y < count_y)):
                inputs = [
                    staged.get(n) or tensor.load(offsets[n], strides[n], self.lanes_x)
                    for n, tensor in enumerate(tensors[outputs:], outputs)
                ]
                for n, values in enumerate(_evaluate(code, self.program, inputs, self.lanes_x)):
                    tensors[n].store(offsets[n], strides[n], values)


KernelKey = Lines | Tiles | Teams
