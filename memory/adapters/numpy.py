"""NumPy's arrays and scalars."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..cpython import DATA_POINTERS
from ..desc import MemoryDesc, byte_strides, placed
from ..dlpack import HOST, Device
from ..dtypes import array_type
from ..errors import InvalidArguments
from ..host import host_bytes
from ..symbolic import later
from .adapter import Adapter, Allocator, Inspected


class NumPyAdapter(Adapter):
    inline = """
        if v#.dtype is not kind# and v#.dtype != kind#: return None
        shape#, strides#, w# = v#.shape, v#.strides, DATA_POINTERS[id(v#) >> 3]"""
    inline_claim = "if not v#.flags.writeable: return None"

    def inline_names(self, kind: Any) -> dict[str, Any]:
        return {"kind#": kind, "DATA_POINTERS": DATA_POINTERS}

    def inspect(self, array: Any) -> Inspected:
        return array.dtype, array.shape, array.strides, DATA_POINTERS[id(array) >> 3], array

    def describe(self, kind: Any, shape: Sequence[int], strides: Sequence[int]) -> tuple[MemoryDesc, Any]:
        return placed(shape, array_type(kind), strides), HOST

    def claim(self, holder: Any) -> None:
        if not holder.flags.writeable:
            raise InvalidArguments("it is read-only")

    def is_readonly(self, holder: Any) -> bool:
        return not holder.flags.writeable

    def allocator(self, desc: MemoryDesc, device: Device) -> Allocator:
        return later(functools.partial, _empty, desc.shape, desc.dtype.numpy, byte_strides(desc), desc.nbytes)


def _empty(shape: Any, dtype: Any, strides: Any, nbytes: int) -> tuple[Any, int]:
    array = np.ndarray(shape, dtype, host_bytes(nbytes) if nbytes >= 4096 else None, 0, strides)
    return array, DATA_POINTERS[id(array) >> 3]


class NumPyScalarAdapter(NumPyAdapter):
    inline, inline_claim, inline_names = Adapter.inline, Adapter.inline_claim, Adapter.inline_names

    def inspect(self, array: Any) -> Inspected:
        return super().inspect(np.asarray(array))

    def claim(self, holder: Any) -> None:
        raise InvalidArguments("a NumPy scalar is immutable")
