"""The `dtype` of a traced value, which both Tilewise and NumPy must understand."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..memory.dtypes import DataType, data_type
from ..memory.errors import InvalidArguments


class TracedType(DataType):
    """A traced type is a `DataType` that equals every spelling of itself, so `x.dtype == np.float32` holds.

    A `DataType` is a string, and NumPy reads a string's characters directly: it would take our "u8" for
    eight bytes. So the characters of a traced type are NumPy's own code, such as "|u1", where NumPy has one.
    Every method of `str` is overridden to act on our short name instead.

    >>> dtype = TracedType(data_type("u8"))
    >>> str(dtype), np.dtype(dtype), dtype == np.uint8
    ('u8', dtype('uint8'), True)
    """

    def __new__(cls, dtype: DataType) -> TracedType:
        traced = super().__new__(cls, dtype.numpy.str if hasattr(np, dtype.long_name) else dtype)
        vars(traced).update(vars(dtype))
        return traced

    def __radd__(self, other: str) -> str:
        return other + self.canonical

    def __eq__(self, other: object) -> bool:
        try:
            return data_type(other) is self.canonical
        except InvalidArguments:
            return False

    def __ne__(self, other: object) -> bool:
        return not self == other


def _on_short_name(method: str) -> Callable[..., Any]:
    return lambda self, *args, **options: getattr(self.canonical, method)(*args, **options)


_NOT_FORWARDED = {"__new__", "__doc__", "__getattribute__", "__eq__", "__ne__", "maketrans"}
for _method in vars(str).keys() - _NOT_FORWARDED:
    setattr(TracedType, _method, _on_short_name(_method))
