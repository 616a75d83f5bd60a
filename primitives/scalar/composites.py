"""The operations that some hardware has, written out in basic ones for the rest.

`decode` turns the bits of a float narrower than f32 into an f32, and `encode` rounds an f32 to them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...memory.dtypes import BF16, E8M0, F4_E2M1, F8_E4M3, F8_E5M2, F16, DataType
from .expression import Value, at_least, at_most, select
from .functions.maths import polynomial


class Format(NamedTuple):
    mantissa: int
    bias: int
    largest: float
    infinity: int | None  # its code
    nan: int | None


FORMATS = {
    F16: Format(10, 15, 65504.0, 0x7C00, 0x7E00),
    BF16: Format(7, 127, (2 - 2**-7) * 2.0**127, 0x7F80, 0x7FC0),
    F8_E5M2: Format(2, 15, 57344.0, 0x7C, 0x7E),
    F8_E4M3: Format(3, 7, 448.0, None, 0x7F),
    F4_E2M1: Format(1, 1, 6.0, None, None),
    E8M0: Format(0, 127, 2.0**127, None, 0xFF),
}

# Minimax for 2**r on [-0.5, 0.5], with a relative error of 1e-7.
_EXP2 = (1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151264, 0.0013264729)


OPERATIONS = "decode", "encode", "exp2", "mulhi"


def expand(op: str, args: Sequence[Value], literal: Any) -> Value:
    if op in ("exp2", "mulhi"):
        return _exp2(*args) if op == "exp2" else high_product(*args)
    (x,) = args
    return _decode(x, literal) if op == "decode" else _encode(x, literal).resized(f"i{8 * literal.width}")


def high_product(a: Value, b: Value, *, partial: Callable[[Value], Value] = lambda x: x) -> Value:
    """The upper half of an unsigned product. One of its partial products passes through `partial`."""
    digit = 0xFFFFFFFF
    if a.type == "i32":
        return (a.resized("i64") * b.resized("i64") >> 32).resized("i32")
    middle = (a >> 32) * (b & digit) + (partial((a & digit) * (b & digit)) >> 32)
    return (a >> 32) * (b >> 32) + (middle >> 32) + ((a & digit) * (b >> 32) + (middle & digit) >> 32)


def _exp2(x: Value) -> Value:
    """2**x in f32 for x <= 128, within 3 ULP. It may flush below 2**-126, and overflow above 2**127."""
    x = at_least(x, -127.0)
    magic = 1.5 * 2**23 + 127  # adding it rounds, and leaves the biased exponent in the low bits
    shifted = x + magic
    return polynomial(x - (shifted - magic), _EXP2) * (shifted.recast() << 23).recast()


def _decode(bits: Value, dtype: DataType) -> Value:
    if dtype is BF16:
        return (bits.resized("i32") << 16).recast()
    if dtype is E8M0:
        code = bits.resized("i32")
        return select(code.eq(0xFF), math.nan, select(code.eq(0), 1 << 22, code << 23).recast())
    if dtype is F16:
        code = bits.resized("i32")
        magnitude = code & 0x7FFF
        normal = (magnitude << 13) + select(magnitude < 0x7C00, code.like(112 << 23), 224 << 23)
        subnormal = (magnitude.op("sitofp", "f32") * 2.0**-24).recast()
        return (select(magnitude < 0x400, subnormal, normal) | (code & 0x8000) << 16).recast()
    # Line the fields up with those of an f16, whose subnormals then are this type's, and undo the bias.
    form, size = FORMATS[dtype], dtype.bits
    half = bits.resized("i16") << 16 - size
    spare = 5 - (size - 1 - form.mantissa)
    if spare:
        half = half.ashr(spare) & (0x8000 | 0x7FFF >> spare)
    if dtype is F8_E4M3:
        half = select((half & 0x3F80).eq(0x3F80), -1, half)
    value = half.op("decode", "f32", F16)
    return value * 2.0 ** (15 - form.bias) if spare else value


def _encode(x: Value, dtype: DataType) -> Value:
    form, bits = FORMATS[dtype], x.recast()
    if dtype is BF16:
        return select(x.is_nan(), -1, bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    if dtype is E8M0:
        # As in ml_dtypes, a tie goes up, and what is not positive is NaN.
        code = select(x < 1.5 * 2.0**-127, 0, at_most(bits + (1 << 22) >> 23, 0xFE))
        return select(x > 0.0, code, 0xFF)
    # Adding a power of two so large that one ULP of the sum is one step of the narrow type makes the
    # adder round, normal or not. For 1.3 in f8_e4m3 it is 2**20, and the sum lies 10 steps of 1/8 above.
    # The codes of the lower binades, 48 there, ride in its low bits, which then are the whole code.
    limit = form.largest if form.infinity is None else 2.0 ** (form.bias + 1)
    magnitude, dropped, least = at_most(abs(x), limit), 23 - form.mantissa, 128 - form.bias << 23
    exponent = at_least(magnitude.recast() & 0x7F800000, least)
    magic = exponent + (exponent >> dropped) + ((dropped << 23) - (least >> dropped))
    code = (magnitude + magic.recast()).recast()
    code, sign_bit = code & 0xF if dtype.is_packed else code, 1 << dtype.bits - 1
    sign = bits >> 32 - dtype.bits & sign_bit
    if form.nan is None:  # as in ml_dtypes, NaN becomes the zero of the other sign
        return select(x.is_nan(), sign ^ sign_bit, code | sign)
    return select(x.is_nan(), form.nan, code) | sign
