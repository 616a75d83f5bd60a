"""Batch norm and group norm, with their gradients. Axis 1 holds the channels.

Each reads its source twice: once for some sums, and once more to write the result. So does each backward
pass, which finds the statistics again as it makes its own sums, and so needs nothing saved.

The sums are made for each *plane*, which lies within one channel, so that lanes can run along it or across
the channels, whichever the layout suits. In a batch norm, a plane is a whole channel, and is also the *row*
that one mean is taken over. In a group norm, it is one channel of one sample, and the sums of a row's planes
are merged afterwards. `scalar/channel_norms.py` has the arithmetic.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic

from ...memory.checks import integer
from ...memory.dtypes import F32, F64, DataType
from ...memory.errors import InvalidArguments
from ..graph.channels import ChannelFormula, ChannelStatistic, GroupReduce, GroupStatistic, PlaneSum
from ..graph.formulas import Formula
from ..graph.views import SliceItem
from ..scalar import channel_norms as formulas
from ..scalar.expression import Value
from ..scalar.reductions import is_long_integer
from .elementwise import binary, presence_flags, without_none
from .gradients import with_gradient
from .reductions import accumulate
from .results import DEFAULT_RESULT, ResultOptions
from .tensor import T, Tensor
from .views import WHOLE_AXIS, strided_slice

DEFAULT_EPS = 1e-5
_Function = Callable[..., Value]
_Gradients = Mapping[str, Any]


def checked_groups(groups: Any) -> int:
    """Return a user's number of groups as a Python integer."""
    count = integer(groups, "groups")
    if count < 1:
        raise InvalidArguments(f"groups must be at least 1, not {count}")
    return count


def _checked_working_type(wanted: ResultOptions, src: Tensor, eps: Any, **per_channel: Any) -> DataType:
    """Validate the ranks of a norm's operands, and return the type of the arithmetic on its elements."""
    if src.ndim < 2:
        raise InvalidArguments(f"src has shape {src.shape}, but needs an axis of samples and one of channels")
    if isinstance(eps, Tensor) and eps.ndim:
        raise InvalidArguments(f"eps is a number, not of shape {eps.shape}")
    for name, operand in per_channel.items():
        if isinstance(operand, Tensor) and operand.ndim > 1:
            raise InvalidArguments(
                f"{name} has shape {operand.shape}; expected {src.shape[1:2]}, with a value for each channel"
            )
    return F64 if is_long_integer(src.info.dtype) else wanted.working_type(src, eps, *per_channel.values())


def _add(node: Any, first: T, *others: Any, wanted: ResultOptions | None = None) -> T:
    """Add a formula or a statistic of operands that may be None. With `wanted`, it ends its operation."""
    node = dataclasses.replace(node, has_parameter=presence_flags(others))
    operands = without_none((first, *others))
    return first.add_node(node, *operands) if wanted is None else wanted.add(node, *operands)


def _gradient_like(parameter: T, gradient: T) -> T:
    """Return the gradient of a vector as it is, and add up that of a parameter that is a single number."""
    return gradient if parameter.ndim else accumulate("sum", gradient)


class _Planes(Generic[T]):
    """Adds the pass that makes the sums of a source's planes, and then the nodes that work on those.

    `groups` is None in a batch norm. `name` labels the nodes. The values of planes and of rows have the
    rank of the source.
    """

    def __init__(
        self, name: str, src: T, groups: int | None, eps: Any, working: DataType, diff_dst: T | None = None
    ) -> None:
        self._name, self._groups, self._eps, self._working = name, groups, eps, working
        self._axes = tuple(dim for dim in range(src.ndim) if dim > 1 or (dim == 0 and groups is None))
        self.prescale: T | None = None
        if working is F64:
            self.prescale = self.formula(formulas.prescale_for, self._reduce_rows("magnitude", src), eps)
        self.centre = self._find_centres(src)
        self._operands = src, self.centre, self.prescale, diff_dst
        self.count, self.total, self.squares = map(self.sum, ("length", "total", "squares"))

    def sum(self, field: str, keepdims: bool = True) -> T:
        """Return one of the `PlaneSums`."""
        return _add(PlaneSum(self._name, self._axes, keepdims, field=field), *self._operands)

    def for_channels(self, values: T, dtype: DataType = F64) -> T:
        """Add up the values of each channel's planes, to a vector."""
        if self._groups is not None:
            return accumulate("sum", values, (0, *self._axes))
        # Unlike a reshape, this stays in the kernel of the sums.
        node = ChannelFormula(self._name, formulas.second, dtype=dtype)
        return _add(node, self.sum("length", keepdims=False), values)

    def formula(self, function: _Function, first: T, *others: Any) -> T:
        """Add a formula in f64, which has the shape of its first operand."""
        return _add(ChannelFormula(self._name, function, dtype=F64, min_compute_type=F64), first, *others)

    def statistics(self, function: Callable[..., Any], fields: Sequence[str], *others: Any) -> list[T]:
        """Return some fields of what a function gives for each row, from the sums and any other operands."""
        operands = (self.count, self.total, self.squares, self.prescale, self._eps, *others)
        settings: dict[str, Any] = {
            "function": function,
            "options": (str(self._working),),
            "min_compute_type": F64,
        }
        node_class: Callable[..., Any] = ChannelStatistic
        if self._groups is not None:
            node_class = functools.partial(GroupStatistic, groups=self._groups)
        nodes = [node_class(self._name, field=field, **settings) for field in fields]
        return [_add(node, self.centre, *operands) for node in nodes]

    def coefficient(self, function: _Function, *operands: Any) -> T:
        """Return a value of each plane, in the working type. The function ignores its first argument."""
        return _add(ChannelFormula(self._name, function, dtype=self._working), self.centre, *operands)

    def tables(self, *values: T) -> list[T]:
        """Return some values of each row or each plane, in the form in which the elements read them."""
        coefficients = [self.coefficient(formulas.second, value) for value in values]
        if self._groups is None:  # They are values of the planes' own kernel.
            return coefficients
        # A reduction over no axes is stored, so no element has to compute it, or to find its group.
        return [accumulate("sum", coefficient, ()) for coefficient in coefficients]

    def _reduce(self, name: str, values: T) -> T:
        """Reduce each plane, in f64."""
        return accumulate(name, values, self._axes, keepdims=True, min_compute_type=F64)

    def _merge(self, name: str, values: T) -> T:
        """Reduce the values of each row's planes."""
        if self._groups is None:
            return values
        return values.add_node(GroupReduce(name, groups=self._groups), values)

    def _reduce_rows(self, name: str, values: T) -> T:
        return self._merge(name, self._reduce(name, values))

    def _find_centres(self, src: T) -> T:
        """Return the centre of each plane: its first element, or with a prescale the mean of its row."""
        if self.prescale is None:
            key = tuple(SliceItem(stop=1) if dim in self._axes else WHOLE_AXIS for dim in range(src.ndim))
            # The sum is of one element, or of none if the plane is empty.
            return self._reduce("sum", self.formula(formulas.centre_at, strided_slice(src, key), None))
        centres = self.formula(formulas.centre_at, self._reduce_rows("mean", src), self.prescale)
        return self.formula(formulas.second, self._reduce("mean", src), centres)


def _normalize(name: str, src: T, planes: _Planes[T], weight: Any, bias: Any, wanted: ResultOptions) -> T:
    fields = "scale", "mean", "mean_error", "factor"
    scale, mean, mean_error, factor = planes.statistics(formulas.row_statistics, fields)
    gain = planes.coefficient(formulas.gain_of, factor, weight)
    shift = planes.coefficient(formulas.shift_of, gain, mean_error, bias)
    tables = planes.tables(scale, mean, gain, shift)
    return _add(ChannelFormula(name, formulas.normalized), src, *tables, wanted=wanted)


def _gradients(
    name: str, diff_dst: T, src: T, groups: int | None, weight: Any, bias: Any, eps: Any
) -> _Gradients:
    """Return the gradients of a norm that finds its own statistics."""
    working = _checked_working_type(DEFAULT_RESULT, src, eps, weight=weight, bias=bias)
    working = F64 if diff_dst.info.compute_type is F64 else working
    planes = _Planes(name, src, groups, eps, working, diff_dst)
    diff_total, products = planes.sum("diff_total"), planes.sum("products")
    scale, mean, mean_error, ratio, factor, slope, shift, diff_eps = planes.statistics(
        formulas.row_gradients, formulas.RowGradients._fields, diff_total, products, weight
    )
    tables = planes.tables(scale, mean, planes.coefficient(formulas.gain_of, ratio, weight), slope, shift)
    diff_src = _add(
        ChannelFormula(name, formulas.diff_src_of, min_compute_type=working), src, diff_dst, *tables
    )
    sums = planes.centre, diff_total, products, planes.prescale
    correlation = planes.formula(formulas.correlation_of, *sums, scale, mean, mean_error, factor)
    return {
        "src": diff_src,
        "weight": lambda: _gradient_like(weight, planes.for_channels(correlation)),
        "bias": lambda: _gradient_like(bias, planes.for_channels(diff_total)),
        "eps": lambda: _gradient_like(eps, diff_eps),
    }


def _group_norm_gradients(
    diff_dst: T, dst: T, src: T, groups: int, weight: Any, bias: Any, eps: Any
) -> _Gradients:
    return _gradients("group_norm_backward", diff_dst, src, groups, weight, bias, eps)


@with_gradient(_group_norm_gradients)
def group_norm(
    src: T,
    groups: int,
    weight: T | float | None = None,
    bias: T | float | None = None,
    *,
    eps: T | float,
    wanted: ResultOptions = DEFAULT_RESULT,
) -> T:
    """Normalise each group of channels in each sample, and apply each channel's weight and bias."""
    working = _checked_working_type(wanted, src, eps, weight=weight, bias=bias)
    planes = _Planes("group_norm", src, checked_groups(groups), eps, working)
    return _normalize("group_norm", src, planes, weight, bias, wanted)


def _batch_norm_gradients(
    diff_dsts: Sequence[T | None], dsts: Sequence[T], src: T, weight: Any, bias: Any, eps: Any
) -> _Gradients:
    name = "batch_norm_backward"
    diff_dst, diff_mean, diff_var = diff_dsts
    gradients = dict.fromkeys(("src", "weight", "bias", "eps"))
    if diff_dst is not None:
        gradients |= _gradients(name, diff_dst, src, None, weight, bias, eps)
    if diff_mean is not None or diff_var is not None:
        planes = _Planes(name, src, None, eps, _checked_working_type(DEFAULT_RESULT, src, eps))
        sums = planes.centre, planes.count, planes.total, planes.prescale
        term = planes.formula(formulas.diff_src_of_statistics, src, *sums, diff_mean, diff_var)
        gradients["src"] = term if diff_dst is None else binary("add", gradients["src"], term)
    return gradients


@with_gradient(_batch_norm_gradients)
def batch_norm(
    src: T,
    weight: T | float | None = None,
    bias: T | float | None = None,
    *,
    eps: T | float,
    wanted: ResultOptions = DEFAULT_RESULT,
) -> list[T]:
    """Normalise each channel over the whole batch. Return the result, the means and the biased variances.

    The statistics are f64 if the source is, and else f32. `wanted` applies only to the result.
    """
    working = _checked_working_type(wanted, src, eps, weight=weight, bias=bias)
    planes = _Planes("batch_norm", src, None, eps, working)
    mean, var = planes.statistics(formulas.row_statistics, ("src_mean", "src_variance"))
    dst = _normalize("batch_norm", src, planes, weight, bias, wanted)
    dtype = F64 if src.info.dtype is F64 else F32
    return [dst, planes.for_channels(mean, dtype), planes.for_channels(var, dtype)]


def _given_normalized(name: str, src: T, mean: Any, var: Any, eps: Any, working: DataType) -> tuple[T, T]:
    """Return a source as given statistics normalise it, and the reciprocal of the standard deviation."""
    factor = src.add_node(Formula(name, formulas.given_factor, min_compute_type=working), var, eps)
    node = ChannelFormula(name, formulas.given_normalized, min_compute_type=working)
    return _add(node, src, mean, factor), factor


def _given_gradients(
    diff_dst: T, dst: T, src: T, weight: Any, bias: Any, mean: Any, var: Any, eps: Any
) -> _Gradients:
    name = "batch_norm_backward"
    working = _checked_working_type(DEFAULT_RESULT, src, eps, weight=weight, mean=mean, var=var)

    def formula(function: _Function, first: T, *others: Any) -> T:
        return _add(ChannelFormula(name, function, min_compute_type=working), first, *others)

    normalized, factor = _given_normalized(name, src, mean, var, eps, working)
    axes = [dim for dim in range(src.ndim) if dim != 1]
    correlation, diff_total = (
        accumulate("sum", terms, axes, min_compute_type=working)
        for terms in (formula(operator.mul, normalized, diff_dst), diff_dst)
    )
    diff_var = formula(formulas.given_diff_var, correlation, factor, weight)
    return {
        "src": formula(formulas.given_diff_src, src, diff_dst, factor, weight),
        "weight": lambda: _gradient_like(weight, correlation),
        "bias": lambda: _gradient_like(bias, diff_total),
        "mean": lambda: _gradient_like(mean, formula(formulas.given_diff_mean, diff_total, factor, weight)),
        "var": lambda: _gradient_like(var, diff_var),
        "eps": lambda: _gradient_like(eps, diff_var),
    }


@with_gradient(_given_gradients)
def batch_norm_inference(
    src: T,
    weight: T | float | None = None,
    bias: T | float | None = None,
    *,
    mean: T | float | None,
    var: T | float | None,
    eps: T | float,
    wanted: ResultOptions = DEFAULT_RESULT,
) -> T:
    """Normalise each channel by a mean and a variance that are given. This reduces nothing."""
    if mean is None or var is None:
        raise InvalidArguments("pass both mean and var, or neither")
    working = _checked_working_type(wanted, src, eps, weight=weight, bias=bias, mean=mean, var=var)
    normalized, _ = _given_normalized("batch_norm", src, mean, var, eps, working)
    return _add(ChannelFormula("batch_norm", formulas.affine), normalized, weight, bias, wanted=wanted)
