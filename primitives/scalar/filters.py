"""Where the taps of a resampling lie along one axis, and what they weigh; see `bands.py`.

Throughout, `i` is an index of the source, whose extent is `extent`, and `o` is an index of the result, whose
extent is `size`. The arithmetic is f64. With antialiasing it takes the same steps as Pillow's, whose weights
must be met to the last of their 22 bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from ...memory.dtypes import S32
from .bands import FRACTION_BITS
from .elements import Element, floating, stored
from .expression import Value, at_least, clamp, fma, select
from .functions.maths import floor
from .functions.trigonometry import sin


def _box(x: Value, antialias: bool) -> Value:
    return x.like(1.0)


def _triangle(x: Value, antialias: bool) -> Value:
    return at_least(1.0 - abs(x), 0.0)


def _cubic(x: Value, antialias: bool) -> Value:
    """Return Keys' kernel. As in PyTorch, it is Pillow's with antialiasing, and OpenCV's without."""
    a, x = -0.5 if antialias else -0.75, abs(x)
    inner = ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0
    outer = (((x - 5.0) * x + 8.0) * x - 4.0) * a
    return select(x < 1.0, inner, select(x < 2.0, outer, 0.0))


def _sinc(x: Value) -> Value:
    angle = x * math.pi
    return select(x.eq(0.0), 1.0, sin(angle) / angle)


def _lanczos(x: Value, antialias: bool) -> Value:
    is_root = x.op("rint").eq(x) & ~x.eq(0.0)  # where the sine of a rounded angle is not quite zero
    return select((abs(x) < 3.0) & ~is_root, _sinc(x) * _sinc(x / 3.0), 0.0)


class FilterShape(NamedTuple):
    """A filter's function of the distance to a sample, and how many elements lie under that."""

    function: Callable[[Value, bool], Value]
    width: int


FILTERS = {
    "nearest": FilterShape(_box, 1),
    "linear": FilterShape(_triangle, 2),
    "cubic": FilterShape(_cubic, 4),
    "lanczos": FilterShape(_lanczos, 6),
}


def _real(n: Value) -> Value:
    return n.op("sitofp", "f64")


class Filter(NamedTuple):
    """A resampling's options."""

    method: str
    antialias: bool

    @property
    def width(self) -> int:
        return FILTERS[self.method].width

    def at(self, distance: Value) -> Value:
        return FILTERS[self.method].function(distance, self.antialias)

    def reach(self, extent: int, size: int) -> int:
        """Return the filter's width, in units of which an element has `size`, and a sample `extent`."""
        return self.width * (max(extent, size) if self.antialias else size)

    def _reach(self, extent: Value, size: Value) -> Value:
        return (at_least(extent, size) if self.antialias else size) * float(self.width)

    def start(self, o: Value, extent: Value, size: Value) -> Value:
        """Return the first element under a sample's filter, which may lie outside the axis."""
        return floor(((2.0 * o + 1.0) * extent - self._reach(extent, size) + size) / (2.0 * size))

    def first_reader(self, i: Value, extent: Value, size: Value) -> Value:
        """Return the first sample that has an element under its filter, which may lie outside the result."""
        return -floor((self._reach(extent, size) + extent - (2.0 * i + 1.0) * size) / (2.0 * extent))

    def stretched_weight(self, i: Value, o: Value, extent: Value, size: Value) -> Value:
        """Return an element's weight under a filter that is widened to cover a sample, before normalising."""
        scale = extent / size
        return self.at((i - (o + 0.5) * scale + 0.5) * (1.0 / at_least(scale, 1.0)))

    def clamped_weight(self, i: Value, o: Value, extent: Value, size: Value) -> Value:
        """Return an element's weight in a sample, if the elements at the edges are repeated outwards."""
        start = self.start(o, extent, size)
        start_distance = fma(start, 2.0 * size, size - (2.0 * o + 1.0) * extent) / (2.0 * size)

        def sum_of_taps(counts: Callable[[Value], Value]) -> Value:
            def add_tap(number: Value, total: Value) -> Value:
                weight = self.at(start_distance + _real(number))
                return select(counts(start + _real(number)), total + weight, total)

            count = i.op("fptosi", "i32").like(self.width)
            return i.builder.iterate(count, i.like(0.0), add_tap)

        own = sum_of_taps(lambda index: clamp(index, 0.0, extent - 1.0).eq(i))
        return own / sum_of_taps(lambda index: index.eq(index))


def _inside(first: Value, extent: Value, count: Value) -> Value:
    return clamp(first.op("fptosi", extent.type), 0, extent - count)


# The functions of a `BandRule`. The first argument of each is a `Filter`.


def first_element(filter: Filter, o: Value, extent: Value, size: Value, count: Value) -> Value:
    return _inside(filter.start(_real(o), _real(extent), _real(size)), extent, count)


def first_sample(filter: Filter, i: Value, size: Value, extent: Value, count: Value) -> Value:
    return _inside(filter.first_reader(_real(i), _real(extent), _real(size)), size, count)


def weight_of_element(filter: Filter, i: Value, o: Value, extent: Value, size: Value) -> Element:
    """Return an element's weight in a sample. With antialiasing, it is yet to be divided by the `total`."""
    weigh = filter.stretched_weight if filter.antialias else filter.clamped_weight
    return floating(weigh(*map(_real, (i, o, extent, size))))


def weight_in_sample(filter: Filter, o: Value, i: Value, size: Value, extent: Value) -> Element:
    return weight_of_element(filter, i, o, extent, size)


def total(
    o: Element,
    tap: Element,
    origin: Element,
    extent: Element,
    size: Element,
    count: Element,
    *,
    filter: Filter,
) -> Element:
    """Return the sum of a sample's weights, added in order. Its first `tap` counts from `origin`."""
    first = tap.value + origin.value

    def add_tap(number: Value, total: Value) -> Value:
        i = first + number.resized("i64")
        return total + weight_of_element(filter, i, o.value, extent.value, size.value).value

    return floating(first.builder.iterate(count.value.resized("i32"), _real(first).like(0.0), add_tap))


def in_fixed_point(weight: Element) -> Element:
    """Round a weight to `FRACTION_BITS`, with halves going away from zero."""
    scaled = weight.value * float(1 << FRACTION_BITS)
    return stored(select(scaled < 0.0, scaled - 0.5, scaled + 0.5).op("fptosi", "i32"), S32)
