"""The buffers of a tile's staged operands, and the movers that fill and empty them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ....primitives.planning.boxes import MAX_WAYS, Loop
from ..kernels.code import LINE
from ..kernels.lookahead import CacheLines
from .jobs import TileStep
from .mover_choice import choose_mover
from .tiling import Tile

_MOVER_SHARE = 0.4  # of its operand's lines that a mover prefetches itself


def dense(loops: Sequence[Loop], width: int) -> list[int]:
    """A buffer's strides."""
    return [width * math.prod(loop.extent for loop in loops[:dim]) for dim in range(len(loops))]


class Staging:
    """Without a step that `computes`, the output is taken from the input's buffer."""

    def __init__(self, tile: Tile, staged: Sequence[int], lanes: int, computes: bool) -> None:
        program, loops = tile.program, tile.box.loops
        self.before, self.after, self.buffers = list[TileStep](), list[TileStep](), list[int]()
        # Each operand's slot, its start there, and its width.
        self.homes: dict[int, tuple[int, int, int]] = {}
        bundles = list(_bundles(tile, staged))
        self.fetches = _fetches(tile, [first for first, *_ in bundles], computes)
        for bundle in bundles:
            n = bundle[0]
            width = 8 if tile.is_placed(n) else program.operands[n].dtype.width
            plane = -(-max(tile.box.size, lanes) * width // LINE) * LINE
            if computes or not self.buffers:
                self.buffers.append(len(bundle) * plane)
            slot = len(program.operands) + len(self.buffers) - 1
            self.homes |= {each: (slot, place * plane, width) for place, each in enumerate(bundle)}
            steps = zip(loops, dense(loops, width), strict=True)
            pairs = [
                Loop(len(bundle), (plane, width)),
                *(Loop(loop.extent, (step, loop.strides[n])) for loop, step in steps),
            ]
            if n < program.outputs:
                back = [Loop(extent, strides[::-1]) for extent, strides in pairs]
                self.after.append(choose_mover(tile, back, slot, n, self.fetches[n]))
                continue
            movers = [choose_mover(tile, pairs, n, slot, self.fetches[n])]
            if (program.has("fetch") or program.has("call")) and tile.box.size < lanes:
                # What spare lanes happened to hold could be a bad address, or keep a loop from ending.
                movers.insert(0, choose_mover(tile, [pairs[0], Loop(lanes, (width, 0))], n, slot, {}))
            self.before += [mover._replace(once=tile.is_invariant(n)) for mover in movers]


def _bundles(tile: Tile, staged: Sequence[int]) -> Iterator[Sequence[int]]:
    """Operands that fill whole pixels, in their order in memory, and so share a mover. Others go alone."""
    pending, operands = list(staged), tile.program.operands
    while pending:
        n = pending[0]
        bundle = range(n, n + operands[n].ways) if n < tile.program.outputs else _channels(tile, n, pending)
        pending = [each for each in pending if each not in bundle]
        yield bundle


def _channels(tile: Tile, n: int, others: Sequence[int]) -> Sequence[int]:
    box, operand = tile.box, tile.program.operands[n]
    loops, width = (*box.loops, *tile.outer), operand.dtype.width
    if not box.loops or tile.is_placed(n) or operand.dtype.is_packed or not tile.shuffles:
        return [n]
    alike = [m for m in others if box.args[m] == box.args[n] and tile.program.operands[m] == operand]
    if not 1 < len(alike) < MAX_WAYS or box.loops[0].strides[n] != len(alike) * width:
        return [n]
    alike.sort(key=box.offsets.__getitem__)
    fills = all(box.offsets[m] == box.offsets[alike[0]] + place * width for place, m in enumerate(alike))
    return (
        alike if fills and all(loop.strides[m] == loop.strides[n] for loop in loops for m in alike) else [n]
    )


def _fetches(tile: Tile, moved: Sequence[int], computes: bool) -> dict[int | None, CacheLines]:
    """Whose lines each operand's mover prefetches, and which. Under None, the compute step's.

    The movers of operands that have the same lines, such as some of an image's channels, share them out.
    """
    box, groups = tile.box, dict[int, list[int]]()
    for n in moved:
        alike = (m for m in groups if tile.large and box.args[m] == box.args[n])
        near = (m for m in alike if abs(box.offsets[m] - box.offsets[n]) < LINE)
        groups.setdefault(next(near, n), []).append(n)
    found: dict[int | None, CacheLines] = {None: {}}
    every = {first: tile.lines(first) for first in groups}
    for first, lines in sorted(every.items(), key=lambda pair: -len(pair[1])):
        if computes and lines and not found[None]:
            cut = int(len(lines) * _MOVER_SHARE)
            lines, found[None] = lines[:cut], {first: lines[cut:]}
        count = len(groups[first])
        for place, n in enumerate(groups[first]):
            found[n] = {first: lines[len(lines) * place // count : len(lines) * (place + 1) // count]}
    return found
