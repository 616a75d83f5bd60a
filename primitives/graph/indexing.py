"""The algebra of index maps, which say what element of a tensor is read at each point of some loops.

The loops are numbered from 0, and are usually the dimensions of the value that reads the tensor. In prose we
call their counters i, j and k. An `Index` is an expression in those counters, and an *index map* is a tuple
with an `Index` for each dimension of the tensor that is read:

    x.T              (j, i)
    x[2::3]          (2 + 3i,)
    np.repeat(x, 4)  (i // 4,)

Indices are closed under substitution, so maps compose, and a chain of views is one map. For example, let `x`
have the shape (3, 8). Then `x.reshape(6, 4)` reads it at `((4i + j) // 8, (4i + j) % 8)`, and a transpose
reads that at `(j, i)`. So `x.reshape(6, 4).T` reads `x` at `((i + 4j) // 8, (i + 4j) % 8)`:

>>> i, j = loop_index(0), loop_index(1)
>>> flat = i * 4 + j
>>> row, column = compose((flat // 8, flat % 8), (j, i), shape=(3, 8))
>>> row == (i + j * 4) // 8, column == (i + j * 4) % 8
(True, True)

A remainder `n % 8` is kept as `n - 8 * (n // 8)`. If `x` is contiguous, with the strides (8, 1), the
quotients therefore cancel in its offset, which is just `i + 4j`:

>>> row * 8 + column
Index(start=0, terms=((0, 1), (1, 4)))

The second half of the module is about *blocks*. A block has a size for each dimension of a shape, and cuts
the shape into pieces of that size: the elements that share a scale, or that are reduced to one result.

Any extent, weight or divisor here may be a symbolic `Size`, which records each comparison as a guard. Some
tests that look redundant are there to record a range of sizes, or to spare a recipe a division.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from ...memory.checks import integers
from ...memory.errors import InvalidArguments

WHOLE = -1  # the size of a block that spans its whole dimension


class Quotient(NamedTuple):
    """The floored quotient `dividend // divisor`, for a positive divisor."""

    dividend: Index
    divisor: int


class Index(NamedTuple):
    """An integer expression in loop counters: `start`, plus a sum of terms.

    A term is a pair (variable, weight), and stands for their product. The variable is either the number of a
    loop, meaning that loop's counter, or a `Quotient`. So `5 + 2j` is `Index(5, ((1, 2),))`. The terms of
    loops come first, in order, and no weight is 0.

    The operators `+`, `*`, `//` and `%` are arithmetic, and not those of a tuple. There is no subtraction.
    """

    start: int = 0
    terms: tuple[tuple[int | Quotient, int], ...] = ()

    def __add__(self, other: Index | int) -> Index:  # type: ignore[override]
        if not isinstance(other, Index):
            return Index(self.start + other, self.terms)
        if not (self.terms and other.terms):
            return Index(self.start + other.start, self.terms or other.terms)
        weights = dict(self.terms)
        for variable, weight in other.terms:
            weights[variable] = weights[variable] + weight if variable in weights else weight
        terms = [(variable, weight) for variable, weight in weights.items() if weight]
        terms.sort(key=_loops_first)
        return Index(self.start + other.start, tuple(terms))

    def __mul__(self, factor: int) -> Index:  # type: ignore[override]
        terms = tuple([(variable, weight * factor) for variable, weight in self.terms]) if factor else ()
        return Index(self.start * factor, terms)

    def __floordiv__(self, divisor: int) -> Index:
        """Divide by a positive number, and leave as little as possible inside a quotient.

        Terms whose weights are multiples of the divisor come out, and a quotient of a quotient becomes one:

        >>> i, j = loop_index(0), loop_index(1)
        >>> (i * 8 + j) // 4 == i * 2 + j // 4, i // 2 // 3 == i // 6
        (True, True)
        """
        if divisor == 1:
            return self
        indivisible = tuple(
            (variable, weight) for variable, weight in self.terms if abs(weight) < divisor or weight % divisor
        )
        divisible = [term for term in self.terms if term not in indivisible]
        outside = Index(0, tuple([(variable, weight // divisor) for variable, weight in divisible]))
        if not indivisible:
            return outside + self.start // divisor
        variable, weight = indivisible[0]
        if isinstance(variable, Quotient) and len(indivisible) == 1 and weight in (1, -1):
            # Bring the start and the sign inside: s + x // d is (s * d + x) // d, and s - x // d is
            # (s * d + d - 1 - x) // d.
            start = self.start * variable.divisor
            if weight < 0:
                start += variable.divisor - 1
            return outside + (variable.dividend * weight + start) // (variable.divisor * divisor)
        return outside + Index(0, ((Quotient(Index(self.start, indivisible), divisor), 1),))

    def __mod__(self, modulus: int) -> Index:
        return self + self // modulus * -modulus

    @property
    def quotients(self) -> list[Quotient]:
        """The quotients among the terms, without any that are nested in those."""
        return [variable for variable, _ in self.terms if isinstance(variable, Quotient)]

    @property
    def loops(self) -> set[int]:
        """The numbers of the loops that the index depends on, also through its quotients."""
        loops = set()
        for variable, _ in self.terms:
            if isinstance(variable, int):
                loops.add(variable)
            else:
                loops.update(variable.dividend.loops)
        return loops

    def substituted(self, outer: IndexMap) -> Index:
        """Return the index with `outer[n]` substituted for the counter of each loop `n`.

        >>> i, j = loop_index(0), loop_index(1)
        >>> (i * 4 + j).substituted((j + 1, i)) == i + j * 4 + 4
        True
        """
        total = Index(self.start)
        for variable, weight in self.terms:
            if isinstance(variable, int):
                substitute = outer[variable]
            else:
                substitute = variable.dividend.substituted(outer) // variable.divisor
            total += substitute if weight == 1 else substitute * weight
        return total

    def span(self, extents: Sequence[int]) -> tuple[int, int]:
        """Return the least and the greatest value on loops of these extents. The index has no quotient.

        >>> (loop_index(0) * 10 + loop_index(1) * -1).span((3, 5))
        (-4, 20)
        """
        low = high = self.start
        for loop, weight in cast(LinearTerms, self.terms):
            change = weight * (extents[loop] - 1)
            if weight > 0:
                high += change
            else:
                low += change
        return low, high

    def simplified_for(self, extents: Sequence[int]) -> Index:
        """Simplify the index for loops of these extents, by folding the terms that are constant there.

        Those are the counter of a loop that runs once, and a quotient whose dividend stays between two
        multiples of the divisor. Here `(i + 9) // 8` is always 1, and j is always 0:

        >>> ((loop_index(0) + 9) // 8 + loop_index(1)).simplified_for((7, 1))
        Index(start=1, terms=())
        """
        total = Index(self.start)
        for variable, weight in self.terms:
            if isinstance(variable, Quotient):
                total += _quotient_within(variable, weight, extents)
            elif extents[variable] > 1:
                total += Index(0, ((variable, weight),))
        return total


IndexMap = tuple[Index, ...]
LinearTerms = tuple[tuple[int, int], ...]  # the (loop, weight) terms of an index that has no quotient


def _loops_first(term: tuple[int | Quotient, int]) -> float:
    """Return the key that sorts the terms of loops by number, and leaves the quotients after them."""
    return term[0] if isinstance(term[0], int) else math.inf


def _quotient_within(quotient: Quotient, weight: int, extents: Sequence[int]) -> Index | int:
    """Return `weight * quotient`, simplified for loops of these extents."""
    dividend, divisor = quotient.dividend.simplified_for(extents), quotient.divisor
    if dividend != quotient.dividend:
        return (dividend // divisor).simplified_for(extents) * weight
    # A dividend with quotients of its own has no known span, so it is given one that is too wide to fold.
    low, high = (0, divisor) if dividend.quotients else dividend.span(extents)
    least = 0 if 0 <= low < divisor else low // divisor
    is_constant = high < (least + 1) * divisor
    if is_constant:
        return least * weight
    linear = None if dividend.quotients else _as_linear(dividend, divisor, extents)
    return Index(0, ((quotient, weight),)) if linear is None else linear * weight


def _as_linear(dividend: Index, divisor: int, extents: Sequence[int]) -> Index | None:
    """Return `dividend // divisor` without a quotient, if each weight is close enough to a multiple.

    That is so along a diagonal of a flattened matrix. `601 * i // 600` is `i + i // 600`, which is just i
    on a loop of 600:

    >>> _as_linear(loop_index(0) * 601, 600, (600,)) == loop_index(0)
    True
    """
    multiples = Index()
    for loop, weight in cast(LinearTerms, dividend.terms):
        if 2 * abs(weight) > divisor:
            multiples += loop_index(loop) * ((weight + divisor // 2) // divisor)
    if not multiples.terms:
        return None
    low, high = (dividend + multiples * -divisor).span(extents)
    return multiples + low // divisor if low // divisor == high // divisor else None


def loop_index(loop: int) -> Index:
    """Return the index that is just the counter of one loop."""
    return Index(0, ((loop, 1),))


@functools.cache
def broadcast_map(rank: int, outer_rank: int) -> IndexMap:
    """Return the map by which `outer_rank` loops read a tensor of `rank` under NumPy's broadcasting.

    The last dimensions go together, so `broadcast_map(2, 3)` is `(j, k)`, and `broadcast_map(n, n)` is
    the identity. Extents of 1 are left to `compose`.
    """
    return tuple(map(loop_index, range(outer_rank - rank, outer_rank)))


def shifted_map(starts: Sequence[int]) -> IndexMap:
    """Return the identity map, shifted to begin at `starts`. For (0, 5), that is `(i, j + 5)`."""
    return tuple(loop_index(dim) + start for dim, start in enumerate(starts))


def compose(inner: IndexMap, outer: IndexMap, shape: Sequence[int]) -> IndexMap:
    """Return the map that applies `outer`, and then `inner`, to reach a tensor of `shape`.

    A dimension of extent 1 gets the index 0, whatever `inner` says. That is what makes it broadcast.
    """
    return tuple(
        Index() if extent == 1 else index.substituted(outer)
        for index, extent in zip(inner, shape, strict=True)
    )


def term_count(at: Sequence[Index]) -> int:
    """Return how many terms some indices have, including those inside their quotients."""
    dividends = [quotient.dividend for index in at for quotient in index.quotients]
    return sum(len(index.terms) for index in at) + (term_count(dividends) if dividends else 0)


def as_block(block: Any) -> tuple[int, ...] | None:
    """Validate a user's `block` argument, and return it as a tuple of sizes or as None."""
    sizes = None if block is None else integers(block, "block")
    if sizes and any(size < 1 and size != WHOLE for size in sizes):
        raise InvalidArguments(f"block {sizes} needs sizes of at least 1, or -1 for a whole extent")
    return sizes


def full_block(block: tuple[int, ...], shape: Sequence[int]) -> tuple[int, ...]:
    """Return a block with a size for every dimension. A shorter one applies to the last dimensions."""
    if len(block) > len(shape):
        raise InvalidArguments(f"block {block} has more sizes than {shape} has dimensions")
    return (1,) * (len(shape) - len(block)) + block


def block_counts(shape: Sequence[int], block: Sequence[int]) -> tuple[int, ...]:
    """Return how many blocks there are along each dimension. The last may be partial.

    >>> block_counts((4, 70, 9), (1, 32, WHOLE))
    (4, 3, 1)
    """
    return tuple(
        1 if size == WHOLE else -(-extent // size) for extent, size in zip(shape, block, strict=True)
    )


def block_map(block: Sequence[int]) -> IndexMap:
    """Return the map from an element's indices to its block's. For (1, 32, WHOLE) it is `(i, j // 32, 0)`."""
    return tuple(Index() if size == WHOLE else loop_index(dim) // size for dim, size in enumerate(block))


class RowKind(enum.Enum):
    """What a kernel does along each row of its domain. One kernel does only one of these."""

    FOLD = enum.auto()
    SCAN = enum.auto()
    REVERSE_SCAN = enum.auto()
    SCATTER = enum.auto()


class Domain(NamedTuple):
    """A domain is the iteration space of a kernel: a shape that is cut into blocks.

    Each block is a *row*: the elements that one result of a reduction is made from. Summing a (4, 6) matrix
    along axis 1 has the block `(1, WHOLE)`. A kernel that does not reduce has a block of ones.
    """

    shape: tuple[int, ...]
    block: tuple[int, ...]
    kind: RowKind = RowKind.FOLD
    window: int | None = None  # of a scan that is a rolling reduction

    @staticmethod
    def of(shape: tuple[int, ...], block: Sequence[int], kind: RowKind = RowKind.FOLD) -> Domain:
        """Return a domain in its normal form, so that two with the same rows are equal.

        >>> Domain.of((1, 20, 70), (WHOLE, 32, 32)).block == (1, WHOLE, 32)
        True
        """
        sizes = []
        for extent, size in zip(shape, block, strict=True):
            if size == 1 or extent == 1:
                sizes.append(1)
            else:
                sizes.append(WHOLE if 0 < extent <= size else size)
        return Domain(shape, tuple(sizes), kind)

    @property
    def has_empty_rows(self) -> bool:
        """Whether the rows have no elements."""
        return any(size == WHOLE and not extent for extent, size in zip(self.shape, self.block, strict=True))

    @property
    def element_map(self) -> IndexMap:
        """The map by which the domain reads a tensor of its own shape."""
        return tuple(Index() if extent == 1 else loop_index(dim) for dim, extent in enumerate(self.shape))

    @property
    def row_map(self) -> IndexMap:
        """The map by which the domain reads a tensor that has one element for each row."""
        return compose(block_map(self.block), self.element_map, block_counts(self.shape, self.block))

    def varies(self, at: IndexMap) -> bool:
        """Return whether a tensor that is read at this map may change within a row.

        A scale for each 64 elements is constant on rows of 32, and one for each 48 is not:

        >>> domain = Domain((192,), (32,))
        >>> domain.varies((loop_index(0) // 64,)), domain.varies((loop_index(0) // 48,))
        (False, True)
        """
        return any(self._changes_within_row(variable) for index in at for variable, _ in index.terms)

    def _changes_within_row(self, variable: int | Quotient) -> bool:
        if isinstance(variable, int):
            return self.block[variable] != 1
        dividend, divisor = variable
        loop, weight = dividend.terms[0]
        if isinstance(loop, int) and weight == 1 and len(dividend.terms) == 1 and self.block[loop] != WHOLE:
            # (start + counter) // divisor is constant on each row if it steps only where a row begins.
            return bool(divisor % self.block[loop] or dividend.start % self.block[loop])
        return self.varies((dividend,))
