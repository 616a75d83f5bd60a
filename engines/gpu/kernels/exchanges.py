"""How the threads of a team merge their partials: within a warp, and then in rounds through shared memory.

`teams` defines the terms member, column, slot and entry.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....primitives.scalar.combiners import Partial, either, tree
from ....primitives.scalar.expression import Value, at_most, bits_of
from ....primitives.scalar.phases import Fold
from .code import SHARED_MEMORY, VECTOR_BYTES, GpuCode
from .indexing import log2, round_up

_RADIX = 8  # the entries that one thread folds in a round


class ThreadPlace(NamedTuple):
    """A thread place says where a thread is in its block, and how that block is divided into teams."""

    team: Value  # the number of the thread's team within the block
    thread: Value  # the number of the thread within that team
    teams_per_block: int
    team_size: int  # in threads, within this block
    member_size: int  # in threads
    columns: int  # the rows that one team takes side by side
    cluster_blocks: int  # that share one team


def entry_bytes(fold: Fold) -> int:
    """Return the size of one partial of a fold."""
    return sum(bits_of(type) // 8 for type in fold.types)


def fold_over_member(
    code: GpuCode, place: ThreadPlace, fold: Fold, partials: list[Partial], literal_count: bool = False
) -> Partial:
    """Merge a partial for each slot over the threads of a member, and then merge the slots.

    Every thread ends with the member's total. The threads merge in a butterfly, with one exchange for each
    bit of their numbers. While there are several slots, each pair of threads shares the work: one merges the
    even slots of both, and the other the odd ones. So 4 slots in 32 threads take 2 + 1 exchanges to become
    one, and 3 more to be merged over all the threads. The low two bits of a thread's number then say which
    slot it has, and 2 last exchanges merge the slots.

    With `literal_count`, the first value of each partial is the same literal in every thread. It is not
    exchanged, so that it stays a literal.
    """
    unexchanged = 1 if literal_count else 0

    def merge_with_partner(even: Partial, odd: Partial, bit: int) -> Partial:
        """Merge `even` over both threads in the lower of a pair, and `odd` in the upper. They may be one."""
        is_upper = ~(place.thread & bit).eq(0)
        sent = even if even is odd else either(is_upper, even, odd)
        received = [*sent[:unexchanged], *(code.exchange(value, bit) for value in sent[unexchanged:])]
        if fold.combiner.commutes:
            kept = even if even is odd else either(is_upper, odd, even)
            return fold.combiner.merge(kept, received)
        return fold.combiner.merge(either(is_upper, received, even), either(is_upper, odd, received))

    slot_bits = []  # the bits of a thread's number that say which slots it has
    for level in range(log2(place.member_size)):
        bit = 1 << level
        if len(partials) > 1:
            slot_bits.append(bit)
            pairs = zip(partials[::2], partials[1::2], strict=True)
            partials = [merge_with_partner(even, odd, bit) for even, odd in pairs]
        else:
            partials = [merge_with_partner(partials[0], partials[0], bit)]
    for bit in slot_bits:
        partials = [merge_with_partner(partial, partial, bit) for partial in partials]
    return tree(fold.combiner.merge, partials)


class SharedEntries:
    """Shared entries are the partials that a block's teams keep in shared memory, and fold in rounds.

    The members put their entries in level 0. In each round, some threads each fold a run of one level's
    entries into one entry of the next, and every thread folds the last level for itself. The sum of a team
    of 256 threads with 256 entries has levels of 256, 32 and 4.

    Each level has memory of its own, so that no address is written twice. `OpenClCode` relies on that.

    In a cluster, a member puts its entry in every block, and each block folds all the entries for itself.
    """

    def __init__(self, code: GpuCode, place: ThreadPlace, entry_counts: dict[Fold, int]) -> None:
        self._code, self._place = code, place
        self._level_sizes = {fold: self._plan_levels(fold, count) for fold, count in entry_counts.items()}
        # Each value of a partial has an array of its own, whose start is kept by (fold, level, value).
        self._array_starts: dict[tuple[Fold, int, int], int] = {}
        self.nbytes = 0
        for fold, sizes in self._level_sizes.items():
            for (level, size), (n, type) in itertools.product(enumerate(sizes), enumerate(fold.types)):
                self._array_starts[fold, level, n] = self.nbytes
                length = size * place.teams_per_block * place.columns
                self.nbytes += round_up(length * bits_of(type) // 8, VECTOR_BYTES)
        self._mailboxes: dict[Fold, int] = {}
        for fold in entry_counts if place.cluster_blocks > 1 else ():
            self._mailboxes[fold] = self.nbytes
            self.nbytes += VECTOR_BYTES

    def form_cluster(self, filled: Value) -> None:
        """Join the team's blocks. Each fold is to be given its first `filled` entries, or all that it has."""
        mailboxes = [
            (mailbox, at_most(filled, self._level_sizes[fold][0]) * entry_bytes(fold))
            for fold, mailbox in self._mailboxes.items()
        ]
        self._code.form_cluster(self._place.cluster_blocks, mailboxes)

    def _plan_levels(self, fold: Fold, entry_count: int) -> list[int]:
        """Return the number of entries that each column has at each level."""
        threads_per_column = self._place.team_size // self._place.columns
        largest_last_level = max(_RADIX // (self._place.columns * len(fold.types)), 1)
        sizes = [entry_count]
        while sizes[-1] > largest_last_level and threads_per_column:
            sizes.append(min(max(sizes[-1] // _RADIX, 1), threads_per_column))
        return sizes

    def _addresses(
        self, fold: Fold, level: int, entry: Value, column: Value | int
    ) -> Iterator[tuple[Value, str]]:
        """Yield the address and the type of each value of an entry of this thread's team."""
        place = self._place
        index = (entry * place.columns + column) * place.teams_per_block + place.team
        for n, type in enumerate(fold.types):
            yield index * (bits_of(type) // 8) + self._array_starts[fold, level, n], type

    def _words(
        self, fold: Fold, level: int, entry: Value, column: Value | int, partial: Partial
    ) -> Iterator[tuple[Value, Value]]:
        """Yield the address and the bits of each value of a partial, as an entry."""
        for (address, type), value in zip(self._addresses(fold, level, entry, column), partial, strict=True):
            yield address, value.bitcast() if type[0] == "f" else value

    def _load(
        self, fold: Fold, level: int, entry: Value, column: Value | int, filled: Value | None
    ) -> Partial:
        """Load an entry. If only the first `filled` have been written, a later one is the identity."""
        loaded_entry = entry if filled is None else at_most(entry, filled - 1)
        partial = []
        for address, type in self._addresses(fold, level, loaded_entry, column):
            (bits,) = self._code.load(SHARED_MEMORY, address, f"i{bits_of(type)}", 1)
            partial.append(bits.bitcast() if type[0] == "f" else bits)
        if filled is None:
            return partial
        return either(entry < filled, partial, fold.combiner.identity(self._code, fold.types))

    def _fold_run(
        self, fold: Fold, level: int, first: Value, length: int, column: Value | int, filled: Value | None
    ) -> Partial:
        entries = [self._load(fold, level, first + n, column, filled) for n in range(length)]
        return tree(fold.combiner.merge, entries)

    def put(self, fold: Fold, entry: Value, partials: Sequence[Partial]) -> None:
        """Store a member's partial for each column as an entry. One of its threads does so for each block."""
        code, place = self._code, self._place
        in_member = place.thread & (place.member_size - 1)
        with (
            code.when(in_member < place.cluster_blocks) if place.member_size > 1 else contextlib.nullcontext()
        ):
            for column, partial in enumerate(partials):
                for address, bits in self._words(fold, 0, entry, column, partial):
                    if place.cluster_blocks > 1:
                        code.send(in_member, address, bits, self._mailboxes[fold])
                    else:
                        code.store(SHARED_MEMORY, address, [bits])

    def _put_identities(self, folds: Sequence[Fold], filled: Value) -> None:
        """Store the identity as each entry from `filled` on. The first member has a thread for each."""
        code, thread = self._code, self._place.thread
        for fold in folds:
            with code.when((thread >= filled) & (thread < self._level_sizes[fold][0])):
                for address, bits in self._words(
                    fold, 0, thread, 0, fold.combiner.identity(code, fold.types)
                ):
                    code.store(SHARED_MEMORY, address, [bits])

    def totals(
        self, folds: Sequence[Fold], filled: Value | None, needed: Value | None
    ) -> dict[Fold, list[Partial]]:
        """Fold the entries, and return each fold's total for each column.

        Only the first `filled` entries count, or all of them with None. A team for which `needed` is false
        has put no entries. It meets the barriers all the same, and its totals are junk.
        """
        totals, place = {}, self._place
        has_few = all(self._level_sizes[fold][0] <= place.member_size for fold in folds)
        if filled is not None and has_few and place.member_size > 1:
            self._put_identities(folds, filled)  # which is quicker than for every thread to mask its loads
            filled = None
        for fold in folds if self._mailboxes else ():
            self._code.receive(self._mailboxes[fold])
        for level in range(max(len(self._level_sizes[fold]) for fold in folds)):
            self._code.barrier()
            level_filled = filled if level == 0 else None
            for fold in folds:
                sizes = self._level_sizes[fold]
                if level < len(sizes) - 1:
                    self._fold_into_next_level(fold, level, level_filled, needed)
                elif level == len(sizes) - 1:
                    first = self._place.thread.like(0)
                    totals[fold] = [
                        self._fold_run(fold, level, first, sizes[level], column, level_filled)
                        for column in range(self._place.columns)
                    ]
        return totals

    def _fold_into_next_level(
        self, fold: Fold, level: int, filled: Value | None, needed: Value | None
    ) -> None:
        """Emit one round, in which a thread computes one entry of the next level for one column."""
        thread, columns = self._place.thread, self._place.columns
        size, next_size = self._level_sizes[fold][level : level + 2]
        run_length = size // next_size
        entry = thread >> log2(columns)
        column = thread & (columns - 1)
        has_work = entry < next_size
        with self._code.when(has_work if needed is None else needed & has_work):
            partial = self._fold_run(fold, level, entry * run_length, run_length, column, filled)
            for address, bits in self._words(fold, level + 1, entry, column, partial):
                self._code.store(SHARED_MEMORY, address, [bits])
