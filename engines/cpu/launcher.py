"""Tiles a stage, and launches its jobs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...memory.errors import OutOfMemory
from ...memory.symbolic import later
from ...primitives.planning.boxes import Box, whole_bytes
from ...primitives.planning.plan import Stage
from ...primitives.scalar.expression import Program
from ..launcher import Launcher
from ..streams import Stream
from . import compiler
from .kernels.code import LINE
from .runtime import builtins
from .runtime.threads import get_num_threads
from .schedule.batches import fold_tiling
from .schedule.jobs import Tiling, addressing, jobs
from .schedule.steps import choose_steps
from .schedule.tiling import Tile, element_work, tiles
from .tabulation import Tabulated, tabulated
from .target import current_target

# Tuned on two cores with AVX2 and sixteen with AVX-512.
LARGE_BYTES = 24 << 20  # moved by a stage that no longer runs from the cache


def _tilings(program: Program, box: Box, large: bool, shuffles: bool, misalignment: int) -> list[Tiling]:
    found = []
    for part, outer in tiles(program, box, large, misalignment if large else None):
        steps = choose_steps(Tile(program, part, outer, large, shuffles, current_target()))
        packed = [n for n in range(program.outputs) if program.operands[n].dtype.is_packed]
        serial = not all(whole_bytes(part._replace(loops=(*part.loops, *outer)), n) for n in packed)
        moved = tuple(after - before for after, before in zip(part.offsets, box.offsets, strict=True))
        work = part.size * element_work(program) + sum(steps.buffers)
        found.append(Tiling(moved, list(map(addressing, program.operands)), outer, work, steps, serial))
    return found


def schedule(stage: Stage, shuffles: bool, misalignment: int = 0) -> list[tuple[Box, Tiling]]:
    """Every box of the stage with each of its tilings. Boxes of one geometry share them."""
    large = stage.nbytes >= LARGE_BYTES
    known: dict[Any, list[Tiling]] = {}
    entries = [
        (rows.box, fold_tiling(program, rows, large, not shuffles, current_target()))
        for program, every in stage.reduce_tasks
        for rows in every
    ]
    for program, boxes in stage.map_tasks:
        halves = [operand.dtype.is_packed for operand in program.operands]
        for box in boxes:
            skew = box.offsets[0] % LINE if large and box.loops and box.loops[0].extent > LINE else 0
            key = (
                program,
                box.loops,
                box.sharing,
                skew,
                *(at % 2 for at, half in zip(box.offsets, halves, strict=True) if half),
            )
            if key not in known:
                known[key] = _tilings(program, box, large, shuffles, misalignment)
            entries += [(box, tiling) for tiling in known[key]]
    return entries


def _out_of_memory() -> Any:
    raise OutOfMemory("cannot allocate a kernel's buffers on the host")


class _CpuStage(NamedTuple):
    """What the launchers of one stage have in common, whatever its extents."""

    name: str
    shuffles: bool
    run: Callable[..., bool]


class CpuLauncher(Launcher):
    def __init__(self, shared: _CpuStage, jobs: tuple[bytes, ...]) -> None:
        (self.name, self._shuffles, self._run), self._jobs = shared, jobs

    def launch(self, words: Sequence[int], stream: Stream) -> None:
        for job in self._jobs:
            if self._run(job, stream.team, *words):
                _out_of_memory()

    def direct(self, stream: Stream) -> Callable[..., bool] | None:
        """The native call of a single job. See `Backend.on_arrays`."""
        return functools.partial(self._run, self._jobs[0], stream.team) if len(self._jobs) == 1 else None

    def bind(self, words: Sequence[int]) -> Callable[[Stream], None]:
        if len(self._jobs) != 1:
            return super().bind(words)
        run, job, words = self._run, self._jobs[0], tuple(words)
        return lambda stream: _out_of_memory() if run(job, stream.team, *words) else None

    def source(self, stage: Stage) -> str:
        steps = (step for _, tiling in schedule(stage, self._shuffles) for step in tiling.steps.steps)
        kernels = dict.fromkeys((type(step.kernel), step.kernel) for step in steps)
        return "\n".join(f"; {kind.__name__}\n{kernel.source(current_target())}" for kind, kernel in kernels)


class _Streaming(Launcher):
    """A large stage has tables for each alignment of its first output, which is argument 0."""

    def __init__(self, shared: _CpuStage, stage: Stage) -> None:
        self.name, self._shared, self._stage = shared.name, shared, stage
        self.launchers: dict[int, CpuLauncher] = {}

    def schedule_for(self, misalignment: int) -> CpuLauncher:
        return CpuLauncher(self._shared, jobs(schedule(self._stage, self._shared.shuffles, misalignment)))

    def aligned(self, address: int) -> CpuLauncher:
        misalignment = address % LINE
        if misalignment not in self.launchers:
            make = functools.partial(self.schedule_for, misalignment)
            self.launchers[misalignment] = compiler.side_by_side(make, get_num_threads())
        return self.launchers[misalignment]

    def launch(self, words: Sequence[int], stream: Stream) -> None:
        self.aligned(words[0]).launch(words, stream)

    def bind(self, words: Sequence[int]) -> Callable[[Stream], None]:
        return self.aligned(words[0]).bind(words)

    def source(self, stage: Stage) -> str:
        return self.aligned(0).source(stage)


def launcher_for(name: str, stage: Stage, shuffles: bool) -> Launcher:
    if shuffles and (stages := tabulated(stage, current_target())):
        fill, look = (_direct(name, each, shuffles) for each in stages)
        return later(Tabulated, fill, look, stage.map_tasks[0].program, current_target())
    return _direct(name, stage, shuffles)


def _direct(name: str, stage: Stage, shuffles: bool) -> Launcher:
    shared = _CpuStage(name, shuffles, builtins.runner())
    if stage.reduce_tasks or stage.nbytes < LARGE_BYTES:
        return later(CpuLauncher, shared, jobs(schedule(stage, shuffles)))
    # A replay tiles it afresh, which takes less time than its run.
    launcher = later(_Streaming, shared, stage)
    if isinstance(launcher, _Streaming):
        launcher.launchers[0] = launcher.schedule_for(0)  # so that its kernels are compiled now
    return launcher
