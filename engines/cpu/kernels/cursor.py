"""Keeps a kernel's place in the nest of loops along a row."""

from __future__ import annotations

from collections.abc import Sequence

from ....primitives.scalar.expression import Value, at_most, select
from ...codegen.llvm import Variable
from .code import CpuCode


class RowCursor:
    """A position in a row, held as a counter for each loop, innermost first.

    A "run" is one sweep of the innermost loop. With extents (4, 3), position 6 has the counters (2, 1), and
    two elements of its run are left. The outermost counter never wraps, so its extent is not used.
    """

    def __init__(self, code: CpuCode, extents: Sequence[Value], position: Value) -> None:
        self._inner_extents = extents[:-1]
        self._counters = []
        for extent in self._inner_extents:
            quotient = position // extent
            self._counters.append(Variable(code, position - quotient * extent))
            position = quotient
        self._counters.append(Variable(code, position))

    def limit_to_run(self, count: Value) -> Value:
        """Return `count`, or the number of elements that are left in this run if that is fewer."""
        if not self._inner_extents:
            return count
        return at_most(count, self._inner_extents[0] - self._counters[0].get())

    def offset(self, strides: Sequence[Value]) -> Value:
        """Return the offset at this position of an operand that has these strides."""
        terms = [counter.get() * stride for counter, stride in zip(self._counters, strides, strict=True)]
        return sum(terms[1:], terms[0])

    def advance(self, count: Value) -> None:
        """Move on by `count` elements, which must not pass the end of the run."""
        carry = count
        for counter, extent in zip(self._counters, self._inner_extents, strict=False):
            moved = counter.get() + carry
            counter.set(select(moved.eq(extent), 0, moved))
            carry = moved.eq(extent).resized("i64")
        self._counters[-1].set(self._counters[-1].get() + carry)
