"""oneDNN's C interface through ctypes, with prebuilt primitives."""

import ctypes
import ctypes.util
import functools
import os
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

from ..data import Array
from ..workloads import GROUP, SUM_SCALES, Row, Tensor
from . import Job, Setup

# From dnnl_types.h.
TYPES = {"f16": 1, "bf16": 2, "f32": 3, "s8": 5, "u8": 6, "f8_e4m3": 10, "s4": 11}
ELTWISE = {"relu": 0x20, "tanh": 0x21, "swish": 0x2C, "gelu_erf": 0x31}
CPU = IN_ORDER = 1
UNIMPLEMENTED, QUERY_NAME, INFERENCE, ADD = 3, 8, 96, 0x1FFF0
SRC, DST, MULTIPLE_SRC, SCALES = 1, 17, 1024, 4096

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
def _library() -> ctypes.CDLL:
    path = next(iter(_root_libraries("libdnnl.*")), None) or ctypes.util.find_library("dnnl")
    if path is None:
        raise ImportError("no libdnnl; set ONEDNN_ROOT to the prefix of conda-forge's onednn")
    library = ctypes.CDLL(path)
    library.dnnl_version.restype = POINTER(c_int * 3)
    library.dnnl_fmt_tag2str.restype = c_char_p
    return library


def _call(function: str, *args: object) -> None:
    status = getattr(_library(), f"dnnl_{function}")(*args)
    if status == UNIMPLEMENTED:
        raise NotImplementedError("no implementation on this CPU")
    if status:
        raise RuntimeError(f"dnnl_{function} returned status {status}")


def _create(function: str, *args: object) -> c_void_p:
    handle = c_void_p()
    _call(function, byref(handle), *args)
    return handle


def _desc(tensor: Tensor) -> c_void_p:
    tag = next(n for n in range(2000) if _library().dnnl_fmt_tag2str(n).decode() == tensor.layout)
    rank, dims = len(tensor.shape), Dims(*tensor.shape)
    return _create("memory_desc_create_with_tag", rank, dims, TYPES[tensor.dtype], tag)


def _primitive_desc(row: Row, engine: c_void_p) -> tuple[c_void_p, list[int]]:
    """Also gives the argument index of each source."""
    srcs, dst, count = [_desc(tensor) for tensor in row.srcs], _desc(row.dst), len(row.srcs)
    array, many = (c_void_p * count)(*srcs), [MULTIPLE_SRC + i for i in range(count)]
    if row.op == "reorder":
        return _create("reorder_primitive_desc_create", srcs[0], engine, dst, engine, None), [SRC]
    if row.op in SCALED:
        index, mask, groups = SCALED[row.op]
        attr = _create("primitive_attr_create")
        _call("primitive_attr_set_scales", attr, index, mask, len(groups), Dims(*groups), TYPES["f32"])
        pd = _create("reorder_primitive_desc_create", srcs[0], engine, dst, engine, attr)
        return pd, [SRC, SCALES | index]
    if row.op == "concat":
        return _create("concat_primitive_desc_create", engine, dst, count, 1, array, None), many
    if row.op == "sum":
        scales = (c_float * count)(*SUM_SCALES)
        return _create("sum_primitive_desc_create", engine, dst, count, scales, array, None), many
    if row.op == "add":
        return _create("binary_primitive_desc_create", engine, ADD, *srcs, dst, None), [SRC, SRC + 1]
    if row.op in ELTWISE:
        alpha, beta = c_float(row.op == "swish"), c_float(0)
        args = (engine, INFERENCE, ELTWISE[row.op], srcs[0], dst, alpha, beta, None)
        return _create("eltwise_forward_primitive_desc_create", *args), [SRC]
    if row.op == "quantize_groups":
        raise NotImplementedError("it refuses groups in a destination's scales")
    raise NotImplementedError("not compared on fused rows")


def start(setup: Setup) -> str:
    return ".".join(map(str, _library().dnnl_version().contents))


def prepare(row: Row, srcs: list[Array], dst: Array, setup: Setup) -> Job:
    if len(srcs) > 512:
        raise NotImplementedError("it refuses to execute with more than 512 inputs")
    engine = _create("engine_create", CPU, c_size_t(0))
    pd, indices = _primitive_desc(row, engine)
    name = c_char_p()
    _call("primitive_desc_query", pd, QUERY_NAME, 0, byref(name))
    arguments = [
        Argument(index, _create("memory_create", _desc(tensor), engine, c_void_p(raw.ctypes.data)))
        for index, tensor, raw in zip([*indices, DST], [*row.srcs, row.dst], [*srcs, dst], strict=True)
    ]
    primitive, stream = _create("primitive_create", pd), _create("stream_create", engine, IN_ORDER)
    table = (Argument * len(arguments))(*arguments)
    # An OpenMP build has finished when the call returns, so nothing waits on the stream.
    run = functools.partial(_library().dnnl_primitive_execute, primitive, stream, len(arguments), table)
    return Job(run, implementation=(name.value or b"").decode())
