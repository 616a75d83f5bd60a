"""The everyday functions as parallel Numba loops, without fastmath.

NumPy allocates the results: it asks for huge pages, and Numba does not. A Python float would widen f32
arithmetic, so constants are cast.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import prange

from ..harness.data import Array
from ..workloads.functions.bit_fields import Samples
from ..workloads.functions.geodesy import EARTH_RADIUS_KM
from ..workloads.functions.imaging import PALETTE
from ..workloads.functions.meteorology import MAGNUS_B, MAGNUS_C
from ..workloads.table import Row
from . import Job, Setup
from .ported_programs import PORTS

# Python's error model tests every divisor, which keeps a loop from being vectorised.
kernel = numba.njit(parallel=True, error_model="numpy")
f32 = np.float32


def start(setup: Setup) -> str:
    numba.set_num_threads(setup.threads)
    return numba.__version__


def prepare(row: Row, srcs: list[Array], dst: Array, setup: Setup) -> Job:
    raise NotImplementedError("only the everyday functions are compared")


def everyday(function: Callable[..., Any]) -> Callable[..., Any]:
    return PORTS.get(function.__name__) or globals()[function.__name__]


@kernel
def _haversine(lat1, lon1, lat2, lon2, radius, out):
    for i in prange(out.size):
        p1, p2 = math.radians(lat1[i]), math.radians(lat2[i])
        dlon = math.radians(lon2[i] - lon1[i])
        a = math.sin((p2 - p1) / 2) ** 2 + math.cos(p1) * math.cos(p2) * math.sin(dlon / 2) ** 2
        out[i] = 2 * radius * math.asin(math.sqrt(a))


def haversine(lat1, lon1, lat2, lon2, radius=EARTH_RADIUS_KM):
    _haversine(lat1, lon1, lat2, lon2, radius, out := np.empty_like(lat1))
    return out


@kernel
def _black_scholes(S, K, T, r, sigma, call, put):
    for i in prange(S.size):
        spread = sigma * math.sqrt(T[i])
        d1 = (math.log(S[i] / K[i]) + (r + 0.5 * sigma**2) * T[i]) / spread
        n1 = 0.5 * (1 + math.erf(d1 * math.sqrt(0.5)))
        n2 = 0.5 * (1 + math.erf((d1 - spread) * math.sqrt(0.5)))
        discounted = K[i] * math.exp(-r * T[i])
        price = S[i] * n1 - discounted * n2
        call[i] = price
        put[i] = price - S[i] + discounted


def black_scholes(S, K, T, r=0.03, sigma=0.25):
    call, put = np.empty_like(S), np.empty_like(S)
    _black_scholes(S, K, T, r, sigma, call, put)
    return call, put


@kernel
def _dew_point(temp_c, humidity, out):
    for i in prange(out.size):
        gamma = math.log(humidity[i] / f32(100)) + f32(MAGNUS_B) * temp_c[i] / (f32(MAGNUS_C) + temp_c[i])
        out[i] = f32(MAGNUS_C) * gamma / (f32(MAGNUS_B) - gamma)


def dew_point(temp_c, humidity):
    out = np.empty_like(temp_c)
    _dew_point(temp_c.ravel(), humidity.ravel(), out.ravel())
    return out


@kernel
def _gelu(values, out):
    for i in prange(out.size):
        x = values[i]
        inner = f32(math.sqrt(2 / math.pi)) * (x + f32(0.044715) * x * x * x)
        out[i] = x / (f32(1) + math.exp(f32(-2) * inner))  # The same function: libm's tanh is much slower.


def gelu(x):
    out = np.empty_like(x)
    _gelu(x.ravel(), out.ravel())
    return out


@kernel
def _ndvi(red, nir, nodata, out):
    for i in prange(out.size):
        r, n = f32(red[i]), f32(nir[i])
        index = (n - r) / (n + r)
        out[i] = index if (red[i] != nodata) & (nir[i] != nodata) else f32(np.nan)


def ndvi(red, nir, nodata=0):
    out = np.empty(red.shape, f32)
    _ndvi(red.ravel(), nir.ravel(), red.dtype.type(nodata), out.ravel())
    return out


@kernel
def _calibrate_frame(raw, dark, flat, gain, saturation, out):
    for i in prange(out.size):
        electrons = (f32(raw[i]) - dark[i]) / flat[i] * gain
        out[i] = f32(np.nan) if raw[i] >= saturation else electrons


def calibrate_frame(raw, dark, flat, gain=1.0, saturation=65000):
    out = np.empty(raw.shape, f32)
    _calibrate_frame(raw.ravel(), dark.ravel(), flat.ravel(), f32(gain), np.uint16(saturation), out.ravel())
    return out


@kernel
def _heat_step(u, r, new):
    height, width = u.shape
    for i in prange(1, height - 1):
        above, row, below, out = u[i - 1], u[i], u[i + 1], new[i]
        out[0], out[-1] = row[0], row[-1]
        for j in range(width - 2):  # From zero, so that no index needs a test for being negative.
            out[j + 1] = row[j + 1] + r * (below[j + 1] + above[j + 1] + row[j + 2] + row[j] - 4 * row[j + 1])


def heat_step(u, alpha, dt, dx):
    _heat_step(u, alpha * dt / dx**2, new := np.empty_like(u))
    new[0], new[-1] = u[0], u[-1]
    return new


@kernel
def _decode_adc_words(words, channel, counts, overrange):
    for i in prange(words.size):
        word = words[i]
        channel[i] = (word >> 24) & 0xF
        counts[i] = np.int32(word << 8) >> 8
        overrange[i] = word >> 31


def decode_adc_words(words):
    samples = Samples(*(np.empty(words.shape, dtype) for dtype in (np.uint8, np.int32, bool)))
    _decode_adc_words(words, *samples)
    return samples


@kernel
def _apply_colormap(field, low, span, palette, out):
    top = f32(len(palette) // 3 - 1)
    for i in prange(field.shape[0]):
        # Indices first: that loop is vectorised, and so has no branches to mispredict.
        values, pixels, starts = field[i], out[i], np.empty(field.shape[1], np.uint32)
        for j in range(len(values)):
            starts[j] = 3 * np.int32(min(max((values[j] - low) / span, f32(0)), f32(1)) * top)
        for j in range(len(values)):
            k = starts[j]
            pixels[3 * j], pixels[3 * j + 1], pixels[3 * j + 2] = palette[k], palette[k + 1], palette[k + 2]


def apply_colormap(field, vmin, vmax, palette=PALETTE):
    out = np.empty((*field.shape, 3), palette.dtype)
    _apply_colormap(field, f32(vmin), f32(vmax - vmin), palette.ravel(), out.reshape(len(field), -1))
    return out


@kernel
def _column_sums(X, sums, squares):
    """For each share of the rows. They are taken about the first row, so that one pass is accurate."""
    (rows, columns), shares = X.shape, len(sums)
    for share in prange(shares):
        total, square = np.zeros(columns), np.zeros(columns)
        for i in range(rows * share // shares, rows * (share + 1) // shares):
            for j in range(columns):
                d = X[i, j] - X[0, j]
                total[j] += d
                square[j] += d * d
        sums[share], squares[share] = total, square


@kernel
def _scale_columns(X, mean, scale, out):
    for i in prange(X.shape[0]):
        for j in range(X.shape[1]):
            out[i, j] = (X[i, j] - mean[j]) / scale[j]


def standardize(X, eps=1e-8):
    sums, squares = np.empty((2, numba.get_num_threads(), X.shape[1]))
    _column_sums(X, sums, squares)
    offset = sums.sum(axis=0) / len(X)
    std = np.sqrt(squares.sum(axis=0) / len(X) - offset**2)
    _scale_columns(X, X[0] + offset, std + eps, out := np.empty_like(X))
    return out
