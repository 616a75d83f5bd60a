"""The checks of axes, and the broadcasting of shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...memory.desc import integer, integers
from ...memory.errors import InvalidArguments
from .node import Shape

Axes = int | tuple[int, ...] | None


def checked_axis(axis: object, rank: int) -> int:
    index = integer(axis, "axis")
    if not -rank <= index < rank:
        raise InvalidArguments(f"axis {index} is out of range for rank {rank}")
    return index % rank


def broadcast(shapes: Sequence[Shape]) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, extent in enumerate(shape, len(result) - len(shape)):
            if extent != 1 and result[dim] not in (1, extent):
                raise InvalidArguments(f"shapes {' and '.join(map(str, shapes))} do not broadcast together")
            result[dim] = result[dim] if extent == 1 else extent
    return tuple(result)


def as_axes(axis: Any) -> Axes:
    """An integer, a tuple of them or None, before any rank is known."""
    if axis is None or type(axis) is int:
        return axis
    return integers(axis, "axis") if isinstance(axis, Sequence) else integer(axis, "axis")


def checked_axes(axis: Axes, rank: int) -> tuple[int, ...]:
    given = range(rank) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    axes = sorted(checked_axis(each, rank) for each in given)
    if len(set(axes)) < len(axes):
        raise InvalidArguments(f"axis {axis} names a dimension twice")
    return tuple(axes)
