"""Lays boxes and their tilings out as the tables that the native driver runs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ....memory.symbolic import is_symbolic
from ....primitives.planning.boxes import Box, Loop
from ....primitives.scalar.expression import Operand, Role
from .. import compiler
from ..runtime import driver
from .tables import JobWords, joined, length


class TileStep(NamedTuple):
    kernel: Any  # a `compiler.Routine`
    parameters: JobWords
    once: bool = False  # it fills its buffer the same way for every tile


class TileSteps(NamedTuple):
    steps: list[TileStep]
    buffers: list[int]  # their sizes; their slots follow the operands'


class Tiling(NamedTuple):
    offsets: tuple[int, ...]  # from the start of the box
    addressing: Sequence[int]  # of each operand, and then of any counters
    outer: Sequence[Loop]  # the loops over tiles
    work: int  # of one tile, in bytes
    steps: TileSteps
    serial: bool = False  # neighbouring tiles may write halves of one byte


def addressing(operand: Operand) -> int:
    if operand.is_scalar:
        return driver.BY_VALUE
    if operand.role is Role.COUNTER:
        return driver.COUNTER
    return driver.HALF_BYTES if operand.dtype.is_packed else driver.BYTES


def _address(kernel: compiler.Routine) -> int:
    return compiler.load_or_postpone(kernel, "step")


def _job(entries: Sequence[tuple[Box, Tiling]], serial: bool) -> bytes:
    """The boxes, the tilings, and last the steps' parameters. Of those, any whose length varies come last."""
    tilings = {id(tiling): tiling for _, tiling in entries}
    box_sizes = [1 + 2 * len(tiling.addressing) for _, tiling in entries]
    *box_places, start = itertools.accumulate(box_sizes, initial=driver.JOB_HEADER + len(entries))
    fronts = {key: _tiling_words(tiling) for key, tiling in tilings.items()}
    sizes = (len(fronts[key]) + 3 * len(tiling.steps.steps) for key, tiling in tilings.items())
    *tiling_places, start = itertools.accumulate(sizes, initial=start)
    steps = [step for tiling in tilings.values() for step in tiling.steps.steps]
    steps.sort(key=lambda step: is_symbolic(length(step.parameters)))
    step_places = itertools.accumulate((length(step.parameters) for step in steps), initial=start)
    places = dict(zip([*tilings, *map(id, steps)], [*tiling_places, *step_places], strict=False))

    words: JobWords = [len(entries), int(serial), *(8 * place for place in box_places)]
    for box, tiling in entries:
        words.append(8 * places[id(tiling)])
        for arg, offset, moved in zip(box.args, box.offsets, tiling.offsets, strict=True):
            words += arg, offset + moved
        words += [0, 0] * (len(tiling.addressing) - len(box.args))
    for key, tiling in tilings.items():
        words += fronts[key]
        for step in tiling.steps.steps:
            words += _address(step.kernel), 8 * places[id(step)], int(step.once)
    return joined([*words, *(word for step in steps for word in step.parameters)])


def _tiling_words(tiling: Tiling) -> list[int]:
    """All of a tiling but its steps."""
    (steps, buffers), outer = tiling.steps, tiling.outer
    *starts, scratch = itertools.accumulate(buffers, initial=0)
    words = [
        math.prod(loop.extent for loop in outer),
        tiling.work,
        scratch,
        len(tiling.addressing),
        len(buffers),
    ]
    words += len(outer), len(steps), *tiling.addressing, *starts
    return words + [word for extent, strides in outer for word in (extent, *strides)]


def jobs(entries: Sequence[tuple[Box, Tiling]]) -> tuple[bytes, ...]:
    """One for the tiles that may run at once, and one for those that may not."""
    phases = {serial: [entry for entry in entries if entry[1].serial == serial] for serial in (False, True)}
    return tuple(_job(phase, serial) for serial, phase in phases.items() if phase)
