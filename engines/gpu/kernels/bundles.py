"""Bundles, through which a thread moves elements that lie close together but are not simply consecutive.

A bundle is aligned memory that a thread loads or stores in whole chunks, and rearranges in registers. It
serves the channels of pixels, small strides, and lines that start out of alignment. `vectors` defines the
terms item, line and way.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ....primitives.scalar.expression import Value
from .code import SHARED_MEMORY, THREADS, VECTOR_BYTES
from .indexing import power_of_two_factor
from .tensors import GlobalTensor, load_chunks, load_shifted_words, pack_chunks, unpack_elements

OperandWay = tuple[int, int]  # the number of an operand, and one of its ways


class Bundle(NamedTuple):
    """A bundle holds an item's lanes of some operand ways that lie in one tensor, which are its members.

    Lane n of a member lies `distance + n * stride` elements after the origin, which is lane 0 of the first
    member. The three channels of BGR pixels, read as RGB, have the distances 0, -1 and -2 and the stride 3:

    >>> bgr = Bundle(((1, 0), (1, 1), (1, 2)), (0, -1, -2), 3, chunk_size=16, misalignment=2)
    >>> bgr.element_offsets(lanes=2)
    [0, -1, -2, 3, 2, 1]

    A chunk may hold bytes that belong to no member, even past the ends of the tensor. Loading it is safe:
    it is aligned, and so lies on the same page as the elements in it.
    """

    members: tuple[OperandWay, ...]
    distances: tuple[int, ...]  # of each member, in elements
    stride: int  # in elements
    chunk_size: int  # in bytes
    misalignment: int | None  # of the origin within its chunk, in address units; None if it differs by item

    @property
    def operand(self) -> int:
        """The number of the operand through which the bundle's memory is addressed."""
        return self.members[0][0]

    def element_offsets(self, lanes: int) -> list[int]:
        """Return the offsets from the origin of lane 0 of each member, then of lane 1 of each, and so on."""
        return [distance + lane * self.stride for lane in range(lanes) for distance in self.distances]

    def load(self, tensor: GlobalTensor, origin: Value, lanes: int) -> list[Value]:
        """Load the bundle's elements, and return them in the order of `element_offsets`."""
        code, bits, width = tensor.code, tensor.bits, tensor.operand.dtype.width
        offsets = self.element_offsets(lanes)
        if self.misalignment is None:
            low, high = min(offsets), max(offsets)
            address = tensor.address(origin) + low * width
            words = load_shifted_words(code, tensor.number, address, (high + 1 - low) * width)
            elements = unpack_elements([words], bits)
            return [elements[offset - low] for offset in offsets]
        per_chunk = 8 * self.chunk_size // bits
        origin_chunk = tensor.address(origin - self.misalignment)

        @functools.cache  # a chunk is loaded once, and only if some member has an element in it
        def elements_of_chunk(index: int) -> list[Value]:
            address = origin_chunk + index * self.chunk_size
            return unpack_elements(load_chunks(code, tensor.number, address, bits, per_chunk), bits)

        elements = []
        for offset in offsets:
            index, within = divmod(offset + self.misalignment // width, per_chunk)
            elements.append(elements_of_chunk(index)[within])
        return elements

    def in_memory_order(self, results: Mapping[OperandWay, Sequence[Value]], lanes: int) -> list[Value]:
        """Return the values to store in an output's bundle, which has no gaps and starts at its origin."""
        values = [results[member][lane] for lane in range(lanes) for member in self.members]
        by_offset = dict(zip(self.element_offsets(lanes), values, strict=True))
        return [by_offset[offset] for offset in range(len(values))]


class CoalescingBuffer:
    """A coalescing buffer passes a block's results through shared memory on their way to the destination.

    It serves items whose results are several consecutive vectors. If each thread stored its own, then one
    store of a warp would write half of each 32-byte sector that it touched, at half the speed. With three
    vectors in an item, thread t puts vectors 3t to 3t + 2 in the buffer, and stores t, t + 256 and t + 512.

    A *sweep* is one item from each thread of the block. The buffer holds `sweeps` of them.
    """

    def __init__(self, tensor: GlobalTensor, vectors_per_item: int, sweeps: int) -> None:
        self._code = tensor.code
        self._tensor = tensor
        self._vectors_per_item = vectors_per_item
        self._code.reserve_shared(sweeps * THREADS * vectors_per_item * VECTOR_BYTES)

    def _shared_address(self, sweep: int, vector: Value) -> Value:
        """Return where a vector of a sweep is kept.

        Vectors are swizzled within each run of eight, so that the threads which shared memory serves
        together use all its banks.
        """
        swizzled = vector ^ ((vector >> 3) & (power_of_two_factor(self._vectors_per_item) - 1))
        return (swizzled + sweep * THREADS * self._vectors_per_item) * VECTOR_BYTES

    def put(self, sweep: int, values: Sequence[Value]) -> None:
        """Write the results of this thread's item, which are in memory order, to the buffer."""
        for n, chunk in enumerate(pack_chunks(values, self._tensor.bits)):
            vector = self._code.thread() * self._vectors_per_item + n
            self._code.store(SHARED_MEMORY, self._shared_address(sweep, vector), chunk)

    def flush(self, indices: Sequence[Value], item_count: Value, offset_of: Callable[[Value], Value]) -> None:
        """Copy the buffer to the destination, in which `offset_of` gives the offset of an item by its index.

        `indices` has this thread's item in each sweep. Consecutive threads must have consecutive items.
        """
        code, tensor, per_item = self._code, self._tensor, self._vectors_per_item
        lanes = 8 * VECTOR_BYTES // tensor.bits
        thread = code.thread()
        code.barrier()
        for (sweep, own_index), n in itertools.product(enumerate(indices), range(per_item)):
            vector = thread + n * THREADS
            producer = vector // per_item  # the thread that put this vector
            (chunk,) = load_chunks(
                code, SHARED_MEMORY, self._shared_address(sweep, vector), tensor.bits, lanes
            )
            index = own_index - thread + producer
            within_item = (vector - producer * per_item) * VECTOR_BYTES
            address = tensor.address(offset_of(index)) + within_item.resized("i64")
            with code.when(index < item_count):
                code.store(tensor.number, address, chunk)
