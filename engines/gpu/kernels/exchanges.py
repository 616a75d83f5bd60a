"""How the threads of a team merge their partials: within a warp, and then in rounds through shared memory."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....primitives.scalar.combiners import Partial, either, tree
from ....primitives.scalar.expression import Value, at_most, bits_of
from ....primitives.scalar.phases import Fold
from .code import GpuCode

_RADIX = 8  # values that one thread folds in a round


class ThreadPlace(NamedTuple):
    """A thread in its block."""

    x: Value  # which of the `side` teams
    y: Value  # which of the `team` threads
    side: int
    team: int
    warp: int
    columns: int  # the rows that one team takes


def entry_bytes(fold: Fold) -> int:
    return sum(bits_of(type) // 8 for type in fold.types)


def log2(power: int) -> int:
    return power.bit_length() - 1


def over_the_warp(
    code: GpuCode, place: ThreadPlace, fold: Fold, partials: list[Partial], alike: bool = False
) -> Partial:
    """Fold each slot over the threads, and then the slots. Every thread ends with the whole.

    While there are several slots, two neighbours share the work: one merges the even slots of both, and the
    other the odd ones. The bits of a thread's number that were so used then say which slot it has. With
    `alike`, the first value is the same in every thread, and so stays a literal.
    """

    def meet(even: Partial, odd: Partial, bit: int) -> Partial:
        upper = ~(place.y & bit).eq(0)
        sent = even if even is odd else either(upper, even, odd)
        theirs = [*sent[:alike], *(code.exchange(value, bit) for value in sent[alike:])]
        if fold.combiner.commutes:
            return fold.combiner.merge(even if even is odd else either(upper, odd, even), theirs)
        return fold.combiner.merge(either(upper, theirs, even), either(upper, odd, theirs))

    dealt = []
    for bit in (1 << n for n in range(log2(place.warp))):
        dealt += [bit] * (len(partials) > 1)
        partials = [
            meet(even, odd, bit) for even, odd in zip(partials[::2], partials[1::2] or partials, strict=True)
        ]
    for bit in dealt:
        partials = [meet(partial, partial, bit) for partial in partials]
    return tree(fold.combiner.merge, partials)


class Entries:
    """The partials of a team's members, in shared memory. Each place there is written once."""

    def __init__(self, code: GpuCode, place: ThreadPlace, counts: dict[Fold, int]) -> None:
        self._code, self._place = code, place
        self._rounds = {fold: self._counts(fold, count) for fold, count in counts.items()}
        self._homes, self.nbytes = {}, 0
        for fold, rounds in self._rounds.items():
            for (turn, count), (item, type) in itertools.product(enumerate(rounds), enumerate(fold.types)):
                self._homes[fold, turn, item] = self.nbytes
                self.nbytes += -(-count * place.side * place.columns * bits_of(type) // 128) * 16

    def _counts(self, fold: Fold, count: int) -> list[int]:
        """The entries at first, and after each round. Every thread folds the last few itself."""
        counts, (_, _, _, team, _, columns) = [count], self._place
        while counts[-1] > max(_RADIX // (columns * len(fold.types)), 1) and team >= columns:
            counts.append(min(max(counts[-1] // _RADIX, 1), team // columns))
        return counts

    def _addresses(
        self, fold: Fold, turn: int, entry: Value, column: Value | int
    ) -> Iterator[tuple[Value, str]]:
        index = (entry * self._place.columns + column) * self._place.side + self._place.x
        for item, type in enumerate(fold.types):
            yield index * (bits_of(type) // 8) + self._homes[fold, turn, item], type

    def _store(self, fold: Fold, turn: int, entry: Value, column: Value | int, partial: Partial) -> None:
        for (address, type), value in zip(self._addresses(fold, turn, entry, column), partial, strict=True):
            self._code.store(None, address, [value.recast() if type[0] == "f" else value])

    def _load(
        self, fold: Fold, turn: int, entry: Value, column: Value | int, filled: Value | None
    ) -> Partial:
        partial = []
        for address, type in self._addresses(
            fold, turn, entry if filled is None else at_most(entry, filled - 1), column
        ):
            (bits,) = self._code.load(None, address, f"i{bits_of(type)}", 1)
            partial.append(bits.recast() if type[0] == "f" else bits)
        return (
            partial
            if filled is None
            else either(entry < filled, partial, fold.combiner.identity(self._code, fold.types))
        )

    def put(self, fold: Fold, entry: Value, partials: Sequence[Partial]) -> None:
        """A member's partial for each column."""
        y, warp = self._place.y, self._place.warp
        with self._code.when((y & warp - 1).eq(0)) if warp > 1 else contextlib.nullcontext():
            for column, partial in enumerate(partials):
                self._store(fold, 0, entry, column, partial)

    def totals(
        self, folds: Sequence[Fold], filled: Value | None, needed: Value | None
    ) -> dict[Fold, list[Partial]]:
        """Return the totals of each column. Only the first `filled` entries count, or all with None.

        A team of which `needed` is false has put no entries. It meets the barriers, and its totals are junk.
        """
        y, columns, found = self._place.y, self._place.columns, {}

        def folded(fold: Fold, turn: int, first: Value, count: int, column: Value | int) -> Partial:
            entries = [
                self._load(fold, turn, first + n, column, None if turn else filled) for n in range(count)
            ]
            return tree(fold.combiner.merge, entries)

        for turn in range(max(len(self._rounds[fold]) for fold in folds)):
            self._code.barrier()
            for fold in folds:
                count, left, *_ = [*self._rounds[fold][turn:], 0, 0]
                if left:
                    entry, column, run = y >> log2(columns), y & columns - 1, count // left
                    with self._code.when(entry < left if needed is None else needed & (entry < left)):
                        self._store(
                            fold, turn + 1, entry, column, folded(fold, turn, entry * run, run, column)
                        )
                elif count:
                    found[fold] = [folded(fold, turn, y.like(0), count, column) for column in range(columns)]
        return found
