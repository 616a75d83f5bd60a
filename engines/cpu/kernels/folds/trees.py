"""The tree of adjacent pairs, on vectors.

Each lane is either a row of its own, or a run of the one row. In the second case, merging two vectors merges
their even lanes with their odd ones, which gives a vector of runs twice as long.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .....primitives.scalar.combiners import Partial, either, tree
from .....primitives.scalar.expression import Value, bits_of
from .....primitives.scalar.phases import Fold
from ....codegen.llvm import Variable
from ..code import CpuCode

LEVELS = 24  # of a stack, which so takes 2**24 groups


class _Runs(NamedTuple):
    partial: Partial
    order: Sequence[int]  # which run each lane holds


class Tree:
    """Its stack holds a subtree for each bit of the groups so far. `slots(level)` says where."""

    def __init__(self, code: CpuCode, fold: Fold, across: bool) -> None:
        self._code, self._fold, self._across = code, fold, across
        self.identity = fold.combiner.identity(code, fold.types)

    def load(self, addresses: Sequence[Value]) -> list[Value]:
        return list(map(self._code.load, addresses, self._fold.types))

    def store(self, addresses: Sequence[Value], partial: Partial) -> None:
        for address, value in zip(addresses, partial, strict=True):
            self._code.store(address, value)

    def merged(self, partials: Sequence[Partial]) -> Partial:
        """Of neighbours: along a row, a power of two of them."""
        if self._across:
            return tree(self._fold.combiner.merge, partials)
        runs = [_Runs(partial, range(self._code.lanes)) for partial in partials]
        while len(runs) > 1:
            runs = [self._pair(a, b, len(runs) == 2) for a, b in zip(runs[::2], runs[1::2], strict=True)]
        return runs[0].partial

    def _pair(self, a: _Runs, b: _Runs, in_order: bool) -> _Runs:
        """Until the last, the lanes take whatever order keeps the shuffles within 16 bytes, which is quicker.

        Of eight f32 that is 0 1 4 5 2 3 6 7 and then 0 2 4 6 1 3 5 7.
        """
        lanes, near = self._code.lanes, 128 // bits_of(self._fold.types[0])
        places = {
            run + side * lanes: lane + side * lanes for side in (0, 1) for lane, run in enumerate(a.order)
        }
        order = list(range(lanes))
        if not in_order and all(places[2 * run] // near == places[2 * run + 1] // near for run in order):
            order.sort(key=lambda run: (places[2 * run] % lanes // near, places[2 * run]))
        even, odd = (
            [
                Value(
                    self._code,
                    x.type,
                    self._code.shuffle(x, y, [places[2 * run + side] for run in order]).ref,
                )
                for x, y in zip(a.partial, b.partial, strict=True)
            ]
            for side in (0, 1)
        )
        return _Runs(self._fold.combiner.merge(even, odd), order)

    def push(self, partial: Partial, pushed: Value, slots: Callable[[Value], Sequence[Value]]) -> None:
        """Add the partial of a whole group to the stack, which carries as a binary counter does."""
        code, scalars = self._code, self._code.scalars
        held, level = [Variable(code, value) for value in partial], Variable(scalars, pushed.like(0))
        with scalars.repeat() as proceed_if:
            proceed_if((pushed >> level.get() & 1).eq(1))
            assign(held, self.merged([self.load(slots(level.get())), read(held)]))
            level.set(level.get() + 1)
        self.store(slots(level.get()), read(held))

    def collapse(self, rest: Partial, pushed: Value, slots: Callable[[Value], Sequence[Value]]) -> Partial:
        """Merge the stack and the last, short group."""
        code, scalars = self._code, self._code.scalars
        held, level = [Variable(code, value) for value in rest], Variable(scalars, pushed.like(0))
        with scalars.repeat() as proceed_if:
            proceed_if(pushed >> level.get() > 0)
            full, later = code.splat((pushed >> level.get() & 1).eq(1)), read(held)
            earlier = either(full, self.load(slots(level.get())), later)
            assign(held, self.merged([earlier, either(full, later, self.identity)]))
            level.set(level.get() + 1)
        return read(held)


def read(variables: Sequence[Variable]) -> list[Value]:
    return [variable.get() for variable in variables]


def assign(variables: Sequence[Variable], values: Partial) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.set(value)
