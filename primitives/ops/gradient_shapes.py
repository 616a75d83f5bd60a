"""The operations with which a gradient's rule gives one value the shape of another.

Unlike `like.shape`, they do not tie a traced graph to the shapes at hand. None reads an element of `like`.
"""

from __future__ import annotations

from ...memory.dtypes import F32, DataType
from ..graph.pointwise import Convert
from ..graph.templates import BroadcastLike, ReshapeLike, SumLike
from .tensor import T, Tensor
from .views import strided_slice


def gradient_type(value: Tensor) -> DataType:
    """Return the type in which the graph of a value computes gradients, which is f32 or f64."""
    return value.min_compute_type or F32


def broadcast_like(src: T | float, like: T) -> T:
    """Broadcast a tensor or a number to the shape of `like`."""
    dtype = gradient_type(like)
    if not isinstance(src, Tensor) or src.info.is_scalar:  # A number has no views.
        src = like.add_node(Convert(dtype=dtype), src)
    return like.add_node(BroadcastLike(min_compute_type=dtype), src, like)


def reshape_like(src: T, like: T) -> T:
    """Give the elements of `src`, in row-major order, the shape of `like`."""
    return src.add_node(ReshapeLike(min_compute_type=gradient_type(src)), src, like)


def sum_like(src: T, like: T) -> T:
    """Sum `src` down to the shape of `like`, which broadcasts to it. This is the gradient of a broadcast."""
    if not src.ndim:
        return src
    total = src.add_node(SumLike(min_compute_type=gradient_type(src)), src, like)
    return strided_slice(total, (0,) * (src.ndim - like.ndim)) if src.ndim > like.ndim else total
