"""Whole vectors of a row that may start at any element, as the rows of a dense matrix of odd width do.

Which thread holds an element follows from its index in the row, as that fixes the order of merging. So each
of a thread's vectors straddles two aligned ones in memory. With 4 lanes, in a row that starts at the last
element of an aligned vector:

    aligned in memory    . . . 0 | 1 2 3 4 | 5 6 7 8 | 9 . . .
    held by threads           [0   1 2 3] [4   5 6 7] [8   9]

A thread loads both, and shifts its own out of them. It stores the first of the two, having taken the earlier
lanes of that from its neighbour. Elements 0 and 9 are in no whole aligned vector, and are stored singly.
"""

from __future__ import annotations

from collections.abc import Sequence

from ....primitives.scalar.expression import Value, at_most, select
from .code import GpuCode
from .tensors import Chunk, GlobalTensor, pack_chunks, shift_words


class ShiftedStores:
    """Shifted stores write the consecutive vectors that some threads hold of one operand, a slot at a time.

    The `threads` are neighbours in a warp, of which this is number `thread`. Together they hold the elements
    of a row from the index `start` up to `stop`.
    """

    def __init__(
        self, code: GpuCode, tensor: GlobalTensor, thread: Value, threads: int, start: Value, stop: Value
    ) -> None:
        self._code, self._tensor = code, tensor
        self._thread, self._threads = thread, threads
        self._start, self._stop = start, stop
        self._last_slot: Chunk | None = None

    def _vector_before(self, words: Chunk) -> Chunk:
        """Return the vector before this thread's. That of the first thread is the last of the last slot."""
        last_slot, self._last_slot = self._last_slot or words, words
        if self._threads == 1:
            return last_slot
        is_last = self._thread.eq(self._threads - 1)
        to_neighbour = self._thread ^ ((self._thread - 1) & (self._threads - 1))
        sent = [select(is_last, earlier, word) for earlier, word in zip(last_slot, words, strict=True)]
        return [self._code.exchange(word, to_neighbour) for word in sent]

    def store(self, index: Value, offset: Value, values: Sequence[Value]) -> None:
        """Store this thread's vector of the next slot. Its first lane has this index and this offset."""
        code, tensor, lanes = self._code, self._tensor, len(values)
        width, address = tensor.bits // 8, tensor.address(offset)
        (words,) = pack_chunks(values, tensor.bits)
        # So many of the lanes complete the aligned vector that this thread stores.
        early_bytes = (0 - address.resized("i32")) & (lanes * width - 1)
        early_lanes = early_bytes // width
        boundary = index + early_lanes
        aligned = shift_words([*self._vector_before(words), *words], early_bytes, width)
        is_whole = (boundary - lanes >= self._start) & (boundary <= self._stop) & (index < self._stop)
        with code.when(is_whole):
            code.store(tensor.number, address + (early_bytes - lanes * width).resized("i64", True), aligned)

        next_is_whole = (boundary + lanes <= self._stop) & (index + lanes < self._stop)
        first_single = select(is_whole, early_lanes, 0)
        singles_end = at_most(select(next_is_whole, early_lanes, lanes), self._stop - index)
        with code.when(first_single < singles_end):
            for lane, value in enumerate(values):
                with code.when((first_single <= lane) & (singles_end > lane)):
                    code.store(tensor.number, address + lane * width, [value])
