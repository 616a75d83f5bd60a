"""The benchmark programs give the same finite outcome on every run, and their ports agree with them."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.peers.ported_programs import PORTS
from benchmarks.workloads.programs import PROGRAMS
from benchmarks.workloads.shipped import SHIPPED


def arrays_in(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [array for item in value for array in arrays_in(item)]
    return [np.asarray(value)]


def arguments_of(name):
    return PROGRAMS[name].make(np.random.default_rng(0), "tiny")


def outcome(function, arguments):
    """Return the arrays that a function returns, and those of its arguments that it writes."""
    before = [array.copy() for array in arrays_in(arguments)]
    with np.errstate(all="raise"):
        result = function(*arguments)
    pairs = zip(arrays_in(arguments), before, strict=True)
    written = [array for array, old in pairs if array.tobytes() != old.tobytes()]
    return written if result is None else written + arrays_in(result)


def assert_same_and_finite(first, second):
    assert first
    for one, other in zip(first, second, strict=True):
        np.testing.assert_array_equal(one, other, strict=True)
        assert one.dtype.kind not in "fc" or np.isfinite(one).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_is_deterministic_and_finite(name):
    function = PROGRAMS[name].function
    assert_same_and_finite(outcome(function, arguments_of(name)), outcome(function, arguments_of(name)))


def test_the_equation_of_state_gives_the_published_check_values():
    salinity, temperature, pressure = np.array([35.0, 40.0]), np.array([25.0, 40.0]), np.full(2, 10_000.0)
    density, theta, _ = PROGRAMS["equation_of_state"].function(salinity, temperature, pressure, 0.0)
    assert density[0] == pytest.approx(1062.53817, abs=1e-5)
    assert theta[1] == pytest.approx(36.89073, abs=1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_function_is_deterministic_and_finite(name):
    function, make = SHIPPED[name]
    assert inspect.isfunction(function)
    first, second = (arrays_in(function(*make(np.random.default_rng(0), 300))) for _ in range(2))
    assert_same_and_finite(first, second)


def test_every_program_with_whole_array_work_has_a_port():
    assert set(PORTS) == {name for name, program in PROGRAMS.items() if program.kind != "nothing to gain"}


def test_the_ports_agree_with_their_programs():
    """Compiling the ports takes minutes, so a child process runs them as plain Python."""
    environment = {**os.environ, "NUMBA_DISABLE_JIT": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    child = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    assert child.stdout.split() == list(PORTS)


def compare_ports():
    for name, port in PORTS.items():
        expected = outcome(PROGRAMS[name].function, arguments_of(name))
        for got, want in zip(outcome(port, arguments_of(name)), expected, strict=True):
            bound = (1e-3 if want.dtype == np.float32 else 1e-6) * np.abs(want).max()
            np.testing.assert_allclose(got, want, rtol=0, atol=bound, err_msg=name, strict=True)
        print(name)


if __name__ == "__main__":
    compare_ports()
