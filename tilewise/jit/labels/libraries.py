"""Recognises the objects of xarray, pandas and Dask, without importing those or their adapters."""

from __future__ import annotations

import functools
import importlib
import math
import sys
from typing import Any, TypeAlias

from ..python.attributes import UserObject

Library: TypeAlias = Any  # an `operations.LabelledLibrary`, whose module is imported only if it is needed

# For the name of each class, the module that defines it and the module of its adapter.
_CLASSES = {
    "DataArray": ("xarray.core.dataarray", "for_xarray"),
    "Dataset": ("xarray.core.dataset", "for_xarray"),
    "Series": ("pandas.core.series", "for_pandas"),
    "DataFrame": ("pandas.core.frame", "for_pandas"),
    "Array": ("dask.array.core", "for_dask"),
}
CLASS_NAMES = frozenset(_CLASSES)
_GATE_DIVISOR = 4  # A region on labelled objects takes about this many times as long to enter.


def is_labelled_class(kind: type) -> bool:
    """Return whether a class is one of the libraries' own. A subclass, with its own operators, is not."""
    name = kind.__name__
    return name in _CLASSES and getattr(sys.modules.get(_CLASSES[name][0]), name, None) is kind


@functools.cache
def library_of(kind: type) -> Library:
    """Return the adapter for one of the libraries' classes."""
    _, adapter = _CLASSES[kind.__name__]
    return importlib.import_module(f"{__package__}.{adapter}").LIBRARY


def gate_size(value: UserObject) -> int:
    """Return the size of the NumPy array that a labelled object counts as at a gate."""
    name = type(value).__name__
    if name in ("Series", "DataFrame"):
        size = len(value)
    else:
        size = math.prod(value.sizes.values() if name == "Dataset" else value.shape)
    return size // _GATE_DIVISOR if type(size) is int else 0  # Dask gives NaN for an unknown extent.
