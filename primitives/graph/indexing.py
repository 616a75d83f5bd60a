"""Index maps: which element of a tensor is meant at each point of some loops."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...memory.desc import integers
from ...memory.errors import InvalidArguments

WHOLE = -1  # the size of a block that spans its dimension


class Index(NamedTuple):
    """One dimension is indexed by (start + step * i) // divisor, where i runs along `loop`, or else is 0.

    A broadcast has no loop, an input of a concat a start, a flip a step of -1, and a block's scale a divisor.
    """

    loop: int | None = None
    start: int = 0
    step: int = 1
    divisor: int = 1

    def at(self, i: int) -> int:
        return (self.start + self.step * i) // self.divisor

    def crossing(self, seam: int) -> int:
        """The first i that is on the other side of the gap between the indices seam - 1 and seam."""
        edge = seam * self.divisor - self.start
        return -(-edge // self.step) if self.step > 0 else edge // self.step + 1

    def through(self, outer: IndexMap) -> Index:
        """The same index, when its loop is a dimension of a tensor that `outer` indexes."""
        loop, start, step, divisor = Index() if self.loop is None else outer[self.loop]
        if loop is None:
            return Index(None, self.at(start // divisor))
        assert divisor == 1 or self.step == 1, "the partition stores a value that is read in blocks"
        return Index(loop, self.start * divisor + self.step * start, self.step * step, self.divisor * divisor)


IndexMap = tuple[Index, ...]


def identity(starts: Sequence[int]) -> IndexMap:
    return tuple(itertools.starmap(Index, enumerate(starts)))


def aligned(rank: int, outer_rank: int) -> IndexMap:
    """NumPy's broadcasting: the last dimensions go together."""
    return tuple(map(Index, range(outer_rank - rank, outer_rank)))


def compose(inner: IndexMap, outer: IndexMap, shape: Sequence[int]) -> IndexMap:
    """`inner` through `outer`, into a tensor of `shape`. Whatever indexes an extent of 1 gives 0."""
    return tuple(Index() if n == 1 else index.through(outer) for index, n in zip(inner, shape, strict=True))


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
    return tuple(Index() if size == WHOLE else Index(dim, divisor=size) for dim, size in enumerate(block))


class Frame(NamedTuple):
    """A shape cut into blocks. Each is a row: the elements that one result of a reduction is made from."""

    shape: tuple[int, ...]
    block: tuple[int, ...]

    @staticmethod
    def of(shape: tuple[int, ...], block: Sequence[int]) -> Frame:
        """Two that have the same rows are equal."""
        pairs = zip(shape, block, strict=True)
        return Frame(shape, tuple(1 if b == 1 or n == 1 else WHOLE if 0 < n <= b else b for n, b in pairs))

    @property
    def is_empty(self) -> bool:
        """Whether a row has no elements."""
        return any(size == WHOLE and not extent for extent, size in zip(self.shape, self.block, strict=True))

    @property
    def elements(self) -> IndexMap:
        return tuple(Index() if extent == 1 else Index(dim) for dim, extent in enumerate(self.shape))

    @property
    def rows(self) -> IndexMap:
        return compose(block_map(self.block), self.elements, block_counts(*self))

    def varies(self, at: IndexMap) -> bool:
        """Whether what is indexed so changes along a row."""
        steps = ((self.block[loop], start, divisor) for loop, start, _, divisor in at if loop is not None)
        return any(size == WHOLE or divisor % size or start % size for size, start, divisor in steps)
