"""What scans, rolling windows and scatters should give, worked out with nothing from the library.

As in `row_oracle`, a function that rounds gives the exact answer and the error that the manual allows. Scans
and windows run along the last axis.
"""

import collections
import math
from fractions import Fraction

import numpy as np
import oracle

SCANS = ("sum", "prod", "min", "max")
WINDOWS = ("sum", "mean", "var", "std", "min", "max")
SCATTERS = ("set", "sum", "min", "max")
ROUNDOFF = {"f32": 2.0**-24, "f64": 2.0**-53}


@oracle.quietly
def prefixes_in_pairs(operation, x):
    """Each prefix, merged in the tree of adjacent pairs. Its first part is a power of two of elements."""
    if x.shape[-1] <= 1:
        return x
    half = 1 << (x.shape[-1] - 1).bit_length() - 1
    first, second = prefixes_in_pairs(operation, x[..., :half]), prefixes_in_pairs(operation, x[..., half:])
    return np.concatenate([first, operation(first[..., -1:], second)], -1)


def extreme(name, numbers):
    """The "min" or "max" of some numbers, of which NaN wins. Zeros are ordered by their signs."""
    if any(x != x for x in numbers):
        return math.nan
    return {"min": min, "max": max}[name](numbers, key=lambda x: (x, math.copysign(1, x)))


def _running(function, values):
    """`function` of the result so far and the next element, on Python numbers."""
    if not values.size:
        return values
    return np.frompyfunc(function, 2, 1).accumulate(values.astype(object), -1).astype(values.dtype)


def scanned(name, values, real):
    """The prefixes, before they are converted. Floats have the very bits of arithmetic in `real`."""
    if name in ("min", "max"):
        return _running(lambda a, b: extreme(name, (a, b)), values)
    if oracle.is_integer(values):  # A product that has passed 64 bits only has to keep its sign.
        limit = 1 << 70
        return _running(lambda a, b: a + b if name == "sum" else min(max(a * b, -limit), limit), values)
    reals = values.astype(oracle.FLOATS[real].numpy)
    found = prefixes_in_pairs(np.add if name == "sum" else np.multiply, reals).astype(float)
    return found + 0.0 if name == "sum" else found


def _float(fraction):
    return float(fraction) if abs(fraction) < 2**1024 - 2**970 else math.inf if fraction > 0 else -math.inf


def _root(fraction):
    exponent = (fraction.numerator.bit_length() - fraction.denominator.bit_length()) // 2
    return _float(Fraction(math.sqrt(fraction / Fraction(4) ** exponent)) * Fraction(2) ** exponent)


def _over_windows(values, window):
    """The exact sum of the integers in each window."""
    totals = np.cumsum(values, -1)
    totals[..., window:] = totals[..., window:] - totals[..., :-window]
    return totals


def _as_integers(finite):
    """Floats as integers, and the power of two that they have been multiplied by."""
    ratios = [x.as_integer_ratio() for x in finite.ravel().tolist()]
    scale = max((denominator for _, denominator in ratios), default=1)
    whole = [numerator * (scale // denominator) for numerator, denominator in ratios]
    return np.array(whole, object).reshape(finite.shape), scale


def _window_extremes(name, values, window):
    """Doubles the span at each step, on integers that have the order of the floats."""
    bits = (-values if name == "min" else values).view(np.int64)
    least, top = np.iinfo(np.int64).min, np.iinfo(np.int64).max
    keys = np.where(np.isnan(values), least, np.where(bits < 0, bits ^ top, bits))
    span = 1
    while span < min(window, values.shape[-1]):
        step = min(span, window - span)
        keys[..., step:] = np.maximum(keys[..., step:], keys[..., :-step])
        span += step
    found = np.where(keys < 0, keys ^ top, keys).view(float)
    return -found if name == "min" else found


@oracle.quietly
def rolled(name, values, window, min_count, ddof, real):
    """A rolling reduction and its bound. `real` is the type of the arithmetic."""
    values = np.ascontiguousarray(oracle.convert(values, "f64") if oracle.is_integer(values) else values)
    count, above, below = (
        _over_windows(flags.astype(int), window)
        for flags in (values == values, values == np.inf, values == -np.inf)
    )
    if name in ("min", "max"):
        return np.where(count < min_count, np.nan, _window_extremes(name, values, window)), 0
    whole, scale = _as_integers(np.where(np.isfinite(values), values, 0))
    total, levels = _over_windows(whole, window), math.log2(window) + 2
    if name in ("sum", "mean"):
        over = count.clip(1).astype(object) * scale if name == "mean" else scale
        exact, size = (
            oracle.each(lambda a, b: _float(Fraction(a, b)), each, over).astype(float)
            for each in (total, _over_windows(abs(whole), window))
        )
        exact = exact + np.where(above, np.inf, 0) - np.where(below, np.inf, 0)
        error = (levels + 1) * ROUNDOFF[real] * size + oracle.ulp(np.array(0.0), real) * (name == "mean")
        return np.where(count < max(min_count, name == "mean"), np.nan, exact), error

    def moment(spread, n):
        if n <= ddof:
            return math.nan
        variance = Fraction(spread, scale**2) / (n * (n - Fraction(ddof)))
        return _float(variance) if name == "var" else _root(variance)

    numbers = count.astype(object)
    exact = oracle.each(moment, _over_windows(whole * whole, window) * numbers - total * total, numbers)
    exact = np.where((count < min_count) | (above + below > 0), np.nan, exact.astype(float))
    return exact, 4 * levels * count * ROUNDOFF["f64"] * exact


def terms_by_target(shape, indices, src, axis):
    """The terms of each element that is named, in order, by its row-major position."""
    targets = np.asarray(np.take(np.arange(math.prod(shape)).reshape(shape), indices, axis))
    terms = collections.defaultdict(list)
    for target, term in zip(targets.ravel().tolist(), np.broadcast_to(src, targets.shape).flat, strict=True):
        terms[target].append(term)
    return terms


def fixed_point_bits(real, count):
    """The bits that a scatter of so many indices keeps of each term, from the top of the greatest."""
    if real == "f32":
        return 41 if count <= 1 << 21 else 62
    return 74 if count <= 1 << 25 else 93


def scattered_sum(old, terms, real, bits):
    """An element plus its terms, and the bound. All have the type `real`."""
    old, terms, unit = float(old), list(map(float, terms)), ROUNDOFF[real]
    if not all(map(math.isfinite, terms)):
        return old + sum(x for x in terms if not math.isfinite(x)), 0
    total = sum(map(Fraction, terms))
    if abs(total) > oracle.FLOATS[real].largest * Fraction(1 + unit):  # The terms overflow by themselves.
        return old + (math.inf if total > 0 else -math.inf), 0
    if not math.isfinite(old):
        return old, 0
    exact = _float(total + Fraction(old))
    cut = len(terms) * (max(map(abs, terms)) * 2.0**-bits)
    return exact, cut + 3 * unit * abs(float(total)) + unit * abs(exact)
