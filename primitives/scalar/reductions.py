"""Every reduction, written as folds over the elements of a row. Its entry here gives it to every engine."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ...memory.dtypes import BOOL, F32, F64, S64, DataType
from ...memory.errors import InvalidArguments
from .arithmetic import Wide, accumulator
from .combiners import COMBINERS, Partial
from .elements import Element, boolean, floating, integer, largest_finite, stored
from .expression import ScalarBuilder, Value, at_least, at_most, bits_of, branch, constant, select
from .functions import maths
from .rescaling import RANGES, is_huge, may_leave_range, rescaling_for

_HALF = 0xFFFFFFFF


class Row(NamedTuple):
    """The elements that one result is made from."""

    builder: ScalarBuilder
    real: str  # the register of floating arithmetic
    result: DataType  # as it is carried
    ddof: float
    empty: bool
    guard: Value | None = None  # if given, the folds are needed only for the rows of which it is true

    def guarded(self, guard: Value) -> Row:
        return self._replace(guard=guard)

    def fold(self, combiner: str, *leaves: Value) -> Partial:
        if self.empty:
            return COMBINERS[combiner].identity(self.builder, [leaf.type for leaf in leaves])
        return folded(combiner, leaves, self.guard)

    def length(self) -> Value:
        count = constant(self.builder, "i64", 0) if self.empty else self.builder.apply("count", "i64", ())
        return count.op("sitofp", self.real)


def folded(combiner: str, leaves: Partial, guard: Value | None = None) -> list[Value]:
    """Return the values that a row's leaves merge to. They are arbitrary where a `guard` is false."""
    builder = leaves[0].builder
    whole = builder.apply("fold", leaves[0].type, leaves, combiner)
    args = (whole,) if guard is None else (whole, guard)
    return [builder.apply("item", leaf.type, args, n) for n, leaf in enumerate(leaves)]


def _settled(x: Value) -> Element:
    """With one NaN for all, as processors differ in which they give."""
    return floating(select(x.is_nan(), math.nan, x))


def total_of(x: Value, row: Row) -> Value:
    return row.fold("sum", x)[0] + 0.0  # or the sign of a zero would tell how the row was padded


def _exact_total(x: Element, row: Row) -> tuple[Wide, Value]:
    """The sum of integers, and the same as a float, which does not saturate."""
    value = x.value.resized("i64", signed=True)
    if x.reach <= 1 << 24:
        (total,) = row.fold("whole_sum", value)
        return Wide.of(stored(total, S64), False), total.op("sitofp", row.real)
    (low,) = row.fold("whole_sum", value & _HALF)
    (high,) = row.fold("whole_sum", value >> 32 if x.high >> 63 else value.ashr(32))
    high = high + (low >> 32)
    negative, low = high < 0 if x.low < 0 else high.ult(0), high << 32 | low & _HALF
    fits = negative & high.ashr(32).eq(-1) & ~low.eq(0) | (high >> 32).eq(0)
    magnitude = select(fits, select(negative, -low, low), -1)
    near = magnitude.op("uitofp", row.real)
    far = high.op("sitofp" if x.low < 0 else "uitofp", row.real) * 2.0**32
    return Wide(negative, magnitude, False), select(fits, select(negative, -near, near), far)


def _sum(x: Element, row: Row) -> Element:
    if x.dtype.is_float:
        return _settled(total_of(x.real(row.real), row))
    return _exact_total(x, row)[0].to(row.result)


def _wrapping(combiner: str) -> Callable[[Element, Row], Element]:
    return lambda x, row: stored(row.fold(combiner, x.value.resized("i64", signed=True))[0], row.result)


def _mean(x: Element, row: Row) -> Element:
    if not x.dtype.is_float:
        return _settled(_exact_total(x, row)[1] / row.length())
    value = x.real(row.real)
    total = total_of(value, row)
    mean = total / row.length()
    if not may_leave_range(x, row.real):
        return _settled(mean)
    overflowed, down = ~(abs(total) < math.inf), RANGES[row.real].down
    scaled = total_of(value * down, row.guarded(overflowed)) / row.length()
    # The mean of finite values is finite, even if rounding has taken it just past the largest.
    largest = largest_finite(F64 if row.real == "f64" else F32) * down
    scaled = select(abs(scaled) < math.inf, at_most(at_least(scaled, -largest), largest), scaled)
    return _settled(branch(overflowed, scaled * (1 / down), mean))


def _prod(x: Element, row: Row) -> Element:
    if x.dtype.is_float:
        return _settled(row.fold("product", x.real(row.real))[0])
    negative, magnitude, _ = Wide.of(x, False)
    sign, magnitude = row.fold("whole_product", negative.resized("i32"), magnitude)
    return Wide(~sign.eq(0), magnitude, False).to(row.result)


def _spread_value(x: Element, row: Row) -> Value:
    """Return a float that has the same variance as the element."""
    if x.reach > 1 << 53:  # not even f64 holds these, but it may hold their differences
        return (_extreme(False)(x, row).value - x.value).op("uitofp", row.real)
    return x.real(row.real)


def _deviations(value: Value, row: Row) -> tuple[Value, Value]:
    """Return the sum of the squares of a row's distances from its mean, and its first element."""
    _, first, offset, squares = row.fold("moments", value.like(1.0), value, value.like(0.0), value.like(0.0))
    unbounded = (first - first) + (offset - offset)  # NaN if any element is infinite
    return squares + unbounded, first


def _variance(squares: Value, row: Row) -> Value:
    return squares / at_least(row.length() - row.ddof, 0.0)


def _var(x: Element, row: Row) -> Element:
    """A tiny row is not rescaled: where its squares are subnormal, so is its variance."""
    value = _spread_value(x, row)
    squares, _ = _deviations(value, row)
    variance = _variance(squares, row)
    if not may_leave_range(x, row.real):
        return _settled(variance)
    huge, down = is_huge(squares), RANGES[row.real].down
    scaled_squares, _ = _deviations(value * down, row.guarded(huge))
    return _settled(branch(huge, _variance(scaled_squares, row) * (1 / down) * (1 / down), variance))


def _std(x: Element, row: Row) -> Element:
    value = _spread_value(x, row)
    squares, first = _deviations(value, row)
    deviation = _variance(squares, row).op("sqrt")
    if not may_leave_range(x, row.real):
        return _settled(deviation)
    needed, scale = rescaling_for(squares, row.length(), first)
    scaled_squares, _ = _deviations(value * scale, row.guarded(needed))
    return _settled(branch(needed, _variance(scaled_squares, row).op("sqrt") / scale, deviation))


def _norm(x: Element, row: Row) -> Element:
    value = x.real(row.real)
    squares = total_of(value * value, row)
    norm = squares.op("sqrt")
    if not may_leave_range(x, row.real):
        return _settled(norm)
    needed, scale = rescaling_for(squares, row.length())
    scaled = value * scale
    return _settled(branch(needed, total_of(scaled * scaled, row.guarded(needed)).op("sqrt") / scale, norm))


def _top(type: str) -> int:
    return (1 << bits_of(type) - 1) - 1


def _monotonic(bits: Value) -> Value:
    """Turns a float's bits into an integer of the same order, and back."""
    return bits ^ bits.ashr(bits_of(bits.type) - 1) >> 1


def _key(x: Element, least: bool, zeros_tie: bool = False) -> Value:
    """A signed integer that is greatest for NaN, and next for the greatest or the least number."""
    if x.dtype.is_float:
        value = -x.value if least else x.value
        key = _monotonic((value + 0.0 if zeros_tie else value).recast())
        return select(x.value.is_nan(), _top(key.type), key)
    key = x.value ^ 1 << 63 if x.high >> 63 else x.value
    return ~key if least else key


def _extreme(least: bool) -> Callable[[Element, Row], Element]:
    def form(x: Element, row: Row) -> Element:
        (key,) = row.fold("greatest", _key(x, least))
        if x.dtype.is_float:
            value = _monotonic(key).recast()
            return _settled(-value if least else value)
        key = ~key if least else key
        return integer(key ^ 1 << 63 if x.high >> 63 else key, x.low, x.high, x.dtype)

    return form


def _place(least: bool) -> Callable[[Element, Row], Element]:
    def form(x: Element, row: Row) -> Element:
        index = row.builder.apply("index", "i64", ())
        return integer(row.fold("first_greatest", _key(x, least, True), index)[1], 0, _top("i64"), S64)

    return form


def _magnitude(x: Value, row: Row) -> Element:
    """Without their signs, floats have the order of their bits, and NaN is the greatest."""
    return _settled(at_least(row.fold("greatest", abs(x).recast())[0], 0).recast())


def _absmax(x: Element, row: Row) -> Element:
    if x.dtype.is_float:
        return _magnitude(x.value, row)
    a, b = (Wide.of(_extreme(least)(x, row), False).magnitude for least in (False, True))
    return Wide(a.ult(0), select(a.ult(b), b, a), False).to(row.result)


def _some(truth: Value, row: Row) -> Value:
    return row.fold("greatest", truth.resized("i32"))[0] > 0


def _peak(x: Element, row: Row) -> Value:
    return row.fold("peak", x.real(row.real))[0]


def _log_mass(x: Element, row: Row) -> Value:
    """log(sum(exp(x - peak))). The peak's own 1 is kept out of the sum, where it would swallow the rest."""
    value, peak = x.real(row.real), _peak(x, row)
    ties = row.fold("whole_sum", value.eq(peak).resized("i64"))[0].op("sitofp", row.real)
    rest = total_of(select(value.eq(peak), 0.0, maths.raised_exp(value - peak)), row) / maths.raised(row.real)
    return select(ties.eq(1.0) & (rest <= 1.0), maths.log1p(rest), maths.log(ties + rest))


def _wide_float(dtype: DataType) -> DataType:
    return dtype if dtype.is_float and dtype.bits >= 16 else F32


def _additive(dtype: DataType) -> DataType:
    return _wide_float(dtype) if dtype.is_float else accumulator(dtype)


def is_long(dtype: DataType) -> bool:
    """Whether it has integers that an f32 would not tell apart."""
    return not dtype.is_float and dtype.bits > 16


class ReductionEntry(NamedTuple):
    form: Callable[[Element, Row], Element]
    type: Callable[[DataType], DataType] = _wide_float  # of the result, from the source's
    needs_elements: bool = False
    doubles: Callable[[DataType], bool] = lambda _: False  # whether such a source needs f64 arithmetic
    takes_ddof: bool = False


REDUCTIONS = {
    "sum": ReductionEntry(_sum, _additive),
    "prod": ReductionEntry(_prod, _additive),
    "mean": ReductionEntry(_mean),
    "var": ReductionEntry(_var, doubles=is_long, takes_ddof=True),
    "std": ReductionEntry(_std, doubles=is_long, takes_ddof=True),
    "min": ReductionEntry(_extreme(True), lambda dtype: dtype, True),
    "max": ReductionEntry(_extreme(False), lambda dtype: dtype, True),
    "absmax": ReductionEntry(_absmax, lambda dtype: dtype, True),
    "argmin": ReductionEntry(_place(True), lambda _: S64, True),
    "argmax": ReductionEntry(_place(False), lambda _: S64, True),
    "any": ReductionEntry(lambda x, row: boolean(_some(x.truth(), row)), lambda _: BOOL),
    "all": ReductionEntry(lambda x, row: boolean(~_some(~x.truth(), row)), lambda _: BOOL),
    # In f64, a type with f32's range needs no rescaling.
    "norm": ReductionEntry(_norm, doubles=lambda dtype: dtype in ("f32", "bf16", "e8m0") or is_long(dtype)),
    "logsumexp": ReductionEntry(lambda x, row: _settled(_peak(x, row) + _log_mass(x, row))),
}
# What softmax, dynamic scales and NumPy's integer totals are made of. `above` and `below` are how far a row
# reaches from zero.
INGREDIENTS = {
    "wrapping_sum": ReductionEntry(_wrapping("whole_sum"), accumulator),
    "wrapping_prod": ReductionEntry(_wrapping("wrapping_product"), accumulator),
    "peak": ReductionEntry(lambda x, row: floating(_peak(x, row))),
    "log_mass": ReductionEntry(lambda x, row: _settled(_log_mass(x, row))),
    "magnitude": ReductionEntry(lambda x, row: _magnitude(x.real(row.real), row)),
    "above": ReductionEntry(lambda x, row: _magnitude(at_least(x.real(row.real), 0.0), row)),
    "below": ReductionEntry(lambda x, row: _magnitude(at_most(x.real(row.real), 0.0), row)),
}


def reduction_name(name: Any) -> str:
    if not isinstance(name, str) or name not in REDUCTIONS:
        raise InvalidArguments(f"unknown reduction {name!r}; the reductions are {' '.join(REDUCTIONS)}")
    return name
