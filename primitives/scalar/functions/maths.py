"""The building blocks of the functions of floats: polynomials, rounding, signs and powers of two."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..expression import Value, fma, select
from .coefficients import Fit


class FloatFields(NamedTuple):
    """The widths of the fields of an f32 or an f64."""

    mantissa_bits: int  # as stored, without the leading 1
    bias: int  # of the exponent; it is also the largest exponent


FLOAT_FIELDS = {"f32": FloatFields(23, 127), "f64": FloatFields(52, 1023)}


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial by Horner's rule. The constant term comes first."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def odd_series(r: Value, square: Value, fit: Fit) -> Value:
    """Return r + r**3 * P(r**2), where `square` is r**2 and `fit` holds P."""
    return fma(polynomial(square, fit[r.type]), r * square, r)


def round_to_integer(x: Value, factor: float = 1.0) -> tuple[Value, Value]:
    """Return x * factor rounded to nearest even, both as a float and as an integer of the same width.

    Its magnitude must be under 2**22 in f32, and 2**51 in f64. In f32, the floats around 1.5 * 2**23 are 1
    apart. So 2.7 + 1.5 * 2**23 rounds to 3 + 1.5 * 2**23, whose bits are those of 1.5 * 2**23 plus 3.
    """
    magic = x.like(1.5 * 2 ** FLOAT_FIELDS[x.type].mantissa_bits)
    shifted = x + magic if factor == 1 else fma(x, factor, magic)
    return shifted - magic, shifted.bitcast() - magic.bitcast()


def floor(x: Value) -> Value:
    nearest = x.op("rint")
    return select(nearest > x, nearest - 1.0, nearest)


def power_of_two(exponent: Value) -> Value:
    """Return 2**exponent, as a float that is as wide as the integer `exponent`. It must be normal."""
    mantissa_bits, bias = FLOAT_FIELDS["f" + exponent.type[1:]]
    return ((exponent + bias) << mantissa_bits).bitcast()


def times_power_of_two(x: Value, exponent: Value) -> Value:
    """Return x * 2**exponent, for x near 1. Two steps reach the subnormals and the largest floats."""
    half = exponent.ashr(1)
    return x * power_of_two(half) * power_of_two(exponent - half)


def sign_mask(like: Value) -> Value:
    """Return the integer that has only the sign bit of a float's type."""
    return like.like(-0.0).bitcast()


def copy_sign(magnitude: Value, source: Value) -> Value:
    """Return `magnitude`, whose sign bit must be clear, with the sign of `source`."""
    return (magnitude.bitcast() | (source.bitcast() & sign_mask(source))).bitcast()


def flip_sign(x: Value, bits: Value) -> Value:
    """Return x, negated where the top bit of the integer `bits` is set."""
    return (x.bitcast() ^ (bits & sign_mask(x))).bitcast()
