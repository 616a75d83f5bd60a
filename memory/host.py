"""Allocation of memory on the host."""

from __future__ import annotations

from typing import Any

import numpy as np

from .cpython import address_of
from .errors import OutOfMemory

_CACHE_LINE = 64  # bytes


def host_bytes(nbytes: int) -> np.ndarray[Any, Any]:
    """Return uninitialised host memory that starts on a cache line."""
    try:
        raw = np.empty(nbytes + _CACHE_LINE - 1, np.uint8)
    except (MemoryError, ValueError):
        raise OutOfMemory(f"cannot allocate {nbytes} bytes on the host") from None
    start = -address_of(raw) % _CACHE_LINE
    return raw[start : start + nbytes]
