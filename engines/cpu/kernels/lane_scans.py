"""Scans the lanes of one vector, in the order that `primitives/scalar/scans.py` lays down.

At each level, a lane takes its sibling's total from the lane that has it, by one shuffle. The lanes may hold
several short blocks of `period` elements, which are scanned apart. Lanes past the last whole block are junk.
"""

from __future__ import annotations

from collections.abc import Callable

from ....primitives.scalar.combiners import Merge, Partial, either
from ....primitives.scalar.phases import Fold
from ....primitives.scalar.scans import Scanned, mirrored
from .code import CpuCode


def _taken(code: CpuCode, partial: Partial, period: int, source: Callable[[int], int]) -> Partial:
    """Return the partials in which each position of a block has that of the position `source(position)`."""
    picks = [min(lane - lane % period + source(lane % period), code.lanes - 1) for lane in range(code.lanes)]
    return [code.shuffle(value, value, picks) for value in partial]


def _where(code: CpuCode, period: int, holds: Callable[[int], bool], a: Partial, b: Partial) -> Partial:
    return either(code.vector_literal([int(holds(lane % period)) for lane in range(code.lanes)], "i1"), a, b)


def _merge_level(
    code: CpuCode, merge: Merge, partial: Partial, period: int, size: int, backwards: bool
) -> Partial:
    """Merge each lane with its sibling subtree of `size` elements, where that lies before it or after it."""

    def nearest_of_sibling(position: int) -> int:
        start = position - position % size
        return start + size if backwards else max(start - 1, 0)

    def has_sibling(position: int) -> bool:
        if backwards:
            return not position & size and nearest_of_sibling(position) < period
        return bool(position & size)

    merged = merge(_taken(code, partial, period, nearest_of_sibling), partial)
    return _where(code, period, has_sibling, merged, partial)


def prefixes_in_lanes(code: CpuCode, scan: Fold, partial: Partial, period: int) -> Scanned[Partial]:
    """Return the vector of each lane's prefix, and a vector that has the total in every lane."""
    for level in range((period - 1).bit_length()):
        partial = _merge_level(code, scan.combiner.merge, partial, period, 1 << level, backwards=False)
    return Scanned([partial], _taken(code, partial, period, lambda _: period - 1))


def suffixes_in_lanes(code: CpuCode, scan: Fold, partial: Partial, period: int) -> Scanned[Partial]:
    """Do as `prefixes_in_lanes` does, but give each lane the partial of the lanes after it."""
    for level in range((period - 1).bit_length()):
        partial = _merge_level(
            code, mirrored(scan.combiner.merge), partial, period, 1 << level, backwards=True
        )
    following = _taken(code, partial, period, lambda position: position + 1)
    identity = scan.combiner.identity(code, scan.types)
    suffixes = _where(code, period, lambda position: position + 1 < period, following, identity)
    return Scanned([suffixes], _taken(code, partial, period, lambda _: 0))
