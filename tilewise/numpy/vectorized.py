"""A user's `numba.vectorize` function, as a node."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..engines.cpu.numba_internals import scalar_function
from ..memory.dtypes import data_type
from ..memory.errors import Unimplemented
from ..primitives.graph.foreign import ForeignFunction


def is_vectorized(function: Any) -> bool:
    return type(function).__name__ == "DUFunc"


def loop_for(function: Any, kinds: Sequence[Any]) -> ForeignFunction:
    """The loop that a call would run on operands of these dtypes, or `int` and `float` for Python numbers."""
    function(
        *(kind(1) if isinstance(kind, type) else np.empty(0, kind) for kind in kinds)
    )  # which compiles it
    return _foreign(function, function.ufunc.resolve_dtypes((*kinds, None)))


@functools.lru_cache(maxsize=256)
def _foreign(function: Any, loop: tuple[np.dtype[Any], ...]) -> ForeignFunction:
    *parameters, result = types = tuple(map(data_type, loop))
    found = scalar_function(function, loop)
    if found is None:
        raise Unimplemented(
            f"{function.__name__} can raise an error or allocate, which a kernel cannot; "
            "return NaN in place of raising, or call it outside the function"
        )
    # Numba numbers its names in the order of compiling, which would defeat the disk cache.
    module, name = found
    symbol = "user_" + hashlib.sha256(f"{module}{types}".replace(name[3:], "").encode()).hexdigest()[:16]
    module = module.replace(name, symbol).replace(name[3:], symbol)
    return ForeignFunction(function.__name__, symbol, module, tuple(parameters), result)
