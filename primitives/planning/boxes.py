"""Boxes: rectangular loop nests in which every operand's offset is linear.

Along one dimension, the offset of an operand in a blocked layout is not linear. Its index is a number with
several *digits*, each of which has a size and a stride, and the offset jumps wherever one digit *carries*
into the next. `cover` cuts each dimension into *segments*, in which loops of constant stride visit the
elements of every operand, and makes a box of each combination of segments.

Here 20 elements are copied from a row of bytes into blocks of 8 that lie 100 bytes apart. The two whole
blocks are one box, and the rest is another. A loop prints as its extent and its stride in each operand.

>>> blocked, flat = Track(((8, 1), (0, 100))), Track(((0, 1),))
>>> for box in cover((20,), (0, 1), [OperandView(0, (blocked,)), OperandView(0, (flat,))]):
...     print(box)
args [0, 1] at [0, 0], loops 2:[100, 8] 8:[1, 1]
args [0, 1] at [200, 16], loops 4:[1, 1]

Offsets and strides are in address units: bytes, or half bytes for a packed type.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Digits = tuple[tuple[int, int], ...]  # (size, stride), innermost first; the last has size 0, and never wraps
BROADCAST_DIGITS: Digits = ((0, 0),)
MAX_WAYS = 8  # the longest axis that counts as short, like the channels of a pixel


class Loop(NamedTuple):
    """One loop of a nest, over all the operands of a program."""

    extent: int
    strides: tuple[int, ...]  # one for each operand


class Track(NamedTuple):
    """How an operand moves along one loop: iteration i is at `digit_offset(digits, start + step * i)`."""

    digits: Digits
    start: int = 0
    step: int = 1


class OperandView(NamedTuple):
    """Where an operand's elements lie: at `offset`, plus what the track of each loop adds."""

    offset: int
    tracks: tuple[Track, ...]


class Box(NamedTuple):
    """A box is a loop nest in which every operand's offset is linear. The outputs are the first operands."""

    loops: tuple[Loop, ...]  # innermost first
    args: tuple[int, ...]  # for each operand, the argument of the stage that it lies in
    offsets: tuple[int, ...]  # for each operand, where in that argument it starts

    @property
    def size(self) -> int:
        return math.prod(loop.extent for loop in self.loops)

    @property
    def relative_offsets(self) -> tuple[tuple[int, int], ...]:
        """For each operand: the first operand in the same argument, and how far from that one it starts."""
        pairs = zip(map(self.args.index, self.args), self.offsets, strict=True)
        return tuple((first, offset - self.offsets[first]) for first, offset in pairs)

    def sliced(self, dim: int, start: int, extent: int) -> Box:
        """Return the box with loop `dim` cut down to the iterations [start, start + extent)."""
        strides = self.loops[dim].strides
        offsets = tuple(offset + start * stride for offset, stride in zip(self.offsets, strides, strict=True))
        return Box((*self.loops[:dim], Loop(extent, strides), *self.loops[dim + 1 :]), self.args, offsets)

    def __str__(self) -> str:
        loops = " ".join(f"{loop.extent}:{list(loop.strides)}" for loop in reversed(self.loops))
        return f"args {list(self.args)} at {list(self.offsets)}, loops {loops or 'none'}"


Segment = tuple[list[int], tuple[Loop, ...]]  # each operand's offset at its start, and the loops over it


def cover(shape: Sequence[int], args: tuple[int, ...], views: Sequence[OperandView]) -> Iterator[Box]:
    """Yield boxes that visit each index of `shape` once, in an order that suits the first view."""
    if 0 in shape:
        return
    segments_by_dim = []
    for dim, extent in enumerate(shape):
        segments_by_dim.append(list(linear_segments([view.tracks[dim] for view in views], extent)))
    for segments in itertools.product(*segments_by_dim):
        offsets = start_offsets(views, [starts for starts, _ in segments])
        loops = tuple(loop for _, segment_loops in segments for loop in segment_loops)
        yield simplified(Box(loops, args, offsets))


def start_offsets(views: Sequence[OperandView], offsets_by_dim: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """Return where each operand starts: at its view's offset, plus its offset along each dimension."""
    return tuple(map(sum, zip([view.offset for view in views], *offsets_by_dim, strict=True)))


def digit_offset(digits: Digits, index: int) -> int:
    """Return the offset of an index along one dimension.

    >>> digit_offset(((16, 1), (0, 400)), 19)  # 3 * 1 + 1 * 400
    403
    """
    offset = 0
    for size, stride in digits[:-1]:
        index, digit = divmod(index, size)
        offset += digit * stride
    return offset + index * digits[-1][1]


def distances(tracks: Sequence[Track], starts: Sequence[int], count: int) -> tuple[int, ...]:
    """Return how far each track moves in its first `count` iterations, from its offset in `starts`."""
    ends = [digit_offset(digits, start + step * count) for digits, start, step in tracks]
    return tuple(map(operator.sub, ends, starts))


def advanced(tracks: Sequence[Track], count: int) -> list[Track]:
    """Return the tracks without their first `count` iterations."""
    return [Track(digits, start + step * count, step) for digits, start, step in tracks]


def block_sizes(track: Track) -> Iterator[int]:
    """Yield the size of each level of blocks that a track's indices lie in, the smallest first."""
    return itertools.accumulate((size for size, _ in track.digits[:-1]), operator.mul)


def carries(track: Track, block_size: int, extent: int) -> Iterator[int]:
    """Yield each iteration before `extent` at which a track has entered another block of `block_size`.

    >>> list(carries(Track(((8, 1), (0, 100)), start=5, step=2), 8, 12))  # at the indices 9, 17 and 25
    [2, 6, 10]
    """
    i = 0
    while True:
        within_block = (track.start + track.step * i) % block_size
        room = block_size - 1 - within_block if track.step > 0 else within_block
        i += room // abs(track.step) + 1
        if i >= extent:
            return
        yield i


class _CarryPattern(NamedTuple):
    """The carries of one track out of its blocks of one size."""

    period: int  # the iterations after which they repeat
    first: int  # the iteration of the first
    track: Track
    block_size: int


def _carry_patterns(tracks: Sequence[Track], extent: int) -> list[_CarryPattern]:
    """Return the patterns of the carries that make some track's offset other than linear within `extent`."""
    patterns = []
    for track in tracks:
        for block_size in block_sizes(track):
            if track.step % block_size:  # steps of whole blocks are linear
                first = next(carries(track, block_size, extent), None)
                if first is not None:
                    period = block_size // math.gcd(block_size, track.step)
                    patterns.append(_CarryPattern(period, first, track, block_size))
    return patterns


def linear_segments(tracks: Sequence[Track], extent: int) -> Iterator[Segment]:
    """Cut one dimension into segments, in each of which every track is linear in the loops.

    With blocks of 48 in one operand and 32 in the other, the carries repeat every 96, wherever each starts.
    That gives an outer loop, and inside it the cuts at 32, 48 and 64 leave four segments. So the number of
    segments does not grow with the extent.
    """
    starts = [digit_offset(digits, start) for digits, start, _ in tracks]
    patterns = _carry_patterns(tracks, extent)
    if not patterns:
        yield starts, (Loop(extent, distances(tracks, starts, 1)),)
        return

    def segments_of(first: int, count: int) -> Iterator[Segment]:
        return linear_segments(advanced(tracks, first), count) if count else iter(())

    common_period = math.lcm(*(pattern.period for pattern in patterns))
    slowest = max(patterns, key=lambda pattern: pattern.period)
    head = slowest.first % slowest.period  # the iterations before the repeats can begin on a carry
    if extent - head < 2 * common_period:
        # That is too short for an outer loop. Cut at the rarest carries, and leave the others to recursion.
        cuts: list[int] = []
        for pattern in patterns:
            if pattern.period == slowest.period:
                cuts += carries(pattern.track, pattern.block_size, extent)
        for start, stop in itertools.pairwise([0, *sorted(cuts), extent]):
            yield from segments_of(start, stop - start)
        return
    repeats, tail = divmod(extent - head, common_period)
    second_repeat = distances(tracks, starts, head + common_period)
    first_repeat = distances(tracks, starts, head)
    outer = Loop(repeats, tuple(map(operator.sub, second_repeat, first_repeat)))
    yield from segments_of(0, head)
    for offsets, loops in segments_of(head, common_period):
        yield offsets, (*loops, outer)
    yield from segments_of(extent - tail, tail)


def simplified(box: Box) -> Box:
    """Return a box that makes the same visits with the fewest loops, in the first operand's memory order.

    Loops of extent 1 are dropped. The others are reversed where the first operand goes backwards, sorted by
    its strides, and merged.
    """
    loops, offsets = [], box.offsets
    for extent, strides in box.loops:
        if extent > 1:
            if strides[0] < 0:
                pairs = zip(offsets, strides, strict=True)
                offsets = tuple(offset + (extent - 1) * stride for offset, stride in pairs)
                strides = tuple(-stride for stride in strides)
            loops.append(Loop(extent, strides))
    loops.sort(key=lambda loop: loop.strides[0])
    return Box(merge_loops(loops), box.args, offsets)


def merge_loops(loops: Sequence[Loop]) -> tuple[Loop, ...]:
    """Merge each loop into the one inside it, if it continues that in every operand. The order is kept.

    >>> merge_loops([Loop(4, (1, 2)), Loop(3, (4, 8)), Loop(5, (12, 0))])
    (Loop(extent=12, strides=(1, 2)), Loop(extent=5, strides=(12, 0)))
    """
    merged: list[Loop] = []
    for loop in loops:
        if merged and loop.strides == tuple(stride * merged[-1].extent for stride in merged[-1].strides):
            merged[-1] = Loop(merged[-1].extent * loop.extent, merged[-1].strides)
        elif loop.extent > 1:
            merged.append(loop)
    return tuple(merged)


def contiguous_loops(loops: Sequence[Loop], operand: int, width: int) -> list[int]:
    """Return the positions of the loops along which an operand is contiguous, innermost first.

    Its elements have `width` address units, and it may go forwards or backwards along each loop.

    >>> contiguous_loops([Loop(5, (4, 12)), Loop(3, (20, 4)), Loop(2, (60, 1000))], operand=1, width=4)
    [1, 0]
    """
    by_stride = {abs(loop.strides[operand]): dim for dim, loop in enumerate(loops) if loop.extent > 1}
    dims = []
    run_length = width
    while run_length in by_stride:
        dim = by_stride[run_length]
        dims.append(dim)
        run_length *= loops[dim].extent
    return dims


def runs_on_whole_bytes(box: Box, operand: int) -> bool:
    """Return whether a packed operand is contiguous along the innermost loop, in runs of whole bytes."""
    if not box.loops:
        return False
    inner, *outer = box.loops
    outer_strides = [loop.strides[operand] for loop in outer if loop.extent > 1]
    half_bytes = box.offsets[operand], inner.extent, *outer_strides
    return inner.strides[operand] == 1 and not any(count % 2 for count in half_bytes)
