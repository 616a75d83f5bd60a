"""The words of a job: single integers, and tables of offsets whose length may be known only on replay."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ....memory.symbolic import call_on_replay, is_symbolic, pack_integers
from ..kernels.code import WORD

StridedLoops = Sequence[tuple[int, tuple[int, ...]]]  # (extent, a stride for each column), innermost first


class OffsetTable(NamedTuple):
    """A table of 64-bit offsets. While a recipe is recorded, both fields may be symbolic."""

    word_count: int
    data: bytes


JobWords = list[int | OffsetTable]


def offset_table(loops: StridedLoops, starts: tuple[int, ...]) -> OffsetTable:
    """Return a table that has an entry for each point of some loops, with an offset for each column.

    >>> table = offset_table([(2, (4, 1)), (2, (100, 2))], starts=(0, 50))
    >>> np.frombuffer(table.data, np.int64).reshape(-1, 2).tolist()
    [[0, 50], [4, 51], [100, 52], [104, 53]]
    """
    *inner, (outer_extent, outer_strides) = loops or [(1, starts)]
    words = math.prod(extent for extent, _ in inner) * outer_extent * len(starts)
    data = call_on_replay(_table_prefix, tuple(inner), outer_strides, starts, outer_extent, WORD * words)
    return OffsetTable(words, data)


def _table_prefix(
    inner: StridedLoops, strides: tuple[int, ...], starts: tuple[int, ...], extent: int, nbytes: int
) -> bytes:
    """Return a table whose outermost loop has this extent and these strides.

    A table is the start of any that has a longer outermost loop. So the extent is rounded up to a power of
    two, and few tables are ever made.
    """
    return _full_table(inner, strides, starts, 1 << (extent - 1).bit_length())[:nbytes]


@functools.lru_cache(maxsize=128)
def _full_table(inner: StridedLoops, strides: tuple[int, ...], starts: tuple[int, ...], extent: int) -> bytes:
    offsets = np.array(starts, np.int64)
    for loop_extent, loop_strides in (*inner, (extent, strides)):
        indices = np.arange(loop_extent).reshape(-1, *[1] * offsets.ndim)  # along a new outermost axis
        offsets = indices * loop_strides + offsets
    return offsets.tobytes()


def count_words(words: JobWords) -> int:
    return sum(word.word_count if isinstance(word, OffsetTable) else 1 for word in words)


def pack_words(words: JobWords) -> bytes:
    """Return the words as bytes. A table that no replay changes is packed with the single words around it."""
    chunks: list[bytes] = []
    pending: list[int | bytes] = []
    for word in words:
        if not isinstance(word, OffsetTable):
            pending.append(word)
        elif is_symbolic(word.data):
            chunks += pack_integers("q", pending), word.data
            pending = []
        else:
            pending.append(word.data)
    if pending:
        chunks.append(pack_integers("q", pending))
    return call_on_replay(b"".join, tuple(chunks)) if len(chunks) > 1 else chunks[0]
