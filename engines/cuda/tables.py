"""Box tables, which let one launch run over many boxes, such as all the inputs of a concat.

A table lies in device memory, and is made of 32-bit words. It starts with *entries* of four words, through
which a block or a thread finds its box. Then comes a *record* for each box: its positions and then its
parameters, each padded to 16 bytes.

The first word of an entry is the byte offset of its box's record. The next two say which share of that box to
take, and the last is padding. The grid is longer than the list of entries, and goes through it in *rounds*:
block or thread i uses entry `i % len(entries)`, in round `i // len(entries)`.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..gpu.kernels.code import THREADS, GpuKernel
from ..gpu.kernels.indexing import Divisor, ceil_div, log2, round_up
from ..gpu.kernels.vectors import VectorKernel
from ..gpu.schedule.alignment import position_scales
from ..gpu.schedule.geometry import BoxWork

ENTRY_WORDS = 4
_MAX_ARGUMENT_BYTES = 4096  # of a kernel
_MIN_ROUND_BLOCKS = 256
_MIN_BLOCKS_PER_SHARE = 4  # that a box has in one round, on average
# Threads find their own boxes only within these limits.
_NARROW_LINE_BYTES = 192  # on average
_MIN_LINES = 32
_MAX_COLUMNS = 1 << 17

Integers = np.ndarray[Any, Any]


class BoxFinder(enum.Enum):
    """The box finder says which part of a grid looks its box up in a table."""

    NOBODY = enum.auto()  # there is no table: the one box travels in the kernel's argument
    BLOCK = enum.auto()
    THREAD = enum.auto()


def position_words(operand_count: int) -> int:
    """Return how many words the 64-bit positions take at the start of a record, with their padding."""
    return round_up(2 * operand_count, 4)


def _expand(counts: Integers) -> tuple[Integers, Integers]:
    """Give box n `counts[n]` entries. Return the box of each entry, and its index among those of that box.

    >>> [array.tolist() for array in _expand(np.array([2, 3]))]
    [[0, 0, 1, 1, 1], [0, 1, 0, 1, 2]]
    """
    boxes = np.repeat(np.arange(len(counts)), counts)
    first_entries = np.cumsum(counts) - counts
    return boxes, np.arange(len(boxes)) - first_entries[boxes]


class BoxTable:
    """A box table on the host is complete but for the positions, which `filled` adds for each launch.

    `entries` has a row for each entry: the number of its box in `work`, and its second and third words.
    """

    def __init__(
        self,
        kernel: GpuKernel,
        work: Sequence[BoxWork],
        finder: BoxFinder,
        entries: Integers,
        blocks: int,
        log2_rounds: int = 0,
    ) -> None:
        self.kernel = kernel
        self.finder = finder
        self.blocks = blocks  # in the grid
        # The parameters in the kernel's own argument. As always, the first is the number of the launch.
        self.header = [0, *Divisor.parameters(len(entries)), log2_rounds]

        parameters_start, parameter_count = position_words(len(kernel.access)), len(work[0].parameters)
        record_words = parameters_start + round_up(parameter_count, 4)
        self._records_start = ENTRY_WORDS * len(entries)
        self._words = np.zeros(self._records_start + record_words * len(work), np.uint32)
        entry_rows = self._words[: self._records_start].reshape(-1, ENTRY_WORDS)
        entry_rows[:, 0] = 4 * (self._records_start + record_words * entries[:, 0])
        entry_rows[:, 1:3] = entries[:, 1:]
        records = self._words[self._records_start :].reshape(-1, record_words)
        records[:, parameters_start : parameters_start + parameter_count] = [item.parameters for item in work]

        self._args = np.array([item.box.args for item in work])
        self._offsets = np.array([item.box.offsets for item in work], np.uint64)
        self._scales = np.array(position_scales(kernel.program), np.uint64)

    def filled(self, words: Sequence[int]) -> Integers:
        """Return the bytes of the table, with the positions that follow from a launcher's `words`."""
        table = self._words.copy()
        records = table[self._records_start :].view(np.uint64).reshape(len(self._args), -1)
        positions = np.array(words, np.uint64)[self._args] * self._scales + self._offsets
        records[:, : len(self._scales)] = positions
        return table.view(np.uint8)


def needs_table(kernel: GpuKernel, work: Sequence[BoxWork]) -> bool:
    """Return whether there are several boxes, or one that is too large to travel in the kernel's argument."""
    return len(work) > 1 or 8 * len(kernel.access) + 4 * len(work[0].parameters) > _MAX_ARGUMENT_BYTES


def table_for(kernel: GpuKernel, work: Sequence[BoxWork]) -> BoxTable:
    """Return the table for these boxes. Its `kernel`, which may be unrolled further, is the one to launch."""
    return _table_by_thread(kernel, work) or _table_by_block(kernel, work)


def _table_by_block(kernel: GpuKernel, work: Sequence[BoxWork]) -> BoxTable:
    """Return a table in which each block finds its box.

    The number of rounds is a power of two, and each round takes a share of every box, so that the boxes
    advance together. An entry is (box, index within the share, blocks of the whole box). In four rounds, a
    box of 10 blocks has 3 entries, and its shares are the blocks [0, 2), [2, 5), [5, 7) and [7, 10). The
    third entry is idle in the rounds that have only two.
    """
    blocks = np.array([item.blocks for item in work])
    min_round = max(_MIN_BLOCKS_PER_SHARE * len(work), _MIN_ROUND_BLOCKS)
    log2_rounds = log2(max(int(blocks.sum()) // min_round, 1))
    largest_shares = -(-blocks >> log2_rounds)
    boxes, indices = _expand(largest_shares)
    order = np.argsort(indices / largest_shares[boxes], kind="stable")  # mixes the boxes within a round too
    entries = np.stack([boxes, indices, blocks[boxes]], 1)[order]
    return BoxTable(kernel, work, BoxFinder.BLOCK, entries, len(entries) << log2_rounds, log2_rounds)


def _narrow_columns(kernel: VectorKernel, work: Sequence[BoxWork]) -> tuple[Integers, int] | None:
    """If the boxes are narrow and equally high, return the items in a line of each, and how many lines."""
    width = kernel.program.operands[0].dtype.width
    counts = []
    for item in work:
        loops = item.box.loops
        if not loops or loops[-1].strides[0] == width:  # it has no loop from one line to the next
            return None
        counts.append(loops[0].extent // kernel.lanes if loops[0].strides[0] == width else 1)
    lines = work[0].box.size // (counts[0] * kernel.lanes)
    if any(item.box.size != lines * count * kernel.lanes for item, count in zip(work, counts, strict=True)):
        return None
    columns = np.array(counts)
    if columns.mean() * kernel.lanes * width > _NARROW_LINE_BYTES or lines < _MIN_LINES:
        return None
    if sum(counts) > _MAX_COLUMNS or lines * sum(counts) >= 1 << 31:
        return None
    return columns, lines


def _table_by_thread(kernel: GpuKernel, work: Sequence[BoxWork]) -> BoxTable | None:
    """Return a table in which each thread finds its box, or None unless the boxes are narrow.

    Narrow boxes lie side by side in the destination, as when a concat joins columns. Each thread takes a
    column of items, and neighbouring threads take neighbouring columns whichever boxes those are in, so that
    a warp writes whole sectors. Each round is a band of lines. An entry is (box, index of the thread's first
    item, distance from one of its items to the next).
    """
    if not isinstance(kernel, VectorKernel) or kernel.bundles or len(work) == 1:
        return None
    narrow = _narrow_columns(kernel, work)
    if narrow is None:
        return None
    columns, lines = narrow
    boxes, column_in_box = _expand(columns)
    # With fewer columns than a block has threads, the entries cover several lines.
    covered_lines = ceil_div(THREADS, len(boxes))
    line = np.repeat(np.arange(covered_lines), len(boxes))
    boxes, column_in_box = np.tile(boxes, covered_lines), np.tile(column_in_box, covered_lines)
    entries = np.stack([boxes, column_in_box + columns[boxes] * line, columns[boxes] * covered_lines], 1)
    kernel = kernel._replace(unroll=2 * kernel.unroll)  # spreads the cost of the look-up over more items
    rounds = ceil_div(lines, covered_lines * kernel.unroll)
    return BoxTable(kernel, work, BoxFinder.THREAD, entries, ceil_div(rounds * len(entries), THREADS))
