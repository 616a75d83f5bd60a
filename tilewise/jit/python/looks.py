"""What a gate calls as a twin runs, to look at the sizes of arrays. It runs none of the user's code."""

from __future__ import annotations

import itertools
import sys
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..regions.cupy import is_cupy_array
from .attributes import own_attributes, stored_attribute

_NEW_EXTENT = 4  # that an array of several dimensions is taken to be broadcast along
_SHORTEST, _FEWEST_SPREAD = 128, 1 << 11  # elements of a vector to broadcast, and of what another array gives
_FIELDS = 4  # of an object, among which to look for an array
_SCALARS = {int, float, bool, str, types.NoneType, np.float64, np.float32, np.int64}
_CONTAINERS = {list, tuple, dict}
_ARRAY = np.ndarray


def peek(value: Any, *path: str | None) -> Any:
    """Return what lies at the end of a path, or the first array on it, or None if that takes code to find."""
    for name in path:
        kind = type(value)
        if kind is _ARRAY:
            break
        if name is None:
            value = value if is_cupy_array(value) else _first(value)
        elif name in (fields := value if kind is dict else own_attributes(value)):
            value = fields[name]
        elif not is_cupy_array(value):
            value = stored_attribute(value, name, None)
    return value


def part(value: Any, key: Any) -> Any:
    """Return what a constant key selects, if the value is an array of NumPy's, or else the value."""
    return value[key] if type(value) is _ARRAY else value


def _first(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        return next(iter(value.values()), None)
    return value[0] if (kind is list or kind is tuple) and value else None


def _may_spread(array: Any, elements: int) -> bool:
    """Return whether an array that has fewer elements may be broadcast to so many."""
    if 1 in array.shape or array.ndim == 1:
        return array.size**2 >= 4 * elements
    return array.size * _NEW_EXTENT >= elements + _FEWEST_SPREAD


def _first_array(owner: Any) -> Any:
    """Return the first array among an object's first few attributes, or None."""
    for value in itertools.islice(own_attributes(owner).values(), _FIELDS):
        if type(value) is _ARRAY or is_cupy_array(value):
            return value
    return None


def has_only_small_arrays(values: Sequence[Any], elements: int) -> bool:
    """Return whether some arguments are NumPy arrays of fewer elements, and options that hold no array."""
    has_array = False
    for value in values:
        kind = type(value)
        if kind is _ARRAY and value.size < elements:
            has_array = True
        elif kind not in _SCALARS and not (kind is tuple and _SCALARS.issuperset(map(type, value))):
            return False
    return has_array


def large_size(elements: int, spreads: bool, *values: Any) -> int:
    """Return the size of the first value that has, or may be broadcast to, so many elements, or else 0."""
    for value in values:
        kind = type(value)
        if kind is not _ARRAY:
            if kind in _SCALARS:
                continue
            if not is_cupy_array(value):
                value = _first(value) if kind in _CONTAINERS else _first_array(value)
            if type(value) is not _ARRAY:
                if is_cupy_array(value):
                    return sys.maxsize  # on a GPU, any operation takes the time of a launch
                continue
        size = value.size
        if size >= elements:
            return size
        if size >= _SHORTEST and (spreads or 1 in value.shape) and _may_spread(value, elements):
            return size * size // 4
    return 0
