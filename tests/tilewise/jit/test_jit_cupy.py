"""Functions of CuPy arrays under `tw.jit` give what CuPy gives."""

import copy
import functools
import re

import numpy as np
import pytest
from harness import SCALE
from hypothesis import assume, given, note, settings
from numpy_programs import HELPERS, programs
from same import assert_alike, defined, largest
from support import sample

import tilewise as tw
from benchmarks.suites.whole_programs import TIME_STEPS
from benchmarks.workloads.programs import PROGRAMS


def on_gpu(cupy, values):
    return [cupy.asarray(each) if type(each) is np.ndarray else each for each in values]


def on_host(value):
    """Each array of CuPy's becomes a list of a tag and its values, so that one of NumPy's is told from it."""
    if isinstance(value, dict):
        return {key: on_host(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [on_host(item) for item in value]
    return ["on the GPU", value.get()] if hasattr(value, "__cuda_array_interface__") else value


def assert_as_cupy(compiled, *args, slack=8, scale=abs):
    outcomes = []
    for function in (compiled, compiled.__wrapped__):
        own = copy.deepcopy(args)
        outcomes.append(on_host([function(*own), own]))
    assert_alike(*outcomes, slack, scale)


@pytest.mark.parametrize("name", [name for name, each in PROGRAMS.items() if each.kind == TIME_STEPS])
def test_time_steps_run_as_kernels(cupy, regions, name):
    args = on_gpu(cupy, PROGRAMS[name].make(np.random.default_rng(0), "tiny"))
    assert_as_cupy(tw.jit(PROGRAMS[name].function), *args, slack=64, scale=largest)
    assert regions


def test_cupy_runs_what_has_no_kernel_on_the_current_stream(cupy, regions):
    def function(image, table, gain):
        out = cupy.zeros(image.shape, cupy.float32)
        out[1:-1] = table[image[2:]] * gain - image[:-2]
        out[out < 50] = 0
        image += 1
        ordered = cupy.sort(out * 2 + 1, axis=1)
        return {"out": out, "top": image[0], "peak": (ordered / 2 - out).max(), "ramp": cupy.arange(3)}

    compiled = tw.jit(function)
    for seed in range(3):
        with cupy.cuda.Stream(non_blocking=True):
            args = on_gpu(cupy, [sample((33, 47 + seed), np.uint8, seed), np.arange(256, dtype="f"), 0.5])
            assert_as_cupy(compiled, *args)
    assert regions


def test_a_write_to_a_view_is_seen_through_another(cupy, regions):
    def function(a, b):
        a[...] = 2 * a + 1
        return b * b + b

    def outcome(function):
        whole = cupy.arange(100.0)
        return on_host([function(whole[:60], whole[::-1][:60]), whole])

    assert_alike(outcome(tw.jit(function)), outcome(function))
    assert regions


@pytest.mark.parametrize(
    "body",
    [
        "x[i * 3 + 40] = v * 2 + 1",  # CuPy wraps these indices, which are all different.
        "numpy.add.at(x, i % 7 - 60, v * v + 1)",
        "return np.bincount(i, v * v + 1), np.bincount(i % 5 + 1, minlength=9)",
        "return np.cumsum(v * 2) + 1, (i * 2).cumprod(), np.isin(i * 2, i[:3])",
        "return (x[:, None] * v) @ v, np.einsum('i,j->j', x + 1, v), np.convolve(x * 2, v[:3], 'same')",
    ],
)
def test_scans_and_scatters_give_what_cupy_gives(cupy, forced, regions, body):
    function = defined(f"def f(x, i, v):\n    {body}\n", np=cupy, numpy=np)
    args = on_gpu(cupy, [sample(50, np.float64), np.arange(30), sample(30, np.float64, 1)])
    assert_as_cupy(tw.jit(function), *args, slack=64, scale=largest)
    assert regions


def test_numpy_still_refuses_an_array_on_the_gpu(cupy):
    for function in (lambda x: np.asarray(x * 2 + 1), lambda x: x * 2 + np.ones(5)):
        with pytest.raises(TypeError):
            tw.jit(function)(cupy.ones(5))


# Of equal indices, CuPy writes any one.
WRITE_BY_INDEX = re.compile(r"astype\(int\) % .*\] \W*= |\.put")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_random_programs_give_the_same(cupy, forced):
    @settings(max_examples=round(40 * SCALE))
    @given(programs())
    def run(program):
        source, arguments = program
        note(source)
        assume(not WRITE_BY_INDEX.search(source))
        function = defined(source, **HELPERS, np=cupy)
        ours, theirs = (on_gpu(cupy, arguments(0)) for _ in range(2))
        try:
            exact, rounded, magnitude = function(*theirs)
        except Exception:  # CuPy lacks some of NumPy.
            assume(False)
        found = tw.jit(function)(*ours)
        assert_alike(on_host([found[0], ours]), on_host([exact, theirs]), 0)
        bound = functools.partial(np.maximum, cupy.asnumpy(magnitude))
        assert_alike(on_host(found[1]), on_host(rounded), 4, bound)

    run()
