"""The loop nests of a scan: a box of rows, each of which is one loop, cut into blocks and then into pieces.

`scalar/scans.py` defines prefixes, suffixes and blocks. A row with no rolling window is a single block.
"""

from __future__ import annotations

from typing import NamedTuple

from ..graph.indexing import Domain, RowKind
from .boxes import Box, Loop
from .rows import IrregularRowsError, Rows


class ScanRows(NamedTuple):
    """The rows of a scan: one starts at each point of `box`, and runs along one loop.

    A worker takes one piece of one block, and scans just that. Its suffixes come from the same piece of the
    block before, and are empty in the first block. A block is one piece unless `scan_splitting.py` has cut
    it. A row of 25 with a window of 10 and pieces of 8 has pieces of 8, 2, 8, 2, 5 and 0 elements.
    """

    box: Box
    along: Loop
    across: bool  # lanes lie along the box's first loop, each in a row of its own
    blocks: Loop  # from each block to the next
    block_length: int
    pieces: Loop  # from each piece of a block to the next
    piece_length: int

    @property
    def length(self) -> int:
        """The elements in a row."""
        return self.along.extent

    @property
    def lane_loop(self) -> Loop:
        """The loop that the lanes of a vector lie along."""
        return self.box.loops[0] if self.across else self.along

    def __str__(self) -> str:
        blocks = f" in blocks of {self.block_length}" if self.blocks.extent > 1 else ""
        pieces = f" in pieces of {self.piece_length}" if self.pieces.extent > 1 else ""
        return f"{self.box}, scanning {self.length}:{list(self.along.strides)}{blocks}{pieces}"


def whole_scan_rows(rows: Rows, window: int | None = None) -> ScanRows:
    """Return rows of one loop as those of a scan, in blocks as long as any rolling window."""
    (along,) = rows.along
    single = Loop(1, (0,) * len(along.strides))
    if window is None or window >= along.extent:
        blocks, block_length = single, along.extent
    else:
        blocks = Loop(-(-along.extent // window), tuple(stride * window for stride in along.strides))
        block_length = window
    return ScanRows(rows.box, along, rows.across, blocks, block_length, single, block_length)


def scan_rows(rows: Rows, domain: Domain) -> ScanRows:
    """Return the rows of a scan's domain, in its direction. Raise `IrregularRowsError` if one is a nest."""
    if len(rows.along) > 1:
        raise IrregularRowsError(rows.first_unmerged_operand)
    if domain.kind is RowKind.REVERSE_SCAN:
        (along,) = rows.along
        pairs = zip(rows.box.offsets, along.strides, strict=True)
        ends = tuple(offset + (along.extent - 1) * stride for offset, stride in pairs)
        backwards = Loop(along.extent, tuple(-stride for stride in along.strides))
        rows = rows._replace(box=rows.box._replace(offsets=ends), along=(backwards,))
    return whole_scan_rows(rows, domain.window)
