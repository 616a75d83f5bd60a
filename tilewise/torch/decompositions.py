"""Which of PyTorch's decompositions are applied: those that end in operations that we translate."""

from __future__ import annotations

import contextvars
import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ..memory.adapters import torch_internals
from ..memory.errors import Unimplemented
from .eager import Named, Traits, by_name, eager_results
from .movement import CONSTANTS, VIEWS
from .sizes import nesting, order_of
from .translation import RULES, name_of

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
    binary_cross_entropy_backward binary_cross_entropy_with_logits huber_loss
    huber_loss_backward mse_loss mse_loss_backward nll_loss_forward smooth_l1_loss
    channel_shuffle pixel_shuffle pixel_unshuffle rot90 select_backward slice_backward stack take tril triu
    new_full new_ones new_zeros ones ones_like zero zeros zeros_like
""".split()
_OVER_LISTS = "add addcdiv addcmul div lerp maximum mul neg pow reciprocal sqrt sub".split()
# The numbers at which an operation's result jumps.
_BOUNDS = {
    aten.threshold: ["threshold"],
    aten.threshold_backward: ["threshold"],
    aten.hardtanh_backward: ["min_val", "max_val"],
    aten.logit_backward: ["eps"],
}
_MEAN = 1  # among the reductions of a loss
_is_inside = contextvars.ContextVar("is_inside", default=False)  # the steps of one operation are being traced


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


def _smooth_l1_loss_backward(gradient: Any, x: Any, target: Any, reduction: int, beta: float) -> Any:
    """PyTorch's own decomposition takes the sign of a NaN, which is 0, and so hides it."""
    wide = torch.promote_types(x.dtype, torch.float32)
    difference = x.to(wide) - target.to(wide)
    slope = torch.where(difference <= -beta, -1, torch.where(difference >= beta, 1, difference / beta))
    return slope * (gradient.to(wide) / x.numel() if reduction == _MEAN else gradient)


def _has_inexact_bound(op: Any, named: Named) -> bool:
    """Tell whether it jumps at a number that its 16-bit type cannot hold. Some devices round that first."""
    bounds = [named.get(name) for name in _BOUNDS.get(op.overloadpacket, ())]
    if not bounds or named["self"].dtype not in (torch.float16, torch.bfloat16):
        return False
    fields = torch.finfo(named["self"].dtype)
    return not all(bound is None or _is_exact(bound, fields) for bound in bounds)


def _is_exact(number: Any, fields: torch.finfo) -> bool:
    if not isinstance(number, int | float) or 0 < abs(number) < fields.smallest_normal:
        return False
    fraction, _ = math.frexp(number)
    return math.isinf(number) or (2 * fraction / fields.eps).is_integer()


def _in_order_of(real: Traits, traced: torch.Tensor) -> torch.Tensor:
    """Return the traced result with its dimensions in memory in the order that the real one has."""
    order, wanted, present = order_of(real), nesting(real), nesting(traced)
    if order is None or present is None or wanted == present or sorted(wanted or ()) != sorted(present):
        return traced
    blank = aten.full([traced.shape[dim] for dim in order], 0, dtype=traced.dtype, device=traced.device)
    # A permuted clone would be a view, which autograd does not let the caller write.
    return aten.copy(blank.permute([order.index(dim) for dim in range(traced.ndim)]), traced)


def _like(real: Traits | None, traced: torch.Tensor | None) -> torch.Tensor | None:
    return traced if real is None or traced is None else _in_order_of(real, traced.to(real.dtype))


def _as_eager(op: Any, decomposition: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> Any:
    """Trace an operation, or its decomposition, to results that have eager's types and strides.

    One that eager refuses is left whole, so that it stays with PyTorch and raises PyTorch's own error.
    """
    if _is_inside.get():
        return decomposition(*args, **kwargs) if decomposition else NotImplemented
    named = by_name(op, args, kwargs)
    if _has_inexact_bound(op, named):
        return NotImplemented
    try:
        results = eager_results(op, named)
    except Unimplemented:
        return NotImplemented
    token = _is_inside.set(True)
    try:
        traced = (decomposition or op)(*args, **kwargs)
        if traced is NotImplemented:
            return traced
        is_lone = isinstance(traced, torch.Tensor)
        return _like(results[0], traced) if is_lone else tuple(map(_like, results, traced))
    finally:
        _is_inside.reset(token)


def _translated() -> list[Any]:
    """Return the operations that we translate and that give a new tensor from others."""
    names = {name.partition(".")[0] for name in RULES.keys() - VIEWS.keys() - CONSTANTS.keys()}
    packets = [getattr(aten, name) for name in names - {"prims", "copy_"}]
    overloads = [getattr(packet, overload) for packet in packets for overload in packet.overloads()]
    return [op for op in overloads if name_of(op)]


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    found = torch_internals.get_decompositions([getattr(aten, name) for name in _DECOMPOSED]) | dict.fromkeys(
        _translated()
    )
    found |= {
        aten.cat.default: _cat,
        aten.smooth_l1_loss_backward.default: _smooth_l1_loss_backward,
        # Each of our operations has one result.
        aten.var_mean.correction: functools.partial(_with_mean, aten.var.correction),
        aten.std_mean.correction: functools.partial(_with_mean, aten.std.correction),
        aten.max.dim: functools.partial(_with_place, aten.amax, aten.argmax),
        aten.min.dim: functools.partial(_with_place, aten.amin, aten.argmin),
    }
    found = {op: functools.partial(_as_eager, op, decomposition) for op, decomposition in found.items()}
    for name in _OVER_LISTS:
        packet = getattr(aten, f"_foreach_{name}")
        operation = torch.clamp_min if name == "maximum" else getattr(torch, name)
        for overload in packet.overloads():
            found[getattr(packet, overload)] = functools.partial(_for_each, operation)
    return found
