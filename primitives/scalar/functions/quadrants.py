"""An angle of any size, as a number of quarter turns and what is left."""

from __future__ import annotations

import functools
import math
import struct
from fractions import Fraction
from typing import NamedTuple

from ..expression import Value, bits_of, fma, select
from .maths import PRECISIONS, split_integer

NEAR = {"f32": 2.0**17, "f64": 2.0**40}  # the reach of `near_angle`
_PLACES = 1280  # of pi; the largest f64 needs about 1200
_WORD = 0xFFFFFFFF


class Angle(NamedTuple):
    """quadrant * pi / 2 + rest."""

    rest: Value  # at most a little over pi / 4 either way
    quadrant: Value  # an integer as wide, of which the low two bits count


@functools.cache
def _pi() -> Fraction:
    """By Machin's formula."""
    one = 1 << _PLACES

    def arccot(n: int) -> int:
        terms = range(_PLACES // (2 * n.bit_length() - 2))
        return sum((-1) ** k * (one // ((2 * k + 1) * n ** (2 * k + 1))) for k in terms)

    return Fraction(16 * arccot(5) - 4 * arccot(239), one)


@functools.cache
def half_pi(type: str) -> tuple[float, ...]:
    """pi / 2, as the sum of three floats."""
    code, rest, parts = "f" if type == "f32" else "d", _pi() / 2, list[float]()
    for _ in range(3):
        parts += struct.unpack(code, struct.pack(code, rest))
        rest -= Fraction(parts[-1])
    return tuple(parts)


def near_angle(a: Value) -> Angle:
    """For a in [0, NEAR]. The first step is exact, and so is the second wherever much cancels."""
    turns, quadrant = split_integer(a, 2 / math.pi)
    for part in half_pi(a.type):
        a = fma(turns, -part, a)
    return Angle(a, quadrant)


def _window(start: Value, last: int, count: int) -> list[Value]:
    """`count` words of 2 / pi, the highest first, from bit `start` <= `last`. Bit 32 is worth 1/2.

    There are no tables, so each bit of the first word's number chooses between two runs of words.
    """
    levels = (last // 32).bit_length()
    length = (1 << levels) + count
    digits = math.floor(2 / _pi() * (1 << 32 * (length - 1)))
    words = [start.like(digits >> 32 * place & _WORD) for place in reversed(range(length))]
    for step in (1 << level for level in reversed(range(levels))):
        stays = (start & 32 * step).eq(0)
        words = [select(stays, words[n], words[n + step]) for n in range(count + step)]
    shift = start & 31
    return [words[n] << shift | words[n + 1] >> 1 >> (shift ^ 31) for n in range(count)]


def _low_product(words: list[Value], factor: Value) -> list[Value]:
    """As many low words of the product as there are in `words`. In both, the highest is first."""
    wide, limbs = factor.resized("i64"), [word.resized("i64") for word in reversed(words)]
    total = [wide.like(0)] * len(limbs)
    for place, digit in enumerate([wide] if factor.type == "i32" else [wide & _WORD, wide >> 32]):
        carry = wide.like(0)
        for n in range(place, len(limbs)):
            column = limbs[n - place] * digit + total[n] + carry
            total[n], carry = column & _WORD, column >> 32
    return [word.resized("i32") for word in reversed(total)]


def far_angle(a: Value) -> Angle:
    """For a over NEAR, by Payne and Hanek's method. The rest is NaN for an infinity.

    With a = m * 2**e for an integer m, the bits of 2 / pi that are worth 2**(2 - e) or more add only whole
    turns. m times the next 96 or 192 has the quadrant in its top two bits, and then the fraction of one.
    """
    precision, bits, size = PRECISIONS[a.type], a.recast(), bits_of(a.type)
    unit, offset = 1 << precision.mantissa, 30 - precision.bias - precision.mantissa
    start = (bits >> precision.mantissa).resized("i32") + offset
    window = _window(start, 2 * precision.bias + offset, 3 * size // 32)
    top, *lower = _low_product(window, bits & unit - 1 | unit)
    # Read as signed, the fraction is measured from the nearest quadrant. Floats hold its pieces exactly.
    head = (top << 2).ashr(2)
    if a.type == "f32":
        pieces = [head.ashr(16), head & 0xFFFF, lower[0] >> 16, lower[0] & 0xFFFF]
    else:
        pieces = [head, *lower[:3]]
    high, low = pieces[0].op("sitofp", a.type) * 2.0 ** (2 - size // 2), a.like(0.0)
    for place, piece in enumerate(pieces[1:], 2):
        term = piece.op("uitofp", a.type) * 2.0 ** (2 - place * size // 2)
        high, low = high + term, low + ((high - (high + term)) + term)
    first, second, _ = half_pi(a.type)
    rest = fma(high, first, fma(high, second, low * first))
    return Angle(select(a < math.inf, rest, math.nan), (top + (1 << 29) >> 30).resized(bits.type))
