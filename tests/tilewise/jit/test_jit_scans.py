"""Scans, windows, sets and sums of products under `tw.jit` give NumPy's values, types and layouts."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from same import assert_alike, defined, largest
from support import sample

import tilewise as tw
from tilewise.jit import prepared

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def operands(length=50, order="C"):
    gaps = sample(length, np.float32, 1)
    gaps[[0, 7, 30]] = np.nan
    matrix = np.asarray(sample((21, length), np.float64, 2), order=order)
    return sample(length, np.float64), gaps, matrix, sample(length, np.int8, 3)


def jitted(body):
    source = f"def f(x, g, m, n, k=20):\n    return {body},\n"
    return tw.jit(defined(source, tw=tw, windows=sliding_window_view))


def assert_same(compiled, *args):
    found, expected = compiled(*args), compiled.__wrapped__(*args)
    assert_alike(found, expected, 32, largest)
    assert [np.squeeze(x).strides for x in found] == [np.squeeze(x).strides for x in expected]


IN_ONE_REGION = [
    "np.cumsum(m * 2, 0) + 1, m.cumsum(), np.cumsum(n), np.cumprod(n, dtype='i2'), np.cumsum(x > 0)",
    "np.nancumsum(g), np.nancumprod(g / 9), np.cumulative_sum(m, axis=1, include_initial=True)",
    "np.maximum.accumulate(m, 1) - m, np.fmin.accumulate(g), np.minimum.accumulate(g[1:])",
    "np.cumsum(m + 1j * x, 1), np.add.accumulate(g[8:20] * 1j)",
    "np.hypot.outer(x, n), np.less.outer(m, n[:3]), np.subtract.outer(n, n)",
    "np.isin(n, [1, 5, k]), np.isin(m, x, invert=True), np.isin(g, g), np.isin(n * 2, n)",
    "windows(x, k).mean(-1), windows(g, k).std(axis=1, ddof=1), np.nanmax(windows(g, k), 1)",
    "windows(n * 3, 12).sum(-1), windows(m * 2, 9, 0).min(-1, keepdims=True), windows(x, 3).var(1)",
    "windows(m, (k, 10)).max((2, 3)), windows(m, (9, 9)).mean((-2, -1)), windows(x, k)[::2].sum(1)",
    "np.convolve(x * 2, [1, 2, 1], 'same'), np.correlate(n, [k, 3], 'full'), np.convolve(np.hanning(20), g)",
    "(m * m) @ x, np.dot(x, np.exp(m.T / 99)), np.inner(m + 1, n), n @ n",
    "np.einsum('ij,ij->i', m, m + 1), np.einsum('ij,j->ji', m, x), np.einsum('i,i', x, n), np.vecdot(m, x)",
    "tw.scan('sum', n * 2, reverse=True) + 1, tw.rolling('mean', g * 2, k, min_count=2, dtype='f16') - g",
]


@pytest.mark.parametrize("body", IN_ONE_REGION)
def test_each_is_one_region_for_any_length(body, forced, regions, monkeypatch):
    compiled, builds, build = jitted(body), [], prepared.build_variant
    monkeypatch.setattr(prepared, "build_variant", lambda *args: builds.append(0) or build(*args))
    for length in (50, 61):
        assert_same(compiled, *operands(length))
    assert len(regions) == 2 and len(builds) == 1
    assert "NumPy:" not in compiled.explain(*operands())
    assert_same(compiled, *operands(order="F"))


@pytest.mark.parametrize(
    "body",
    [
        "np.cumsum(g.astype('f2')), np.cumsum(x[0] * 2), np.cumsum(x[:0] * 2), np.cumsum(x, 0, None, x * 0)",
        "np.einsum('ii->i', m[:, :21] * 2), np.einsum('ij,kj', m, m + 1), np.einsum('ij->ji', m + 1)",
        "np.convolve(np.tile(x, 2), np.tile(x, 3)), np.convolve(x > 0, x < 0), (m + 1) @ m.T",
        "windows(x, k).sum(1, where=x[:k] > 0), windows(x * 2, k).sum(0), windows(x * 2, k).max(1)",
        "np.pad(np.einsum('i,i', n, n), 2), np.isin(n, []), np.isin(n, n.astype('u8')), np.isin(x[0] * 2, x)",
    ],
)
def test_odd_cases_are_those_of_numpy(body, forced):
    assert_same(jitted(body), *operands())


def test_a_later_vector_may_be_shorter_than_the_weights(forced):
    compiled = jitted("np.convolve(x * 2, n, 'valid'), np.correlate(x * 2, n, 'same')")
    for length in (50, 20):
        assert_same(compiled, sample(length, np.float64), None, None, sample(30, np.int8))


@pytest.mark.parametrize(
    ("body", "is_kernel"),
    [
        ("np.cumsum(x)", True),
        ("windows(x, k).mean(1)", True),
        ("np.convolve(x, x[:9])", True),
        ("(m * m) @ x", True),
        ("m @ (x + 1)", False),
        ("np.cumsum(x[:2000])", False),
        ("tw.scan('sum', x)", False),
    ],
)
def test_a_kernel_runs_only_where_it_pays(body, is_kernel, regions):
    found, expected = (f(*operands(100_000)) for f in (jitted(body), jitted(body).__wrapped__))
    assert_alike(found, expected, 4096, largest)
    assert bool(regions) == is_kernel


def test_a_product_stays_zero_however_large_the_rest(forced, regions):
    for body in ("np.cumprod(x + 0)", "(x + 0).prod()", "np.nanprod(x * 1), np.multiply.accumulate(x)"):
        compiled = jitted(body)
        assert_same(compiled, np.arange(3000.0), None, None, None)
        regions.clear()
        assert np.allclose(compiled(np.full(3000, 1.001), None, None, None)[0].max(), 1.001**3000) and regions
