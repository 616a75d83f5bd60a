"""Pooling and resampling by their definitions, one result at a time, in f64."""

import itertools
import math
from fractions import Fraction

import numpy as np


def _starts(extent, window, stride, before, after, dilation, ceil_mode):
    span, starts = (window - 1) * dilation + 1, []
    for start in itertools.count(-before, stride):
        fits = start + span <= extent + after
        is_needed = ceil_mode and start - stride + span < extent + after and start < extent
        if not (fits or is_needed):
            return starts
        starts.append(start)


def windows(shape, window, stride, padding, dilation, ceil_mode):
    """For each of the last axes and each result: the indices in its window, and their count with padding."""
    result = []
    for extent, size, step, (before, after), gap in zip(
        shape[-len(window) :], window, stride, padding, dilation, strict=True
    ):
        places = [
            [start + n * gap for n in range(size)]
            for start in _starts(extent, size, step, before, after, gap, ceil_mode)
        ]
        result.append(
            [([i for i in each if 0 <= i < extent], sum(i < extent + after for i in each)) for each in places]
        )
    return result


def _each_window(x, all_windows, count_padding):
    for index in np.ndindex(*map(len, all_windows)):
        insides, padded = zip(*(axis[o] for axis, o in zip(all_windows, index, strict=True)), strict=True)
        key = (..., *np.ix_(*(np.array(inside, int) for inside in insides)))
        elements = x[key].reshape(*x.shape[: -len(index)], math.prod(map(len, insides)))
        yield (..., *index), key, elements, math.prod(padded) if count_padding else elements.shape[-1]


def pool(name, x, all_windows, count_padding=False, least=-np.inf):
    y = np.empty((*x.shape[: -len(all_windows)], *map(len, all_windows)), x.dtype)
    for index, _, elements, count in _each_window(x, all_windows, count_padding):
        with np.errstate(all="ignore"):
            y[index] = (
                elements.max(-1, initial=least) if name == "max" else elements.sum(-1) / np.float64(count)
            )
    return y


def pool_gradient(name, diff_dst, x, all_windows, count_padding=False):
    gradient = np.zeros(x.shape)
    for index, key, elements, count in _each_window(x, all_windows, count_padding):
        if elements.shape[-1]:
            is_first_greatest = np.arange(elements.shape[-1]) == elements.argmax(-1)[..., None]
            shares = is_first_greatest if name == "max" else np.ones(elements.shape) / count
            gradient[key] += (shares * diff_dst[index][..., None]).reshape(gradient[key].shape)
    return gradient


def _kernel(method, antialias, x):
    x, a = abs(x), Fraction(-1, 2) if antialias else Fraction(-3, 4)
    if method == "linear":
        return max(1 - x, 0)
    if method == "cubic":
        return (a + 2) * x**3 - (a + 3) * x**2 + 1 if x < 1 else a * (x - 1) * (x - 2) ** 2 * (x < 2)
    return np.sinc(float(x)) * np.sinc(float(x / 3)) if x < 3 and (x == 0 or x.denominator > 1) else 0


def matrix(extent, size, method, antialias):
    """The weight of each of `extent` elements in each of `size` samples."""
    weights, scale = np.zeros((size, extent)), Fraction(extent, size)
    stretch = max(scale, 1) if antialias else 1
    for o in range(size):
        place = (o + Fraction(1, 2)) * scale - Fraction(1, 2)
        if method == "nearest":
            weights[o, math.floor(place + Fraction(1, 2))] = 1
            continue
        for i in range(math.floor(place - 3 * stretch), math.ceil(place + 3 * stretch) + 1):
            if 0 <= i < extent or not antialias:
                weights[o, min(max(i, 0), extent - 1)] += float(
                    _kernel(method, antialias, (i - place) / stretch)
                )
    return weights / weights.sum(1, keepdims=True)


def apply(x, matrices):
    """Multiply each axis that is a key of `matrices` by its matrix."""
    for axis, weights in matrices.items():
        x = np.moveaxis(np.tensordot(weights, x, (1, axis)), 0, axis)
    return x
