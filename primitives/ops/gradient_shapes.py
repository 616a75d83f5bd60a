"""The operations that most gradients' rules need, chiefly those that give one value the shape of another.

Unlike `like.shape`, they do not tie a traced graph to the shapes at hand, since each adds a `Template`. None
reads an element of `like`.
"""

from __future__ import annotations

from collections.abc import Callable

from ...memory.dtypes import F32, DataType
from ..graph.formulas import Formula
from ..graph.node import Node, Template, ValueInfo
from ..graph.pointwise import Convert
from ..graph.reductions import Reduce
from ..graph.views import Broadcast, Reshape
from ..scalar.expression import Value
from .results import DEFAULT_RESULT
from .tensor import T, Tensor
from .views import strided_slice


def gradient_type(value: Tensor) -> DataType:
    """Return the type in which the graph of a value computes gradients, which is f32 or f64."""
    return value.min_compute_type or F32


def formula(name: str, function: Callable[..., Value], *operands: T | float) -> T:
    """Apply a function of the scalar language, in floats, to operands that broadcast.

    The result has no gradient of its own, and an attempt to find one is refused under `name`.
    """
    return DEFAULT_RESULT.add(Formula(name, function), *operands)


def broadcast_node(src: ValueInfo, like: ValueInfo, dtype: DataType) -> Node:
    return Broadcast(like.shape, layout=like.layout, min_compute_type=dtype)


def broadcast_like(src: T | float, like: T) -> T:
    """Broadcast a tensor or a number to the shape of `like`."""
    dtype = gradient_type(like)
    if not isinstance(src, Tensor) or src.info.is_scalar:  # A number has no views.
        src = like.add_node(Convert(dtype=dtype), src)
    return like.add_node(Template(broadcast_node, (dtype,)), src, like)


def reshape_node(src: ValueInfo, like: ValueInfo, dtype: DataType) -> Node:
    return Reshape(like.shape, min_compute_type=dtype)


def reshape_like(src: T, like: T) -> T:
    """Give the elements of `src`, in row-major order, the shape of `like`."""
    return src.add_node(Template(reshape_node, (gradient_type(src),)), src, like)


def sum_node(src: ValueInfo, like: ValueInfo, dtype: DataType) -> Node:
    """Return the sum over the axes along which `like` broadcasts. (2, 3, 4) and (3, 1) give (1, 3, 1)."""
    extents = (1,) * (len(src.shape) - len(like.shape)) + like.shape
    axes = tuple(dim for dim, extent in enumerate(src.shape) if extents[dim] != extent)
    if not axes:
        return Convert(min_compute_type=dtype)
    return Reduce("sum", axes, keepdims=True, min_compute_type=dtype)


def sum_like(src: T, like: T) -> T:
    """Sum `src` down to the shape of `like`, which broadcasts to it. This is the gradient of a broadcast."""
    if not src.ndim:
        return src
    total = src.add_node(Template(sum_node, (gradient_type(src),)), src, like)
    return strided_slice(total, (0,) * (src.ndim - like.ndim)) if src.ndim > like.ndim else total
