"""The operations that only some hardware has, written out in basic operations for the rest.

`decode` turns the bits of a narrow float, which is one of fewer than 32 bits, into an f32. `encode` rounds an
f32 to such bits, which are called its code. The literal of both is the narrow type. `exp2` is a quick 2**x
in f32. `mulhi` is the upper half of an unsigned product, and `mulwide` the whole product of two i32, as an
i64. `larger` is the greater of two floats, or the first if the second is NaN. The first is never NaN, and of
two zeros either may be given. `pair` joins two i16 in an i32, the first in its low half. `saturate` gives
the bits of `saturated`, for an f32 and the 8-bit type that is its literal. For `random`, see `philox`.

An f32 has a sign bit, 8 bits of exponent with a bias of 127, and 23 bits of mantissa.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...memory.dtypes import BF16, E8M0, F4_E2M1, F8_E4M3, F8_E5M2, F16, DataType
from .expression import Value, at_least, at_most, bits_of, select
from .functions.maths import polynomial, round_to_integer
from .philox import expand_random

OPERATIONS = "decode", "encode", "exp2", "larger", "mulhi", "mulwide", "pair", "random", "saturate"


class NarrowFloatFormat(NamedTuple):
    """The encoding of a float of fewer than 32 bits."""

    mantissa_bits: int
    bias: int  # of the exponent
    largest: float  # finite value
    infinity_code: int | None
    nan_code: int | None


FORMATS = {
    F16: NarrowFloatFormat(10, 15, 65504.0, 0x7C00, 0x7E00),
    BF16: NarrowFloatFormat(7, 127, (2 - 2**-7) * 2.0**127, 0x7F80, 0x7FC0),
    F8_E5M2: NarrowFloatFormat(2, 15, 57344.0, 0x7C, 0x7E),
    F8_E4M3: NarrowFloatFormat(3, 7, 448.0, None, 0x7F),
    F4_E2M1: NarrowFloatFormat(1, 1, 6.0, None, None),
    E8M0: NarrowFloatFormat(0, 127, 2.0**127, None, 0xFF),
}

_F32_EXPONENT_MASK = 0x7F800000
_LOW_32_BITS = 0xFFFFFFFF
# The minimax polynomial for 2**r on [-0.5, 0.5], with a relative error of 1e-7.
_EXP2 = (1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151264, 0.0013264729)


def expand(op: str, args: Sequence[Value], literal: object) -> Value:
    """Apply one of `OPERATIONS` by means of basic operations."""
    if op == "exp2":
        return _exp2(*args)
    if op == "larger":
        return at_least(*args)
    if op == "mulhi":
        return high_product(*args)
    if op == "mulwide":
        return args[0].resized("i64") * args[1].resized("i64")
    if op == "pair":
        return args[0].resized("i32") + (args[1].resized("i32") << 16)
    if op == "random":
        return expand_random(*args)
    assert isinstance(literal, DataType)
    (x,) = args
    if op == "decode":
        return _decode(x, literal)
    if op == "saturate":
        return saturated(x, literal).resized("i8")
    return _encode(x, literal).resized(f"i{8 * literal.width}")


def at_least_bound(x: Value, dtype: DataType) -> Value:
    """Return a float raised to about an integer type's least value, or about 0 if it is NaN."""
    low, _ = dtype.bounds
    # A quarter rounds to zero. With zero itself, LLVM would drop the select after a relu, and so keep a NaN.
    return at_least(select(x.is_nan(), 0.0, x), float(low)) if low < 0 else select(x > 0.25, x, 0.25)


def saturated(x: Value, dtype: DataType) -> Value:
    """Round a float to nearest even, and saturate it to an integer type of up to 16 bits. NaN becomes 0."""
    _, high = dtype.bounds
    _, rounded = round_to_integer(at_most(at_least_bound(x, dtype), float(high)))
    return rounded


def high_product(a: Value, b: Value, *, partial: Callable[[Value], Value] = lambda x: x) -> Value:
    """Return the upper half of the unsigned product of two i16, i32 or i64 values.

    An i64 is multiplied in 32-bit halves. The product of the low halves passes through `partial`, with which
    an engine can keep its compiler from recognising the idiom.
    """
    if a.type != "i64":
        bits = bits_of(a.type)
        return ((a.resized(f"i{2 * bits}") * b.resized(f"i{2 * bits}")) >> bits).resized(a.type)
    mask = _LOW_32_BITS
    middle = (a >> 32) * (b & mask) + (partial((a & mask) * (b & mask)) >> 32)
    upper = (a >> 32) * (b >> 32) + (middle >> 32)
    other_middle = (a & mask) * (b >> 32) + (middle & mask)
    return upper + (other_middle >> 32)


def _exp2(x: Value) -> Value:
    """Return 2**x in f32 for x <= 128, within 3 ULP. It may flush below 2**-126, or overflow above 2**127."""
    x = at_least(x, -127.0)
    magic = 1.5 * 2**23 + 127  # adding it rounds x to an integer, and leaves x + 127 in the low bits
    shifted = x + magic
    fraction = x - (shifted - magic)
    return polynomial(fraction, _EXP2) * (shifted.bitcast() << 23).bitcast()


def _decode(bits: Value, dtype: DataType) -> Value:
    if dtype is BF16:  # the upper half of an f32
        return (bits.resized("i32") << 16).bitcast()
    if dtype is E8M0:  # the exponent of an f32, except that code 0 is the subnormal 2**-127
        code = bits.resized("i32")
        return select(code.eq(0xFF), math.nan, select(code.eq(0), 1 << 22, code << 23).bitcast())
    if dtype is F16:
        return _decode_f16(bits.resized("i32"))
    return _decode_by_way_of_f16(bits, dtype)


def _decode_f16(code: Value) -> Value:
    magnitude = code & 0x7FFF
    # The fields move up by 23 - 10 bits. The exponent gains 127 - 15, or 255 - 31 for an infinity or a NaN.
    normal = (magnitude << 13) + select(magnitude < 0x7C00, code.like(112 << 23), 224 << 23)
    subnormal = (magnitude.op("sitofp", "f32") * 2.0**-24).bitcast()
    unsigned = select(magnitude < 0x400, subnormal, normal)
    return (unsigned | ((code & 0x8000) << 16)).bitcast()


def _decode_by_way_of_f16(bits: Value, dtype: DataType) -> Value:
    """Line the fields up with those of an f16, whose subnormals then are this type's, and undo the bias."""
    encoding = FORMATS[dtype]
    f16_code = bits.resized("i16") << (16 - dtype.bits)
    exponent_bits = dtype.bits - 1 - encoding.mantissa_bits
    missing_bits = 5 - exponent_bits  # of an f16's exponent; they are inserted as zeros, after the sign
    if missing_bits:
        f16_code = f16_code.ashr(missing_bits) & (0x8000 | (0x7FFF >> missing_bits))
    if dtype is F8_E4M3:  # its NaN has all seven bits set
        f16_code = select((f16_code & 0x3F80).eq(0x3F80), -1, f16_code)
    value = f16_code.op("decode", "f32", F16)
    return value * 2.0 ** (15 - encoding.bias) if missing_bits else value


def _encode(x: Value, dtype: DataType) -> Value:
    """Return an i32 whose low bits are the code of x. The caller drops the others."""
    encoding, bits = FORMATS[dtype], x.bitcast()
    if dtype is BF16:  # round the upper half to nearest even
        return select(x.is_nan(), -1, bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    if dtype is E8M0:
        # As in ml_dtypes, a tie goes up, and what is not positive is NaN.
        code = select(x < 1.5 * 2.0**-127, 0, at_most((bits + (1 << 22)) >> 23, 0xFE))
        return select(x > 0.0, code, 0xFF)
    code = _encode_magnitude(abs(x), encoding)
    if dtype.is_packed:
        code = code & 0xF
    sign_bit = 1 << (dtype.bits - 1)
    sign = (bits >> (32 - dtype.bits)) & sign_bit
    if encoding.nan_code is None:  # as in ml_dtypes, NaN becomes the zero of the other sign
        return select(x.is_nan(), sign ^ sign_bit, code | sign)
    return select(x.is_nan(), encoding.nan_code, code) | sign


def _encode_magnitude(magnitude: Value, encoding: NarrowFloatFormat) -> Value:
    """Return an i32 whose low bits are the code of an f32 that is not negative.

    Adding a power of two so large that one ULP of the sum is one step of the narrow type makes the adder
    round, whether the result is normal or not. For 1.3 in f8_e4m3 that power is 2**20, and the sum lies 10
    steps of 1/8 above it. Had all steps from zero been 1/8, the code would be 10; the finer steps below 1 add
    48 codes. That number is put in the low bits of the power beforehand, so those of the sum are the code 58.
    """
    # A type with no infinity saturates. In any other, the next power of two gets the code of infinity.
    limit = encoding.largest if encoding.infinity_code is None else 2.0 ** (encoding.bias + 1)
    magnitude = at_most(magnitude, limit)
    dropped_bits = 23 - encoding.mantissa_bits
    least_exponent = (128 - encoding.bias) << 23  # of the narrow type's normal numbers, as an f32 has it
    exponent = at_least(magnitude.bitcast() & _F32_EXPONENT_MASK, least_exponent)
    # The power is exponent + (dropped_bits << 23), and the codes (exponent - least_exponent) >> dropped_bits.
    constant_terms = (dropped_bits << 23) - (least_exponent >> dropped_bits)
    magic = exponent + (exponent >> dropped_bits) + constant_terms
    return (magnitude + magic.bitcast()).bitcast()
