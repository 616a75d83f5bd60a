"""The operators that stand in a traced graph for layers of ours which have no ATen operation of their own.

Each has a rule. Where that declines, the operator's kernel runs, which only calls other kernels.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..functions.randomness import dropout
from .traced import stride_order

NAMESPACE = "tilewise_layers"
_library = torch.library.Library(NAMESPACE, "DEF")


def _define(schema: str, kernel: Any, fake_kernel: Any = None) -> Any:
    """Register an operator, and return its overload. Without `fake_kernel`, `kernel` serves tracing too."""
    name = _library.define(schema)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake_kernel or kernel, lib=_library)
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def _keep_mask(seed: torch.Tensor, size: Sequence[int], p: float) -> torch.Tensor:
    """Return whether a dropout keeps each element of a tensor with this size."""
    return dropout(seed.new_ones(size, dtype=torch.float32), p, seed=seed) != 0


keep_mask = _define(
    "keep_mask(Tensor seed, SymInt[] size, float p) -> Tensor",
    _keep_mask,
    lambda seed, size, p: seed.new_empty(size, dtype=torch.bool),
)
cummax = _define("cummax(Tensor self, int dim) -> Tensor", lambda x, dim: torch.cummax(x, dim).values)
cummin = _define("cummin(Tensor self, int dim) -> Tensor", lambda x, dim: torch.cummin(x, dim).values)
reverse_cumsum = _define(
    "reverse_cumsum(Tensor self, int dim) -> Tensor", lambda x, dim: x.flip(dim).cumsum(dim).flip(dim)
)


linear_on_a_row = _define(
    "linear_on_a_row(Tensor row, Tensor weight, Tensor? bias) -> Tensor", torch.nn.functional.linear
)


def _max_pool_backward(gradient: torch.Tensor, x: torch.Tensor, rank: int, *options: Any) -> torch.Tensor:
    """Return the gradient of a max pool along `rank` axes, which finds the indices again in its source."""
    name = f"max_pool{rank}d_with_indices"
    _, indices = getattr(torch.ops.aten, name)(x, *options)
    return getattr(torch.ops.aten, f"{name}_backward")(gradient, x, *options, indices)


max_pool_backward = _define(
    "max_pool_backward(Tensor gradient, Tensor self, int rank, int[] kernel_size, int[] stride, "
    "int[] padding, int[] dilation, bool ceil_mode) -> Tensor",
    _max_pool_backward,
)


def image_format(x: Any) -> torch.memory_format:
    """Return the memory format that has a tensor's channels innermost if they are so, or else in planes."""
    order, rank = stride_order(x) or [], len(x.shape)
    if rank in (4, 5) and order[-1:] == [1] and order != sorted(order):
        return torch.channels_last if rank == 4 else torch.channels_last_3d
    return torch.contiguous_format


def _blank_images(x: torch.Tensor, size: Sequence[int], *_: Any) -> torch.Tensor:
    """Return a tensor like `x`, but for the extents after the batch and the channels."""
    return torch.empty((*x.shape[:2], *size), dtype=x.dtype, device=x.device, memory_format=image_format(x))


def aten_resampling(mode: str, antialias: bool, rank: int, suffix: str = "") -> Any:
    """Return ATen's operation for a mode of `interpolate` along `rank` axes."""
    name = f"upsample_{mode.replace('-', '_')}{rank}d{'_aa' if antialias else ''}{suffix}"
    return getattr(torch.ops.aten, f"_{name}" if antialias or mode == "nearest-exact" else name).default


def _placement(mode: str, align_corners: bool, scales: Sequence[float] | None) -> list[Any]:
    """Return the last arguments of such an operation. The nearest modes have no `align_corners`."""
    return [*([] if mode.startswith("nearest") else [align_corners]), *(scales or ())]


def _resample(
    x: torch.Tensor, size: Sequence[int], mode: str, antialias: bool, align_corners: bool, scales: Any
) -> torch.Tensor:
    """Return `interpolate` to a size. Any `scales` place the samples instead of the ratios of the extents."""
    result = aten_resampling(mode, antialias, len(size))(x, size, *_placement(mode, align_corners, scales))
    return result.contiguous(memory_format=image_format(x))


def _resample_backward(
    gradient: torch.Tensor, size: Sequence[int], mode: str, antialias: bool, align_corners: bool, scales: Any
) -> torch.Tensor:
    """Return the gradient of `resample` with respect to its source, which has this size."""
    operation, shape = aten_resampling(mode, antialias, len(size), "_backward"), gradient.shape
    result = operation(gradient, shape[2:], [*shape[:2], *size], *_placement(mode, align_corners, scales))
    return result.contiguous(memory_format=image_format(gradient))


_RESAMPLING = "(Tensor self, SymInt[] size, str mode, bool antialias, bool align_corners, float[]? scales)"
resample = _define(f"resample{_RESAMPLING} -> Tensor", _resample, _blank_images)
resample_backward = _define(f"resample_backward{_RESAMPLING} -> Tensor", _resample_backward, _blank_images)


def _keep_options(ctx: Any, inputs: Any, output: Any) -> None:
    x, _, *options = inputs
    ctx.options = x.shape[2:], *options


def _register_transpose(operator: Any, transpose: Any) -> None:
    """Make one resampling operator the gradient of the other. Both are linear, so no tensor is saved."""

    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        return transpose(gradient, *ctx.options), *[None] * len(ctx.options)

    torch.library.register_autograd(operator, backward, setup_context=_keep_options, lib=_library)


_register_transpose(resample, resample_backward)
_register_transpose(resample_backward, resample)
