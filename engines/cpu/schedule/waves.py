"""Orders a series of launches so that each works on what the one before has left in the cache.

Every box is cut along its outermost loop. A **wave** gives the launches a turn each, in their order, and in
its turn a box runs its next few iterations. An iteration waits until all that it conflicts with have run, so
in a stencil each time step stays a row behind the one before. Two iterations conflict if they touch the same
byte, and one of them writes it.

Here the second launch reads three neighbouring elements of what the first writes:

>>> first = Course(12, (Footprint(0, 8, 8, True),))
>>> second = Course(10, (Footprint(0, 24, 8, False), Footprint(800, 808, 8, True)))
>>> [progress.stops.tolist() for (progress,) in plan_waves([[first], [second]], 4)]
[[3, 6, 9], [1, 4, 7]]

The last wave runs whatever is left. That may include a *head* of iterations that were passed over: on a grid
that wraps around, the first rows must wait for the last ones of the step before.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_PerWave = NDArray[np.int64]  # a number for each wave but the last


class Footprint(NamedTuple):
    """A footprint is what an operand touches: iteration i stays in `[low, high)`, plus `i * stride`."""

    low: int
    high: int
    stride: int  # which is not negative
    is_write: bool

    def end(self, iterations: int) -> int:
        """Return the address just past all that so many iterations touch."""
        return self.high + (iterations - 1) * self.stride


class Course(NamedTuple):
    """A course is the outermost loop of a box, with the memory that it touches."""

    extent: int
    footprints: tuple[Footprint, ...]
    # Whether it takes an equal share of its iterations in each wave. A thin box, such as a grid's boundary,
    # runs as early as it may, so that nothing waits for it.
    is_paced: bool = True


class Progress(NamedTuple):
    """After wave t, a course has run its iterations `[head, stops[t])`. The last wave runs all the others."""

    head: int
    stops: _PerWave


def merged(footprints: Iterable[Footprint]) -> tuple[Footprint, ...]:
    """Return the footprints of one argument, with those joined that move together and are a stride apart."""
    result: list[Footprint] = []
    for footprint in sorted(footprints, key=lambda x: (x.is_write, x.stride, x.low)):
        last = result[-1] if result else None
        moves_alike = last and (last.is_write, last.stride) == (footprint.is_write, footprint.stride)
        if last and moves_alike and footprint.low <= last.high + last.stride:
            result[-1] = last._replace(high=max(last.high, footprint.high))
        else:
            result.append(footprint)
    return tuple(result)


def _conflicting_footprints(earlier: Course, course: Course) -> Iterator[tuple[Footprint, Footprint]]:
    """Yield the pairs of footprints, of an earlier course and of a later one, that may conflict."""
    for theirs in earlier.footprints:
        their_end = theirs.end(earlier.extent)
        for ours in course.footprints:
            is_written = theirs.is_write or ours.is_write
            if is_written and ours.low < their_end and theirs.low < ours.end(course.extent):
                yield theirs, ours


def _first_reaching(course: Course, footprint: Footprint, address: Any) -> Any:
    """Return the first iteration that touches an address or a higher one. It takes an array of them too."""
    if not footprint.stride:
        return np.where(footprint.high > address, 0, course.extent)
    return np.maximum((address - footprint.high) // footprint.stride + 1, 0)


def _first_past(course: Course, footprint: Footprint, address: int) -> int:
    """Return the first iteration that touches nothing below an address, or else the course's extent."""
    if footprint.low >= address:
        return 0
    if not footprint.stride:
        return course.extent
    return min(-((footprint.low - address) // footprint.stride), course.extent)


def _progress(course: Course, earlier_courses: dict[Course, Progress], wave_count: int) -> Progress:
    """Return how far a course can get in each wave, given how far the earlier ones do."""
    head, stops = 0, np.full(wave_count - 1, course.extent)
    if course.is_paced:
        stops = stops * np.arange(1, wave_count) // wave_count
    for earlier, (their_head, their_stops) in earlier_courses.items():
        for theirs, ours in _conflicting_footprints(earlier, course):
            # The earlier course has yet to run these iterations: its head, and all from a stop.
            for starts, stop in (np.zeros_like(stops), their_head), (their_stops, earlier.extent):
                if starts[0] >= stop:
                    continue
                first_blocked = _first_reaching(course, ours, theirs.low + starts * theirs.stride)
                first_free = _first_past(course, ours, theirs.end(stop))
                is_blocked = (starts < stop) & (first_blocked < first_free)
                # If the first rows are blocked until the last wave, as on a ring, waiting for them would hold
                # up all the others. They are passed over instead. Either choice keeps the order.
                if is_blocked[-1] and first_free <= course.extent // 2:
                    head = max(head, first_free)
                else:
                    stops = np.where(is_blocked, np.minimum(stops, first_blocked), stops)
    if stops[-1] <= head:
        return Progress(0, np.zeros_like(stops))
    return Progress(head, np.maximum(stops, head))


def plan_waves(launches: Sequence[Sequence[Course]], wave_count: int) -> list[list[Progress]]:
    """Return the progress of each course of each launch, over two or more waves."""
    # Two equal courses write the same bytes, so the later never gets ahead of the earlier. To wait for the
    # later is therefore enough, and it takes the place of the earlier in this dict.
    earlier_courses: dict[Course, Progress] = {}
    result = []
    for courses in launches:
        result.append([_progress(course, earlier_courses, wave_count) for course in courses])
        earlier_courses.update(zip(courses, result[-1], strict=True))
    return result


def ranges_by_wave(course: Course, progress: Progress) -> list[list[range]]:
    """Return the ranges of a course's iterations that each wave runs.

    >>> ranges_by_wave(Course(10, ()), Progress(1, np.array([1, 4])))
    [[], [range(1, 4)], [range(0, 1), range(4, 10)]]
    """
    bounds = [progress.head, *progress.stops.tolist(), course.extent]
    waves = [[range(start, stop)] for start, stop in itertools.pairwise(bounds)]
    waves[-1].insert(0, range(progress.head))
    return [list(filter(None, ranges)) for ranges in waves]


def largest_share(courses: Sequence[Course], progresses: Sequence[Progress]) -> float:
    """Return the largest share of the arrays that one wave touches, from its foremost course to its last."""
    paced = [
        (course.extent, progress)
        for course, progress in zip(courses, progresses, strict=True)
        if course.is_paced
    ]
    foremost = np.max([np.append(stops / extent, 1) for extent, (_, stops) in paced], axis=0)
    hindmost = np.min([np.append(0, stops / extent) for extent, (_, stops) in paced], axis=0)
    heads = max(head / extent for extent, (head, _) in paced)
    return float(np.max(foremost - hindmost)) + heads
