"""Operations on the bits of integers.

As in Python, an integer is taken as two's complement with as many sign bits as it needs. These functions are
integer forms, whose arguments `catalogue.Function` describes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable

from ....memory.dtypes import BOOL, DataType
from ..elements import S64_MAX, Element, boolean
from ..expression import Value, bits_of, select
from ..integers import (
    SignMagnitude,
    from_bits,
    is_negative,
    low_bits,
    magnitude_of,
    narrowest_register,
    wrapped,
)

LogicOperator = Callable[[Value, Value], Value]  # `operator.and_`, `operator.or_` or `operator.xor`


def _logic_range(op: LogicOperator, a: Element, b: Element) -> tuple[int, int]:
    """Return the least and the greatest value that `op` may give."""
    if op is operator.and_ and max(a.low, b.low) >= 0:  # an operand that is not negative bounds the result
        return 0, min(n.high for n in (a, b) if n.low >= 0)
    limit = 1 << max(~a.low, a.high, ~b.low, b.high, 0).bit_length()
    return (-limit if min(a.low, b.low) < 0 else 0), limit - 1


def logic(op: LogicOperator, a: Element, b: Element, dtype: DataType, wrap: bool) -> Element:
    """Return the and, the or, or the exclusive or of two integers."""
    if wrap:
        register = narrowest_register(*dtype.bounds)
        return wrapped(op(low_bits(a, register), low_bits(b, register)), dtype)
    low, high = _logic_range(op, a, b)
    register = narrowest_register(low, high)
    bits = op(low_bits(a, register), low_bits(b, register))
    if low >= 0 or high <= S64_MAX:
        return from_bits(bits, low, high).to(dtype)
    # A u64 has met a signed integer, so the result has 65 bits, of which the last is its sign.
    negative = op(is_negative(a), is_negative(b))
    if dtype.kind == "u":
        return from_bits(select(negative, 0, bits), 0, high).to(dtype)
    magnitude = select(negative, select(bits.eq(0), -1, -bits), bits)  # that of -2**64 saturates
    return SignMagnitude(negative, magnitude).to(dtype)


def invert(n: Element, dtype: DataType, float_result: None) -> Element:
    """Return n with each of the bits that `dtype` has inverted."""
    if dtype is BOOL:
        return boolean(~n.truth())
    return wrapped(~low_bits(n, narrowest_register(*dtype.bounds)), dtype)


def _shift_count(n: Element, shifted: Value) -> tuple[Value, Value]:
    """Return whether n is a valid count for shifting a register, and n, or else the largest valid count.

    A count is valid if it is less than the register's width, and not negative.
    """
    count, width = low_bits(n, narrowest_register(n.low, n.high)), bits_of(shifted.type)
    is_valid = count.ult(width)
    return is_valid, select(is_valid, count, width - 1).resized(shifted.type)


def left_shift(a: Element, b: Element, dtype: DataType, wrap: bool) -> Element:
    """Return a << b, which wraps whether or not that is asked for."""
    value = low_bits(a, narrowest_register(*dtype.bounds))
    is_valid, count = _shift_count(b, value)
    shifted = select(is_valid, value << count, 0)
    return boolean(~shifted.eq(0)) if dtype is BOOL else wrapped(shifted, dtype)


def right_shift(a: Element, b: Element, dtype: DataType, wrap: bool) -> Element:
    value = low_bits(a, narrowest_register(a.low, a.high))
    is_valid, count = _shift_count(b, value)
    shifted = value.ashr(count) if a.low < 0 else select(is_valid, value >> count, 0)
    if wrap:
        return wrapped(shifted, dtype, signed=a.low < 0)
    return from_bits(shifted, min(a.low, 0), max(a.high, 0)).to(dtype)


def population_count(n: Element, dtype: DataType, float_result: None) -> Element:
    """Return the number of ones in |n|. They are added up in fields of 2, 4 and then 8 bits."""
    x = low_bits(magnitude_of(n), narrowest_register(0, n.max_magnitude))
    width = bits_of(x.type)
    in_each_byte = ((1 << width) - 1) // 0xFF  # 0x01010101 in an i32
    x = x - ((x >> 1) & (0x55 * in_each_byte))
    x = (x & (0x33 * in_each_byte)) + ((x >> 2) & (0x33 * in_each_byte))
    x = (x + (x >> 4)) & (0x0F * in_each_byte)
    if n.max_magnitude > 0xFF:  # the product's top byte is the sum of all the bytes
        x = (x * in_each_byte) >> (width - 8)
    return from_bits(x, 0, width).to(dtype)
