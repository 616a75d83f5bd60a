"""Prefetches the next tile while the steps of this one run.

Memory is idle while a tile is shuffled in the cache, and a burst of prefetches only stalls. So a tile's cache
lines are listed once, shared out among its steps, and prefetched at the even pace of their inner loops.
A step's share of that list is its lookahead. The parameters of a mover or a compute step start with it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ....primitives.scalar.expression import Value
from ...codegen.llvm import Variable
from .code import WORD, CpuCode

_SLOT_BITS = 8
# The slots for a tiling's operands and buffers. As many again follow, with the addresses for the next tile.
MAX_SLOTS = 1 << _SLOT_BITS

# The words of a lookahead: the pace, the number of lines, and then a word for each line.
_PACE, _LINE_COUNT, _LINES = range(3)
_ONE_LINE = 1 << 16  # The pace is in lines for each element, in fixed point with this unit.

# For some slots, an offset into each cache line to prefetch, from the start of the next tile.
CacheLines = Mapping[int, Sequence[int]]


def lookahead_words(lines: CacheLines, elements: int) -> list[int]:
    """Return the words with which a step prefetches some lines while it handles so many elements.

    A line's word has the slot in its low bits, and the offset above them. The slots take turns.

    >>> pace, count, *words = lookahead_words({0: [0, 64], 1: [0, 640]}, elements=64)
    >>> pace / _ONE_LINE, count, [divmod(word, MAX_SLOTS) for word in words]
    (0.0625, 4, [(0, 0), (0, 1), (64, 0), (640, 1)])
    """
    timed_words = [
        (n / len(offsets), offset * MAX_SLOTS + slot)
        for slot, offsets in lines.items()
        for n, offset in enumerate(offsets)
    ]
    pace = -(-len(timed_words) * _ONE_LINE // elements)
    return [pace, len(timed_words), *(word for _, word in sorted(timed_words))]


def next_tile_address(code: CpuCode, slots: Value, slot: Value) -> Value:
    """Return the address that a slot will hold for the next tile."""
    return code.load_word(slots, slot + MAX_SLOTS)


class Lookahead:
    """A lookahead as its step reads it. Each element earns credit, and each prefetch spends some."""

    def __init__(self, code: CpuCode, parameters: Value, slots: Value) -> None:
        self._code, self._slots = code, slots
        self._pace = code.load_word(parameters, _PACE)
        lines = parameters + WORD * _LINES
        # The step's other parameters start here.
        self.end: Value = lines + code.load_word(parameters, _LINE_COUNT) * WORD
        self._cursor = Variable(code, lines)
        self._credit = Variable(code, lines.like(0))

    def advance(self, elements: Value | int) -> None:
        """Prefetch the lines that fall due with so many more elements."""
        code, cursor, credit = self._code, self._cursor, self._credit
        credit.set(credit.get() + self._pace * elements)
        with code.repeat() as proceed_if:
            proceed_if(credit.get() > 0)
            proceed_if(cursor.get() < self.end)
            line = code.load_word(cursor.get(), 0)
            start = next_tile_address(code, self._slots, line & (MAX_SLOTS - 1))
            code.prefetch(start + line.ashr(_SLOT_BITS))
            cursor.set(cursor.get() + WORD)
            credit.set(credit.get() - _ONE_LINE)
