"""Range reduction for the circular functions: an angle as a number of quarter turns and a small remainder.

For example, 10 is 6 * pi / 2 + 0.575.
"""

from __future__ import annotations

import functools
import math
import struct
from fractions import Fraction
from typing import NamedTuple

from ..expression import Value, bits_of, fma, select
from .maths import FLOAT_FIELDS, round_to_integer

SMALL_ANGLE_LIMIT = {"f32": 2.0**17, "f64": 2.0**40}  # the largest argument of `reduce_small_angle`
_PI_BITS = 1280  # the largest f64 needs about 1200
_WORD_MASK = 0xFFFFFFFF  # a word has 32 bits


class ReducedAngle(NamedTuple):
    """The angle quadrant * pi / 2 + remainder."""

    remainder: Value  # its magnitude is at most a little over pi / 4
    quadrant: Value  # an integer as wide as the float; only its low two bits count


@functools.cache
def _pi() -> Fraction:
    """Return pi to nearly `_PI_BITS` binary places, by Machin's formula."""
    one = 1 << _PI_BITS

    def arccot(n: int) -> int:
        terms = range(_PI_BITS // (2 * n.bit_length() - 2))
        return sum((-1) ** k * (one // ((2 * k + 1) * n ** (2 * k + 1))) for k in terms)

    return Fraction(16 * arccot(5) - 4 * arccot(239), one)


@functools.cache
def half_pi(type: str) -> tuple[float, ...]:
    """Return three floats of a type whose sum is pi / 2, the largest first."""
    code = "f" if type == "f32" else "d"
    rest = _pi() / 2
    parts = []
    for _ in range(3):
        (rounded,) = struct.unpack(code, struct.pack(code, rest))
        parts.append(rounded)
        rest -= Fraction(rounded)
    return tuple(parts)


def reduce_small_angle(a: Value) -> ReducedAngle:
    """Reduce an angle in [0, SMALL_ANGLE_LIMIT], by subtracting multiples of the three parts of pi / 2.

    The first step is exact, and so is the second wherever much cancels.
    """
    quarter_turns, quadrant = round_to_integer(a, 2 / math.pi)
    for part in half_pi(a.type):
        a = fma(quarter_turns, -part, a)
    return ReducedAngle(a, quadrant)


def _words_of_two_over_pi(start: Value, max_start: int, count: int) -> list[Value]:
    """Return `count` words of 2 / pi, the most significant first, beginning at bit `start` <= `max_start`.

    Bits are numbered from the left, and bit 32 is worth 1/2. A program has no constant tables, so this is a
    barrel shifter: each bit of start // 32 chooses whether to move the words along by its power of two.
    """
    levels = (max_start // 32).bit_length()
    length = (1 << levels) + count
    fixed_point = math.floor(2 / _pi() * (1 << (32 * (length - 1))))
    words = [start.like((fixed_point >> (32 * n)) & _WORD_MASK) for n in reversed(range(length))]
    for level in reversed(range(levels)):
        step = 1 << level
        stays = (start & (32 * step)).eq(0)
        words = [select(stays, words[n], words[n + step]) for n in range(count + step)]
    shift = start & 31
    # The right shift by 32 - shift takes two steps, as a shift by 32 is undefined.
    return [(words[n] << shift) | (words[n + 1] >> 1 >> (shift ^ 31)) for n in range(count)]


def _low_product(words: list[Value], factor: Value) -> list[Value]:
    """Return the low `len(words)` words of words * factor. In both lists the most significant is first."""
    wide_factor = factor.resized("i64")
    limbs = [word.resized("i64") for word in reversed(words)]
    total = [wide_factor.like(0)] * len(limbs)
    factor_limbs = [wide_factor] if factor.type == "i32" else [wide_factor & _WORD_MASK, wide_factor >> 32]
    for position, factor_limb in enumerate(factor_limbs):
        carry = wide_factor.like(0)
        for n in range(position, len(limbs)):
            column = limbs[n - position] * factor_limb + total[n] + carry
            total[n], carry = column & _WORD_MASK, column >> 32
    return [word.resized("i32") for word in reversed(total)]


def _fraction_as_pair(words: list[Value], type: str) -> tuple[Value, Value]:
    """Return the fraction of a fixed-point number with two integer bits, as the sum of two floats.

    The fraction is read as signed, so it is measured from the nearest integer.
    """
    top, *lower = words
    signed_top = (top << 2).ashr(2)
    piece_bits = bits_of(type) // 2  # so that a float holds each piece exactly
    if type == "f32":
        pieces = [signed_top.ashr(16), signed_top & 0xFFFF, lower[0] >> 16, lower[0] & 0xFFFF]
    else:
        pieces = [signed_top, *lower[:3]]
    high = pieces[0].op("sitofp", type) * 2.0 ** (2 - piece_bits)
    low = high.like(0.0)
    for position, piece in enumerate(pieces[1:], 2):
        term = piece.op("uitofp", type) * 2.0 ** (2 - position * piece_bits)
        total = high + term
        low = low + ((high - total) + term)  # what the sum lost to rounding
        high = total
    return high, low


def reduce_large_angle(a: Value) -> ReducedAngle:
    """Reduce an angle over SMALL_ANGLE_LIMIT, by Payne and Hanek's method. An infinity leaves NaN.

    Let a = m * 2**e for an integer m. In a * 2 / pi, the bits of 2 / pi that are worth 2**(2 - e) or more add
    only whole turns. The next 96 bits, or 192 in f64, are multiplied by m. The low words of that product have
    the quadrant in their top two bits, and then the fraction of a quadrant.
    """
    mantissa_bits, bias = FLOAT_FIELDS[a.type]
    bits = a.bitcast()
    # The bit that is worth 2**(1 - e) is number e + 30, and e is the stored exponent - bias - mantissa_bits.
    start_offset = 30 - bias - mantissa_bits
    start = (bits >> mantissa_bits).resized("i32") + start_offset
    words = _words_of_two_over_pi(start, 2 * bias + start_offset, count=3 * bits_of(a.type) // 32)
    leading_one = 1 << mantissa_bits
    product = _low_product(words, (bits & (leading_one - 1)) | leading_one)
    high, low = _fraction_as_pair(product, a.type)
    half_pi_high, half_pi_low, _ = half_pi(a.type)
    remainder = fma(high, half_pi_high, fma(high, half_pi_low, low * half_pi_high))
    remainder = select(a < math.inf, remainder, math.nan)
    nearest_quadrant = (product[0] + (1 << 29)) >> 30
    return ReducedAngle(remainder, nearest_quadrant.resized(bits.type))
