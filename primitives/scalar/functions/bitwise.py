"""Operations on the bits of integers, taken as two's complement with as many sign bits as it needs."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from ....memory.dtypes import BOOL, DataType
from ..arithmetic import Wide, low_bits, register_of, unsigned, within, wrapped
from ..elements import Element, boolean
from ..expression import Value, bits_of, select


def _sign(n: Element) -> Value:
    return n.value < 0 if n.low < 0 else n.value.ult(0)


def logic(op: Callable[[Any, Any], Any], a: Element, b: Element, dtype: DataType, wrap: bool) -> Element:
    """`op` is and, or or exclusive or."""
    if wrap:
        return wrapped(op(*(low_bits(n, register_of(*dtype.bounds)) for n in (a, b))), dtype)
    size = 1 << max(max(~n.low, n.high, 0) for n in (a, b)).bit_length()
    low, high = -size if min(a.low, b.low) < 0 else 0, size - 1
    if op is operator.and_ and max(a.low, b.low) >= 0:
        low, high = 0, min(n.high for n in (a, b) if n.low >= 0)
    bits = op(*(low_bits(n, register_of(low, high)) for n in (a, b)))
    if low >= 0 or not high >> 63:
        return within(bits, low, high).to(dtype)
    negative = op(_sign(a), _sign(b))  # the 65th bit
    if dtype.kind == "u":
        return within(select(negative, 0, bits), 0, high).to(dtype)
    return Wide(negative, select(negative, select(bits.eq(0), -1, -bits), bits), False).to(dtype)


def invert(n: Element, dtype: DataType, real: None) -> Element:
    """Within `dtype`."""
    return boolean(~n.truth()) if dtype is BOOL else wrapped(~low_bits(n, register_of(*dtype.bounds)), dtype)


def _count(n: Element, like: Value) -> tuple[Value, Value]:
    """Whether a shift by `n` is shorter than the register of `like`; and `n` there, or else the longest."""
    value, size = low_bits(n, register_of(n.low, n.high)), bits_of(like.type)
    return value.ult(size), select(value.ult(size), value, size - 1).resized(like.type)


def left_shift(a: Element, b: Element, dtype: DataType, wrap: bool) -> Element:
    """It always wraps."""
    value = low_bits(a, register_of(*dtype.bounds))
    short, count = _count(b, value)
    shifted = select(short, value << count, 0)
    return boolean(~shifted.eq(0)) if dtype is BOOL else wrapped(shifted, dtype)


def right_shift(a: Element, b: Element, dtype: DataType, wrap: bool) -> Element:
    value = low_bits(a, register_of(a.low, a.high))
    short, count = _count(b, value)
    shifted = value.ashr(count) if a.low < 0 else select(short, value >> count, 0)
    return (
        wrapped(shifted, dtype, a.low < 0)
        if wrap
        else within(shifted, min(a.low, 0), max(a.high, 0)).to(dtype)
    )


def count(n: Element, dtype: DataType, real: None) -> Element:
    """The ones in the magnitude, added in fields that double in width."""
    x = low_bits(unsigned(n), register_of(0, n.reach))
    size = bits_of(x.type)
    ones = ((1 << size) - 1) // 0xFF  # one in each byte
    x = x - (x >> 1 & 0x55 * ones)
    x = (x & 0x33 * ones) + (x >> 2 & 0x33 * ones)
    x = x + (x >> 4) & 0x0F * ones
    if n.reach > 0xFF:
        x = x * ones >> size - 8
    return within(x, 0, size).to(dtype)
