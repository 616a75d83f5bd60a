"""The adapters for NumPy's arrays and scalars."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..cpython import DATA_POINTERS
from ..desc import MemoryDesc, byte_strides, desc_from_byte_strides
from ..dlpack import HOST, Device
from ..dtypes import array_type
from ..errors import InvalidArguments
from ..host import host_bytes
from ..symbolic import call_on_replay
from .adapter import Adapter, Allocator, ArrayKind, ForeignArray, Holder, Inspected

_MIN_ALIGNED_BYTES = 4096  # the smallest result that is worth starting on a cache line


class NumPyAdapter(Adapter):
    """The adapter for NumPy's arrays, whose kind is their dtype. It inlines `cpython.address_of`."""

    inline = """
        if v#.dtype is not kind# and v#.dtype != kind#: return None
        shape#, strides#, w# = v#.shape, v#.strides, DATA_POINTERS[id(v#) >> 3]"""
    inline_claim = "if not v#.flags.writeable: return None"

    def inline_names(self, kind: ArrayKind) -> dict[str, object]:
        return {"kind#": kind, "DATA_POINTERS": DATA_POINTERS}

    def inspect(self, array: ForeignArray) -> Inspected:
        return array.dtype, array.shape, array.strides, DATA_POINTERS[id(array) >> 3], array

    def describe(
        self, kind: ArrayKind, shape: Sequence[int], strides: Sequence[int]
    ) -> tuple[MemoryDesc, Any]:
        return desc_from_byte_strides(shape, array_type(kind), strides), HOST

    def claim(self, holder: Holder) -> None:
        if not holder.flags.writeable:
            raise InvalidArguments("it is read-only")

    def is_readonly(self, holder: Holder) -> bool:
        return not holder.flags.writeable

    def allocator(self, desc: MemoryDesc, device: Device) -> Allocator:
        return call_on_replay(
            functools.partial, _empty, desc.shape, desc.dtype.numpy, byte_strides(desc), desc.nbytes
        )


def _empty(
    shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...], nbytes: int
) -> tuple[ForeignArray, int]:
    buffer = host_bytes(nbytes) if nbytes >= _MIN_ALIGNED_BYTES else None
    array = np.ndarray(shape, dtype, buffer, 0, strides)
    return array, DATA_POINTERS[id(array) >> 3]


class NumPyScalarAdapter(NumPyAdapter):
    """The adapter for NumPy's scalars, each of which is read as an array of rank 0."""

    # A scalar lacks the fields that `NumPyAdapter` reads inline, so a shortcut calls `inspect`.
    inline = Adapter.inline
    inline_claim = Adapter.inline_claim
    inline_names = Adapter.inline_names

    def inspect(self, array: ForeignArray) -> Inspected:
        return super().inspect(np.asarray(array))

    def claim(self, holder: Holder) -> None:
        raise InvalidArguments("a NumPy scalar is immutable")
