"""The arithmetic of scatters that combine their terms, in integers, so that no order changes a bit.

Each element of the destination has an *accumulator*, which starts as zero. A term either is added to that, or
replaces it if it is greater. A wide accumulator is several *limbs* of 64 bits, which are added separately.

A sum of floats takes two passes. The first finds the greatest exponent among an element's terms. The second
scales each term by that, cuts it into limbs of `limb_bits` bits, and adds those. Limbs have room for the
carries of all the terms. With two limbs of 4 bits and a greatest term of 6.0, the terms are scaled by 2. So
1.3 is 2.6, or 3 - 6/16, and its limbs are 3 and -6.

Each function here gives one element from those of its sources, and then takes constants.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ...memory.dtypes import F64, S64, U32, U64, DataType
from .combiners import least_signed
from .elements import S64_MAX, Element, Source, choose, floating, register_for, stored
from .expression import Value, at_least, select
from .integers import LOW_32_BITS, wrapped
from .reductions import float_result, from_sort_key, integer_from_halves, sort_key

MAX_TERMS = (1 << 31) - 1  # of one scatter, for any element
_MANTISSA_BITS = {"f32": 23, "f64": 52}
_INFINITE_EXPONENT = {"f32": 0xFF, "f64": 0x7FF}  # the exponent field of the infinities and of NaN
_ROUNDER = 1.5 * 2.0**52  # An f64 that is added to this is rounded to an integer, which its low bits hold.


class FixedPoint(NamedTuple):
    """The form of the accumulators of a sum of floats."""

    register: str  # of the terms: "f32" or "f64"
    limbs: int
    limb_bits: int

    @staticmethod
    def for_terms(register: str, count: int) -> FixedPoint:
        """Return the fewest limbs with which rounding so many terms loses under 8 ULP of the greatest."""
        if register == "f32":
            return FixedPoint(register, 1, 41) if count <= 1 << 21 else FixedPoint(register, 2, 31)
        return FixedPoint(register, 2, 37) if count <= 1 << 25 else FixedPoint(register, 3, 31)

    def power_of_two(self, exponent_field: Value) -> Value:
        """Return the float that has this exponent field, and no mantissa."""
        return (exponent_field.resized("i" + self.register[1:]) << _MANTISSA_BITS[self.register]).bitcast()


def exponent_field(term: Source, form: FixedPoint) -> Element:
    """Return a term's exponent field, which is raised to 1 so that 0 means an element with no terms."""
    field = abs(term.as_float(form.register)).bitcast() >> _MANTISSA_BITS[form.register]
    return stored(at_least(field.resized("i32"), 1), U32)


def _rounded(x: Value) -> tuple[Value, Value]:
    """Return the nearest integer to a float of under 51 bits, both as a float and as an i64."""
    if x.type == "f32":
        return x.op("rint"), x.op("rint").op("fptosi", "i64")
    shifted = x + _ROUNDER
    return shifted - _ROUNDER, shifted.bitcast() - x.like(_ROUNDER).bitcast()


def float_limb(term: Source, greatest_exponent: Source, form: FixedPoint, limb: int) -> Element:
    """Return one limb of a term, counting from the highest.

    Where some term is not finite, the first limb counts instead: +inf in its low half, -inf in its high half,
    and NaN in both.
    """
    x, exponent = term.as_float(form.register), greatest_exponent.as_element().bits
    infinite_exponent = _INFINITE_EXPONENT[form.register]
    is_counting = exponent.eq(infinite_exponent)
    # One factor could be out of range, so there are two.
    scaled = select(is_counting, 0.0, x) * form.power_of_two(infinite_exponent - exponent)
    scaled = scaled * 2.0 ** (form.limb_bits - 2)
    for _ in range(limb):
        scaled = (scaled - _rounded(scaled)[0]) * 2.0**form.limb_bits
    _, bits = _rounded(scaled)
    if limb == 0:
        counts = (~(x < math.inf)).resized("i64") | ((~(x > -math.inf)).resized("i64") << 32)
        bits = select(is_counting, counts, bits)
    return stored(bits, S64)


def _float_total(limbs: list[Value], exponent: Value, form: FixedPoint) -> Value:
    """Return the sum that an accumulator holds. The carries go first, so that its limbs cannot cancel."""
    limbs = list(limbs)
    for n in reversed(range(1, form.limbs)):
        carry = (limbs[n] + (1 << (form.limb_bits - 1))).ashr(form.limb_bits)
        limbs[n] -= carry << form.limb_bits
        limbs[n - 1] += carry
    total = limbs[-1].op("sitofp", form.register)
    for limb in reversed(limbs[:-1]):
        total = limb.op("sitofp", form.register) + total * 2.0**-form.limb_bits
    return total * 2.0 ** (1 - form.limb_bits) * form.power_of_two(exponent)


def plus_float_sum(old: Source, greatest_exponent: Source, *limbs: Source, form: FixedPoint) -> Element:
    """Return an element of the destination plus the sum of its terms, or as it is if it has none."""
    exponent, words = greatest_exponent.as_element().bits, [limb.as_element().bits for limb in limbs]
    finite = _float_total(words, exponent, form)
    infinite = select((words[0] & LOW_32_BITS).eq(0), finite.like(0.0), math.inf)
    infinite -= select((words[0] >> 32).eq(0), finite.like(0.0), math.inf)
    total = select(exponent.eq(_INFINITE_EXPONENT[form.register]), infinite, finite)
    return choose(exponent.eq(0), old, float_result(old.as_float(form.register) + total), old.dtype)


def plus_unless_zero(old: Source, total: Source) -> Element:
    """Return an element of the destination plus a float. It keeps its bits if that is zero."""
    addend = total.as_element().value
    return choose(addend.eq(0.0), old, floating(old.as_float(addend.type) + addend), old.dtype)


def _halves(number: Element) -> tuple[Value, Value]:
    value = number.value.resized("i64", signed=True)
    return value >> 32 if number.high > S64_MAX else value.ashr(32), value & LOW_32_BITS


def whole_limb(term: Source) -> Element:
    """Return the one limb of an integer whose sums fit 64 bits, or may wrap."""
    return stored(term.as_element().value.resized("i64", signed=True), S64)


def half_limb(term: Source, limb: int) -> Element:
    """Return the upper or the lower 32 bits of an integer, as limb 0 or 1."""
    return stored(_halves(term.as_element())[limb], S64)


def plus_integer_sum(old: Source, *limbs: Source) -> Element:
    """Return an element of the destination plus the sum of its terms, which saturates only then."""
    if len(limbs) == 1:
        upper, lower = _halves(limbs[0].as_element())
    else:
        upper, lower = (limb.as_element().bits for limb in limbs)
    old_upper, old_lower = _halves(old.as_element())
    lower += old_lower
    total, _ = integer_from_halves(upper + old_upper + (lower >> 32), lower, is_signed=True)
    return total.to(old.dtype)


def wrapped_term(term: Source, into: DataType) -> Element:
    """Return the low bits of an integer, to add to an element of the destination itself."""
    return wrapped(whole_limb(term).bits, into)


def plus_wrapping_sum(old: Source, limb: Source) -> Element:
    """Return the low bits of an element of the destination plus the sum of its terms."""
    return wrapped(whole_limb(old).bits + limb.as_element().bits, old.dtype)


def key_type(dtype: DataType) -> DataType:
    """Return the type of the `extreme_key` of a type's elements."""
    is_wide = dtype is F64 if dtype.is_float else register_for(*dtype.bounds) == "i64"
    return U64 if is_wide else U32


def extreme_key(term: Source, dtype: DataType, least: bool) -> Element:
    """Return an unsigned integer that is greatest for NaN, and next for the greatest or `least` number."""
    key = sort_key(stored(term.to(dtype).bits, dtype), least)
    return stored(key ^ least_signed(key.type), key_type(dtype))


def with_extreme(old: Source, greatest_key: Source, least: bool) -> Element:
    """Return the greater or the lesser of an element of the destination and the extreme of its terms."""
    dtype, key = old.dtype, greatest_key.as_element().bits
    full_range = stored(old.as_element().bits, dtype)
    extreme = from_sort_key(key ^ least_signed(key.type), full_range, least)
    return choose(extreme_key(old, dtype, least).bits.ult(key), extreme, old, dtype)
