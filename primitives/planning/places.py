"""Where a tensor's elements lie along some loops."""

from __future__ import annotations

from ...memory.desc import MemoryDesc, factors, origin
from ..graph.indexing import Index, IndexMap, Quotient
from ..graph.node import Shape
from .boxes import FLAT, OperandView, Track


def offset_in(desc: MemoryDesc, at: IndexMap) -> Index:
    offset = Index(origin(desc))
    for dim, index in enumerate(at):
        *blocks, (_, stride) = factors(desc, dim)
        for size, inner in blocks:
            offset, index = offset + index % size * inner, index // size
        offset += index * stride
    return offset


def view_of(offset: Index, shape: Shape) -> OperandView | Quotient:
    """The tracks that give an offset, or else a quotient in it that no track can express.

    The quotients along a loop must be the digits of one number. 3 * i + 100 * (i // 8) has a digit of size 8
    and stride 3, and then one of stride 124.
    """
    start, terms = offset.within(shape) if offset.quotients else offset
    tracks, jumps = [Track(FLAT)] * len(shape), dict[int, list[tuple[Quotient, int]]]()
    for atom, weight in terms:
        if isinstance(atom, int):
            tracks[atom] = Track(((0, weight),))
        elif isinstance(loop := atom.dividend.terms[0][0], int) and len(atom.dividend.terms) == 1:
            jumps.setdefault(loop, []).append((atom, weight))
        else:
            return atom
    for loop, each in jumps.items():
        each.sort(key=lambda jump: jump[0].divisor)
        first, ((_, step),) = each[-1][0].dividend
        stride, odd = divmod(tracks[loop].digits[0][1], step)
        start, period, digits = start - stride * first, 1, []
        for atom, weight in each:
            (own, ((_, own_step),)), divisor = atom
            if odd or own_step != step or divisor % period or (own - first) % divisor:
                return each[-1][0]
            start += weight * ((own - first) // divisor)
            digits.append((divisor // period, stride))
            stride, period = stride * (divisor // period) + weight, divisor
        tracks[loop] = Track((*digits, (0, stride)), first, step)
    return OperandView(start, tuple(tracks))


def same_places(a: MemoryDesc, b: MemoryDesc) -> bool:
    """Whether each index has one offset in both."""
    if (a.shape, a.padded_shape, a.dtype.bits) != (b.shape, b.padded_shape, b.dtype.bits):
        return False
    dims = (dim for dim, extent in enumerate(a.padded_shape) if extent > 1)
    return origin(a) == origin(b) and all(factors(a, dim) == factors(b, dim) for dim in dims)
