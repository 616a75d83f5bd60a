"""Elements, which are values that have a data type, and the conversions between those types.

A float is computed in an f32 register, or an f64 if that is its type. An integer is computed in an i32 or an
i64, whichever its range needs. A conversion rounds once, to nearest even, and saturates to an integer type.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from ...memory.dtypes import BOOL, E8M0, F32, F64, S8, DataType
from .composites import FORMATS, at_least_bound, saturated
from .expression import Value, at_least, at_most, bits_of, select
from .program import Operand

S64_MAX = (1 << 63) - 1  # an integer that may exceed this is a u64, whose register is read as unsigned
_F32_EXACT_LIMIT = 1 << 24  # an f32 holds every integer up to this


def register_for(low: int, high: int) -> str:
    """Return the register type of an integer in [low, high]. It is read as signed unless high > S64_MAX."""
    return "i32" if low >= -(1 << 31) and high < 1 << 31 else "i64"


@dataclass(frozen=True)
class Element:
    """An element is a value of a data type, held both as a number and as the bits that store it.

    Both forms are always recorded, and whichever goes unused is dropped as dead code. That is why a move
    keeps every bit. An integer also has a range, so that only conversions that can overflow pay to saturate.
    """

    dtype: DataType
    value: Value  # the number, in the register that arithmetic uses
    bits: Value  # as they lie in memory
    low: int = 0  # the least value that an integer may have
    high: int = 0  # the greatest

    @property
    def max_magnitude(self) -> int:
        """The largest magnitude that an integer may have."""
        return max(-self.low, self.high)

    def as_float(self, type: str) -> Value:
        """Return the number in an f32 or f64 register, rounded once."""
        if self.dtype.is_float:
            return self.value.resized(type)
        return self.value.op("uitofp" if self.high > S64_MAX else "sitofp", type)

    def as_element(self) -> Element:
        """Return the element itself. This is the counterpart of `Scalar.as_element`."""
        return self

    def truth(self) -> Value:
        """Return an i1 that says whether the number is not zero."""
        return ~self.value.eq(0)

    def to(self, dtype: DataType) -> Element:
        """Return the element converted to a type."""
        if dtype is self.dtype:
            return self
        if dtype.canonical is self.dtype.canonical:  # between the packed and unpacked forms of a 4-bit type
            return replace(self, dtype=dtype, bits=self.bits & 0xF)
        if dtype is BOOL:
            return boolean(self.truth())
        if not dtype.is_float:
            return _float_to_integer(self.value, dtype) if self.dtype.is_float else self._saturate(dtype)
        if dtype in (F32, F64):
            return floating(self.as_float(str(dtype)))
        # An integer that f32 cannot hold exactly is far past the range of most narrow types.
        may_round_first = not self.dtype.is_float and largest_finite(dtype) < _F32_EXACT_LIMIT
        as_f32 = self.as_float("f32") if may_round_first else self._round_to_odd()
        return stored(as_f32.op("encode", Operand(dtype).register, dtype.canonical), dtype)

    def _saturate(self, dtype: DataType) -> Element:
        least, greatest = dtype.bounds
        value = self.value
        if self.high > greatest:
            if self.high > S64_MAX:
                value = select(value.ult(greatest), value, greatest)
            else:
                value = at_most(value, greatest)
        if self.low < least:
            value = at_least(value, least)
        low, high = (min(max(bound, least), greatest) for bound in (self.low, self.high))
        return integer(value, low, high, dtype)

    def _round_to_odd(self) -> Value:
        """Return the number truncated to an f32, with the last bit set if any bit was lost.

        Rounding that f32 to a narrower type gives the same result as rounding the number directly.
        """
        if self.dtype is F64:
            nearest = self.value.resized("f32")
            restored = nearest.resized("f64")
            return _make_odd(nearest, abs(restored) > abs(self.value), abs(restored) < abs(self.value))
        if self.dtype.is_float or self.max_magnitude <= _F32_EXACT_LIMIT:
            return self.as_float("f32")
        magnitude = self.value if self.low >= 0 else abs(self.value)
        largest_convertible = 2.0 ** bits_of(magnitude.type) * (1 - 2**-24)
        nearest = at_most(abs(self.as_float("f32")), largest_convertible)
        restored = nearest.op("fptoui", magnitude.type)
        odd = _make_odd(nearest, magnitude.ult(restored), restored.ult(magnitude))
        return odd if self.low >= 0 else select(self.value < 0, -odd, odd)


@dataclass(frozen=True)
class Scalar:
    """A scalar is a Python number that a kernel is passed. It has the conversions of an `Element`.

    The host does the converting: it passes the number once in each type that the program asks for.
    """

    dtype: DataType
    load: Callable[[DataType], Element]  # gives the program's input that has the number in a type

    def as_float(self, type: str) -> Value:
        return self.load(F64 if type == "f64" else F32).value

    def as_element(self) -> Element:
        """Return the number as an element of its own type, which holds an integer exactly."""
        return self.load(self.dtype)

    def truth(self) -> Value:
        return self.load(BOOL).truth()

    def to(self, dtype: DataType) -> Element:
        if dtype.is_float and dtype not in (F32, F64):
            return self.load(F32).to(dtype)
        return self.load(S8 if dtype.canonical.is_packed else dtype).to(dtype)  # arguments are whole bytes


Source = Element | Scalar  # an input of a node that is being lowered


def _make_odd(nearest: Value, too_large: Value, too_small: Value) -> Value:
    """Turn an f32 that was rounded to nearest into one that is rounded to odd, given how its size erred."""
    truncated = nearest.bitcast() - too_large.resized("i32")
    return (truncated | (too_large | too_small).resized("i32")).bitcast()


def _float_to_integer(x: Value, dtype: DataType) -> Element:
    """Round a float to nearest even and saturate it. NaN becomes 0."""
    low, high = dtype.bounds
    if dtype.bits <= 16:
        element = integer(saturated(x, dtype), low, high, dtype)
        is_byte = dtype.bits == 8 and x.type == "f32"
        return replace(element, bits=x.op("saturate", "i8", dtype)) if is_byte else element
    x = at_least_bound(x, dtype).op("rint")
    fits = x < float(high + 1)  # a float holds this power of two, though it may not hold `high`
    converted = select(fits, x, 0.0).op("fptosi" if low < 0 else "fptoui", f"i{dtype.bits}")
    return stored(select(fits, converted, high), dtype)


def floating(value: Value) -> Element:
    """Return an f32 or f64 register as an element of that type."""
    return Element(F64 if value.type == "f64" else F32, value, value.bitcast())


def boolean(truth: Value) -> Element:
    """Return an i1 as an element of type bool."""
    return integer(truth.resized("i32"), 0, 1, BOOL)


def integer(value: Value, low: int, high: int, dtype: DataType) -> Element:
    """Return an integer as an element. It must lie in [low, high], and `dtype` must hold it."""
    value = value.resized(register_for(low, high), signed=True)
    bits = value.resized(Operand(dtype).register, signed=True)
    return Element(dtype, value, bits & 0xF if dtype.canonical.is_packed else bits, low, high)


def stored(bits: Value, dtype: DataType) -> Element:
    """Return the element that has these bits in memory."""
    if dtype in (F32, F64):
        return Element(dtype, bits.bitcast(), bits)
    if dtype.is_float:
        return Element(dtype, bits.op("decode", "f32", dtype.canonical), bits)
    low, high = dtype.bounds
    value = ~bits.eq(0) if dtype is BOOL else bits
    value = value.resized(register_for(low, high), signed=low < 0)
    if dtype.canonical.is_packed:  # extend the low 4 bits of the i32
        value = (value << 28).ashr(28) if low < 0 else value & 0xF
    return Element(dtype, value, bits, low, high)


def largest_finite(dtype: DataType) -> float:
    """Return the largest finite number of a floating type."""
    if dtype in (F32, F64):
        return (2 - 2**-23) * 2.0**127 if dtype is F32 else (2 - 2**-52) * 2.0**1023
    return FORMATS[dtype.canonical].largest


def least_positive(dtype: DataType) -> float:
    """Return the least positive number of a floating type."""
    if dtype in (F32, F64):
        return 2.0**-149 if dtype is F32 else 2.0**-1074
    if dtype is E8M0:  # it has no subnormals
        return 2.0**-127
    return 2.0 ** (1 - FORMATS[dtype].bias - FORMATS[dtype].mantissa_bits)


def choose(condition: Value, a: Source, b: Source, dtype: DataType) -> Element:
    """Return `a` where the condition holds and `b` elsewhere, as an element of `dtype`."""
    x, y = a.to(dtype), b.to(dtype)
    bits = select(condition, x.bits, y.bits)
    if dtype.is_float:
        return stored(bits, dtype)
    register = max(x.value.type, y.value.type, key=bits_of)
    value = select(condition, x.value.resized(register, signed=True), y.value.resized(register, signed=True))
    return replace(integer(value, min(x.low, y.low), max(x.high, y.high), dtype), bits=bits)
