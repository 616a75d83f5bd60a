"""The data types that stand for Python numbers, and the promotion of operands' types to a result's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...memory.desc import MemoryDesc
from ...memory.dtypes import BOOL, F32, S16, S32, S64, U64, DataType, category, promote
from ...memory.errors import InvalidArguments
from .node import InputSpec, ValueInfo

NUMBERS = (int, float, np.generic)  # the classes of the operands that count as numbers, and not as arrays
# Both are indexed by the `category` of a data type.
NUMBER_KINDS = (bool, int, float)
_DEFAULT_TYPES = (BOOL, S64, F32)


def as_number(value: object, name: str = "a scalar") -> Any:
    """Return a number as a plain bool, int or float, and None as it is. `name` is for the error message."""
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, np.generic) and isinstance(value.item(), int | float):
        return value.item()
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    raise InvalidArguments(f"{name} must be a number, not {value!r}")


def number_kind(dtype: DataType) -> type:
    """Return the Python class of a data type's values: bool, int or float."""
    return NUMBER_KINDS[category(dtype)]


def scalar_type(number: float) -> DataType:
    """Return the data type that stands for a Python number in a graph.

    An integer gets the first of s16, s32, s64 and u64 that holds it. These are few, so that calls with
    different integers mostly share a kernel.
    """
    if not isinstance(number, int):
        return F32
    if isinstance(number, bool):
        return BOOL
    for dtype, magnitude_bits in ((S16, 15), (S32, 31), (S64, 63)):
        if number >> magnitude_bits in (0, -1):
            return dtype
    if number >> 64:
        raise InvalidArguments("an integer operand must fit 64 bits; pass a float")
    return U64


def spec_of(operand: MemoryDesc | float) -> InputSpec:
    """Return what a graph's input is made from: a tensor's descriptor, or the type of a number."""
    return operand if isinstance(operand, MemoryDesc) else scalar_type(operand)


def result_type(inputs: Sequence[ValueInfo]) -> DataType:
    """Promote the inputs' types by PyTorch's rule.

    Tensors with dimensions decide the type. Tensors of rank 0, and after them Python numbers, count only if
    they are of a higher category, in the order bool, integer, float. A number then gives its category's
    default type. So a u8 vector with the number 300 gives u8, and with the number 0.5 gives f32.
    """
    with_dimensions = [info.dtype for info in inputs if info.shape]
    of_rank_0 = [info.dtype for info in inputs if not info.shape and not info.is_scalar]
    numbers = [info.dtype for info in inputs if info.is_scalar]
    candidates = [promote(dtypes) for dtypes in (with_dimensions, of_rank_0) if dtypes]
    if numbers:
        candidates.append(_DEFAULT_TYPES[category(promote(numbers))])
    return max(candidates, key=category)  # the first, among those of the highest category
