"""oneDNN's layers at their best: a forward pass writes no workspace, and a backward pass is given one."""

from ctypes import c_float, c_int64, c_size_t, c_void_p
from dataclasses import replace

import numpy as np

from ..harness import data
from ..harness.data import Array, view
from ..workloads.layer_cases import DROPPED, GROUPS, PADDING, POOL_STRIDES, WINDOW, Layer
from ..workloads.table import DTYPES, EPS, Tensor
from . import Job, Setup
from .onednn import (
    CPU,
    DST,
    INFERENCE,
    SCALE,
    SCALES,
    SHIFT,
    SRC,
    Dims,
    bind,
    call,
    create,
    library,
    memory_desc,
)

# From dnnl_types.h.
TRAINING, BACKWARD, USE_SCALE_AND_SHIFT, QUERY_ARGUMENT = 64, 128, 0x2 | 0x4, 255
POOLS = {"max_pool": 0x1FF, "mean_pool": 0x3FF}
LINEAR_RESAMPLING, LINEAR_ELTWISE, MUL = 0x2FFF1, 0x26, 0x1FFF1
MEAN, VARIANCE, WORKSPACE, MASK, PROBABILITY, SEED = 49, 50, 64, 509, 510, 511
INDICES = {
    "src": SRC,
    "dst": DST,
    "weight": SCALE,
    "bias": SHIFT,
    "diff_src": 129,
    "diff_dst": 145,
    "diff_weight": 255,
    "diff_bias": 256,
}

Operands = dict[int, tuple[c_void_p, Array]]


def _pooling(layer: Layer) -> tuple[Dims, ...]:
    """The strides, the window, the gaps of a dilation, and the padding before and after."""
    return tuple(Dims(n, n) for n in (POOL_STRIDES[layer.op], WINDOW, 0, PADDING, PADDING))


def _norm_settings(layer: Layer) -> tuple[str, tuple[object, ...]]:
    groups = (c_int64(GROUPS),) if layer.op == "group_norm" else ()
    return f"{layer.op}alization", (*groups, c_float(EPS), USE_SCALE_AND_SHIFT)


def _forward_desc(layer: Layer, engine: c_void_p) -> c_void_p:
    src, dst = memory_desc(layer.src), memory_desc(layer.dst)
    kind = TRAINING if layer.is_backward or layer.op == "batch_norm" else INFERENCE
    if layer.op == "copy":
        return create("reorder_primitive_desc_create", src, engine, dst, engine, None)
    if layer.op in POOLS:
        name, args = "pooling", (POOLS[layer.op], src, dst, *_pooling(layer))
    elif layer.op == "resample":
        name, args = "resampling", (LINEAR_RESAMPLING, None, src, dst)
    else:
        name, settings = _norm_settings(layer)
        args = src, dst, *settings
    return create(f"{name}_forward_primitive_desc_create", engine, kind, *args, None)


def _backward_desc(layer: Layer, engine: c_void_p, forward: c_void_p) -> c_void_p:
    src, dst = memory_desc(layer.src), memory_desc(layer.dst)
    if layer.op in POOLS:
        name, args = "pooling", (POOLS[layer.op], src, dst, *_pooling(layer))
    elif layer.op == "resample":
        name, args = "resampling", (LINEAR_RESAMPLING, None, src, dst)
    else:
        name, settings = _norm_settings(layer)
        args = BACKWARD, src, dst, src, *settings
    return create(f"{name}_backward_primitive_desc_create", engine, *args, forward, None)


def _operands(pd: c_void_p, arrays: dict[int, Array]) -> Operands:
    """The operands that a primitive takes. `arrays` gains those that it lacks, such as a workspace."""
    operands = {}
    for index in (*INDICES.values(), MEAN, VARIANCE, WORKSPACE):
        desc = c_void_p(library().dnnl_primitive_desc_query_md(pd, QUERY_ARGUMENT, index))
        if nbytes := library().dnnl_memory_desc_get_size(desc):
            operands[index] = desc, arrays.setdefault(index, data.empty(nbytes))
    return operands


def _scalar(value: float, dtype: str) -> tuple[c_void_p, Array]:
    tensor = Tensor((1,), dtype, "a")
    return memory_desc(tensor), np.array([value], DTYPES[dtype])


def _dropout(layer: Layer, raw: dict[str, Array], engine: c_void_p) -> Job:
    """It has dropout only as an attribute, here of the identity. Backward, it multiplies by the mask."""
    desc, mask = memory_desc(layer.src), replace(layer.src, dtype="u8")
    dst, saved = raw.get("dst", data.empty(layer.dst.nbytes)), (memory_desc(mask), data.empty(mask.nbytes))
    attr = create("primitive_attr_create")
    call("primitive_attr_set_dropout", attr, saved[0])
    args = engine, TRAINING, LINEAR_ELTWISE, desc, desc, c_float(1), c_float(0), attr
    operands = {SRC: (desc, raw["src"]), DST: (desc, dst), MASK: saved}
    operands |= {PROBABILITY: _scalar(DROPPED, "f32"), SEED: _scalar(1, "s32")}
    forward = bind(create("eltwise_forward_primitive_desc_create", *args), engine, operands)
    if not layer.is_backward:
        return forward
    forward.run()
    attr = create("primitive_attr_create")
    call("primitive_attr_set_scales_mask", attr, SRC, 0)
    pd = create("binary_primitive_desc_create", engine, MUL, desc, saved[0], desc, attr)
    operands = {SRC: (desc, raw["diff_dst"]), SRC + 1: saved, DST: (desc, raw["diff_src"])}
    backward = bind(pd, engine, operands | {SCALES | SRC: _scalar(1 / (1 - DROPPED), "f32")})
    return replace(backward, fetch=lambda _: [view(x, layer.src) for x in (raw["diff_src"], dst)])


def prepare(layer: Layer, raw: dict[str, Array], setup: Setup) -> Job:
    engine = create("engine_create", CPU, c_size_t(0))
    if layer.op == "dropout":
        return _dropout(layer, raw, engine)
    arrays = {INDICES[name]: array for name, array in raw.items()}
    pd = _forward_desc(layer, engine)
    forward = bind(pd, engine, _operands(pd, arrays))
    if not layer.is_backward:
        return forward
    forward.run()
    pd = _backward_desc(layer, engine, pd)
    return bind(pd, engine, _operands(pd, arrays))
