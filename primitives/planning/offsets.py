"""From an index map into a tensor to the offsets of its elements, in the form that boxes are made from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...memory.desc import MemoryDesc, dimension_digits, origin
from ..graph.indexing import Index, IndexMap, Quotient, broadcast_map
from ..graph.node import Shape
from .boxes import BROADCAST_DIGITS, OperandView, Track

MAX_GRAIN = 16


def offset_in(desc: MemoryDesc, at: IndexMap) -> Index:
    """Return the offset, in address units, of the element of a tensor that `at` indexes."""
    offset = Index(origin(desc))
    for dim, index in enumerate(at):
        *blocks, (_, outer_stride) = dimension_digits(desc, dim)
        for size, stride in blocks:
            offset += index % size * stride
            index //= size
        offset += index * outer_stride
    return offset


class TableOffsets(NamedTuple):
    """Where the entries of a table lie, along the axes that are indexed at run time."""

    first_entry: Index  # the offset of the entry whose indices are all 0, in terms of the kernel's loops
    strides: list[int]  # of each of those axes
    grain: int  # see `Operand.grain`


def table_offsets(
    desc: MemoryDesc, at: IndexMap, shape: Shape, extents: Sequence[int], max_grain: int = MAX_GRAIN
) -> TableOffsets | None:
    """Return where a table's entries lie, or None if an axis that is indexed has no single stride.

    `at` is in terms of the kernel's loops, which have `shape`, and then of one for each indexed axis.
    """
    rank = len(shape)
    offset = Index() if 0 in extents else offset_in(desc, at).simplified_for((*shape, *extents))
    if any(loop >= rank for quotient in offset.quotients for loop in quotient.dividend.loops):
        return None
    weights = dict(offset.terms)
    strides = [weights.get(rank + n, 0) for n in range(len(extents))]
    grain = max_grain
    while any(stride % grain for stride in strides):
        grain //= 2
    first_entry = offset.substituted(broadcast_map(rank, rank) + (Index(),) * len(extents))
    return TableOffsets(first_entry, strides, grain)


def view_of(offset: Index, shape: Shape) -> OperandView | Quotient:
    """Express an offset over loops of extents `shape` as tracks, or return a quotient that prevents it.

    The quotients along one loop must be the digits of one number. 3 * i + 100 * (i // 8) has a digit of size
    8 and stride 3, and then one of stride 8 * 3 + 100:

    >>> i = Index(0, ((0, 1),))
    >>> view_of(i * 3 + i // 8 * 100, (20,)).tracks
    (Track(digits=((8, 3), (0, 124)), start=0, step=1),)
    """
    start, terms = offset.simplified_for(shape) if offset.quotients else offset
    tracks = [Track(BROADCAST_DIGITS)] * len(shape)
    quotients_along: dict[int, list[tuple[Quotient, int]]] = {}  # for each loop, with their weights
    for atom, weight in terms:
        if isinstance(atom, int):
            tracks[atom] = Track(((0, weight),))
            continue
        (loop, _), *other_terms = atom.dividend.terms
        if other_terms or not isinstance(loop, int):  # it divides several counters, or another quotient
            return atom
        quotients_along.setdefault(loop, []).append((atom, weight))
    for loop, quotients in quotients_along.items():
        quotients.sort(key=lambda term: term[0].divisor)
        ((_, counter_weight),) = tracks[loop].digits
        track_and_shift = _track_with_digits(counter_weight, quotients)
        if track_and_shift is None:
            return quotients[-1][0]
        tracks[loop], shift = track_and_shift
        start += shift
    return OperandView(start, tuple(tracks))


def _track_with_digits(
    counter_weight: int, quotients: list[tuple[Quotient, int]]
) -> tuple[Track, int] | None:
    """Return the track for one loop's counter and weighted quotients, and a constant to add to its offsets.

    The quotients are sorted by divisor. They are the digits of the last one's dividend, `start + step * i`,
    if each divisor divides the next, and each dividend differs from that by a multiple of its own divisor.
    Otherwise the result is None.
    """
    start, ((_, step),) = quotients[-1][0].dividend
    stride, remainder = divmod(counter_weight, step)
    shift = -stride * start
    block_size, digits = 1, []
    for (dividend, divisor), weight in quotients:
        ((_, dividend_step),) = dividend.terms
        if remainder or dividend_step != step or divisor % block_size or (dividend.start - start) % divisor:
            return None
        shift += weight * ((dividend.start - start) // divisor)
        digit_size = divisor // block_size
        digits.append((digit_size, stride))
        stride = stride * digit_size + weight
        block_size = divisor
    return Track((*digits, (0, stride)), start, step), shift


def same_offsets(a: MemoryDesc, b: MemoryDesc) -> bool:
    """Return whether each index has the same offset in two tensors, and their elements the same size."""
    if (a.shape, a.padded_shape, a.dtype.bits) != (b.shape, b.padded_shape, b.dtype.bits):
        return False
    dims = (dim for dim, extent in enumerate(a.padded_shape) if extent > 1)
    return origin(a) == origin(b) and all(
        dimension_digits(a, dim) == dimension_digits(b, dim) for dim in dims
    )
