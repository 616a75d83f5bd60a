"""Every engine computes the operations on complex numbers and on times, special values included."""

import itertools

import numpy as np
import pytest
from support import fetch, put

import tilewise as tw
from tilewise.primitives.ops import complexes, times

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def run(engine, operation, *arrays):
    graph = tw.Graph(engine)
    memories = [put(engine, array) for array in arrays]
    graph.output(operation(*(graph.input(memory.desc) for memory in memories)))
    return fetch(graph.compile().execute(*memories))


@pytest.mark.parametrize(
    ("operation", "ufunc"),
    [(complexes.sqrt, np.sqrt), (complexes.divide, np.divide), (complexes.power, np.power)],
)
def test_complex_numbers(engine, operation, ufunc):
    parts = [0.0, -0.0, 0.3, -0.3, 1.0, 2.0, -5.0, np.inf, np.nan]
    operands = np.array(list(itertools.product(parts, repeat=4)), np.float32).reshape(-1, 2, 2)
    pairs = [operands[:, n].copy() for n in range(ufunc.nin)]
    found = run(engine, lambda *xs: complexes.interleave(operation(*map(complexes.split, xs))), *pairs)
    expected = ufunc(*(x.view(np.complex64) for x in pairs)).view(np.float32)
    np.testing.assert_allclose(found, expected, 1e-3)


def test_times(engine):
    ticks = [0, 7, -7, 1000, times.NOT_A_TIME]
    a, b = np.array(list(itertools.product(ticks, repeat=2))).T.copy()
    found = run(engine, lambda x, y: times.maximum(times.subtract(x, times.rescale(y, 1, 60)), x), a, b)
    a, b = a.view("m8[m]"), b.view("m8[s]").astype("m8[m]")
    np.testing.assert_array_equal(found, np.maximum(a - b, a).view(np.int64))
