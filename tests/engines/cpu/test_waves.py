"""Waves keep the order of every two iterations that conflict."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from tilewise.engines.cpu.schedule.waves import (
    Course,
    Footprint,
    largest_share,
    merged,
    plan_waves,
    ranges_by_wave,
)


@st.composite
def footprints(draw, is_write):
    low = draw(st.sampled_from([0, 200])) + draw(st.integers(0, 12) | st.integers(0, 100))
    return Footprint(low, low + draw(st.integers(1, 12)), draw(st.sampled_from([0, 1, 4, 4, 4, 6])), is_write)


@st.composite
def courses(draw):
    touched = [draw(footprints(True)), *draw(st.lists(footprints(False), max_size=3))]
    return Course(draw(st.sampled_from([1, 3, 22, 24])), tuple(touched), draw(st.booleans()))


def bytes_of(touched, iteration, only_written=False):
    chosen = [x for x in touched if x.is_write or not only_written]
    return {byte + iteration * x.stride for x in chosen for byte in range(x.low, x.high)}


@given(st.lists(st.lists(courses(), min_size=1, max_size=2), min_size=1, max_size=3), st.integers(2, 9))
def test_no_iteration_overtakes_one_that_it_conflicts_with(step, wave_count):
    launches = step * 3
    latest_write, latest_use = {}, {}  # the wave of each, by the byte
    for launch, progresses in zip(launches, plan_waves(launches, wave_count), strict=True):
        runs = []
        for course, progress in zip(launch, progresses, strict=True):
            by_wave = enumerate(ranges_by_wave(course, progress))
            ran = [(wave, iteration) for wave, ranges in by_wave for iteration in itertools.chain(*ranges)]
            assert sorted(iteration for _, iteration in ran) == list(range(course.extent))
            runs += [
                (wave, bytes_of(course.footprints, i), bytes_of(course.footprints, i, True))
                for wave, i in ran
            ]
        for wave, used, written in runs:
            assert all(latest_write.get(byte, 0) <= wave for byte in used)
            assert all(latest_use.get(byte, 0) <= wave for byte in written)
        for wave, used, written in runs:
            latest_use |= {byte: max(wave, latest_use.get(byte, 0)) for byte in used}
            latest_write |= {byte: max(wave, latest_write.get(byte, 0)) for byte in written}


@given(st.lists(footprints(False) | footprints(True), max_size=6), st.integers(0, 5), st.booleans())
def test_merged_footprints_leave_out_no_byte(touched, iteration, only_written):
    assert bytes_of(touched, iteration, only_written) <= bytes_of(merged(touched), iteration, only_written)


def stencil_step(source, target, rows, wraps):
    """Each row is a byte, and is written from the three around it."""
    step = [
        Course(
            rows - 2, (Footprint(target + 1, target + 2, 1, True), Footprint(source, source + 3, 1, False))
        )
    ]
    for row in (0, rows - 1) if wraps else ():
        read = [
            Footprint(source + n % rows, source + n % rows + 1, 0, False) for n in (row - 1, row, row + 1)
        ]
        step.append(Course(1, (Footprint(target + row, target + row + 1, 0, True), *read), is_paced=False))
    return step


def share_of(launches):
    return largest_share([*itertools.chain(*launches)], [*itertools.chain(*plan_waves(launches, 20))])


def test_the_steps_of_a_stencil_stay_close_together_even_on_a_ring():
    for wraps in False, True:
        steps = [stencil_step(0, 5000, 1000, wraps), stencil_step(5000, 0, 1000, wraps)] * 4
        assert share_of(steps) < 0.07


def test_a_step_that_reads_all_of_the_last_one_waits_for_it():
    reads_all = Course(1000, (Footprint(0, 1, 1, True), Footprint(5000, 6000, 0, False)))
    assert share_of([stencil_step(0, 5000, 1000, False), [reads_all]]) == 1
