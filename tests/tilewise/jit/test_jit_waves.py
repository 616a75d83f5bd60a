"""Time steps whose kernels are queued, and run in waves, give what NumPy gives."""

import copy
import itertools
import tracemalloc

import numpy as np
import pytest
from same import assert_alike, largest

import tilewise as tw
from benchmarks.workloads.programs import time_steps
from tilewise.engines.cpu import queue, waves
from tilewise.jit import rounds

SHAPE = 600, 231  # just large enough to count as a large grid


@pytest.fixture(autouse=True)
def wave_runs(monkeypatch):
    """Shrink the cache. Return a list that has, for each run of a queue in waves, how many turns it took."""
    monkeypatch.setattr(rounds, "LARGE_BYTES", 1 << 18)
    monkeypatch.setattr(waves, "LARGE_BYTES", 1 << 19)
    monkeypatch.setattr(waves, "_wave_bytes", lambda: 1 << 16)
    runs = []

    def turns_in_waves(launches):
        if turns := waves.turns_in_waves(launches):
            runs.append(len(turns))
        return turns

    monkeypatch.setattr(queue, "turns_in_waves", turns_in_waves)
    return runs


def grid(seed=0, shape=SHAPE):
    """Integers wrap, so the least misordering shows, and never fades."""
    return np.random.default_rng(seed).integers(0, 1 << 30, shape, np.int32)


def check(function, *args):
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    assert_alike((tw.jit(function)(*ours), ours), (function(*theirs), theirs), 0)


def mixed(u):
    return u[2:, 1:-1] + 3 * u[:-2, 1:-1] + 5 * u[1:-1, 2:] + 7 * u[1:-1, :-2] + u[1:-1, 1:-1]


def in_place(u, v, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] = mixed(u) + v[1:-1, 1:-1]


def swapping(u, v, steps):
    for step in range(steps):
        v[1:-1, 1:-1] = mixed(u) + step
        u, v = v, u
    return u, step


def with_boundaries(u, v, steps):
    for step in range(steps):
        u[1:-1, 1:-1] = mixed(u)
        u[:, 0] = u[:, 1]
        u[-1] = 2 * u[-2] - u[-3]
        u[0] = step


def with_sources_and_probes(u, v, steps):
    probe, record = np.zeros(steps, u.dtype), np.zeros((steps, u.shape[1]), u.dtype)
    wavelet = np.arange(steps, dtype=u.dtype)
    for step in range(steps):
        v[1:] += u[1:] - u[:-1]
        u[:-1] += v[1:] - 3 * v[:-1]
        u[100 + 9 * step, 7] += wavelet[step]
        probe[step] = u[300, 8]
        record[step] = v[4]
    return probe, record


def on_a_ring(u, v, steps):
    for _ in range(steps):
        u += np.roll(v, 1, 0) + np.roll(v, -2, 0)
        v += np.roll(u, 1, 0) + np.roll(u, -1, 0)


def with_new_arrays(u, v, steps):
    for _ in range(steps):
        u, v = u + 3 * np.roll(u, 1, 0) - v * 5, u
        inner = u[1:]  # which keeps the array alive, but not the name
    return u, v, inner


def keeping_a_view(u, v, steps):
    older = newer = u[:50].copy()
    for _ in range(steps):
        u[1:-1, 1:-1] = mixed(u)
        v[:50] += older
        older, newer = newer, (u[:100] * 3)[::2]
    return older, newer


def until_a_time(u, v, steps):
    time = 0.0
    while time < steps:
        u[1:-1, 1:-1] = mixed(u)
        time += 0.75
    return time


def with_reports(u, v, steps):
    seen = []
    for step in range(steps):
        u[1:-1, 1:-1] = mixed(u)
        if step % 9 == 8:
            seen.append(int(u[::50].sum()))
        v[1:-1, 1:-1] += mixed(u)
    return seen


def returning_early(u, v, steps):
    for step in range(1000):
        u[1:-1, 1:-1] = mixed(u)
        if step == steps:
            return u[3], step
        v[1:-1, 1:-1] += mixed(u)
    return None


def breaking(u, v, steps):
    for step in range(1000):
        u[1:-1, 1:-1] = mixed(u)
        if step == steps:
            break
    else:
        step = -1
    return step


def with_components(u, v, steps):
    state = np.stack([u, v, u + v])
    for _ in range(steps):
        change = state[:, 2:, 1:] - state[:, :-2, :-1]
        for _ in range(2):
            change = change * 3 + 1
        state[:, 1:-1, 1:] += change
    return state


STEPPERS = [
    *(in_place, swapping, with_boundaries, with_sources_and_probes, on_a_ring, with_new_arrays),
    *(keeping_a_view, until_a_time, with_reports, returning_early, breaking, with_components),
]


@pytest.mark.parametrize("function", STEPPERS)
def test_steps_run_in_waves(function, wave_runs):
    check(function, grid(0), grid(1), 22)
    assert wave_runs and min(wave_runs) > 20


@pytest.mark.parametrize(
    "view", [np.asfortranarray, lambda x: x[::-1], lambda x: np.repeat(x, 2, 0)[::2], lambda x: x[:-7, 5:]]
)
def test_grids_may_be_views(view):
    for steps in 3, 19:
        ours, theirs = (
            [view(grid(n, (660, 240))) for n in (0, 1)],
            [view(grid(n, (660, 240))) for n in (0, 1)],
        )
        tw.jit(in_place)(*ours, steps)
        in_place(*theirs, steps)
        assert_alike(ours, theirs, 0)


def test_grids_may_overlap_and_change_their_shape(wave_runs):
    for rows in 640, 651, 677, 690:
        ours, theirs = grid(0, (2 * rows, 231)), grid(0, (2 * rows, 231))
        for start in rows, rows - 5:
            tw.jit(swapping)(ours[:rows], ours[start : start + rows], 9)
            swapping(theirs[:rows], theirs[start : start + rows], 9)
        assert_alike(ours, theirs, 0)
    assert len(wave_runs) >= 4


def reading_a_probe(u, v, steps):
    probe = np.zeros(steps, u.dtype)
    for step in range(steps):
        u[1:-1, 1:-1] = mixed(u) + probe[step - 1]
        probe[step] = u[590, 8]


def branching_on_the_grid(u, v, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] = mixed(u)
        if u[550, 9] & 1:
            v += u


def transposing(u, v, steps):
    for _ in range(steps):
        v[:231] += u[:231].T
        u[1:-1, 1:-1] = mixed(v[::-1])


def assigning_its_variable(u, v, steps):
    for step in range(steps):
        step += 1
        u[1:-1, 1:-1] = mixed(u) + step
        int(u[5, 5])
        v += step


def watched_by_its_iterator(u, v, steps):
    seen = []
    for _ in (seen.append(int(u[400, 5])) for _ in range(steps)):
        u[1:-1, 1:-1] = mixed(u)
    return seen


@pytest.mark.parametrize(
    "function",
    [reading_a_probe, branching_on_the_grid, transposing, assigning_its_variable, watched_by_its_iterator],
)
def test_whatever_reads_a_grid_sees_every_earlier_step(function):
    check(function, grid(0), grid(1), 22)


def test_an_error_leaves_the_steps_before_it_done(wave_runs):
    def run(u, weights):
        try:
            for step in range(99):
                u[1:-1, 1:-1] = mixed(u)
                u[1:] += weights[step]
        except IndexError:
            return step

    check(run, grid(), [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11])
    assert wave_runs


@pytest.mark.parametrize("name", ["turns_in_waves", "_whole_turns"])
def test_an_interrupt_leaves_grids_that_agree_with_the_variables(name, monkeypatch):
    own, interrupts = getattr(queue, name), [KeyboardInterrupt]
    if name == "_whole_turns":
        monkeypatch.setattr(waves, "_MIN_REUSE", 1000)

    def interrupted(launches):
        if interrupts:
            raise interrupts.pop()
        return own(launches)

    def run(u, v):
        try:
            for step in range(1, 1000):  # noqa: B007
                v[1:-1, 1:-1] = mixed(u)
                u, v = v, u
        except KeyboardInterrupt:
            return step, u

    monkeypatch.setattr(queue, name, interrupted)
    steps, found = tw.jit(run)(grid(0), grid(1))
    u, v = grid(0), grid(1)
    for _ in range(steps):
        v[1:-1, 1:-1] = mixed(u)
        u, v = v, u
    assert steps > 10 and (found == u).all()


def test_an_interrupt_finds_no_kernel_queued_ahead_of_the_variables(monkeypatch):
    own, calls = queue.CallQueue.prepare, itertools.count()

    def prepare(*args):
        prepared = own(*args)
        if next(calls) == 5:
            raise KeyboardInterrupt
        return prepared

    def run(u):
        begun = 0
        try:
            for _ in range(1000):
                begun += 1
                u[1:-1] = (u[2:] + u[:-2] + u[1:-1]) // 3 + 1
        except KeyboardInterrupt:
            return begun

    monkeypatch.setattr(queue.CallQueue, "prepare", prepare)
    u = np.zeros(SHAPE, np.int32)
    assert tw.jit(run)(u) == u[300, 0] == 6


def test_explain_names_the_line_that_waits():
    text = tw.jit(branching_on_the_grid).explain(grid(0), grid(1), 5)
    assert "no waves: " in text.partition("if u[550, 9]")[2] and "ran together" not in text


def growing(u, v, steps):
    for step in range(steps):
        active = u[: 570 + step % 30]
        active[1:-1, 1:-1] = mixed(active)


@pytest.mark.parametrize("function", [in_place, with_new_arrays, growing])
def test_many_steps_take_the_memory_of_a_few(function, wave_runs):
    u, v, compiled = grid(0), grid(1), tw.jit(function)
    compiled(u, v, 40)
    tracemalloc.start()
    try:
        compiled(u, v, 40)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert bool(wave_runs) == (function is not growing)
    assert u.nbytes / 2 < peak < 6 * u.nbytes


def test_the_bits_do_not_depend_on_whether_waves_are_found(wave_runs, monkeypatch):
    def driven(u, steps):
        for step in range(steps):
            u[1:-1, 1:-1] = mixed(u) / 17
            u[0] = np.sin(u[1] * 100 + step)

    in_waves, whole = (np.random.default_rng(0).random(SHAPE, np.float32) for _ in range(2))
    tw.jit(driven)(in_waves, 40)
    found = len(wave_runs)
    monkeypatch.setattr(waves, "_wave_bytes", lambda: 1 << 30)  # as with very many threads
    tw.jit(driven)(whole, 40)
    assert len(wave_runs) == found > 0 and in_waves.tobytes() == whole.tobytes()


def test_a_field_may_have_floats_and_helpers(wave_runs):
    rng = np.random.default_rng(0)
    eta, depth = rng.random(SHAPE), 100 + rng.random(SHAPE)
    args = eta, np.zeros(np.add(SHAPE, (0, 1))), np.zeros(np.add(SHAPE, (1, 0))), depth, 5e3, 6
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    text = tw.jit(time_steps.shallow_water).explain(*ours)
    time_steps.shallow_water(*theirs)
    assert_alike(ours, theirs, 1000, largest)
    assert wave_runs and "ran together in waves" in text
