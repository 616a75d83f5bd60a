"""Finds the adapter for an array, and the adapters of the libraries that have a current CUDA stream."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from .adapters.adapter import Adapter, ArrayKind, ForeignArray, Holder, Inspected
from .adapters.cupy import CuPyAdapter
from .adapters.numpy import NumPyAdapter, NumPyScalarAdapter
from .adapters.protocols import CudaArrayAdapter, DLPackAdapter, JaxAdapter
from .adapters.torch import TorchAdapter
from .desc import MemoryDesc, desc_from_byte_strides
from .errors import InvalidArguments
from .storage import Memory, buffer_of


class _SupportsDLPack(Protocol):
    def __dlpack_device__(self) -> Any: ...


class _SupportsCudaArrayInterface(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...


Array = (
    _SupportsDLPack | _SupportsCudaArrayInterface
)  # an array of any library that is supported, or a Memory


class _MemoryAdapter(Adapter):
    """The adapter for Tilewise's own `Memory`, whose holder is its `Buffer`.

    The address is that of the buffer rather than of element 0, and the offset comes first among the strides.
    """

    stream_ordered = False
    inline_before = "leases = []"
    inline = """
        buffer#, (found_form, shape#, strides#) = v#._buffer, v#._desc._form_and_geometry
        if buffer# is None or v#._engine is not engine# or found_form != form#: return None
        w# = buffer#.address
        if buffer#.lease: leases.append(buffer#.lease); lender = buffer#.adapter"""
    inline_claim = """
        if buffer#.readonly: return None
        if buffer#.lease: buffer#.adapter.claim(buffer#.owner)"""
    inline_after = "if leases: leases = lender.verify(leases)"

    def inline_names(self, kind: ArrayKind) -> dict[str, object]:
        engine, form = kind
        return {"engine#": engine, "form#": form}

    def inspect(self, array: ForeignArray) -> Inspected:
        buffer = buffer_of(array)
        form, shape, strides = array._desc._form_and_geometry
        return (array._engine, form), shape, strides, buffer.address, buffer

    def describe(
        self, kind: ArrayKind, shape: Sequence[int], strides: Sequence[int]
    ) -> tuple[MemoryDesc, Any]:
        engine, (dtype, blocks, shares_last_byte) = kind
        return desc_from_byte_strides(shape, dtype, strides[1:], strides[0], blocks, shares_last_byte), engine

    def claim(self, holder: Holder) -> None:
        if holder.readonly:
            raise InvalidArguments("its buffer is read-only, or belongs to an immutable array")
        if holder.lease is not None:  # its lender keeps track of the bytes, and so must hear of a write
            holder.adapter.claim(holder.owner)


NUMPY: Adapter = NumPyAdapter()
MEMORY: Adapter = _MemoryAdapter()


@functools.cache
def _shared_adapter(adapter_class: type[Adapter]) -> Adapter:
    """Return the one instance of an adapter. It is made on first use, when its library has been imported."""
    return adapter_class()


def _derives_from(array_class: type, module: str, name: str) -> bool:
    """Return whether a class derives from `module.name`, without importing the module."""
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and issubclass(array_class, base)


@functools.lru_cache(maxsize=256)
def _adapter_for_class(array_class: type) -> Adapter:
    if _derives_from(array_class, "numpy.ma", "MaskedArray"):
        raise InvalidArguments("a masked array's mask would be ignored; pass array.filled(...) or array.data")
    if issubclass(array_class, np.ndarray):
        return NUMPY
    if issubclass(array_class, Memory):
        return MEMORY
    is_of_jax = array_class.__module__.startswith(("jax.", "jaxlib."))  # as a tracer is
    for applies, adapter_class in (
        (issubclass(array_class, np.generic), NumPyScalarAdapter),
        (_derives_from(array_class, "torch", "Tensor"), TorchAdapter),
        (_derives_from(array_class, "cupy", "ndarray"), CuPyAdapter),
        (_derives_from(array_class, "jax", "Array") or is_of_jax, JaxAdapter),
        (hasattr(array_class, "__dlpack__"), DLPackAdapter),
        (hasattr(array_class, "__cuda_array_interface__"), CudaArrayAdapter),
    ):
        if applies:
            return _shared_adapter(adapter_class)
    raise InvalidArguments(f"a {array_class.__name__} is not an array, a Memory or a number")


def adapter_of(array: object) -> Adapter:
    """Return the adapter for an array, or raise `InvalidArguments` if it is no array that is supported."""
    try:
        return _adapter_for_class(type(array))  # type: ignore[arg-type]
    except InvalidArguments:
        if not hasattr(array, "__cuda_array_interface__"):  # which may belong to the object, not its class
            raise
        return _shared_adapter(CudaArrayAdapter)


_cuda_adapters: dict[str, Adapter] = {}  # replaced rather than changed, as another thread may be iterating


def cuda_adapters() -> Iterable[Adapter]:
    """Return the adapters of the libraries that the program uses on CUDA, and that have a current stream."""
    global _cuda_adapters
    if "torch" not in _cuda_adapters:
        is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
        if is_initialized and is_initialized():
            _cuda_adapters = _cuda_adapters | {"torch": _shared_adapter(TorchAdapter)}
    if "cupy" not in _cuda_adapters and "cupy" in sys.modules and hasattr(sys.modules["cupy"], "cuda"):
        _cuda_adapters = _cuda_adapters | {"cupy": _shared_adapter(CuPyAdapter)}
    return _cuda_adapters.values()
