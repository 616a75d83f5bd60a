"""The gradients of the views and the joins, each of which moves the gradient's elements back."""

from __future__ import annotations

from ...memory.dtypes import DataType
from ..graph.casts import Reinterpret
from ..graph.gradient_views import AntiDiagonals
from ..graph.joins import Join, Overlay, Pad
from ..graph.node import Node, Template, ValueInfo
from ..graph.views import (
    Broadcast,
    Repeat,
    Reshape,
    Roll,
    Slice,
    SliceItem,
    SlidingWindows,
    TileView,
    Transpose,
)
from .builder import GraphValue
from .gradient_indices import block_broadcast_node
from .gradient_shapes import (
    broadcast_like,
    broadcast_node,
    gradient_type,
    reshape_like,
    reshape_node,
    squeeze_node,
    sum_like,
    sum_node,
)
from .gradients import NodeCall, NodeRules
from .movement import overlay, pad, roll
from .reductions import accumulate
from .tensor import T
from .views import WHOLE_AXIS, key_on_axis, reshape, strided_slice, transpose


def pad_axis(src: T, axis: int, before: int, after: int, value: float = 0.0) -> T:
    """Pad one axis, which is not negative, with a constant."""
    return pad(src, [(before, after) if dim == axis else (0, 0) for dim in range(src.ndim)], value)


def _sum(src: GraphValue, axis: int | None = None, block: tuple[int, ...] | None = None) -> GraphValue:
    return accumulate("sum", src, axis, block=block, min_compute_type=gradient_type(src))


def _slice(call: NodeCall, position: int) -> GraphValue:
    key = call.node.key
    if all(item in (None, ..., WHOLE_AXIS, SliceItem(step=-1)) for item in key):
        # Every element is taken, so the gradient is a view too.
        return strided_slice(call.diff_dst, tuple(0 if item is None else item for item in key))
    return overlay(broadcast_like(0.0, call.operands[0]), key, call.diff_dst)


def _transpose(call: NodeCall, position: int) -> GraphValue:
    order = call.node.order
    return transpose(call.diff_dst, [order.index(dim) for dim in range(len(order))])


def _reshape(call: NodeCall, position: int) -> GraphValue:
    return reshape_like(call.diff_dst, call.operands[0])


def _broadcast(call: NodeCall, position: int) -> GraphValue:
    return sum_like(call.diff_dst, call.operands[0])


def _repeat(call: NodeCall, position: int) -> GraphValue:
    node, (src,) = call.node, call.operands
    if not node.count:
        return broadcast_like(0.0, src)
    return _sum(call.diff_dst, block=(node.count, *[1] * (src.ndim - node.axis - 1)))


def _tile(call: NodeCall, position: int) -> GraphValue:
    node, (src,) = call.node, call.operands
    if not node.count:
        return broadcast_like(0.0, src)
    copies = reshape(call.diff_dst, (node.count, -1), before=node.axis, after=src.ndim - node.axis - 1)
    return _sum(copies, node.axis)


def _sliding_windows(call: NodeCall, position: int) -> GraphValue:
    """Element n is at place j of window n - j, so its gradient is the sum of an anti-diagonal."""
    node = call.node
    if not node.count:
        return broadcast_like(0.0, call.operands[0])
    padded = pad_axis(call.diff_dst, node.axis, node.count - 1, node.count - 1)
    return _sum(padded.add_view(AntiDiagonals(node.axis)), -1)


def _part_node(src: ValueInfo, join: ValueInfo, axis: int, position: int, dtype: DataType) -> Node:
    """Return the slice in which one source of a join lies. The join's index maps say where each starts."""
    start, *stop = (-at[axis].start for at in join.maps[position : position + 2])
    return Slice(key_on_axis(axis, SliceItem(start, *stop)), min_compute_type=dtype)


def _concat(call: NodeCall, position: int) -> GraphValue:
    part = Template(_part_node, (call.node.axis, position, gradient_type(call.diff_dst)))
    return call.diff_dst.add_node(part, call.diff_dst, call.dst)


def _padding_node(
    src: ValueInfo, zero: ValueInfo, join: ValueInfo, axis: int, position: int, dtype: DataType
) -> Node:
    """Return the pad that puts a part back in its place, and so undoes `_part_node`."""
    before = -join.maps[position][axis].start
    widths = [(0, 0)] * len(src.shape)
    widths[axis] = before, join.shape[axis] - before - src.shape[axis]
    return Pad(tuple(widths), min_compute_type=dtype)


def _part(call: NodeCall, position: int) -> GraphValue:
    padding = Template(_padding_node, call.node.options, read_count=2)
    return call.diff_dst.add_node(padding, call.diff_dst, 0.0, call.operands[1])


def _pad(call: NodeCall, position: int) -> GraphValue:
    inside = tuple(SliceItem(before, -after or None) for before, after in call.node.widths)
    return _sum(overlay(call.diff_dst, inside, 0.0)) if position else strided_slice(call.diff_dst, inside)


def _overlay(call: NodeCall, position: int) -> GraphValue:
    if position == 0:
        return overlay(call.diff_dst, call.node.key, 0.0)
    written, patch = strided_slice(call.diff_dst, call.node.key), call.operands[1]
    if patch.ndim > written.ndim:
        written = strided_slice(written, (None,) * (patch.ndim - written.ndim))
    return sum_like(written, patch)


RULES: NodeRules = {
    Slice: _slice,
    Transpose: _transpose,
    Reshape: _reshape,
    Broadcast: _broadcast,
    Repeat: _repeat,
    TileView: _tile,
    Roll: lambda call, position: roll(call.diff_dst, [-call.node.count], [call.node.axis]),
    SlidingWindows: _sliding_windows,
    Join: _concat,
    Pad: _pad,
    Overlay: _overlay,
    Reinterpret: lambda call, position: call.diff_dst,  # The pass has refused a view as another type.
    # Only a gradient has the nodes below.
    broadcast_node: _broadcast,
    reshape_node: _reshape,
    squeeze_node: _reshape,
    sum_node: lambda call, position: broadcast_like(call.diff_dst, call.operands[0]),
    block_broadcast_node: lambda call, position: _sum(call.diff_dst, block=call.node.options[0]),
    _part_node: _part,
}
