"""Runs a jitted call that has a `Memory` among its arguments.

A `Memory` has no operators, so the function is given a copy of its values as a NumPy array.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..functions.elementwise import reorder
from ..memory.desc import MemoryDesc
from ..memory.storage import Memory
from .python.attributes import UserObject
from .regions.trees import leaves, map_leaves


def call_on_host(
    function: Callable[..., Any], args: Sequence[object], kwargs: Mapping[str, object]
) -> UserObject:
    """Call a function on host copies, store back those that it has changed, and return arrays as `Memory`.

    New arrays go to the engine of the first `Memory`.
    """
    # These three are keyed by the id of the `Memory`, so that one that is passed twice is one array.
    memories = {id(value): value for value in (*args, *kwargs.values()) if type(value) is Memory}
    copies = {
        key: reorder(memory, out=np.empty(memory.shape, memory.desc.dtype.numpy))
        for key, memory in memories.items()
    }
    original_bytes = {key: array.tobytes() for key, array in copies.items()}
    try:
        result = function(
            *(copies.get(id(value), value) for value in args),
            **{name: copies.get(id(value), value) for name, value in kwargs.items()},
        )
    finally:
        for key, array in copies.items():
            if array.tobytes() != original_bytes[key]:
                reorder(array, out=memories[key])

    engine = next(iter(memories.values())).engine
    memory_of_array = {id(array): memories[key] for key, array in copies.items()}
    for leaf in leaves(result):
        if isinstance(leaf, np.ndarray | np.generic) and id(leaf) not in memory_of_array:
            memory = engine.create_memory(MemoryDesc(leaf.shape, leaf.dtype))
            memory_of_array[id(leaf)] = reorder(np.asarray(leaf), out=memory)
    return map_leaves(lambda leaf: memory_of_array.get(id(leaf), leaf), result)
