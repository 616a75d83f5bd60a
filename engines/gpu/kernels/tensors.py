"""Loads and stores of an operand's elements.

Consecutive elements are moved in *chunks*. A chunk is what one instruction moves: up to 16 bytes, aligned to
its own size, which arrive in registers as 1, 2 or 4 integer *words*. Twelve f16 elements, for instance, are
three chunks of 8 bytes, each of two 32-bit words that hold two elements.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ....primitives.scalar.expression import Value, at_most, bits_of, constant, select
from ....primitives.scalar.program import Operand, Program, Role, TapOffset
from .code import VECTOR_BYTES, Access, GpuCode
from .indexing import ceil_div, power_of_two_factor

WORD_BYTES = 4  # a word has more only for 64-bit elements, and fewer only in a chunk that is shorter
Chunk = list[Value]
# What a program takes from an input in one lane: a Value, or for a table the function that fetches from it.
LaneInput = Any


def chunk_bytes(bits: int, count: int) -> int:
    """Return the size, and so the alignment, of the chunks of `count` consecutive elements of `bits` each.

    >>> chunk_bytes(16, 12), chunk_bytes(32, 8)
    (8, 16)
    """
    return min(power_of_two_factor(bits * count // 8), VECTOR_BYTES)


def _word_bytes(bits: int, chunk_size: int) -> int:
    return min(chunk_size, 8 if bits == 64 else WORD_BYTES)


def load_chunks(code: GpuCode, memory: int | None, address: Value, bits: int, count: int) -> list[Chunk]:
    """Load `count` consecutive elements from an address that is aligned to `chunk_bytes(bits, count)`."""
    chunk_size = chunk_bytes(bits, count)
    word_size = _word_bytes(bits, chunk_size)
    starts = range(0, bits * count // 8, chunk_size)
    return [
        code.load(memory, address + start, f"i{8 * word_size}", chunk_size // word_size) for start in starts
    ]


def unpack_elements(chunks: Sequence[Sequence[Value]], bits: int) -> list[Value]:
    """Return the elements of some chunks in memory order, each in a register of its own."""
    register = f"i{max(bits, 8)}"
    elements = []
    for word in itertools.chain.from_iterable(chunks):
        elements += [(word >> shift).resized(register) for shift in range(0, bits_of(word.type), bits)]
    return [element & 0xF for element in elements] if bits == 4 else elements


def _pack_word(elements: Sequence[Value], bits: int) -> Value:
    """Return one integer that holds all the elements, with the first in its lowest bits."""
    if bits == 16 and len(elements) == 2:
        return elements[0].builder.apply("pair", "i32", elements)
    word_type = f"i{bits * len(elements)}"
    shifted = [element.resized(word_type) << (bits * n) for n, element in enumerate(elements)]
    return sum(shifted[1:], shifted[0])


def pack_words(elements: Sequence[Value], bits: int, word_size: int = WORD_BYTES) -> list[Value]:
    per_word = 8 * word_size // bits
    return [_pack_word(elements[n : n + per_word], bits) for n in range(0, len(elements), per_word)]


def pack_chunks(elements: Sequence[Value], bits: int) -> list[Chunk]:
    """Return the chunks in which consecutive elements are stored. `unpack_elements` is the inverse."""
    chunk_size = chunk_bytes(bits, len(elements))
    word_size = _word_bytes(bits, chunk_size)
    words = pack_words(elements, bits, word_size)
    per_chunk = chunk_size // word_size
    return [words[n : n + per_chunk] for n in range(0, len(words), per_chunk)]


def load_shifted_words(
    code: GpuCode, memory: int, address: Value, nbytes: int, valid_bytes: Value | None = None
) -> list[Value]:
    """Load `nbytes` from any address as 32-bit words, each shifted out of the two aligned ones it straddles.

    Eight bytes at address 5 come from the words at 4, 8 and 12, shifted right by one byte. No word is read
    that lies wholly past `nbytes`, or past `valid_bytes` if that is given: the last one is read again.
    """
    misalignment = address.resized("i32") & (WORD_BYTES - 1)
    count = ceil_div(nbytes, WORD_BYTES)
    last_byte = nbytes - 1 if valid_bytes is None else valid_bytes - 1
    last_word = (misalignment + last_byte) & -WORD_BYTES
    starts = []
    for n in range(count + 1):
        may_be_past_end = valid_bytes is not None or n == count
        start = WORD_BYTES * n
        starts.append(at_most(last_word, start) if may_be_past_end else last_word.like(start))
    first_word = address & -WORD_BYTES
    aligned_words = [code.load(memory, first_word + start.resized("i64"), "i32", 1)[0] for start in starts]
    return _shift_within_words(aligned_words, misalignment)


def _shift_within_words(words: Sequence[Value], nbytes: Value) -> list[Value]:
    """Return the 32-bit words that start 0 to 3 bytes into these, which are one more."""
    shift = (nbytes << 3).resized("i64")
    pairs = itertools.pairwise(word.resized("i64") for word in words)
    return [((low | (high << 32)) >> shift).resized("i32") for low, high in pairs]


def shift_words(words: Sequence[Value], nbytes: Value, width: int) -> Chunk:
    """Return the chunk that starts `nbytes` into the words of two chunks. That is a multiple of `width`."""
    count, word_size = len(words) // 2, bits_of(words[0].type) // 8
    for step in range(count // 2, 0, -1):  # A chunk has at most 4 words, so each step is a power of two.
        stays = (nbytes & (step * word_size)).eq(0)
        words = [select(stays, word, later) for word, later in zip(words, words[step:], strict=False)]
    if width < word_size:
        words = _shift_within_words(words[: count + 1], nbytes & (word_size - 1))
    return list(words[:count])


class LineBreak(NamedTuple):
    """A line break is where the lanes of an item pass from one line to the next; see `vectors`."""

    lanes_before: Value  # how many lanes are left in the first line, which may be all of them or more
    offset: Value  # the later lanes lie as if lane 0 were at this offset


class GlobalTensor:
    """A global tensor is one operand of a kernel, which it loads or stores as its `access` says.

    Offsets and strides are in the operand's address units, and offsets count from the start of its box.
    """

    def __init__(
        self, code: GpuCode, number: int, operand: Operand, access: Access, uniform_fetch: bool = False
    ) -> None:
        self.code = code
        self.number = number  # among the program's operands
        self.operand = operand
        self.access = access
        self.bits = operand.dtype.bits
        self._uniform_fetch = uniform_fetch  # it is a table from which all lanes fetch at one distance
        self._position = code.position(number)

    def address(self, offset: Value) -> Value:
        """Return the address of the byte at an offset."""
        address = self._position + offset.resized("i64", signed=True)
        return address >> 1 if self.bits == 4 else address

    def half_of_byte(self, offset: Value) -> Value:
        """Return 0 if the packed element at an offset is in the low half of its byte, and else 1."""
        return (self._position.resized("i8") + offset.resized("i8")) & 1

    def load(
        self, offset: Value, stride: Value, lanes: int, line_break: LineBreak | None = None
    ) -> list[LaneInput]:
        """Return the program's input in each lane. Lane n lies n strides after `offset`."""
        role = self.operand.role
        if role is Role.ELEMENT:
            if line_break is None:
                return self._load_elements(offset, stride, lanes)
            if self.access is Access.CONSTANT:
                before, after = self._load_element(offset), self._load_element(line_break.offset)
                return [select(line_break.lanes_before > lane, before, after) for lane in range(lanes)]
        if role is Role.COUNTER and self.access is Access.CONTIGUOUS:
            return self._grouped_counter(offset, lanes)
        lane_offsets = []
        for lane in range(lanes):
            start = offset
            if line_break is not None:
                start = select(line_break.lanes_before > lane, offset, line_break.offset)
            lane_offsets.append((start + stride * lane).resized("i64", signed=True))
        if role is Role.ELEMENT:
            return [self._load_element(lane_offset) for lane_offset in lane_offsets]
        if role is Role.COUNTER:
            return [self._position + lane_offset for lane_offset in lane_offsets]
        return self._table_fetchers(lane_offsets, stride)

    def _grouped_counter(self, offset: Value, lanes: int) -> list[Value]:
        """Return the lanes of a counter in a form that shows the compiler which of them are in one group."""
        group = min(self.operand.group, lanes)
        first = (self._position + offset.resized("i64", signed=True)) & -group
        return [(first + start) | lane for start in range(0, lanes, group) for lane in range(group)]

    def _table_fetchers(self, lane_offsets: Sequence[Value], stride: Value) -> list[LaneInput]:
        """Return for each lane a function that loads the element at a given distance from the lane's offset.

        Where each distance is the same in all lanes, the first lane's calls load vectors that serve them all.
        """
        vectors: list[list[Value]] = []
        call_counts = [0] * len(lane_offsets)

        def fetch(lane: int, distance: Value, tap: TapOffset | None = None) -> Value:
            if tap:
                distance += tap.offset
            if not (self._uniform_fetch and self.access is Access.CONTIGUOUS):
                return self._load_element(lane_offsets[lane] + distance)
            if call_counts[lane] == len(vectors):
                vectors.append(self._load_elements(lane_offsets[0] + distance, stride, len(lane_offsets)))
            call_counts[lane] += 1
            return vectors[call_counts[lane] - 1][lane]

        return [functools.partial(fetch, lane) for lane in range(len(lane_offsets))]

    def _load_elements(self, offset: Value, stride: Value, lanes: int) -> list[Value]:
        if self.access is Access.SCALAR:
            return [self._position.resized(self.operand.register)] * lanes
        if self.access is Access.CONSTANT:
            return [self._load_element(offset)] * lanes
        if self.access in (Access.STRIDED, Access.UNALIGNED):
            return [self._load_element(offset + stride * lane) for lane in range(lanes)]
        return unpack_elements(self.load_vector(offset, lanes), self.bits)

    def load_vector(self, offset: Value, lanes: int, last_lane: Value | None = None) -> list[Chunk]:
        """Load consecutive elements. Those past `last_lane` are junk, and no further chunk is read."""
        address, width = self.address(offset), self.bits // 8
        if last_lane is None and self.access is not Access.SHIFTED:
            return load_chunks(self.code, self.number, address, self.bits, lanes)
        size = chunk_bytes(self.bits, lanes)

        def chunk_with(lane: int) -> Chunk:
            last = at_most(last_lane, lane).resized("i64") if last_lane is not None and lane else lane
            return load_chunks(
                self.code, self.number, (address + last * width) & -size, self.bits, size // width
            )[0]

        if self.access is Access.SHIFTED:
            words = chunk_with(0) + chunk_with(lanes - 1)
            return [shift_words(words, address.resized("i32") & (size - 1), width)]
        return list(map(chunk_with, range(0, lanes, size // width)))

    def _load_element(self, offset: Value) -> Value:
        address = self.address(offset)
        if self.access is Access.UNALIGNED:
            octets = [self.code.load(self.number, address + n, "i8", 1)[0] for n in range(self.bits // 8)]
            return _pack_word(octets, 8)
        (value,) = self.code.load(self.number, address, self.operand.register, 1)
        if self.bits == 4:
            return (value >> (self.half_of_byte(offset) << 2)) & 0xF
        return value

    def store(self, offset: Value, stride: Value, values: Sequence[Value]) -> None:
        """Store a value for each lane. Lane n lies n strides after `offset`."""
        if self.access in (Access.STRIDED, Access.UNALIGNED):
            for lane, value in enumerate(values):
                self._store_element(offset + stride * lane, value)
        else:
            self.store_consecutive(offset, values)

    def store_consecutive(self, offset: Value, values: Sequence[Value]) -> None:
        """Store consecutive elements in whole chunks, at an offset that is aligned for those."""
        chunk_size = chunk_bytes(self.bits, len(values))
        address = self.address(offset)
        for n, chunk in enumerate(pack_chunks(values, self.bits)):
            self.code.store(self.number, address + n * chunk_size, chunk)

    def _store_element(self, offset: Value, value: Value) -> None:
        address = self.address(offset)
        if self.bits == 4:  # keep the other half of the byte
            (old_byte,) = self.code.load(self.number, address, "i8", 1)
            shift = self.half_of_byte(offset) << 2
            other_half = old_byte & (constant(self.code, "i8", 0xF0) >> shift)
            value = other_half | (value << shift)
        stored = unpack_elements([[value]], 8) if self.access is Access.UNALIGNED else [value]
        for n, word in enumerate(stored):
            self.code.store(self.number, address + n, [word])


def operand_tensors(code: GpuCode, program: Program, access: Sequence[Access]) -> list[GlobalTensor]:
    """Return a tensor for each operand of a program."""
    same_in_all_lanes = [how in (Access.SCALAR, Access.CONSTANT) for how in access]
    tensors = []
    for n, operand in enumerate(program.operands):
        may_share = operand.role is Role.TABLE and not program.has("loop")  # Each lane has its own loop.
        uniform_fetch = may_share and program.has_invariant_fetches(n, same_in_all_lanes)
        tensors.append(GlobalTensor(code, n, operand, access[n], uniform_fetch))
    return tensors


def evaluate_lanes(
    code: GpuCode, program: Program, inputs: Sequence[Sequence[LaneInput]], lanes: int
) -> list[list[Value]]:
    """Evaluate a program once for each lane. Given the lanes of each input, return those of each output."""
    outputs_by_lane = []
    for lane in range(lanes):
        outputs_by_lane.append(program.evaluate(code, [values[lane] for values in inputs]))
    return [list(values) for values in zip(*outputs_by_lane, strict=True)]
