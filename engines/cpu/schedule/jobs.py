"""Packs boxes and their tilings into jobs, in the layout that `runtime/job_format.py` describes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ....memory.symbolic import is_symbolic
from ....primitives.planning.boxes import Box, Loop
from ....primitives.scalar.program import Operand, Role
from .. import compiler
from ..kernels.code import WORD
from ..runtime import job_format
from .tables import JobWords, count_words, pack_words


class TileStep(NamedTuple):
    """A native function that is run on each tile, and the words that it is given."""

    kernel: compiler.Routine
    parameters: JobWords
    source: int = 0  # if not 0, the input that it fills a buffer from; it runs only when that has moved


class TileSteps(NamedTuple):
    """All the steps of a tile in order, and the buffers through which they pass data."""

    steps: list[TileStep]
    buffer_sizes: list[int]  # in bytes; the buffers' slots follow those of the operands


class Tiling(NamedTuple):
    """A grid of equal tiles that covers a box or a piece of one, and what to run on each tile."""

    offsets: tuple[int, ...]  # of each operand's first tile, from the start of the box
    addressing: Sequence[int]  # of each operand, and then of any counters that the steps take
    outer: Sequence[Loop]  # the loops over tiles
    tile_work: int  # see `element_work`
    pipeline: TileSteps
    is_serial: bool = False  # whether two tiles may write the halves of one byte, and so must not run at once


def addressing_of(operand: Operand) -> int:
    """Return the code that tells the driver what to put in an operand's slot."""
    if operand.is_scalar:
        return job_format.BY_VALUE
    if operand.role is Role.COUNTER:
        return job_format.COUNTER
    return job_format.HALF_BYTES if operand.dtype.is_packed else job_format.BYTES


def _step_address(kernel: compiler.Routine) -> int:
    """Return the address of a step's function."""
    return compiler.load_or_postpone(kernel, "step")


def pack_jobs(tiled_boxes: Sequence[tuple[Box, Tiling]]) -> tuple[bytes, ...]:
    """Return a job for the tiles that may run at once, and one for those that may not, unless it is empty."""
    jobs = []
    for is_serial in (False, True):
        selected = [(box, tiling) for box, tiling in tiled_boxes if tiling.is_serial == is_serial]
        if selected:
            jobs.append(_pack_job(selected, is_serial))
    return tuple(jobs)


def _pack_job(tiled_boxes: Sequence[tuple[Box, Tiling]], is_serial: bool) -> bytes:
    """Return one job: its header, the boxes, the tilings, and last the parameters of the steps."""
    tilings = list({id(tiling): tiling for _, tiling in tiled_boxes}.values())
    tiling_heads = [_words_before_steps(tiling) for tiling in tilings]
    steps = [step for tiling in tilings for step in tiling.pipeline.steps]
    # Parameters whose length varies come last, so that a replay has few positions to compute.
    steps.sort(key=lambda step: is_symbolic(count_words(step.parameters)))

    box_sizes = [1 + 2 * len(tiling.addressing) for _, tiling in tiled_boxes]
    box_positions, end = _lay_out(box_sizes, job_format.JOB_HEADER_WORDS + len(tiled_boxes))
    tiling_sizes = [
        len(head) + job_format.STEP_WORDS * len(tiling.pipeline.steps)
        for tiling, head in zip(tilings, tiling_heads, strict=True)
    ]
    tiling_positions, end = _lay_out(tiling_sizes, end)
    step_positions, _ = _lay_out([count_words(step.parameters) for step in steps], end)
    position_by_id = dict(zip(map(id, [*tilings, *steps]), tiling_positions + step_positions, strict=True))

    words: JobWords = [len(tiled_boxes), int(is_serial), *box_positions]
    for box, tiling in tiled_boxes:
        words.append(position_by_id[id(tiling)])
        for arg, box_offset, tiling_offset in zip(box.args, box.offsets, tiling.offsets, strict=True):
            words += arg, box_offset + tiling_offset
        words += [0, 0] * (len(tiling.addressing) - len(box.args))  # The steps' counters start at 0.
    for tiling, head in zip(tilings, tiling_heads, strict=True):
        words += head
        for step in tiling.pipeline.steps:
            words += _step_address(step.kernel), position_by_id[id(step)], step.source
    for step in steps:
        words += step.parameters
    return pack_words(words)


def _lay_out(sizes: Sequence[int], first_word: int) -> tuple[list[int], int]:
    """Place records of so many words end to end. Return the position of each, and the next free word."""
    *starts, end = itertools.accumulate(sizes, initial=first_word)
    return [WORD * start for start in starts], end


def _words_before_steps(tiling: Tiling) -> list[int]:
    """Return the words of a tiling, up to those of its steps."""
    steps, buffer_sizes = tiling.pipeline
    *buffer_offsets, scratch_bytes = itertools.accumulate(buffer_sizes, initial=0)
    tile_count = math.prod(loop.extent for loop in tiling.outer)
    words = [tile_count, tiling.tile_work, scratch_bytes]
    words += len(tiling.addressing), len(buffer_sizes), len(tiling.outer), len(steps)
    words += *tiling.addressing, *buffer_offsets
    for extent, strides in tiling.outer:
        words += extent, *strides
    return words
