"""The words of a job: single ones, and tables of offsets whose length may be known only on replay."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ....memory.symbolic import is_symbolic, later, packed

StridedLoops = Sequence[tuple[int, tuple[int, ...]]]  # (extent, a stride for each column), innermost first


class OffsetTable(NamedTuple):
    words: int
    data: bytes


JobWords = list[int | OffsetTable]


def table(loops: StridedLoops, starts: tuple[int, ...]) -> OffsetTable:
    """A row for each point of the loops, the innermost fastest, with an offset for each column."""
    *inner, (extent, strides) = loops or [(1, starts)]
    rows = math.prod(count for count, _ in inner) * extent
    return OffsetTable(
        rows * len(starts), later(_first_rows, tuple(inner), strides, starts, extent, 8 * rows * len(starts))
    )


def _first_rows(
    inner: StridedLoops, strides: tuple[int, ...], starts: tuple[int, ...], extent: int, nbytes: int
) -> bytes:
    """A table is the start of any that has a longer outermost loop, so few are ever made."""
    return _rows(inner, strides, starts, 1 << (extent - 1).bit_length())[:nbytes]


@functools.lru_cache(maxsize=128)
def _rows(inner: StridedLoops, strides: tuple[int, ...], starts: tuple[int, ...], extent: int) -> bytes:
    rows = np.array(starts, np.int64)
    for count, steps in (*inner, (extent, strides)):
        rows = np.arange(count).reshape(-1, *[1] * rows.ndim) * steps + rows
    return rows.tobytes()


def length(words: JobWords) -> int:
    return sum(word.words if isinstance(word, OffsetTable) else 1 for word in words)


def joined(words: JobWords) -> bytes:
    """The bytes. A table that is the same on every replay is packed with the single words around it."""
    pieces: list[bytes] = []
    run: list[int | bytes] = []
    for word in words:
        if isinstance(word, OffsetTable) and is_symbolic(word.data):
            pieces += packed("q", run), word.data
            run = []
        else:
            run.append(word.data if isinstance(word, OffsetTable) else word)
    pieces += [packed("q", run)] if run else []
    return later(b"".join, tuple(pieces)) if len(pieces) > 1 else pieces[0]
