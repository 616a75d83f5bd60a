"""Prefetches the next tile while the steps of this one run.

Memory is idle while a tile is shuffled in the cache, and a burst of prefetches only stalls. So a tile's
lines are listed once, shared out among its steps, and fetched at the even pace of their inner loops.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ....primitives.scalar.expression import Value
from ...codegen.llvm import Variable
from .code import CpuCode

MAX_SLOTS = 256  # for a tiling's operands and buffers; as many again hold the starts of the next tile
# Every step's parameters start with these words, and then a word for each line to fetch.
PACE, LINES, TABLE = range(3)
_ONE = 1 << 16  # the pace is lines an element, in fixed point


CacheLines = Mapping[int, Sequence[int]]  # offsets in the next tile, by slot


def lookahead_words(lines: CacheLines, elements: int) -> list[int]:
    """A line's word has its offset, and below that its slot. The slots take turns."""
    turns = [(n / len(own), at * MAX_SLOTS + slot) for slot, own in lines.items() for n, at in enumerate(own)]
    return [-(-len(turns) * _ONE // elements), len(turns), *(word for _, word in sorted(turns))]


def upcoming(code: CpuCode, slots: Value, slot: Value) -> Value:
    """Where an operand's next tile starts."""
    return code.word(slots, slot + MAX_SLOTS)


class Lookahead:
    def __init__(self, code: CpuCode, parameters: Value, slots: Value) -> None:
        self._code, self._slots, self._pace = code, slots, code.word(parameters, PACE)
        table = parameters + 8 * TABLE
        self.end: Value = table + code.word(parameters, LINES) * 8  # where the step's own words start
        self._cursor, self._credit = Variable(code, table), Variable(code, table.like(0))

    def advance(self, elements: Value | int) -> None:
        """Note that so many more elements are done."""
        code, cursor, credit = self._code, self._cursor, self._credit
        credit.set(credit.get() + self._pace * elements)
        with code.repeat() as proceed_if:
            proceed_if(credit.get() > 0)
            proceed_if(cursor.get() < self.end)
            line = code.word(cursor.get(), 0)
            code.prefetch(
                upcoming(code, self._slots, line & MAX_SLOTS - 1) + line.ashr(MAX_SLOTS.bit_length() - 1)
            )
            cursor.set(cursor.get() + 8)
            credit.set(credit.get() - _ONE)
