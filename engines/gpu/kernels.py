"""The GPU kernels that fold nothing. Each is a key that writes its own code, and the geometry it reads."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple

from ...primitives.planning.boxes import Loop
from ...primitives.scalar.expression import Program, Role, Value, at_most
from .code import (
    THREADS,
    Access,
    Divisor,
    GpuCode,
    Nest,
    Tensor,
    load_pieces,
    piece_bytes,
    read_strides,
    stride_words,
)
from .teams import Teams

_WOVEN = (Access.WOVEN, Access.WOVEN_BACKWARDS)


def _tensors(code: GpuCode, program: Program, access: Sequence[Access]) -> list[Tensor]:
    constant = [how in (Access.SCALAR, Access.CONSTANT) for how in access]
    return [
        Tensor(code, n, operand, access[n], operand.role is Role.TABLE and program.is_steady(n, constant))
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
    """

    program: Program
    access: tuple[Access, ...]
    lanes: int
    ways: int
    unroll: int
    rank: int
    wide: bool  # offsets take 64 bits
    threads: int = THREADS

    @property
    def passes(self) -> int:
        """Half bytes that are stored singly take two launches, so that no two threads write one byte."""
        outputs = zip(self.program.operands[: self.program.outputs], self.access, strict=False)
        return 1 + any(operand.dtype.is_packed and how is Access.STRIDED for operand, how in outputs)

    def geometry(self, along: Loop, across: Loop, others: Sequence[Loop]) -> tuple[int, list[int]]:
        """The number of blocks, and the words that `emit` reads. The first word is the pass."""
        steps = Loop(along.extent // self.lanes, tuple(stride * self.lanes for stride in along.strides))
        items = steps.extent * math.prod(loop.extent for loop in others)
        words = [0, items, *stride_words([*along.strides, *across.strides], self.wide)]
        words += Nest.words([steps, *others], self.rank, len(self.access), self.wide)
        return -(-items // (THREADS * self.unroll)), words

    def emit(self, code: GpuCode) -> None:
        count, outputs = len(self.access), self.program.outputs
        turn, items = code.parameter(), code.parameter()
        along, across = read_strides(code, count, self.wide), read_strides(code, count, self.wide)
        nest, tensors = Nest(code, self.rank, count, self.wide), _tensors(code, self.program, self.access)
        loaded = []
        for index in code.items(self.unroll):
            # A thread past the end reads the last item again: with no branch, all loads fly at once.
            places = list(zip(tensors, nest.offsets(at_most(index, items - 1)), along, across, strict=True))
            loaded.append((index, places[:outputs], [self._load(*place) for place in places[outputs:]]))
        for index, targets, inputs in loaded:
            results = _evaluate(code, self.program, inputs, self.lanes * self.ways)
            with code.when(index < items):
                for place, values in zip(targets, results, strict=True):
                    tensor, offset, *_ = place
                    # Whole elements wait for the second pass, as they may overwrite an input.
                    due = tensor.half(offset).resized("i32") if tensor.bits == 4 else 1
                    with code.when(turn.eq(due)) if self.passes == 2 else contextlib.nullcontext():
                        self._store(*place, values)

    def _weave(self, tensor: Tensor) -> list[int]:
        """Where each (way, lane) lies in a woven item."""
        ways = range(self.ways)[:: -1 if tensor.access is Access.WOVEN_BACKWARDS else 1]
        return [lane * self.ways + way for way in ways for lane in range(self.lanes)]

    def _load(self, tensor: Tensor, offset: Value, along: Value, across: Value) -> list[Value]:
        if tensor.access not in _WOVEN:
            return [
                x for way in range(self.ways) for x in tensor.load(offset + across * way, along, self.lanes)
            ]
        lowest = offset if tensor.access is Access.WOVEN else offset + across * (self.ways - 1)
        woven = tensor.load(lowest, along, self.lanes * self.ways)
        return [woven[place] for place in self._weave(tensor)]

    def _store(self, tensor: Tensor, offset: Value, along: Value, across: Value, values: list[Value]) -> None:
        if tensor.access is Access.WOVEN:
            placed = dict(zip(self._weave(tensor), values, strict=True))
            tensor.store(offset, along, [placed[place] for place in range(len(values))])
            return
        for way in range(self.ways):
            tensor.store(offset + across * way, along, values[way * self.lanes : (way + 1) * self.lanes])


class Tiles(NamedTuple):
    """Each block transposes a tile through shared memory.

    The destination is contiguous along x, and the staged operands along y. Either may be several loops.
    """

    program: Program
    access: tuple[Access, ...]
    size_x: int
    size_y: int
    lanes_x: int
    lanes_y: int
    ranks: tuple[int, int, int]  # of x, of y, and of the loops outside them
    wide: bool
    threads: int = THREADS

    @property
    def passes(self) -> int:
        return 1

    def geometry(
        self, xs: Sequence[Loop], ys: Sequence[Loop], others: Sequence[Loop]
    ) -> tuple[int, list[int]]:
        count_x, count_y, outer = (math.prod(loop.extent for loop in loops) for loops in (xs, ys, others))
        tiles_x, tiles_y = -(-count_x // self.size_x), -(-count_y // self.size_y)
        words = [0, count_x, count_y, *Divisor.words(tiles_x), *Divisor.words(tiles_y)]
        for loops, rank in zip((xs, ys, others), self.ranks, strict=True):
            words += Nest.words(loops, rank, len(self.access), self.wide)
        return tiles_x * tiles_y * outer, words

    def _place(self, width: int, x: Value | int, y: Value | int) -> Value:
        """An element's byte offset in its shared tile.

        Neighbouring threads read rows that are `lanes_x` apart. Skewing each such group of rows by one
        store's size spreads them over the banks.
        """
        skew = max(piece_bytes(8 * width, self.lanes_y), 4)
        return (x * self.size_y + y) * width + (x >> self.lanes_x.bit_length() - 1) * skew  # type: ignore[return-value]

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
            """This thread's (column, row) in each sweep over the tile, whose rows are `size` long."""
            indices = (
                code.thread() * lanes + n for n in range(0, self.size_x * self.size_y, THREADS * lanes)
            )
            return [(index & size - 1, index >> size.bit_length() - 1) for index in indices]

        pending = []
        for y, x in spread(self.size_y, self.lanes_y):
            rows = along_x.offsets(at_most(left + x, count_x - 1))
            column = at_most(top + y, count_y - self.lanes_y)
            for n, home in homes.items():
                width = tensors[n].bits // 8
                address = tensors[n].address(bases[n] + rows[n] + column.resized(rows[n].type) * width)
                (piece,) = load_pieces(code, n, address, 8 * width, self.lanes_y)
                pending.append((self._place(width, x, y) + home, piece))
        for place, piece in pending:
            code.store(None, place, piece)
        code.barrier()

        outputs, strides = self.program.outputs, along_x.strides[0]
        for x, y in spread(self.size_x, self.lanes_x):
            with code.when((left + x < count_x) & (top + y < count_y)):
                parts = zip(bases, along_x.offsets(left + x), along_y.offsets(top + y), strict=True)
                offsets = [base + column + row for base, column, row in parts]
                inputs = []
                for n, tensor in enumerate(tensors[outputs:], outputs):
                    if n not in homes:
                        inputs.append(tensor.load(offsets[n], strides[n], self.lanes_x))
                        continue
                    width, register = tensor.bits // 8, tensor.operand.register
                    start, pitch = self._place(width, x, y) + homes[n], self.size_y * width
                    inputs.append(
                        [
                            code.load(None, start + lane * pitch, register, 1)[0]
                            for lane in range(self.lanes_x)
                        ]
                    )
                for n, values in enumerate(_evaluate(code, self.program, inputs, self.lanes_x)):
                    tensors[n].store(offsets[n], strides[n], values)


KernelKey = Lines | Tiles | Teams
