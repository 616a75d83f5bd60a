"""PyTorch's layers as ATen operators. A backward one is called directly, with what the forward one saved."""

import ctypes
import math
import sys
from collections.abc import Callable
from functools import partial

import torch

from ..harness.data import Array
from ..workloads.layer_cases import DROPPED, GROUPS, PADDING, POOL_STRIDES, WINDOW, Layer
from ..workloads.table import EPS
from . import Job, Setup
from .pytorch import aten, typed

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # From malloc.h.
ALL_GRADIENTS = [True, True, True]

# A forward call, and a function that takes its results and `diff_dst`, and gives the backward call.
Passes = tuple[Callable[[], Array], Callable[[Array, Array], Callable[[], Array]]]


def _recycle_memory() -> None:
    """Make glibc keep what is freed. The operators allocate, and would otherwise be timed on page faults."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def _pooling(layer: Layer) -> tuple[list[int], ...]:
    return tuple([n, n] for n in (WINDOW, POOL_STRIDES[layer.op], PADDING))


def _max_pool(layer: Layer, src: Array) -> Passes:
    options = *_pooling(layer), [1, 1], False
    return partial(aten.max_pool2d_with_indices, src, *options), lambda saved, diff_dst: partial(
        aten.max_pool2d_with_indices_backward, diff_dst, src, *options, saved[1]
    )


def _mean_pool(layer: Layer, src: Array) -> Passes:
    options = *_pooling(layer), False, False, None
    return partial(aten.avg_pool2d, src, *options), lambda _, diff_dst: partial(
        aten.avg_pool2d_backward, diff_dst, src, *options
    )


def _resample(layer: Layer, src: Array) -> Passes:
    size = layer.dst.shape[2:]
    return partial(aten.upsample_bilinear2d.default, src, size, False), lambda _, diff_dst: partial(
        aten.upsample_bilinear2d_backward, diff_dst, size, src.shape, False
    )


def _group_norm(layer: Layer, src: Array, weight: Array, bias: Array) -> Passes:
    extents = *src.shape[:2], math.prod(src.shape[2:]), GROUPS
    # On a GPU it takes only nchw, to which a forward pass converts. Its result, and so `diff_dst`, stay so.
    as_taken = torch.Tensor.contiguous if src.is_cuda else lambda x: x

    def backward(saved: Array, diff_dst: Array) -> Callable[[], Array]:
        tensors = as_taken(diff_dst), as_taken(src), *saved[1:], weight
        return partial(aten.native_group_norm_backward, *tensors, *extents, ALL_GRADIENTS)

    return lambda: aten.native_group_norm(as_taken(src), weight, bias, *extents, EPS), backward


def _batch_norm(layer: Layer, src: Array, weight: Array, bias: Array) -> Passes:
    """These operators choose cuDNN where `nn.BatchNorm2d` would."""

    def backward(saved: Array, diff_dst: Array) -> Callable[[], Array]:
        _, mean, inverse_std, reserve, choice = saved
        tensors = src, diff_dst, weight, None, None, mean, inverse_std
        return partial(
            aten._batch_norm_impl_index_backward, choice, *tensors, True, EPS, ALL_GRADIENTS, reserve
        )

    return partial(aten._batch_norm_impl_index, src, weight, bias, None, None, True, 0.1, EPS, True), backward


def _dropout(layer: Layer, src: Array) -> Passes:
    return partial(aten.native_dropout, src, DROPPED, True), lambda saved, diff_dst: partial(
        aten.native_dropout_backward, diff_dst, saved[1], 1 / (1 - DROPPED)
    )


LAYERS: dict[str, Callable[..., Passes]] = {
    "max_pool": _max_pool,
    "mean_pool": _mean_pool,
    "resample": _resample,
    "group_norm": _group_norm,
    "batch_norm": _batch_norm,
    "dropout": _dropout,
}


def prepare(layer: Layer, raw: dict[str, Array], setup: Setup) -> Job:
    if not layer.src.strided:
        raise NotImplementedError("it has no blocked layouts")
    _recycle_memory()
    inputs = {name: typed(raw[name], tensor) for name, tensor in layer.inputs.items()}
    if layer.op == "copy":
        return Job(partial(typed(raw["dst"], layer.dst).copy_, inputs["src"]))
    diff_dst = inputs.pop("diff_dst", None)
    run, backward = LAYERS[layer.op](layer, **inputs)
    forward_results = []
    if layer.is_backward:
        saved = run()
        run = backward(saved, diff_dst)
        forward_results = [saved[0]] if layer.op == "dropout" else []

    def fetch(returned: Array) -> list[Array]:
        results = list(returned[: len(layer.outputs)]) if isinstance(returned, tuple) else [returned]
        return [x if x.is_cuda else x.numpy() for x in results + forward_results]

    return Job(run, fetch)
