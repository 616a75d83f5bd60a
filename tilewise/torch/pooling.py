"""The rules and the decompositions for ATen's pools. `rules.py` says what a rule is.

ATen has pools of two and of three axes, and traces a pool of one axis as one of two.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import sym_and

from ..memory.errors import Unimplemented
from ..primitives import ops
from .builder import AtenBuilder, AtenRule, AtenValue, widened
from .layer_operators import NAMESPACE

aten = torch.ops.aten
_RANKS = 2, 3


def _pool_options(
    rank: int,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
    count_padding: bool = False,
) -> dict[str, Any]:
    """Return ATen's options as keywords of `ops.pool`. In ATen a list of one number serves every axis."""
    lists = {"window": kernel_size, "stride": stride or kernel_size, "padding": padding, "dilation": dilation}
    options = {name: list(numbers) * (rank if len(numbers) == 1 else 1) for name, numbers in lists.items()}
    return {**options, "ceil_mode": ceil_mode, "count_padding": count_padding}


def _max_pool(rank: int, builder: AtenBuilder, x: AtenValue, *options: Any) -> AtenValue:
    return ops.pool("max", x, **_pool_options(rank, *options))


def _max_pool_backward(builder: AtenBuilder, gradient: AtenValue, x: AtenValue, *options: Any) -> AtenValue:
    return ops.pool_backward("max", gradient, x, **_pool_options(*options))


def _mean_options(
    rank: int,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> tuple[dict[str, Any], float | None]:
    """Return the keywords of our mean pool for an average pool, and any factor that its result needs."""
    if divisor_override is not None and (ceil_mode or not divisor_override):
        raise Unimplemented("its divisor is 0, or replaces one that differs from window to window")
    count_padding = count_include_pad or divisor_override is not None
    options = _pool_options(rank, kernel_size, stride, padding, (1,), ceil_mode, count_padding)
    return options, math.prod(options["window"]) / divisor_override if divisor_override else None


def _average_pool(rank: int, builder: AtenBuilder, x: AtenValue, *args: Any) -> AtenValue:
    if not x.dtype.is_float:
        raise Unimplemented("PyTorch truncates a mean of integers")
    options, factor = _mean_options(rank, *args)
    mean = ops.pool("mean", x, **options, wanted=ops.ResultOptions(widened(x.dtype)))
    return mean if factor is None else builder.apply_wide("mul", mean, factor)


def _windows_tile(x: AtenValue, options: dict[str, Any]) -> bool:
    """Return whether each element of a pool's source lies in exactly one window, which has no padding."""
    window = options["window"]
    if options["stride"] != window or any(options["padding"]):
        return False
    return all(extent % count == 0 for extent, count in zip(x.shape[-len(window) :], window, strict=True))


def _average_pool_backward(
    rank: int, builder: AtenBuilder, gradient: AtenValue, x: AtenValue, *args: Any
) -> AtenValue:
    if not x.dtype.is_float:
        raise Unimplemented("PyTorch truncates a mean of integers")
    options, factor = _mean_options(rank, *args)
    # The divisor is added for any extents, as a region's constants must be the same for all.
    window, divisor = options["window"], builder.value_of(math.prod(options["window"]))
    if _windows_tile(x, options):  # This takes one kernel, where our gradient first makes tables of weights.
        shares = builder.apply_wide("div", gradient, divisor)
        for axis, count in enumerate(window, x.ndim - rank):
            shares = ops.repeat(shares, count, axis)
    else:
        shares = ops.pool_backward("mean", gradient, x, **options)
    return shares if factor is None else builder.apply_wide("mul", shares, factor)


POOLS: dict[str, AtenRule] = {
    f"{NAMESPACE}.max_pool_backward": _max_pool_backward,
    **{f"max_pool{rank}d": functools.partial(_max_pool, rank) for rank in _RANKS},
    **{f"avg_pool{rank}d": functools.partial(_average_pool, rank) for rank in _RANKS},
    **{f"avg_pool{rank}d_backward": functools.partial(_average_pool_backward, rank) for rank in _RANKS},
}


def _dividing_window(x: torch.Tensor, size: Sequence[Any]) -> list[Any] | None:
    """Return the one window of an adaptive pool, or None if `size` does not divide the last extents of `x`.

    All the axes share one guard, so changing sizes take at most two graphs.
    """
    if x.ndim <= len(size) or any(extent == 0 for extent in (*x.shape, *size)):
        return None
    pairs = list(zip(x.shape[-len(size) :], size, strict=True))
    if not sym_and(*(extent % count == 0 for extent, count in pairs)):
        return None
    return [extent // count for extent, count in pairs]


def _shape_in_blocks(x: torch.Tensor, size: Sequence[Any], window: Sequence[Any]) -> list[Any]:
    """Split each pooled axis in two. The shape (8, 6, 20) with the size (3, 4) becomes (8, 3, 2, 4, 5)."""
    return [*x.shape[: -len(size)], *(extent for pair in zip(size, window, strict=True) for extent in pair)]


def _adaptive_average_pool(x: torch.Tensor, size: Sequence[Any]) -> Any:
    """Decompose to a mean of blocks. Unlike a pool's window, their extents may change from call to call."""
    window = _dividing_window(x, size)
    if window is None:
        return NotImplemented
    return aten.mean.dim(x.view(_shape_in_blocks(x, size, window)), range(1 - 2 * len(size), 0, 2))


def _adaptive_average_pool_backward(rank: int, gradient: torch.Tensor, x: torch.Tensor) -> Any:
    size = gradient.shape[-rank:]
    window = _dividing_window(x, size)
    if window is None:
        return NotImplemented
    shares = (gradient / math.prod(window)).view(_shape_in_blocks(x, size, [1] * rank))
    return shares.expand(_shape_in_blocks(x, size, window)).reshape(x.shape)


def constant_window(x: torch.Tensor, size: Sequence[Any]) -> list[int] | None:
    """Return the one window of an adaptive pool if it is the same at every call, or else None."""
    is_constant = all(isinstance(extent, int) for extent in (*x.shape[-len(size) :], *size))
    return _dividing_window(x, size) if is_constant else None


# None leaves an operation as it is, but for giving it eager's strides.
POOL_DECOMPOSITIONS: dict[Any, Callable[..., Any] | None] = {
    aten.max_pool2d_with_indices.default: None,
    aten.max_pool3d_with_indices.default: None,
    aten.adaptive_max_pool2d.default: None,
    aten.adaptive_max_pool3d.default: None,
    aten._adaptive_avg_pool2d.default: _adaptive_average_pool,
    aten._adaptive_avg_pool3d.default: _adaptive_average_pool,
    aten._adaptive_avg_pool2d_backward.default: functools.partial(_adaptive_average_pool_backward, 2),
    aten._adaptive_avg_pool3d_backward.default: functools.partial(_adaptive_average_pool_backward, 3),
}
