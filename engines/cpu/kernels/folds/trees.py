"""Merges vectors of partials in the fixed tree of adjacent pairs.

Across, each lane is a row of its own, and two vectors are merged lane by lane. Along, each lane is a subtree
of the one row, and merging two vectors merges their even lanes with their odd ones. So `a b c d` and
`e f g h` give `ab cd ef gh`, a vector of subtrees that are twice as long.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .....primitives.scalar.combiners import Partial, either, tree
from .....primitives.scalar.expression import Value, bits_of
from .....primitives.scalar.phases import Fold
from ....codegen.llvm import Variable
from ..code import CpuCode
from ..permutations import SEGMENT_BYTES

STACK_LEVELS = 24  # enough for a row of 2**24 groups

# Returns the address of each item of the partial at one level of a stack.
StackAddresses = Callable[[Value], Sequence[Value]]


class _Subtrees(NamedTuple):
    """A vector of consecutive subtrees of one row, which need not be in order."""

    partial: Partial
    order: Sequence[int]  # the number of the subtree that each lane holds


class FoldTree:
    """Writes the merges of one fold, and keeps its stack in the buffer.

    Level n of the stack holds the partial of 2**n groups, if bit n is set in the number of groups so far.
    After 6 groups, level 2 has groups 0 to 3, level 1 has groups 4 and 5, and level 0 is empty.
    """

    def __init__(self, code: CpuCode, fold: Fold, across: bool) -> None:
        self._code, self._fold, self._across = code, fold, across
        self.identity = fold.combiner.identity(code, fold.types)

    def load(self, addresses: Sequence[Value]) -> list[Value]:
        return list(map(self._code.load, addresses, self._fold.types))

    def store(self, addresses: Sequence[Value], partial: Partial) -> None:
        for address, value in zip(addresses, partial, strict=True):
            self._code.store(address, value)

    def merge(self, partials: Sequence[Partial]) -> Partial:
        """Merge consecutive vectors of partials into one. Along a row, there must be a power of two."""
        if self._across:
            return tree(self._fold.combiner.merge, partials)
        level = [_Subtrees(partial, range(self._code.lanes)) for partial in partials]
        while len(level) > 1:
            is_last = len(level) == 2
            level = [self._merge_pair(a, b, is_last) for a, b in zip(level[::2], level[1::2], strict=True)]
        return level[0].partial

    def _merge_pair(self, a: _Subtrees, b: _Subtrees, in_order: bool) -> _Subtrees:
        """Merge two vectors that have the same order, along a row.

        Unless the result must be `in_order`, its lanes take whatever order keeps the shuffles within 16
        bytes, which is quicker. For eight f32 that is 0 1 4 5 2 3 6 7, and a level later 0 2 4 6 1 3 5 7.
        """
        code, lanes = self._code, self._code.lanes
        segment = 8 * SEGMENT_BYTES // bits_of(self._fold.types[0])
        # The lane of each input subtree, counting through both vectors.
        lane_of = {subtree: lane for lane, subtree in enumerate(a.order)}
        lane_of |= {subtree + lanes: lane + lanes for lane, subtree in enumerate(b.order)}
        # Subtree n of the result is merged from the input subtrees 2 * n and 2 * n + 1.
        order = list(range(lanes))
        if not in_order and all(lane_of[2 * n] // segment == lane_of[2 * n + 1] // segment for n in order):
            order.sort(key=lambda n: (lane_of[2 * n] % lanes // segment, lane_of[2 * n]))

        def children(side: int) -> Partial:
            picks = [lane_of[2 * n + side] for n in order]
            pairs = zip(a.partial, b.partial, strict=True)
            return [Value(code, x.type, code.shuffle(x, y, picks).ref) for x, y in pairs]

        evens, odds = children(0), children(1)
        if len(odds) == 1 and code.target.vector_bytes < 64:
            # LLVM would make a horizontal add of this, which is slower than the two shuffles and the add.
            odds = [code.opaque(*odds)]
        return _Subtrees(self._fold.combiner.merge(evens, odds), order)

    def push(self, group: Partial, groups_before: Value, stack: StackAddresses) -> None:
        """Add the partial of a full group to the stack, which carries as a binary counter does."""
        scalars = self._code.scalars
        carried = [Variable(self._code, value) for value in group]
        level = Variable(scalars, groups_before.like(0))
        with scalars.repeat() as proceed_if:
            proceed_if(((groups_before >> level.get()) & 1).eq(1))
            set_partial(carried, self.merge([self.load(stack(level.get())), get_partial(carried)]))
            level.set(level.get() + 1)
        self.store(stack(level.get()), get_partial(carried))

    def collapse(self, last_group: Partial, groups_before: Value, stack: StackAddresses) -> Partial:
        """Return the partial of a whole row, from the stack and from the last group, which is short.

        At an empty level the partial so far is merged with the identity, so that its lanes stay subtrees of
        the same length as those of the next level.
        """
        scalars = self._code.scalars
        carried = [Variable(self._code, value) for value in last_group]
        level = Variable(scalars, groups_before.like(0))
        with scalars.repeat() as proceed_if:
            proceed_if((groups_before >> level.get()) > 0)
            is_occupied = self._code.splat(((groups_before >> level.get()) & 1).eq(1))
            so_far = get_partial(carried)
            earlier = either(is_occupied, self.load(stack(level.get())), so_far)
            later = either(is_occupied, so_far, self.identity)
            set_partial(carried, self.merge([earlier, later]))
            level.set(level.get() + 1)
        return get_partial(carried)


def get_partial(variables: Sequence[Variable]) -> list[Value]:
    return [variable.get() for variable in variables]


def set_partial(variables: Sequence[Variable], partial: Partial) -> None:
    for variable, value in zip(variables, partial, strict=True):
        variable.set(value)
