"""The buffers of a tile, and the movers that fill and empty them.

A buffer holds the tile's elements of an operand densely, in the order of the tile's loops. Operands that are
the channels of one pixel form a "bundle". A bundle has one mover, and one buffer with a plane for each.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....primitives.planning.boxes import MAX_WAYS, Loop
from ..kernels.code import CACHE_LINE, WORD
from ..kernels.lookahead import CacheLines
from .jobs import TileStep
from .mover_choice import choose_mover
from .tile import Tile, is_close_in_rows

# The share of its operand's lines that a mover prefetches, where the compute step takes the rest. It follows
# their shares of the time, of which a shuffle has most if the compute step only copies.
_MOVER_SHARE, _SHUFFLE_SHARE = 0.4, 0.7


class BufferPlane(NamedTuple):
    """Where one operand lies in a buffer."""

    slot: int
    offset: int
    width: int  # the bytes of an element there


def dense_strides(loops: Sequence[Loop], width: int) -> list[int]:
    """Return a buffer's stride along each loop.

    >>> dense_strides([Loop(3, ()), Loop(5, ()), Loop(2, ())], width=4)
    [4, 12, 60]
    """
    return [width * math.prod(loop.extent for loop in loops[:dim]) for dim in range(len(loops))]


class TileBuffers:
    """The buffers for some operands of a tile, with their movers.

    A tile that only moves bits may have no compute step. Its output is then taken from its input's buffer.
    """

    def __init__(self, tile: Tile, buffered: Sequence[int], lanes: int, has_compute_step: bool) -> None:
        self._tile, self._lanes = tile, lanes
        self.sizes: list[int] = []  # in bytes
        self.planes: dict[int, BufferPlane] = {}  # by operand
        self.fill_steps: list[TileStep] = []
        self.drain_steps: list[TileStep] = []
        bundles = list(_bundles(tile, buffered))
        leaders = [bundle[0] for bundle in bundles]
        mover_lines, self.compute_step_lines = _share_prefetches(tile, leaders, has_compute_step)
        for bundle, leader in zip(bundles, leaders, strict=True):
            width = WORD if tile.is_address_only(leader) else tile.program.operands[leader].dtype.width
            plane_bytes = -(-max(tile.box.size, lanes) * width // CACHE_LINE) * CACHE_LINE
            if has_compute_step or not self.sizes:
                self.sizes.append(len(bundle) * plane_bytes)
            slot = len(tile.program.operands) + len(self.sizes) - 1
            for channel, n in enumerate(bundle):
                self.planes[n] = BufferPlane(slot, channel * plane_bytes, width)
            self._add_movers(leader, Loop(len(bundle), (plane_bytes, width)), mover_lines[leader])

    def _add_movers(self, leader: int, channels: Loop, prefetched: CacheLines) -> None:
        """Add the steps that copy the bundle that starts with an operand. Strides are (buffer, tensor)."""
        tile, program = self._tile, self._tile.program
        slot, _, width = self.planes[leader]
        loops = [channels]
        for loop, buffer_stride in zip(tile.box.loops, dense_strides(tile.box.loops, width), strict=True):
            loops.append(Loop(loop.extent, (buffer_stride, loop.strides[leader])))
        if leader < program.outputs:
            outwards = [Loop(extent, strides[::-1]) for extent, strides in loops]
            self.drain_steps.append(choose_mover(tile, outwards, slot, leader, prefetched))
            return
        movers = [choose_mover(tile, loops, leader, slot, prefetched)]
        if (program.has("fetch") or program.has("call")) and tile.box.size < self._lanes:
            # What spare lanes happened to hold could be a bad address, or keep a loop from ending.
            # So the whole vector is first filled with the first element.
            movers.insert(0, choose_mover(tile, [channels, Loop(self._lanes, (width, 0))], leader, slot, {}))
        self.fill_steps += [mover._replace(source=leader) for mover in movers]


def _bundles(tile: Tile, buffered: Sequence[int]) -> Iterator[Sequence[int]]:
    """Yield the buffered operands in bundles, each in its order in memory. Most bundles have one operand."""
    pending = list(buffered)
    while pending:
        n = pending[0]
        bundle: Sequence[int]
        if n < tile.program.outputs:
            bundle = range(n, n + tile.program.operands[n].ways)
        else:
            bundle = _input_channels(tile, n, pending)
        pending = [other for other in pending if other not in bundle]
        yield bundle


def _input_channels(tile: Tile, n: int, candidates: Sequence[int]) -> Sequence[int]:
    """Return the inputs that fill whole pixels together with input `n`, or else just `n`."""
    box, operand = tile.box, tile.program.operands[n]
    if not box.loops or tile.is_address_only(n) or operand.dtype.is_packed or not tile.shuffles:
        return [n]
    width = operand.dtype.width
    channels = [m for m in candidates if box.args[m] == box.args[n] and tile.program.operands[m] == operand]
    if not 1 < len(channels) < MAX_WAYS or box.loops[0].strides[n] != len(channels) * width:
        return [n]
    channels.sort(key=box.offsets.__getitem__)
    first_offset = box.offsets[channels[0]]
    if not all(box.offsets[m] == first_offset + channel * width for channel, m in enumerate(channels)):
        return [n]
    if not all(loop.strides[m] == loop.strides[n] for loop in (*box.loops, *tile.outer) for m in channels):
        return [n]
    return channels


def _share_prefetches(
    tile: Tile, moved: Sequence[int], has_compute_step: bool
) -> tuple[dict[int, CacheLines], CacheLines]:
    """Return the lines that the mover of each operand prefetches, and those that the compute step does.

    The movers of operands that have the same lines, such as some of an image's channels, share them out.
    The compute step helps with the operand that has the most.
    """
    box = tile.box
    sharers: dict[int, list[int]] = {}  # the operands that have the same lines, by the first of them
    for n in moved:
        same_argument = (m for m in sharers if tile.large and box.args[m] == box.args[n])
        same_lines = (m for m in same_argument if abs(box.offsets[m] - box.offsets[n]) < CACHE_LINE)
        sharers.setdefault(next(same_lines, n), []).append(n)
    all_lines = {first: tile.lines_to_prefetch(first) for first in sharers}
    mover_lines: dict[int, CacheLines] = {}
    compute_step_lines: CacheLines = {}
    for first in sorted(sharers, key=lambda first: -len(all_lines[first])):
        lines = all_lines[first]
        if has_compute_step and lines and not compute_step_lines:
            is_shuffle = tile.program.is_move and is_close_in_rows(box, first)
            cut = int(len(lines) * (_SHUFFLE_SHARE if is_shuffle else _MOVER_SHARE))
            compute_step_lines = {first: lines[cut:]}
            lines = lines[:cut]
        count = len(sharers[first])
        for share, n in enumerate(sharers[first]):
            mover_lines[n] = {first: lines[len(lines) * share // count : len(lines) * (share + 1) // count]}
    return mover_lines, compute_step_lines
