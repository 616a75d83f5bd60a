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
from ..graph.views import Broadcast, Reshape, Slice
from ..scalar.expression import Value
from .results import DEFAULT_RESULT
from .tensor import T, Tensor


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
    """Return the sum over the axes along which `like` broadcasts to `src`.

    If those are just its missing axes, the sum has the shape of `like`. Otherwise it keeps the rank of `src`.
    So with (2, 3, 4), the shape (3, 4) gives (3, 4), and (3, 1) gives (1, 3, 1).
    """
    missing = len(src.shape) - len(like.shape)
    extents = (1,) * missing + like.shape
    axes = tuple(dim for dim, extent in enumerate(src.shape) if extents[dim] != extent)
    if not axes:
        return Convert(min_compute_type=dtype)
    if axes[-1] < missing:
        return Reduce("sum", tuple(range(missing)), min_compute_type=dtype)
    return Reduce("sum", axes, keepdims=True, min_compute_type=dtype)


def squeeze_node(src: ValueInfo, like: ValueInfo, dtype: DataType) -> Node:
    """Return the view that drops leading extents of 1, down to the rank of `like`."""
    extra = len(src.shape) - len(like.shape)
    return Slice((0,) * extra, min_compute_type=dtype) if extra else Convert(min_compute_type=dtype)


def sum_like(src: T, like: T) -> T:
    """Sum `src` down to the shape of `like`, which broadcasts to it. This is the gradient of a broadcast."""
    if not src.ndim:
        return src
    options = (gradient_type(src),)
    total = src.add_node(Template(sum_node, options), src, like)
    return src.add_node(Template(squeeze_node, options), total, like) if src.ndim > like.ndim else total
