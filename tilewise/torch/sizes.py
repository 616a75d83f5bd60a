"""The sizes and strides of traced tensors, which may be symbolic."""

from __future__ import annotations

from typing import Any

from ..memory.errors import Unimplemented


def expression(size: Any) -> Any:
    return size if isinstance(size, int) else size.node.expr


def hint(size: Any) -> int:
    """Return what a size was when the graph was traced. Asking for it guards nothing."""
    found = size if isinstance(size, int) else size.node.hint
    if found is None:
        raise Unimplemented("a size depends on data")
    return int(found)


def order_of(tensor: Any) -> tuple[int, ...] | None:
    """Return a tensor's dimensions from the outermost, or None if it has gaps or repeats."""
    shape, strides = ([hint(n) for n in sizes] for sizes in (tensor.shape, tensor.stride()))
    order, step = sorted(range(len(shape)), key=lambda dim: (-strides[dim], shape[dim] == 1)), 1
    for dim in reversed(order):
        if shape[dim] > 1 and strides[dim] != step and 0 not in shape:
            return None
        step *= shape[dim]
    return tuple(order)


def nesting(tensor: Any) -> list[int] | None:
    """Return the dimensions of several elements from the outermost, or None if a size depends on data."""
    try:
        shape, strides = ([hint(n) for n in sizes] for sizes in (tensor.shape, tensor.stride()))
    except Unimplemented:
        return None
    return sorted((dim for dim, extent in enumerate(shape) if extent > 1), key=lambda dim: -strides[dim])
