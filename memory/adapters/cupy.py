"""The adapter for CuPy's arrays and streams."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

from ..desc import MemoryDesc, byte_strides, desc_from_byte_strides
from ..dlpack import Device
from ..dtypes import array_type
from ..errors import InvalidArguments, OutOfMemory
from ..symbolic import call_on_replay
from .adapter import (
    DEFAULT_STREAM,
    Adapter,
    Allocator,
    ArrayKind,
    CallerStream,
    ForeignArray,
    Holder,
    Inspected,
)


class CuPyAdapter(Adapter):
    """The adapter for CuPy's arrays, whose kind is their dtype and the index of their GPU."""

    def __init__(self) -> None:
        self.cupy = sys.modules["cupy"]

    def inspect(self, array: ForeignArray) -> Inspected:
        return (array.dtype, array.device.id), array.shape, array.strides, array.data.ptr, array

    def describe(
        self, kind: ArrayKind, shape: Sequence[int], strides: Sequence[int]
    ) -> tuple[MemoryDesc, Any]:
        dtype, index = kind
        if self.cupy.cuda.runtime.is_hip:
            raise InvalidArguments("the array is on a ROCm device, for which there is no engine")
        return desc_from_byte_strides(shape, array_type(dtype), strides), ("cuda", index)

    def allocator(self, desc: MemoryDesc, device: Device) -> Allocator:
        sizes = desc.shape, byte_strides(desc), desc.nbytes
        return call_on_replay(functools.partial, self._empty, device[1], desc.dtype.numpy, *sizes)

    def _empty(
        self, index: int, dtype: object, shape: Sequence[int], strides: Sequence[int], nbytes: int
    ) -> tuple[ForeignArray, int]:
        with self.cupy.cuda.Device(index):
            try:
                storage = self.cupy.cuda.alloc(nbytes)
            except MemoryError as error:
                raise OutOfMemory(str(error)) from None
            return self.cupy.ndarray(shape, dtype, storage, strides), storage.ptr

    def current_stream(self, index: int, holder: Holder = None) -> CallerStream:
        stream = self.cupy.cuda.get_current_stream(index)
        return self._caller_stream(stream) if stream.ptr else DEFAULT_STREAM

    def as_stream(self, stream: Any, index: int) -> CallerStream | None:
        stream_classes = self.cupy.cuda.Stream, self.cupy.cuda.ExternalStream
        return self._caller_stream(stream) if isinstance(stream, stream_classes) else None

    def _caller_stream(self, stream: Any) -> CallerStream:
        # A stream lives as long as its object, unless it is another library's or the per-thread one.
        lasts = type(stream) is self.cupy.cuda.Stream and getattr(stream, "_foreign_stream_ref", None) is None
        return CallerStream(stream.ptr, lasts, stream)
