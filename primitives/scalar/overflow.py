"""Finds out when exact arithmetic on integers passes the 64 bits of its compute type.

The first half of this module works on ranges, while planning, and shows that most steps cannot overflow. The
second half writes the tests that a kernel makes on each value of the other steps.

A range is the least and the greatest value that an integer may have. Every range here includes 0.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from ...memory.dtypes import S64, U64, DataType
from . import arithmetic
from .arithmetic import SHORT_EXPONENT_BITS, ScaledTerm
from .combiners import product_as_integer
from .elements import S64_MAX, Element
from .expression import Value, branch
from .functions import division
from .functions.catalogue import BINARY
from .integers import SignMagnitude, magnitude_of
from .reductions import Row, any_in_row, integer_product, sum_in_halves

IntegerRange = tuple[int, int]
_RangeRule = Callable[[IntegerRange, IntegerRange], IntegerRange]
_HUGE_BITS = 65  # 2**65 stands for any magnitude that no type holds


def span(*ranges: IntegerRange) -> IntegerRange:
    """Return the smallest range that covers all the given ones."""
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def max_magnitude(bounds: IntegerRange) -> int:
    """Return the largest magnitude in a range."""
    return max(-bounds[0], bounds[1])


def holds(dtype: DataType, bounds: IntegerRange) -> bool:
    """Return whether a type holds every integer of a range."""
    return dtype.bounds[0] <= bounds[0] and bounds[1] <= dtype.bounds[1]


def _at_corners(function: Callable[[int, int], int]) -> _RangeRule:
    """Return the rule for a function that has its extremes where each operand is 0 or an end of its range."""

    def rule(a: IntegerRange, b: IntegerRange) -> IntegerRange:
        values = [function(x, y) for x in (*a, 0) for y in (*b, 0)]
        return min(values), max(values)

    return rule


def _quotient_range(a: IntegerRange, b: IntegerRange) -> IntegerRange:
    return span(a, (-a[1], -a[0])) if b[0] < 0 else a


def _power_range(a: IntegerRange, b: IntegerRange) -> IntegerRange:
    power = max_magnitude(a) ** min(b[1], _HUGE_BITS)
    largest = max(min(power, 1 << _HUGE_BITS), 1)
    return (-largest if a[0] < 0 else 0), largest


def _bitwise_range(a: IntegerRange, b: IntegerRange) -> IntegerRange:
    """Return the range of all the integers that have no more bits than the operands."""
    low, high = span(a, b)
    limit = 1 << max(~low, high).bit_length()
    return (-limit if low < 0 else 0), limit - 1


def _and_range(a: IntegerRange, b: IntegerRange) -> IntegerRange:
    masks = [high for low, high in (a, b) if low == 0]  # an operand that is not negative bounds the result
    return (0, min(masks)) if masks else _bitwise_range(a, b)


_product_range = _at_corners(operator.mul)
# For each binary function whose result may stay in a wider compute type: its range, from its operands'.
RANGE_RULES: dict[str, _RangeRule] = {
    "add": _at_corners(operator.add),
    "sub": _at_corners(operator.sub),
    "mul": _product_range,
    "squared_diff": _at_corners(arithmetic.squared_difference.on_ints),
    "prelu": _at_corners(arithmetic.prelu.on_ints),
    "min": _at_corners(min),
    "fmin": _at_corners(min),
    "max": _at_corners(max),
    "fmax": _at_corners(max),
    "pow": _power_range,
    "div": _quotient_range,
    "floor_divide": _quotient_range,
    "remainder": lambda a, b: b,
    "fmod": lambda a, b: (max(a[0], -max_magnitude(b)), min(a[1], max_magnitude(b))),
    "bitwise_and": _and_range,
    "bitwise_or": _bitwise_range,
    "bitwise_xor": _bitwise_range,
    "right_shift": lambda a, b: a,
    "gcd": lambda a, b: (0, max(max_magnitude(a), max_magnitude(b))),
    "lcm": lambda a, b: (0, max_magnitude(a) * max_magnitude(b)),
}


def total_range(name: str, bounds: IntegerRange, count: int) -> IntegerRange:
    """Return the range of the "sum" or the "prod" of up to `count` integers of a range."""
    return _product_range(bounds, (0, count)) if name == "sum" else _power_range(bounds, (0, count))


def _is_outside(n: SignMagnitude, dtype: DataType) -> Value:
    """Return whether `dtype` does not hold an integer.

    A magnitude that has stuck at 2**64 - 1 still fits a u64, so callers test for that themselves.
    """
    low, high = dtype.bounds
    limit = n.magnitude.like(high)
    too_low = n.negative & limit.like(-low).ult(n.magnitude)
    too_high = ~n.negative & limit.ult(n.magnitude)
    return too_low | too_high


def _s64_sum_overflows(name: str, a: Element, b: Element) -> Value:
    """Return whether the "add" or the "sub" of two s64 overflows, from the sign of the wrapped result."""
    x, y = (n.value.resized("i64", signed=True) for n in (a, b))
    if name == "add":  # the sum has the sign of neither operand
        return ((x ^ (x + y)) & (y ^ (x + y))) < 0
    return ((x ^ y) & (x ^ (x - y))) < 0  # the signs differ, and the difference lacks that of x


def _sum_overflows(a: SignMagnitude, b: SignMagnitude, dtype: DataType) -> Value:
    carries = ~(a.negative ^ b.negative) & (a.magnitude + b.magnitude).ult(a.magnitude)
    return carries | _is_outside(a.plus(b), dtype)


def _product_overflows(a: SignMagnitude, b: SignMagnitude, dtype: DataType) -> Value:
    return a.product_passes_64_bits(b) | _is_outside(a.times(b), dtype)


def _power_overflows(a: SignMagnitude, b: SignMagnitude, dtype: DataType) -> Value:
    def overflows(exponent_bits: int) -> Value:
        power = a.power(b, exponent_bits)
        # No square or higher power is 2**64 - 1, so one with that magnitude has stuck there.
        return _is_outside(power, dtype) | (power.magnitude.eq(-1) & ~b.magnitude.eq(1))

    is_long = ~b.magnitude.ult(1 << SHORT_EXPONENT_BITS)
    return branch(is_long, overflows(64), overflows(SHORT_EXPONENT_BITS))


def _lcm_overflows(a: Element, b: Element, dtype: DataType) -> Value:
    cofactor = arithmetic.divide(magnitude_of(a), division.gcd(a, b, U64, False), U64)
    return _product_overflows(SignMagnitude.of(cofactor), SignMagnitude.of(magnitude_of(b)), dtype)


def overflows(name: str, a: Element, b: Element, dtype: DataType) -> Value:
    """Return whether a function of two integers has a value that `dtype`, s64 or u64, does not hold."""
    x, y = SignMagnitude.of(a), SignMagnitude.of(b)
    if name in ("add", "sub") and dtype is S64 and max(a.high, b.high) <= S64_MAX:
        return _s64_sum_overflows(name, a, b)
    if name == "add":
        return _sum_overflows(x, y, dtype)
    if name == "sub":
        return _sum_overflows(x, y.negated(), dtype)
    if name == "mul":
        return _product_overflows(x, y, dtype)
    if name == "squared_diff":
        difference = x.minus(y)
        return _product_overflows(difference, difference, dtype)
    if name == "prelu":
        return (x.negative & _product_overflows(x, y, dtype)) | (~x.negative & _is_outside(x, dtype))
    if name == "pow":
        return _power_overflows(x, y, dtype)
    if name == "lcm":
        return _lcm_overflows(a, b, dtype)
    # No other function's magnitude passes 2**64, so its result in s64 shows an overflow.
    integer_form = BINARY[name].integer_form
    assert integer_form is not None
    saturated = integer_form(a, b, S64, wrap=False)
    if dtype is U64:
        return saturated.value < 0
    return ~saturated.bits.eq(integer_form(a, b, S64, wrap=True).bits)


def does_not_fit(n: Element, dtype: DataType) -> Value:
    """Return whether `dtype` does not hold an integer."""
    return _is_outside(SignMagnitude.of(n), dtype)


def weighted_sum_overflows(terms: Sequence[ScaledTerm], dtype: DataType) -> Value:
    """Return whether `dtype` does not hold the total of `arithmetic.exact_sum`."""
    total, fits = arithmetic.long_sum(terms)
    return ~fits | _is_outside(total, dtype)


def total_overflows(name: str, x: Element, row: Row, dtype: DataType) -> Value:
    """Return whether the "sum", the "prod" or the "absmax" of a row is a value that `dtype` does not hold.

    A product of exactly 2**64 - 1 counts as an overflow, as it cannot be told from one that has stuck there.
    """
    if name == "absmax":
        return any_in_row(does_not_fit(magnitude_of(x), dtype), row)
    if name == "prod":
        product = integer_product(x, row)
        _, magnitude = product
        return magnitude.eq(-1) | _is_outside(product_as_integer(product), dtype)
    upper, _ = sum_in_halves(x, row)
    # The sum fits if `upper` fits 32 bits. The offset turns the signed test into the unsigned one.
    return ~(upper if dtype is U64 else upper + (1 << 31)).ult(1 << 32)
