"""The adapters for arrays that come through a protocol: DLPack, as JAX's do, or the CUDA array interface."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import dlpack
from ..desc import MemoryDesc, desc_from_byte_strides
from ..dtypes import DataType, array_type
from ..errors import InvalidArguments
from ..storage import Memory
from .adapter import DEFAULT_STREAM, Adapter, ArrayKind, CallerStream, ForeignArray, Holder, Inspected


def _strided_desc(shape: Sequence[int], dtype: DataType, strides: Sequence[int]) -> MemoryDesc:
    """Return the descriptor for strides in bytes, which both protocols may omit for a row-major array."""
    return desc_from_byte_strides(shape, dtype, strides) if strides else MemoryDesc(shape, dtype)


class DLPackAdapter(Adapter):
    """The adapter for anything with `__dlpack__`. The holder is a `dlpack.DLPackTensor`."""

    stream_ordered = False

    def inspect(self, array: ForeignArray) -> Inspected:
        imported = dlpack.import_tensor(array)
        return (imported.dtype, imported.device), imported.shape, imported.strides, imported.address, imported

    def describe(
        self, kind: ArrayKind, shape: Sequence[int], strides: Sequence[int]
    ) -> tuple[MemoryDesc, Any]:
        dtype, device = kind
        return _strided_desc(shape, dtype, [stride * dtype.width for stride in strides]), device

    def claim(self, holder: Holder) -> None:
        if holder.readonly:
            raise InvalidArguments("it is read-only")

    def is_readonly(self, holder: Holder) -> bool:
        return bool(holder.readonly)

    def adopt(self, memory: Memory, like: ForeignArray) -> ForeignArray:
        if not hasattr(like, "__array_namespace__"):
            return memory
        try:
            return like.__array_namespace__().from_dlpack(memory)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InvalidArguments(f"a {type(like).__name__} cannot hold {memory.desc}: {error}") from error


class JaxAdapter(DLPackAdapter):
    """The adapter for JAX's arrays, which are shared through DLPack but are immutable."""

    def __init__(self) -> None:
        self.jax = sys.modules["jax"]

    def inspect(self, array: ForeignArray) -> Inspected:
        if isinstance(array, self.jax.core.Tracer):
            raise InvalidArguments("a JAX tracer has no data; call Tilewise outside jax.jit")
        if array.is_deleted() or len(array.devices()) != 1:
            raise InvalidArguments("a JAX array must lie whole on one device, and not be deleted")
        if array_type(array.dtype).canonical.is_packed:
            raise InvalidArguments("JAX does not share 4-bit arrays; pass np.asarray(array)")
        return super().inspect(array)

    def claim(self, holder: Holder) -> None:
        raise InvalidArguments(
            "a JAX array is immutable; omit out= and use the result, or scatter with .at[]"
        )

    def is_readonly(self, holder: Holder) -> bool:
        return True

    def adopt(self, memory: Memory, like: ForeignArray) -> ForeignArray:
        if memory.desc.dtype.bits == 64 and not self.jax.config.jax_enable_x64:  # may change between calls
            raise InvalidArguments(f"JAX would narrow a result of type {memory.dtype}; enable jax_enable_x64")
        if not memory.desc.nbytes:
            return self.jax.numpy.empty(memory.shape, memory.desc.dtype.numpy, device=like.device)
        return self.jax.numpy.from_dlpack(memory)


class CudaArrayAdapter(Adapter):
    """The adapter for anything with `__cuda_array_interface__`, such as Numba's device arrays.

    The holder is the array and that dictionary.
    """

    stream_ordered = False

    def inspect(self, array: ForeignArray) -> Inspected:
        from cuda.bindings import driver as cu

        try:
            interface = array.__cuda_array_interface__
            shape, strides = tuple(interface["shape"]), interface.get("strides")
            address = interface["data"][0]
            dtype = np.dtype(interface["typestr"])
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise InvalidArguments(f"its __cuda_array_interface__ cannot be read: {error!r}") from error
        if interface.get("mask") is not None:
            raise InvalidArguments("its __cuda_array_interface__ has a mask, which would be ignored")
        ordinal = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        # An empty array has no memory to ask about, and is taken to be on the first GPU.
        status, index = (0, 0) if 0 in shape else cu.cuPointerGetAttribute(ordinal, address)
        if status:
            raise InvalidArguments("its __cuda_array_interface__ does not point to a CUDA device's memory")
        return (dtype, int(index)), shape, tuple(strides or ()), address or 0, (array, interface)

    def describe(
        self, kind: ArrayKind, shape: Sequence[int], strides: Sequence[int]
    ) -> tuple[MemoryDesc, Any]:
        dtype, index = kind
        return _strided_desc(shape, array_type(dtype), strides), ("cuda", index)

    def claim(self, holder: Holder) -> None:
        if self.is_readonly(holder):
            raise InvalidArguments("it is read-only")

    def is_readonly(self, holder: Holder) -> bool:
        _, interface = holder
        readonly = interface["data"][1]
        return bool(readonly)

    def current_stream(self, index: int, holder: Holder = None) -> CallerStream:
        _, interface = holder
        handle = interface.get("stream")
        return CallerStream(handle, False) if handle else DEFAULT_STREAM
