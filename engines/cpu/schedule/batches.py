"""Chooses the kernel, the batches and the tiles for the rows of a reduction, and when to split those."""

from __future__ import annotations

import operator

from ....primitives.planning.boxes import Loop
from ....primitives.planning.rows import (
    GUARDED_STRETCH,
    MAX_STEP,
    Rows,
    on_bytes,
    power_of_two_over,
    unshared,
)
from ....primitives.scalar.expression import Program
from ....primitives.scalar.phases import phases_of
from ..kernels.code import LINE
from ..kernels.folds.across import Across
from ..kernels.folds.along import Along
from ..kernels.folds.key import Folds
from ..runtime import driver
from ..target import Target
from .jobs import TileStep, TileSteps, Tiling, addressing
from .tiling import element_work

# Tuned on two cores and on sixteen, with AVX-512.
_LONGEST = 1 << 19  # elements of a row that one thread takes
_PIECE = 1 << 15
_FEW_TILES = 64  # under which long rows are split, to give every thread a share
_TILE_WORK = 512 << 10
_BATCH_ELEMENTS = 2048  # that stay in the first-level cache from one pass to the next
_STRIP, _STRIP_ELEMENTS = 512, 1 << 17  # the widest, and what stays in the second-level cache
_LIGHT = 40  # operations an element, up to which a strip takes four steps at once
_NEAR = 4096  # how far ahead a single pass prefetches, in bytes


def _strip(program: Program, rows: Rows) -> int:
    """The rows of a batch, across."""
    if len(phases_of(program).usual) == 1 and rows.length > MAX_STEP:
        return _STRIP
    return 256 if rows.length <= _STRIP_ELEMENTS // 256 else 64


def piece_length(program: Program, rows: Rows) -> int | None:
    phases = phases_of(program)
    several, stretch = len(phases.usual) > 1, GUARDED_STRETCH if phases.all_guarded else 1
    if not rows.across:
        piece = _PIECE * stretch
        few = rows.length > piece * (8 if several else 4) and rows.box.size < _FEW_TILES // (
            8 if several else 1
        )
        return piece if few or rows.length > _LONGEST else None
    columns = rows.box.loops[0].extent
    width = power_of_two_over(columns, 16, _strip(program, rows))
    piece = max(_STRIP_ELEMENTS // power_of_two_over(columns, 16, _STRIP), 256) * stretch
    if rows.length <= 2 * piece:
        return None
    if several:
        return piece if rows.length * width > _STRIP_ELEMENTS else None
    return piece if rows.length > _LONGEST or rows.box.size < _FEW_TILES * width else None


def _step(program: Program, rows: Rows, n: int, general: bool) -> int | None:
    operand = program.operands[n]
    along = operand.varies and not rows.across
    if not along and not rows.box.loops:
        return None if operand.dtype.is_packed else 1
    stride, width = (rows.along if along else rows.box.loops)[0].strides[n], operand.dtype.width
    if stride == 0 and n >= program.outputs:
        return 0
    if general or operand.dtype.is_packed:
        return 1 if not general and on_bytes(rows, n, not along) and operand.varies else None
    if stride == width:
        return 1
    return (
        operator.index(stride // width)
        if -width <= stride <= MAX_STEP * width and stride % width == 0 and stride
        else None
    )


def _key(program: Program, rows: Rows, large: bool, general: bool, target: Target) -> Folds:
    phases, operands = phases_of(program), program.operands
    steps = tuple(_step(program, rows, n, general) for n in range(len(operands)))
    slow = [n for n, operand in enumerate(operands) if operand.varies and steps[n] not in (0, 1)]
    register, whole = max(target.vector_bytes // 4, 4), rows.length == rows.last
    if rows.across:
        lanes = register = 16
        aligned = len(rows.along) == 1 or rows.along[0].extent % 4 == 0
        light = not slow and not any(phase.outputs for phase in phases.passes) and phases.usual_work <= _LIGHT
        merged, dealt = 4 if light and rows.length > 32 and aligned else 1, False
        group, narrow = power_of_two_over(rows.length, 2, 8), rows.box.loops[0].extent <= lanes
        deep = rows.length > group
        length = operator.index(rows.length) if whole and not deep else 0
    else:
        run = rows.along[0].extent
        lanes = register if slow else power_of_two_over(run // 2 + 1, register, 4 * register)
        while lanes > register and len(rows.along) > 1 and run % lanes:  # it would straddle two subtrees
            lanes //= 2
        widths = [operand.dtype.width for operand in operands if operand.varies]
        merged = lanes // register
        dealt = merged > 1 and 2 * sum(width <= 2 for width in widths) >= max(len(widths), 1)
        group, narrow = power_of_two_over(rows.length, lanes, 16 * lanes) // lanes, False
        deep = rows.length > group * lanes
        length = group * lanes * (whole and not deep and rows.length == group * lanes)
    streams = large and target.streams_quickly
    fetched = tuple(n for n in unshared(program, rows) if large and (n >= program.outputs or not streams))
    kept = tuple(phases.worth_keeping(slow).items())
    return (Across if rows.across else Along)(
        program,
        steps,
        len(rows.along),
        lanes,
        register,
        merged,
        dealt,
        group,
        deep,
        length,
        narrow,
        kept,
        fetched,
        streams,
    )


def _grain(program: Program, rows: Rows) -> int:
    """The bits that must be 0 in the address of a run that bypasses the cache, and so must fill its lines."""
    spread = [n for n in range(program.outputs) if program.operands[n].varies]
    run, *others = (*rows.box.loops[:1], *rows.along) if rows.across else (*rows.along, *rows.box.loops)
    if not spread or run.extent >= 16 * LINE:
        return 15
    if run.extent % LINE:
        return -1
    follows = others and all(others[0].strides[n] == run.strides[n] * run.extent for n in spread)
    return 15 if follows else LINE - 1


def fold_tiling(program: Program, rows: Rows, large: bool, general: bool, target: Target) -> Tiling:
    key, count = _key(program, rows, large, general, target), len(program.operands)
    first, *others = rows.box.loops or [Loop(1, (0,) * count)]
    several, length = len(phases_of(program).usual) > 1, power_of_two_over(rows.length, 1 << 4, 1 << 16)
    each_element = element_work(program) - phases_of(program).skipped_work
    fitting = max(_TILE_WORK // (length * each_element), 1)
    if rows.across:
        batch = key.lanes if key.narrow else power_of_two_over(first.extent, 64, _strip(program, rows))
    else:
        batch = min(max(_BATCH_ELEMENTS // length, 1) if several else fitting, key.register)
    tile = max(fitting // batch, 1) * batch

    words = [first.extent, tile, batch, rows.length, rows.last, rows.pieces.extent, rows.elements, rows.span]
    words += _grain(program, rows) if large else -1, *(loop.extent for loop in rows.along)
    for n, operand in enumerate(program.operands):
        if n < program.outputs:
            ahead = 0
        elif several or (len(rows.along) > 1 and not rows.across):
            ahead = first.strides[n] * max(batch, _BATCH_ELEMENTS // length)
        elif rows.across and rows.length > MAX_STEP:
            ahead = rows.along[0].strides[n] * max(_NEAR // (batch * operand.dtype.width), key.merged)
        else:
            ahead = _NEAR
        words += first.strides[n], ahead, *(loop.strides[n] for loop in rows.along)

    tiles = Loop(-(-first.extent // tile), (*(stride * tile for stride in first.strides), tile, 0))
    pieces = Loop(rows.pieces.extent, (*rows.pieces.strides, 0, 1))
    rest = [Loop(extent, (*strides, 0, 0)) for extent, strides in others]
    outer = [pieces, tiles, *rest] if first.extent > tile and not rows.across else [tiles, pieces, *rest]
    work = rows.length * first.extent // tiles.extent * each_element + LINE
    steps = TileSteps([TileStep(key, list(words))], [sum(key.areas(batch, rows.length).values()) + LINE])
    return Tiling(
        (0,) * count, [*map(addressing, program.operands), *[driver.COUNTER] * 2], outer, work, steps
    )
