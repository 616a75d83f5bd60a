"""What a thread of a reduction holds of its row, and how that is loaded and folded.

`teams` defines the terms member, column, slot and span.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ....primitives.scalar.combiners import Partial, either, tree
from ....primitives.scalar.expression import Value
from ....primitives.scalar.phases import Fold
from ....primitives.scalar.program import Program
from .code import GpuCode
from .exchanges import ThreadPlace, fold_over_member

ProgramValues = dict[int, Value]  # the values computed so far, by the numbers of their instructions


class Slot(NamedTuple):
    """A slot is one vector of a row in a thread's registers."""

    start: Value  # the index of its first element in the row
    place_in_block: Value  # and among the elements of the row that this thread's block takes
    in_row: Value | None  # whether it lies before the end of the row; None if it is sure to
    offsets: list[Value]  # of each operand
    lanes: list[ProgramValues]
    last_lane: Value | None = None  # if the row may end within the vector, the last lane that is in the row

    def with_lane_masked(self, lane: int, inside: Partial, outside: Partial) -> Partial:
        """Return one of two partials, by whether a lane is in the row, given that the first lane is."""
        return (
            either(self.last_lane >= lane, inside, outside) if self.last_lane is not None and lane else inside
        )


class RunningPartials:
    """Running partials hold a fold's partial for each column in variables, which start as the identity."""

    def __init__(self, code: GpuCode, fold: Fold, columns: int) -> None:
        identity = fold.combiner.identity(code, fold.types)
        self._columns = [list(map(code.variable, identity)) for _ in range(columns)]

    def get(self) -> list[Partial]:
        return [[variable.get() for variable in column] for column in self._columns]

    def set(self, partials: Sequence[Partial]) -> None:
        for column, partial in zip(self._columns, partials, strict=True):
            for variable, value in zip(column, partial, strict=True):
                variable.set(value)


class SlotFolder:
    """A slot folder merges the elements in a thread's slots, once a pass has computed their values."""

    def __init__(self, code: GpuCode, program: Program, place: ThreadPlace, across: bool) -> None:
        self._code, self._program, self._place, self._across = code, program, place, across

    def _element_partials(self, fold: Fold, slot: Slot, column: int) -> list[Partial]:
        """Return a partial for each element that a slot has of one column."""
        lanes = [slot.lanes[column]] if self._across else slot.lanes
        return [[values[leaf] for leaf in fold.leaves] for values in lanes]

    def accumulate(self, fold: Fold, partial: Partial, slots: Sequence[Slot], column: int) -> Partial:
        """Merge the slots' elements into `partial`, one by one. The fold's combiner must not be ordered."""
        for slot in slots:
            extended = partial
            for lane, element in enumerate(self._element_partials(fold, slot, column)):
                extended = slot.with_lane_masked(lane, fold.combiner.extend(extended, element), extended)
            partial = extended if slot.in_row is None else either(slot.in_row, extended, partial)
        return partial

    def _subtrees(self, fold: Fold, slots: Sequence[Slot], column: int) -> list[Partial]:
        """Return a partial for each slot, merged in the fixed tree that an ordered combiner needs."""
        identity, partials = fold.combiner.identity(self._code, fold.types), []
        for slot in slots:
            elements = enumerate(self._element_partials(fold, slot, column))
            partial = tree(fold.combiner.merge, [slot.with_lane_masked(n, x, identity) for n, x in elements])
            partials.append(partial if slot.in_row is None else either(slot.in_row, partial, identity))
        return partials

    def fold_member(self, fold: Fold, slots: Sequence[Slot]) -> list[Partial]:
        """Return, for each column, the partial of these slots in all the threads of this member."""
        combiner = fold.combiner
        literal_count = (
            combiner.counted and self._program.code[fold.leaves[0]].op == "const" and slots[0].in_row is None
        )
        totals = []
        for column in range(self._place.columns):
            if combiner.ordered:
                partials = self._subtrees(fold, slots, column)
            else:
                partials = [self.accumulate(fold, combiner.identity(self._code, fold.types), slots, column)]
            totals.append(fold_over_member(self._code, self._place, fold, partials, literal_count))
        return totals
