"""The operations over rows: the reductions, softmax and the norms."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from ...memory.dtypes import F32, F64, DataType
from ...memory.errors import InvalidArguments
from ..graph.axes import Axes, as_axes, checked_axes
from ..graph.formulas import Affine, Formula, floating_type
from ..graph.indexing import as_block
from ..graph.promotion import NUMBERS, as_number
from ..graph.reductions import Reduce, Statistic
from ..scalar import normalization
from ..scalar.expression import Value
from ..scalar.functions import formulas
from ..scalar.reductions import REDUCTIONS, is_long_integer, reduction_name
from .conversions import copy
from .elementwise import binary, presence_flags, without_none
from .gradient_shapes import formula, reshape_like, sum_like
from .gradients import with_gradient
from .results import DEFAULT_RESULT, ResultOptions
from .tensor import T, Tensor
from .views import WHOLE_AXIS, strided_slice

AxisOption = int | Sequence[int] | None  # `axis` as a caller gives it, where None means all axes
DEFAULT_EPS = {"layer_norm": 1e-5, "rms_norm": 1e-6}


def checked_flag(value: object, name: str) -> bool:
    """Return a user's option as a bool. The numbers 0 and 1 are accepted too."""
    if as_number(value, name) not in (0, 1):
        raise InvalidArguments(f"{name} is True or False, not {value!r}")
    return bool(value)


def checked_eps(eps: Any) -> Any:
    """Return `eps` as it is. A number is validated, and a tensor cannot be."""
    if isinstance(eps, NUMBERS) and not 0 <= as_number(eps, "eps") < math.inf:
        raise InvalidArguments(f"eps must be finite and not negative, not {eps!r}")
    return eps


def accumulate(
    name: str,
    src: T,
    axis: AxisOption = None,
    *,
    keepdims: bool = False,
    block: Sequence[int] | None = None,
    ddof: float = 0,
    min_compute_type: DataType = F32,
) -> T:
    """Reduce, and do not narrow the result. Floats are at least as wide as `min_compute_type`.

    The name may also be that of a reduction that only serves other operations, such as "wrapping_sum" or
    "peak".
    """
    return src.add_node(Reduce(name, as_axes(axis), keepdims, as_block(block), ddof, min_compute_type), src)


def reduce(
    name: str,
    src: T,
    axis: AxisOption = None,
    *,
    keepdims: bool = False,
    block: Sequence[int] | None = None,
    ddof: float = 0,
    wanted: ResultOptions = DEFAULT_RESULT,
) -> T:
    """Reduce along some axes, which are all of them by default, or within each block."""
    name = reduction_name(name)
    ddof = as_number(ddof, "ddof")
    if block is not None and axis is not None:
        raise InvalidArguments("pass axis or block, not both")
    if ddof is None or not 0 <= ddof < 1 << 63:
        raise InvalidArguments(f"ddof must be a count, not {ddof!r}")
    if ddof and not REDUCTIONS[name].takes_ddof:
        raise InvalidArguments(f"{name} takes no ddof")
    keepdims = checked_flag(keepdims, "keepdims")
    min_compute_type = wanted.working_type(src)
    total = accumulate(
        name, src, axis, keepdims=keepdims, block=block, ddof=ddof, min_compute_type=min_compute_type
    )
    return copy(total, wanted=wanted)


def _working_type(wanted: ResultOptions, src: Tensor, *others: Tensor | float | None) -> DataType:
    """Return the type of the steps of softmax or a norm. Integers of over 16 bits need f64 to stay apart."""
    return F64 if is_long_integer(src.info.dtype) else wanted.working_type(src, *others)


def _softmax_gradient(diff_dst: T, dst: T, src: T, axis: AxisOption, log: bool) -> dict[str, Any]:
    probabilities = softmax(src, axis)  # Unlike `dst`, these have not been narrowed.
    terms = diff_dst if log else binary("mul", diff_dst, probabilities)
    total = accumulate("sum", terms, axis, keepdims=True, min_compute_type=_working_type(DEFAULT_RESULT, src))
    if log:
        return {"src": binary("sub", diff_dst, binary("mul", probabilities, total))}
    return {"src": binary("mul", probabilities, binary("sub", diff_dst, total))}


@with_gradient(_softmax_gradient)
def softmax(src: T, axis: AxisOption = -1, *, log: bool = False, wanted: ResultOptions = DEFAULT_RESULT) -> T:
    """Return `exp(src)` over its sum along some axes, or the logarithm of that."""
    log = checked_flag(log, "log")
    min_compute_type = _working_type(wanted, src)

    def reduce_rows(name: str, x: T) -> T:
        return accumulate(name, x, axis, keepdims=True, min_compute_type=min_compute_type)

    # Each row's maximum is subtracted before the exponential, so that it cannot overflow.
    peak = reduce_rows("peak", src)
    if log:
        log_of_sum = reduce_rows("log_mass", src)
        return wanted.add(Formula("log_softmax", formulas.log_softmax), src, peak, log_of_sum)
    # A result of at most 16 bits can do with a quicker and less accurate exponential.
    is_short = (wanted.dtype or floating_type(src.info.dtype)).bits <= 16
    exponential = formulas.quick_softmax_weight if is_short else formulas.softmax_weight
    weights = src.add_node(Formula("softmax", exponential, min_compute_type=min_compute_type), src, peak)
    total = reduce_rows("sum", weights)
    reciprocal = src.add_node(
        Formula("softmax", formulas.reciprocal_of_total, min_compute_type=min_compute_type), total
    )
    return wanted.add(Formula("softmax", operator.mul), weights, reciprocal)


def _norm_statistics(
    name: str, src: T, axes: Axes, eps: T | float, dtype: DataType, is_short: bool
) -> tuple[Callable[..., Value], list[T]]:
    """Return the function that normalises an element, and the statistics that it takes, computed in `dtype`.

    The product of the first and the last of those is the reciprocal of the row's deviation.
    """
    # The function takes an element, and then these fields of its row's `Statistics`.
    function: Callable[..., Value]
    if name == "layer_norm":
        fields = ["scale", "mean", "mean_error", "factor"]
        function = normalization.short_layer_normalized if is_short else normalization.layer_normalized
    else:
        fields = ["scale", "factor"]
        function = normalization.rms_normalized
    statistics = [
        src.add_node(
            Statistic(name, axes, keepdims=True, min_compute_type=dtype, field=field, is_short=is_short),
            src,
            eps,
        )
        for field in fields
    ]
    return function, statistics


def _is_short_norm(src: Tensor, dtype: DataType | None) -> bool:
    """Return whether a norm is between floats of at most 16 bits. Its result has `dtype`, if given."""
    src_type = src.info.compute_type
    return src_type.is_float and max(src_type.bits, (dtype or src_type).bits) <= 16


def _sum_to_norm_parameter(terms: T, parameter: T, axes: Axes) -> T:
    """Sum over all the places at which a norm reads each element of its weight or its bias."""
    dims = checked_axes(axes, terms.ndim)
    if parameter.ndim != len(dims) or dims == tuple(range(terms.ndim - len(dims), terms.ndim)):
        return sum_like(terms, parameter)
    aligned = strided_slice(
        parameter, tuple(WHOLE_AXIS if dim in dims else None for dim in range(terms.ndim))
    )
    return reshape_like(sum_like(terms, aligned), parameter)


def _normalize_gradient(
    diff_dst: T, dst: T, name: str, src: T, weight: Any, bias: Any, axis: AxisOption, eps: Any
) -> dict[str, Any]:
    """With n for the normalised values and w for `diff_dst * weight`, the gradient of the source is

        (w - mean(w) - n * mean(w * n)) / deviation

    or for an RMS norm the same without `mean(w)`. No term has the source's own mean, so none cancels if that
    is large.
    """
    axes, dtype = as_axes(axis), _working_type(DEFAULT_RESULT, src)
    function, statistics = _norm_statistics(name, src, axes, eps, dtype, _is_short_norm(src, None))
    normalized, scale, factor = formula(name, function, src, *statistics), statistics[0], statistics[-1]
    weighted = diff_dst
    if weight is not None:
        weighted = DEFAULT_RESULT.add(Affine(name, axes, has_parameter=(True, False)), diff_dst, weight)

    def row_mean(x: T) -> T:
        return accumulate("mean", x, axes, keepdims=True, min_compute_type=dtype)

    products = binary("mul", weighted, normalized)
    centred = binary("sub", weighted, row_mean(weighted)) if name == "layer_norm" else weighted
    label = f"{name}_backward"
    # The weight's sum is a kernel of its own. If it read `normalized`, that would be stored for both kernels.
    weight_terms = DEFAULT_RESULT.add(
        Formula(label, formulas.times_call, (function,)), diff_dst, src, *statistics
    )
    return {
        "src": formula(label, formulas.norm_gradient, centred, normalized, row_mean(products), scale, factor),
        "weight": lambda: _sum_to_norm_parameter(weight_terms, weight, axes),
        "bias": lambda: _sum_to_norm_parameter(diff_dst, bias, axes),
        "eps": lambda: sum_like(formula(label, formulas.norm_eps_gradient, products, scale, factor), eps),
    }


@with_gradient(_normalize_gradient)
def normalize(
    name: str,
    src: T,
    weight: T | float | None = None,
    bias: T | float | None = None,
    *,
    axis: AxisOption = -1,
    eps: T | float,
    wanted: ResultOptions = DEFAULT_RESULT,
) -> T:
    """Return a "layer_norm" or an "rms_norm" along some axes, times a weight and plus a bias."""
    if isinstance(eps, Tensor) and eps.ndim:
        raise InvalidArguments(f"eps is a number, not of shape {eps.shape}")
    axes = as_axes(axis)
    min_compute_type = _working_type(wanted, src, eps, weight, bias)
    is_short = _is_short_norm(src, wanted.dtype)
    function, statistics = _norm_statistics(name, src, axes, eps, min_compute_type, is_short)
    normalized = src.add_node(Formula(name, function, min_compute_type=min_compute_type), src, *statistics)
    affine = Affine(name, axes, has_parameter=presence_flags((weight, bias)))
    return wanted.add(affine, normalized, *without_none((weight, bias)))
