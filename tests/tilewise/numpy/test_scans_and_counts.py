"""NumPy's scans, windows, products and counts in fused functions, against NumPy itself."""

import warnings

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view as windows
from support import assert_same, fetch, put, sample

import tilewise as tw


def check(function, *args, rtol=0.0):
    """Compare values and types. `fuse` has NumPy's types wherever these tests call this."""
    with warnings.catch_warnings(action="ignore"):
        expected = function(*args)
    found = tw.fuse(function)(*args)
    for x, y in zip(*(r if isinstance(r, tuple) else [r] for r in (found, expected)), strict=True):
        assert x.dtype == y.dtype and x.shape == y.shape
        if rtol:
            np.testing.assert_allclose(x, y, rtol=rtol)
        else:
            np.testing.assert_array_equal(x, y)


def with_nans(shape, dtype=np.float64):
    x = sample(shape, dtype)
    x[..., :2] = x[..., 30:52] = np.nan
    x[..., 60] = np.inf
    return x


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: (x.cumsum(), np.cumsum(x, 0, np.float64), x.T.cumprod(-1)), sample((3, 7))),
        (
            lambda x: (x.cumsum(1), np.add.accumulate(x > 0), np.multiply.accumulate(x)),
            sample((3, 7), np.int8),
        ),
        (lambda x: (np.nancumsum(x), np.nancumprod(x[:, :8], 1)), with_nans((2, 70))),
        (
            lambda x: (np.fmin.accumulate(x), np.fmax.accumulate(x), np.maximum.accumulate(x[2:])),
            with_nans(70),
        ),
        (
            lambda x: (np.logical_and.accumulate(x, 1), np.logical_or.accumulate(x < 3)),
            sample((5, 30), np.uint8),
        ),
        (lambda x: np.cumulative_sum(x, axis=-1, include_initial=True), sample((3, 7), np.int32)),
        (lambda x: np.cumulative_prod(x, include_initial=True), sample(0)),
        (lambda x: (np.cumsum(x), np.cumulative_sum(x)), np.array(2.0)),
        (
            lambda x: (np.subtract.outer(x, x[0]), np.greater.outer(x[0], x[1]), np.add.outer(2.0, x)),
            sample((2, 3), float),
        ),
    ],
)
def test_scans_and_outer_methods(function, x):
    check(function, x)


REDUCTIONS = "sum mean var std min max nansum nanmean nanvar nanstd nanmin nanmax".split()


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_long_window_rolls(name):
    options = {"ddof": 1} if name[-3:] in ("var", "std") else {"keepdims": True}

    def function(x):
        return getattr(np, name)(windows(x, 18, axis=1), -1, **options)

    x = with_nans((3, 90))
    check(function, x, rtol=1e-13)
    assert "rolling" in "".join(kernel.name for kernel in tw.fuse(function).compile(x).kernels)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
def test_windows_of_integers_are_exact(dtype):
    x = np.random.default_rng(0).integers(
        0, np.iinfo(dtype).max // (1 if dtype is np.uint8 else 32), (23, 31), dtype
    )
    check(lambda x: (windows(x, 17, 0).min(-1), windows(x, (4, 5)).max((2, 3))), x)
    check(lambda x: windows(x, (3, 9)).sum((-1, -2)).astype(np.int64), x)
    assert "reduce" not in "".join(
        k.name for k in tw.fuse(lambda x: windows(x, 20, 1).sum(2)).compile(x).kernels
    )


def test_a_window_of_integers_saturates_as_any_sum_does():
    x = np.repeat(np.array([2**62, 1, -(2**62)]), 20)
    exact = [sum(x[n : n + 18].tolist()) for n in range(43)]
    found = tw.fuse(lambda x: windows(x, 18).sum(-1))(x)
    assert found.tolist() == [min(max(total, -(2**63)), 2**63 - 1) for total in exact]


def test_jit_rolls_windows_of_any_length_of_array(forced, regions):
    def function(x):
        return windows(x, 20).max(-1), windows(x * 0.5, 20).mean(-1)

    jitted = tw.jit(function)
    for length in (50, 51, 70):
        x = sample(length, np.int64)
        for found, expected in zip(jitted(x), function(x), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)
    assert len(regions) == 3


def test_other_reductions_of_windows_stay_direct():
    def function(x):
        return windows(x, 3).sum(-1), windows(x, 20).sum(0), windows(x, 20)[::2].max(1)

    check(function, sample(50))
    assert "rolling" not in "".join(k.name for k in tw.fuse(function).compile(sample(50)).kernels)


@pytest.mark.parametrize("mode", ["valid", "same", "full"])
def test_convolutions(mode):
    def function(a, v):
        return np.convolve(a, v, mode), np.correlate(a, v, mode), np.correlate(v, a, mode)

    check(function, sample(40), np.array([np.inf, 2, -3, 1]))
    check(lambda a, v: np.convolve(a, v, mode), sample(3, np.int32), sample(3, np.int32, 1))
    check(lambda a: np.convolve(a, [0.5], mode), sample(5))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b: (np.exp(a * 0) @ b, b @ a.T, np.inner(a, b), np.vecdot(a, b)), [(7, 40), (40,)]),
        (lambda a, b: a @ b, [(2, 7, 40), (2, 40, 1)]),
        (lambda a, b: (np.vdot(a, b), np.linalg.vecdot(a, b, axis=0)), [(7, 40), (7, 40)]),
        (lambda a, b: (np.einsum("ij,ij->i", a, b), np.einsum("ba,ba", a, b)), [(7, 40), (1, 40)]),
        (lambda a, b: np.einsum("...ij, ...j -> ...i", a, b), [(3, 2, 7, 40), (2, 40)]),
        (
            lambda a, b: (np.einsum("i,ij,j", a[:, 0], a, b), np.einsum("j,i", b, b), np.einsum("ji", a)),
            [(7, 40), (40,)],
        ),
        (lambda a, b: np.einsum("nc,dc->dn", a, b), [(40, 3), (5, 3)]),
    ],
)
def test_products_that_memory_bounds(function, shapes):
    check(function, *(sample(shape, seed=seed) for seed, shape in enumerate(shapes)))


def test_a_product_of_integers_is_not_narrowed_early():
    x = np.full((2, 20), 200, np.uint8)
    assert tw.fuse(lambda x: x @ x[0] / 1000)(x).tolist() == [800, 800]


def on_and_beside(edges):
    return np.concatenate([edges, np.nextafter(edges, np.inf), np.nextafter(edges, -np.inf)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_histogram_puts_edges_where_numpy_does(dtype):
    rng = np.random.default_rng(0)
    given = tw.fuse(lambda x, low, high: np.histogram(x, 37, (low, high)))
    found_range = tw.fuse(lambda x: np.histogram(x, 37))
    for _ in range(40):
        low = float(rng.normal() * 10.0 ** rng.integers(-2, 3))
        high = low + float(rng.uniform(0.1, 3) * 10.0 ** rng.integers(-1, 4))
        x = on_and_beside(np.histogram_bin_edges(np.zeros(0, dtype), 37, (low, high)))
        x = np.append(x, dtype([np.nan, np.inf, -np.inf]))
        np.testing.assert_equal(given(x, low, high), np.histogram(x, 37, (low, high)))
        x = on_and_beside(np.histogram_bin_edges(dtype([low, high]), 37)).clip(low, high)
        np.testing.assert_equal(found_range(x), np.histogram(x, 37))
    np.testing.assert_equal(found_range(np.ones_like(x)), np.histogram(np.ones_like(x), 37))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: np.histogram(x, 8, (-16, 16), weights=w),
        lambda x, w: np.histogram(w, 7, (0, 10.5), density=True),
        lambda x, w: np.histogram(x, [-10, -1, 0, 0, 7, 7]),
        lambda x, w: np.histogram(w, np.arange(-9, 30, 3.0), weights=x, density=True),
        lambda x, w: np.histogram(x.astype(np.int64) + 2**60, 2, (2**60 - 1024, 2**60)),
        lambda x, w: (np.bincount(abs(x[0]), minlength=25), np.bincount(x[1] > 0, w[1], 2)),
    ],
)
def test_counts(function):
    check(function, sample((3, 50), np.int16), sample((3, 50), seed=1), rtol=1e-15)


def test_a_histogram_is_one_scatter_and_serves_any_length(engine, traces):
    fused = tw.fuse(lambda x: np.histogram(x * 2, 16, (-32, 32))[0])
    for length in (100, 333):
        x = sample(length)
        assert fetch(fused(put(engine, x))).tolist() == np.histogram(x * 2, 16, (-32, 32))[0].tolist()
    assert len(traces) == 1
    assert sum("mul" in kernel.name for kernel in fused.compile(put(engine, x)).kernels) == 1


def test_isin():
    x, many = with_nans((2, 70), np.float32), np.append(np.arange(-18.0, 20, 2), np.nan)
    check(lambda x: (np.isin(x, [3, np.nan, -7]), np.isin(x, many[::-1], invert=True), np.isin(x, [])), x)
    check(lambda x, few, many: (np.isin(x, few), np.isin(x, many)), x, sample((2, 3), np.int8), many)
    check(lambda x: np.isin(x, [0.1, 0.5]), np.float32([0.1, 0.5]))
    check(lambda x, a, b: np.isin(x, [a, b]), np.array([0.1, 0.2, 0.3]), 0.1, 0.3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, i: x @ x, "two matrices"),
        (lambda x, i: np.einsum("ij,jk", x, x), "two matrices"),
        (lambda x, i: np.einsum("ii", x), "diagonal"),
        (lambda x, i: np.einsum("ij,j->k", x, i), "does not follow"),
        (lambda x, i: np.einsum("i,j", x, i), "do not fit"),
        (lambda x, i: np.vecdot(x, i[:1]), "20 and 1 elements"),
        (lambda x, i: np.convolve(x.ravel(), x.ravel()), "beyond 64 weights"),
        (lambda x, i: np.convolve(i, i, "middle"), "mode is"),
        (lambda x, i: np.cumulative_sum(x), "an axis must be given"),
        (lambda x, i: np.bincount(i), "pass a minlength"),
        (lambda x, i: np.bincount(i, minlength=5), "out of range"),
        (lambda x, i: np.bincount(i - 30, minlength=50), "out of range"),
        (lambda x, i: np.bincount(i, x[0, :1], 50), "the weights have shape"),
        (lambda x, i: np.histogram(x, "auto"), "depends on values"),
        (lambda x, i: np.histogram(x, 4, (1, 0)), "max must be larger"),
        (lambda x, i: np.histogram(x / 0), "must be finite"),
        (lambda x, i: np.histogram(x, i[::-1]), "must rise"),
        (lambda x, i: np.isin(x, i[::-1]), "to be sorted"),
    ],
)
def test_what_is_refused(function, message):
    with pytest.raises(tw.Error, match=message):
        tw.fuse(function)(sample((20, 20)), np.arange(20))


def assigns_rows(x, i, v):
    x[i] = v * 2
    return x.sum(0)


def assigns_through_slices(x, i, v):
    x[i, 1:] = v[:, :1]
    x[::2, i % 4] = -1
    return x[i] + 0


def adds_by_index(x, i, v):
    x[i, i % 4] += v[:, 0]
    y = x + 1
    y[[0, -1]] = v[0]
    return y


@pytest.mark.parametrize("function", [assigns_rows, assigns_through_slices, adds_by_index])
def test_an_assignment_by_indices_writes_as_numpy_does(engine, function):
    x, picks, values = sample((9, 4)), np.array([3, -1, 3, 0, 5]), sample((5, 4), seed=1)
    target = put(engine, x)
    found = tw.fuse(function)(target, put(engine, picks), put(engine, values))
    assert_same(found, function(x, picks, values))
    assert_same(target, x)


@pytest.mark.parametrize("key", [lambda x: 0, lambda x: slice(1, 3), lambda x: x > 0])
def test_any_other_assignment_is_refused(key):
    x = sample(5)
    with pytest.raises(tw.InvalidArguments, match="assigns only by an array of indices"):
        tw.fuse(lambda a: a.__setitem__(key(a), 1))(x)
    assert_same(x, sample(5))
