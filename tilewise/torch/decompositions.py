"""Which of PyTorch's decompositions are applied: those that end in operations that we translate."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions

from .translation import name_of

aten = torch.ops.aten
_DECOMPOSED = """
    addcdiv addcmul aminmax celu count_nonzero frac heaviside isneginf isposinf linalg_vector_norm logit
    logit_backward logsumexp masked_fill nan_to_num nansum rsub sinc xlogy elu elu_backward glu glu_backward
    hardshrink hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward
    leaky_relu leaky_relu_backward log_sigmoid_backward log_sigmoid_forward mish mish_backward _prelu_kernel
    _prelu_kernel_backward sigmoid_backward silu silu_backward softplus softplus_backward softshrink
    tanh_backward threshold threshold_backward native_dropout_backward _log_softmax _log_softmax_backward_data
    _safe_softmax _softmax _softmax_backward_data _batch_norm_no_update _batch_norm_with_update_functional
    _native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    native_batch_norm_backward _fused_rms_norm _fused_rms_norm_backward native_group_norm
    native_group_norm_backward native_layer_norm native_layer_norm_backward _weight_norm_interface
    binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits huber_loss
    huber_loss_backward mse_loss mse_loss_backward nll_loss_forward smooth_l1_loss smooth_l1_loss_backward
    channel_shuffle pixel_shuffle pixel_unshuffle rot90 select_backward slice_backward stack take tril triu
    new_full new_ones new_zeros ones ones_like zero zeros zeros_like
""".split()
_OVER_LISTS = "add addcdiv addcmul div lerp maximum mul neg pow reciprocal sqrt sub".split()


def _with_mean(spread: Any, x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    return spread(x, dim, correction=correction, keepdim=keepdim), aten.mean.dim(x, dim, keepdim)


def _with_place(extreme: Any, place: Any, x: Any, dim: int, keepdim: bool = False) -> Any:
    if x.dtype is torch.bool:
        return NotImplemented
    return extreme(x, [dim], keepdim), place(x, dim, keepdim)


def _cat(tensors: Any, dim: int = 0) -> Any:
    """Without the empty vectors that a cache of keys starts from."""
    kept = [x for x in tensors if x.ndim > 1 or not isinstance(x.shape[0], int) or x.shape[0]]
    if not 0 < len(kept) < len(tensors):
        return NotImplemented
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
    return aten.cat([x.to(dtype) for x in kept], dim)


def _for_each(operation: Any, *args: Any, **kwargs: Any) -> Any:
    """An optimiser's operation on lists of tensors. A third or fourth operand is a number for each."""
    if operation in (torch.addcmul, torch.addcdiv):
        if isinstance(args[-1], torch.Tensor):
            return NotImplemented
        operation = functools.partial(lambda f, x, a, b, value=1: f(x, a, b, value=value), operation)
    count = next(len(arg) for arg in args if isinstance(arg, list))
    return [
        operation(*(arg[n] if isinstance(arg, list) else arg for arg in args), **kwargs) for n in range(count)
    ]


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    found = get_decompositions([getattr(aten, name) for name in _DECOMPOSED])
    for name in _OVER_LISTS:
        packet = getattr(aten, f"_foreach_{name}")
        operation = torch.clamp_min if name == "maximum" else getattr(torch, name)
        for overload in packet.overloads():
            found[getattr(packet, overload)] = functools.partial(_for_each, operation)
    return {
        **{op: rule for op, rule in found.items() if not name_of(op)},
        aten.cat.default: _cat,
        # Each of our operations has one result.
        aten.var_mean.correction: functools.partial(_with_mean, aten.var.correction),
        aten.std_mean.correction: functools.partial(_with_mean, aten.std.correction),
        aten.max.dim: functools.partial(_with_place, aten.amax, aten.argmax),
        aten.min.dim: functools.partial(_with_place, aten.amin, aten.argmin),
    }
