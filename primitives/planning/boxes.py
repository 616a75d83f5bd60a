"""Boxes: rectangular loop nests in which every operand's offset is linear."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Digits = tuple[tuple[int, int], ...]  # (size, stride), innermost first; the last size is 0
FLAT: Digits = ((0, 0),)
MAX_WAYS = 8  # the longest axis that counts as short


class Loop(NamedTuple):
    extent: int
    strides: tuple[int, ...]  # one an operand, in address units


class Track(NamedTuple):
    """Index i of a loop is at `position(digits, start + step * i)`."""

    digits: Digits
    start: int = 0
    step: int = 1


class OperandView(NamedTuple):
    """Where an operand lies: an offset, plus a track for each dimension of the index space."""

    offset: int
    tracks: tuple[Track, ...]


class Box(NamedTuple):
    """Loops, innermost first, and for each operand the argument that it lies in and its offset there."""

    loops: tuple[Loop, ...]
    args: tuple[int, ...]
    offsets: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(loop.extent for loop in self.loops)

    @property
    def sharing(self) -> tuple[tuple[int, int], ...]:
        """For each operand, the first that lies in the same argument, and how far from that one it starts."""
        pairs = zip(map(self.args.index, self.args), self.offsets, strict=True)
        return tuple((first, offset - self.offsets[first]) for first, offset in pairs)

    def part(self, dim: int, start: int, extent: int) -> Box:
        """The box with one loop cut down to [start, start + extent)."""
        strides = self.loops[dim].strides
        offsets = tuple(offset + start * stride for offset, stride in zip(self.offsets, strides, strict=True))
        return Box((*self.loops[:dim], Loop(extent, strides), *self.loops[dim + 1 :]), self.args, offsets)

    def __str__(self) -> str:
        loops = " ".join(f"{loop.extent}:{list(loop.strides)}" for loop in reversed(self.loops))
        return f"args {list(self.args)} at {list(self.offsets)}, loops {loops or 'none'}"


def position(digits: Digits, index: int) -> int:
    offset = 0
    for size, stride in digits[:-1]:
        index, digit = divmod(index, size)
        offset += digit * stride
    return offset + index * digits[-1][1]


def cover(shape: Sequence[int], args: tuple[int, ...], views: Sequence[OperandView]) -> Iterator[Box]:
    """Boxes that visit each index of `shape` once, in an order that suits the first view."""
    if 0 in shape:
        return
    choices = [list(linear_parts([view.tracks[dim] for view in views], n)) for dim, n in enumerate(shape)]
    for parts in itertools.product(*choices):
        offsets = map(sum, zip((view.offset for view in views), *(start for start, _ in parts), strict=True))
        yield simplified(Box(tuple(loop for _, loops in parts for loop in loops), args, tuple(offsets)))


def periods(track: Track) -> Iterator[int]:
    """The size of each block that a track's indices lie in, the smallest first."""
    return itertools.accumulate((size for size, _ in track.digits[:-1]), operator.mul)


def carries(track: Track, period: int, extent: int) -> Iterator[int]:
    """Each i at which the track has come into another block of `period` indices."""
    i = 0
    while True:
        place = (track.start + track.step * i) % period
        i += (period - 1 - place if track.step > 0 else place) // abs(track.step) + 1
        if i >= extent:
            return
        yield i


def linear_parts(tracks: Sequence[Track], extent: int) -> Iterator[tuple[list[int], tuple[Loop, ...]]]:
    """Split one dimension into (offsets, loops) in which no operand's digits carry.

    With blocks of 48 in one operand and 32 in the other, the pattern repeats every 96, wherever each starts.
    That is an outer loop, and inside it the cuts at 32, 48 and 64 leave four parts.
    """
    here = [position(digits, start) for digits, start, _ in tracks]

    def strides(count: int) -> tuple[int, ...]:
        ends = (position(digits, start + step * count) for digits, start, step in tracks)
        return tuple(map(operator.sub, ends, here))

    def parts(skip: int, count: int) -> Iterator[tuple[list[int], tuple[Loop, ...]]]:
        moved = [Track(digits, start + step * skip, step) for digits, start, step in tracks]
        return linear_parts(moved, count) if count else iter(())

    # Each block size that a track carries out of: after how many steps that repeats, and the first time.
    crossed = [
        (period // math.gcd(period, track.step), head, track, period)
        for track in tracks
        for period in periods(track)
        if track.step % period
        for head in itertools.islice(carries(track, period, extent), 1)
    ]
    if not crossed:
        yield here, (Loop(extent, strides(1)),)
        return
    repeat, (slowest, head, *_) = math.lcm(*(each[0] for each in crossed)), max(crossed, key=lambda c: c[0])
    head %= slowest
    if extent - head < 2 * repeat:
        cuts = sorted(
            i for n, _, track, size in crossed if n == slowest for i in carries(track, size, extent)
        )
        for start, stop in itertools.pairwise([0, *cuts, extent]):
            yield from parts(start, stop - start)
        return
    count, rest = divmod(extent - head, repeat)
    outer = Loop(count, tuple(map(operator.sub, strides(head + repeat), strides(head))))
    yield from parts(0, head)
    yield from ((offsets, (*loops, outer)) for offsets, loops in parts(head, repeat))
    yield from parts(extent - rest, rest)


def simplified(box: Box) -> Box:
    """The same visits with the fewest loops: drop, turn and sort for the first operand, and merge."""
    loops, offsets = [], box.offsets
    for extent, strides in box.loops:
        if extent > 1 and strides[0] < 0:
            offsets = tuple(at + (extent - 1) * stride for at, stride in zip(offsets, strides, strict=True))
            strides = tuple(-stride for stride in strides)
        if extent > 1:
            loops.append(Loop(extent, strides))
    return Box(merged(sorted(loops, key=lambda loop: loop.strides[0])), box.args, offsets)


def merged(loops: Sequence[Loop]) -> tuple[Loop, ...]:
    """The same visits in the same order, with each loop that continues the one before made part of it."""
    found: list[Loop] = []
    for loop in loops:
        if found and loop.strides == tuple(stride * found[-1].extent for stride in found[-1].strides):
            found[-1] = Loop(found[-1].extent * loop.extent, found[-1].strides)
        elif loop.extent > 1:
            found.append(loop)
    return tuple(found)


def chain(loops: Sequence[Loop], operand: int, width: int) -> list[int]:
    """The loops along which an operand is contiguous, forwards or backwards, innermost first."""
    by_stride = {abs(loop.strides[operand]): dim for dim, loop in enumerate(loops) if loop.extent > 1}
    dims = []
    while width in by_stride:
        dims.append(by_stride[width])
        width *= loops[dims[-1]].extent
    return dims


def whole_bytes(box: Box, operand: int) -> bool:
    """Whether each run of a packed operand along the innermost loop starts and ends on a byte."""
    if not box.loops:
        return False
    inner, *outer = box.loops
    halves = (
        box.offsets[operand],
        inner.extent,
        *(loop.strides[operand] for loop in outer if loop.extent > 1),
    )
    return inner.strides[operand] == 1 and not any(count % 2 for count in halves)
