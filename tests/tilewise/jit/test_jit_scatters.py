"""Writes by index and counts under `tw.jit` write, return and raise what NumPy does."""

import copy

import numpy as np
import pytest
from same import assert_alike, assert_as_numpy, defined, largest

import tilewise as tw

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def operands(seed=0, count=90):
    """A vector and a matrix to write, indices for their axes, and values whose sums are exact."""
    rng = np.random.default_rng(seed)
    x, m, v = (rng.integers(-40, 40, shape) / 4 for shape in (20, (20, 7), count))
    return x, m, rng.integers(-20, 20, count), rng.integers(0, 7, count), v


def jitted(body):
    return tw.jit(defined(f"def f(x, m, i, j, v, k=3):\n    {body}\n", tw=tw))


def outcome(function, args):
    try:
        return function(*args), args
    except Exception as error:
        return type(error).__name__, str(error), args


def assert_same_outcome(compiled, *args):
    assert_alike(*(outcome(f, copy.deepcopy(args)) for f in (compiled, compiled.__wrapped__)), 0)


IN_ONE_REGION = [
    "x[i] = v * 2",
    "x[i[::-1]] = v; return x + 1",
    "x[i] += v",
    "x[i] = x[j] + 1",
    "m[i, j] = v",
    "m[i, j] *= v",
    "m[i] = v[:, None]",
    "m[i, k] = v",
    "m[i, 1:] += 2",
    "m[::-2, j] = v",
    "m.T[j, i] = k",
    "m[i[:, None], j] = v",
    "j[j] = j[::-1]",
    "y = x * 2; w = y[2:]; w[j] = v; return y, w",
    "y = np.zeros((20, 7), 'u1'); y[i, j] = i * 30; return y",
    "z = m * 1j; z[i, j] = v + 2j; z.real[j, j] = v; return z",
    "t = x.astype(int).astype('M8[s]'); t[i] = j.astype('M8[m]'); return t",
    "np.add.at(x, i, v); np.add.at(x, j, 1)",
    "np.add.at(x, i, x[j])",
    "np.subtract.at(x, i, j.astype('u1')); np.subtract.at(x, j, v > 0)",
    "np.subtract.at(m, (i, j), v); return m.sum(0)",
    "np.add.at(m, (slice(1, None), j), v)",
    "np.minimum.at(m, i, v[:, None]); np.maximum.at(x, i, np.where(v > 9, np.nan, v))",
    "y = np.zeros(20, 'i1'); np.add.at(y, i, j * 50); np.subtract.at(y, j, 200); return y",
    "y = np.zeros(20, bool); np.maximum.at(y, i, v > 5); return y",
    "y = x + 1j; np.add.at(y, i, v * (2 - 1j)); return y",
    "np.put(m, i, v); x.put(j, 5)",
    "np.put_along_axis(m, j[:40].reshape(20, 2), v[:2], 1)",
    "return np.bincount(j), np.bincount(j, v), np.bincount(j, v * v, minlength=k + 9)",
    "return np.bincount(j * 2 + (v > 0), minlength=14), np.bincount(v > 0, j, 2)",
    "return np.histogram(v), np.histogram(v * 2, 20 + k, (-k, 7.5)), np.histogram(i, [-5, 0, k])",
    "return np.histogram(v.astype('f4'), 7, (-k / 2, k), weights=v), np.histogram(j, 3, (j.min(), k))",
    "return tw.scatter('sum', m, j, v * 2, axis=1) is m, tw.scatter('set', x, i, k) + 1",
]


@pytest.mark.parametrize("body", IN_ONE_REGION)
def test_a_write_or_a_count_is_one_region(body, forced, regions):
    compiled = jitted(body)
    for seed, count in enumerate((90, 77)):
        assert_as_numpy(compiled, *operands(seed, count), slack=0)
    assert len(regions) == 2
    assert "NumPy:" not in compiled.explain(*operands())


@pytest.mark.parametrize(
    "body",
    [
        "x += 1; x[i * 2] = v; m += 1",
        "np.add.at(x, j, v); np.add.at(m, (i, j + 1), v)",
        "y = x + 1; y[i * 2] = 0; m += 1",
        "m[1:, :3][j, j] = v",
        "np.put(x, j * 4, v)",
        "np.put(x, j, v[:4])",
        "np.put(m.T, i, v)",
        "x[i] = v[1:]",
        "x[v] = 1",
        "j[i] = 2**70",
        "j[i] = (v * np.nan).max()",
        "np.add.at(j, i, v)",
        "y = np.zeros(3, 'f2'); np.add.at(y, j % 3, np.float16(300.5)); return y",
        "np.broadcast_to(x, (2, 20))[0, i] = v",
        "x[1:] += 1; x[i] = v; x[:3] = x[4]; np.add.at(x, j, v)",
        "x[j[:20]] = x[::-1]; j[j[:7]] = j[1:8]",
        "m[i[::-1], j[::-1]] = v[::-1]",
        "x[i.reshape(9, 10).T] = v.reshape(9, 10).T",
        "x[(i + 0).reshape(9, 10)[::-1, ::-1]] = (v + 0).reshape(9, 10)[::-1, ::-1]",
        "m[i[::-1], 0] = v[::-1]",
        "return np.bincount(i)",
        "return np.bincount(i.astype('i1') * 1, minlength=300)",
        "return np.bincount(j * 2, v, minlength=3)",
        "return np.bincount(j, v[:1])",
        "return np.bincount(j[:0], minlength=k), np.bincount(j, minlength=-k)",
        "return np.histogram(v / 0)",
        "return np.histogram(v, 4, (k, -k))",
        "return np.histogram(v * 0), np.histogram(v[:0])",
        "return np.histogram(v, x)",
        "e = np.sort(x); return np.histogram(v * 2, e)[1] is e",
        "tw.scatter('set', x, i * 2, v)",
        "tw.scatter('sum', x, j[:20], x)",
    ],
)
def test_errors_and_odd_cases_are_those_of_numpy(body, forced):
    assert_same_outcome(jitted(body), *operands())


def test_a_sum_leaves_a_negative_zero_that_it_does_not_touch(forced):
    x, *others = operands()
    x[:] = -0.0
    jitted("np.add.at(x, j, v)")(x, *others)
    assert np.signbit(x[7:]).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", [float, np.float32, np.float64])
def test_values_on_the_edges_of_a_changing_range_go_to_numpys_bins(dtype, kind, forced, regions):
    compiled = tw.jit(lambda x, bins, ends: np.histogram(x, bins, ends))
    for low, high in np.sort(np.random.default_rng(0).normal(0, 9, (8, 2))):
        edges = np.linspace(low, high, 31).astype(dtype)
        x = np.concatenate([edges, np.nextafter(edges, 99), np.nextafter(edges, -99)])
        assert_as_numpy(compiled, x, 30, (kind(low), kind(high)), slack=0)
    assert len(regions) == 8


def test_work_on_a_selection_that_numpy_has_made_is_a_region(forced, regions):
    assert_as_numpy(jitted("return np.sort(v[v > -9] * 2 + 1)"), *operands(), slack=0)
    assert len(regions) == 2  # the mask, and the arithmetic


def test_a_length_that_the_region_computes_starts_another_region(forced, regions):
    compiled = jitted("n = j * j + k; return np.bincount(n, v) / np.bincount(n)")
    assert_as_numpy(compiled, *operands(), slack=0)
    assert len(regions) == 2


@pytest.mark.parametrize(
    ("body", "is_kernel"),
    [
        ("return np.bincount(j, v)", True),
        ("return np.histogram(v, 50)", True),
        ("np.add.at(m, (i, j), v)", True),
        ("np.add.at(x, i, 1)", True),
        ("x[i] = np.sqrt(v * v + 1)", True),
        ("x[i] = v", False),
        ("np.add.at(x, i, v)", False),
        ("m[i, 1:] = v[:, None]", False),
        ("y = np.zeros((2000, 2000)); np.add.at(y, (i, j), v); return y[:9]", True),
        ("return np.bincount(j[:5000], v[:5000])", False),
        ("y = np.zeros(len(v)); np.add.at(y, j, v); return y", False),
    ],
)
def test_a_scatter_is_a_kernel_only_where_it_pays(body, is_kernel, regions):
    assert_as_numpy(jitted(body), *operands(count=300_000), scale=largest)
    assert bool(regions) == is_kernel
