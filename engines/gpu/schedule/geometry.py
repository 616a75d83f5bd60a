"""Chooses the kernel and the launch geometry for each box. It needs no device."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ....primitives.planning.boxes import MAX_WAYS, Box, Loop, chain
from ....primitives.planning.plan import Stage
from ....primitives.scalar.expression import Program, Role
from ...codegen.patterns import Pattern, box_pattern
from ..kernels.code import THREADS, VECTOR_BYTES, Access
from ..kernels.elementwise import KernelKey, Lines
from .placed import LARGE, AlignedBox, ChosenKernel, bucket, leader, unrolling
from .tile_geometry import tiled
from .window_geometry import windowed

MAX_BOX = 1 << 30  # elements; indices are then 32-bit, with room for a last partial block
_FEW_BOXES = 8  # that may each have launches of their own


class Work(NamedTuple):
    box: Box
    blocks: int
    words: list[int]
    threads: int = THREADS


def _lines(placed: AlignedBox, most_lanes: int = 16, least_rank: int = 1) -> ChosenKernel:
    program, box, *_ = placed
    operands = range(len(program.operands))
    along, *others = box.loops or [Loop(1, tuple(map(placed.width, operands)))]
    moving = [n for n in operands if along.strides[n]]
    for lanes in placed.lane_choices(moving, along.extent):
        access: Any = tuple(placed.access(n, lanes, [along], others) for n in operands)
        if lanes <= most_lanes and None not in access:
            break
    rank = bucket(max(1 + len(others), least_rank))
    kernel = Lines(program, access, lanes, 1, unrolling(program, access, lanes), rank, placed.wide)
    return ChosenKernel(kernel, *kernel.geometry(along, Loop(1, (0,) * len(operands)), others))


def pieces(box: Box) -> Iterator[Box]:
    """The box, cut where it is too large for 32-bit indices."""
    if box.size > MAX_BOX:
        dim = max(range(len(box.loops)), key=lambda dim: box.loops[dim].extent)
        extent = box.loops[dim].extent
        cut = 1 << (extent - 1).bit_length() - 1
        yield from pieces(box.part(dim, 0, cut))
        yield from pieces(box.part(dim, cut, extent - cut))
    else:
        yield box


def _is_whole(placed: AlignedBox, kernel: Lines) -> bool:
    """Whether a plain kernel has its longest vectors, and leaves nothing for a window to gather."""
    strides = placed.box.loops[0].strides
    moving = [n for n, stride in enumerate(strides) if stride]
    close = (n for n in moving if abs(strides[n]) <= MAX_WAYS * placed.width(n))
    gaps = any(
        kernel.access[n] is Access.STRIDED and placed.program.operands[n].role is Role.ELEMENT for n in close
    )
    return not gaps and kernel.lanes == placed.lane_choices(moving, 0)[0]


def _by_pixels(placed: AlignedBox) -> ChosenKernel | None:
    """For a short innermost loop. An input that is contiguous along that and then another is a transpose."""
    loops, program = placed.box.loops, placed.program
    for n in range(program.outputs, len(program.operands)):
        own = chain(loops, n, placed.width(n))
        if own[1:] and own[0] == 0 and own[1] != 1 and (found := tiled(placed, n, 1)):
            return found
    return windowed(placed, 1, 0)


def _choose(placed: AlignedBox, general: bool, alone: bool) -> ChosenKernel:
    """A box that is not `alone` shares its launch with many."""
    if general:
        return _lines(placed, 1)
    pattern, loops, found = box_pattern(placed.program, placed.box), placed.box.loops, None
    if pattern in (Pattern.INTERLEAVED, Pattern.TRANSPOSED):
        n, second, *_ = leader(placed, pattern)
        if pattern is Pattern.INTERLEAVED:
            found = windowed(placed, *sorted((0, second), key=lambda dim: -loops[dim].extent))
        if found := found or tiled(placed, n):
            return found
    plain = _lines(placed)
    assert isinstance(plain.kernel, Lines)
    if not alone or placed.box.size < LARGE or _is_whole(placed, plain.kernel):
        return plain
    return (_by_pixels(placed) if loops[1:] and loops[0].extent <= MAX_WAYS else windowed(placed, 0)) or plain


def position_scales(program: Program) -> list[int]:
    """Each operand's address units in a byte. A counter is only its offset."""
    return [
        0 if operand.role is Role.COUNTER else 2 if operand.dtype.is_packed else 1
        for operand in program.operands
    ]


def starts_of(box: Box, residues: Sequence[int], scales: Sequence[int]) -> tuple[int, ...]:
    places = zip(box.args, box.offsets, scales, strict=True)
    return tuple(
        scale and (residues[arg] * scale + offset) % (VECTOR_BYTES * scale) for arg, offset, scale in places
    )


def launches(
    stage: Stage, residues: Sequence[int], general: bool = False, grains: Sequence[int] | None = None
) -> dict[KernelKey, list[Work]]:
    """The boxes that each kernel runs. `residues` are the arguments' addresses modulo 16."""
    grains = grains or [VECTOR_BYTES] * len(residues)
    groups: dict[KernelKey, list[Work]] = {}
    for program, boxes in stage.map_tasks:
        several = len({box.args for box in boxes}) > 1
        parts, scales = [part for box in boxes for part in pieces(box)], position_scales(program)

        def place(box: Box, program: Program = program, scales: Sequence[int] = scales) -> AlignedBox:
            return AlignedBox(
                program, box, starts_of(box, residues, scales), tuple(grains[arg] for arg in box.args)
            )

        every = list(map(place, parts))
        keys = [(each.box.loops, each.starts, each.grains, each.box.sharing) for each in every]
        distinct, alone = dict(zip(keys, every, strict=True)), not several or len(parts) <= _FEW_BOXES
        chosen = {key: _choose(placed, general, alone) for key, placed in distinct.items()}
        lines = {key: k for key, (k, *_) in chosen.items() if isinstance(k, Lines) and not k.windows}
        if several and len(set(lines.values())) > 1:  # one launch for all, with what they have in common
            lanes, rank = min(k.lanes for k in lines.values()), max(k.rank for k in lines.values())
            chosen.update({key: _lines(distinct[key], lanes, rank) for key in lines})
        for key, box in zip(keys, parts, strict=True):
            kernel, blocks, words, rest = chosen[key]
            groups.setdefault(kernel, []).append(Work(box, blocks, words))
            if rest is not None:
                moved = map(operator.sub, rest.offsets, distinct[key].box.offsets)
                rest = Box(rest.loops, box.args, tuple(map(operator.add, box.offsets, moved)))
                kernel, blocks, words, _ = _lines(place(rest), 1)
                groups.setdefault(kernel, []).append(Work(rest, blocks, words))
    return groups
