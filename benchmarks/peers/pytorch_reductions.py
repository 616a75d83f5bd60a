"""The reductions in PyTorch. Each takes `out`, and uses it where PyTorch then allocates nothing."""

import torch
from torch.nn import functional

from ..harness.data import Array
from ..workloads.table import EPS, Row

_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def _moments(row: Row, out: Array, x: Array) -> Array:
    return torch.var_mean(x, row.axes, correction=0)  # The last axis of nChw16c is kept as well.


def _softmax(row: Row, out: Array, x: Array) -> Array:
    return torch.softmax(x, 1) if out is None else torch.ops.aten._softmax.out(x, 1, False, out=out)


def _dynamic(row: Row, out: Array, x: Array) -> Array:
    tiles = x.view(-1, row.block[0], x.shape[1] // row.block[1], row.block[1])
    peak = tiles.abs().amax((1, 3), keepdim=True).float()
    if row.dst.dtype == "f8_e4m3":
        scale = peak / 448
        return (tiles / scale).clamp_(-448, 448).to(torch.float8_e4m3fn), scale
    exponent = (peak / 6).view(torch.int32) + 0x7FFFFF >> 23
    steps = tiles / (exponent << 23).view(torch.float32)
    size, codes = steps.abs(), torch.signbit(steps).to(torch.uint8) << 3
    for n, midpoint in enumerate(_E2M1_MIDPOINTS):  # A tie goes to the even code.
        codes += size >= midpoint if n % 2 else size > midpoint
    return codes[..., ::2] | codes[..., 1::2] << 4, exponent.to(torch.uint8)


def _rms_norm(row: Row, out: Array, x: Array, weight: Array) -> Array:
    return functional.rms_norm(x, weight.shape, weight, EPS)


def _add_norm_fp8(row: Row, out: Array, x: Array, skip: Array, weight: Array) -> Array:
    total = x + skip
    return *_dynamic(row, None, _rms_norm(row, None, total, weight)), total


SPELLINGS = {
    "total": lambda row, out, x: torch.sum(x, row.axes, keepdim=True, out=out),
    "moments": _moments,
    "argmax": lambda row, out, x: torch.argmax(x, 1, out=out),
    "softmax": _softmax,
    "layer_norm": lambda row, out, x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias, EPS),
    "rms_norm": _rms_norm,
    "dynamic": _dynamic,
    "add_norm_fp8": _add_norm_fp8,
}
