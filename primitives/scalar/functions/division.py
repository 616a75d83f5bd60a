"""Division that leaves a whole quotient and an exact remainder, and the divisors that integers share."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from ....memory.dtypes import BOOL, DataType
from .. import arithmetic
from ..arithmetic import Wide, low_bits, multiply, register_of, unsigned, within, wrapped
from ..elements import Element, integer, register_for
from ..expression import Value, at_least, bits_of, branch, fma, rarely, select
from .maths import PRECISIONS, copy_sign, floor, with_sign
from .representation import frexp


def _nearest(a: Value, b: Value) -> tuple[Value, Value]:
    """(q, r) such that |a| = q * |b| + r and |r| < |b|. They are exact while floats hold every integer."""
    x, y = abs(a), abs(b)
    quotient = (x / y).op("rint")
    return quotient, select(quotient.eq(0.0), x, fma(-quotient, y, x))  # b may be infinite


def _long_fmod(a: Value, b: Value) -> Value:
    """For finite b. Each step divides by b times the power of two that leaves a mantissa's worth to find."""
    mantissa, bias, *_ = PRECISIONS[a.type]
    rest, y = abs(a), abs(b)
    digits = frexp(y)[0] * 2.0 ** (1 - mantissa)
    for _ in range((2 * bias + mantissa) // mantissa + 1):
        divisor = at_least((rest.recast() & a.like(math.inf).recast()).recast() * digits, y)
        rest = fma(-(rest / divisor).op("rint"), divisor, rest)
    return with_sign(select(rest < 0.0, rest + y, rest), a.recast())


def fmod(a: Value, b: Value) -> Value:
    quotient, rest = _nearest(a, b)
    usual = with_sign(select(rest < 0.0, rest + abs(b), rest), a.recast())
    return rarely(quotient >= 2.0 ** (PRECISIONS[a.type].mantissa + 1), _long_fmod, [a, b], usual)


def _opposite(a: Value, b: Value) -> Value:
    return (a.recast() ^ b.recast()) < 0


def remainder(a: Value, b: Value) -> Value:
    rest = abs(fmod(a, b))
    return copy_sign(select(_opposite(a, b) & (rest > 0.0), abs(b) - rest, rest), b)


def _long_floor_divide(a: Value, b: Value) -> Value:
    """NumPy's steps, whose roundings show in a large quotient."""
    rest = _long_fmod(a, b)
    quotient = (a - rest) / b
    quotient = select(_opposite(a, b) & ~rest.eq(0.0), quotient - 1.0, quotient)
    below = floor(quotient)
    return select(b.eq(0.0), a / b, select(quotient - below > 0.5, below + 1.0, below))


def floor_divide(a: Value, b: Value) -> Value:
    """While the quotient has two bits to spare, NumPy's steps give the true floor."""
    quotient, rest = _nearest(a, b)
    up, down = select(rest > 0.0, quotient + 1.0, quotient), select(rest < 0.0, quotient - 1.0, quotient)
    usual = select(_opposite(a, b), -up, down)
    return rarely(quotient >= 2.0 ** (PRECISIONS[a.type].mantissa - 2), _long_floor_divide, [a, b], usual)


class _Signed(NamedTuple):
    """An integer as a magnitude, and whether it is negative: None if it cannot be."""

    magnitude: Value
    negative: Value | None

    @staticmethod
    def of(n: Element, register: str) -> _Signed:
        value = low_bits(n, register)
        return _Signed(abs(value), value < 0) if n.low < 0 else _Signed(value, None)

    def to(self, low: int, high: int, dtype: DataType, wrap: bool) -> Element:
        """It lies in [low, high]."""
        magnitude, negative = self
        if negative is not None:
            if register_for(low, high) == "i64" and (dtype.bits > 32 or not wrap):
                magnitude = magnitude.resized("i64")
            if not wrap and (high >> 63 or low < -(1 << 63)):
                return Wide(negative, magnitude, wrap).to(dtype)
            magnitude = select(negative, -magnitude, magnitude)
        return wrapped(magnitude, dtype, low < 0) if wrap else within(magnitude, low, high).to(dtype)


def _magnitudes(a: Element, b: Element) -> tuple[_Signed, _Signed]:
    register = max(register_of(n.low, n.high) for n in (a, b))
    return _Signed.of(a, register), _Signed.of(b, register)


class _Division(NamedTuple):
    """Of two integers' magnitudes. A divisor of zero leaves zeros."""

    dividend: _Signed
    divisor: _Signed
    quotient: Value
    rest: Value

    @staticmethod
    def of(a: Element, b: Element) -> _Division:
        x, y = _magnitudes(a, b)
        by_zero = y.magnitude.eq(0)
        n, d = select(by_zero, 0, x.magnitude), select(by_zero, 1, y.magnitude)
        whole = arithmetic.quotient(n, d, a.reach)
        return _Division(x, y, whole, n - whole * d)

    @property
    def opposite(self) -> Value | None:
        a, b = self.dividend.negative, self.divisor.negative
        return b if a is None else a if b is None else a ^ b


def _by_positive(a: Element, b: Element) -> tuple[Element, Element]:
    """The floored quotient and the remainder, if b is positive. For a negative a, a // b is ~(~a // b)."""
    register = _magnitudes(a, b)[0].magnitude.type
    n, d = low_bits(a, register), low_bits(b, register)
    sign = n.ashr(bits_of(register) - 1) if a.low < 0 else n.like(0)
    whole = arithmetic.quotient(n ^ sign, select(d.eq(0), 1, d), a.reach) ^ sign
    return within(whole, min(a.low, 0), max(a.high, 0)), within(n - whole * d, 0, max(b.high - 1, 0))


def _either(b: Element, general: Element, usual: Element, wrap: bool) -> Element:
    """A divisor that is a number is nearly always positive, which spares most of the work on signs."""
    if not b.value.builder.is_uniform(b.value) or general.dtype is BOOL:
        return general
    usual = wrapped(usual.value, general.dtype) if wrap else usual.to(general.dtype)
    low, high = min(general.low, usual.low), max(general.high, usual.high)
    values = (each.value.resized(register_for(low, high), signed=True) for each in (general, usual))
    return integer(branch(b.value <= 0, *values), low, high, general.dtype)


def whole_floor_divide(a: Element, b: Element, dtype: DataType, wrap: bool) -> Element:
    division = _Division.of(a, b)
    quotient, opposite = division.quotient, division.opposite
    if opposite is not None:
        quotient = select(opposite & ~division.rest.eq(0), quotient + 1, quotient)
    ends = [0, a.low, a.high, *([-a.low, -a.high] if b.low < 0 else [])]
    general = _Signed(quotient, opposite).to(min(ends), max(ends), dtype, wrap)
    return _either(b, general, _by_positive(a, b)[0], wrap)


def whole_remainder(a: Element, b: Element, dtype: DataType, wrap: bool) -> Element:
    division = _Division.of(a, b)
    rest, opposite = division.rest, division.opposite
    if opposite is not None:
        rest = select(opposite & ~rest.eq(0), division.divisor.magnitude - rest, rest)
    general = _Signed(rest, division.divisor.negative).to(min(b.low + 1, 0), max(b.high - 1, 0), dtype, wrap)
    return _either(b, general, _by_positive(a, b)[1], wrap)


def whole_fmod(a: Element, b: Element, dtype: DataType, wrap: bool) -> Element:
    division, most = _Division.of(a, b), max(b.reach - 1, 0)
    low, high = max(min(a.low, 0), -most), min(max(a.high, 0), most)
    return _Signed(division.rest, division.dividend.negative).to(low, high, dtype, wrap)


def _trailing_zeros(n: Value) -> Value:
    """The exponent of its lowest one, as a float. Zero gives some count that is safe to shift by."""
    exponent = (n & -n).op("uitofp", "f32").recast() >> 23
    return (exponent - 127 & bits_of(n.type) - 1).resized(n.type)


@functools.cache
def _binary_gcd(bits: int) -> Callable[[Value, Value], Value]:
    """Stein's method, for numbers of so many bits. Each step at least halves the sum of two odd numbers."""

    def routine(a: Value, b: Value) -> Value:
        shared = _trailing_zeros(a | b)
        a, b = a >> _trailing_zeros(a), b >> _trailing_zeros(b)
        for _ in range(bits - 1):
            less = a.ult(b)
            gap, b = select(less, b - a, a - b), select(less, a, b)
            a = select(gap.eq(0), b, gap >> _trailing_zeros(gap))
        return b << shared

    routine.__name__ = f"gcd{bits}"
    return routine


def _gcd(a: Element, b: Element) -> Value:
    (x, _), (y, _) = _magnitudes(a, b)
    bits = next(bits for bits in (8, 16, 32, 64) if not max(a.reach, b.reach) >> bits)
    return rarely(~(x.eq(0) | y.eq(0)), _binary_gcd(bits), [x, y], x | y)


def gcd(a: Element, b: Element, dtype: DataType, wrap: bool) -> Element:
    return _Signed(_gcd(a, b), None).to(0, max(a.reach, b.reach), dtype, wrap)


def lcm(a: Element, b: Element, dtype: DataType, wrap: bool) -> Element:
    share = _Division.of(a, within(_gcd(a, b), 0, max(a.reach, b.reach))).quotient
    return multiply(within(share, 0, a.reach), unsigned(b), dtype, wrap)
