"""Index maps: which element of a tensor is meant at each point of some loops."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from ...memory.desc import integers
from ...memory.errors import InvalidArguments

WHOLE = -1  # the size of a block that spans its dimension


class Quotient(NamedTuple):
    dividend: Index
    divisor: int


class Index(NamedTuple):
    """A start, plus a weight times each of some loops' counters and of some floored quotients of such sums.

    A broadcast has no term, a slice a start and a weight, and a block's scale a quotient. A remainder is kept
    as x - m * (x // m). So when a flattened (5, 7) matrix is read at (i // 7, i % 7) with strides of 7 and 1,
    the quotients cancel, and its offset is just i.
    """

    start: int = 0
    terms: tuple[tuple[int | Quotient, int], ...] = ()

    def __add__(self, other: Index | int) -> Index:  # type: ignore[override]
        if not isinstance(other, Index):
            return Index(self.start + other, self.terms)
        if not (self.terms and other.terms):
            return Index(self.start + other.start, self.terms or other.terms)
        weights = dict(self.terms)
        for atom, weight in other.terms:
            weights[atom] = weights[atom] + weight if atom in weights else weight
        terms = (term for term in weights.items() if term[1])
        ordered = sorted(terms, key=lambda term: term[0] if isinstance(term[0], int) else math.inf)
        return Index(self.start + other.start, tuple(ordered))

    def __mul__(self, factor: int) -> Index:  # type: ignore[override]
        terms = tuple([(atom, weight * factor) for atom, weight in self.terms]) if factor else ()
        return Index(self.start * factor, terms)

    def __floordiv__(self, divisor: int) -> Index:
        if divisor == 1:
            return self
        rest = tuple(term for term in self.terms if abs(term[1]) < divisor or term[1] % divisor)
        whole = Index(0, tuple((atom, w // divisor) for atom, w in self.terms if (atom, w) not in rest))
        if not rest:
            return whole + self.start // divisor
        (atom, weight), *others = rest
        if isinstance(atom, Quotient) and not others and weight in (1, -1):  # -(x // d) is (d - 1 - x) // d
            inner = atom.dividend * weight + (self.start * atom.divisor + (atom.divisor - 1) * (weight < 0))
            return whole + inner // (atom.divisor * divisor)
        return whole + Index(0, ((Quotient(Index(self.start, rest), divisor), 1),))

    def __mod__(self, modulus: int) -> Index:
        return self + self // modulus * -modulus

    @property
    def quotients(self) -> list[Quotient]:
        return [atom for atom, _ in self.terms if isinstance(atom, Quotient)]

    @property
    def loops(self) -> set[int]:
        return {
            n for atom, _ in self.terms for n in ([atom] if isinstance(atom, int) else atom.dividend.loops)
        }

    def through(self, outer: IndexMap) -> Index:
        """The same index, when its loops are the dimensions of a tensor that `outer` indexes."""
        found = Index(self.start)
        for atom, weight in self.terms:
            part = outer[atom] if isinstance(atom, int) else atom.dividend.through(outer) // atom.divisor
            found += part if weight == 1 else part * weight
        return found

    def span(self, extents: Sequence[int]) -> tuple[int, int]:
        """The least and the greatest value of an index that has no quotient."""
        low = high = self.start
        for n, weight in cast(Linear, self.terms):
            reach = weight * (extents[n] - 1)
            low, high = (low, high + reach) if weight > 0 else (low + reach, high)
        return low, high

    def within(self, extents: Sequence[int]) -> Index:
        """The same values on loops of these extents, without the terms that do not change there."""
        found = Index(self.start)
        for atom, weight in self.terms:
            if isinstance(atom, int):
                found += Index(0, ((atom, weight),) * (extents[atom] > 1))
                continue
            inner = atom.dividend.within(extents)
            if inner != atom.dividend:
                found += (inner // atom.divisor).within(extents) * weight
                continue
            low, high = (0, atom.divisor) if inner.quotients else inner.span(extents)
            block = 0 if 0 <= low < atom.divisor else low // atom.divisor
            found += block * weight if high < (block + 1) * atom.divisor else Index(0, ((atom, weight),))
        return found


IndexMap = tuple[Index, ...]
Linear = tuple[tuple[int, int], ...]  # terms with no quotient


def along(loop: int) -> Index:
    return Index(0, ((loop, 1),))


@functools.cache
def aligned(rank: int, outer_rank: int) -> IndexMap:
    """NumPy's broadcasting: the last dimensions go together."""
    return tuple(map(along, range(outer_rank - rank, outer_rank)))


def identity(starts: Sequence[int]) -> IndexMap:
    return tuple(along(dim) + start for dim, start in enumerate(starts))


def compose(inner: IndexMap, outer: IndexMap, shape: Sequence[int]) -> IndexMap:
    """`inner` through `outer`, into a tensor of `shape`. Whatever indexes an extent of 1 gives 0."""
    return tuple(Index() if n == 1 else index.through(outer) for index, n in zip(inner, shape, strict=True))


def term_count(at: Sequence[Index]) -> int:
    """Return how many terms some indices have, with those inside their quotients."""
    inner = [quotient.dividend for index in at for quotient in index.quotients]
    return sum(len(index.terms) for index in at) + (term_count(inner) if inner else 0)


def as_block(block: Any) -> tuple[int, ...] | None:
    sizes = None if block is None else integers(block, "block")
    if sizes and any(size < 1 and size != WHOLE for size in sizes):
        raise InvalidArguments(f"block {sizes} needs sizes of at least 1, or -1 for a whole extent")
    return sizes


def full_block(block: tuple[int, ...], shape: Sequence[int]) -> tuple[int, ...]:
    """A block that is shorter than the rank applies to the last axes."""
    if len(block) > len(shape):
        raise InvalidArguments(f"block {block} has more sizes than {shape} has dimensions")
    return (1,) * (len(shape) - len(block)) + block


def block_counts(shape: Sequence[int], block: Sequence[int]) -> tuple[int, ...]:
    return tuple(
        1 if size == WHOLE else -(-extent // size) for extent, size in zip(shape, block, strict=True)
    )


def block_map(block: Sequence[int]) -> IndexMap:
    """From an element to its block."""
    return tuple(Index() if size == WHOLE else along(dim) // size for dim, size in enumerate(block))


class Domain(NamedTuple):
    """A shape cut into blocks. Each is a row: the elements that one result of a reduction is made from."""

    shape: tuple[int, ...]
    block: tuple[int, ...]

    @staticmethod
    def of(shape: tuple[int, ...], block: Sequence[int]) -> Domain:
        """Two that have the same rows are equal."""
        pairs = zip(shape, block, strict=True)
        return Domain(shape, tuple(1 if b == 1 or n == 1 else WHOLE if 0 < n <= b else b for n, b in pairs))

    @property
    def is_empty(self) -> bool:
        """Whether a row has no elements."""
        return any(size == WHOLE and not extent for extent, size in zip(self.shape, self.block, strict=True))

    @property
    def elements(self) -> IndexMap:
        return tuple(Index() if extent == 1 else along(dim) for dim, extent in enumerate(self.shape))

    @property
    def rows(self) -> IndexMap:
        return compose(block_map(self.block), self.elements, block_counts(*self))

    def varies(self, at: IndexMap) -> bool:
        """Whether what is indexed so changes along a row."""
        return any(self._varies(atom) for index in at for atom, _ in index.terms)

    def _varies(self, atom: int | Quotient) -> bool:
        if isinstance(atom, int):
            return self.block[atom] != 1
        ((start, ((n, step), *others)), divisor) = atom
        if isinstance(n, int) and step == 1 and not others and self.block[n] != WHOLE:
            return bool(divisor % self.block[n] or start % self.block[n])
        return self.varies((atom.dividend,))
