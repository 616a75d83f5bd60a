"""What a reduction should give, worked out a row at a time with nothing from the library.

Each function gives the exact answer, and how far from it the manual allows a result to be before it is
rounded.
"""

import itertools
import math
from fractions import Fraction

import numpy as np
import oracle

NAMES = "sum prod mean var std min max absmax argmin argmax any all norm logsumexp".split()
NEED_ELEMENTS = ("min", "max", "absmax", "argmin", "argmax")
ON_EVERY_ENGINE = ("sum", "mean", "var", *NEED_ELEMENTS, "any", "all")
NESTED, INNER = 1 << 18, 256


def block_of(shape, axis=None, block=None):
    """A size for each dimension, where None is the whole extent."""
    if block is not None:
        return [None if size == -1 else size for size in (*[1] * (len(shape) - len(block)), *block)]
    axes = range(len(shape)) if axis is None else [a % len(shape) for a in np.atleast_1d(np.array(axis, int))]
    return [None if dim in axes else 1 for dim in range(len(shape))]


def blocks(shape, sizes):
    """The shape of the results, and the slices of each one's block."""
    cuts = [
        [slice(None)] if size is None else [slice(at, at + size) for at in range(0, n, size)]
        for n, size in zip(shape, sizes, strict=True)
    ]
    return tuple(map(len, cuts)), [(*each, ...) for each in itertools.product(*cuts)]


def each_row(function, values, sizes):
    """An object array of each of the function's results."""
    shape, slices = blocks(values.shape, sizes)
    found = [function(values[each]) for each in slices]
    return [np.array([*(row[n] for row in found), None], object)[:-1].reshape(shape) for n in (0, 1)]


def result_type(name, dtype):
    if name in ("any", "all", "argmin", "argmax"):
        return "s64" if name.startswith("arg") else "bool"
    if name in ("min", "max", "absmax"):
        return dtype
    if dtype not in oracle.FLOATS and name in ("sum", "prod"):
        return "u64" if dtype == "u64" else "s64"
    return dtype if dtype in ("f64", "f32", "f16", "bf16") else "f32"


@oracle.quietly
def in_pairs(operation, row, nested=NESTED, inner=INNER):
    """The order that the manual gives, in the type of `row`."""

    def halved(x):
        while x.shape[-1] > 1:
            even = x.shape[-1] // 2 * 2
            x = np.concatenate([operation(x[..., :even:2], x[..., 1:even:2]), x[..., even:]], -1)
        return x[..., 0]

    lengths = np.cumprod([1, *row.shape[::-1]])
    length = lengths[lengths >= inner][0] if row.size > nested else row.size
    return halved(halved(row.reshape(-1, length)))


def _variance(numbers, ddof):
    exact = [Fraction(x) for x in numbers]
    mean = sum(exact) / len(exact)
    squares = sum((x - mean) ** 2 for x in exact) / (len(exact) - Fraction(ddof))
    return float(min(squares, Fraction(10) ** 308))


@oracle.quietly
def reduced(name, row, unit, ddof=0):
    """`unit` is the roundoff of the arithmetic."""
    numbers, count = row.ravel().tolist(), row.size
    reals, levels = np.array(numbers, np.longdouble), math.log2(max(count, 1)) + 2
    nans = [n for n, x in enumerate(numbers) if x != x]
    if name in ("any", "all"):
        return int({"any": any, "all": all}[name](x != 0 for x in numbers)), 0
    if name.startswith("arg"):
        return nans[0] if nans else numbers.index((min if name == "argmin" else max)(numbers)), 0
    if nans:
        return math.nan, 0
    if name in NEED_ELEMENTS:
        return max(map(abs, numbers)) if name == "absmax" else (min if name == "min" else max)(numbers), 0
    if oracle.is_integer(row) and name in ("sum", "prod"):
        return (sum if name == "sum" else math.prod)(numbers), 0
    if name in ("sum", "mean"):
        over = np.longdouble(count if name == "mean" else 1)
        total = np.longdouble(sum(numbers)) if oracle.is_integer(row) else reals.sum()
        return float(total / over), float((levels + 1) * unit * abs(reals).sum() / over)
    if name == "prod":
        return float(reals.prod()), float(count * unit * abs(reals.prod()))
    if name == "norm":
        exact = float(np.sqrt((reals * reals).sum()))
        return exact, levels * unit * exact
    if name == "logsumexp":
        peak = reals.max(initial=-np.inf)
        exact = float(peak + np.log(np.exp(reals - peak).sum()) if np.isfinite(peak) else peak)
        return exact, (levels + 8) * unit * (abs(exact) + levels)
    if not count or not np.isfinite(reals).all():
        return math.nan, 0
    exact = _variance(numbers, ddof) if count > ddof else math.inf if len(set(numbers)) > 1 else math.nan
    exact = math.sqrt(exact) if name == "std" else exact
    return exact, 4 * levels * unit * exact


@oracle.quietly
def softmax(values, axes, log, unit):
    x = values.astype(np.longdouble)
    peak = x.max(axes, keepdims=True, initial=-np.finfo(float).max)
    below = np.where(x == peak, 0, x - peak)
    ties = (x == peak).sum(axes, keepdims=True)
    rest = np.where(x == peak, 0, np.exp(below)).sum(axes, keepdims=True)
    levels = math.log2(max(x.size // max(peak.size, 1), 1))
    if log:
        exact = np.where(ties + rest == 0, -np.inf, below - np.log1p(ties - 1 + rest))
        return exact.astype(float), (abs(exact) * unit * (levels + 100)).astype(float) + 1e-37
    exact = np.where(ties + rest == 0, 0, np.exp(below) / (ties + rest))
    return exact.astype(float), (exact * unit * (3 * np.minimum(-below, 800) + levels + 40)).astype(
        float
    ) + 2**-141


@oracle.quietly
def normalized(name, values, axes, eps, unit, weight=1.0, bias=0.0, short=False):
    x = values.astype(np.longdouble)
    count = math.prod(x.shape[axis] for axis in axes)
    size = abs(x).sum(axes, keepdims=True) / count
    x = x - x.sum(axes, keepdims=True) / count if name == "layer_norm" else x
    deviation = np.sqrt((x * x).sum(axes, keepdims=True) / count + eps)
    scaled, levels = x / deviation, math.log2(max(count, 1)) + 2
    exact = scaled * weight + bias
    error = (levels + 6) * unit * ((abs(scaled) + (name == "layer_norm")) * abs(weight) + abs(bias))
    if short and name == "layer_norm":
        error += (levels + 1) * unit * size / deviation * abs(weight)
    return exact.astype(float), error.astype(float)


@oracle.quietly
def within(found, exact, error, dtype):
    """Whether each is what some number within `error` of `exact` rounds to."""
    if oracle.is_integer(exact):
        expected = oracle.convert(exact, dtype)
        return (found == expected) | (found != found) & (expected != expected)
    error = np.where(np.isfinite(exact), error, 0)
    low, high = (oracle.convert(np.asarray(exact + sign * error), dtype) for sign in (-1, 1))
    if dtype in ("bool", "e8m0"):  # which do not round in order around zero
        return (found == low) | (found == high) | (abs(exact) <= error) | (found != found) & (low != low)
    return (low <= found) & (found <= high) | (found != found) & (low != low)
