"""Where the taps of a pool lie along one axis, and what they weigh; see `bands.py`.

Throughout, `i` is an index of the source, whose extent is `extent`, and `o` is an index of the result.
"""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

from ...memory.dtypes import S32
from .elements import Element, boolean, floating, stored
from .expression import Value, at_least, at_most, clamp, select

_OUTSIDE = -(1 << 24)  # stays negative when the places along other axes are added to it


class PoolAxis(NamedTuple):
    """A pool's options along one axis."""

    window: int
    stride: int
    before: int  # the padding
    after: int
    dilation: int

    @property
    def span(self) -> int:
        """How many elements a window reaches over, with its gaps."""
        return (self.window - 1) * self.dilation + 1

    def result_extent(self, extent: int, ceil_mode: bool) -> int:
        """Return how many windows there are.

        With `ceil_mode`, the last may hang over the padding, provided that it starts before the source ends.

        >>> [PoolAxis(3, 2, 0, 0, 1).result_extent(6, ceil_mode) for ceil_mode in (False, True)]
        [2, 3]
        """
        room = extent + self.before + self.after - self.span
        count = room // self.stride + 1
        if ceil_mode and room % self.stride and count * self.stride < extent + self.before:
            return count + 1
        return count


def _quotient(n: Value, divisor: int) -> Value:
    """Divide a number that is not negative."""
    return n >> (divisor.bit_length() - 1) if divisor.bit_count() == 1 else n // divisor


def _remainder(n: Value, divisor: int) -> Value:
    return n - _quotient(n, divisor) * divisor


class PoolTaps(NamedTuple):
    """The taps of a pool along one axis. These are the constants of its program, and hold no extent."""

    axis: PoolAxis
    tap_count: int  # of a window
    step: int  # between them. It is the dilation, unless the axis is too short to move a window inwards.
    count_padding: bool
    place_unit: int = 1  # what one tap adds to a place, which is the number of taps along the later axes

    def start(self, o: Value) -> Value:
        """Return the index at which a window starts, which is negative in the padding."""
        return o * self.axis.stride - self.axis.before

    def holds(self, i: Value, o: Value) -> Value:
        """Return whether an element is one of a window's."""
        distance = i - self.start(o)
        is_inside = distance.ult(self.axis.span)
        if self.axis.dilation == 1:
            return is_inside
        return is_inside & _remainder(distance, self.axis.dilation).eq(0)

    def first_tap(self, o: Value, extent: Value) -> Value:
        """Return the window's start, moved by whole steps until all its taps lie inside the axis."""
        start, step = self.start(o), self.step
        last_start = extent - ((self.tap_count - 1) * step + 1)
        if step == 1:
            return clamp(start, 0, last_start)
        phase = _remainder(start + self.axis.before * step, step)
        return clamp(start, phase, last_start - _remainder(last_start - phase, step))

    def divisor(self, o: Value, extent: Value) -> Value:
        """Return how many elements a mean counts in a window. Any that lie past the padding are left out."""
        axis, start = self.axis, self.start(o)
        low, high = (-axis.before, extent + axis.after) if self.count_padding else (0, extent)

        def taps_before(index: Value | int) -> Value:
            distance = at_least(index - start, 0)
            return at_most(_quotient(distance + (axis.dilation - 1), axis.dilation), axis.window)

        return taps_before(high) - taps_before(low)


# The functions of a `BandRule`. The first argument of each is a `PoolTaps`.


def first_element(taps: PoolTaps, o: Value, extent: Value, result_extent: Value, count: Value) -> Value:
    return taps.first_tap(o, extent)


def is_in_window(taps: PoolTaps, i: Value, o: Value, extent: Value, result_extent: Value) -> Element:
    return boolean(taps.holds(i, o))


def first_window(taps: PoolTaps, i: Value, result_extent: Value, extent: Value, count: Value) -> Value:
    """Return the first of `count` windows, among which are all that hold an element."""
    last = _quotient(i + taps.axis.before, taps.axis.stride)
    return clamp(last + 1 - count, 0, result_extent - count)


def share_of_mean(taps: PoolTaps, o: Value, i: Value, result_extent: Value, extent: Value) -> Element:
    """Return the weight that an element has in a window's mean."""
    return floating(select(taps.holds(i, o), 1.0 / taps.divisor(o, extent).op("sitofp", "f64"), 0.0))


def place_in_window(taps: PoolTaps, o: Value, i: Value, result_extent: Value, extent: Value) -> Element:
    """Return what this axis adds to an element's place among a window's taps; see `bands.routed_sum`."""
    number = _quotient(i - taps.first_tap(o, extent), taps.step).resized("i32")
    return stored(select(taps.holds(i, o), number * taps.place_unit, _OUTSIDE), S32)


def mean(total: Element, *sizes: Element, axes: tuple[PoolTaps, ...], register: str) -> Element:
    """Divide a window's sum by its count. `sizes` has the window's index and the extent, for each axis."""
    divisors = [
        taps.divisor(o.value.resized(register), extent.value.resized(register)).op("sitofp", total.value.type)
        for taps, o, extent in zip(axes, sizes[::2], sizes[1::2], strict=True)
    ]
    return floating(total.value / functools.reduce(operator.mul, divisors))
