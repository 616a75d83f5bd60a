"""Tiles a stage into jobs, and launches them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, NoReturn

from ...memory.errors import OutOfMemory
from ...memory.symbolic import call_on_replay
from ...primitives.planning.boxes import Box, runs_on_whole_bytes
from ...primitives.planning.plan import Stage
from ...primitives.scalar.program import Program
from ..launcher import Launcher
from ..streams import Stream
from . import compiler
from .kernels.code import CACHE_LINE
from .runtime import builtins
from .runtime.threads import get_num_threads
from .schedule.batches import fold_tiling
from .schedule.jobs import Tiling, addressing_of, pack_jobs
from .schedule.scans import scan_tiling
from .schedule.scatters import scatter_tiling
from .schedule.steps import choose_steps
from .schedule.sweeps import sweep_tilings
from .schedule.tile import Tile
from .schedule.tile_cost import bytes_in_gaps
from .schedule.tiling import element_work, tiles
from .tabulation import TabulatedLauncher, tabulate
from .target import CACHES, current_target

# A stage that moves so many bytes is large: it runs from memory, and not from the cache. A greater last cache
# does not raise the limit, as a server's is shared among dozens of cores, and is little quicker than memory.
LARGE_BYTES = min(max(CACHES.last, 8 << 20), 32 << 20) * 3 // 4
_MAX_SPREAD = 4  # The gaps between elements are counted only in a stage that is within so much of large.


def _is_large(stage: Stage) -> bool:
    """Return whether a stage moves `LARGE_BYTES`, with the gaps that share cache lines with its elements."""
    if stage.nbytes >= LARGE_BYTES or stage.nbytes * _MAX_SPREAD < LARGE_BYTES:
        return stage.nbytes >= LARGE_BYTES
    gaps = (bytes_in_gaps(program, box) for program, boxes in stage.map_tasks for box in boxes)
    return stage.nbytes + max(gaps, default=0) >= LARGE_BYTES


@functools.lru_cache(maxsize=1024)
def _for_any_alignment(program: Program) -> Program:
    """Return a program whose tables have no coarser grain than the CPU can use, so that it serves more."""
    if not program.has("fetch"):
        return program
    operands = [
        x._replace(grain=min(x.grain, 2 if x.dtype.is_packed else x.dtype.width)) for x in program.operands
    ]
    return dataclasses.replace(program, operands=tuple(operands))


def box_tilings(
    program: Program, box: Box, large: bool, shuffles: bool, misalignment: int = 0
) -> list[Tiling]:
    """Return the tilings that together cover a box: one for most of it, and one for each edge."""
    program = _for_any_alignment(program)
    if shuffles and program.reads_taps and (sweeps := sweep_tilings(program, box, large, current_target())):
        return sweeps
    packed_outputs = [n for n in range(program.outputs) if program.operands[n].dtype.is_packed]
    addressing = list(map(addressing_of, program.operands))
    tilings = []
    for tile, outer in tiles(program, box, large, misalignment if large else None):
        steps = choose_steps(Tile(program, tile, outer, large, shuffles, current_target()))
        is_serial = not all(
            runs_on_whole_bytes(tile._replace(loops=(*tile.loops, *outer)), n) for n in packed_outputs
        )
        offsets = tuple(start - origin for start, origin in zip(tile.offsets, box.offsets, strict=True))
        work = tile.size * element_work(program) + sum(steps.buffer_sizes)
        tilings.append(Tiling(offsets, addressing, outer, work, steps, is_serial))
    return tilings


def _tiling_key(program: Program, box: Box, large: bool) -> Hashable:
    """Return all that a box's tilings depend on. Its offsets matter only through their alignment."""
    is_aligned_to_lines = large and box.loops and box.loops[0].extent > CACHE_LINE
    offset_in_line = box.offsets[0] % CACHE_LINE if is_aligned_to_lines else 0
    sharing = box.relative_offsets
    operands = zip(program.operands, box.offsets, strict=True)
    offsets_in_byte = [offset % 2 for operand, offset in operands if operand.dtype.is_packed]
    return program, box.loops, sharing, offset_in_line, *offsets_in_byte


def schedule(stage: Stage, shuffles: bool, misalignment: int = 0) -> list[tuple[Box, Tiling]]:
    """Return every box of a stage, paired with each of its tilings. Boxes of one geometry share them.

    Without `shuffles`, no step rearranges strided elements in registers. `misalignment` is how far the first
    output's memory starts past a cache line.
    """
    large = _is_large(stage)
    tiled_boxes = []
    for program, all_rows in stage.reduce_tasks:
        for rows in all_rows:
            tiled_boxes.append((rows.box, fold_tiling(program, rows, large, shuffles, current_target())))
    for program, all_scan_rows in stage.scan_tasks:
        for scan_rows in all_scan_rows:
            tiled_boxes.append(
                (scan_rows.box, scan_tiling(program, scan_rows, large, shuffles, current_target()))
            )
    for program, all_rows, merge in stage.scatter_tasks:
        for rows in all_rows:
            tiled_boxes.append(
                (rows.box, scatter_tiling(program, rows, merge, large, shuffles, current_target()))
            )
    tilings_by_key: dict[Hashable, list[Tiling]] = {}
    for program, boxes in stage.map_tasks:
        for box in boxes:
            key = _tiling_key(program, box, large)
            if key not in tilings_by_key:
                tilings_by_key[key] = box_tilings(program, box, large, shuffles, misalignment)
            tiled_boxes += [(box, tiling) for tiling in tilings_by_key[key]]
    return tiled_boxes


def raise_out_of_memory() -> NoReturn:
    """Raise the error for a job that the driver could not run."""
    raise OutOfMemory("cannot allocate a kernel's buffers on the host")


class _LauncherSettings(NamedTuple):
    """What the launchers of one stage have in common, whatever its extents."""

    name: str
    shuffles: bool
    run: Callable[..., bool]  # see `builtins.run_function`


class JobLauncher(Launcher):
    """A launcher that does nothing but hand a stage's jobs to the native driver, one after another."""

    shuffles: bool  # see `schedule`

    def jobs_for(self, words: Sequence[int]) -> tuple[bytes, ...]:
        """Return the jobs that a launch with these words runs."""
        raise NotImplementedError


class CpuLauncher(JobLauncher):
    """A launcher whose jobs are the same for every launch."""

    def __init__(self, settings: _LauncherSettings, jobs: tuple[bytes, ...]) -> None:
        self.name, self.shuffles, self._run = settings
        self._jobs = jobs

    def jobs_for(self, words: Sequence[int]) -> tuple[bytes, ...]:
        return self._jobs

    def launch(self, words: Sequence[int], stream: Stream) -> None:
        for job in self._jobs:
            if self._run(job, stream.team, *words):
                raise_out_of_memory()

    def native_call(self, stream: Stream) -> Callable[..., bool] | None:
        """Return the launch as one native call, if there is only one job. See `Backend.on_arrays`."""
        return functools.partial(self._run, self._jobs[0], stream.team) if len(self._jobs) == 1 else None

    def bind(self, words: Sequence[int]) -> Callable[[Stream], None]:
        if len(self._jobs) != 1:
            return super().bind(words)
        run, job, words = self._run, self._jobs[0], tuple(words)

        def launch(stream: Stream) -> None:
            if run(job, stream.team, *words):
                raise_out_of_memory()

        return launch

    def source(self, stage: Stage) -> str:
        steps = (step for _, tiling in schedule(stage, self.shuffles) for step in tiling.pipeline.steps)
        # Keys of two classes may be equal as tuples.
        kernels = dict.fromkeys((type(step.kernel), step.kernel) for step in steps)
        return "\n".join(f"; {kind.__name__}\n{kernel.source(current_target())}" for kind, kernel in kernels)


class _LargeStageLauncher(JobLauncher):
    """A launcher whose tiles start on the cache lines of the first output, which is argument 0.

    It schedules the stage once for each alignment of that output that it meets.
    """

    def __init__(self, settings: _LauncherSettings, stage: Stage) -> None:
        self.name, self.shuffles, _ = settings
        self._settings, self._stage = settings, stage
        self.by_misalignment: dict[int, CpuLauncher] = {}

    def schedule_for(self, misalignment: int) -> CpuLauncher:
        tiled_boxes = schedule(self._stage, self.shuffles, misalignment)
        return CpuLauncher(self._settings, pack_jobs(tiled_boxes))

    def _launcher_at(self, address: int) -> CpuLauncher:
        misalignment = address % CACHE_LINE
        if misalignment not in self.by_misalignment:
            make = functools.partial(self.schedule_for, misalignment)
            self.by_misalignment[misalignment] = compiler.TOOLCHAIN.side_by_side(make, get_num_threads())
        return self.by_misalignment[misalignment]

    def jobs_for(self, words: Sequence[int]) -> tuple[bytes, ...]:
        return self._launcher_at(words[0]).jobs_for(words)

    def launch(self, words: Sequence[int], stream: Stream) -> None:
        self._launcher_at(words[0]).launch(words, stream)

    def bind(self, words: Sequence[int]) -> Callable[[Stream], None]:
        return self._launcher_at(words[0]).bind(words)

    def source(self, stage: Stage) -> str:
        return self._launcher_at(0).source(stage)


def launcher_for(name: str, stage: Stage, shuffles: bool) -> Launcher:
    """Compile a stage, by way of a table of its results if that pays. See `schedule` for `shuffles`."""
    stages = tabulate(stage, current_target()) if shuffles else None
    if stages is None:
        return _compile_stage(name, stage, shuffles)
    fill, look_up = (_compile_stage(name, table_stage, shuffles) for table_stage in stages)
    return call_on_replay(TabulatedLauncher, fill, look_up, stage.map_tasks[0].program, current_target())


def _scheduled_launcher(settings: _LauncherSettings, stage: Stage) -> Launcher:
    return CpuLauncher(settings, pack_jobs(schedule(stage, settings.shuffles)))


def _compile_stage(name: str, stage: Stage, shuffles: bool) -> Launcher:
    settings = _LauncherSettings(name, shuffles, builtins.run_function())
    if stage.row_tasks or not _is_large(stage):
        if stage.is_one_of_many and not stage.row_tasks:
            return call_on_replay(_scheduled_launcher, settings, stage)
        return call_on_replay(CpuLauncher, settings, pack_jobs(schedule(stage, shuffles)))
    # A replay tiles a large stage afresh, which takes less time than running it.
    launcher = call_on_replay(_LargeStageLauncher, settings, stage)
    if isinstance(launcher, _LargeStageLauncher):  # It is not deferred, so its kernels are compiled here.
        launcher.by_misalignment[0] = launcher.schedule_for(0)
    return launcher
