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
from .elements import S64_MAX, Element, boolean, floating, integer, stored
from .expression import Value, branch, clamp, fma, select

FRACTION_BITS = 22  # of a weight in fixed point. That leaves an i32 room for 8 bits, an overshoot and a sign.


class BandAxis(NamedTuple):
    """The taps of one result along one axis."""

    tap_count: int | Value  # A number is unrolled, and an i32 is the length of a loop.
    weight: Callable[[Value], Element]  # of the tap that has a given number
    is_interior: Value | None = None  # whether all the weights are true, if that is quick to tell


class Tap(NamedTuple):
    """One of a result's taps along one axis."""

    number: Value
    weight: Element


# Returns the element of a table at the tap with a given number along each axis.
TapReader = Callable[[Sequence[Value]], Element]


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
        return self.readers[0]([self.zero] * len(self.axes))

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

        def add_tap(number: Value, total: Value) -> Value:
            tap = Tap(number, axis.weight(number))
            return merge(total, self.fold(leaf, merge, initial, [*outer_taps, tap]), tap.weight)

        if isinstance(axis.tap_count, Value):
            return initial.builder.iterate(axis.tap_count, initial, add_tap)
        total = initial
        for number in range(axis.tap_count):
            total = add_tap(self.zero.like(number), total)
        return total

    def by_cheapest_way(self, compute: Callable[[BandTerms], Value]) -> Value:
        """Return `compute(self)`. Away from the edges, a kernel skips the tests of the weights."""
        flags = [axis.is_interior for axis in self.axes if axis.is_interior is not None]
        if len(flags) < len(self.axes):
            return compute(self)
        true = boolean(self.zero.eq(0))
        interior = self._replace(axes=[BandAxis(axis.tap_count, lambda number: true) for axis in self.axes])
        return branch(~functools.reduce(operator.and_, flags), compute(self), compute(interior))

    def float_constant(self, number: float) -> Value:
        return self.zero.op("sitofp", self.float_register).like(number)


def pick(terms: BandTerms, dtype: DataType) -> Element:
    """Return the one tap as it is."""
    return terms.sample


def weighted_sum(terms: BandTerms, dtype: DataType) -> Element:
    """Add the taps from first to last, each times its weight. A weight may also be a bool."""
    zero = terms.float_constant(0.0)

    def leaf(taps: Sequence[Tap]) -> Value:
        return terms.read(taps).as_float(terms.float_register)

    def add(total: Value, term: Value, weight: Element) -> Value:
        return total + term if weight.dtype is BOOL else fma(term, weight.as_float(term.type), total)

    def add_if_weighted(total: Value, term: Value, weight: Element) -> Value:
        return select(weight.truth(), add(total, term, weight), total)

    if terms.axes[0].weight(terms.zero).dtype is BOOL:
        return floating(terms.by_cheapest_way(lambda way: way.fold(leaf, add_if_weighted, zero)))
    # A tap without weight adds nothing, unless it is not finite. That shows as a NaN.
    total = terms.fold(leaf, add, zero)
    return floating(branch(total.is_nan(), terms.fold(leaf, add_if_weighted, zero), total))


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


def _greatest_ordered(terms: BandTerms) -> Value:
    def merge(total: Value, term: Value, weight: Element) -> Value:
        wins = (term > total) | term.is_nan() if term.type[0] == "f" else term > total
        return select(weight.truth() & wins, term, total)

    x = terms.sample
    least = x.value.like(-math.inf) if x.dtype.is_float else _ordered(stored(x.bits.like(x.low), x.dtype))
    return terms.by_cheapest_way(lambda way: way.fold(lambda taps: _ordered(way.read(taps)), merge, least))


def greatest(terms: BandTerms, dtype: DataType) -> Element:
    """Return the greatest tap that has weight, or a NaN among those. With none, it is the least number."""
    x, result = terms.sample, _greatest_ordered(terms)
    if x.dtype.is_float:
        return floating(result)
    return (
        stored(result ^ (1 << 63), x.dtype) if x.high > S64_MAX else integer(result, x.low, x.high, x.dtype)
    )


def _place(terms: BandTerms, numbers: Sequence[Value]) -> Value:
    """Return the row-major number of a tap among all the taps of a result."""
    place = numbers[0]
    for axis, number in zip(terms.axes[1:], numbers[1:], strict=True):
        place = place * axis.tap_count + number
    return place


def place_of_greatest(terms: BandTerms, dtype: DataType) -> Element:
    """Return the place of the first tap that is `greatest`, or the type's largest number if there is none."""
    best, nowhere = _greatest_ordered(terms), terms.zero.like(dtype.bounds[1])

    def leaf(taps: Sequence[Tap]) -> Value:
        x = _ordered(terms.read(taps))
        is_best = x.eq(best) | x.is_nan() if x.type[0] == "f" else x.eq(best)
        return select(is_best, _place(terms, [tap.number for tap in taps]), nowhere)

    def merge(total: Value, term: Value, weight: Element) -> Value:
        return select(weight.truth() & (term < total), term, total)

    return integer(
        terms.by_cheapest_way(lambda way: way.fold(leaf, merge, nowhere)), 0, dtype.bounds[1], dtype
    )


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
