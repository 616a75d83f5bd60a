"""The combiners, which say how a fold merges the elements of a row.

A partial is the result of a fold over some of the elements, as a sequence of values. Each element starts as a
partial of its own, and a combiner merges two partials into one.

An ordered combiner rounds, so it is applied in one fixed tree of adjacent pairs: ((x0 + x1) + (x2 + x3)) +
x4. Any run of 2**k elements that starts on a multiple of 2**k is a subtree, and merging with the identity
changes nothing. So every vector width, team of threads and split into such runs gives the same bits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from ...memory.dtypes import F32, F64
from .elements import largest_finite
from .expression import ScalarBuilder, Value, at_least, bits_of, constant, fma, select
from .integers import SignMagnitude

Partial = Sequence[Value]
Merge = Callable[[Partial, Partial], Partial]
_T = TypeVar("_T")


class Combiner(NamedTuple):
    """A combiner is a way to merge two partials, with its identity and the laws that it obeys."""

    merge: Merge  # takes the earlier partial and then the later; or any two, unless the combiner is ordered
    neutral: Callable[[str], Sequence[float]]  # gives the identity, from the type of a partial's first value
    ordered: bool = False  # it rounds, and so must be applied in the fixed tree
    commutes: bool = True  # swapping the two partials changes no bit
    merge_in_order: Merge | None = None  # a quicker `merge`, for `extend`
    counted: bool = False  # a partial's first value is the number of its elements
    indexed: bool = False  # a partial's last value is a position in the row

    def identity(self, builder: ScalarBuilder, types: Sequence[str]) -> list[Value]:
        """Return the partial of no elements, in registers of `types`."""
        numbers = self.neutral(types[0])
        return [constant(builder, type, number) for type, number in zip(types, numbers, strict=True)]

    def extend(self, earlier: Partial, later: Partial) -> Partial:
        """Merge two partials, where every element of `later` follows every element of `earlier`."""
        return (self.merge_in_order or self.merge)(earlier, later)


def either(condition: Value, a: Partial, b: Partial) -> list[Value]:
    """Return the partial `a` where the condition holds, and `b` elsewhere."""
    return [select(condition, x, y) for x, y in zip(a, b, strict=True)]


def tree(merge: Callable[[_T, _T], _T], items: Sequence[_T]) -> _T:
    """Merge adjacent pairs until one item is left.

    >>> tree(lambda a, b: f"({a}+{b})", "abcde")
    '(((a+b)+(c+d))+e)'
    """
    while len(items) > 1:
        merged = list(map(merge, items[::2], items[1::2]))
        if len(items) % 2:
            merged.append(items[-1])
        items = merged
    return items[0]


def _add(a: Partial, b: Partial) -> Partial:
    return [a[0] + b[0]]


def _multiply(a: Partial, b: Partial) -> Partial:
    return [a[0] * b[0]]


def _greater(a: Partial, b: Partial) -> Partial:
    return [at_least(a[0], b[0])]


def _larger(a: Partial, b: Partial) -> Partial:
    return [a[0].builder.apply("larger", a[0].type, (a[0], b[0]))]


def _merge_moments(a: Partial, b: Partial) -> Partial:
    """Apply Chan's update to a count, a mean and the sum of the squared deviations from that mean.

    The mean is held as the first element plus an offset, so what all the elements share is never rounded.
    """
    count_a, first_a, offset_a, squares_a = a
    count_b, first_b, offset_b, squares_b = b
    count = count_a + count_b
    gap = (first_b - first_a) + (offset_b - offset_a)  # between the two means
    step = gap * (count_b / at_least(count, 1.0))
    return count, first_a, offset_a + step, fma(step * count_a, gap, squares_a + squares_b)


def _merge_shifted_moments(a: Partial, b: Partial) -> Partial:
    """Merge a count, the first element, and the sums of the others' offsets from it and of their squares.

    This takes no division. As the first is one of the elements, the squares exceed those about the mean by a
    factor of at most the count.
    """
    count_a, first_a, offsets_a, squares_a = a
    count_b, first_b, offsets_b, squares_b = b
    first = select(count_a.eq(0.0), first_b, first_a)
    gap = first_b - first
    shifted_offsets = fma(count_b, gap, offsets_b)
    shifted_squares = fma(gap, offsets_b + shifted_offsets, squares_b)
    return count_a + count_b, first, offsets_a + shifted_offsets, squares_a + shifted_squares


def product_as_integer(partial: Partial) -> SignMagnitude:
    """Return the integer in a partial product, which has an i32 that is 1 if negative, and a magnitude."""
    sign, magnitude = partial
    return SignMagnitude(~sign.eq(0), magnitude)


def _multiply_saturating(a: Partial, b: Partial) -> Partial:
    x, y = product_as_integer(a), product_as_integer(b)
    return a[0] ^ b[0], x.times(y).magnitude


def _first_greatest(a: Partial, b: Partial) -> Partial:
    """Return the (key, position) with the greater key, or with the earlier position if the keys are equal."""
    (key_a, position_a), (key_b, position_b) = a, b
    return either((key_b > key_a) | (key_b.eq(key_a) & (position_b < position_a)), b, a)


def least_signed(type: str) -> int:
    """Return the least number in a register that is read as signed."""
    return -(1 << (bits_of(type) - 1))


COMBINERS = {
    # Of floats.
    "sum": Combiner(_add, neutral=lambda _: [0], ordered=True),
    "product": Combiner(_multiply, neutral=lambda _: [1], ordered=True),
    "moments": Combiner(
        _merge_moments, neutral=lambda _: [0, 0, 0, 0], ordered=True, commutes=False, counted=True
    ),
    "shifted_moments": Combiner(
        _merge_shifted_moments, neutral=lambda _: [0, 0, 0, 0], ordered=True, commutes=False
    ),
    # The maximum. As a fold starts from the identity, it passes over NaN and is never -inf.
    "peak": Combiner(_larger, neutral=lambda type: [-largest_finite(F64 if type == "f64" else F32)]),
    # Of integers.
    "integer_sum": Combiner(_add, neutral=lambda _: [0]),
    "integer_product": Combiner(_multiply_saturating, neutral=lambda _: [0, 1]),
    "wrapping_product": Combiner(_multiply, neutral=lambda _: [1]),
    "greatest": Combiner(_greater, neutral=lambda type: [least_signed(type)]),
    # If every key is the least integer, the first position wins. So the identity's position can be 0.
    "first_greatest": Combiner(
        _first_greatest,
        neutral=lambda type: [least_signed(type), 0],
        merge_in_order=lambda a, b: either(b[0] > a[0], b, a),
        indexed=True,
    ),
}


def subtree_combiner(name: str, is_mirrored: bool) -> str:
    """Return the name of the combiner with which a scan gives the greatest subtree that ends at an element.

    Its partials are those of the combiner `name`, and then the position of their last element. If it
    `is_mirrored`, the elements are listed from the last to the first.
    """
    return f"{name} of {'mirrored ' if is_mirrored else ''}subtrees"


def _merge_whole_subtrees(merge: Merge, is_mirrored: bool, a: Partial, b: Partial) -> Partial:
    """Merge a sibling into `b` only if `b` is a whole subtree so far, as 6..7 is beside 4..5 and 6 is not."""
    (*earlier, last_a), (*later, last_b) = a, b
    merged = merge(later, earlier) if is_mirrored else merge(earlier, later)
    return [*either(last_b.eq(last_a | (last_a + 1)), merged, later), last_b]


@functools.cache
def combiner_named(name: str) -> Combiner:
    """Return an entry of `COMBINERS`, or a `subtree_combiner` of one."""
    base_name, _, form = name.partition(" of ")
    base = COMBINERS[base_name]
    if not form:
        return base
    merge = functools.partial(_merge_whole_subtrees, base.merge, form.startswith("mirrored"))
    return Combiner(merge, neutral=lambda type: [*base.neutral(type), 0], ordered=True, commutes=False)
