"""The catalogue of reductions, each written as folds over the elements of a row.

A reduction is a function of `x`, which stands for any one element of the row, and a `Row`, with which it
folds. For example, `row.fold("sum", x.value * x.value)` is the sum of the squares. An entry in `REDUCTIONS`
gives such a function to every engine.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ...memory.dtypes import BF16, BOOL, E8M0, F32, F64, S64, DataType
from ...memory.errors import InvalidArguments
from .arithmetic import accumulator
from .combiners import COMBINERS, Partial, product_as_integer
from .elements import S64_MAX, Element, boolean, floating, integer, largest_finite, stored
from .expression import ScalarBuilder, Value, at_least, at_most, bits_of, branch, clamp, constant, select
from .functions.exponentials import boosted_exp, exp_boost
from .functions.logarithms import log, log1p_of_fraction
from .integers import LOW_32_BITS, SignMagnitude, never
from .rescaling import SAFE_RANGES, is_huge, may_leave_range, rescaling_for


class Row(NamedTuple):
    """A row is the elements that one result is made from. This record folds them."""

    builder: ScalarBuilder
    float_type: str  # the register type of floating arithmetic
    result_type: DataType  # the compute type of the result
    ddof: float  # a variance divides by the row's length less this
    empty: bool  # the row has no elements
    guard: Value | None = None  # if given, the folds are needed only for the rows of which it is true
    op: str = "fold"  # or "prefix", which gives each element the result for the row up to it

    def guarded(self, guard: Value) -> Row:
        """Return the same row, for folds that a kernel may skip where `guard` is false."""
        return self._replace(guard=guard)

    def fold(self, combiner: str, *leaves: Value) -> Partial:
        """Return the partial of the whole row, given the values that make up that of a single element."""
        if self.empty:
            return COMBINERS[combiner].identity(self.builder, [leaf.type for leaf in leaves])
        return folded(combiner, leaves, self.guard, self.op)

    def length(self) -> Value:
        """Return the number of elements, as a float."""
        count = constant(self.builder, "i64", 0) if self.empty else self.builder.apply("count", "i64", ())
        return count.op("sitofp", self.float_type)


def folded(combiner: str, leaves: Partial, guard: Value | None = None, op: str = "fold") -> list[Value]:
    """Return the values that a row's leaves merge to. They are arbitrary where a `guard` is false."""
    builder = leaves[0].builder
    fold = builder.apply(op, leaves[0].type, leaves, combiner)
    args = (fold,) if guard is None else (fold, guard)
    return [builder.apply("item", leaf.type, args, n) for n, leaf in enumerate(leaves)]


def float_result(x: Value) -> Element:
    """Return a float as an element. Every NaN becomes the same one, as processors differ in theirs."""
    return floating(select(x.is_nan(), math.nan, x))


def float_sum(x: Value, row: Row) -> Value:
    """Return the sum of a float over the row."""
    return row.fold("sum", x)[0] + 0.0  # or the sign of a zero would tell how the row was padded


def sum_in_halves(x: Element, row: Row) -> tuple[Value, Value]:
    """Return the sum of a row of integers as (sum >> 32, an i64 that has the sum's low 32 bits).

    The upper and the lower halves of the elements are added up apart, so that neither total overflows.
    """
    value = x.value.resized("i64", signed=True)
    (lower,) = row.fold("integer_sum", value & LOW_32_BITS)
    (upper,) = row.fold("integer_sum", value >> 32 if x.high > S64_MAX else value.ashr(32))
    return upper + (lower >> 32), lower


def integer_from_halves(upper: Value, lower: Value, is_signed: bool) -> tuple[SignMagnitude, Value]:
    """Return a sum that is given as `sum_in_halves` gives it, and whether its magnitude fits 64 bits."""
    negative = upper < 0 if is_signed else never(upper)
    low_64_bits = (upper << 32) | (lower & LOW_32_BITS)
    fits_negative = negative & upper.ashr(32).eq(-1) & ~low_64_bits.eq(0)
    fits = fits_negative | (upper >> 32).eq(0)
    return SignMagnitude(negative, select(fits, select(negative, -low_64_bits, low_64_bits), -1)), fits


def _integer_sum(x: Element, row: Row) -> tuple[SignMagnitude, Value]:
    """Return the sum of a row of integers, and the same sum as a float, which does not saturate."""
    if x.max_magnitude <= 1 << 24:  # it would take 2**39 of these to overflow an i64
        (total,) = row.fold("integer_sum", x.value.resized("i64", signed=True))
        return SignMagnitude.of(stored(total, S64)), total.op("sitofp", row.float_type)
    upper, lower = sum_in_halves(x, row)
    exact, fits = integer_from_halves(upper, lower, is_signed=x.low < 0)
    float_magnitude = exact.magnitude.op("uitofp", row.float_type)
    float_if_huge = upper.op("sitofp" if x.low < 0 else "uitofp", row.float_type) * 2.0**32
    as_float = select(fits, select(exact.negative, -float_magnitude, float_magnitude), float_if_huge)
    return exact, as_float


def _sum(x: Element, row: Row) -> Element:
    if x.dtype.is_float:
        return float_result(float_sum(x.as_float(row.float_type), row))
    total, _ = _integer_sum(x, row)
    return total.to(row.result_type)


def _wrapping_fold(x: Element, row: Row, *, combiner: str) -> Element:
    (total,) = row.fold(combiner, x.value.resized("i64", signed=True))
    return stored(total, row.result_type)


def _mean(x: Element, row: Row) -> Element:
    if not x.dtype.is_float:
        _, total = _integer_sum(x, row)
        return float_result(total / row.length())
    value = x.as_float(row.float_type)
    total = float_sum(value, row)
    mean = total / row.length()
    if not may_leave_range(x, row.float_type):
        return float_result(mean)
    overflowed = ~(abs(total) < math.inf)
    scale = SAFE_RANGES[row.float_type].scale_down
    scaled_mean = float_sum(value * scale, row.guarded(overflowed)) / row.length()
    # The mean of finite values is finite, even if rounding has taken it just past the largest.
    largest = largest_finite(F64 if row.float_type == "f64" else F32) * scale
    scaled_mean = select(abs(scaled_mean) < math.inf, clamp(scaled_mean, -largest, largest), scaled_mean)
    return float_result(branch(overflowed, scaled_mean * (1 / scale), mean))


def integer_product(x: Element, row: Row) -> Partial:
    """Return the sign and the magnitude of the product of a row of integers. That sticks at 2**64 - 1."""
    factor = SignMagnitude.of(x)
    return row.fold("integer_product", factor.negative.resized("i32"), factor.magnitude)


def _prod(x: Element, row: Row) -> Element:
    if x.dtype.is_float:
        return float_result(row.fold("product", x.as_float(row.float_type))[0])
    return product_as_integer(integer_product(x, row)).to(row.result_type)


def _float_with_same_variance(x: Element, row: Row) -> Value:
    if x.max_magnitude > 1 << 53:  # not even f64 holds these, but it may hold their differences
        return (_extreme(x, row, least=False).value - x.value).op("uitofp", row.float_type)
    return x.as_float(row.float_type)


def _squared_deviations(value: Value, row: Row) -> tuple[Value, Value]:
    """Return the sum of the squares of a row's distances from its mean, and the row's first element."""
    _, first, offset, squares = row.fold("moments", value.like(1.0), value, value.like(0.0), value.like(0.0))
    nan_if_infinite = (first - first) + (offset - offset)  # 0, unless an element is infinite
    return squares + nan_if_infinite, first


def _variance(squares: Value, row: Row) -> Value:
    return squares / at_least(row.length() - row.ddof, 0.0)


def _var(x: Element, row: Row) -> Element:
    value = _float_with_same_variance(x, row)
    squares, _ = _squared_deviations(value, row)
    variance = _variance(squares, row)
    if not may_leave_range(x, row.float_type):
        return float_result(variance)
    # A tiny row is not rescaled: where its squares are subnormal, so is its variance.
    huge = is_huge(squares)
    scale = SAFE_RANGES[row.float_type].scale_down
    scaled_squares, _ = _squared_deviations(value * scale, row.guarded(huge))
    return float_result(branch(huge, _variance(scaled_squares, row) * (1 / scale) * (1 / scale), variance))


def _std(x: Element, row: Row) -> Element:
    value = _float_with_same_variance(x, row)
    squares, first = _squared_deviations(value, row)
    deviation = _variance(squares, row).op("sqrt")
    if not may_leave_range(x, row.float_type):
        return float_result(deviation)
    needed, scale = rescaling_for(squares, row.length(), first)
    scaled_squares, _ = _squared_deviations(value * scale, row.guarded(needed))
    return float_result(branch(needed, _variance(scaled_squares, row).op("sqrt") / scale, deviation))


def _norm(x: Element, row: Row) -> Element:
    value = x.as_float(row.float_type)
    squares = float_sum(value * value, row)
    norm = squares.op("sqrt")
    if not may_leave_range(x, row.float_type):
        return float_result(norm)
    needed, scale = rescaling_for(squares, row.length())
    scaled = value * scale
    scaled_norm = float_sum(scaled * scaled, row.guarded(needed)).op("sqrt")
    return float_result(branch(needed, scaled_norm / scale, norm))


def _flip_negatives(bits: Value) -> Value:
    """Turn a float's bits into a signed integer that sorts as the float does, or turn that back.

    A negative float's bits grow as it falls, so all but its sign bit are inverted.
    """
    return bits ^ (bits.ashr(bits_of(bits.type) - 1) >> 1)


def _flip_u64(value: Value, x: Element) -> Value:
    """If `x` is a u64, turn a value of it into a signed integer that sorts as it does, or turn that back."""
    return value ^ (1 << 63) if x.high > S64_MAX else value


def sort_key(x: Element, least: bool, zeros_tie: bool = False) -> Value:
    """Return a signed integer that is greatest for NaN, and next for the greatest or the `least` number.

    -0.0 counts as less than 0.0, unless `zeros_tie`.
    """
    if x.dtype.is_float:
        value = -x.value if least else x.value
        key = _flip_negatives((value + 0.0 if zeros_tie else value).bitcast())
        greatest_key = (1 << (bits_of(key.type) - 1)) - 1
        return select(x.value.is_nan(), greatest_key, key)
    key = _flip_u64(x.value, x)
    return ~key if least else key


def from_sort_key(key: Value, x: Element, least: bool) -> Element:
    """Return the element that has a `sort_key`. It has the type and the range of `x`."""
    if x.dtype.is_float:
        value = _flip_negatives(key).bitcast()
        return float_result(-value if least else value)
    return integer(_flip_u64(~key if least else key, x), x.low, x.high, x.dtype)


def _extreme(x: Element, row: Row, *, least: bool) -> Element:
    (key,) = row.fold("greatest", sort_key(x, least))
    return from_sort_key(key, x, least)


def _position_of_extreme(x: Element, row: Row, *, least: bool) -> Element:
    index = row.builder.apply("index", "i64", ())
    _, position = row.fold("first_greatest", sort_key(x, least, zeros_tie=True), index)
    return integer(position, 0, S64_MAX, S64)


def _float_absmax(x: Value, row: Row) -> Element:
    # Without their signs, floats have the order of their bits, and NaN is the greatest.
    (bits,) = row.fold("greatest", abs(x).bitcast())
    return float_result(at_least(bits, 0).bitcast())  # an empty row gives 0


def _absmax(x: Element, row: Row) -> Element:
    if x.dtype.is_float:
        return _float_absmax(x.value, row)
    a = SignMagnitude.of(_extreme(x, row, least=False)).magnitude
    b = SignMagnitude.of(_extreme(x, row, least=True)).magnitude
    return SignMagnitude(never(a), select(a.ult(b), b, a)).to(row.result_type)


def any_in_row(truth: Value, row: Row) -> Value:
    """Return whether an i1 is true for any element of the row."""
    return row.fold("greatest", truth.resized("i32"))[0] > 0


def _peak(x: Element, row: Row) -> Value:
    return row.fold("peak", x.as_float(row.float_type))[0]


def _log_mass(x: Element, row: Row) -> Value:
    """Return log(sum(exp(x - peak))).

    Each element that equals the peak adds 1. Those are counted apart, as a 1 would swallow the small terms.
    """
    value, peak = x.as_float(row.float_type), _peak(x, row)
    is_peak = value.eq(peak)
    peak_count = row.fold("integer_sum", is_peak.resized("i64"))[0].op("sitofp", row.float_type)
    others = float_sum(select(is_peak, 0.0, boosted_exp(value - peak)), row) / exp_boost(row.float_type)
    return select(peak_count.eq(1.0) & (others <= 1.0), log1p_of_fraction(others), log(peak_count + others))


def _float_of_16_bits_or_more(dtype: DataType) -> DataType:
    return dtype if dtype.is_float and dtype.bits >= 16 else F32


def _type_of_total(dtype: DataType) -> DataType:
    return _float_of_16_bits_or_more(dtype) if dtype.is_float else accumulator(dtype)


def is_long_integer(dtype: DataType) -> bool:
    """Return whether a type has integers that an f32 would not tell apart."""
    return not dtype.is_float and dtype.bits > 16


class ReductionEntry(NamedTuple):
    """An entry of the catalogue of reductions."""

    compute: Callable[[Element, Row], Element]  # computes the result
    result_type: Callable[[DataType], DataType] = (
        _float_of_16_bits_or_more  # gives its type, from the source's
    )
    needs_elements: bool = False  # an empty row is an error
    needs_f64: Callable[[DataType], bool] = lambda _: False  # says whether a type of source needs f64
    takes_ddof: bool = False


REDUCTIONS = {
    "sum": ReductionEntry(_sum, _type_of_total),
    "prod": ReductionEntry(_prod, _type_of_total),
    "mean": ReductionEntry(_mean),
    "var": ReductionEntry(_var, needs_f64=is_long_integer, takes_ddof=True),
    "std": ReductionEntry(_std, needs_f64=is_long_integer, takes_ddof=True),
    "min": ReductionEntry(partial(_extreme, least=True), lambda dtype: dtype, needs_elements=True),
    "max": ReductionEntry(partial(_extreme, least=False), lambda dtype: dtype, needs_elements=True),
    "absmax": ReductionEntry(_absmax, lambda dtype: dtype, needs_elements=True),
    "argmin": ReductionEntry(partial(_position_of_extreme, least=True), lambda _: S64, needs_elements=True),
    "argmax": ReductionEntry(partial(_position_of_extreme, least=False), lambda _: S64, needs_elements=True),
    "any": ReductionEntry(lambda x, row: boolean(any_in_row(x.truth(), row)), lambda _: BOOL),
    "all": ReductionEntry(lambda x, row: boolean(~any_in_row(~x.truth(), row)), lambda _: BOOL),
    # In f64, a type with f32's range needs no rescaling.
    "norm": ReductionEntry(
        _norm, needs_f64=lambda dtype: dtype in (F32, BF16, E8M0) or is_long_integer(dtype)
    ),
    "logsumexp": ReductionEntry(lambda x, row: float_result(_peak(x, row) + _log_mass(x, row))),
}
# The reductions that other operations are built from. Users cannot name them.
INTERNAL_REDUCTIONS = {
    # NumPy's totals of integers, which wrap.
    "wrapping_sum": ReductionEntry(partial(_wrapping_fold, combiner="integer_sum"), accumulator),
    "wrapping_prod": ReductionEntry(partial(_wrapping_fold, combiner="wrapping_product"), accumulator),
    # For softmax. The peak is the maximum, except that it passes over NaN and is never -inf.
    "peak": ReductionEntry(lambda x, row: floating(_peak(x, row))),
    "log_mass": ReductionEntry(lambda x, row: float_result(_log_mass(x, row))),
    # For dynamic scales: how far a row's values lie from zero in either direction, above it, and below it.
    "magnitude": ReductionEntry(lambda x, row: _float_absmax(x.as_float(row.float_type), row)),
    "above": ReductionEntry(lambda x, row: _float_absmax(at_least(x.as_float(row.float_type), 0.0), row)),
    "below": ReductionEntry(lambda x, row: _float_absmax(at_most(x.as_float(row.float_type), 0.0), row)),
}


def reduction_name(name: object) -> str:
    """Return a user's name for a reduction, or raise if there is no such reduction."""
    if not isinstance(name, str) or name not in REDUCTIONS:
        raise InvalidArguments(f"unknown reduction {name!r}; the reductions are {' '.join(REDUCTIONS)}")
    return name
