"""The operations that change a tensor's type or layout."""

from __future__ import annotations

from ...memory.dtypes import BOOL, F64, DataType
from ...memory.tags import row_major
from ..graph.casts import Alias, Reinterpret, Truncate
from ..graph.pointwise import Convert
from .results import DEFAULT_RESULT, ResultOptions
from .tensor import T


def copy(src: T, *, wanted: ResultOptions = DEFAULT_RESULT) -> T:
    """Return the same values, in the layout of `src` unless another is wanted."""
    return wanted.add(Convert(), src)


def reorder(src: T, *, wanted: ResultOptions = DEFAULT_RESULT) -> T:
    """Return the same values, in the row-major layout unless another is wanted."""
    return wanted.add(Convert(layout=row_major(src.ndim).tag), src)


def convert(src: T, dtype: DataType) -> T:
    """Round to the nearest value of a type, and saturate. A number becomes a tensor of rank 0."""
    return copy(src, wanted=ResultOptions(dtype))


def relabel(src: T, dtype: DataType) -> T:
    """Give a value another type, and narrow it to that only if the graph narrows every result."""
    return src if src.info.dtype is dtype else DEFAULT_RESULT.add(Convert(dtype=dtype), src)


def cast(src: T, dtype: DataType) -> T:
    """Convert as C, NumPy and PyTorch do: to an integer, this drops the fraction and wraps."""
    info = src.info
    if info.dtype is dtype and info.compute_type is dtype and not info.is_scalar:
        return src
    if dtype.is_float or dtype is BOOL:
        return convert(src, dtype)
    if info.is_scalar and info.dtype.is_float:  # A Python float has all the digits of an f64.
        src = convert(src, F64)
    return src.add_node(Truncate(dtype=dtype), src)


def reinterpret(src: T, dtype: DataType) -> T:
    """Return the bits of `src` as another type of the same size. Its compute type must be its dtype."""
    return src.add_view(Reinterpret(dtype=dtype))


def alias(value: T, src: T) -> T:
    """Return `value`, which has been computed to hold the bytes of `src` as a type of another size.

    Where those bytes are contiguous in memory, the planner reads them and computes nothing.
    """
    return value.add_node(Alias(dtype=value.info.dtype), value, src)
