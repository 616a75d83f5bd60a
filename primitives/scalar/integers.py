"""The forms in which integer arithmetic holds its operands, and the ways from those back to elements.

An operation either saturates or wraps to its result's type. Most work on the register of an `Element`. Where
an s64 meets a u64, or a result may pass 64 bits, they work on a `SignMagnitude`.
"""

from __future__ import annotations

from typing import NamedTuple

from ...memory.dtypes import BOOL, S64, U64, DataType
from .elements import S64_MAX, Element, boolean, integer, register_for, stored
from .expression import Value, bits_of, fma, select

LOW_32_BITS = 0xFFFFFFFF


def narrowest_register(low: int, high: int) -> str:
    """Return the register type that holds [low, high], if it is read as unsigned unless `low` is negative.

    Unlike `register_for`, this puts a u32 in an i32.
    """
    return "i32" if low >= 0 and high < 1 << 32 else register_for(low, high)


def low_bits(n: Element, register: str) -> Value:
    """Return as many low bits of an integer's two's complement as a register holds."""
    return n.bits if n.bits.type == register else n.value.resized(register, signed=True)


def from_bits(bits: Value, low: int, high: int) -> Element:
    """Return an integer in [low, high], from a register that is read as unsigned unless `low` is negative."""
    value = bits.resized(register_for(low, high), signed=low < 0)
    return integer(value, low, high, U64 if high > S64_MAX else S64)


def wrapped(value: Value, dtype: DataType, signed: bool = True) -> Element:
    """Return the element of `dtype` that has the low bits of `value`. `signed` says how to widen those."""
    bits = value.resized(f"i{8 * dtype.width}", signed)
    return stored(bits & 0xF if dtype.canonical.is_packed else bits, dtype)


def never(like: Value) -> Value:
    """Return an i1 that is always false, with the builder and the lanes of an integer value."""
    return like.ult(0)


def is_negative(n: Element) -> Value:
    return n.value < 0 if n.low < 0 else never(n.value)


def magnitude_of(n: Element) -> Element:
    """Return |n| without saturating: that of the least s64 is a u64."""
    return n if n.low >= 0 else from_bits(abs(n.value), 0, n.max_magnitude)


def unsigned_quotient(n: Value, d: Value, largest_n: int) -> Value:
    """Return n // d for unsigned n <= largest_n and d > 0. A uniform divisor's reciprocal is found once."""
    is_uniform = d.builder.is_uniform(d)
    if d.type == "i32" and is_uniform and largest_n < 256:
        # A product of 16-bit numbers takes twice as many to a vector. Its error is under 1/256, and so 1/d.
        factors = n.resized("i16") + 1, (d.like(0xFFFF) // d).resized("i16")
        return n.builder.apply("mulhi", "i16", factors).resized("i32")
    if d.type == "i32" and largest_n < 1 << (21 if is_uniform else 24):
        # Floats divide in vectors, and at this size their rounding never reaches the next integer.
        x = n.op("sitofp", "f32")
        y = select(d < 0, 1 << 30, d).op("sitofp", "f32")  # any divisor that large gives 0
        return (fma(x, 1.0 / y, 0.5 / y) if is_uniform else x / y).op("fptosi", "i32")
    if not is_uniform:
        return n // d
    # Barrett's estimate is right, or one too small.
    estimate = n.builder.apply("mulhi", n.type, (n, d.like(-1) // d))
    return select((n - estimate * d).ult(d), estimate, estimate + 1)


class SignMagnitude(NamedTuple):
    """An integer as a sign and an unsigned 64-bit magnitude, which together hold both s64 and u64.

    A magnitude that overflows sticks at 2**64 - 1, which saturates rightly to every type, unless `wrap` is
    set. Zero may have either sign.
    """

    negative: Value  # an i1
    magnitude: Value
    wrap: bool = False

    @staticmethod
    def of(element: Element, wrap: bool = False) -> SignMagnitude:
        value = element.value.resized("i64", signed=True)
        negative = value < 0 if element.low < 0 else never(value)
        return SignMagnitude(negative, select(negative, -value, value), wrap)

    def _result(self, negative: Value, magnitude: Value, overflow: Value) -> SignMagnitude:
        """Return an operation's result, which sticks where it has overflowed unless this integer wraps."""
        return SignMagnitude(negative, magnitude if self.wrap else select(overflow, -1, magnitude), self.wrap)

    def choose(self, condition: Value, other: SignMagnitude) -> SignMagnitude:
        """Return this integer where the condition holds, and `other` elsewhere."""
        negative = (condition & self.negative) | (~condition & other.negative)
        return SignMagnitude(negative, select(condition, self.magnitude, other.magnitude), self.wrap)

    def negated(self) -> SignMagnitude:
        return self._replace(negative=~self.negative)

    def plus(self, other: SignMagnitude) -> SignMagnitude:
        a, b = self.magnitude, other.magnitude
        difference = SignMagnitude(self.negative ^ a.ult(b), select(a.ult(b), b - a, a - b), self.wrap)
        signs_differ = self.negative ^ other.negative
        total = self._result(self.negative, a + b, overflow=(a + b).ult(a))
        return difference.choose(signs_differ, total)

    def minus(self, other: SignMagnitude) -> SignMagnitude:
        return self.plus(other.negated())

    def product_passes_64_bits(self, other: SignMagnitude) -> Value:
        """Return whether the product of the magnitudes is 2**64 or more."""
        a, b, mask = self.magnitude, other.magnitude, LOW_32_BITS
        # If one of the two fits 32 bits, this is the product without its low 32 bits.
        upper = (a >> 32) * (b & mask) + (a & mask) * (b >> 32) + (((a & mask) * (b & mask)) >> 32)
        both_are_long = ~((a >> 32).eq(0) | (b >> 32).eq(0))
        return both_are_long | ~(upper >> 32).eq(0)

    def times(self, other: SignMagnitude) -> SignMagnitude:
        overflow = self.product_passes_64_bits(other)
        return self._result(self.negative ^ other.negative, self.magnitude * other.magnitude, overflow)

    def divide(self, other: SignMagnitude, register: str) -> SignMagnitude:
        """Return the quotient rounded towards zero, or 0 for a zero divisor. `register` holds both sizes."""
        a, b = self.magnitude.resized(register), other.magnitude.resized(register)
        quotient = select(b.eq(0), 0, unsigned_quotient(a, select(b.eq(0), 1, b), 1 << bits_of(register)))
        return SignMagnitude(self.negative ^ other.negative, quotient.resized("i64"), self.wrap)

    def power(self, exponent: SignMagnitude, exponent_bits: int) -> SignMagnitude:
        """Return the power by repeated squaring, for an exponent that fits `exponent_bits` bits."""
        count = exponent.magnitude
        if not self.wrap:  # from 64 on, any base but 0, 1 and -1 has saturated, and only the parity matters
            count = select(count.ult(64), count, (count & 1) | 64)
            exponent_bits = min(exponent_bits, 7)
        result = SignMagnitude(never(count), count.like(1), self.wrap)
        square = self
        for bit in range(exponent_bits):
            result = result.times(square).choose(~(count & (1 << bit)).eq(0), result)
            square = square.times(square)
        # A negative exponent divides, which leaves 0 unless the base is 1 or -1.
        negative = self.negative & ~(count & 1).eq(0)
        inverse = SignMagnitude(negative, self.magnitude.eq(1).resized("i64"), self.wrap)
        return inverse.choose(exponent.negative, result)

    def compare(self, other: SignMagnitude) -> Value:
        """Return -1, 0 or 1, as this integer is less than, equal to or greater than `other`."""
        negative, magnitude, _ = self._replace(wrap=False).minus(other)
        return select(magnitude.eq(0), 0, select(negative, magnitude.like(-1), 1))

    def to(self, dtype: DataType) -> Element:
        """Return the integer wrapped or saturated to an integer type or bool."""
        if self.wrap:
            return wrapped(select(self.negative, -self.magnitude, self.magnitude), dtype)
        if dtype is BOOL:
            return boolean(~self.magnitude.eq(0))
        low, high = dtype.bounds
        limit = select(self.negative, self.magnitude.like(-low), high)
        magnitude = select(self.magnitude.ult(limit), self.magnitude, limit)
        return integer(select(self.negative, -magnitude, magnitude), low, high, dtype)
