"""Calls with a `Memory`. That has no operators, so the function is given its values as a NumPy array."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..functions.elementwise import reorder
from ..memory.desc import MemoryDesc
from ..memory.storage import Memory
from .regions.trees import leaves, mapped


def call_on_host(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a function on copies, store those that it has written, and return its arrays as `Memory`."""
    given = (*args, *kwargs.values())
    memories = {id(value): value for value in given if type(value) is Memory}
    arrays = {
        key: reorder(memory, out=np.empty(memory.shape, memory.desc.dtype.numpy))
        for key, memory in memories.items()
    }
    originals = {key: array.tobytes() for key, array in arrays.items()}
    try:
        result = function(
            *(arrays.get(id(value), value) for value in args),
            **{name: arrays.get(id(value), value) for name, value in kwargs.items()},
        )
    finally:
        for key, array in arrays.items():
            if array.tobytes() != originals[key]:
                reorder(array, out=memories[key])
    engine = next(iter(memories.values())).engine
    stored = {id(array): memories[key] for key, array in arrays.items()}
    for leaf in leaves(result):
        if isinstance(leaf, np.ndarray | np.generic) and id(leaf) not in stored:
            memory = engine.create_memory(MemoryDesc(leaf.shape, leaf.dtype))
            stored[id(leaf)] = reorder(np.asarray(leaf), out=memory)
    return mapped(lambda leaf: stored.get(id(leaf), leaf), result)
