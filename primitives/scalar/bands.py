"""The arithmetic of bands, in which each result combines a run of neighbours along each of some axes.

Pooling and resampling are products with a banded matrix along each axis, and so are their gradients. The
elements that one result reads along an axis are its *taps*. Every result has equally many, and all lie inside
the axis: at an edge the run is moved inwards, and the taps that it gains have no weight. For a window of 3
that is centred on each of five elements, the results 0 and 1 both read the elements 0, 1 and 2:

    result 0    1 1 0 . .
    result 1    1 1 1 . .
    result 2    . 1 1 1 .

So one program serves the edges and the interior, whatever the shape. A tap without weight is skipped, and a
NaN there spoils nothing.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...memory.dtypes import BOOL, S32, U8, DataType
from .elements import S64_MAX, Element, floating, integer, stored
from .expression import Value, at_least, branch, clamp, fma, select

FRACTION_BITS = 22  # of a weight in fixed point. That leaves an i32 room for 8 bits, an overshoot and a sign.
TapNumber = int | Value  # of a tap along one axis: a constant, or the counter of a loop


class BandAxis(NamedTuple):
    """The taps of one result along one axis."""

    tap_count: int | Value  # A number is unrolled, and an i32 is the length of a loop.
    weight: Callable[[TapNumber], Element]  # of the tap that has a given number

    def repeat(self, step: Callable[[TapNumber, Value], Value], value: Value) -> Value:
        """Set `value = step(number, value)` for each tap, and return it."""
        if isinstance(self.tap_count, Value):
            return value.builder.iterate(self.tap_count, value, step)
        for number in range(self.tap_count):
            value = step(number, value)
        return value


class Tap(NamedTuple):
    """One of a result's taps along one axis."""

    number: TapNumber
    weight: Element


# Returns the element of a table at the tap with a given number along each axis.
TapReader = Callable[[Sequence[TapNumber]], Element]


class BandTerms(NamedTuple):
    """What one result of a band is made from."""

    axes: Sequence[BandAxis]
    readers: Sequence[TapReader]  # one for each table
    zero: Value  # an i32
    float_register: str

    def read(self, taps: Sequence[Tap], table: int = 0) -> Element:
        return self.readers[table]([tap.number for tap in taps])

    @property
    def sample(self) -> Element:
        """The first table's element at the first tap."""
        return self.readers[0]([0] * len(self.axes))

    def fold(
        self,
        leaf: Callable[[Sequence[Tap]], Value],
        merge: Callable[[Value, Value, Element], Value],
        initial: Value,
        outer_taps: Sequence[Tap] = (),
    ) -> Value:
        """Merge the leaves along the last axis, then those results along the axis before it, and so on.

        `merge` takes the total so far, the next term, and that term's weight.
        """
        if len(outer_taps) == len(self.axes):
            return leaf(outer_taps)
        axis = self.axes[len(outer_taps)]

        def add_tap(number: TapNumber, total: Value) -> Value:
            tap = Tap(number, axis.weight(number))
            return merge(total, self.fold(leaf, merge, initial, [*outer_taps, tap]), tap.weight)

        return axis.repeat(add_tap, initial)

    def visit(
        self,
        update: Callable[[Sequence[Tap], Value], Value],
        initial: Value,
        backwards: bool = False,
        outer_taps: Sequence[Tap] = (),
    ) -> Value:
        """Update a value with each tap that has weight, in row-major order or in its reverse."""
        if len(outer_taps) == len(self.axes):
            return update(outer_taps, initial)
        axis = self.axes[len(outer_taps)]

        def visit_tap(turn: TapNumber, value: Value) -> Value:
            number = axis.tap_count - 1 - turn if backwards else turn
            tap = Tap(number, axis.weight(number))
            return select(tap.weight.truth(), self.visit(update, value, backwards, [*outer_taps, tap]), value)

        return axis.repeat(visit_tap, initial)

    def float_constant(self, number: float) -> Value:
        return self.zero.op("sitofp", self.float_register).like(number)


def pick(terms: BandTerms, dtype: DataType) -> Element:
    """Return the one tap as it is."""
    return terms.sample


def weighted_sum(terms: BandTerms, dtype: DataType) -> Element:
    """Add the taps from first to last, each times its weight. A weight may also be a bool."""

    def merge(total: Value, term: Value, weight: Element) -> Value:
        added = total + term if weight.dtype is BOOL else fma(term, weight.as_float(term.type), total)
        return select(weight.truth(), added, total)

    def leaf(taps: Sequence[Tap]) -> Value:
        return terms.read(taps).as_float(terms.float_register)

    return floating(terms.fold(leaf, merge, terms.float_constant(0.0)))


def fixed_point_sum(terms: BandTerms, dtype: DataType) -> Element:
    """Add bytes times weights in fixed point along one axis, and round the total half up to a byte."""
    half = terms.zero.like(1 << (FRACTION_BITS - 1))
    total = terms.fold(
        lambda taps: terms.read(taps).value, lambda total, term, weight: total + term * weight.value, half
    )
    return integer(clamp(total.ashr(FRACTION_BITS), 0, 255), 0, 255, U8)


def _ordered(x: Element) -> Value:
    """Return a number that compares as the element does. That moves a u64 into the range of s64."""
    return x.value ^ (1 << 63) if x.high > S64_MAX else x.value


def _unless_nan(terms: BandTerms, usual: Value, at_a_nan: Callable[[Sequence[Tap]], Value]) -> Value:
    """Return `usual`, or `at_a_nan` of the last tap with weight that is NaN, which their sum warns of."""
    x = terms.sample
    if not x.dtype.is_float:
        return usual
    total = terms.fold(lambda taps: terms.read(taps).value, lambda a, b, weight: a + b, x.value.like(-0.0))
    marked = terms.visit(
        lambda taps, found: select(terms.read(taps).value.is_nan(), at_a_nan(taps), found),
        usual,
    )
    return branch(total.is_nan(), marked, usual)


def _greatest_number(terms: BandTerms) -> Value:
    """Return the first greatest tap that has weight and is not NaN, as `_ordered` gives it."""
    x = terms.sample
    least = x.value.like(-math.inf) if x.dtype.is_float else _ordered(stored(x.bits.like(x.low), x.dtype))

    def merge(best: Value, term: Value, weight: Element) -> Value:
        return at_least(best, select(weight.truth(), term, least))

    return terms.fold(lambda taps: _ordered(terms.read(taps)), merge, least)


def greatest(terms: BandTerms, dtype: DataType) -> Element:
    """Return the greatest tap that has weight, or a NaN among those. With none, it is the least number."""
    x = terms.sample
    result = _unless_nan(terms, _greatest_number(terms), lambda taps: terms.read(taps).value)
    if x.dtype.is_float:
        return floating(result)
    return (
        stored(result ^ (1 << 63), x.dtype) if x.high > S64_MAX else integer(result, x.low, x.high, x.dtype)
    )


def _place(terms: BandTerms, taps: Sequence[Tap]) -> Value:
    """Return the row-major number of a tap among all the taps of a result."""
    place = terms.zero
    for axis, tap in zip(terms.axes, taps, strict=True):
        place = place * axis.tap_count + tap.number
    return place


def place_of_greatest(terms: BandTerms, dtype: DataType) -> Element:
    """Return the place of the first tap that is `greatest`, or the type's largest number if there is none.

    Of several NaNs the last is taken, as in PyTorch.
    """
    best, nowhere = _greatest_number(terms), terms.zero.like(dtype.bounds[1])

    def mark(taps: Sequence[Tap], found: Value) -> Value:
        return select(_ordered(terms.read(taps)).eq(best), _place(terms, taps), found)

    place = _unless_nan(terms, terms.visit(mark, nowhere, backwards=True), functools.partial(_place, terms))
    return integer(place, 0, dtype.bounds[1], dtype)


def routed_sum(terms: BandTerms, dtype: DataType) -> Element:
    """Add the taps whose windows have this element as their greatest, which is the gradient of `greatest`.

    The second table has each window's `place_of_greatest`. The weights of a tap add up to this element's
    place in that window, or to a negative number if it lies outside.
    """
    zero = terms.float_constant(0.0)

    def leaf(taps: Sequence[Tap]) -> Value:
        place = functools.reduce(operator.add, [tap.weight.to(S32).value for tap in taps])
        is_chosen = terms.read(taps, table=1).value.eq(place)
        return select(is_chosen, terms.read(taps).as_float(terms.float_register), zero)

    return floating(terms.fold(leaf, lambda total, term, weight: total + term, zero))
