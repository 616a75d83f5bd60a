"""Keeps a device copy of a NumPy array that a traced function captured."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..engines.backend import Backend
from ..functions.elementwise import reorder
from ..memory.desc import MemoryDesc
from ..memory.storage import Memory


class Mirror:
    """A mirror returns a host array's copy on an engine, and copies again only when the array has changed."""

    def __init__(self, engine: Backend) -> None:
        self._engine = engine
        # The contents last copied, and their copy. They are one tuple so that threads see a matching pair.
        self._latest: tuple[object, Any] = None, None

    def __call__(self, array: np.ndarray[Any, Any]) -> Memory:
        contents = array.dtype, array.shape, array.tobytes()
        copied_contents, memory = self._latest
        if contents != copied_contents:
            memory = reorder(array, out=self._engine.create_memory(MemoryDesc(array.shape, array.dtype)))
            self._latest = contents, memory
        return memory

    def __reduce__(self) -> tuple[Any, ...]:
        return Mirror, (self._engine,)
