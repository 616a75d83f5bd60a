"""The rule for `np.pad`."""

from __future__ import annotations

from typing import Any

from ..memory.errors import InvalidArguments
from ..primitives import ops
from .arraylike import ArrayLike, Operand, Traced, as_integers


def _depth(items: object) -> int:
    """Return the rank that nested lists, an array or a number would have as an array."""
    return 1 + _depth(items[0]) if isinstance(items, list | tuple) else getattr(items, "ndim", 0)


def _pair_for_each_axis(values: Operand, rank: int) -> list[list[Any]]:
    """Return a [before, after] for each axis, from whatever broadcasts to that.

    >>> _pair_for_each_axis((1, 2), 2), _pair_for_each_axis([[1], [2]], 2)
    ([[1, 2], [1, 2]], [[1, 1], [2, 2]])
    """

    def broadcast(items: Operand, count: int) -> list[Any]:
        given = list(items) if _depth(items) else [items]
        if len(given) not in (1, count):
            raise InvalidArguments(f"{values!r} does not give a pair for each of {rank} axes")
        return given * (count // len(given))

    pairs = broadcast(values if _depth(values) > 1 else [values], rank)
    return [broadcast(pair, 2) for pair in pairs]


def _pad_axis(array: ArrayLike, axis: int, before: int, after: int, value: Operand) -> ArrayLike:
    """Pad one axis with a constant."""
    if not (before or after):
        return array
    widths = [(before, after) if dim == axis else (0, 0) for dim in range(array.ndim)]
    return ops.pad(array, widths, array.assignable(value))


def pad(
    array: ArrayLike, pad_width: Operand, mode: str = "constant", *, constant_values: Operand = 0
) -> Traced:
    """Pad the axes in turn, so that in a corner a later axis's value wins, as it does in NumPy."""
    widths = [as_integers(pair) for pair in _pair_for_each_axis(pad_width, array.ndim)]
    if any(width < 0 for pair in widths for width in pair):
        raise InvalidArguments(f"the widths {widths} must not be negative")
    values = _pair_for_each_axis(constant_values, array.ndim)
    for axis, (before, after) in enumerate(widths):
        value_before, value_after = values[axis]
        if mode != "constant":
            if before or after:
                array = ops.extend(array, axis, before, after, mode)
        elif value_before is value_after:
            array = _pad_axis(array, axis, before, after, value_before)
        else:
            array = _pad_axis(array, axis, before, 0, value_before)
            array = _pad_axis(array, axis, 0, after, value_after)
    return array.copy("K")
