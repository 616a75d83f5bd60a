"""A host array that a traced function finds, on the device that the function runs on."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..engines.backend import Backend
from ..functions.elementwise import reorder
from ..memory.desc import MemoryDesc
from ..memory.storage import Memory


class Mirror:
    """It copies an array to the device again only when its contents have changed."""

    def __init__(self, engine: Backend) -> None:
        self._engine, self._latest = engine, tuple[Any, Any]((None, None))

    def __call__(self, array: np.ndarray[Any, Any]) -> Memory:
        contents, (known, memory) = (array.dtype, array.shape, array.tobytes()), self._latest
        if contents != known:
            memory = reorder(array, out=self._engine.create_memory(MemoryDesc(array.shape, array.dtype)))
            self._latest = contents, memory
        return memory

    def __reduce__(self) -> tuple[Any, ...]:
        return Mirror, (self._engine,)
