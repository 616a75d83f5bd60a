"""Tables that put many boxes in one grid.

A table starts with entries of four words, through which a block or a thread finds its box. Then comes a
record for each box: its positions and its geometry, each padded to 16 bytes.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..gpu.kernels.code import THREADS, Divisor
from ..gpu.kernels.elementwise import KernelKey, Lines
from ..gpu.schedule.geometry import Work, position_scales

ENTRY_WORDS = 4
_MAX_ARGUMENT_BYTES = 4096
_LEAST_ROUND = 256  # blocks
_NARROW_BYTES = 192  # a row of a box, on average
_MAX_COLUMNS = 1 << 17
_LEAST_ROWS = 32

Integers = np.ndarray[Any, Any]


class BoxFinder(enum.Enum):
    """Who looks a box up."""

    NOBODY = enum.auto()  # there is one, and it travels in the kernel's argument
    BLOCK = enum.auto()
    THREAD = enum.auto()


def _numbered(counts: Integers) -> tuple[Integers, Integers]:
    """For counts [2, 3]: the owners [0, 0, 1, 1, 1] and the places [0, 1, 0, 1, 2]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


class BoxTable:
    """`entries` has a row for each entry: the number of its box, and two more words."""

    def __init__(
        self,
        kernel: KernelKey,
        work: Sequence[Work],
        lookup: BoxFinder,
        entries: Integers,
        blocks: int,
        shift: int = 0,
    ) -> None:
        self.kernel, self.lookup, self.blocks = kernel, lookup, blocks
        self.header = [0, *Divisor.words(len(entries)), shift]
        start, count = -(-len(kernel.access) // 2) * 4, len(work[0].words)
        size, self._head = start + -(-count // 4) * 4, ENTRY_WORDS * len(entries)
        self._words = np.zeros(self._head + size * len(work), np.uint32)
        head, records = self._words[: self._head].reshape(-1, ENTRY_WORDS), self._words[self._head :]
        head[:, 0], head[:, 1:3] = 4 * (self._head + size * entries[:, 0]), entries[:, 1:]
        records.reshape(-1, size)[:, start : start + count] = [item.words for item in work]
        self._args = np.array([item.box.args for item in work])
        self._offsets = np.array([item.box.offsets for item in work], np.uint64)
        self._scales = np.array(position_scales(kernel.program), np.uint64)

    def filled(self, words: Sequence[int]) -> Integers:
        table = self._words.copy()
        records = table[self._head :].view(np.uint64).reshape(len(self._args), -1)
        positions = np.array(words, np.uint64)[self._args] * self._scales + self._offsets
        records[:, : len(self._scales)] = positions
        return table.view(np.uint8)


def needs_table(kernel: KernelKey, work: Sequence[Work]) -> bool:
    return len(work) > 1 or 8 * len(kernel.access) + 4 * len(work[0].words) > _MAX_ARGUMENT_BYTES


def table_for(kernel: KernelKey, work: Sequence[Work]) -> BoxTable:
    return _by_thread(kernel, work) or _by_block(kernel, work)


def _by_block(kernel: KernelKey, work: Sequence[Work]) -> BoxTable:
    """The grid runs in 2**shift rounds that each take a share of every box, so boxes advance together.

    An entry is (box, place in its share, its blocks) for one block of a round.
    """
    counts = np.array([item.blocks for item in work])
    shift = max(int(counts.sum()) // max(4 * len(work), _LEAST_ROUND), 1).bit_length() - 1
    shares = -(-counts >> shift)
    owners, places = _numbered(shares)
    entries = np.stack([owners, places, counts[owners]], 1)[
        np.argsort(places / shares[owners], kind="stable")
    ]
    return BoxTable(kernel, work, BoxFinder.BLOCK, entries, len(entries) << shift, shift)


def _by_thread(kernel: KernelKey, work: Sequence[Work]) -> BoxTable | None:
    """For narrow boxes side by side: each thread takes a column, so that a warp writes whole sectors.

    An entry is (box, first item, items to the next) for one thread of a band of rows.
    """
    if not isinstance(kernel, Lines) or kernel.windows or len(work) == 1:
        return None
    width, counts = kernel.program.operands[0].dtype.width, []
    for box, *_ in work:
        if not box.loops or box.loops[-1].strides[0] == width:
            return None
        counts.append(box.loops[0].extent // kernel.lanes if box.loops[0].strides[0] == width else 1)
    columns, rows = np.array(counts), work[0].box.size // (counts[0] * kernel.lanes)
    if any(item.box.size != rows * count * kernel.lanes for item, count in zip(work, counts, strict=True)):
        return None
    narrow = columns.mean() * kernel.lanes * width <= _NARROW_BYTES
    if not narrow or rows < _LEAST_ROWS or sum(counts) > _MAX_COLUMNS or rows * sum(counts) >= 1 << 31:
        return None
    owners, places = _numbered(columns)
    stacked = -(-THREADS // len(owners))  # rows that one sweep of a band covers
    row, owners, places = np.repeat(np.arange(stacked), len(owners)), *np.tile([owners, places], stacked)
    entries = np.stack([owners, places + columns[owners] * row, columns[owners] * stacked], 1)
    kernel = kernel._replace(unroll=2 * kernel.unroll)  # spreads the cost of looking up
    bands = -(-rows // (stacked * kernel.unroll))
    return BoxTable(kernel, work, BoxFinder.THREAD, entries, -(-bands * len(entries) // THREADS))
