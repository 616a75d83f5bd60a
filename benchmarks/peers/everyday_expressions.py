"""The everyday functions for numexpr, with NumPy for the lookup and the sums, where it is no help.

numexpr computes a repeated subexpression once. Its literals are doubles, so f32 constants are passed by name.
"""

import math

import numpy as np
from numexpr import evaluate

from ..workloads.functions.bit_fields import Samples
from ..workloads.functions.geodesy import EARTH_RADIUS_KM
from ..workloads.functions.imaging import PALETTE
from ..workloads.functions.meteorology import MAGNUS_B, MAGNUS_C


def _f32(**constants):
    return {name: np.float32(value) for name, value in constants.items()}


def haversine(lat1, lon1, lat2, lon2, radius=EARTH_RADIUS_KM):
    a = "sin((lat2 - lat1) * half) ** 2 + cos(lat1 * k) * cos(lat2 * k) * sin((lon2 - lon1) * half) ** 2"
    names = {"lat1": lat1, "lon1": lon1, "lat2": lat2, "lon2": lon2}
    names |= {"k": math.pi / 180, "half": math.pi / 360, "diameter": 2 * radius}
    return evaluate(f"diameter * arcsin(sqrt({a}))", names)


def black_scholes(S, K, T, r=0.03, sigma=0.25):
    raise NotImplementedError("it has no erf")


def dew_point(temp_c, humidity):
    gamma = "(log(h / full) + b * t / (c + t))"
    names = {"t": temp_c, "h": humidity} | _f32(full=100, b=MAGNUS_B, c=MAGNUS_C)
    return evaluate(f"c * {gamma} / (b - {gamma})", names)


def gelu(x):
    names = {"x": x} | _f32(half=0.5, one=1, k=math.sqrt(2 / math.pi), c=0.044715)
    return evaluate("half * x * (one + tanh(k * (x + c * x * x * x)))", names)


def ndvi(red, nir, nodata=0):
    names = {"red": red, "nir": nir, "nodata": np.int32(nodata)} | _f32(one=1, missing=np.nan)
    return evaluate(
        "where((red != nodata) & (nir != nodata), one * (nir - red) / (nir + red), missing)", names
    )


def calibrate_frame(raw, dark, flat, gain=1.0, saturation=65000):
    names = {"raw": raw, "dark": dark, "flat": flat, "top": np.int32(saturation)}
    names |= _f32(gain=gain, missing=np.nan)
    return evaluate("where(raw >= top, missing, (raw - dark) / flat * gain)", names)


def heat_step(u, alpha, dt, dx):
    new = np.empty_like(u)
    new[0], new[-1], new[:, 0], new[:, -1] = u[0], u[-1], u[:, 0], u[:, -1]
    names = {"c": u[1:-1, 1:-1], "s": u[2:, 1:-1], "n": u[:-2, 1:-1], "e": u[1:-1, 2:], "w": u[1:-1, :-2]}
    evaluate("c + r * (s + n + e + w - 4 * c)", names | {"r": alpha * dt / dx**2}, out=new[1:-1, 1:-1])
    return new


def decode_adc_words(words):
    names = {"w": words.view(np.int32)}  # It would widen u32 to 64 bits.
    channel = evaluate("(w >> 24) & 15", names, out=np.empty(words.shape, np.uint8), casting="unsafe")
    return Samples(channel, evaluate("(w << 8) >> 8", names), evaluate("w < 0", names))


def apply_colormap(field, vmin, vmax, palette=PALETTE):
    names = {"x": field} | _f32(low=vmin, span=vmax - vmin, zero=0, one=1, top=len(palette) - 1)
    index = np.empty(field.shape, np.intp)
    evaluate("minimum(maximum((x - low) / span, zero), one) * top", names, out=index, casting="unsafe")
    return palette.take(index, axis=0)


def standardize(X, eps=1e-8):
    centred = evaluate("x - mean", {"x": X, "mean": X.mean(axis=0)})
    std = np.sqrt(np.einsum("ij,ij->j", centred, centred) / len(X))
    return evaluate("x / scale", {"x": centred, "scale": std + eps}, out=centred)
