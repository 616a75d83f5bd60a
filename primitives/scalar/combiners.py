"""How the partial results of a fold are merged. Each is a tuple of values, and an element is one of its own.

An ordered combiner rounds, so it is applied in one fixed tree of adjacent pairs: ((x0 + x1) + (x2 + x3)) +
x4. Any run of 2**k elements that starts on a multiple of 2**k is a subtree, and merging with the identity
changes nothing. So every vector width, team of threads and split into such runs gives the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from ...memory.dtypes import F32, F64
from .arithmetic import Wide
from .elements import largest_finite
from .expression import ScalarBuilder, Value, at_least, bits_of, constant, fma, select

Partial = Sequence[Value]
Merge = Callable[[Partial, Partial], Partial]
_T = TypeVar("_T")


class Combiner(NamedTuple):
    merge: Merge  # of an earlier and a later partial, or of any two unless it is ordered
    neutral: Callable[[str], Sequence[float]]  # from the type of the first value
    ordered: bool = False
    commutes: bool = True
    onward: Merge | None = None  # quicker, for a later one whose elements all follow the earlier one's
    counted: bool = False  # its first value is the number of its elements
    indexed: bool = False  # its last value is a place in the row

    def identity(self, builder: ScalarBuilder, types: Sequence[str]) -> list[Value]:
        return [constant(builder, *pair) for pair in zip(types, self.neutral(types[0]), strict=True)]

    def extend(self, earlier: Partial, later: Partial) -> Partial:
        return (self.onward or self.merge)(earlier, later)


def either(condition: Value, a: Partial, b: Partial) -> list[Value]:
    return [select(condition, x, y) for x, y in zip(a, b, strict=True)]


def tree(merge: Callable[[_T, _T], _T], items: Sequence[_T]) -> _T:
    """Merge adjacent pairs until one is left."""
    while len(items) > 1:
        items = [*map(merge, items[::2], items[1::2]), *items[len(items) & -2 :]]
    return items[0]


def _moments(a: Partial, b: Partial) -> Partial:
    """Chan's update of a count, a mean and the sum of squares about it.

    The mean is held as the first element plus an offset, so what all the elements share is never rounded.
    """
    (count_a, first, offset_a, squares_a), (count_b, other, offset_b, squares_b) = a, b
    count, gap = count_a + count_b, (other - first) + (offset_b - offset_a)
    step = gap * (count_b / at_least(count, 1.0))
    return count, first, offset_a + step, fma(step * count_a, gap, squares_a + squares_b)


def _whole_product(a: Partial, b: Partial) -> Partial:
    x, y = (Wide(~sign.eq(0), magnitude, False) for sign, magnitude in (a, b))
    return a[0] ^ b[0], x.times(y).magnitude


def _least(type: str) -> int:
    return -1 << bits_of(type) - 1


COMBINERS = {
    "sum": Combiner(lambda a, b: [a[0] + b[0]], lambda _: [0], ordered=True),
    "product": Combiner(lambda a, b: [a[0] * b[0]], lambda _: [1], ordered=True),
    "moments": Combiner(_moments, lambda _: [0] * 4, ordered=True, commutes=False, counted=True),
    "whole_sum": Combiner(lambda a, b: [a[0] + b[0]], lambda _: [0]),
    "whole_product": Combiner(_whole_product, lambda _: [0, 1]),
    "wrapping_product": Combiner(lambda a, b: [a[0] * b[0]], lambda _: [1]),
    "greatest": Combiner(lambda a, b: [at_least(a[0], b[0])], lambda type: [_least(type)]),
    # Of floats. As it starts from its identity, it passes over NaN and is never -inf.
    "peak": Combiner(
        lambda a, b: [at_least(a[0], b[0])], lambda type: [-largest_finite(F64 if type == "f64" else F32)]
    ),
    # With no key above the least, the first place wins; so the identity's place can be 0.
    "first_greatest": Combiner(
        lambda a, b: either((b[0] > a[0]) | b[0].eq(a[0]) & (b[1] < a[1]), b, a),
        lambda type: [_least(type), 0],
        onward=lambda a, b: either(b[0] > a[0], b, a),
        indexed=True,
    ),
}
