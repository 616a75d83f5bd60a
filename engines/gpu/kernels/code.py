"""What a GPU back end supplies, and the indexing and memory access that kernels build from it."""

from __future__ import annotations

import enum
import functools
import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from ....memory.symbolic import computed
from ....primitives.scalar.expression import (
    Operand,
    Role,
    ScalarBuilder,
    Value,
    at_most,
    bits_of,
    constant,
    select,
)

THREADS = 256  # a block
VECTOR_BYTES = 16
SHARED_BYTES = 32 << 10  # that every device has for a block


class GpuCode(ScalarBuilder, Protocol):
    """One thread's view of a kernel. Memory is named by an operand's number, or by None if it is shared."""

    def thread(self) -> Value: ...

    def block(self) -> Value: ...

    def items(self, count: int) -> list[Value]:
        """The numbers of the items that this thread takes. Some may be past the last."""

    def position(self, operand: int) -> Value:
        """The i64 address at which the operand's box starts, or the bits of a scalar."""

    def parameter(self) -> Value:
        """The next i32 of the box's geometry."""

    def load(self, memory: int | None, address: Value, type: str, count: int) -> list[Value]:
        """One access of 1, 2 or 4 integers, aligned to its size."""

    def store(self, memory: int | None, address: Value, values: Sequence[Value]) -> None: ...

    def reserve_shared(self, nbytes: int) -> None: ...

    def barrier(self) -> None: ...

    def when(self, condition: Value) -> AbstractContextManager[None]: ...

    def loop(
        self, start: Value, stop: Value, step: int, *, rolled: bool = False
    ) -> AbstractContextManager[Value]:
        """The compiler may unroll the loop, unless it is to stay `rolled`."""

    def variable(self, initial: Value) -> Any:
        """A value that a loop may change, with `get()` and `set(value)`."""

    def exchange(self, value: Value, bit: int) -> Value:
        """The value of the thread in this warp whose number differs by `bit`."""


def consecutive_items(code: GpuCode, count: int) -> list[Value]:
    return [code.block() * (THREADS * count) + code.thread() + THREADS * n for n in range(count)]


class Access(enum.Enum):
    """How the elements that one thread takes from an operand lie."""

    SCALAR = enum.auto()
    CONSTANT = enum.auto()
    CONTIGUOUS = enum.auto()
    STRIDED = enum.auto()
    UNALIGNED = enum.auto()  # strided, and not even on a multiple of the element's size
    WINDOW = enum.auto()  # close together, so that they are picked from whole pieces
    STAGED = enum.auto()  # through shared memory


def _magic(divisor: int) -> tuple[int, int]:
    shift = (divisor - 1).bit_length()
    return ((1 << shift) - divisor << 32) // divisor + 1, shift


class Divisor(NamedTuple):
    """Divides numbers under 2**31 with a multiply and a shift (Granlund and Montgomery's method)."""

    value: Value
    magic: Value
    shift: Value

    @staticmethod
    def words(divisor: int) -> list[int]:
        return [divisor, *computed(_magic, divisor)]

    @staticmethod
    def read(code: GpuCode) -> Divisor:
        return Divisor(code.parameter(), code.parameter(), code.parameter())

    def split(self, number: Value) -> tuple[Value, Value]:
        quotient = number.builder.apply("mulhi", "i32", (number, self.magic)) + number >> self.shift
        return quotient, number - quotient * self.value


def stride_words(strides: Sequence[int], wide: bool) -> list[int]:
    return [stride // unit % 2**32 for stride in strides for unit in ((1, 2**32) if wide else (1,))]


def read_strides(code: GpuCode, count: int, wide: bool) -> list[Value]:
    if not wide:
        return [code.parameter() for _ in range(count)]
    return [code.parameter().resized("i64") | code.parameter().resized("i64") << 32 for _ in range(count)]


class Nest:
    """Loops that one flat index walks, innermost first. Unused ones at the outer end have extent 1."""

    def __init__(self, code: GpuCode, rank: int, operands: int, wide: bool) -> None:
        self._divisors = [Divisor.read(code) for _ in range(rank - 1)]
        self.strides = [read_strides(code, operands, wide) for _ in range(rank)]

    @staticmethod
    def words(loops: Sequence[tuple[int, Sequence[int]]], rank: int, operands: int, wide: bool) -> list[int]:
        padded = [*loops, *[(1, [0] * operands)] * (rank - len(loops))]
        divisors = [word for extent, _ in padded[:-1] for word in Divisor.words(extent)]
        return divisors + [word for _, strides in padded for word in stride_words(strides, wide)]

    def room(self, index: Value) -> Value:
        """How many points are left of the innermost loop, from this one on."""
        return self._divisors[0].value - self._divisors[0].split(index)[1]

    def offsets(self, index: Value) -> list[Value]:
        digits = []
        for divisor in self._divisors:
            index, digit = divisor.split(index)
            digits.append(digit)
        terms = [
            [digit.resized(stride.type) * stride for stride in strides]
            for digit, strides in zip([*digits, index], self.strides, strict=True)
        ]
        return [sum(column[1:], column[0]) for column in zip(*terms, strict=True)]


def even_part(count: int) -> int:
    """The largest power of two that divides it."""
    return count & -count


def piece_bytes(bits: int, count: int) -> int:
    """The size, and so the alignment, of each access to `count` consecutive elements."""
    return min(even_part(bits * count // 8), VECTOR_BYTES)


def load_pieces(
    code: GpuCode, memory: int | None, address: Value, bits: int, count: int
) -> list[list[Value]]:
    piece = piece_bytes(bits, count)
    word = min(piece, 8 if bits == 64 else 4)
    starts = range(0, bits * count // 8, piece)
    return [code.load(memory, address + start, f"i{8 * word}", piece // word) for start in starts]


def fields(pieces: Sequence[Sequence[Value]], bits: int) -> list[Value]:
    words, register = (word for piece in pieces for word in piece), f"i{max(bits, 8)}"
    parts = [(word >> at).resized(register) for word in words for at in range(0, bits_of(word.type), bits)]
    return [part & 0xF for part in parts] if bits == 4 else parts


def _word(fields: Sequence[Value], bits: int) -> Value:
    parts = [field.resized(f"i{bits * len(fields)}") << bits * n for n, field in enumerate(fields)]
    return sum(parts[1:], parts[0])


def words_of(values: Sequence[Value], bits: int, word: int = 4) -> list[Value]:
    each = 8 * word // bits
    return [_word(values[n : n + each], bits) for n in range(0, len(values), each)]


def pieces_of(values: Sequence[Value], bits: int) -> list[list[Value]]:
    piece = piece_bytes(bits, len(values))
    word = min(piece, 8 if bits == 64 else 4)
    words = words_of(values, bits, word)
    return [words[n : n + piece // word] for n in range(0, len(words), piece // word)]


def load_shifted(
    code: GpuCode, memory: int, address: Value, nbytes: int, valid: Value | None = None
) -> list[Value]:
    """The 32-bit words that start at any address, from the aligned ones that they straddle.

    No word is read that lies wholly past `nbytes`, or past `valid` bytes if that may be fewer.
    """
    skew, count = address.resized("i32") & 3, -(-nbytes // 4)
    last = skew + (nbytes - 1 if valid is None else valid - 1) & -4
    starts = [
        at_most(last, 4 * n) if valid is not None or n == count else last.like(4 * n)
        for n in range(count + 1)
    ]
    words = [
        code.load(memory, (address & -4) + at.resized("i64"), "i32", 1)[0].resized("i64") for at in starts
    ]
    shift = (skew << 3).resized("i64")
    return [((low | high << 32) >> shift).resized("i32") for low, high in itertools.pairwise(words)]


class Seam(NamedTuple):
    """Where an item passes into another row: after `room` lanes, it goes on as if it began at `offset`."""

    room: Value
    offset: Value


class GlobalTensor:
    """One operand in global memory. Offsets are in its address units, from the start of its box."""

    def __init__(
        self, code: GpuCode, number: int, operand: Operand, access: Access, steady: bool = False
    ) -> None:
        self.steady = steady  # it is a table in which all lanes look at one distance
        self.code, self.number, self.operand, self.access = code, number, operand, access
        self.bits, self.start = operand.dtype.bits, code.position(number)

    def address(self, offset: Value) -> Value:
        address = self.start + offset.resized("i64", signed=True)
        return address >> 1 if self.bits == 4 else address

    def half(self, offset: Value) -> Value:
        """Which half of its byte a packed element is in."""
        return self.start.resized("i8") + offset.resized("i8") & 1

    def load(self, offset: Value, stride: Value, count: int, seam: Seam | None = None) -> list[Any]:
        """What the program takes from each of `count` lanes."""
        if self.operand.role is Role.ELEMENT and seam is None:
            return self._elements(offset, stride, count)
        if self.operand.role is Role.ELEMENT and seam and self.access is Access.CONSTANT:
            before, after = self._element(offset), self._element(seam.offset)
            return [select(seam.room > n, before, after) for n in range(count)]
        starts = (select(seam.room > n, offset, seam.offset) if seam else offset for n in range(count))
        places = [(start + stride * n).resized("i64", signed=True) for n, start in enumerate(starts)]
        if self.operand.role is Role.ELEMENT:
            return list(map(self._element, places))
        if self.operand.role is Role.COUNTER:
            return [self.start + place for place in places]
        together: list[Value] = []

        def fetch(lane: int, distance: Value) -> Value:
            if not (self.steady and self.access is Access.CONTIGUOUS):
                return self._element(places[lane] + distance)
            if not together:
                together.extend(self._elements(places[0] + distance, stride, count))
            return together[lane]

        return [functools.partial(fetch, lane) for lane in range(count)]

    def _elements(self, offset: Value, stride: Value, count: int) -> list[Value]:
        if self.access is Access.SCALAR:
            return [self.start.resized(self.operand.register)] * count
        if self.access is Access.CONSTANT:
            return [self._element(offset)] * count
        if self.access in (Access.STRIDED, Access.UNALIGNED):
            return [self._element(offset + stride * n) for n in range(count)]
        pieces = load_pieces(self.code, self.number, self.address(offset), self.bits, count)
        return fields(pieces, self.bits)

    def _element(self, offset: Value) -> Value:
        address = self.address(offset)
        if self.access is Access.UNALIGNED:
            return _word(
                [self.code.load(self.number, address + n, "i8", 1)[0] for n in range(self.bits // 8)], 8
            )
        (value,) = self.code.load(self.number, address, self.operand.register, 1)
        return value >> (self.half(offset) << 2) & 0xF if self.bits == 4 else value

    def store(self, offset: Value, stride: Value, values: Sequence[Value]) -> None:
        if self.access in (Access.STRIDED, Access.UNALIGNED):
            for n, value in enumerate(values):
                self._store_element(offset + stride * n, value)
        else:
            self.store_pieces(offset, values)

    def store_pieces(self, offset: Value, values: Sequence[Value]) -> None:
        piece, address = piece_bytes(self.bits, len(values)), self.address(offset)
        for n, words in enumerate(pieces_of(values, self.bits)):
            self.code.store(self.number, address + n * piece, words)

    def _store_element(self, offset: Value, value: Value) -> None:
        address = self.address(offset)
        if self.bits == 4:
            (old,), shift = self.code.load(self.number, address, "i8", 1), self.half(offset) << 2
            value = old & constant(self.code, "i8", 0xF0) >> shift | value << shift
        for n, part in enumerate(fields([[value]], 8) if self.access is Access.UNALIGNED else [value]):
            self.code.store(self.number, address + n, [part])
