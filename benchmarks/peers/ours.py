"""Tilewise: bound primitives for the core rows, array functions for the rest and for allocating calls."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import tilewise as tw

from ..harness.data import Array, view
from ..harness.devices import device
from ..harness.reference import REDUCTIONS
from ..workloads.table import EPS, GROUP, STEP, SUM_SCALES, Row, Tensor
from . import Job, Setup


def normalise(pixels: Array, mean: Array, std: Array) -> Array:
    return (pixels - mean) / std


def swiglu(a: Array, b: Array) -> Array:
    return tw.eltwise("swish", a) * b


def residual(x: Array, scale: Array, shift: Array, skip: Array) -> Array:
    return tw.quantize(tw.eltwise("relu", x * scale + shift + skip), STEP)


def moments(x: Array) -> Array:
    return x.var((0, 2, 3)), x.mean((0, 2, 3))


def add_norm_fp8(x: Array, skip: Array, weight: Array) -> Array:
    total = x + skip
    codes, scale, _ = tw.quantize_dynamic(tw.rms_norm(total, weight, eps=EPS), block=(-1,), dtype="f8_e4m3")
    return codes, scale, total


def start(setup: Setup) -> str:
    tw.set_num_threads(setup.threads)
    return getattr(tw, "__version__", "")


def everyday(function: Callable[..., Any]) -> Callable[..., Any]:
    return tw.jit(function)


def prepare(row: Row, srcs: list[Array], dst: Array, setup: Setup) -> Job:
    engine = device("opencl").engine if setup.device == "opencl" else tw.engine(setup.device, 0)
    # Reading the pointers of hundreds of tensors takes longer than a GPU needs to move their contents.
    bound = not (row.extended or row.op in REDUCTIONS) or (row.op == "concat" and setup.device == "cuda")
    if bound and not setup.allocates:
        return _bind(row, srcs, dst, engine, setup)
    typed = view
    if setup.device == "cuda":
        from .pytorch import typed

    def held(raw: Array, tensor: Tensor) -> Array:
        return typed(raw, tensor) if tensor.strided else engine.create_memory(_desc(tensor), raw)

    call = _array_call(row, list(map(held, srcs, row.srcs)))
    if setup.allocates:
        options = {} if row.more else {"dtype": row.dst.dtype, "layout": row.dst.layout}
        return Job(
            partial(call, **options), lambda results: _stored_bytes(results[0] if row.more else results)
        )
    more = [held(device(setup.device).empty(tensor.nbytes, setup.offset), tensor) for tensor in row.more]
    return Job(partial(call, out=(held(dst, row.dst), *more) if more else held(dst, row.dst)))


def _desc(tensor: Tensor) -> tw.MemoryDesc:
    return tw.MemoryDesc(tensor.shape, tensor.dtype, tensor.layout)


def _stored_bytes(result: Array) -> np.ndarray:
    if isinstance(result, np.ndarray):
        return result.ravel("K").view("B")
    return np.frombuffer(result.tobytes(), "B")


def _operation(row: Row) -> Any:
    srcs, dst = [_desc(tensor) for tensor in row.srcs], _desc(row.dst)
    match row.op:
        case "reorder":
            return tw.Reorder(srcs[0], dst)
        case "quantize_channels":
            return tw.Reorder(srcs[0], dst, attr=tw.Attr(dst=tw.Scale(srcs[1], axis=1)))
        case "concat":
            return tw.Concat(srcs, 1, dst=dst)
        case "sum":
            return tw.Sum(srcs, SUM_SCALES, dst=dst)
        case "add":
            return tw.Binary("add", *srcs, dst=dst)
    return tw.Eltwise(row.op, srcs[0], dst=dst)


def _bind(row: Row, srcs: list[Array], dst: Array, engine: Any, setup: Setup) -> Job:
    def memory(raw: Array, tensor: Tensor) -> tw.Memory:
        desc = _desc(tensor)
        if setup.device != "opencl":
            return engine.create_memory(desc, raw)
        return tw.reorder(tw.engine("cpu", 0).create_memory(desc, raw), out=engine.create_memory(desc))

    pd, out = engine.primitive_desc(_operation(row)), memory(dst, row.dst)
    run = pd.create().bind(*map(memory, srcs, row.srcs), dst=out)
    return Job(run, (lambda _: _stored_bytes(out)) if setup.device == "opencl" else None, pd.name)


def _array_call(row: Row, srcs: list[Array]) -> Callable[..., Array]:
    match row.op:
        case "reorder":
            return partial(tw.reorder, *srcs)
        case "quantize_channels":
            return partial(tw.quantize, *srcs, axis=1)
        case "quantize_groups":
            return partial(tw.quantize, *srcs, block=(1, GROUP))
        case "dequantize_blocks":
            return partial(tw.dequantize, *srcs, block=(GROUP, GROUP))
        case "concat":
            return partial(tw.concat, srcs, 1)
        case "sum":
            return partial(tw.sum, srcs, SUM_SCALES)
        case "add":
            return partial(tw.binary, "add", *srcs)
        case "normalise":
            pixels = srcs[0]
            if not isinstance(pixels, np.ndarray):  # A PyTorch tensor cannot have a negative stride.
                import cupy

                pixels = cupy.from_dlpack(pixels)
            return partial(tw.fuse(normalise), pixels[:, ::-1], *srcs[1:])
        case "swiglu":
            return partial(tw.fuse(swiglu), *srcs)
        case "residual":
            return partial(tw.fuse(residual), *srcs)
        case "total":
            return partial(tw.reduce, "sum", *srcs, row.axes, keepdims=True)
        case "argmax":
            return partial(tw.reduce, "argmax", *srcs, row.axes)
        case "softmax":
            return partial(tw.softmax, *srcs, row.axes)
        case "layer_norm" | "rms_norm":
            return partial(getattr(tw, row.op), *srcs, eps=EPS)
        case "dynamic":
            return partial(
                tw.quantize_dynamic,
                *srcs,
                block=row.block,
                dtype=row.dst.dtype,
                scale_dtype=row.more[0].dtype,
            )
        case "moments" | "add_norm_fp8":
            return partial(tw.fuse(moments if row.op == "moments" else add_norm_fp8), *srcs)
    return partial(tw.eltwise, row.op, *srcs)
