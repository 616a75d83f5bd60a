"""Turns a user's `numba.vectorize` function into a scalar function that a kernel can call."""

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

OperandKind = np.dtype[Any] | type  # an array's dtype, or `int` or `float` for a Python number
_MANGLING_PREFIX = "_ZN"  # Each name of Numba's starts so. The names of its wrappers contain the rest.


def is_vectorized(function: object) -> bool:
    """Return whether `numba.vectorize` made a function, without importing Numba."""
    return type(function).__name__ == "DUFunc"


def loop_for(function: Any, kinds: Sequence[OperandKind]) -> ForeignFunction:
    """Return the scalar function of the loop that a call would run on operands of these kinds."""
    examples = [kind(1) if isinstance(kind, type) else np.empty(0, kind) for kind in kinds]
    function(*examples)  # This makes Numba compile the loop.
    return _foreign_function(function, function.ufunc.resolve_dtypes((*kinds, None)))


@functools.lru_cache(maxsize=256)
def _foreign_function(function: Any, loop: tuple[np.dtype[Any], ...]) -> ForeignFunction:
    """Extract the LLVM code of one loop, which is given by its operands' dtypes and then its result's."""
    types = tuple(map(data_type, loop))
    compiled = scalar_function(function, loop)
    if compiled is None:
        raise Unimplemented(
            f"{function.__name__} can raise an error or allocate, which a kernel cannot; "
            "return NaN in place of raising, or call it outside the function"
        )
    # Numba numbers its names in the order of compiling, which would defeat the disk cache. So the function is
    # renamed after a hash of its code.
    module, name = compiled
    stem = name[len(_MANGLING_PREFIX) :]
    digest = hashlib.sha256(f"{module}{types}".replace(stem, "").encode()).hexdigest()
    symbol = f"user_{digest[:16]}"
    module = module.replace(name, symbol).replace(stem, symbol)
    return ForeignFunction(function.__name__, symbol, module, types[:-1], types[-1])
