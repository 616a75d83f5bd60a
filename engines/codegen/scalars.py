"""Encodes Python numbers as the 64-bit words in which kernels are passed their scalar arguments."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable

from ...memory.dtypes import BOOL, F32, F64, DataType

_F32, _F64, _U32, _U64 = map(struct.Struct, ("f", "d", "I", "Q"))


def _f32_bits(number: float) -> int:
    if 0 < abs(number) < 2.0**-126:  # a cast would give zero on a thread that flushes subnormals
        sign_bit = (number < 0) << 31
        return sign_bit | round(abs(number) * 2.0**149)  # a subnormal's bits count steps of 2**-149
    try:
        return _U32.unpack(_F32.pack(number))[0]
    except OverflowError:
        return _f32_bits(math.copysign(math.inf, number))


def _f64_bits(number: float) -> int:
    return _U64.unpack(_F64.pack(number))[0]


@functools.cache
def encoder(dtype: DataType) -> Callable[[float], int]:
    """Return the function that converts a number to the bits of an f32, an f64, an integer type or bool."""
    if dtype.is_float:
        return {F32: _f32_bits, F64: _f64_bits}[dtype]
    if dtype is BOOL:
        return lambda number: int(number != 0)
    low, high = dtype.bounds
    mask = (1 << dtype.canonical.bits) - 1

    def integer_bits(number: float) -> int:
        if number != number:  # NaN
            return 0
        return round(min(max(number, low), high)) & mask

    return integer_bits
