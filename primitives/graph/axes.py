"""The validation of axis arguments, and the broadcasting of shapes."""

from __future__ import annotations

from collections.abc import Sequence

from ...memory.checks import integer, integers
from ...memory.errors import InvalidArguments
from .node import Shape

Axes = int | tuple[int, ...] | None  # one axis, several, or None for all. A negative one counts from the end.


def checked_axis(axis: object, rank: int) -> int:
    """Validate an axis of a tensor of this rank, and return it as a number from 0 to `rank - 1`."""
    index = integer(axis, "axis")
    if not -rank <= index < rank:
        raise InvalidArguments(f"axis {index} is out of range for rank {rank}")
    return index % rank


def broadcast(shapes: Sequence[Shape]) -> Shape:
    """Return the shape that all of these broadcast to, by NumPy's rule."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, extent in enumerate(shape, len(result) - len(shape)):
            if extent == 1:
                continue
            if result[dim] not in (1, extent):
                raise InvalidArguments(f"shapes {' and '.join(map(str, shapes))} do not broadcast together")
            result[dim] = extent
    return tuple(result)


def as_axes(axis: object) -> Axes:
    """Return a user's `axis` argument as an integer, a tuple of them or None. No rank is needed yet."""
    if axis is None or type(axis) is int:
        return axis
    return integers(axis, "axis") if isinstance(axis, Sequence) else integer(axis, "axis")


def checked_axes(axis: Axes, rank: int) -> tuple[int, ...]:
    """Validate some axes of a tensor of this rank, and return them in order, with none negative."""
    if axis is None:
        return tuple(range(rank))
    given = axis if isinstance(axis, tuple) else (axis,)
    axes = sorted(checked_axis(dim, rank) for dim in given)
    if len(set(axes)) < len(axes):
        raise InvalidArguments(f"axis {axis} names a dimension twice")
    return tuple(axes)
