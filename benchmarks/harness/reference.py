"""What each row must give, in plain NumPy, and how close a result must come."""

import functools
import math
from collections.abc import Callable

import numpy as np
from ml_dtypes import float4_e2m1fn

from ..workloads.table import DTYPES, EPS, GROUP, PACKED, STEP, SUM_SCALES, Row
from .data import Array, empty, random_block, tile, view

ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "relu": lambda x: max(x, 0.0),
    "gelu_erf": lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2,
    "tanh": math.tanh,
    "swish": lambda x: x / (1 + math.exp(-x)),
}

FORMULAS: dict[str, Callable[..., np.ndarray]] = {
    "reorder": lambda x: x,
    "concat": lambda *parts: np.concatenate(parts, axis=1),
    "sum": lambda *terms: sum(scale * term for scale, term in zip(SUM_SCALES, terms, strict=True)),
    "add": np.add,
    "quantize_channels": lambda x, scale: x / scale[:, None, None],
    "quantize_groups": lambda x, scale: x / scale.repeat(GROUP, 1),
    "dequantize_blocks": lambda x, scale: x * scale.repeat(GROUP, 0).repeat(GROUP, 1),
    "normalise": lambda pixels, mean, std: (pixels[:, ::-1] - mean) / std,
    "swiglu": lambda a, b: a / (1 + np.exp(-a)) * b,
    "residual": lambda x, scale, shift, skip: np.maximum(x * scale + shift + skip, 0) / STEP,
}


def _softmax(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x - x.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def _rms_norm(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return x / np.sqrt((x * x).mean(1, keepdims=True) + EPS) * weight


def _dynamic(row: Row, x: np.ndarray) -> np.ndarray:
    tiles = x.reshape(-1, row.block[0], x.shape[1] // row.block[1], row.block[1])
    peak = abs(tiles).max((1, 3), keepdims=True)
    if row.dst.dtype == "f4_e2m1":
        return tiles / np.exp2(np.ceil(np.log2(peak / 6)))
    return (tiles / (peak / 448)).clip(-448, 448)


def _logical(x: np.ndarray, row: Row) -> np.ndarray:
    return x.transpose(np.argsort(row.srcs[0].storage[1])).reshape(row.srcs[0].shape) if x.ndim > 4 else x


REDUCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "total": lambda row, x: x.sum(row.axes, float),
    "moments": lambda row, x: _logical(x, row).var(row.axes, float),
    "argmax": lambda row, x: x.argmax(1),
    "softmax": lambda row, x: _softmax(x),
    "layer_norm": lambda row, x, weight, bias: _rms_norm(x - x.mean(1, keepdims=True), weight) + bias,
    "rms_norm": lambda row, x, weight: _rms_norm(x, weight),
    "dynamic": _dynamic,
    "add_norm_fp8": lambda row, x, skip, weight: _dynamic(row, _rms_norm(x + skip, weight)),
}


class WrongResult(Exception):
    """A result differs from the reference."""


def expected(row: Row) -> np.ndarray:
    """The bytes of the destination."""
    dtype = DTYPES[row.dst.dtype]
    if row.op in ACTIVATIONS:  # The source repeats, so one period in double precision gives all of it.
        period = random_block(row.srcs[0], 0).view(dtype).astype(float)
        values = np.array([ACTIVATIONS[row.op](x) for x in period])
        return tile(empty(row.dst.nbytes), values.astype(dtype).view("B"))
    srcs = [view(tile(empty(t.nbytes), random_block(t, seed)), t) for seed, t in enumerate(row.srcs)]
    formula = FORMULAS.get(row.op) or functools.partial(REDUCTIONS[row.op], row)
    values = np.asarray(formula(*(src.astype(np.float32, copy=False) for src in srcs)))
    if row.dst.dtype in PACKED:
        codes = (
            np.rint(values).clip(-8, 7).astype(np.int8)
            if row.dst.dtype == "s4"
            else values.astype(float4_e2m1fn)
        )
        nibbles = codes.view("B").ravel() & 15
        return nibbles[::2] | nibbles[1::2] << 4
    if row.dst.dtype == "s8":
        values = np.rint(values).clip(-128, 127)
    split, order = row.dst.storage
    return values.reshape(split).transpose(order).astype(dtype, order="C").ravel().view("B")


def _tolerance(row: Row) -> tuple[float, float]:
    """Absolute and relative. Peers may round after every step, or multiply by a reciprocal."""
    if row.op in ("reorder", "concat", "argmax") or row.dst.dtype == "f4_e2m1":
        return 0, 0
    if row.op in ("total", "moments"):  # Some peers add in one long chain.
        return 0.05, 1e-3
    if row.op == "softmax":
        return 0, 1e-5 if row.dst.dtype == "f32" else 2**-6
    if row.op == "layer_norm" and row.dst.dtype == "bf16":
        return 0.02, 2**-6
    if row.dst.dtype == "f8_e4m3":
        return 2.0 if row.op == "add_norm_fp8" else 2**-9, 2**-2.9
    if row.op == "sum" and row.dst.dtype == "bf16":  # Rounded terms cancel, so the error is not relative.
        return 0.1, 2**-6
    by_type = {"f32": (1e-5, 1e-5), "f16": (1e-3, 2**-9), "bf16": (4e-3, 2**-6), "s8": (1, 0), "s4": (1, 0)}
    return by_type[row.dst.dtype]


def check(row: Row, got: Array, want: Array, decode: Callable[[Array], Array], chunk: int = 2**18) -> None:
    """Compare every byte of two results, `chunk` bytes at a time; `decode` turns bytes into f32 values."""
    if len(got) != len(want):
        raise WrongResult(f"the result has {len(got)} bytes, not {len(want)}")
    absolute, relative = _tolerance(row)
    for start in range(0, len(want), chunk):
        ours, theirs = got[start : start + chunk], want[start : start + chunk]
        if (ours == theirs).all():
            continue
        pairs = [(ours, theirs)]
        if row.dst.dtype == "s4":  # Flipping the sign bit orders nibbles as their values are ordered.
            pairs = [(ours >> shift & 15 ^ 8, theirs >> shift & 15 ^ 8) for shift in (0, 4)]
        for ours, theirs in pairs:
            x, y = decode(ours), decode(theirs)
            close = abs(x - y) <= absolute + relative * abs(y)
            if not close.all():
                raise WrongResult(f"{float(x[~close][0])} in place of {float(y[~close][0])}")
