"""The types of Python numbers, and of results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...memory.desc import MemoryDesc
from ...memory.dtypes import BOOL, F32, S16, S32, S64, U64, DataType, category, promote
from ...memory.errors import InvalidArguments
from .node import Spec, ValueInfo

NUMBER_KINDS = (bool, int, float)
NUMBERS = (int, float, np.generic)


def as_number(value: Any, name: str = "a scalar") -> Any:
    """`value` as a Python number, or None."""
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, np.generic) and isinstance(value.item(), int | float):
        return value.item()
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    raise InvalidArguments(f"{name} must be a number, not {value!r}")


def number_kind(dtype: DataType) -> type:
    return NUMBER_KINDS[category(dtype)]


def scalar_type(number: float) -> DataType:
    """The type that stands for a Python number. Integers fall in few classes, to share kernels."""
    if not isinstance(number, int):
        return F32
    if isinstance(number, bool):
        return BOOL
    for dtype, bits in ((S16, 15), (S32, 31), (S64, 63)):
        if number >> bits in (0, -1):
            return dtype
    if number >> 64:
        raise InvalidArguments("an integer operand must fit 64 bits; pass a float")
    return U64


def spec_of(operand: MemoryDesc | float) -> Spec:
    """Return what a graph's input is made from: a tensor's descriptor, or the type of a number."""
    return operand if isinstance(operand, MemoryDesc) else scalar_type(operand)


def result_type(inputs: Sequence[ValueInfo]) -> DataType:
    """PyTorch's rule: rank-0 tensors, and then Python numbers, count only if they are of a higher kind."""
    result = None
    for tier in range(3):
        dtypes = [info.dtype for info in inputs if (not info.shape) + info.is_scalar == tier]
        if dtypes and (result is None or category(promote(dtypes)) > category(result)):
            result = (BOOL, S64, F32)[category(promote(dtypes))] if tier == 2 else promote(dtypes)
    assert result is not None
    return result
