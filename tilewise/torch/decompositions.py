"""The table of decompositions that AOTAutograd applies while it traces.

A **decomposition** replaces one ATen operation with simpler ones, or returns `NotImplemented` to leave it
whole. We take those of PyTorch's that end in operations which we translate, and add a few of our own. The
operations that we translate directly are in the table too, only to be given eager's types and strides.
"""

from __future__ import annotations

import contextvars
import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ..memory.adapters import torch_internals
from ..memory.errors import Unimplemented
from .eager import NamedArguments, TensorTraits, arguments_by_name, eager_results
from .layer_operators import NAMESPACE
from .movement import CONSTANTS, VIEWS
from .pooling import POOL_DECOMPOSITIONS
from .rules import RULES, WRITES, rule_name
from .traced import dense_order, stride_order

aten = torch.ops.aten
# The operations for which PyTorch's own decompositions are used.
_DECOMPOSED = """
    addcdiv addcmul aminmax celu count_nonzero frac heaviside isneginf isposinf linalg_vector_norm logit
    logit_backward logsumexp masked_fill nan_to_num nansum rsub sinc xlogy elu elu_backward glu glu_backward
    hardshrink hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward
    leaky_relu leaky_relu_backward log_sigmoid_backward log_sigmoid_forward mish mish_backward _prelu_kernel
    _prelu_kernel_backward sigmoid_backward silu_backward softplus softplus_backward softshrink
    tanh_backward threshold threshold_backward native_dropout_backward _log_softmax _log_softmax_backward_data
    _safe_softmax _softmax _softmax_backward_data _batch_norm_no_update _batch_norm_with_update_functional
    _native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    native_batch_norm_backward _fused_rms_norm _fused_rms_norm_backward native_group_norm
    native_group_norm_backward native_layer_norm native_layer_norm_backward _weight_norm_interface
    binary_cross_entropy_backward binary_cross_entropy_with_logits huber_loss
    huber_loss_backward mse_loss mse_loss_backward nll_loss_forward nll_loss2d_forward smooth_l1_loss
    channel_shuffle pixel_shuffle pixel_unshuffle rot90 select_backward slice_backward stack take tril triu
    new_full new_ones new_zeros ones ones_like zero zeros zeros_like
""".split()
# The `_foreach_` operations that become one operation for each tensor.
_FOREACH = "add addcdiv addcmul div lerp maximum mul neg pow reciprocal sqrt sub".split()
# The names of the arguments that hold a number at which an operation's result jumps.
_THRESHOLDS = {
    aten.threshold: ["threshold"],
    aten.threshold_backward: ["threshold"],
    aten.hardtanh_backward: ["min_val", "max_val"],
    aten.logit_backward: ["eps"],
}
_MEAN_REDUCTION = 1  # ATen's code for a loss's `reduction="mean"`
# Whether the steps of one operation are being traced. Only the outermost is compared with eager PyTorch.
_is_decomposing = contextvars.ContextVar("is_decomposing", default=False)


def _with_mean(
    var_or_std: Any, x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    """Decompose `var_mean` or `std_mean`."""
    return var_or_std(x, dim, correction=correction, keepdim=keepdim), aten.mean.dim(x, dim, keepdim)


def _with_index(extreme: Any, index_of_extreme: Any, x: Any, dim: int, keepdim: bool = False) -> Any:
    """Decompose `max` or `min` along a dimension, which give the values and their indices."""
    if x.dtype is torch.bool:
        return NotImplemented
    return extreme(x, [dim], keepdim), index_of_extreme(x, dim, keepdim)


def _is_empty_vector(x: torch.Tensor) -> bool:
    """Return whether a tensor's shape is always (0,). Comparing a symbolic length would add a guard."""
    return x.ndim <= 1 and isinstance(x.shape[0], int) and x.shape[0] == 0


def _cat(tensors: Any, dim: int = 0) -> Any:
    """Drop the empty vectors from a `cat`, such as the one that an attention cache starts as."""
    kept = [x for x in tensors if not _is_empty_vector(x)]
    if not 0 < len(kept) < len(tensors):
        return NotImplemented
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
    return aten.cat([x.to(dtype) for x in kept], dim)


def _with_value_as_keyword(operation: Any, x: Any, a: Any, b: Any, value: Any = 1) -> Any:
    """Call `addcmul` or `addcdiv`, whose `foreach` forms take `value` by position."""
    return operation(x, a, b, value=value)


def _foreach(operation: Any, *args: Any, **kwargs: Any) -> Any:
    """Decompose an optimiser's operation on lists. An argument that is no list serves every place in them."""
    if operation in (torch.addcmul, torch.addcdiv):
        if isinstance(args[-1], torch.Tensor):  # That overload packs a number for each place into a tensor.
            return NotImplemented
        operation = functools.partial(_with_value_as_keyword, operation)
    count = next(len(arg) for arg in args if isinstance(arg, list))
    results = []
    for place in range(count):
        operands = [arg[place] if isinstance(arg, list) else arg for arg in args]
        results.append(operation(*operands, **kwargs))
    return results


def _smooth_l1_loss_backward(gradient: Any, x: Any, target: Any, reduction: int, beta: float) -> Any:
    """Return the gradient, with NaN kept. PyTorch's decomposition hides a NaN by taking its sign, 0."""
    wide = torch.promote_types(x.dtype, torch.float32)
    difference = x.to(wide) - target.to(wide)
    slope = torch.where(difference <= -beta, -1, torch.where(difference >= beta, 1, difference / beta))
    return slope * (gradient.to(wide) / x.numel() if reduction == _MEAN_REDUCTION else gradient)


def _nll_loss_backward(
    gradient: Any, x: Any, target: Any, weight: Any, reduction: int, ignore_index: int, total_weight: Any
) -> Any:
    """Return the gradient by a comparison with each class, where PyTorch's decomposition has a scatter."""
    if x.ndim < 2:
        return NotImplemented
    if reduction == _MEAN_REDUCTION:
        gradient = gradient / total_weight
    is_counted = target != ignore_index
    if weight is not None:
        gradient = gradient * weight[torch.where(is_counted, target, 0).long()]
    terms = torch.where(is_counted, -gradient, 0)
    classes = torch.arange(x.shape[1], device=x.device).view(-1, *[1] * (x.ndim - 2))
    return torch.where(classes == target.unsqueeze(1), terms.unsqueeze(1), 0)


def _has_inexact_threshold(op: Any, arguments: NamedArguments) -> bool:
    """Return whether an operation jumps at a number that its 16-bit type cannot hold.

    Some devices round that number first, and others do not.
    """
    thresholds = [arguments.get(name) for name in _THRESHOLDS.get(op.overloadpacket, ())]
    if not thresholds or arguments["self"].dtype not in (torch.float16, torch.bfloat16):
        return False
    finfo = torch.finfo(arguments["self"].dtype)
    return not all(threshold is None or _is_exact(threshold, finfo) for threshold in thresholds)


def _is_exact(number: Any, finfo: torch.finfo) -> bool:
    """Return whether a number is a constant that fits a float type's precision, and is not subnormal."""
    if not isinstance(number, int | float) or 0 < abs(number) < finfo.smallest_normal:
        return False
    fraction, _ = math.frexp(number)
    return math.isinf(number) or (2 * fraction / finfo.eps).is_integer()


def _in_memory_order_of(eager: TensorTraits, traced: torch.Tensor) -> torch.Tensor:
    """Return a traced result with its dimensions in memory in the order that eager PyTorch's has."""
    order = dense_order(eager)
    wanted, present = stride_order(eager), stride_order(traced)
    if order is None or present is None or wanted == present:
        return traced
    if sorted(wanted or ()) != sorted(present):  # The two differ in which extents are over 1.
        return traced
    blank = aten.full([traced.shape[dim] for dim in order], 0, dtype=traced.dtype, device=traced.device)
    # A permuted clone would be a view, which autograd does not let the caller write.
    return aten.copy(blank.permute([order.index(dim) for dim in range(traced.ndim)]), traced)


def _conformed(eager: TensorTraits | None, traced: torch.Tensor | None) -> torch.Tensor | None:
    """Return a traced result with the type and the memory order that eager PyTorch's has."""
    if eager is None or traced is None:
        return traced
    return _in_memory_order_of(eager, traced.to(eager.dtype))


def _as_eager(op: Any, decomposition: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> Any:
    """Trace an operation, or its decomposition, to results that have eager's types and strides.

    An operation that eager PyTorch refuses is left whole, so that it stays there and raises its own error.
    """
    if _is_decomposing.get():
        return decomposition(*args, **kwargs) if decomposition else NotImplemented
    arguments = arguments_by_name(op, args, kwargs)
    if _has_inexact_threshold(op, arguments):
        return NotImplemented
    try:
        results = eager_results(op, arguments)
    except Unimplemented:
        return NotImplemented
    token = _is_decomposing.set(True)
    try:
        traced = (decomposition or op)(*args, **kwargs)
        if traced is NotImplemented:
            return traced
        if isinstance(traced, torch.Tensor):
            return _conformed(results[0], traced)
        return tuple(map(_conformed, results, traced))
    finally:
        _is_decomposing.reset(token)


def _translated_operations() -> list[Any]:
    """Return the operations that we translate and that give a new tensor from others."""
    names = {name.partition(".")[0] for name in RULES.keys() - {*VIEWS, *CONSTANTS, *WRITES}}
    packets = [getattr(aten, name) for name in names - {"prims", NAMESPACE}]
    overloads = [getattr(packet, overload) for packet in packets for overload in packet.overloads()]
    return [op for op in overloads if rule_name(op)]


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Return the decomposition of each ATen overload that has one."""
    table = torch_internals.get_decompositions([getattr(aten, name) for name in _DECOMPOSED])
    table = table | dict.fromkeys(_translated_operations())  # None leaves an operation as it is.
    table |= POOL_DECOMPOSITIONS
    table |= {
        aten.cat.default: _cat,
        aten.nll_loss_backward.default: _nll_loss_backward,
        aten.nll_loss2d_backward.default: _nll_loss_backward,
        aten.smooth_l1_loss_backward.default: _smooth_l1_loss_backward,
        # Each of our operations has one result.
        aten.var_mean.correction: functools.partial(_with_mean, aten.var.correction),
        aten.std_mean.correction: functools.partial(_with_mean, aten.std.correction),
        aten.max.dim: functools.partial(_with_index, aten.amax, aten.argmax),
        aten.min.dim: functools.partial(_with_index, aten.amin, aten.argmin),
    }
    table = {op: functools.partial(_as_eager, op, decomposition) for op, decomposition in table.items()}
    for name in _FOREACH:
        packet = getattr(aten, f"_foreach_{name}")
        operation = torch.clamp_min if name == "maximum" else getattr(torch, name)
        for overload in packet.overloads():
            table[getattr(packet, overload)] = functools.partial(_foreach, operation)
    return table
