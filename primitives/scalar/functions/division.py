"""Division with an integer quotient and an exact remainder, of floats and of integers; and gcd and lcm.

`fmod` has the sign of the dividend. `remainder` has the sign of the divisor, and goes with `floor_divide`.
For -7 and 2 they give -1, 1 and -4.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from ....memory.dtypes import BOOL, DataType
from ..arithmetic import multiply
from ..elements import S64_MAX, Element, integer, register_for
from ..expression import Value, at_least, bits_of, branch, fma, select
from ..integers import (
    SignMagnitude,
    from_bits,
    low_bits,
    magnitude_of,
    narrowest_register,
    unsigned_quotient,
    wrapped,
)
from ..program import rarely
from .maths import FLOAT_FIELDS, copy_sign, flip_sign, floor
from .representation import frexp


def _divide_to_nearest(a: Value, b: Value) -> tuple[Value, Value]:
    """Return (q, r) such that |a| = q * |b| + r, for an integer q and |r| < |b|. So r may be negative.

    Both are exact as long as the type holds every integer up to q.
    """
    x, y = abs(a), abs(b)
    quotient = (x / y).op("rint")
    return quotient, select(quotient.eq(0.0), x, fma(-quotient, y, x))  # b may be infinite


def _long_fmod(a: Value, b: Value) -> Value:
    """Return fmod for a quotient of any size and a finite b, by long division.

    Each step divides by b times a power of two, which is chosen so that the step's quotient just fits a
    mantissa. There are enough steps to get from the largest exponent to the least.
    """
    mantissa_bits, bias = FLOAT_FIELDS[a.type]
    rest, y = abs(a), abs(b)
    y_mantissa, _ = frexp(y)
    relative_divisor = y_mantissa * 2.0 ** (1 - mantissa_bits)
    for _step in range((2 * bias + mantissa_bits) // mantissa_bits + 1):
        leading_power = (
            rest.bitcast() & a.like(math.inf).bitcast()
        ).bitcast()  # the exponent of `rest` alone
        divisor = at_least(leading_power * relative_divisor, y)
        rest = fma(-(rest / divisor).op("rint"), divisor, rest)
    return flip_sign(select(rest < 0.0, rest + y, rest), a.bitcast())


def fmod(a: Value, b: Value) -> Value:
    quotient, rest = _divide_to_nearest(a, b)
    usual = flip_sign(select(rest < 0.0, rest + abs(b), rest), a.bitcast())
    is_inexact = quotient >= 2.0 ** (FLOAT_FIELDS[a.type].mantissa_bits + 1)
    return rarely(is_inexact, _long_fmod, [a, b], usual)


def _signs_differ(a: Value, b: Value) -> Value:
    return (a.bitcast() ^ b.bitcast()) < 0


def remainder(a: Value, b: Value) -> Value:
    rest = abs(fmod(a, b))
    return copy_sign(select(_signs_differ(a, b) & (rest > 0.0), abs(b) - rest, rest), b)


def _long_floor_divide(a: Value, b: Value) -> Value:
    """Return a // b by NumPy's own steps, whose roundings show in a large quotient."""
    rest = _long_fmod(a, b)
    quotient = (a - rest) / b
    quotient = select(_signs_differ(a, b) & ~rest.eq(0.0), quotient - 1.0, quotient)
    floored = floor(quotient)
    return select(b.eq(0.0), a / b, select(quotient - floored > 0.5, floored + 1.0, floored))


def floor_divide(a: Value, b: Value) -> Value:
    """Return a // b as NumPy does. That is the true floor as long as the quotient has two bits to spare."""
    quotient, rest = _divide_to_nearest(a, b)
    rounded_up = select(rest > 0.0, quotient + 1.0, quotient)
    rounded_down = select(rest < 0.0, quotient - 1.0, quotient)
    usual = select(_signs_differ(a, b), -rounded_up, rounded_down)
    is_large = quotient >= 2.0 ** (FLOAT_FIELDS[a.type].mantissa_bits - 2)
    return rarely(is_large, _long_floor_divide, [a, b], usual)


class _NarrowSignMagnitude(NamedTuple):
    """An integer as a sign and a magnitude. Unlike a `SignMagnitude`, it may be in an i32, or lack a sign."""

    magnitude: Value
    negative: Value | None  # None if the integer is never negative

    @staticmethod
    def of(n: Element, register: str) -> _NarrowSignMagnitude:
        value = low_bits(n, register)
        return _NarrowSignMagnitude(abs(value), value < 0) if n.low < 0 else _NarrowSignMagnitude(value, None)

    def to(self, low: int, high: int, dtype: DataType, wrap: bool) -> Element:
        """Return the integer, which must lie in [low, high], wrapped or saturated to `dtype`."""
        value, negative = self
        if negative is not None:
            if register_for(low, high) == "i64" and (dtype.bits > 32 or not wrap):
                value = value.resized("i64")
            if not wrap and (high > S64_MAX or low < -(1 << 63)):
                return SignMagnitude(negative, value).to(dtype)
            value = select(negative, -value, value)
        return wrapped(value, dtype, signed=low < 0) if wrap else from_bits(value, low, high).to(dtype)


def _common_register(a: Element, b: Element) -> str:
    return max(narrowest_register(a.low, a.high), narrowest_register(b.low, b.high), key=bits_of)


def _signs_and_magnitudes(a: Element, b: Element) -> tuple[_NarrowSignMagnitude, _NarrowSignMagnitude]:
    register = _common_register(a, b)
    return _NarrowSignMagnitude.of(a, register), _NarrowSignMagnitude.of(b, register)


class _MagnitudeDivision(NamedTuple):
    """The division of one integer's magnitude by another's. For a zero divisor, both results are 0."""

    dividend: _NarrowSignMagnitude
    divisor: _NarrowSignMagnitude
    quotient: Value
    remainder: Value

    @staticmethod
    def of(a: Element, b: Element) -> _MagnitudeDivision:
        x, y = _signs_and_magnitudes(a, b)
        by_zero = y.magnitude.eq(0)
        n, d = select(by_zero, 0, x.magnitude), select(by_zero, 1, y.magnitude)
        quotient = unsigned_quotient(n, d, a.max_magnitude)
        return _MagnitudeDivision(x, y, quotient, n - quotient * d)

    def signs_differ(self) -> Value | None:
        """Return whether just one of the operands is negative, or None if neither can be."""
        a, b = self.dividend.negative, self.divisor.negative
        if a is None:
            return b
        return a if b is None else a ^ b


def _divmod_by_positive(a: Element, b: Element) -> tuple[Element, Element]:
    """Return the floored quotient and the remainder, which are right only where b is positive.

    For a negative a, a // b is ~(~a // b), and ~a is not negative. So -7 // 2 is ~(6 // 2), which is -4.
    """
    register = _common_register(a, b)
    n, d = low_bits(a, register), low_bits(b, register)
    sign = n.ashr(bits_of(register) - 1) if a.low < 0 else n.like(0)  # all ones for a negative n
    quotient = unsigned_quotient(n ^ sign, select(d.eq(0), 1, d), a.max_magnitude) ^ sign
    return (
        from_bits(quotient, min(a.low, 0), max(a.high, 0)),
        from_bits(n - quotient * d, 0, max(b.high - 1, 0)),
    )


def _with_positive_path(divisor: Element, general: Element, if_positive: Element, wrap: bool) -> Element:
    """Return `general`, but let a kernel compute `if_positive` in its place for a positive, uniform divisor.

    A divisor that is a Python number is nearly always positive, which spares most of the work on signs.
    """
    dtype = general.dtype
    if not divisor.value.builder.is_uniform(divisor.value) or dtype is BOOL:
        return general
    usual = wrapped(if_positive.value, dtype) if wrap else if_positive.to(dtype)
    low, high = min(general.low, usual.low), max(general.high, usual.high)
    # The paths meet in the narrowest register, so that a compiler need not widen the usual one.
    register = "i16" if low >= -(1 << 15) and high < 1 << 15 else register_for(low, high)
    result = branch(
        divisor.value <= 0,
        general.value.resized(register, signed=True),
        usual.value.resized(register, signed=True),
    )
    return integer(result, low, high, dtype)


def integer_floor_divide(a: Element, b: Element, dtype: DataType, wrap: bool) -> Element:
    division = _MagnitudeDivision.of(a, b)
    quotient, negative = division.quotient, division.signs_differ()
    if negative is not None:
        quotient = select(negative & ~division.remainder.eq(0), quotient + 1, quotient)
    extremes = [0, a.low, a.high]
    if b.low < 0:
        extremes += [-a.low, -a.high]
    general = _NarrowSignMagnitude(quotient, negative).to(min(extremes), max(extremes), dtype, wrap)
    if_positive, _ = _divmod_by_positive(a, b)
    return _with_positive_path(b, general, if_positive, wrap)


def integer_remainder(a: Element, b: Element, dtype: DataType, wrap: bool) -> Element:
    division = _MagnitudeDivision.of(a, b)
    rest, signs_differ = division.remainder, division.signs_differ()
    if signs_differ is not None:
        rest = select(signs_differ & ~rest.eq(0), division.divisor.magnitude - rest, rest)
    low, high = min(b.low + 1, 0), max(b.high - 1, 0)
    general = _NarrowSignMagnitude(rest, division.divisor.negative).to(low, high, dtype, wrap)
    _, if_positive = _divmod_by_positive(a, b)
    return _with_positive_path(b, general, if_positive, wrap)


def integer_fmod(a: Element, b: Element, dtype: DataType, wrap: bool) -> Element:
    division = _MagnitudeDivision.of(a, b)
    largest = max(b.max_magnitude - 1, 0)
    low, high = max(min(a.low, 0), -largest), min(max(a.high, 0), largest)
    return _NarrowSignMagnitude(division.remainder, division.dividend.negative).to(low, high, dtype, wrap)


def _trailing_zeros(n: Value) -> Value:
    """Return the number of zeros below n's lowest one. For 0, it is some count that is safe to shift by.

    That number is the exponent of n & -n, converted to a float.
    """
    biased_exponent = (n & -n).op("uitofp", "f32").bitcast() >> 23
    return ((biased_exponent - 127) & (bits_of(n.type) - 1)).resized(n.type)


@functools.cache
def _binary_gcd(bits: int) -> Callable[[Value, Value], Value]:
    """Return Stein's algorithm for two positive integers of up to `bits` bits, unrolled.

    Each step at least halves the sum of two odd numbers, and changes nothing once they are equal.
    """

    def routine(a: Value, b: Value) -> Value:
        shared_zeros = _trailing_zeros(a | b)
        a, b = a >> _trailing_zeros(a), b >> _trailing_zeros(b)
        for _ in range(bits - 1):
            a_is_less = a.ult(b)
            gap = select(a_is_less, b - a, a - b)
            b = select(a_is_less, a, b)
            a = select(gap.eq(0), b, gap >> _trailing_zeros(gap))
        return b << shared_zeros

    routine.__name__ = f"gcd{bits}"  # which names the subroutine
    return routine


def _unsigned_gcd(a: Element, b: Element) -> Value:
    (x, _), (y, _) = _signs_and_magnitudes(a, b)
    largest = max(a.max_magnitude, b.max_magnitude)
    bits = next(bits for bits in (8, 16, 32, 64) if largest < 1 << bits)
    # This case is not rare, but as a subroutine its long code is in a kernel only once.
    return rarely(~(x.eq(0) | y.eq(0)), _binary_gcd(bits), [x, y], x | y)


def gcd(a: Element, b: Element, dtype: DataType, wrap: bool) -> Element:
    largest = max(a.max_magnitude, b.max_magnitude)
    return _NarrowSignMagnitude(_unsigned_gcd(a, b), None).to(0, largest, dtype, wrap)


def lcm(a: Element, b: Element, dtype: DataType, wrap: bool) -> Element:
    """Return |a| / gcd(a, b) * |b|."""
    divisor = from_bits(_unsigned_gcd(a, b), 0, max(a.max_magnitude, b.max_magnitude))
    cofactor = from_bits(_MagnitudeDivision.of(a, divisor).quotient, 0, a.max_magnitude)
    return multiply(cofactor, magnitude_of(b), dtype, wrap)
