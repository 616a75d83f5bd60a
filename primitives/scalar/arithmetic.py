"""Exact arithmetic on integers. Each operation saturates or wraps to an integer type."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...memory.dtypes import BOOL, S32, S64, U32, U64, DataType
from .elements import Element, boolean, integer, register_for, stored
from .expression import Value, at_least, at_most, bits_of, branch, fma, select

_DIGIT = 0xFFFFFFFF


@dataclass(frozen=True)
class Exact:
    """An operation on a sign and a magnitude. If all fits a signed register, `narrow` is the quicker form."""

    wide: Callable[[Wide, Wide], Wide]
    narrow: Callable[[Value, Value], Value]
    bounds: Callable[[int, int], int]  # the same on Python integers
    modular: bool = False  # the result's low bits depend only on those of the operands

    def __call__(self, a: Element, b: Element, dtype: DataType, wrap: bool = False) -> Element:
        if wrap and self.modular:
            return wrapped(self.narrow(*(low_bits(x, register_of(*dtype.bounds)) for x in (a, b))), dtype)
        corners = [self.bounds(x, y) for x in (a.low, 0, a.high) for y in (b.low, 0, b.high)]
        low, high = min(corners), max(corners)
        span = min(low, a.low, b.low), max(high, a.high, b.high)
        if max(a.high, b.high) >> 63 or not (wrap or (span[0] >= -(1 << 63) and span[1] < 1 << 63)):
            return self.wide(Wide.of(a, wrap), Wide.of(b, wrap)).to(dtype)
        result = self.narrow(*(x.value.resized(register_for(*span), signed=True) for x in (a, b)))
        return wrapped(result, dtype) if wrap else integer(result, low, high, S64).to(dtype)


def compare(
    test: Callable[[Any, Any], Value], a: Element, b: Element, dtype: DataType, wrap: bool = False
) -> Element:
    if max(a.high, b.high) >> 63:
        return boolean(test(Wide.of(a, False).order(Wide.of(b, False)), 0)).to(dtype)
    register = register_for(min(a.low, b.low), max(a.high, b.high))
    return boolean(test(*(x.value.resized(register, signed=True) for x in (a, b)))).to(dtype)


def quotient(n: Value, d: Value, most: int) -> Value:
    """n // d, unsigned, for n up to `most`. A uniform divisor has a reciprocal that is found once."""
    uniform = d.builder.is_uniform(d)
    if d.type == "i32" and most < 1 << (21 if uniform else 24):
        # Floats divide in vectors, and at this size their rounding never reaches the next integer.
        x, y = n.op("sitofp", "f32"), select(d < 0, 1 << 30, d).op("sitofp", "f32")
        return (fma(x, 1.0 / y, 0.5 / y) if uniform else x / y).op("fptosi", "i32")
    if not uniform:
        return n // d
    estimate = n.builder.apply("mulhi", n.type, (n, d.like(-1) // d))  # Barrett's: right, or one too few
    return select((n - estimate * d).ult(d), estimate, estimate + 1)


def divide(a: Element, b: Element, dtype: DataType, wrap: bool = False) -> Element:
    largest = max(a.reach, b.reach)
    if "i64" in (a.value.type, b.value.type) or (dtype.bits > 32 and a.reach >> 31) or dtype is U32:
        return Wide.of(a, wrap).divide(Wide.of(b, wrap), "i64" if largest >> 32 else "i32").to(dtype)
    x, y = a.value, b.value
    size = select(y.eq(0), 0, quotient(abs(x) if a.low < 0 else x, select(y.eq(0), 1, abs(y)), a.reach))
    # Only the least s32 over -1 is out of range, and no type that is left tells it from the greatest.
    result = select((x ^ y) < 0, -size, size if wrap or not a.reach >> 31 else size - (size >> 31))
    most = min(a.reach, S32.bounds[1])
    return wrapped(result, dtype) if wrap else integer(result, -a.reach, most, S64).to(dtype)


def power(a: Element, b: Element, dtype: DataType, wrap: bool = False) -> Element:
    """A square takes one product, and an exponent under 8 three steps. Any other takes one for each bit."""
    base, exponent, bits = Wide.of(a, wrap), Wide.of(b, wrap), max(b.high, 1).bit_length()
    short, long = (base.power(exponent, min(most, bits)).to(dtype).bits for most in (3, bits))
    other = branch(~exponent.magnitude.ult(8), long, short)
    return stored(branch(~b.value.eq(2), other, multiply(a, a, dtype, wrap).bits), dtype)


def register_of(low: int, high: int) -> str:
    """The register with enough bits for [low, high], read as unsigned unless `low` is negative."""
    return "i32" if low >= 0 and high < 1 << 32 else register_for(low, high)


def low_bits(n: Element, register: str) -> Value:
    return n.bits if n.bits.type == register else n.value.resized(register, signed=True)


def within(bits: Value, low: int, high: int) -> Element:
    """An integer in [low, high], from bits that are read as unsigned unless `low` is negative."""
    return integer(bits.resized(register_for(low, high), low < 0), low, high, U64 if high >> 63 else S64)


def unsigned(n: Element) -> Element:
    """The magnitude, which does not saturate."""
    return n if n.low >= 0 else within(abs(n.value), 0, n.reach)


def wrapped(value: Value, dtype: DataType, signed: bool = True) -> Element:
    bits = value.resized(f"i{8 * dtype.width}", signed)
    return stored(bits & 0xF if dtype.canonical.is_packed else bits, dtype)


class Wide(NamedTuple):
    """An integer as a sign and a 64-bit magnitude, which holds both s64 and u64.

    A magnitude that overflows sticks at 2**64 - 1, which saturates rightly to every type; or it wraps.
    """

    negative: Value
    magnitude: Value
    wrap: bool

    @staticmethod
    def of(element: Element, wrap: bool) -> Wide:
        value = element.value.resized("i64", signed=True)
        negative = value < 0 if element.low < 0 else value.ult(0)
        return Wide(negative, select(negative, -value, value), wrap)

    def _checked(self, negative: Value, magnitude: Value, overflow: Value) -> Wide:
        return Wide(negative, magnitude if self.wrap else select(overflow, -1, magnitude), self.wrap)

    def choose(self, condition: Value, other: Wide) -> Wide:
        negative = condition & self.negative | ~condition & other.negative
        return Wide(negative, select(condition, self.magnitude, other.magnitude), self.wrap)

    def plus(self, other: Wide) -> Wide:
        a, b = self.magnitude, other.magnitude
        difference = Wide(self.negative ^ a.ult(b), select(a.ult(b), b - a, a - b), self.wrap)
        return difference.choose(
            self.negative ^ other.negative, self._checked(self.negative, a + b, (a + b).ult(a))
        )

    def minus(self, other: Wide) -> Wide:
        return self.plus(other._replace(negative=~other.negative))

    def product_passes_64_bits(self, other: Wide) -> Value:
        a, b, half = self.magnitude, other.magnitude, _DIGIT
        upper = (a >> 32) * (b & half) + (a & half) * (b >> 32) + ((a & half) * (b & half) >> 32)
        return ~((a >> 32).eq(0) | (b >> 32).eq(0)) | ~(upper >> 32).eq(0)

    def times(self, other: Wide) -> Wide:
        overflow = self.product_passes_64_bits(other)
        return self._checked(self.negative ^ other.negative, self.magnitude * other.magnitude, overflow)

    def divide(self, other: Wide, register: str) -> Wide:
        a, b = self.magnitude.resized(register), other.magnitude.resized(register)
        size = select(b.eq(0), 0, quotient(a, select(b.eq(0), 1, b), 1 << bits_of(register)))
        return Wide(self.negative ^ other.negative, size.resized("i64"), self.wrap)

    def power(self, exponent: Wide, bits: int) -> Wide:
        count = exponent.magnitude
        if not self.wrap:  # past 64 only the parity matters
            count, bits = select(count.ult(64), count, count & 1 | 64), min(bits, 7)
        result, square = Wide(count.ult(0), count.like(1), self.wrap), self
        for bit in range(bits):
            result = result.times(square).choose(~(count & 1 << bit).eq(0), result)
            square = square.times(square)
        # A negative exponent divides, which leaves nothing unless the base is 1 or -1.
        inverse = Wide(self.negative & ~(count & 1).eq(0), self.magnitude.eq(1).resized("i64"), self.wrap)
        return inverse.choose(exponent.negative, result)

    def order(self, other: Wide) -> Value:
        """-1, 0 or 1, as this is less than, equal to or greater than `other`."""
        negative, magnitude, _ = self._replace(wrap=False).minus(other)
        return select(magnitude.eq(0), 0, select(negative, magnitude.like(-1), 1))

    def to(self, dtype: DataType) -> Element:
        if self.wrap:
            return wrapped(select(self.negative, -self.magnitude, self.magnitude), dtype)
        if dtype is BOOL:
            return boolean(~self.magnitude.eq(0))
        low, high = dtype.bounds
        limit = select(self.negative, self.magnitude.like(-low), high)
        magnitude = select(self.magnitude.ult(limit), self.magnitude, limit)
        return integer(select(self.negative, -magnitude, magnitude), low, high, dtype)


add = Exact(Wide.plus, operator.add, operator.add, modular=True)
subtract = Exact(Wide.minus, operator.sub, operator.sub, modular=True)
multiply = Exact(Wide.times, operator.mul, operator.mul, modular=True)
minimum = Exact(lambda a, b: a.choose(a.order(b) < 0, b), at_most, min)
maximum = Exact(lambda a, b: a.choose(a.order(b) > 0, b), at_least, max)
squared_difference = Exact(
    lambda a, b: a.minus(b).times(a.minus(b)),
    lambda a, b: (a - b) * (a - b),
    lambda a, b: (a - b) ** 2,
    modular=True,
)
prelu = Exact(
    lambda a, b: a.times(b).choose(a.negative, a),
    lambda a, b: select(a > 0, a, a * b),
    lambda a, b: a if a > 0 else a * b,
)


def literal(like: Element, number: int) -> Element:
    return integer(like.value.like(number), number, number, S64)


def exact_sum(terms: Sequence[tuple[Element, Element | None]], dtype: DataType) -> Element:
    """The sum of integers, each times its scale if it has one. Only the total saturates."""
    if sum(x.reach * (1 if scale is None else scale.reach) for x, scale in terms) < 1 << 63:
        parts = (x if scale is None else multiply(x, scale, S64) for x, scale in terms)
        return functools.reduce(lambda a, b: add(a, b, S64), parts).to(dtype)
    return long_sum(terms)[0].to(dtype)


def long_sum(terms: Sequence[tuple[Element, Element | None]]) -> tuple[Wide, Value]:
    """Return the total of `exact_sum` for terms of any size, and whether its magnitude fits 64 bits."""
    # Long multiplication in base 2**32. Each column has 64 bits, so carries can wait until the end.
    columns = [terms[0][0].value.resized("i64").like(0)] * 4
    for x, scale in terms:
        negative, pieces = _digits(x)
        if scale is not None:
            flips, factors = _digits(scale)
            products = [(i + j, a * b) for i, a in pieces for j, b in factors]
            pieces = [piece for at, p in products for piece in ((at, p & _DIGIT), (at + 1, p >> 32))]
            negative = negative ^ flips
        for at, digit in pieces:
            columns[at] = columns[at] + select(negative, -digit, digit)
    for at in range(3):
        columns[at], columns[at + 1] = columns[at] & _DIGIT, columns[at + 1] + columns[at].ashr(32)
    low, negative = columns[0] | columns[1] << 32, columns[3] < 0
    fits_above = columns[3].eq(0) & columns[2].eq(0)
    fits_below = columns[3].eq(-1) & columns[2].eq(_DIGIT) & ~low.eq(0)
    magnitude = select(fits_above, low, select(fits_below, -low, -1))
    return Wide(negative, magnitude, False), fits_above | fits_below


def _digits(element: Element) -> tuple[Value, list[tuple[int, Value]]]:
    """Whether an integer is negative, and the (place, digit) pairs of its magnitude."""
    negative, magnitude, _ = Wide.of(element, False)
    if element.reach <= _DIGIT:
        return negative, [(0, magnitude)]
    return negative, [(0, magnitude & _DIGIT), (1, magnitude >> 32)]


def accumulator(dtype: DataType) -> DataType:
    """The type that carries an exact intermediate on its way to `dtype`."""
    return U64 if dtype is U64 else S64
