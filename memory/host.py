"""The addresses of NumPy arrays, and host memory."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from .errors import OutOfMemory

# The data pointer follows the object header in NumPy's C ABI. In a view of all memory that starts one header
# in, it is word `id(array) >> 3`. Reading it there takes a twentieth of the time of `array.ctypes.data`.
DATA_POINTERS = memoryview((ctypes.c_char * (1 << 62)).from_address(object.__basicsize__)).cast("B").cast("Q")


def address_of(array: np.ndarray[Any, Any]) -> int:
    return DATA_POINTERS[id(array) >> 3]


def host_bytes(nbytes: int) -> np.ndarray[Any, Any]:
    """Uninitialised host memory that starts on a cache line."""
    try:
        raw = np.empty(nbytes + 63, np.uint8)
    except (MemoryError, ValueError):
        raise OutOfMemory(f"cannot allocate {nbytes} bytes on the host") from None
    start = -DATA_POINTERS[id(raw) >> 3] % 64
    return raw[start : start + nbytes]


_probe = np.empty(1)
if address_of(_probe) != _probe.ctypes.data:
    raise ImportError(f"NumPy {np.__version__} does not keep an array's data pointer where Tilewise reads it")
