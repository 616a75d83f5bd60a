"""What each row must give, in plain NumPy, and how close a result must come."""

import math
from collections.abc import Callable

import numpy as np

from .data import Array, empty, random_block, tile, view
from .workloads import DTYPES, GROUP, STEP, SUM_SCALES, Row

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
    values = FORMULAS[row.op](*(src.astype(np.float32, copy=False) for src in srcs))
    if row.dst.dtype == "s4":
        nibbles = np.rint(values).clip(-8, 7).astype(np.int8).view("B").ravel() & 15
        return nibbles[::2] | nibbles[1::2] << 4
    if row.dst.dtype == "s8":
        values = np.rint(values).clip(-128, 127)
    split, order = row.dst.storage
    return values.reshape(split).transpose(order).astype(dtype, order="C").ravel().view("B")


def _tolerance(row: Row) -> tuple[float, float]:
    """Absolute and relative. Peers may round after every step, or multiply by a reciprocal."""
    if row.op in ("reorder", "concat"):
        return 0, 0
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
