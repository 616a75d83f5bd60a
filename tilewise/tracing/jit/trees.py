"""Python's plain containers, as trees whose leaves may be stand-ins."""

from __future__ import annotations

import enum
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

IMMUTABLE = (
    *(int, float, complex, str, bytes, range, frozenset, types.NoneType, types.EllipsisType, enum.Enum, type),
    *(np.generic, np.dtype, np.finfo, np.iinfo, np.ufunc),
)


def leaves(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple, dict, slice):
        parts: Any = (value.start, value.stop, value.step) if type(value) is slice else value
        for part in parts.values() if type(value) is dict else parts:
            yield from leaves(part)
    else:
        yield value


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is slice:
        return slice(*map(function, (value.start, value.stop, value.step)))
    if type(value) is dict:
        return {key: mapped(function, item) for key, item in value.items()}
    return (
        type(value)(mapped(function, item) for item in value)
        if type(value) in (list, tuple)
        else function(value)
    )
