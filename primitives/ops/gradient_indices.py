"""The operations that give a gradient's rule the counts and the indices of a value, whatever its shape."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...memory.dtypes import DataType
from ..graph.gradient_views import BlockBroadcast, LastElement
from ..graph.lookups import Iota
from ..graph.node import Node, Template, ValueInfo
from .gradient_shapes import gradient_type
from .tensor import T
from .views import WHOLE_AXIS, strided_slice


def _iota_node(like: ValueInfo, axes: Sequence[int], extra: int) -> Node:
    return Iota(math.prod(like.shape[axis] for axis in axes) + extra)


def iota_like(like: T, axes: Sequence[int]) -> T:
    """Return the s64 vector `0, 1, ...`, with as many elements as some axes of `like` have together."""
    return like.add_node(Template(_iota_node, (tuple(axes), 0), read_count=0), like)


def indices_along(like: T, axis: int) -> T:
    """Return the index of each element of `like` along an axis, in a shape that broadcasts to it."""
    return strided_slice(iota_like(like, [axis]), (WHOLE_AXIS, *[None] * (like.ndim - axis - 1)))


def element_count(like: T, axes: Sequence[int]) -> T:
    """Return the product of the extents of some axes, as an s64 of rank 0."""
    through_count = like.add_node(Template(_iota_node, (tuple(axes), 1), read_count=0), like)
    return like.add_node(LastElement(), through_count)


def block_broadcast_node(src: ValueInfo, like: ValueInfo, block: tuple[int, ...], dtype: DataType) -> Node:
    return BlockBroadcast(block, like.shape, layout=like.layout, min_compute_type=dtype)


def broadcast_over_blocks(src: T, block: tuple[int, ...], like: T) -> T:
    """Give each element of the shape of `like` the value that `src` has for its block."""
    return src.add_node(Template(block_broadcast_node, (block, gradient_type(src))), src, like)
