"""Finds the adapter for an array, and for the libraries that have a current stream."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from .adapters.adapter import Adapter, Inspected
from .adapters.cupy import CuPyAdapter
from .adapters.numpy import NumPyAdapter, NumPyScalarAdapter
from .adapters.protocols import CudaArrayAdapter, DLPackAdapter, JaxAdapter
from .adapters.torch import TorchAdapter
from .desc import MemoryDesc, placed
from .errors import InvalidArguments
from .storage import Memory, buffer_of


class _Shares(Protocol):
    def __dlpack_device__(self) -> Any: ...


class _Interfaced(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...


Array = _Shares | _Interfaced  # an array of any library that is supported, or a Memory


class _Tilewise(Adapter):
    """A Memory's address is that of its buffer, and its offset comes before its strides."""

    stream_ordered = False
    inline_before = "leases = []"
    inline = """
        buffer#, (found, shape#, strides#) = v#._buffer, v#._desc._sizes
        if buffer# is None or v#._engine is not engine# or found != form#: return None
        w# = buffer#.address
        if buffer#.lease: leases.append(buffer#.lease); lender = buffer#.adapter"""
    inline_claim = """
        if buffer#.readonly: return None
        if buffer#.lease: buffer#.adapter.claim(buffer#.owner)"""
    inline_after = "if leases: leases = lender.verify(leases)"

    def inline_names(self, kind: Any) -> dict[str, Any]:
        return {"engine#": kind[0], "form#": kind[1]}

    def inspect(self, array: Any) -> Inspected:
        buffer, (form, shape, strides) = buffer_of(array), array._desc._sizes
        return (array._engine, form), shape, strides, buffer.address, buffer

    def describe(self, kind: Any, shape: Sequence[int], strides: Sequence[int]) -> tuple[MemoryDesc, Any]:
        engine, (dtype, *blocks) = kind
        return placed(shape, dtype, strides[1:], strides[0], *blocks), engine

    def claim(self, holder: Any) -> None:
        if holder.readonly:
            raise InvalidArguments("its buffer is read-only, or belongs to an immutable array")
        if holder.lease is not None:  # its lender keeps track of the bytes, and so must hear of a write
            holder.adapter.claim(holder.owner)


NUMPY: Adapter = NumPyAdapter()
MEMORY: Adapter = _Tilewise()
_instance = functools.cache(lambda adapter: adapter())


def _is(kind: type, module: str, name: str) -> bool:
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and issubclass(kind, base)


def _adapter_of(kind: type) -> Adapter:
    """The adapter for arrays of the class `kind`."""
    if _is(kind, "numpy.ma", "MaskedArray"):
        raise InvalidArguments("a masked array's mask would be ignored; pass array.filled(...) or array.data")
    if issubclass(kind, np.ndarray):
        return NUMPY
    if issubclass(kind, Memory):
        return MEMORY
    for applies, adapter in (
        (issubclass(kind, np.generic), NumPyScalarAdapter),
        (_is(kind, "torch", "Tensor"), TorchAdapter),
        (_is(kind, "cupy", "ndarray"), CuPyAdapter),
        (_is(kind, "jax", "Array") or kind.__module__.startswith(("jax.", "jaxlib.")), JaxAdapter),
        (hasattr(kind, "__dlpack__"), DLPackAdapter),
        (hasattr(kind, "__cuda_array_interface__"), CudaArrayAdapter),
    ):
        if applies:
            return _instance(adapter)
    raise InvalidArguments(f"a {kind.__name__} is not an array, a Memory or a number")


_by_kind = functools.lru_cache(maxsize=256)(_adapter_of)


def adapter_of(array: Any) -> Adapter:
    try:
        return _by_kind(type(array))  # type: ignore[arg-type]
    except InvalidArguments:
        if not hasattr(array, "__cuda_array_interface__"):  # which may belong to the object, not its class
            raise
        return _instance(CudaArrayAdapter)


_on_cuda: dict[str, Adapter] = {}


def cuda_adapters() -> Iterable[Adapter]:
    """Those that the program is using on CUDA, and that have a current stream."""
    global _on_cuda
    if "torch" not in _on_cuda and getattr(sys.modules.get("torch.cuda"), "is_initialized", bool)():
        _on_cuda = _on_cuda | {"torch": _instance(TorchAdapter)}
    if "cupy" not in _on_cuda and "cupy" in sys.modules and hasattr(sys.modules["cupy"], "cuda"):
        _on_cuda = _on_cuda | {"cupy": _instance(CuPyAdapter)}
    return _on_cuda.values()
