"""Tilewise's layers: array functions with `out=`, and `tw.vjp` of those. A forward pass saves nothing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tilewise as tw

from ..harness.data import Array
from ..harness.devices import device
from ..harness.layer_reference import logical
from ..workloads.layer_cases import DROPPED, GROUPS, PADDING, POOL_STRIDES, WINDOW, Layer
from ..workloads.table import EPS, Tensor
from . import Job, Setup


def _spell(layer: Layer, src: Array, *parameters: Array) -> tuple[Callable[..., Any], tuple[Any, ...], dict]:
    """The array function of a layer, with its arguments and its keywords."""
    if layer.op in POOL_STRIDES:
        options = {"stride": POOL_STRIDES[layer.op], "padding": PADDING}
        return tw.pool, (layer.op.removesuffix("_pool"), src, (WINDOW, WINDOW)), options
    return {
        "copy": lambda: (tw.reorder, (src,), {}),
        "resample": lambda: (tw.resample, (src, layer.dst.shape[2:]), {}),
        "group_norm": lambda: (tw.group_norm, (src, GROUPS, *parameters), {"eps": EPS}),
        "batch_norm": lambda: (tw.batch_norm, (src, *parameters), {"eps": EPS}),
        "dropout": lambda: (tw.dropout, (src, DROPPED), {"seed": 1}),
    }[layer.op]()


def prepare(layer: Layer, raw: dict[str, Array], setup: Setup) -> Job:
    def held(array: Array, tensor: Tensor) -> Array:
        if tensor.strided:
            return logical(array, tensor)
        return tw.engine("cpu").create_memory(tw.MemoryDesc(tensor.shape, tensor.dtype, tensor.layout), array)

    inputs = {name: held(raw[name], tensor) for name, tensor in layer.inputs.items()}
    outputs = [held(raw[name], tensor) for name, tensor in layer.outputs.items()]
    diff_dst = inputs.pop("diff_dst", None)
    function, args, options = _spell(layer, *inputs.values())
    if layer.op == "batch_norm" and layer.is_backward:
        diff_dst = diff_dst, None, None  # Its mean and its variance have no gradients.
    elif layer.op == "batch_norm":
        outputs += [
            held(device(setup.device).empty(layer.channels.nbytes, 0), layer.channels) for _ in range(2)
        ]
    out = tuple(outputs) if len(outputs) > 1 else outputs[0]
    if not layer.is_backward:
        return Job(partial(function, *args, **options, out=out))
    fetch = (lambda _: [out, function(*args, **options)]) if layer.op == "dropout" else None
    return Job(partial(tw.vjp(function), diff_dst, *args, **options, out=out), fetch)
