"""Typed elements, and the conversions between their types."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from ...memory.dtypes import BOOL, F32, F64, S8, DataType
from .composites import FORMATS
from .expression import Operand, Value, at_least, at_most, bits_of, select
from .functions.maths import split_integer


def register_for(low: int, high: int) -> str:
    """The register of an integer in [low, high]. It is unsigned only if `high` needs the top bit of 64."""
    return "i32" if low >= -(1 << 31) and high < 1 << 31 else "i64"


@dataclass(frozen=True)
class Element:
    """A value of a data type: the number in a register, and the bits that store it.

    Both are always recorded, and whichever goes unused is dropped. That is why a move keeps every bit.
    An integer also carries bounds, so that only conversions that can overflow pay for saturation.
    """

    dtype: DataType
    value: Value
    bits: Value
    low: int = 0
    high: int = 0

    @property
    def reach(self) -> int:
        """The largest magnitude that an integer may have."""
        return max(-self.low, self.high)

    def real(self, type: str) -> Value:
        """The number in an f32 or f64 register, rounded once."""
        if self.dtype.is_float:
            return self.value.resized(type)
        return self.value.op("uitofp" if self.high >> 63 else "sitofp", type)

    def exact(self) -> Element:
        """Itself; see `Scalar`."""
        return self

    def truth(self) -> Value:
        return ~self.value.eq(0)

    def to(self, dtype: DataType) -> Element:
        if dtype is self.dtype:
            return self
        if dtype.canonical is self.dtype.canonical:
            return replace(self, dtype=dtype, bits=self.bits & 0xF)
        if dtype is BOOL:
            return boolean(self.truth())
        if not dtype.is_float:
            return _round_to_integer(self.value, dtype) if self.dtype.is_float else self._saturate(dtype)
        if dtype in (F32, F64):
            return floating(self.real(str(dtype)))
        # An integer that f32 cannot hold exactly is far past the range of most narrow types.
        exact = not self.dtype.is_float and largest_finite(dtype) < 1 << 24
        bits = (self.real("f32") if exact else self._round_to_odd()).op(
            "encode", Operand(dtype).register, dtype.canonical
        )
        return stored(bits, dtype)

    def _saturate(self, dtype: DataType) -> Element:
        least, greatest = dtype.bounds
        value = self.value
        if self.high > greatest:
            value = (
                select(value.ult(greatest), value, greatest) if self.high >> 63 else at_most(value, greatest)
            )
        if self.low < least:
            value = at_least(value, least)
        low, high = (min(max(bound, least), greatest) for bound in (self.low, self.high))
        return integer(value, low, high, dtype)

    def _round_to_odd(self) -> Value:
        """The number in f32, with the last bit set if any was lost. Rounding that again rounds once."""
        if self.dtype is F64:
            near = self.value.resized("f32")
            back = near.resized("f64")
            return _make_odd(near, abs(back) > abs(self.value), abs(back) < abs(self.value))
        if self.dtype.is_float or self.reach <= 1 << 24:
            return self.real("f32")
        magnitude = self.value if self.low >= 0 else abs(self.value)
        near = at_most(abs(self.real("f32")), 2.0 ** bits_of(magnitude.type) * (1 - 2**-24))
        back = near.op("fptoui", magnitude.type)
        odd = _make_odd(near, magnitude.ult(back), back.ult(magnitude))
        return odd if self.low >= 0 else select(self.value < 0, -odd, odd)


@dataclass(frozen=True)
class Scalar:
    """A Python number. The host passes it in whichever type the expression asks for."""

    dtype: DataType
    load: Callable[[DataType], Element]

    def real(self, type: str) -> Value:
        return self.load(F64 if type == "f64" else F32).value

    def exact(self) -> Element:
        """An integer scalar, in a type that holds it."""
        return self.load(self.dtype)

    def truth(self) -> Value:
        return self.load(BOOL).truth()

    def to(self, dtype: DataType) -> Element:
        if dtype.is_float and dtype not in (F32, F64):
            return self.load(F32).to(dtype)
        return self.load(S8 if dtype.canonical.is_packed else dtype).to(dtype)  # arguments are whole bytes


Source = Element | Scalar


def _make_odd(near: Value, too_large: Value, too_small: Value) -> Value:
    bits = near.recast() - too_large.resized("i32")
    return (bits | (too_large | too_small).resized("i32")).recast()


def _round_to_integer(x: Value, dtype: DataType) -> Element:
    low, high = dtype.bounds
    # A quarter rounds to zero. With zero itself, LLVM would drop this after a relu, and so keep a NaN.
    x = at_least(select(x.is_nan(), 0.0, x), float(low)) if low else select(x > 0.25, x, 0.25)
    if dtype.bits <= 16:
        return integer(split_integer(at_most(x, float(high)))[1], low, high, dtype)
    x, beyond = x.op("rint"), float(high + 1)
    converted = select(x < beyond, x, 0.0).op("fptosi" if low else "fptoui", f"i{dtype.bits}")
    return stored(select(x < beyond, converted, high), dtype)


def floating(value: Value) -> Element:
    return Element(F64 if value.type == "f64" else F32, value, value.recast())


def boolean(truth: Value) -> Element:
    return integer(truth.resized("i32"), 0, 1, BOOL)


def integer(value: Value, low: int, high: int, dtype: DataType) -> Element:
    """An integer known to lie in [low, high], which `dtype` holds."""
    value = value.resized(register_for(low, high), signed=True)
    bits = value.resized(Operand(dtype).register, signed=True)
    return Element(dtype, value, bits & 0xF if dtype.canonical.is_packed else bits, low, high)


def stored(bits: Value, dtype: DataType) -> Element:
    """The element that has these bits in memory."""
    if dtype in (F32, F64):
        return Element(dtype, bits.recast(), bits)
    if dtype.is_float:
        return Element(dtype, bits.op("decode", "f32", dtype.canonical), bits)
    low, high = dtype.bounds
    value = (~bits.eq(0) if dtype is BOOL else bits).resized(register_for(low, high), signed=low < 0)
    if dtype.canonical.is_packed:
        value = (value << 28).ashr(28) if low else value & 0xF
    return Element(dtype, value, bits, low, high)


def largest_finite(dtype: DataType) -> float:
    if dtype in (F32, F64):
        return (2 - 2**-23) * 2.0**127 if dtype is F32 else (2 - 2**-52) * 2.0**1023
    return FORMATS[dtype.canonical].largest


def choose(condition: Value, a: Source, b: Source, dtype: DataType) -> Element:
    x, y = a.to(dtype), b.to(dtype)
    bits = select(condition, x.bits, y.bits)
    if dtype.is_float:
        return stored(bits, dtype)
    values = (element.value.resized(max(x.value.type, y.value.type), signed=True) for element in (x, y))
    return replace(
        integer(select(condition, *values), min(x.low, y.low), max(x.high, y.high), dtype), bits=bits
    )
