"""Stochastic rounding, which picks one of a number's two neighbours in a narrower type at random.

Let the magnitude lie a *fraction* f of the way from the smaller neighbour to the larger. With a random 32-bit
word w, it goes to the larger if `f + w / 2**32 >= 1`. That has the probability f, less at most 2**-32, and
never moves a value that the type holds. After a type's largest finite number comes the next power of two,
which then overflows as in any conversion.
"""

from __future__ import annotations

from ...memory.dtypes import BF16, BOOL, E8M0, F32, F64, DataType
from .composites import FORMATS
from .elements import Element, floating, least_positive, stored
from .expression import Value, at_least, at_most, bits_of, select
from .functions.maths import FLOAT_FIELDS, copy_sign, floor, power_of_two


def _carries(fraction_bits: Value, word: Value) -> Value:
    """Return whether the first 32 bits of a fraction, added to the random word, reach 1."""
    return (~word).ult(fraction_bits)


def _round_magnitude(magnitude: Value, word: Value) -> Value:
    """Round a float that is not negative to a whole number. An infinity or a NaN stays as it is."""
    whole = floor(magnitude)
    fraction = magnitude - whole
    fraction_bits = (select(fraction > 0.0, fraction, 0.0) * 2.0**32).op("fptoui", "i32")
    return select(_carries(fraction_bits, word), whole + 1.0, whole)


def round_to_whole(x: Value, word: Value) -> Value:
    """Round a float stochastically to a whole number, in the same type of register."""
    return copy_sign(_round_magnitude(abs(x), word), x)


def _mantissa_bits(dtype: DataType) -> int:
    """Return the bits of a floating type's mantissa, without the leading 1."""
    return FLOAT_FIELDS[str(dtype)].mantissa_bits if dtype in (F32, F64) else FORMATS[dtype].mantissa_bits


def _round_to_bf16(x: Value, word: Value) -> Element:
    """Round an f32, whose low half is just the fraction."""
    rounded = select(x.is_nan(), -1, x.bitcast() + (word >> 16))
    return stored((rounded >> 16).resized("i16"), BF16)


def _round_float(x: Value, dtype: DataType, word: Value) -> Value:
    """Round a float to the values of a narrower floating type, and return it in the same type of register.

    The number is divided by the *step* between its neighbours, which is exact, and rounded to a whole number.
    1.3 in f8_e4m3 is 10.4 steps of 1/8, and so becomes 10/8 or 11/8.
    """
    mantissa_bits, bias = FLOAT_FIELDS[x.type]
    magnitude = abs(x)
    leading_power = ((magnitude.bitcast() >> mantissa_bits) << mantissa_bits).bitcast()
    step = leading_power * 2.0 ** -_mantissa_bits(dtype)
    step = at_most(at_least(step, least_positive(dtype)), 2.0 ** (bias - 1))
    reciprocal = (step.bitcast().like(2 * bias << mantissa_bits) - step.bitcast()).bitcast()
    return copy_sign(_round_magnitude(magnitude * reciprocal, word) * step, x)


def _round_integer(x: Element, dtype: DataType, word: Value) -> Value:
    """Round an integer to the values of a floating type, and return it as an f32, or as an f64 for f64."""
    register = "f64" if dtype is F64 else "f32"
    value = x.value.resized("i64", signed=True)
    magnitude = abs(value) if x.low < 0 else value
    # With the bit after its leading one cleared, the magnitude cannot round up to the next power of two.
    as_f32 = (magnitude & ~(magnitude >> 1)).op("uitofp", "f32")
    exponent = (as_f32.bitcast() >> FLOAT_FIELDS["f32"].mantissa_bits) - FLOAT_FIELDS["f32"].bias
    dropped_bits = at_least(exponent - _mantissa_bits(dtype), 0).resized("i64")
    fraction = magnitude << (63 - dropped_bits) << 1  # One shift by 64 would be undefined.
    steps = (magnitude >> dropped_bits) + _carries((fraction >> 32).resized("i32"), word).resized("i64")
    rounded = steps.op("sitofp", register) * power_of_two(dropped_bits.resized(f"i{bits_of(register)}"))
    return select(value < 0, -rounded, rounded) if x.low < 0 else rounded


def round_stochastically(x: Element, dtype: DataType, word: Value) -> Element:
    """Convert an element as `Element.to` does, but round by the random word, and not to nearest."""
    target = dtype.canonical
    if target in (x.dtype.canonical, BOOL) or not (x.dtype.is_float or target.is_float):
        return x.to(dtype)
    if not target.is_float:
        return floating(round_to_whole(x.value, word)).to(dtype)
    if not x.dtype.is_float:
        is_exact = x.max_magnitude <= 2 << _mantissa_bits(target)
        return (x if is_exact else floating(_round_integer(x, target, word))).to(dtype)
    value = x.value
    if target is F64 or (target is F32 and value.type == "f32"):
        return x.to(dtype)
    if target is BF16 and value.type == "f32":
        return _round_to_bf16(value, word)
    if target is E8M0:  # Its least step is subnormal in f32, and it has no zero to round down to.
        value = value.resized("f64")
        value = select(value > 0.0, at_least(value, least_positive(E8M0)), value)
    return floating(_round_float(value, target, word).resized("f32")).to(dtype)
