"""When exact arithmetic on integers leaves the 64 bits that carry it: by ranges, and value by value.

A range is the least and the greatest value that an integer may have. Each here includes 0.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from ...memory.dtypes import S64, U64, DataType
from . import arithmetic
from .arithmetic import Wide
from .elements import Element
from .expression import Value, branch
from .functions import division
from .functions.catalogue import BINARY
from .reductions import Row

IntegerRange = tuple[int, int]
_HUGE = 1 << 65  # stands for any magnitude that no type holds


def span(*ranges: IntegerRange) -> IntegerRange:
    """Return the range that covers these."""
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def reach(of: IntegerRange) -> int:
    return max(-of[0], of[1])


def holds(dtype: DataType, of: IntegerRange) -> bool:
    return dtype.bounds[0] <= of[0] and of[1] <= dtype.bounds[1]


def _at_corners(function: Callable[[int, int], int]) -> Callable[[IntegerRange, IntegerRange], IntegerRange]:
    def bounds(a: IntegerRange, b: IntegerRange) -> IntegerRange:
        values = [function(x, y) for x in (*a, 0) for y in (*b, 0)]
        return min(values), max(values)

    return bounds


def _quotient_range(a: IntegerRange, b: IntegerRange) -> IntegerRange:
    return span(a, (-a[1], -a[0])) if b[0] < 0 else a


def _power_range(a: IntegerRange, b: IntegerRange) -> IntegerRange:
    largest = max(min(reach(a) ** min(b[1], 65), _HUGE), 1)
    return -largest if a[0] < 0 else 0, largest


def _bits_range(a: IntegerRange, b: IntegerRange) -> IntegerRange:
    low, high = span(a, b)
    size = 1 << max(~low, high).bit_length()
    return -size if low < 0 else 0, size - 1


def _and_range(a: IntegerRange, b: IntegerRange) -> IntegerRange:
    masks = [high for low, high in (a, b) if low == 0]
    return (0, min(masks)) if masks else _bits_range(a, b)


_product_range = _at_corners(operator.mul)
# The range of each function of two integers whose result may be carried, from those of its operands.
RANGES: dict[str, Callable[[IntegerRange, IntegerRange], IntegerRange]] = {
    "add": _at_corners(operator.add),
    "sub": _at_corners(operator.sub),
    "mul": _product_range,
    "squared_diff": _at_corners(arithmetic.squared_difference.bounds),
    "prelu": _at_corners(arithmetic.prelu.bounds),
    **dict.fromkeys(("min", "fmin"), _at_corners(min)),
    **dict.fromkeys(("max", "fmax"), _at_corners(max)),
    "pow": _power_range,
    "div": _quotient_range,
    "floor_divide": _quotient_range,
    "remainder": lambda a, b: b,
    "fmod": lambda a, b: (max(a[0], -reach(b)), min(a[1], reach(b))),
    "bitwise_and": _and_range,
    "bitwise_or": _bits_range,
    "bitwise_xor": _bits_range,
    "right_shift": lambda a, b: a,
    "gcd": lambda a, b: (0, max(reach(a), reach(b))),
    "lcm": lambda a, b: (0, reach(a) * reach(b)),
}


def total_range(name: str, of: IntegerRange, count: int) -> IntegerRange:
    """Return the range of the "sum" or the "prod" of up to `count` integers."""
    return _product_range(of, (0, count)) if name == "sum" else _power_range(of, (0, count))


def _is_outside(n: Wide, dtype: DataType) -> Value:
    """A magnitude that has stuck at 2**64 - 1 still fits a u64, so callers test for that themselves."""
    low, high = dtype.bounds
    limit = n.magnitude.like(high)
    return n.negative & limit.like(-low).ult(n.magnitude) | ~n.negative & limit.ult(n.magnitude)


def _sum_overflows(a: Wide, b: Wide, dtype: DataType) -> Value:
    carries = ~(a.negative ^ b.negative) & (a.magnitude + b.magnitude).ult(a.magnitude)
    return carries | _is_outside(a.plus(b), dtype)


def _product_overflows(a: Wide, b: Wide, dtype: DataType) -> Value:
    return a.product_passes_64_bits(b) | _is_outside(a.times(b), dtype)


def _power_overflows(a: Wide, b: Wide, dtype: DataType) -> Value:
    """No square or higher power is 2**64 - 1, so one with that magnitude has stuck there."""

    def overflows(bits: int) -> Value:
        power = a.power(b, bits)
        return _is_outside(power, dtype) | power.magnitude.eq(-1) & ~b.magnitude.eq(1)

    return branch(~b.magnitude.ult(8), overflows(7), overflows(3))


def overflows(name: str, a: Element, b: Element, dtype: DataType) -> Value:
    """Return whether a function of two integers has a value that `dtype`, s64 or u64, does not hold."""
    x, y = Wide.of(a, False), Wide.of(b, False)
    whole = BINARY[name].whole
    assert whole is not None
    if name in ("add", "sub") and dtype is S64 and not max(a.high, b.high) >> 63:
        first, second = (n.value.resized("i64", signed=True) for n in (a, b))
        if name == "add":  # the sum has the sign of neither operand
            return (first ^ first + second) & (second ^ first + second) < 0
        return (first ^ second) & (first ^ first - second) < 0
    if name in ("add", "sub"):
        return _sum_overflows(x, y if name == "add" else y._replace(negative=~y.negative), dtype)
    if name == "mul":
        return _product_overflows(x, y, dtype)
    if name == "squared_diff":
        return _product_overflows(x.minus(y), x.minus(y), dtype)
    if name == "prelu":
        return x.negative & _product_overflows(x, y, dtype) | ~x.negative & _is_outside(x, dtype)
    if name == "pow":
        return _power_overflows(x, y, dtype)
    if name == "lcm":
        share = arithmetic.divide(arithmetic.unsigned(a), division.gcd(a, b, U64, False), U64)
        return _product_overflows(Wide.of(share, False), Wide.of(arithmetic.unsigned(b), False), dtype)
    # No other function's magnitude passes 2**64.
    if dtype is U64:
        return whole(a, b, S64, False).value < 0
    return ~whole(a, b, S64, False).bits.eq(whole(a, b, S64, True).bits)


def is_lost(n: Element, dtype: DataType) -> Value:
    """Return whether `dtype` does not hold an integer."""
    return _is_outside(Wide.of(n, False), dtype)


def weighted_sum_overflows(terms: Sequence[tuple[Element, Element | None]], dtype: DataType) -> Value:
    total, fits = arithmetic.long_sum(terms)
    return ~fits | _is_outside(total, dtype)


def total_overflows(name: str, x: Element, row: Row, dtype: DataType) -> Value:
    """Return whether the "sum", the "prod" or the "absmax" of a row is a value that `dtype` does not hold.

    A product of just 2**64 - 1 counts as one, as it cannot be told from a product that has stuck there.
    """
    if name == "absmax":
        return row.fold("greatest", is_lost(arithmetic.unsigned(x), dtype).resized("i32"))[0] > 0
    if name == "prod":
        negative, magnitude, _ = Wide.of(x, False)
        sign, magnitude = row.fold("whole_product", negative.resized("i32"), magnitude)
        return magnitude.eq(-1) | _is_outside(Wide(~sign.eq(0), magnitude, False), dtype)
    value = x.value.resized("i64", signed=True)
    (low,) = row.fold("whole_sum", value & 0xFFFFFFFF)
    (high,) = row.fold("whole_sum", value >> 32 if x.high >> 63 else value.ashr(32))
    upper = high + (low >> 32)  # the total without its low 32 bits
    return ~(upper if dtype is U64 else upper + (1 << 31)).ult(1 << 32)
