"""Whole programs under `tw.jit` give NumPy's answer."""

import functools

import numpy as np
import pytest
from conftest import need
from harness import SCALE
from hypothesis import given, note, settings
from numpy_programs import HELPERS, programs
from same import assert_alike, assert_as_numpy, defined, largest

import tilewise as tw
from benchmarks.workloads.functions import CASES
from benchmarks.workloads.programs import PROGRAMS
from tilewise.jit.frames import JitCall

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def check(source, arguments):
    """The second call has other values, and finds the regions that the first one has built."""
    function = defined(source, **HELPERS)
    compiled = tw.jit(function)
    for seed in (0, 1):
        ours, theirs = arguments(seed), arguments(seed)
        with np.errstate(all="ignore"):
            (exact, rounded, magnitude), found = function(*theirs), compiled(*ours)
        assert_alike((found[0], ours), (exact, theirs), 0)
        assert_alike(found[1], rounded, 4, functools.partial(np.maximum, magnitude))


def test_random_programs_give_the_same(either_mode, regions):
    have_kernels = []

    @settings(max_examples=round(150 * SCALE))
    @given(programs())
    def run(program):
        note(program[0])
        earlier = len(regions)
        check(*program)
        have_kernels.append(len(regions) > earlier)

    run()
    assert not JitCall.is_forced or sum(have_kernels) >= 0.9 * len(have_kernels)


@pytest.mark.parametrize("name", CASES)
def test_everyday_functions_run_unchanged(name, forced, regions):
    function, make = CASES[name]
    compiled = tw.jit(function)
    for seed, size in enumerate((20_000, 20_000, 1000)):
        args, kwargs = make(np.random.default_rng(seed), size)
        assert_as_numpy(compiled, *args, slack=64, scale=largest, **kwargs)
    assert regions


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_benchmarks_programs_run_unchanged(name, forced):
    program = PROGRAMS[name]
    assert_as_numpy(
        tw.jit(program.function), *program.make(np.random.default_rng(0), "tiny"), slack=64, scale=largest
    )


@pytest.mark.parametrize("share", range(4))
def test_functions_that_packages_ship_give_their_own_answer(share, either_mode, regions, subtests):
    need("sklearn"), need("skimage")
    from benchmarks.workloads.shipped import SHIPPED

    assert len(SHIPPED) >= 60
    for name in list(SHIPPED)[share::4]:
        function, make = SHIPPED[name]
        with subtests.test(name):
            args = make(np.random.default_rng(0), 2000 if JitCall.is_forced else 200_000)
            assert_as_numpy(tw.jit(function), *args, slack=4096, scale=largest)  # Statistics cancel.
    assert regions
