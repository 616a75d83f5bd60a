"""Decides which rows of a mean, a variance or a norm are folded a second time, and by what they are scaled.

A sum of squares leaves the range of its type long before its square root does: in f32, 3e19 squared is
infinite and 1e-25 squared is zero. Every row is first folded as it is, and that total tells whether it went
out of range. If it did, the row is multiplied by a power of two and folded again, in a guarded pass that the
other rows skip; see `phases`. Both steps depend only on the row's values, and so do the result's bits.
"""

from __future__ import annotations

from typing import NamedTuple

from .elements import Element, largest_finite
from .expression import Value, select


class SafeRange(NamedTuple):
    """The thresholds and the scales of one type of arithmetic. They serve rows of up to 2**36 elements.

    In f32, squares that add up to `huge` come from deviations of 2**32 to 2**129. Times `scale_down`, those
    have squares of 2**-116 to 2**78. A mean square under `tiny` comes from deviations of 2**-149 to 2**-42.
    Times `scale_up`, those have squares of 2**-90 to 2**124.
    """

    safe: float  # a type whose largest value is no more than this never needs a scale
    huge: float  # a sum of squares from which the row is scaled down
    tiny: float  # a mean square under which the row is scaled up, as its squares may have been subnormal
    scale_down: float
    scale_up: float


SAFE_RANGES = {
    "f32": SafeRange(safe=2.0**30, huge=2.0**100, tiny=2.0**-120, scale_down=2.0**-90, scale_up=2.0**104),
    "f64": SafeRange(safe=2.0**400, huge=2.0**960, tiny=2.0**-1000, scale_down=2.0**-700, scale_up=2.0**700),
}
# Two different floats of this size or more are too far apart to have a tiny variance.
_LARGE_CENTRE = 2.0**-10


class Rescaling(NamedTuple):
    """A rescaling says whether a row must be folded again, and by what it is multiplied first."""

    needed: Value
    scale: Value  # 1 where no rescaling is needed


def may_leave_range(x: Element, float_type: str) -> bool:
    """Return whether an element's type has values whose sums or squares the arithmetic cannot hold."""
    largest = largest_finite(x.dtype) if x.dtype.is_float else x.max_magnitude
    return largest > SAFE_RANGES[float_type].safe


def is_huge(squares: Value) -> Value:
    """Return whether a sum of squares is near overflow or past it. Overflow can also leave a NaN."""
    return ~(squares < SAFE_RANGES[squares.type].huge)


def rescaling_for(squares: Value, count: Value, centre: Value | None = None) -> Rescaling:
    """Return the rescaling of a row of `count` elements, from the sum of their squares.

    The squares may be those of the distances from a `centre`. Then a row with a large centre and a tiny
    variance is constant. Such a row is not scaled up, as that could overflow.
    """
    limits = SAFE_RANGES[squares.type]
    huge = is_huge(squares)
    tiny = squares < count * limits.tiny
    if centre is not None:
        tiny = tiny & (abs(centre) < _LARGE_CENTRE)
    scale = select(huge, limits.scale_down, select(tiny, limits.scale_up, squares.like(1.0)))
    return Rescaling(huge | tiny, scale)
