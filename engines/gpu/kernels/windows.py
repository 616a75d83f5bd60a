"""Elements that lie close together, which a thread moves in whole aligned pieces and sorts in registers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ....primitives.scalar.expression import Value
from .code import THREADS, VECTOR_BYTES, GlobalTensor, even_part, fields, load_pieces, load_shifted, pieces_of

Strand = tuple[int, int]  # an operand, and one of its ways


class Window(NamedTuple):
    """Strands of one tensor. Lane n of each lies its distance plus n steps from the first one's lane 0.

    The three channels of BGR pixels, read as RGB, are at distances of 0, -1 and -2, with a step of 3. A piece
    may hold bytes that belong to no strand, even past the tensor's ends. Being aligned, it is on their page.
    """

    strands: tuple[Strand, ...]
    distances: tuple[int, ...]  # in elements, as is the step
    step: int
    piece: int  # in bytes
    skew: int | None  # of that lane 0 within its piece, in address units. None if items differ

    def _places(self, lanes: int) -> list[int]:
        return [distance + lane * self.step for lane in range(lanes) for distance in self.distances]

    def load(self, tensor: GlobalTensor, offset: Value, lanes: int) -> list[Value]:
        """Lane 0 of each strand, then lane 1 of each, and so on."""
        code, number, bits, width = tensor.code, tensor.number, tensor.bits, tensor.operand.dtype.width
        places = self._places(lanes)
        if self.skew is None:
            low, high = min(places), max(places)
            words = load_shifted(code, number, tensor.address(offset) + low * width, (high + 1 - low) * width)
            elements = fields([words], bits)
            return [elements[place - low] for place in places]
        each, start = 8 * self.piece // bits, tensor.address(offset - self.skew)

        @functools.cache
        def piece(index: int) -> list[Value]:
            return fields(load_pieces(code, number, start + index * self.piece, bits, each), bits)

        return [piece(at // each)[at % each] for at in (place + self.skew // width for place in places)]

    def sorted(self, results: Mapping[Strand, Sequence[Value]], lanes: int) -> list[Value]:
        """What to store. The strands fill it, and the first lies lowest."""
        values = [results[strand][lane] for lane in range(lanes) for strand in self.strands]
        placed = dict(zip(self._places(lanes), values, strict=True))
        return [placed[place] for place in range(len(values))]


class Relay:
    """Passes a block's items through shared memory, so that neighbouring threads store adjacent vectors.

    A thread that stored its own `count` vectors would write half a sector at a time, at half the speed.
    """

    def __init__(self, tensor: GlobalTensor, count: int, unroll: int) -> None:
        self._code, self._tensor, self._count = tensor.code, tensor, count
        self._code.reserve_shared(unroll * THREADS * count * VECTOR_BYTES)

    def _place(self, sweep: int, vector: Value) -> Value:
        """Swapped about within eights, so that the threads which are served together use all the banks."""
        swapped = vector ^ vector >> 3 & even_part(self._count) - 1
        return (swapped + sweep * THREADS * self._count) * VECTOR_BYTES

    def put(self, sweep: int, values: Sequence[Value]) -> None:
        for n, words in enumerate(pieces_of(values, self._tensor.bits)):
            self._code.store(None, self._place(sweep, self._code.thread() * self._count + n), words)

    def flush(self, indices: Sequence[Value], items: Value, offset_of: Callable[[Value], Value]) -> None:
        """`indices` are this thread's items, which in each sweep follow those of the thread before."""
        code, tensor, thread = self._code, self._tensor, self._code.thread()
        code.barrier()
        for (sweep, own), turn in itertools.product(enumerate(indices), range(self._count)):
            vector = thread + turn * THREADS
            owner = vector // self._count
            (words,) = load_pieces(code, None, self._place(sweep, vector), tensor.bits, 128 // tensor.bits)
            index, within = own - thread + owner, (vector - owner * self._count) * VECTOR_BYTES
            address = tensor.address(offset_of(index)) + within.resized("i64")
            with code.when(index < items):
                code.store(tensor.number, address, words)
