"""Rearranges elements among registers.

Every target has quick shuffles within 16 bytes, so narrow elements are sorted there, and whole lanes of 16
bytes are moved apart from that.
"""

from __future__ import annotations

from collections.abc import Sequence

from ....primitives.scalar.expression import Value, bits_of
from .code import CpuCode, lanes_of


def turned(code: CpuCode, rows: Sequence[Value]) -> list[Value]:
    """The transpose of rows of up to 16 bytes.

    Rows n, n + size, n + 2 * size... share a register. Then log2(size) rounds of zipping register n with
    register n + size / 2 transpose each square of `size` lanes, and the squares lie side by side.
    """
    size = lanes_of(rows[0])
    return _zipped(code, [code.join(rows[n::size]) for n in range(size)], size)


def _zipped(code: CpuCode, registers: list[Value], size: int) -> list[Value]:
    """Weaves each `size` lanes of a power of two of registers, and deals the result out to them."""
    lanes, half = lanes_of(registers[0]), len(registers) // 2
    zips = [
        [square + skip + n // 2 + n % 2 * lanes for square in range(0, lanes, size) for n in range(size)]
        for skip in (0, size // 2)
    ]
    for _ in range(half.bit_length()):
        registers = [
            code.shuffle(registers[n], registers[n + half], picks) for n in range(half) for picks in zips
        ]
    return registers


def _picked(code: CpuCode, sources: Sequence[Value], picks: Sequence[tuple[int, int]]) -> Value:
    """A vector of (source, lane) picks."""
    lanes, vector = lanes_of(sources[0]), None
    for number in dict.fromkeys(source for source, _ in picks):
        own = [lane if source == number else lanes for source, lane in picks]
        taken = code.shuffle(sources[number], sources[number].like(0), own)
        vector = taken if vector is None else vector | taken
    assert vector is not None
    return vector


def _part(code: CpuCode, vector: Value, start: int, lanes: int) -> Value:
    return code.shuffle(vector, vector, range(start, start + lanes))


def _whole(code: CpuCode, parts: Sequence[Value]) -> Value:
    return _part(code, code.join(parts), 0, sum(map(lanes_of, parts)))


def _sizes(code: CpuCode, vector: Value, lanes: int) -> tuple[int, int]:
    """The elements in a register, and those among which it is quick to shuffle."""
    bits, target = bits_of(vector.type), code.target
    each = min(8 * target.vector_bytes // bits, lanes)
    return each, each if bits >= target.permutes_from else min(128 // bits, each)


def woven(code: CpuCode, planes: Sequence[Value]) -> Value:
    """Lane 0 of each plane, then lane 1 of each, and so on."""
    ways, lanes, parts = len(planes), lanes_of(planes[0]), []
    each, size = _sizes(code, planes[0], lanes)
    for start in range(0, lanes, each):
        registers = [_part(code, plane, start, each) for plane in planes]
        if ways.bit_count() == 1:
            mixed = _zipped(code, registers, size)
        else:
            places = [[(way * size + n % size, n - n % size) for n in range(each)] for way in range(ways)]
            mixed = [
                _picked(code, registers, [(k % ways, at + k // ways) for k, at in own]) for own in places
            ]
        mixed = mixed if size == each else list(map(code.opaque, mixed))
        parts += [_part(code, register, at, size) for at in range(0, each, size) for register in mixed]
    return _whole(code, parts)


def unwoven(code: CpuCode, pixels: Value, ways: int) -> list[Value]:
    """The reverse of `woven`, for one register of each plane."""
    each, size = _sizes(code, pixels, lanes_of(pixels) // ways)
    mixed = [
        code.join([_part(code, pixels, at * ways + way * size, size) for at in range(0, each, size)])
        for way in range(ways)
    ]
    mixed = mixed if size == each else list(map(code.opaque, mixed))
    places = [[(n % size * ways + way, n - n % size) for n in range(each)] for way in range(ways)]
    return [_picked(code, mixed, [(k // size, at + k % size) for k, at in own]) for own in places]
