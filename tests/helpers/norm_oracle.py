"""Batch norm, group norm and their gradients in 60 digits, each with the error that the manual allows.

`groups` is None for a batch norm. A bound is in units of `u`, and holds before a result is rounded.
"""

import decimal
import math

import numpy as np

precisely = decimal.Context(prec=60)


def _decimals(values):
    return np.vectorize(lambda x: decimal.Decimal(float(x)), [object])(values)


def _rows(values, groups):
    """A matrix with a row for each mean."""
    if groups is None:
        return values.swapaxes(0, 1).reshape(values.shape[1], -1)
    return values.reshape(len(values) * groups, -1)


def _elements(rows, shape, groups):
    """The inverse of `_rows`."""
    if groups is None:
        return rows.reshape(shape[1], shape[0], *shape[2:]).swapaxes(0, 1)
    return rows.reshape(shape)


def _per_element(vector, shape, groups):
    column = _decimals(vector).reshape(-1, *[1] * (len(shape) - 2))
    return _rows(np.broadcast_to(column, shape), groups)


def _mean(rows):
    return rows.sum(1, keepdims=True) / rows.shape[1]


def _normalized(x, groups, eps):
    """The normalised rows, and the mean, the variance and the reciprocal standard deviation of each."""
    rows = _rows(_decimals(x), groups)
    shifted = rows - rows[:, :1]  # A constant row is then exactly zero.
    centred = shifted - _mean(shifted)
    variance = _mean(centred * centred)
    factor = 1 / np.sqrt(variance + decimal.Decimal(eps))
    return centred * factor, _mean(rows), variance, factor


def _levels(count):
    return decimal.Decimal(math.log2(count) + 2)


def forward(x, groups, weight, bias, eps):
    """The pairs (exact, bound) for the result, the means and the variances."""
    with decimal.localcontext(precisely):
        z, mean, variance, _ = _normalized(x, groups, eps)
        w, b = (_per_element(vector, x.shape, groups) for vector in (weight, bias))
        levels = _levels(z.shape[1])
        dst = z * w + b, (levels + 6) * (abs(w) * (abs(z) + 1) + abs(b))
        mean_size = _mean(abs(_rows(_decimals(x), groups)))
        return (
            [_elements(rows, x.shape, groups) for rows in dst],
            [mean.ravel(), (levels + 1) * mean_size.ravel()],
            [variance.ravel(), 4 * levels * variance.ravel()],
        )


def backward(diff_dst, x, groups, weight, eps):
    """The pairs (exact, bound) for the gradients of the source, the weight and the bias."""
    with decimal.localcontext(precisely):
        z, _, _, factor = _normalized(x, groups, eps)
        dy = _rows(_decimals(diff_dst), groups)
        g, reach = dy * _per_element(weight, x.shape, groups), abs(z) + 1
        levels = _levels(max(z.shape[1], x.size // x.shape[1])) + 10
        diff_src = factor * (g - _mean(g) - z * _mean(g * z))
        size = factor * (abs(g) + reach * _mean(abs(g) * reach))

        def by_channel(rows):
            return _rows(_elements(rows, x.shape, groups), None).sum(1)

        return (
            [_elements(rows, x.shape, groups) for rows in (diff_src, levels * size)],
            [by_channel(dy * z), levels * by_channel(abs(dy) * reach)],
            [by_channel(dy), levels * by_channel(abs(dy))],
        )


def assert_within(found, expected, arithmetic, context=""):
    """Check an array against a pair (exact, bound), for arithmetic in a NumPy type. Overflow must match."""
    exact, bound = expected
    assert found.shape == exact.shape
    result = np.finfo(found.dtype)
    with decimal.localcontext(precisely), np.errstate(over="ignore"):
        overflows = np.isinf(exact.astype(float).astype(found.dtype))
        assert np.array_equal(~np.isfinite(found), overflows), context
        rounding = abs(exact) * _decimals(result.eps / 2) + _decimals(result.smallest_subnormal)
        allowed = bound * _decimals(np.finfo(arithmetic).eps / 2) + rounding
        share = (abs(_decimals(np.where(overflows, 0, found)) - exact) / allowed)[~overflows]
    assert share.max(initial=0) <= 1, f"{context}: the error is {share.max():.3g} times its bound"


def hard_sources(shape, dtype):
    """Yield the name, the values and the eps of sources on which norms lose their digits or their range."""
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    noise = rng.uniform(-1, 1, shape)
    is_first = np.zeros(shape, bool)
    is_first[(..., *[0] * (len(shape) - 2))] = True
    by_channel = np.arange(shape[1]).reshape(-1, *[1] * (len(shape) - 2))
    largest, least = float(limits.max), float(limits.smallest_subnormal)
    for name, values, eps in (
        ("ordinary", noise + 0.3, 1e-5),
        ("under a large mean", noise + 0.01 / limits.eps, 1e-5),
        ("one ULP apart", 0.7 + is_first * limits.eps / 2, 0),
        ("an outlier first", noise + is_first * 1e6, 1e-5),
        ("channels far apart", noise + by_channel * 1e4, 1e-5),
        ("constant", np.full(shape, 0.1), 1e-5),
        ("constant and huge", np.full(shape, largest * 0.9), 1e-5),
        ("huge", noise * largest, 1e-5),
        ("huge squares", noise * largest**0.6, 1e-5),
        ("tiny squares", noise * least**0.6, 0),
        ("tiny beside eps", noise * least**0.6, 1e-5),
        ("subnormal", np.rint(noise * 100) * least, 0),
    ):
        yield name, values.astype(dtype), eps
