"""Checks of the integers and the shapes that users pass."""

from __future__ import annotations

import contextlib
import math
import operator
from typing import Any

from .errors import InvalidArguments
from .symbolic import Size
from .tags import MAX_RANK

MAX_SIZE = (1 << 63) - 1


def integer(value: Any, name: str) -> int:
    """Return a user's value as an integer, or raise an error that calls it `name`."""
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidArguments(f"{name} must be an integer, not {value!r}") from None


def integers(values: Any, name: str) -> tuple[int, ...]:
    """Return a user's ordered sequence as a tuple of integers, in which a `Size` stays symbolic."""
    if not isinstance(values, set | frozenset | dict | bytes):
        with contextlib.suppress(TypeError):
            items: Any = [value if type(value) is Size else operator.index(value) for value in values]
            return tuple(items)
    raise InvalidArguments(f"{name} must be a sequence of integers, not {values!r}")


def checked_shape(shape: object) -> tuple[int, ...]:
    """Return a user's shape as a tuple, or raise if its rank, an extent or its size is out of range."""
    extents = integers(shape, "shape")
    if len(extents) > MAX_RANK:
        raise InvalidArguments(f"rank {len(extents)} is over the limit of {MAX_RANK}")
    if any(extent < 0 for extent in extents):
        raise InvalidArguments(f"shape {extents} has a negative extent")
    if math.prod(filter(None, extents)) > MAX_SIZE:
        raise InvalidArguments(f"shape {extents} has more elements than fit 63 bits")
    return extents
