"""NumPy and CuPy, which share a spelling. Without `out` and `scratch` it allocates."""

import importlib
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from ..harness.data import Array, view
from ..workloads.table import DTYPES, GROUP, STEP, SUM_SCALES, Row
from . import Job, Setup


def _module(setup: Setup) -> ModuleType:
    return importlib.import_module("cupy" if setup.peer == "CuPy" else "numpy")


def spell(xp: ModuleType, row: Row, out: Array = None, scratch: Array = None) -> Callable[..., Array]:
    """`scratch` is an f32 array of the result's shape, for steps that cannot be done in `out`."""
    dtype, (split, order) = DTYPES[row.dst.dtype], row.dst.storage
    target = out.transpose(order) if out is not None and row.dst.strided else out

    def store(x: Array) -> Array:
        x = x.reshape(split).transpose(order)
        if target is None:
            return x.astype(dtype, order="C")
        xp.copyto(target, x, casting="unsafe")
        return target

    def widen(x: Array) -> Array:
        if scratch is None:
            return x.astype(xp.float32, order="C")
        xp.copyto(scratch, x, casting="unsafe")
        return scratch

    def saturate(x: Array, low: int = -128, high: int = 127) -> Array:
        return xp.clip(xp.rint(x, out=x), low, high, out=x)

    def reorder(x: Array) -> Array:
        if row.dst.dtype == "s8":
            x = xp.rint(x, out=scratch)
            xp.clip(x, -128, 127, out=x)
        return store(x)

    def scaled_sum(*terms: Array) -> Array:
        total = xp.multiply(terms[0], dtype.type(SUM_SCALES[0]), out=out)
        spare = None if scratch is None else scratch.ravel().view(dtype)[: total.size].reshape(total.shape)
        for scale, term in zip(SUM_SCALES[1:], terms[1:], strict=True):
            total += xp.multiply(term, dtype.type(scale), out=spare)
        return total

    def gelu(x: Array) -> Array:
        special = importlib.import_module("cupyx.scipy.special" if xp.__name__ == "cupy" else "scipy.special")
        if x.dtype == xp.float32:
            y = special.ndtr(x, out=out)
            return xp.multiply(y, x, out=y)
        x = widen(x)
        return store(xp.multiply(x, special.ndtr(x), out=x))

    def swish(x: Array) -> Array:
        y = xp.negative(x, out=out)
        xp.add(xp.exp(y, out=y), dtype.type(1), out=y)
        return xp.divide(x, y, out=y)

    def swiglu(a: Array, b: Array) -> Array:
        y = swish(a)
        return xp.multiply(y, b, out=y)

    def quantize_groups(x: Array, scale: Array) -> Array:
        spare = None if scratch is None else scratch.reshape(-1, GROUP)
        steps = saturate(xp.divide(x.reshape(-1, GROUP), scale.reshape(-1, 1), out=spare), -8, 7)
        nibbles = steps.astype(xp.int8).view(xp.uint8).ravel()
        return xp.bitwise_or(nibbles[::2] & 15, nibbles[1::2] << 4, out=out)

    def dequantize_blocks(x: Array, scale: Array) -> Array:
        x = widen(x).reshape(len(scale), GROUP, -1, GROUP)
        return store(xp.multiply(x, scale[:, None, :, None], out=x))

    def normalise(pixels: Array, mean: Array, std: Array) -> Array:
        x = widen(pixels[:, ::-1])
        return store(xp.divide(xp.subtract(x, mean, out=x), std, out=x))

    def residual(x: Array, scale: Array, shift: Array, skip: Array) -> Array:
        x = xp.multiply(x, scale, out=scratch)
        x += shift
        x += skip
        x /= STEP
        return store(saturate(x, low=0))

    return {
        "reorder": reorder,
        "concat": lambda *parts: xp.concatenate(parts, axis=1, out=out),
        "sum": scaled_sum,
        "relu": lambda x: xp.maximum(x, 0, out=out),
        "gelu_erf": gelu,
        "tanh": lambda x: xp.tanh(x, out=out),
        "swish": swish,
        "add": lambda a, b: xp.add(a, b, out=out),
        "quantize_channels": lambda x, s: store(saturate(xp.divide(x, s[:, None, None], out=scratch))),
        "quantize_groups": quantize_groups,
        "dequantize_blocks": dequantize_blocks,
        "normalise": normalise,
        "swiglu": swiglu,
        "residual": residual,
    }[row.op]


def start(setup: Setup) -> str:
    return _module(setup).__version__


def everyday(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def prepare(row: Row, srcs: list[Array], dst: Array, setup: Setup) -> Job:
    xp = _module(setup)
    if setup.peer == "CuPy":
        if any(tensor.dtype == "f8_e4m3" for tensor in (*row.srcs, row.dst)):
            raise NotImplementedError("no 8-bit floats")
        xp.get_default_memory_pool().free_all_blocks()
        srcs, dst = [xp.from_dlpack(raw) for raw in srcs], xp.from_dlpack(dst)
    operands = list(map(view, srcs, row.srcs))
    if setup.allocates:
        return Job(partial(spell(xp, row), *operands), lambda result: result.ravel("K").view("B"))
    return Job(partial(spell(xp, row, view(dst, row.dst), xp.empty(row.dst.shape, xp.float32)), *operands))
