"""The operations that quantise and dequantise, with scales that are given or computed from the data."""

from __future__ import annotations

from collections.abc import Sequence

from ...memory.dtypes import BOOL, E8M0, F32, F64, S8, U8, DataType, TypeName, data_type
from ...memory.errors import InvalidArguments
from ...memory.tags import row_major
from ..graph.axes import as_axes, checked_axis
from ..graph.formulas import Formula
from ..graph.indexing import as_block
from ..graph.quantization import Dequantize, DynamicScale, Quantize
from ..graph.randomness import StochasticQuantize
from ..scalar.elements import largest_finite
from ..scalar.functions import formulas
from .conversions import copy
from .elementwise import without_none
from .reductions import accumulate, checked_flag
from .results import DEFAULT_RESULT, ResultOptions
from .tensor import T

_ROUNDINGS = ("nearest", "up", "down")


def _checked_block(axis: int | None, block: Sequence[int] | None) -> tuple[int, ...] | None:
    """Return `block` as a tuple or None, having checked that `axis` is not given as well."""
    block = as_block(block)
    if block is not None and axis is not None:
        raise InvalidArguments(f"block {block} does not go with axis; pass axis or block, not both")
    return block


def quantize(
    src: T,
    scale: T | float,
    zero_point: T | float | None = None,
    *,
    axis: int | None = None,
    block: Sequence[int] | None = None,
    seed: T | int | None = None,
    wanted: ResultOptions = DEFAULT_RESULT,
) -> T:
    """Return `saturate(round(src / scale) + zero_point)`, in s8 unless another type is wanted.

    The scale is a scalar, a vector along `axis`, one value for each `block`, or a tensor that broadcasts.
    With a seed, the rounding is stochastic.
    """
    node_class = Quantize if seed is None else StochasticQuantize
    node = node_class(axis, _checked_block(axis, block))
    return wanted.or_type(S8).add(node, *without_none((src, scale, zero_point, seed)))


def dequantize(
    src: T,
    scale: T | float,
    zero_point: T | float | None = None,
    *,
    axis: int | None = None,
    block: Sequence[int] | None = None,
    wanted: ResultOptions = DEFAULT_RESULT,
) -> T:
    """Return `(src - zero_point) * scale`, in f32 unless another type is wanted.

    The arithmetic is in the working type, and only the result is rounded. The scale is as for `quantize`.
    """
    operands = without_none((src, scale, zero_point))
    node = Dequantize(axis, _checked_block(axis, block), min_compute_type=wanted.working_type(*operands))
    return copy(src.add_node(node, *operands), wanted=wanted)


def _checked_scale_format(scale_dtype: TypeName, rounding: str | None) -> tuple[DataType, str]:
    """Validate the type of a dynamic scale and its rounding, and fill in the default rounding."""
    dtype = data_type(scale_dtype).canonical
    if not dtype.is_float:
        raise InvalidArguments(f"scale_dtype must be a floating type or e8m0, not {dtype}")
    if rounding is None:
        return dtype, "up" if dtype is E8M0 else "nearest"
    if not isinstance(rounding, str) or rounding not in _ROUNDINGS:
        raise InvalidArguments(f"scale_rounding is 'nearest', 'up' or 'down', not {rounding!r}")
    return dtype, rounding


def _checked_code_type(wanted: ResultOptions, symmetric: bool) -> DataType:
    code_type = (wanted.dtype or S8).canonical
    if code_type in (BOOL, E8M0):
        raise InvalidArguments(f"codes cannot be of type {code_type}")
    if code_type.is_float and not symmetric:
        raise InvalidArguments(f"a zero point needs integer codes, not {code_type}")
    return code_type


def _zero_point_type(code_type: DataType) -> DataType:
    """Return the type of the zero points for integer codes. Those of packed codes take a whole byte."""
    if not code_type.is_packed:
        return code_type
    is_signed = code_type.bounds[0] < 0
    return S8 if is_signed else U8


def quantize_dynamic(
    src: T,
    *,
    axis: int | None = None,
    block: Sequence[int] | None = None,
    symmetric: bool = True,
    scale_dtype: TypeName = "f32",
    scale_rounding: str | None = None,
    seed: T | int | None = None,
    wanted: ResultOptions = DEFAULT_RESULT,
) -> list[T]:
    """Quantise with scales that fit `src`. Return the codes, the scales and, unless symmetric, zero points.

    There is a scale for each index along `axis`, or for each `block`, or else one for the whole tensor.
    With a seed, the codes are rounded stochastically.
    """
    if isinstance(as_axes(axis), tuple):
        raise InvalidArguments(f"axis must be an integer, not {axis!r}; block= gives scales along several")
    block = _checked_block(axis, block)
    symmetric = checked_flag(symmetric, "symmetric")
    scale_type, rounding = _checked_scale_format(scale_dtype, scale_rounding)
    code_type = _checked_code_type(wanted, symmetric)

    # A reach is how far a row's values lie from zero: in either direction, or above and below it.
    reduced_axes = None
    if axis is not None:
        reduced_axes = [dim for dim in range(src.ndim) if dim != checked_axis(axis, src.ndim)]
    min_compute_type = F64 if F64 in (code_type, scale_type) else F32
    names = ["magnitude"] if symmetric else ["above", "below"]
    reaches = [
        accumulate(name, src, reduced_axes, block=block, min_compute_type=min_compute_type) for name in names
    ]

    low, high = (0, largest_finite(code_type)) if code_type.is_float else code_type.bounds
    steps = float(high if symmetric else high - low)
    layout = row_major(reaches[0].ndim).tag
    scale = ResultOptions(scale_type, layout).add(DynamicScale(steps, rounding), *reaches)
    zero_point = None
    if not symmetric:
        _, below = reaches
        formula = Formula("scale", formulas.zero_point, options=(low, high))
        zero_point = ResultOptions(_zero_point_type(code_type), layout).add(formula, below, scale)
    wanted_codes = ResultOptions(code_type, wanted.layout)
    codes = quantize(src, scale, zero_point, axis=axis, block=block, seed=seed, wanted=wanted_codes)
    return without_none((codes, scale, zero_point))
