"""Whole programs under `tw.jit` give NumPy's answer, or are refused."""

import numpy as np
import pytest
from harness import SCALE
from hypothesis import given, note, settings
from numpy_programs import programs
from same import assert_alike, assert_as_numpy

import tilewise as tw
from benchmarks.functions import CASES


def check(source, arguments):
    """Whether the program ran. The second call has other values, and is served by the first one's trace."""
    exec(source, scope := {"np": np})
    compiled = tw.jit(scope["f"])
    for seed in (0, 1):
        ours, theirs = arguments(seed), arguments(seed)
        with np.errstate(all="ignore"):
            expected = scope["f"](*theirs)
            try:
                found = compiled(*ours)
            except tw.Unimplemented:
                assert_alike(ours, arguments(seed), 0, "arguments")
                return False
        assert_alike(found, expected, 64 if "sum(" in source or "mean(" in source else 4)
        assert_alike(ours, theirs, 0, "arguments")
    return True


def test_random_programs_give_the_same_or_are_refused_and_mostly_the_same():
    outcomes = []

    @settings(max_examples=round(150 * SCALE))
    @given(programs())
    def run(program):
        note(program[0])
        outcomes.append(check(*program))

    run()
    assert sum(outcomes) >= 0.9 * len(outcomes)


@pytest.mark.parametrize("name", [name for name in CASES if name != "power_to_db"])
def test_everyday_functions_run_unchanged(name):
    function, make = CASES[name]
    compiled = tw.jit(function)
    for seed, size in enumerate((20_000, 20_000, 1000)):
        args, kwargs = make(np.random.default_rng(seed), size)
        assert_as_numpy(compiled, *args, slack=64, **kwargs)


def test_the_one_on_complex_numbers_is_refused():
    function, make = CASES["power_to_db"]
    args, kwargs = make(np.random.default_rng(0), 1000)
    with pytest.raises(tw.Unimplemented, match=r"complex64 is not traced; use real numbers"):
        tw.jit(function)(*args, **kwargs)
