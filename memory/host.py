"""Memory on the host."""

from __future__ import annotations

from typing import Any

import numpy as np

from .cpython import address_of
from .errors import OutOfMemory


def host_bytes(nbytes: int) -> np.ndarray[Any, Any]:
    """Uninitialised host memory that starts on a cache line."""
    try:
        raw = np.empty(nbytes + 63, np.uint8)
    except (MemoryError, ValueError):
        raise OutOfMemory(f"cannot allocate {nbytes} bytes on the host") from None
    start = -address_of(raw) % 64
    return raw[start : start + nbytes]
