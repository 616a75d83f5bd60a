"""Prices the shapes that the tiles of a large box could have.

Every shape moves the same elements, so the model counts only what differs: where runs of memory start, which
lines go through the cache, and what a tile crowds out of it. `benchmarks/fit_tiles.py` fits the prices.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ....primitives.planning.boxes import Box
from ....primitives.scalar.program import Program, Role
from ..kernels.code import CACHE_LINE
from ..target import CACHES
from .tile import CACHE_WAY_BYTES, PAGE_BYTES, is_worth_streaming

_BLOCK = 16  # the elements along each side of a mover's block
_SECOND_LEVEL_WAYS = 16
_FEW_LINES = 8  # that a tile may have in one set of a cache


class TileTerms(NamedTuple):
    """What a tiling of a box does that takes time. Each is a count over the whole box."""

    read_runs: float
    skipped_bytes: float  # between read runs within a page, which the processor's prefetcher fetches in vain
    written_runs: float
    shared_lines: float  # the runs of the output whose ends share their lines with other runs
    cached_writes: float  # the bytes of an output whose runs are too short for streaming stores
    repeats: float  # the elements that the last, overlapping block of each run moves again
    edge_bytes: float  # buffered in edges, whose tiles are thin and far apart
    overflow: float  # the bytes buffered by a tile that takes half the second-level cache with the next one
    aliased_bytes: float  # of operands whose runs crowd a few sets of the second-level cache
    aliased_buffers: float  # the bytes of buffers whose lines crowd a few sets of the first


# In picoseconds, on two cores of a Zen 5. Only their ratios matter.
PRICES = TileTerms(
    read_runs=1150,
    skipped_bytes=5,
    written_runs=700,
    shared_lines=1800,
    cached_writes=8,
    repeats=17,
    edge_bytes=7,
    overflow=6,
    aliased_bytes=3,
    aliased_buffers=4,
)


class _Runs(NamedTuple):
    """The runs of one operand: the stretches of its memory that lie in one tile, and skip no line."""

    nbytes: int  # of a run in a whole tile
    elements: int  # likewise
    in_tile: int  # the runs of a whole tile
    in_box: int
    distances: list[int]  # the strides that lead from one run to another
    pitch: int  # the least distance between two runs of one tile, or 0


def _innermost_first(box: Box, operand: int) -> list[int]:
    """Return the loops along which an operand moves, in the order of its strides."""
    dims = [dim for dim, loop in enumerate(box.loops) if loop.strides[operand]]
    return sorted(dims, key=lambda dim: abs(box.loops[dim].strides[operand]))


def _runs_of(box: Box, shape: Sequence[int], operand: int, width: int) -> _Runs:
    nbytes, elements, in_tile, in_box, pitch = width, 1, 1, 1, 0
    distances: list[int] = []
    for dim in _innermost_first(box, operand):
        extent, size, stride = box.loops[dim].extent, shape[dim], abs(box.loops[dim].strides[operand])
        if not distances and stride < nbytes + CACHE_LINE:
            nbytes, elements, in_box = nbytes + (size - 1) * stride, elements * size, -(-extent // size)
            if size < extent:
                distances.append(size * stride)
        else:
            in_tile, in_box = in_tile * size, in_box * extent
            distances.append(stride)
            pitch = pitch or (stride if size > 1 else 0)
    return _Runs(nbytes, elements, in_tile, in_box, distances, pitch)


def bytes_in_gaps(program: Program, box: Box) -> int:
    """Return the bytes between a box's elements that share their cache lines, for the operand with most."""
    gaps = [0]
    for n, operand in enumerate(program.operands):
        if operand.role is Role.ELEMENT and operand.in_memory and not operand.dtype.is_packed:
            runs = _runs_of(box, [loop.extent for loop in box.loops], n, operand.dtype.width)
            gaps.append(runs.in_box * (runs.nbytes - runs.elements * operand.dtype.width))
    return max(gaps)


def _is_crowded(lines: int, pitch: int, way_bytes: int) -> bool:
    """Return whether so many lines, `pitch` apart, are too many for the sets of a cache that they fall in.

    >>> _is_crowded(128, 512, 4096), _is_crowded(128, 576, 4096)
    (True, False)
    """
    return lines * min(pitch & -pitch, way_bytes) > _FEW_LINES * way_bytes


def _skipped_bytes(runs: _Runs) -> int:
    """Return the bytes that are fetched in vain after each run: up to as many again, if the next is near."""
    return min(runs.pitch - runs.nbytes, runs.nbytes) if runs.nbytes < runs.pitch <= PAGE_BYTES else 0


def tile_terms(box: Box, shape: Sequence[int], widths: Mapping[int, int], buffered_width: int) -> TileTerms:
    """Count what tiles of a shape do. `widths` has the bytes of an element of each operand that counts."""
    runs = {n: _runs_of(box, shape, n, width) for n, width in widths.items()}
    written, read = runs[0], {n: each for n, each in runs.items() if n}
    streams = is_worth_streaming(written.nbytes, written.distances)
    cached = read if streams else runs
    prefetched_bytes = sum(each.in_tile * (each.nbytes + CACHE_LINE) for each in cached.values())
    overflows = 2 * prefetched_bytes + math.prod(shape) * buffered_width > CACHES.second // 2
    in_whole_tiles = math.prod(
        loop.extent // size * size for loop, size in zip(box.loops, shape, strict=True)
    )
    way_bytes = CACHES.second // _SECOND_LEVEL_WAYS
    aliased = [n for n, each in cached.items() if _is_crowded(each.in_tile, each.pitch, way_bytes)]
    buffer_pitches = {n: math.prod(shape[: _innermost_first(box, n)[0]]) * widths[n] for n in read}
    aliased_buffers = [n for n in read if _is_crowded(read[n].elements, buffer_pitches[n], CACHE_WAY_BYTES)]
    lengths = [each.elements for each in runs.values() if each.elements > _BLOCK]
    return TileTerms(
        read_runs=sum(each.in_box for each in read.values()),
        skipped_bytes=sum(each.in_box * _skipped_bytes(each) for each in read.values()),
        written_runs=written.in_box,
        shared_lines=written.in_box if any(each % CACHE_LINE for each in written.distances) else 0,
        cached_writes=0 if streams else box.size * widths[0],
        repeats=sum(box.size * (-length % _BLOCK) / length for length in lengths),
        edge_bytes=(box.size - in_whole_tiles) * buffered_width,
        overflow=box.size * buffered_width if overflows else 0,
        aliased_bytes=sum(box.size * widths[n] for n in aliased),
        aliased_buffers=sum(box.size * widths[n] for n in aliased_buffers),
    )


def tile_cost(box: Box, shape: Sequence[int], widths: Mapping[int, int], buffered_width: int) -> float:
    """Return the price of `tile_terms`."""
    terms = tile_terms(box, shape, widths, buffered_width)
    return sum(count * price for count, price in zip(terms, PRICES, strict=True))
