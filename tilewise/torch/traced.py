"""Reads what PyTorch's tracer knows of a value: its device, and sizes and strides that may be symbolic."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from ..memory.errors import Unimplemented

SYMBOLIC_NUMBERS = torch.SymInt, torch.SymFloat, torch.SymBool


def traced_value(node: fx.Node) -> Any:
    """Return what a node gave when it was traced: a fake tensor, a list of them, a number, or None."""
    return node.meta.get("val")


def traced_tensor(node: fx.Node) -> torch.Tensor:
    """Return the fake tensor that a node gave, or the first if it gave several."""
    value = traced_value(node)
    return value if isinstance(value, torch.Tensor) else value[0]


def device_of(node: fx.Node) -> torch.device:
    return traced_tensor(node).device


def add_call(graph: fx.Graph, operation: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Add a call of an ATen operation, whose first argument is a tensor, with its traced value."""
    node = graph.call_function(operation, args, kwargs)
    values = fx.node.map_arg(args, traced_value)
    with values[0].fake_mode:
        node.meta["val"] = operation(*values, **kwargs)
    return node


def expression(size: int | torch.SymInt) -> Any:
    """Return the SymPy expression of a size, or a plain integer itself. Unlike a `SymInt`, it is hashable."""
    return size if isinstance(size, int) else size.node.expr


def hint(size: int | torch.SymInt) -> int:
    """Return what a size was when the graph was traced. Asking for it adds no guard."""
    value = size if isinstance(size, int) else size.node.hint
    if value is None:
        raise Unimplemented("a size depends on data")
    return int(value)


def _hinted_geometry(tensor: Any) -> tuple[list[int], list[int]]:
    return list(map(hint, tensor.shape)), list(map(hint, tensor.stride()))


def dense_order(tensor: Any) -> tuple[int, ...] | None:
    """Return a tensor's dimensions in memory order from the outermost, or None if it has gaps or repeats.

    The shape (2, 3, 4) with the strides (12, 1, 3) has the order (0, 2, 1).
    """
    shape, strides = _hinted_geometry(tensor)
    order = sorted(range(len(shape)), key=lambda dim: (-strides[dim], shape[dim] == 1))
    dense_stride = 1
    for dim in reversed(order):
        if shape[dim] > 1 and strides[dim] != dense_stride and 0 not in shape:
            return None
        dense_stride *= shape[dim]
    return tuple(order)


def stride_order(tensor: Any) -> list[int] | None:
    """Return the dimensions whose extent is over 1, by falling stride, or None if a size depends on data.

    Unlike `dense_order`, this accepts gaps, and ignores the strides that never matter.
    """
    try:
        shape, strides = _hinted_geometry(tensor)
    except Unimplemented:
        return None
    return sorted((dim for dim, extent in enumerate(shape) if extent > 1), key=lambda dim: -strides[dim])
