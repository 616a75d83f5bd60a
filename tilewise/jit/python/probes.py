"""What a gate calls, while a twin runs, to find arrays and read their sizes.

These functions run none of the user's code. They run for most statements of every call, so they only guess:
a container is judged by its first item, and an object by its first few attributes.
"""

from __future__ import annotations

import itertools
import sys
import types
from collections.abc import Sequence

import numpy as np

from ..labels.libraries import CLASS_NAMES, gate_size, is_labelled_class
from ..regions.cupy import RealArray, is_cupy_array
from .attributes import UserObject, instance_attributes, stored_attribute

# These guess how far broadcasting may enlarge an array.
_MIN_BROADCAST_SIZE = 128  # A smaller array is taken to stay small.
_ASSUMED_NEW_EXTENT = 4  # of the dimension that an array of several dimensions is broadcast along
_BROADCAST_MARGIN = 1 << 11  # elements by which such an array must then exceed the threshold

_ATTRIBUTES_SEARCHED = 4  # of an object, for an array
_SCALARS = {int, float, bool, str, types.NoneType, np.float64, np.float32, np.int64}
_CONTAINERS = {list, tuple, dict}
_ARRAY = np.ndarray
_FOREIGN_NAMES = CLASS_NAMES | {"ndarray"}  # of the classes of CuPy's arrays and of labelled objects


def _is_foreign(value: object) -> bool:
    """Return whether a value is an array of CuPy's, or an object of xarray, pandas or Dask."""
    return type(value).__name__ in _FOREIGN_NAMES and (is_cupy_array(value) or is_labelled_class(type(value)))


def peek(value: UserObject, *path: str | None) -> UserObject:
    """Return what lies at the end of a path, or the first array on it, or None if that takes code to find.

    Each name is that of an attribute or a key, and None stands for any item.

    >>> peek({"layers": [types.SimpleNamespace(bias=5)]}, "layers", None, "bias")
    5
    """
    for name in path:
        kind = type(value)
        if kind is _ARRAY:
            break
        if name is None:
            if not _is_foreign(value):
                value = _first_item(value)
            continue
        fields = value if kind is dict else instance_attributes(value)
        if name in fields:
            value = fields[name]
        elif not _is_foreign(value):
            value = stored_attribute(value, name, None)
    return value


def subarray(value: UserObject, key: UserObject) -> UserObject:
    """Return what a constant key selects, if the value is an array of NumPy's, or else the value."""
    return value[key] if type(value) is _ARRAY else value


def _first_item(value: UserObject) -> UserObject:
    """Return the first item of a list, a tuple or a dict, or None if there is none."""
    kind = type(value)
    if kind is dict:
        return next(iter(value.values()), None)
    return value[0] if (kind is list or kind is tuple) and value else None


def _may_broadcast_to(array: RealArray, threshold: int) -> bool:
    """Return whether broadcasting may bring a small array up to `threshold` elements.

    A vector is taken to meet another that is a quarter as long.
    """
    if 1 in array.shape or array.ndim == 1:
        return array.size**2 >= 4 * threshold
    return array.size * _ASSUMED_NEW_EXTENT >= threshold + _BROADCAST_MARGIN


def _first_array_attribute(owner: object) -> RealArray | None:
    """Return the first array among an object's first few attributes, or None."""
    for value in itertools.islice(instance_attributes(owner).values(), _ATTRIBUTES_SEARCHED):
        if type(value) is _ARRAY or _is_foreign(value):
            return value
    return None


def has_only_small_arrays(arguments: Sequence[UserObject], threshold: int) -> bool:
    """Return whether the arguments are one or more NumPy arrays below a size, and options with no array."""
    has_array = False
    for value in arguments:
        kind = type(value)
        if kind is _ARRAY and value.size < threshold:
            has_array = True
        elif kind not in _SCALARS and not (kind is tuple and _SCALARS.issuperset(map(type, value))):
            return False
    return has_array


def large_size(threshold: int, may_broadcast: bool, *values: UserObject) -> int:
    """Return the size of the first array that has, or may be broadcast to, `threshold` elements, or else 0.

    >>> large_size(4096, False, 2.5, np.ones(200)), large_size(4096, False, 2.5, [np.ones(5000)])
    (0, 5000)
    >>> large_size(4096, True, np.ones(200))  # as in `x[:, None] * y`, taken to be 200 by 50
    10000
    """
    for value in values:
        kind = type(value)
        if kind is not _ARRAY:
            if kind in _SCALARS:
                continue
            if kind.__name__ not in _FOREIGN_NAMES or not _is_foreign(value):
                value = _first_item(value) if kind in _CONTAINERS else _first_array_attribute(value)
            if type(value) is not _ARRAY:
                if value is not None and _is_foreign(value):
                    # On a GPU, any operation takes the time of a launch.
                    size = sys.maxsize if is_cupy_array(value) else gate_size(value)
                    if size >= threshold:
                        return size
                continue
        size = value.size
        if size >= threshold:
            return size
        if (
            size >= _MIN_BROADCAST_SIZE
            and (may_broadcast or 1 in value.shape)
            and _may_broadcast_to(value, threshold)
        ):
            return size * size // 4
    return 0
