"""The `dtype` of a traced value."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..memory.dtypes import DataType, data_type
from ..memory.errors import InvalidArguments


class TracedType(DataType):
    """A traced value's type. It equals every spelling of itself, so `x.dtype == np.float32` holds.

    NumPy reads any string's own characters, and takes "u8" for 64 bits. So those are NumPy's own code,
    where it has one, while every method gives what it does for the short name.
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


def _short(name: str) -> Any:
    return lambda self, *args, **options: getattr(self.canonical, name)(*args, **options)


for _name in vars(str).keys() - {"__new__", "__doc__", "__getattribute__", "__eq__", "__ne__", "maketrans"}:
    setattr(TracedType, _name, _short(_name))
