"""oneDNN's C interface through ctypes, with prebuilt primitives."""

import ctypes
import ctypes.util
import functools
import os
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from dataclasses import replace
from pathlib import Path

from ..harness.data import Array, view
from ..workloads.table import EPS, GROUP, SUM_SCALES, Row, Tensor
from . import Job, Setup

# From dnnl_types.h.
TYPES = {"f16": 1, "bf16": 2, "f32": 3, "s32": 4, "s8": 5, "u8": 6, "f8_e4m3": 10, "s4": 11}
ELTWISE = {"relu": 0x20, "tanh": 0x21, "swish": 0x2C, "gelu_erf": 0x31}
CPU = IN_ORDER = 1
UNIMPLEMENTED, QUERY_NAME, INFERENCE, ADD = 3, 8, 96, 0x1FFF0
SRC, DST, MULTIPLE_SRC, SCALES = 1, 17, 1024, 4096
REDUCTION_SUM, SOFTMAX, SCALE, SHIFT = 0x2FFF4, 0x30000, 51, 52
NORMS = {
    "layer_norm": 0x2 | 0x4,
    "rms_norm": 0x2 | 0x20,
}  # The flags for a scale, and for a shift or no mean.

# The argument that is scaled, the mask of axes that the scale varies along, and its groups.
SCALED = {
    "quantize_channels": (DST, 0b10, ()),
    "dequantize_blocks": (SRC, 0b11, (GROUP, GROUP)),
}

Dims = c_int64 * 12


class Argument(ctypes.Structure):
    _fields_ = (("index", c_int), ("memory", c_void_p))


def _root_libraries(pattern: str) -> list[str]:
    root = os.environ.get("ONEDNN_ROOT")
    return sorted(str(path) for path in Path(root).glob(f"lib*/{pattern}")) if root else []


def environment() -> dict[str, str]:
    """oneDNN's own libstdc++ has to be loaded before NumPy brings in the system's, which may be older."""
    own = _root_libraries("libstdc++.so.6")[:1]
    return {"LD_PRELOAD": " ".join([*own, os.environ.get("LD_PRELOAD", "")]).strip()} if own else {}


@functools.cache
def library() -> ctypes.CDLL:
    path = next(iter(_root_libraries("libdnnl.*")), None) or ctypes.util.find_library("dnnl")
    if path is None:
        raise ImportError("no libdnnl; set ONEDNN_ROOT to the prefix of conda-forge's onednn")
    dnnl = ctypes.CDLL(path)
    dnnl.dnnl_version.restype = POINTER(c_int * 3)
    dnnl.dnnl_fmt_tag2str.restype = c_char_p
    dnnl.dnnl_primitive_desc_query_md.restype = c_void_p
    dnnl.dnnl_memory_desc_get_size.restype = c_size_t
    return dnnl


def call(function: str, *args: object) -> None:
    status = getattr(library(), f"dnnl_{function}")(*args)
    if status == UNIMPLEMENTED:
        raise NotImplementedError("no implementation on this CPU")
    if status:
        raise RuntimeError(f"dnnl_{function} returned status {status}")


def create(function: str, *args: object) -> c_void_p:
    handle = c_void_p()
    call(function, byref(handle), *args)
    return handle


def memory_desc(tensor: Tensor) -> c_void_p:
    tag = next(n for n in range(2000) if library().dnnl_fmt_tag2str(n).decode() == tensor.layout)
    rank, dims = len(tensor.shape), Dims(*tensor.shape)
    return create("memory_desc_create_with_tag", rank, dims, TYPES[tensor.dtype], tag)


def _f32_terms(row: Row, srcs: list[Array]) -> tuple[Row, list[Array]]:
    """Its quick norms take their weights in f32 alone."""
    terms = [view(raw, tensor).astype("f4") for raw, tensor in zip(srcs[1:], row.srcs[1:], strict=True)]
    widened = (replace(tensor, dtype="f32") for tensor in row.srcs[1:])
    return replace(row, srcs=(row.srcs[0], *widened)), [srcs[0], *terms]


def _primitive_desc(row: Row, engine: c_void_p) -> tuple[c_void_p, list[int]]:
    """Also gives the argument index of each source."""
    srcs, count = [memory_desc(tensor) for tensor in row.srcs], len(row.srcs)
    dst = memory_desc(row.dst) if row.dst.dtype in TYPES else None
    array, many = (c_void_p * count)(*srcs), [MULTIPLE_SRC + i for i in range(count)]
    if row.op == "reorder":
        return create("reorder_primitive_desc_create", srcs[0], engine, dst, engine, None), [SRC]
    if row.op in SCALED:
        index, mask, groups = SCALED[row.op]
        attr = create("primitive_attr_create")
        call("primitive_attr_set_scales", attr, index, mask, len(groups), Dims(*groups), TYPES["f32"])
        pd = create("reorder_primitive_desc_create", srcs[0], engine, dst, engine, attr)
        return pd, [SRC, SCALES | index]
    if row.op == "concat":
        return create("concat_primitive_desc_create", engine, dst, count, 1, array, None), many
    if row.op == "sum":
        scales = (c_float * count)(*SUM_SCALES)
        return create("sum_primitive_desc_create", engine, dst, count, scales, array, None), many
    if row.op == "add":
        return create("binary_primitive_desc_create", engine, ADD, *srcs, dst, None), [SRC, SRC + 1]
    if row.op in ELTWISE:
        alpha, beta = c_float(row.op == "swish"), c_float(0)
        args = (engine, INFERENCE, ELTWISE[row.op], srcs[0], dst, alpha, beta, None)
        return create("eltwise_forward_primitive_desc_create", *args), [SRC]
    if row.op == "total":
        args = (engine, REDUCTION_SUM, srcs[0], dst, c_float(0), c_float(0), None)
        return create("reduction_primitive_desc_create", *args), [SRC]
    if row.op == "softmax":
        args = (engine, INFERENCE, SOFTMAX, srcs[0], dst, *row.axes, None)
        return create("softmax_forward_primitive_desc_create", *args), [SRC]
    if row.op in NORMS:
        args = (
            engine,
            INFERENCE,
            srcs[0],
            dst,
            None,
            TYPES[row.srcs[1].dtype],
            c_float(EPS),
            NORMS[row.op],
            None,
        )
        return create("layer_normalization_forward_primitive_desc_create_v2", *args), [SRC, SCALE, SHIFT][
            :count
        ]
    if row.op in ("moments", "argmax", "dynamic"):
        raise NotImplementedError("it has no such primitive")
    if row.op == "quantize_groups":
        raise NotImplementedError("it refuses groups in a destination's scales")
    raise NotImplementedError("not compared on fused rows")


def bind(pd: c_void_p, engine: c_void_p, operands: dict[int, tuple[c_void_p, Array]]) -> Job:
    """The job that executes a primitive, given the descriptor and the array for each argument's index."""
    name = c_char_p()
    call("primitive_desc_query", pd, QUERY_NAME, 0, byref(name))
    arguments = [
        Argument(index, create("memory_create", desc, engine, c_void_p(raw.ctypes.data)))
        for index, (desc, raw) in operands.items()
    ]
    primitive, stream = create("primitive_create", pd), create("stream_create", engine, IN_ORDER)
    table = (Argument * len(arguments))(*arguments)
    # An OpenMP build has finished when the call returns, so nothing waits on the stream.
    run = functools.partial(library().dnnl_primitive_execute, primitive, stream, len(arguments), table)
    vars(run)["operands"] = operands  # which must outlive it
    return Job(run, implementation=(name.value or b"").decode())


def start(setup: Setup) -> str:
    return ".".join(map(str, library().dnnl_version().contents))


def prepare(row: Row, srcs: list[Array], dst: Array, setup: Setup) -> Job:
    if len(srcs) > 512:
        raise NotImplementedError("it refuses to execute with more than 512 inputs")
    row, srcs = _f32_terms(row, srcs) if row.op in NORMS else (row, srcs)
    engine = create("engine_create", CPU, c_size_t(0))
    pd, indices = _primitive_desc(row, engine)
    operands = zip([*indices, DST], [*row.srcs, row.dst], [*srcs, dst], strict=True)
    return bind(pd, engine, {index: (memory_desc(tensor), raw) for index, tensor, raw in operands})
