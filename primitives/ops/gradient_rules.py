"""The table of every node's gradient, and the function with which a front end differentiates a graph.

Nothing imports this module until a gradient is asked for.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...memory.dtypes import F32, F64, DataType
from ...memory.errors import InvalidArguments
from ..graph.indexing import RowKind
from ..graph.node import Node, Template, ValueInfo
from ..graph.pointwise import Convert
from ..graph.reductions import Reduce, Rolling
from . import gradient_elementwise, gradient_lookups, gradient_movement
from .builder import GraphValue
from .gradient_reductions import reduction_gradient
from .gradient_scans import rolling_gradient, scan_gradient
from .gradient_shapes import broadcast_like, gradient_type
from .gradients import NodeCall, NodeRules, ReversePass


def _seed_node(diff_dst: ValueInfo, dst: ValueInfo, name: str, dtype: DataType) -> Node:
    """Return the copy that widens a caller's gradient, having checked that it has its result's shape."""
    if diff_dst.shape != dst.shape:
        raise InvalidArguments(f"{name} has shape {diff_dst.shape}, but the result has {dst.shape}")
    return Convert(dtype=F64 if diff_dst.compute_type is F64 else dtype)


def _final_node(gradient: ValueInfo, argument: ValueInfo, min_compute_type: DataType | None) -> Node:
    """Return the copy that gives a gradient the dtype and the layout of its argument."""
    return Convert(dtype=argument.dtype, layout=argument.layout, min_compute_type=min_compute_type)


def _reduce(call: NodeCall, position: int) -> GraphValue:
    return reduction_gradient(call) if call.node.row_kind is RowKind.FOLD else scan_gradient(call)


_RULES: NodeRules = {
    **gradient_elementwise.RULES,
    **gradient_movement.RULES,
    **gradient_lookups.RULES,
    Reduce: _reduce,
    Rolling: rolling_gradient,
    _seed_node: lambda call, position: call.diff_dst,
    _final_node: lambda call, position: call.diff_dst,
}


def _seed(diff_dst: GraphValue, result: GraphValue, name: str) -> GraphValue:
    if diff_dst.info.is_scalar:
        return broadcast_like(diff_dst, result)
    return diff_dst.add_node(Template(_seed_node, (name, gradient_type(result))), diff_dst, result)


def gradients_of(
    results: Sequence[GraphValue | None],
    diff_dsts: Sequence[GraphValue | None],
    arguments: Sequence[GraphValue],
) -> list[Any]:
    """Return the gradient of each of some distinct floating tensors, in its own dtype and layout.

    `diff_dsts` has the gradient of each result: a tensor of its shape, a number for all its elements, or None
    for zeros. Even in a graph that narrows each result, only the finished gradients are narrowed.
    """
    builder = arguments[0].builder
    min_compute_type = builder.min_compute_type
    is_wide = any(value.info.compute_type is F64 for value in (*arguments, *results) if value is not None)
    builder.min_compute_type = min_compute_type or (F64 if is_wide else F32)
    try:
        seeds = []
        for place, (result, diff_dst) in enumerate(zip(results, diff_dsts, strict=True)):
            name = "diff_dst" if len(results) == 1 else f"diff_dst[{place}]"
            if diff_dst is not None:
                if result is None:
                    raise InvalidArguments(f"{name} must be None, as that result is")
                seeds.append((result.node, _seed(diff_dst, result, name)))
        found = ReversePass(builder, _RULES, [argument.node for argument in arguments]).run(seeds)
        gradients = [found[x.node] if x.node in found else broadcast_like(0.0, x) for x in arguments]
    finally:
        builder.min_compute_type = min_compute_type
    final = Template(_final_node, (min_compute_type,))
    return [x.add_node(final, gradient, x) for gradient, x in zip(gradients, arguments, strict=True)]


def distinct_copy(value: GraphValue) -> Any:
    """Return a copy that is not merged with any other, so that its readers can be told from the value's."""
    builder = value.builder
    copy = Convert(dtype=value.info.dtype, min_compute_type=builder.min_compute_type)
    return builder.value_class(builder, builder.flow.append(copy, value.node))
