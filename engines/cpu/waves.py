"""Turns a series of launches into the native calls that run it in waves (see `schedule/waves.py`)."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ...primitives.planning.boxes import Box, Loop
from ...primitives.planning.plan import Stage
from ...primitives.scalar.program import Program, Role
from ..executable import Span
from . import compiler
from .launcher import LARGE_BYTES, JobLauncher, box_tilings
from .runtime.threads import get_num_threads
from .schedule.jobs import Tiling, pack_jobs
from .schedule.waves import Course, Footprint, largest_share, merged, plan_waves, ranges_by_wave
from .target import CACHES

_MIN_WAVE_BYTES = LARGE_BYTES // 6  # With less, a 3-D grid would move on by too few planes.
_MIN_REUSE = 2.5  # the times that the launches must touch each byte, on average
_MAX_COMPONENTS = 16  # An outermost loop of so few iterations may run over a vector's components.
_THIN = 4  # A box is thin if the largest is so many times its size.
_ARRAYS_APART = 1 << 48  # in a series whose addresses have been made relative
_MAX_KEPT_JOBS = 1 << 12  # of one stage

_Slices = tuple[tuple[int, range], ...]  # the number of a box, and some iterations of its outermost loop
Turn = tuple[int, bytes]  # the number of a launch, and a job that runs with its words


def _footprint(program: Program, box: Box, operand: int) -> Footprint:
    """Return what an operand of a box touches, from the start of its argument."""
    *inner, outermost = box.loops
    stride = outermost.strides[operand]
    if stride < 0:  # Each iteration is taken to touch all of it.
        inner, stride = list(box.loops), 0
    reaches = [(loop.extent - 1) * loop.strides[operand] for loop in inner]
    low = box.offsets[operand] + sum(min(reach, 0) for reach in reaches)
    high = box.offsets[operand] + sum(max(reach, 0) for reach in reaches)
    return Footprint(low, high + program.operands[operand].dtype.width, stride, operand < program.outputs)


def _footprints_by_argument(program: Program, box: Box) -> list[tuple[int, Footprint]]:
    """Return the footprints of a box, each with the argument that it lies in."""
    footprints: dict[int, list[Footprint]] = {}
    for number, (operand, arg) in enumerate(zip(program.operands, box.args, strict=True)):
        if operand.in_memory:
            footprints.setdefault(arg, []).append(_footprint(program, box, number))
    return [(arg, footprint) for arg, of_arg in footprints.items() for footprint in merged(of_arg)]


def _along_rows(box: Box) -> list[Box]:
    """Return a box as some whose outermost loop is worth slicing: one for each component, if it has those."""
    if not box.loops:
        return [box._replace(loops=(Loop(1, (0,) * len(box.args)),))]
    *inner, outermost = box.loops
    if not inner or outermost.extent > _MAX_COMPONENTS or inner[-1].extent <= _MAX_COMPONENTS:
        return [box]
    return [box.sliced(len(inner), n, 1)._replace(loops=tuple(inner)) for n in range(outermost.extent)]


def is_sliceable(stage: Stage) -> bool:
    """Return whether a stage's boxes tell all the bytes that each of their iterations touches."""
    operands = [operand for program in stage.programs for operand in program.operands]
    has_plain_operands = all(x.role is Role.ELEMENT and not x.dtype.is_packed for x in operands)
    return has_plain_operands and not (stage.row_tasks or stage.custom)


class SlicedStage:
    """A sliced stage gives the jobs that run some iterations of its boxes, with kernels for the cache."""

    def __init__(self, stage: Stage, launcher: JobLauncher) -> None:
        self.launcher = launcher
        self.boxes = [
            (program, part)
            for program, boxes in stage.map_tasks
            for box in boxes
            for part in _along_rows(box)
        ]
        self._footprints = [_footprints_by_argument(program, box) for program, box in self.boxes]
        self.spans: dict[int, Span] = {}  # of each argument that is in memory
        self.written: set[int] = set()  # of those arguments
        for (_, box), footprints in zip(self.boxes, self._footprints, strict=True):
            for arg, footprint in footprints:
                low, end = footprint.low, footprint.end(box.loops[-1].extent)
                known_low, known_end = self.spans.get(arg, (low, end))
                self.spans[arg] = min(low, known_low), max(end, known_end)
                if footprint.is_write:
                    self.written.add(arg)
        self._tilings: dict[tuple[int, int], list[Tiling]] = {}  # by the box and the length of its slice
        self._jobs: dict[_Slices, tuple[bytes, ...]] = {}

    def courses(self, addresses: dict[int, int], min_paced_size: int) -> Iterator[Course]:
        """Yield the course of each box, given the address of each argument that is in memory."""
        for (_, box), footprints in zip(self.boxes, self._footprints, strict=True):
            placed = (
                x._replace(low=x.low + addresses[arg], high=x.high + addresses[arg]) for arg, x in footprints
            )
            yield Course(box.loops[-1].extent, tuple(placed), box.size >= min_paced_size)

    def _tiled(self, slices: _Slices) -> Iterator[tuple[Box, Tiling]]:
        for number, iterations in slices:
            program, box = self.boxes[number]
            piece = box.sliced(len(box.loops) - 1, iterations.start, len(iterations))
            if len(iterations) == 1:
                piece = piece._replace(loops=piece.loops[:-1])
            key = number, len(iterations)
            if key not in self._tilings:
                self._tilings[key] = box_tilings(program, piece, False, self.launcher.shuffles)
            yield from ((piece, tiling) for tiling in self._tilings[key])

    def jobs(self, slices: _Slices) -> tuple[bytes, ...]:
        """Return the jobs that run some slices of the boxes."""
        jobs = self._jobs.get(slices)
        if jobs is None:
            if len(self._jobs) >= _MAX_KEPT_JOBS:
                self._jobs, self._tilings = {}, {}
            make = functools.partial(pack_jobs, list(self._tiled(slices)))
            jobs = self._jobs[slices] = compiler.TOOLCHAIN.side_by_side(make, get_num_threads())
        return jobs


class Launch(NamedTuple):
    """A launch is a stage with a word for each of its arguments."""

    stage: SlicedStage
    words: Sequence[int]

    def spans(self, args: Iterable[int]) -> list[Span]:
        """Return the first address that it touches in each of some arguments, and that past the last."""
        spans = self.stage.spans
        return [(self.words[arg] + spans[arg][0], self.words[arg] + spans[arg][1]) for arg in args]


# A launch that names no place in memory: its stage, and a relative address for each of the stage's `spans`.
_RelativeLaunch = tuple[SlicedStage, tuple[int, ...]]


def _united(spans: Iterable[Span]) -> list[Span]:
    """Return in ascending order the spans that cover the same bytes, and do not overlap."""
    united: list[Span] = []
    for low, end in sorted(spans):
        if united and low < united[-1][1]:
            united[-1] = united[-1][0], max(united[-1][1], end)
        else:
            united.append((low, end))
    return united


def _relative(launches: Sequence[Launch], arrays: Sequence[Span]) -> tuple[_RelativeLaunch, ...]:
    """Return launches whose addresses tell only how they overlap, so that others like them compare equal.

    `arrays` are the united spans of all the launches. They are numbered in the order of their first use.
    """
    starts = [low for low, _ in arrays]
    numbers: dict[int, int] = {}
    result = []
    for stage, words in launches:
        addresses = []
        for arg, (low, _) in stage.spans.items():
            start = starts[bisect.bisect_right(starts, words[arg] + low) - 1]
            addresses.append(numbers.setdefault(start, len(numbers)) * _ARRAYS_APART + words[arg] - start)
        result.append((stage, tuple(addresses)))
    return tuple(result)


def _wave_bytes() -> int:
    """Return the bytes of all the arrays together by which a wave moves on: a second-level cache a thread."""
    return max(get_num_threads() * CACHES.second, _MIN_WAVE_BYTES)


def _cached_bytes(wave_bytes: int) -> int:
    """Return the most bytes that a wave may touch, with the rows by which its last launch lags."""
    return max(LARGE_BYTES, 2 * wave_bytes)


@functools.lru_cache(maxsize=32)
def _turns(launches: tuple[_RelativeLaunch, ...], nbytes: int, wave_bytes: int) -> list[Turn] | None:
    """Do as `turns_in_waves` does, for launches that touch so many bytes."""
    wave_count = -(-nbytes // wave_bytes)
    min_paced_size = max(box.size for stage, _ in launches for _, box in stage.boxes) // _THIN
    courses = [
        list(stage.courses(dict(zip(stage.spans, addresses, strict=True)), min_paced_size))
        for stage, addresses in launches
    ]
    progresses = plan_waves(courses, wave_count)
    share = largest_share(list(itertools.chain(*courses)), list(itertools.chain(*progresses)))
    if share * nbytes > _cached_bytes(wave_bytes):
        return None
    waves: list[list[Turn]] = [[] for _ in range(wave_count)]
    for number, (stage, _) in enumerate(launches):
        ranges_by_box = list(map(ranges_by_wave, courses[number], progresses[number]))
        for wave, turns in enumerate(waves):
            slices = tuple((box, part) for box, ranges in enumerate(ranges_by_box) for part in ranges[wave])
            turns += ((number, job) for job in stage.jobs(slices))
    return list(itertools.chain(*waves))


def _all_spans(launches: Sequence[Launch]) -> list[Span]:
    return [span for launch in launches for span in launch.spans(launch.stage.spans)]


def _total_bytes(spans: Iterable[Span]) -> int:
    return sum(end - low for low, end in spans)


def has_reuse(launches: Sequence[Launch]) -> bool:
    """Return whether the same stages pass again and again over more bytes than the cache holds.

    Stages that do not recur, as on a grid that grows, would take as long to slice as waves could gain.
    """
    spans = _all_spans(launches)
    nbytes = _total_bytes(_united(spans))
    stages_recur = len(launches) >= 2 * len({launch.stage for launch in launches})
    return stages_recur and nbytes > LARGE_BYTES and _total_bytes(spans) >= _MIN_REUSE * nbytes


def turns_in_waves(launches: Sequence[Launch]) -> list[Turn] | None:
    """Return the turns that run launches with reuse in waves, or None if they would gain nothing by that.

    They gain nothing if their arrays fit the caches of so many threads anyway, or if the later ones must lag
    so far that a wave would not fit.
    """
    arrays, wave_bytes = _united(_all_spans(launches)), _wave_bytes()
    nbytes = _total_bytes(arrays)
    if nbytes <= _cached_bytes(wave_bytes):
        return None
    return _turns(_relative(launches, arrays), nbytes, wave_bytes)
